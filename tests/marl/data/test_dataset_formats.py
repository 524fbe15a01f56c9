"""Rows of datasets that need more than a question column and an answer column."""

import base64
import hashlib
import json

import pytest

from marl.data.tasks.loader import read_tasks
from marl.data.tasks.table import ReadOptions
from marl.errors import UserError
from marl.records import Task


@pytest.fixture
def load_rows(tmp_path):
    """Return a function that writes rows to a file and reads its tasks."""

    def load_rows(*rows, **columns):
        (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read_tasks(tmp_path / "q.jsonl", ReadOptions(**columns))

    return load_rows


def passes_test(code, test):
    try:
        exec(f"{code}\n{test}", {})
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(
    "fields",
    [
        {"text": "Halve it.", "test_setup_code": "import math"},
        {"prompt": "Halve it.", "test_imports": ["import math"]},
    ],
)
def test_mbpp_tests_are_self_contained_and_the_first_is_in_the_question(load_rows, fields):
    tests = ["assert half(2) == 1", "assert math.isclose(half(1), 0.5)"]
    (task,) = load_rows({"task_id": 11, "code": "SOLUTION", "test_list": tests, **fields})
    assert (task.id, task.question) == ("11", "Halve it.\nYour code should pass this test:\nassert half(2) == 1")
    assert [passes_test("def half(x): return x // 2", test) for test in task.answers] == [True, False]


def test_humaneval_test_calls_check_and_includes_helper_code(load_rows):
    prompt = 'def encode(x):\n    return x + 1\n\n\ndef decode(x):\n    """Undoes encode."""\n'
    row = {"task_id": "HumanEval/38", "prompt": prompt, "entry_point": "decode", "canonical_solution": "SOLUTION"}
    (task,) = load_rows(row | {"test": "def check(candidate):\n    assert candidate(encode(3)) == 3\n"})
    assert task.question == prompt.strip()
    assert [passes_test(f"def decode(x): return x - {offset}", *task.answers) for offset in (1, 2)] == [True, False]
    with pytest.raises(UserError, match="does not define check"):
        load_rows(row | {"test": "class Tests(unittest.TestCase): ..."})


def test_questions_with_an_image_are_skipped_with_a_warning(load_rows, caplog):
    text_row = {"id": "a", "question": "Why?", "image": "", "answer": "B", "canary": "BENCHMARK DATA"}
    image_row = text_row | {"id": "b", "image": "data:image/png;base64,AAAA"}
    assert load_rows(text_row, image_row) == [Task("a", "Why?", ("B",))]
    assert "skipped 1 row with an image or other media (first at line 2)" in caplog.text
    with pytest.raises(UserError, match="no task remains after skipping 1 row with an image"):
        load_rows(image_row)


def test_browsecomp_is_decrypted(load_rows):
    def encrypt_text(text):
        key = hashlib.sha256(b"canary GUID").digest() * 9
        return base64.b64encode(bytes(a ^ b for a, b in zip(text.encode(), key, strict=False))).decode()

    question = "Which Zürich café, opened in the 1910s, hosted a cabaret?"
    row = {
        "problem": encrypt_text(question),
        "answer": encrypt_text("Voltaire"),
        "problem_topic": "Art",
        "canary": "canary GUID",
    }
    assert load_rows(row) == [Task("0", question, ("Voltaire",))]
    with pytest.raises(UserError, match="line 1: the row is encrypted"):
        load_rows(row | {"canary": "another"})


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "q"}]}], "ground_truth": "a"},
        {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "So, a."}], "answer": "a"},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
    ],
)
def test_chat_row_yields_question_and_answer(load_rows, row):
    assert load_rows(row) == [Task("0", "q", ("a",), messages=[{"role": "user", "content": "q"}])]


@pytest.mark.parametrize(
    "fields",
    [
        {"choices": ["1", "0"], "answer": 1},
        {"choices": ["1", "0"], "golden_answers": [1]},
        {"choices": [1, 0], "answer": 0},
        {"options": "['1', '0']", "answer": "B"},
        {"options": {"A": "1", "B": "0"}, "answer": "B"},
        {"choices": {"text": ["1", "0"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"text": "1", "label": "0"}, {"text": "0", "label": "1"}], "answerKey": "1"},
        {"question": {"stem": "q", "choices": [{"text": "1", "label": "A"}, {"text": "0", "label": "B"}]}, "gt": "B"},
        {"A": "1", "B": "0", "C": "", "answer": "B"},
        {"option_a": "1", "option_b": "0", "answer": "B"},
    ],
)
def test_options_are_appended_to_the_question_with_letters(load_rows, fields):
    assert load_rows({"question": "q", **fields}) == [Task("0", "q\nA. 1\nB. 0", ("B", "0"), options=("1", "0"))]


def test_answer_that_is_not_an_option_raises(load_rows):
    with pytest.raises(UserError, match="line 2: the answer '2' is not an option's index from 0"):
        load_rows(*({"question": "q", "choices": ["x", "y"], "answer": index} for index in (0, 2, 1, 0)))


def test_options_without_an_answer_raise(load_rows):
    row = {"question": "q", "options": ["x", "y"], "answer": [], "label": "B"}
    with pytest.raises(UserError, match="has options but no answer"):
        load_rows(row)
    assert load_rows(row, answer_column="label")[0].answers == ("B", "y")


def test_option_text_that_equals_another_letter_is_not_accepted(load_rows):
    assert load_rows({"question": "Which blood group?", "choices": ["B", "A", "O"], "answer": 0})[0].answers == ("A",)


def test_columns_a_and_b_are_options_only_if_the_answer_is_a_letter(load_rows):
    assert load_rows({"question": "3 - 2?", "a": 3, "b": 2, "answer": 1}) == [Task("0", "3 - 2?", ("1",))]


def test_column_settings_select_the_question_and_answer(load_rows):
    row = {"instruction": "q", "input": "i", "answer": "long", "ground_truth": "g", "meta": {"Short": ["a", "b"]}}
    with pytest.raises(UserError, match=r"found: instruction, input, .*; choose one with data\.answer_column"):
        load_rows(row)
    assert load_rows(row, question_column="Instruction", answer_column="meta.short") == [Task("0", "q", ("a", "b"))]
    with pytest.raises(UserError, match=r"no column 'short' \(found: instruction,.*data\.answer_column"):
        load_rows(row, question_column="input", answer_column="short")
