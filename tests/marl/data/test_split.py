"""The held-out split, the dataset digest and overlap detection."""

import random

import pytest

from marl.data.tasks.split import compute_task_digest, describe_overlap, split_holdout
from marl.errors import UserError
from marl.records import Task

TASKS = [Task(str(index), f"Question {index}?", (str(index),)) for index in range(2000)]


def test_split_partitions_the_tasks_in_about_the_requested_fraction():
    train, held_out = split_holdout(TASKS, 0.1)
    assert sorted(train + held_out, key=lambda task: int(task.id)) == TASKS
    assert 160 < len(held_out) < 240


def test_held_out_tasks_do_not_depend_on_row_order():
    assert split_holdout(random.Random(0).sample(TASKS, len(TASKS)), 0.1)[1] == split_holdout(TASKS, 0.1)[1]


def test_task_stays_in_its_split_when_the_file_grows():
    assert set(split_holdout(TASKS[:500], 0.1)[1]) == set(split_holdout(TASKS, 0.1)[1]) & set(TASKS[:500])


def test_prefix_of_the_held_out_tasks_equals_a_smaller_split():
    smaller_split = split_holdout(TASKS, 0.05)[1]
    assert split_holdout(TASKS, 0.2)[1][: len(smaller_split)] == smaller_split


def test_equal_questions_are_in_the_same_split():
    train, held_out = split_holdout(
        TASKS + [Task(task.id, task.question.upper().replace(" ", " \t")) for task in TASKS], 0.3
    )
    assert not {task.id for task in train} & {task.id for task in held_out}


@pytest.mark.parametrize(("tasks", "fraction"), [(TASKS[:1] * 9, 0.5), (TASKS, 0), (TASKS, 1), ([], 0.1)])
def test_empty_split_raises(tasks, fraction):
    with pytest.raises(UserError, match=r"data\.eval"):
        split_holdout(tasks, fraction)


def test_digest_depends_on_questions_answers_sources_and_order_but_not_ids():
    first = Task("1", "q", ("x", "y"))
    second = Task("2", "r")
    variants = [[second, first], [first], [Task("1", "q", ("xy",)), second], [Task("1", "Q", first.answers), second]]
    assert compute_task_digest([first, second]) == compute_task_digest([first, Task("3", "r")])
    assert compute_task_digest([first, second]) not in map(compute_task_digest, variants)
    assert compute_task_digest([first]) != compute_task_digest([Task("1", "q", first.answers, "nq")])


def test_overlap_ignores_case_whitespace_and_final_punctuation():
    eval_tasks = [Task("", "question  7", source="nq"), Task("", "Question 7000?", source="nq")]
    assert "1 of the 2 evaluation questions (1 in nq) are also trained on, such as 'question  7'" in describe_overlap(
        TASKS, eval_tasks
    )
    assert (
        describe_overlap(TASKS, eval_tasks[1:])
        is describe_overlap(TASKS, [])
        is describe_overlap([], eval_tasks)
        is None
    )
