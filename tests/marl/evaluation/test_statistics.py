import itertools

import numpy as np
import pytest

from marl import Task
from marl.evaluation.episode_metrics import Prediction, compute_evaluation_metrics
from marl.evaluation.statistics import bootstrap_mean, bootstrap_paired_difference, compute_pass_at_k

TASK_IDS = itertools.count()


def make_samples(source, *rewards):
    """Return the predictions of one question. A reward of None is a failed episode."""
    task = Task(str(next(TASK_IDS)), "", source=source)
    return [
        Prediction(task, "", {}, "outage")
        if reward is None
        else Prediction(task, "", dict.fromkeys(("reward", "em", "f1"), reward))
        for reward in rewards
    ]


def test_pass_at_k_is_the_mean_over_all_subsets_of_k_samples():
    for pass_count, k in itertools.product(range(7), range(1, 7)):
        has_pass = [min(subset) < pass_count for subset in itertools.combinations(range(6), k)]
        assert compute_pass_at_k(k, 6, pass_count) == pytest.approx(np.mean(has_pass))


def test_interval_matches_a_naive_bootstrap():
    rng = np.random.default_rng(1)
    values = rng.choice([0, 0.4, 1], 300, p=[0.7, 0.1, 0.2])
    interval = bootstrap_mean(values.tolist())
    expected = np.quantile(rng.choice(values, (4000, 300)).mean(1), [0.025, 0.975])
    assert [interval.low, interval.high] == pytest.approx(expected, abs=0.005)


def test_continuous_scores_get_the_normal_interval_in_any_order():
    scores = np.random.default_rng(1).normal(size=1000)
    interval = bootstrap_mean(scores)
    half_width = 1.96 * scores.std() / 1000**0.5
    expected = (interval.mean - half_width, interval.mean + half_width)
    assert (interval.low, interval.high) == pytest.approx(expected, abs=half_width / 10)
    assert bootstrap_mean(scores[::-1]) == interval


def test_difference_interval_is_paired():
    before = dict(enumerate(np.linspace(0, 0.9, 50)))
    after = {key: value + 0.01 for key, value in before.items() if key}
    interval = bootstrap_paired_difference(before, after)
    assert (interval.low, interval.mean, interval.high) == pytest.approx((0.01,) * 3)


def test_questions_have_equal_weight_and_failures_are_excluded():
    questions = [
        make_samples("a", 1, 0, 0),
        make_samples("a", 1, None, None),
        make_samples("b", 0, 0, 0),
        make_samples("b", None, None, None),
    ]
    metrics = {key.removeprefix("eval/"): value for key, value in compute_evaluation_metrics(questions, 1).items()}
    assert (metrics["questions"], metrics["count"], metrics["failed"], metrics["sets/b/failed"]) == (4, 12, 5, 3)
    assert [metrics[key] for key in ("f1", "sets/a/f1", "macro/f1")] == pytest.approx([4 / 9, 2 / 3, 1 / 3])
    assert [metrics[f"pass@{k}"] for k in (1, 2, 3)] == pytest.approx([4 / 9, 1 / 3, 1 / 2])


def test_more_samples_per_question_do_not_narrow_the_interval():
    def compute_bounds(sample_count):
        questions = [make_samples("", *[index % 2] * sample_count) for index in range(20)]
        metrics = compute_evaluation_metrics(questions, 1)
        return metrics["eval/f1/low"], metrics["eval/f1/high"]

    assert compute_bounds(1) == compute_bounds(16)


def test_copies_of_a_question_do_not_narrow_the_interval():
    def compute_metrics(copy_count):
        tasks = [Task(str(row), f"Question {row % 20}?", ("yes",)) for row in range(20 * copy_count)]
        questions = [[Prediction(task, "", {"reward": int(task.id) % 2})] for task in tasks]
        metrics = compute_evaluation_metrics(questions, 1)
        return [metrics[f"eval/{name}"] for name in ("questions", "reward", "reward/low", "reward/high")]

    assert compute_metrics(32) == compute_metrics(1)
