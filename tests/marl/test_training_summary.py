"""What `marl train` reports about a stored run, and which reward it resumes with. No test here starts Ray."""

import shutil

import pytest
from typer.testing import CliRunner

import marl
from cluster import commands
from marl.cli.training import app
from marl.records import Episode, Group, Task
from marl.runs import storage
from marl.runs.episode_store import write_episodes
from marl.runs.run_directory import RunDirectory

QUESTION_COUNT = 20


@pytest.fixture
def recipe(model, tmp_path, monkeypatch):
    """Return the path of a recipe that names no reward."""
    monkeypatch.chdir(tmp_path)
    role = {"max_tokens": 8, "max_context": 512}
    settings = {
        "model": str(model()),
        "data": {"train": "encyclopedia", "eval_limit": QUESTION_COUNT},
        "search": {"corpus": "encyclopedia"},
        "roles": {"system1": role, "system2": role},
        "train": {"steps": 1},
        "cluster": {"gpus": 0},
    }
    storage.write_yaml(tmp_path / "recipe.yaml", settings)
    return str(tmp_path / "recipe.yaml")


@pytest.fixture
def mock_training(monkeypatch):
    """Replace the training job with one that stores the given (F1, exact match) counts for steps 0 and 1."""

    def set_counts(before, after):
        def store_evaluations(plan, run, console):
            for step, (f1_count, em_count) in enumerate((before, after)):
                groups = []
                for index in range(QUESTION_COUNT):
                    scores = {"f1": float(index < f1_count), "em": float(index < em_count), "reward": 0.0}
                    groups.append((Group(index, (Episode(Task("", str(index)), scores=scores),)), None))
                write_episodes(run.get_episodes_path("eval", step), groups)
                run.append_metrics(
                    {"step": step, "eval/f1": f1_count / QUESTION_COUNT, "eval/em": em_count / QUESTION_COUNT}
                )
            with run.create_checkpoint({"step": 1}, keep=1) as checkpoint:
                checkpoint.shard_directory.mkdir()

        monkeypatch.setattr(commands, "train_team", store_evaluations)

    return set_counts


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ((2, 0), "F1 fell from 0.500 to 0.100 and exact match fell from 0.200 to 0.000. Training made the model worse"),
        ((9, 4), "F1 fell from 0.500 to 0.450. The 95% paired interval of F1 includes 0"),
        ((15, 2), "held-out exact match fell from 0.200 to 0.100."),
    ],
)
def test_a_decrease_is_reported_in_python_and_on_the_command_line(recipe, mock_training, capsys, after, expected):
    mock_training((10, 4), after)
    result = marl.train(recipe, quiet=True)
    assert expected in result.regression
    assert expected in capsys.readouterr().err
    output = CliRunner().invoke(app, ["train", recipe]).output
    assert output.count(expected) == 1
    assert output.index("Held-out F1: 0.500 before") < output.index(expected)


@pytest.mark.parametrize("after", [(10, 4), (15, 8)])
def test_no_warning_is_printed_without_a_decrease(recipe, mock_training, capsys, after):
    mock_training((10, 4), after)
    assert marl.train(recipe, quiet=True).regression is None
    assert "fell" not in capsys.readouterr().err


def test_a_decrease_is_reported_after_the_episodes_are_deleted(recipe, mock_training):
    mock_training((10, 4), (2, 4))
    shutil.rmtree(marl.train(recipe, quiet=True).dir / "episodes")
    assert "F1 fell from 0.500 to 0.100" in marl.train(recipe, quiet=True).regression


@pytest.mark.parametrize("overrides", [[], ["reward=f1"], ["run.dir=explicit"]])
def test_a_run_stored_when_f1_was_the_default_resumes_with_f1(recipe, mock_training, monkeypatch, overrides):
    mock_training((10, 4), (10, 4))
    # Such a run has `reward: f1` in config.yaml, and no reward in the hash of its directory name.
    run = RunDirectory(
        marl.train(recipe, *(override for override in overrides if override != "reward=f1"), quiet=True).dir
    )
    storage.write_yaml(run.path / storage.SETTINGS_FILE_NAME, run.read_settings() | {"reward": "f1"})
    resumed = []
    monkeypatch.setattr(
        commands, "train_team", lambda plan, run, console: resumed.append((run.path, plan.config.reward))
    )
    marl.train(recipe, *overrides, "train.steps=2", quiet=True)
    assert resumed == [(run.path, "f1")]
    with pytest.raises(marl.UserError, match="a different reward"):
        marl.train(recipe, "reward=strict_f1", f"run.dir={run.path}", quiet=True)


def test_new_runs_with_f1_and_with_the_default_reward_are_separate(recipe, mock_training):
    mock_training((10, 4), (10, 4))
    runs = [RunDirectory(marl.train(recipe, *overrides, quiet=True).dir) for overrides in (["reward=f1"], [])]
    assert [run.read_settings()["reward"] for run in runs] == ["f1", "strict_f1"]
