"""End-to-end MARFT runs on Ray, with every kind of policy in one team."""

import itertools
import runpy
import shutil
import sys

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import marl
from benchmarks import workloads
from cluster import commands
from marl.runs.run_directory import RunDirectory
from tests.cluster import user_code
from tests.conftest import ROOT
from tests.tiny import SMALL_VLLM_ARGS

GRAPH = {"first": [], "second": [], "fixed": ["first"], "other": ["second"], "last": ["fixed", "other"]}


@pytest.fixture(scope="module")
def settings(model, tmp_path_factory):
    """A team of two LoRA policies, their frozen base model, and a fully trained model with a different tokenizer."""
    directory = tmp_path_factory.mktemp("policies")
    settings = user_code.build_settings(model(), directory) | {"workflow": "graph", "options": {"graph": GRAPH}}
    settings["roles"] = {role: {"max_tokens": 4, "max_context": 128} for role in GRAPH}
    settings["roles"]["fixed"]["pool"] = "adapters"
    settings["roles"]["last"]["policy"] = "second"
    settings["roles"]["other"]["reward"] = "tests.cluster.user_code:score_brevity"
    settings["policies"] = {
        "first": {"lora": 4},
        "second": {"lora": 2},
        "fixed": {"frozen": True},
        "other": {"model": workloads.create_random_model(directory / "other", workloads.TINY), "lr": 1e-3},
    }
    settings["data"]["eval"] = user_code.write_questions(directory / "eval.jsonl", ["other 0"])
    settings["train"] |= {
        "steps": 5,
        "episodes": 2,
        "epochs": 2,
        "minibatches": 2,
        "take_turns": 1,
        "weight_decay": 0.1,
    }
    return settings | {
        "credit": {"method": "marft"},
        "critic": {"lora": 2, "warmup": 1},
        "ppo": {"kl_reward": 0.01},
        "checkpoint": {"every": 1, "keep": 9, "keep_best": "eval/reward"},
    }


@pytest.fixture(scope="module")
def trained_run(ray_cluster, settings):
    return marl.train(settings, quiet=True)


def export_weights(source, output_directory):
    """Export a run or checkpoint, and return each policy's tensors by policy name."""
    export_path = marl.export(source, output_directory, weights_only=True)
    return {path.parent.name: load_file(path) for path in export_path.glob("*/*.safetensors")}


def get_turn_texts(episode):
    return {turn.role: turn.text for turn in episode.turns}


def test_only_the_active_policy_changes_and_every_engine_receives_it(trained_run, tmp_path):
    run = RunDirectory(trained_run.dir)
    weights = [
        export_weights(checkpoint.path, tmp_path / checkpoint.path.name) for checkpoint in run.list_checkpoints()
    ]
    changed_policies = [
        [name for name in old if not all(map(torch.equal, old[name].values(), new[name].values()))]
        for old, new in itertools.pairwise(weights)
    ]
    assert changed_policies == [["first"], ["second"], ["other"], ["second"]]
    warmup_step, *policy_steps = [metrics for metrics in trained_run.metrics if "reward" in metrics]
    assert warmup_step["logprob_gap"] is None
    assert warmup_step["value/loss"] > 0
    assert all(metrics["logprob_gap"] < 1e-4 for metrics in policy_steps)
    assert all(metrics["value/explained_variance"] is not None for metrics in policy_steps)
    assert [metrics["last/targets"] > 0 for metrics in policy_steps] == [False, False, False, True]
    assert 0 < policy_steps[0]["reward/role:other"] < 1
    turns = pq.read_table(run.get_episodes_path("train", 2))["turns"][0].as_py()
    assert [turn["role"] for turn in turns if turn["advantage"] is not None] == ["first"]
    assert [turn["role"] for turn in turns if not turn["trainable"]] == ["fixed"]


def test_resumed_policies_and_critic_reach_the_weights_of_an_uninterrupted_run(trained_run, tmp_path):
    ignore = shutil.ignore_patterns("step-00000[345]", "best")
    shutil.copytree(trained_run.dir, tmp_path / "interrupted", ignore=ignore)
    resumed_run = marl.train(tmp_path / "interrupted", "checkpoint.every=5", quiet=True)
    expected = export_weights(trained_run.dir, tmp_path / "expected")
    actual = export_weights(resumed_run.dir, tmp_path / "actual")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def test_new_run_starts_every_policy_from_a_checkpoint(trained_run, tmp_path):
    source_path = shutil.copytree(trained_run.dir, tmp_path / "source", symlinks=True)
    assert (source_path / "checkpoints/best").resolve().name == "step-000005"
    overrides = ("train.steps=1", "critic.warmup=0", "train.lr=0", "policies.other.lr=0", f"run.dir={tmp_path / 'new'}")
    new_run = marl.train(source_path / "checkpoints/step-000004", *overrides, quiet=True)
    expected = export_weights(source_path / "checkpoints/step-000004", tmp_path / "expected")
    shutil.rmtree(source_path)
    torch.testing.assert_close(export_weights(new_run.dir, tmp_path / "actual"), expected, rtol=0, atol=0)
    assert "from step 1" in marl.train(new_run.dir, "train.steps=2", dry_run=True).plan


