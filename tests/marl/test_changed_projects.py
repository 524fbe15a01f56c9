"""Commands on a run whose files have moved, were edited or are damaged. No test here starts Ray."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import marl
from cluster import commands
from marl.cli import app
from marl.evaluation.episode_metrics import Prediction
from marl.records import Episode, Group
from marl.runs import storage
from marl.runs.episode_store import write_episodes
from tests.cluster.user_code import write_questions
from tests.marl.runs.test_run_integrity import zero_block
from tests.serve.checkpoints import write_checkpoint


def store_last_step(plan, run, console):
    """Stand in for training: store the first and the last evaluation, and a checkpoint with random adapter weights."""
    for step in sorted({0, plan.config.train.steps} - run.read_evaluations().keys()):
        scores = dict.fromkeys(("reward", "em", "f1"), step)
        groups = [(Group(0, (Episode(task, scores=scores),)), None) for task in plan.eval_tasks]
        write_episodes(run.get_episodes_path("eval", step), groups)
        run.append_metrics({"step": step, "eval/f1": step, "eval/reward": step})
    write_checkpoint(run, plan.config, plan.config.train.steps, None)


@pytest.fixture
def project(model, tmp_path, monkeypatch):
    """Enter a directory with a model, data, code and a config, and return its trained run's relative path."""
    monkeypatch.setattr(commands, "train_team", store_last_step)
    shutil.copytree(model(), tmp_path / "project" / "model")
    monkeypatch.chdir(tmp_path / "project")
    Path("grader.py").write_text("def reward(answer, task):\n    return 0.0\n")
    settings = {
        "model": "model",
        "workflow": "direct",
        "reward": "grader.py:reward",
        "roles": {"assistant": {"max_tokens": 4, "max_context": 128}},
        "policies": {"default": {"lora": 2}},
        "data": {"train": write_questions("train.jsonl", ["a", "b"]), "eval": write_questions("eval.jsonl", ["c"])},
        "train": {"steps": 1},
        "cluster": {"gpus": 0},
    }
    storage.write_yaml(Path("team.yaml"), settings)
    return marl.train("team.yaml", quiet=True).dir.relative_to(Path.cwd())


def test_moved_project_is_asked_exported_and_resumed(project, tmp_path, monkeypatch):
    answer = marl.ask(project, "c", quiet=True).answer
    monkeypatch.chdir(Path.cwd().rename(tmp_path / "moved"))
    assert marl.ask(project, "c", quiet=True).answer == answer
    assert marl.ask(marl.export(project, "export"), "c", quiet=True).answer == answer
    marl.train(project / "checkpoints/step-000001", "run.dir=branch", "policies.default.lora=4", quiet=True)
    assert any(Path("branch").glob("initial_weights/*/model.safetensors"))
    for step, source in [(2, "team.yaml"), (3, project), (4, "team.yaml")]:
        result = marl.train(source, f"train.steps={step}", quiet=True)
        assert (result.dir, result.gain.mean, result.code_change) == (project.resolve(), step, None)


def test_moved_model_is_accepted_by_its_weights_and_another_is_refused(project, model):
    answer = marl.ask(project, "c", quiet=True).answer
    Path("model").rename("renamed")
    with pytest.raises(marl.UserError, match="model=NEW_PATH"):
        marl.train(project, "train.steps=2", quiet=True)
    other_model = f"model={model(seed=1)}"
    with pytest.raises(marl.UserError, match="a different model"):
        marl.train(project, other_model, "train.steps=2", quiet=True)
    with pytest.raises(marl.UserError, match="cannot be overridden"):
        marl.ask(project, "c", other_model, quiet=True)

    assert marl.ask(project, "c", "model=renamed", quiet=True).answer == answer
    CliRunner().invoke(app, ["export", str(project), "export", "model=renamed"], catch_exceptions=False)
    assert json.loads(Path("export/adapter_config.json").read_text())["base_model_name_or_path"].endswith("/renamed")
    marl.train(project, "model=renamed", "train.steps=2", quiet=True)
    marl.ask(project, "c", quiet=True)  # The run has stored the new path.


def test_other_weights_at_the_path_of_the_base_model_are_refused(project, model):
    expected_weights = (marl.export(project, "expected", merge=True) / "model.safetensors").read_bytes()
    Path("model").rename("original")
    shutil.copytree(model(seed=1), "model")
    for run_command in (
        lambda: marl.train("team.yaml", quiet=True),
        lambda: marl.train(project, "train.steps=2", quiet=True),
        lambda: marl.train(project / "checkpoints/step-000001", "run.dir=branch", quiet=True),
        lambda: marl.ask(project, "c", quiet=True),
        lambda: marl.export(project, "export", merge=True),
    ):
        with pytest.raises(marl.UserError, match="model no longer holds the weights"):
            run_command()
    export = marl.export(project, "export", merge=True, overrides=["model=original"])
    assert (export / "model.safetensors").read_bytes() == expected_weights
    assert marl.train(project, "model=original", "train.steps=2", quiet=True).after["step"] == 2


