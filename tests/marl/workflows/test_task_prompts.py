"""The messages that the built-in workflows build from a task."""

import pytest

from marl.inference.messages import Message
from marl.records import Task
from marl.workflows.prompts import build_task_prompt


@pytest.mark.parametrize(("content", "expected"), [("Why?", "Question: Why?"), ("Why? Box it.", "Why? Box it.")])
def test_last_message_is_labeled_only_if_it_is_the_bare_question(content, expected):
    task = Task(
        "0", "Why?", messages=[{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
    )
    assert build_task_prompt(task) == [Message("system", "Be brief."), Message("user", expected)]
