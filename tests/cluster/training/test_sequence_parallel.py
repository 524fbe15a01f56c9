"""An end-to-end run in which two ranks share each pack."""

import pytest

import marl
from tests.cluster import user_code
from tests.cluster.training.test_training import get_step_metrics

METRICS = ("reward", "grad_norm", "value/loss", "drafter/targets", "drafter/loss", "editor/entropy", "tokens/learned")


@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_a_run_with_a_critic_and_a_reference_model_has_the_metrics_of_one_rank(model, tmp_path):
    settings = user_code.build_settings(model(), tmp_path) | {"credit": {"method": "marft"}, "ppo": {"kl_reward": 0.1}}
    overrides = (
        "train.steps=2",
        "train.episodes=2",
        "data.eval_limit=0",
        "critic.warmup=0",
        "learner.pack_tokens=4096",
    )
    results = []
    for group_size in (1, 2):
        run_overrides = {"learner.sequence_parallel": group_size, "run.dir": tmp_path / f"run-{group_size}"}
        steps = get_step_metrics(marl.train(settings, *overrides, run_overrides, quiet=True))
        assert [metrics["logprob_gap"] < 1e-4 for metrics in steps] == [True, True]
        results.append({(metrics["step"], name): metrics[name] for metrics in steps for name in METRICS})
    assert results[1] == pytest.approx(results[0], rel=1e-3, abs=1e-5)