def test_hub_model_whose_weights_were_updated_is_refused(project, model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / "models--owner--model"
    (repository / "refs").mkdir(parents=True)

    def publish_revision(seed):
        (repository / "refs" / "main").write_text(str(seed) * 40)
        return shutil.copytree(model(seed=seed), repository / "snapshots" / (str(seed) * 40))

    original_snapshot = publish_revision(0)
    run_path = marl.train("team.yaml", "model=owner/model", "run.dir=hub-run", quiet=True).dir
    shutil.copy(original_snapshot / "model.safetensors", original_snapshot / "consolidated.safetensors")
    answer = marl.ask(run_path, "c", quiet=True).answer
    publish_revision(1)
    with pytest.raises(marl.UserError, match="owner/model no longer holds the weights"):
        marl.ask(run_path, "c", quiet=True)
    with pytest.raises(marl.UserError, match="owner/model no longer holds the weights"):
        marl.train(run_path, "train.steps=2", quiet=True)
    assert marl.ask(run_path, "c", f"model={original_snapshot}", quiet=True).answer == answer


def test_edit_during_training_is_reported(project, monkeypatch):
    def edit_and_store_last_step(*arguments):
        Path("grader.py").write_text("def reward(answer, task):\n    return 1.00\n")
        store_last_step(*arguments)

    monkeypatch.setattr(commands, "train_team", edit_and_store_last_step)
    result = marl.train(project, "train.steps=2", quiet=True)
    assert result.code_change.startswith("While the run trained, the code of reward (grader) changed.")


def test_evaluation_reports_the_rows_that_it_excludes(project, monkeypatch, capsys):
    def generate_predictions(config, run, tasks, *_, **__):
        return [([[Prediction(task, "", dict.fromkeys(("reward", "em", "f1"), 0), None)] for task in tasks], project)]

    monkeypatch.setattr("marl.api.evaluation.generate_predictions", generate_predictions)
    rows = [{"question": question, "answer": "x"} for question in "ab"]
    assert marl.eval(project, {"data.eval": rows}, "data.exclude=[1]")["eval/questions"] == 1
    assert "data.exclude skips 1 of the 2 questions." in capsys.readouterr().err


def test_edited_reward_is_reported_and_no_gain_spans_the_edit(project):
    assert "Held-out reward" in CliRunner().invoke(app, ["train", "team.yaml"]).output
    Path("grader.py").write_text("def reward(answer, task):\n    return 1.00\n")
    output = CliRunner().invoke(app, ["train", "team.yaml"]).output
    assert "the code of reward (grader) has changed" in output
    assert "Held-out reward" not in output

    result = marl.train("team.yaml", "train.steps=2", quiet=True)
    assert result.code_change.startswith("From step 2, the code of reward (grader) differs")
    assert result.code_change in result.plan
    assert (result.dir, result.before, result.gain) == (project.resolve(), None, None)
    result = marl.train("team.yaml", "train.steps=5", quiet=True)
    assert (result.before["step"], result.gain.mean) == (2, 3)


def test_damaged_weights_are_neither_loaded_nor_exported(project):
    export = marl.export(project, "export")
    zero_block(export / "adapter_model.safetensors")
    with pytest.raises(marl.UserError, match=r"adapter_model\.safetensors is damaged"):
        marl.ask(export, "c")
    zero_block(next(project.glob("checkpoints/*/shards/*.distcp")))
    for run_command in (
        lambda: marl.ask(project, "c"),
        lambda: marl.export(project, "again"),
        lambda: marl.train(project, "train.steps=2", dry_run=True),
        lambda: marl.train("team.yaml", f"model={project}", quiet=True),
    ):
        with pytest.raises(marl.UserError, match=r"\.distcp is damaged"):
            run_command()


def test_damaged_export_or_initial_weights_are_not_used_as_a_model(project):
    marl.train(project / "checkpoints/step-000001", "run.dir=branch", "policies.default.lora=4", quiet=True)
    export = marl.export(project, "export", merge=True)
    for path in (export / "model.safetensors", *Path("branch").glob("initial_weights/*/model.safetensors")):
        zero_block(path)
    for run_command in (
        lambda: marl.train("team.yaml", f"model={export}", dry_run=True, quiet=True),
        lambda: marl.ask("team.yaml", "c", f"model={export}", quiet=True),
        lambda: marl.export("branch", "again"),
    ):
        with pytest.raises(marl.UserError, match=r"model\.safetensors is damaged"):
            run_command()