def test_checkpoint_as_model_fits_each_kind_of_policy(trained_run, settings, tmp_path, monkeypatch):
    plans = []
    monkeypatch.setattr(commands, "train_team", lambda plan, run, console: plans.append(plan))
    checkpoint_path = trained_run.dir / "checkpoints/step-000005"
    # An adapter continues as a full model, another adapter as itself, and a full model under a new adapter.
    policies = {"first": {}, "second": {"lora": 2}, "fixed": {"frozen": True}, "other": {"lora": 2}}
    new_settings = settings | {"model": checkpoint_path, "policies": policies, "run": {"dir": tmp_path / "new"}}
    marl.train(new_settings, quiet=True)
    config = plans[0].config
    assert [policy.is_adapter for policy in config.policies.values()] == [False, True, False, True]
    assert config.policies["fixed"].model == settings["model"]
    assert get_turn_texts(marl.ask(config.model_dump(), "other 0")) == get_turn_texts(trained_run.example)

    with pytest.raises(marl.UserError, match="none named default"):
        marl.train(new_settings, "roles.last.policy=default", dry_run=True)
    with pytest.raises(marl.UserError, match=r"set run\.dir to a new directory"):
        marl.train(checkpoint_path, dry_run=True)
    with pytest.raises(marl.UserError, match="its weights would not be used"):
        marl.train(checkpoint_path, f"model={settings['model']}", f"run.dir={tmp_path / 'other'}", dry_run=True)


def test_run_and_merged_export_reproduce_the_trained_teams_replies(trained_run, settings, tmp_path):
    export_path = marl.export(trained_run.dir, tmp_path / "merged", merge=True)
    merged_policies = {name: {"model": str(export_path / name)} for name in ("first", "second", "other")}
    merged_settings = settings | {"policies": merged_policies | {"fixed": {"frozen": True}}}
    expected = get_turn_texts(trained_run.example)
    assert get_turn_texts(marl.ask(trained_run.dir, "other 0")) == expected
    assert get_turn_texts(marl.ask(merged_settings, "other 0")) == expected
    assert get_turn_texts(marl.ask(settings, "other 0")) != expected


def test_token_level_credit_is_rejected_for_different_tokenizers(settings):
    with pytest.raises(marl.UserError, match="other has a different tokenizer than the critic"):
        marl.train(settings, "ppo.level=token", dry_run=True)


def test_helpdesk_example_trains_with_its_custom_tool_and_reward(ray_cluster, model, tmp_path, monkeypatch, capsys):
    example_path = ROOT / "examples" / "helpdesk.py"
    assert len(example_path.read_text().splitlines()) < 40
    overrides = [f"model={model()}", f"run.dir={tmp_path}/run", "train.steps=2", "ppo.level=token", "cluster.gpus=0"]
    monkeypatch.setattr(sys, "argv", ["helpdesk.py", *overrides, "data.eval_limit=2"])
    runpy.run_path(str(example_path), run_name="__main__")
    assert "Held-out reward" in capsys.readouterr().out
    first_step = RunDirectory(tmp_path / "run").read_metrics()[1]
    assert first_step["tools/calls"] == 1
    assert first_step["clerk/targets"] > 0
    assert first_step["cashier/targets"] > 0


@pytest.mark.vllm
def test_adapters_learn_on_vllm(ray_cluster, model, tmp_path):
    hardware = {"cluster.gpus": int(torch.cuda.is_available()), "dtype": "bfloat16", "learner.pack_tokens": 2048}
    adapters = {"policies": {"drafter": {"lora": 8}, "editor": {"lora": 8}}, "train.lr": 1e-2, "train.steps": 25}
    engine = {"engine.kind": "vllm", "engine.args": SMALL_VLLM_ARGS | {"enforce_eager": True}}
    settings = user_code.build_settings(model(), tmp_path)
    result = marl.train(settings, hardware, adapters, engine, "train.max_staleness=1")
    steps = [metrics for metrics in result.metrics if "reward" in metrics]
    assert steps[-1]["reward"] > steps[0]["reward"] + 0.2
    assert steps[0]["logprob_gap"] < 0.1


@pytest.mark.gpu
@pytest.mark.vllm
def test_every_kind_of_policy_trains_with_a_critic_on_one_gpu(ray_cluster, settings, tmp_path):
    hardware = {"cluster.gpus": 1, "dtype": "bfloat16", "learner.pack_tokens": 8192, "run.dir": tmp_path / "run"}
    result = marl.train(settings, hardware, {"engine.args": SMALL_VLLM_ARGS | {"enforce_eager": True}})
    _, *policy_steps = [metrics for metrics in result.metrics if "reward" in metrics]
    assert len(policy_steps) == 4
    assert all(metrics["logprob_gap"] < 0.1 and metrics["value/loss"] > 0 for metrics in policy_steps)
