"""An end-to-end distillation run on Ray, with tiny real models."""

import numpy as np
import pytest

import marl
from benchmarks import workloads
from marl.runs.episode_store import read_groups
from marl.runs.run_directory import RunDirectory
from tests import tiny
from tests.cluster import user_code


def test_student_approaches_a_teacher_that_scores_like_transformers(ray_cluster, model, tmp_path):
    teacher = model("qwen3", seed=1)
    settings = user_code.build_settings(model(), tmp_path)
    overrides = {"credit.method": "distill", "distill.teacher": teacher, "eval.temperature": 0.7, "train.steps": 10}
    overrides |= {"roles.editor.pool": "drafter", "roles.editor.temperature": 0.7, "roles.drafter.temperature": 0.7}
    result = marl.train(settings, overrides, quiet=True)
    assert result.after["eval/teacher_kl"] < result.before["eval/teacher_kl"] - 0.2

    groups = read_groups(RunDirectory(result.dir).get_episodes_path("eval", 0))
    log_ratios = []
    for turn in (turn for group, _ in groups for turn in group.episodes[0].turns if turn.role == "editor"):
        logprobs = tiny.compute_reference_logprobs(
            tiny.load_reference_model(teacher), [*turn.prompt, *turn.tokens], 0.7
        )
        log_ratios += list(turn.logprobs - logprobs[-len(turn.tokens) :].detach().numpy())
    assert result.before["eval/editor/teacher_kl"] == pytest.approx(np.mean(log_ratios), abs=1e-4)
    assert not list(marl.export(result.dir, tmp_path / "export").glob("marl.d/models/*"))


def test_teacher_with_another_tokenizer_is_rejected(model, tmp_path):
    teacher = workloads.create_random_model(tmp_path / "teacher", workloads.TINY)
    with pytest.raises(marl.UserError, match="different tokenizer than the role drafter"):
        marl.train(user_code.build_settings(model(), tmp_path), {"distill.teacher": teacher}, dry_run=True)
