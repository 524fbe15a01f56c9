"""The synthetic encyclopedia."""

import re

import marl


def test_twin_town_question_requires_two_searches():
    for task in marl.data_show("twins")[:40]:
        town = re.search(r"twin of (\w+)", task.question)[1]
        first_results = [passage.text for passage in marl.search("twins", town, top_k=20)]
        twin = next(text.split()[-1][:-1] for text in first_results if text.startswith(f"The twin of {town} "))
        assert all("The twin of" in text for text in first_results if twin in text)
        second_results = marl.search("twins", task.question.replace(f"the twin of {town}", twin), top_k=3)
        assert any(twin in passage.text and task.answers[0] in passage.text for passage in second_results)
