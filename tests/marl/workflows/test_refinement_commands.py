"""`marl eval` with several refinement methods, and `marl data refine`, on simulated agents without Ray."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import marl
from cluster import commands
from marl.config import load_config
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.rollout.factory import create_runner, validate_team
from tests.cluster.test_evaluation import run_command
from tests.marl.workflows.simulated_agents import SimulatedEngine, make_random_solver

CONFIG_FILE = "config.yaml"


@pytest.fixture
def engine(model, tmp_path, monkeypatch):
    """The simulated engine that replaces the cluster. The working directory gets `CONFIG_FILE` and its datasets."""
    engine = SimulatedEngine(make_random_solver(0.5, 2), ChatTokenizer(model()))

    def run_with_fake_rollout_manager(plan, function):
        runner = create_runner(plan.config, plan.chat_tokenizers, {"solver": engine}, (), None)
        return asyncio.run(function(SimpleNamespace(generate_group=runner.run_group, episode_capacity=8)))

    monkeypatch.setattr(commands, "run_with_rollout_manager", run_with_fake_rollout_manager)
    monkeypatch.chdir(tmp_path)
    for split in ("train", "eval"):
        rows = ({"question": f"How many parts of {split} {index}?", "answer": "2"} for index in range(8))
        Path(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "model": model(),
        "workflow": "tests.marl.workflows.simulated_agents:count_good_parts",
        "cluster": {"gpus": 0},
        "roles": {"solver": {"max_context": 1024}},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        "refine": {"method": "marine", "calls": 24, "steps": 2, "rounds": 24},
    }
    Path(CONFIG_FILE).write_text(json.dumps(settings))
    return engine


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_sweep_reports_a_table_and_a_plot_and_resumes(engine):
    overrides = "refine.against=[none, self-consistency, self-refine]", "refine.sweep=[6]"
    metrics = marl.eval(CONFIG_FILE, *overrides, out="out")
    rows = {(row["method"], row["budget"]): row for row in metrics["eval/methods"]}
    methods = ("marine", "self-consistency", "self-refine", "pass@N")
    assert list(rows) == [("one sample", None), *((method, calls) for calls in (6, 24) for method in methods)]
    assert sum(8 * row["calls"] for row in rows.values() if row["method"] != "pass@N") == len(engine.requests)
    assert all(row["calls"] <= (row["budget"] or 1) for row in rows.values())
    # No independent attempt gets both parts right, so pass@N is 0.
    assert rows["marine", 24]["gain/low"] > rows["pass@N", 24]["reward"] == rows["marine", 24]["unreadable"] == 0
    assert metrics["eval/reward"] == rows["marine", 24]["reward"]
    assert len(ElementTree.parse(metrics["eval/plot"]).findall("{*}circle")) == 2 * len(rows) + 5

    request_count = len(engine.requests)
    assert run_command("eval", CONFIG_FILE, *overrides, "--out", "out")[1][:4] == ["one", "sample", "-", "0.000"]
    assert len(engine.requests) == request_count
    assert marl.compare("out/none", "out/self-consistency-24")["reward"] == 0
    with pytest.raises(marl.UserError, match=r"different refine\.batch"):
        marl.eval(CONFIG_FILE, *overrides, "refine.batch=3", out="out")


def test_data_refine_exports_correct_completions_and_incorrect_rejections_from_the_train_split(engine):
    counts = marl.data_refine(CONFIG_FILE, "data")
    sft_rows = read_jsonl("data/sft.jsonl")
    dpo_rows = read_jsonl("data/dpo.jsonl")
    assert 0 < counts["sft"] == len(sft_rows) <= counts["dpo"] == len(dpo_rows)
    expected = [{"role": "assistant", "content": "Step 1: part 1 is good\nStep 2: part 2 is good\nAnswer: 2"}]
    assert all(row["completion"] == expected and "train" in row["prompt"][0]["content"] for row in sft_rows)
    assert all(row["chosen"] == expected and "is bad" in row["rejected"][0]["content"] for row in dpo_rows)
    conversations = read_jsonl("data/conversations.jsonl")
    assert 0 < counts["conversations"] == len(conversations)
    # Only attempts that saw the reference are correct here, and their rows must not depend on it.
    assert not any("Earlier work" in str(row) or "is bad" in str(row) for row in conversations)

    verdicts = read_jsonl("data/verdicts.jsonl")
    assert 0 < counts["verdicts"] == len(verdicts)
    assert {(row["role"], row["messages"][-1]["content"]) for row in verdicts} == {("operator", "Answer: 2\n")}

    request_count = len(engine.requests)
    assert run_command("data", "refine", CONFIG_FILE, "data")[0][:2] == ["Wrote", str(len(sft_rows))]
    assert len(engine.requests) == request_count
    with pytest.raises(marl.UserError, match="did not write"):
        marl.data_refine(CONFIG_FILE, ".")


def test_trl_sft_and_dpo_trainers_train_on_the_exported_files(engine, model, tmp_path, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):  # Otherwise TRL sends telemetry for each trainer.
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", True)
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    marl.data_refine(CONFIG_FILE, "data", limit=4)
    for name, trainer_class, config_class in [
        ("sft", trl.SFTTrainer, trl.SFTConfig),
        ("dpo", trl.DPOTrainer, trl.DPOConfig),
    ]:
        dataset = datasets.Dataset.from_json(f"data/{name}.jsonl", cache_dir=str(tmp_path / "cache"))
        args = config_class(
            name, max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no", learning_rate=0.01
        )
        trainer = trainer_class(model(), args=args, train_dataset=dataset)
        initial_embeddings = trainer.model.get_input_embeddings().weight.detach().clone()
        assert trainer.train().training_loss > 0
        assert not trainer.model.get_input_embeddings().weight.equal(initial_embeddings)


@pytest.mark.parametrize("recipe", ["marine-quickstart", "marine-browsecomp"])
def test_marine_recipes_define_a_valid_team(recipe):
    config = load_config(recipe)
    validate_team(config)
    assert config.refine.method == "marine"
