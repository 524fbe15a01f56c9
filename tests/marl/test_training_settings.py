"""How `marl train` treats changed and ineffective settings, and keeps the best checkpoint. No test here starts Ray."""

import json

import pytest

import marl
from cluster import commands
from marl.config import list_recipes, load_config
from marl.config.ineffective_settings import check_ineffective_settings
from marl.config.training import CheckpointConfig
from marl.runs import storage
from marl.runs.best_checkpoint import update_best_checkpoint
from marl.runs.run_directory import RunDirectory


@pytest.fixture
def settings(model, tmp_path, monkeypatch):
    """Return the settings of a workflow other than MARS, whose training only stores an empty last checkpoint."""

    def store_checkpoint(plan, run, console):
        with run.create_checkpoint({"step": plan.config.train.steps}, keep=1):
            pass

    monkeypatch.setattr(commands, "train_team", store_checkpoint)
    monkeypatch.chdir(tmp_path)
    return {
        "model": str(model()),
        "workflow": "graph",
        "options": {"graph": {"a": []}},
        "roles": {"a": {"max_tokens": 8, "max_context": 64}},
        "data": {"train": "encyclopedia", "eval_limit": 2},
        "train": {"steps": 1},
        "cluster": {"gpus": 0},
    }


def test_optimizer_settings_may_change_on_resume_and_each_change_is_recorded(settings):
    directory = marl.train(settings, quiet=True).dir
    with pytest.raises(marl.UserError, match=r"completed step 1 with a different train\.lr"):
        marl.train(directory, "train.lr=1e-7", quiet=True)
    result = marl.train(directory, "train.lr=1e-7", "train.steps=2", quiet=True)
    assert "train.lr changes from 1e-06 to 1e-07 after step 1" in result.plan
    marl.train(directory, "train.adam_beta2=0.95", "policies.default.lr=0.1", "train.steps=3", quiet=True)
    assert json.loads((directory / "run.json").read_text())["changes"] == [
        {"step": 1, "key": "train.lr", "old": 1e-6, "new": 1e-7},
        {"step": 2, "key": "policies.default.lr", "old": None, "new": 0.1},
        {"step": 2, "key": "train.adam_beta2", "old": 0.999, "new": 0.95},
    ]
    with pytest.raises(marl.UserError, match=r"a different train\.kl\."):
        marl.train(directory, "train.lr=1e-8", "train.kl=1", "train.steps=4", quiet=True)
    assert marl.train(settings, "train.lr=1e-7", dry_run=True).dir != directory  # A sweep gets a directory per value.


def test_new_run_with_the_settings_of_another_run_says_that_it_is_untrained(settings):
    directory = marl.train(settings, quiet=True).dir
    assert "not its trained weights" in marl.train(directory, "run.dir=new", dry_run=True).plan
    assert "not its trained weights" not in marl.train(directory, dry_run=True).plan


def test_run_stored_with_former_defaults_resumes_with_them(settings):
    # Such a run has `balance: weighted` in config.yaml, and no balance in the hash of its directory name.
    run = RunDirectory(marl.train(settings, "credit.balance=weighted", quiet=True).dir)
    assert marl.train(settings, "train.steps=2", quiet=True).dir == run.path
    assert run.read_settings()["credit"]["balance"] == "weighted"
    assert marl.train(settings, "credit.balance=none", dry_run=True).dir != run.path
    assert RunDirectory(marl.train(settings, "seed=1", quiet=True).dir).read_settings()["credit"]["balance"] == "none"
    assert load_config({"model": "unused", "workflow": "mars"}).credit.balance == "weighted"

    # A setting that is refused in a new run does not stop a stored run.
    stored_settings = run.read_settings()
    stored_settings["ppo"]["gamma"] = 0.5
    storage.write_yaml(run.path / storage.SETTINGS_FILE_NAME, stored_settings)
    assert "ppo.gamma has no effect" in marl.train(run.path, "train.steps=3", quiet=True).plan


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("ppo.gamma=0.5 critic.lr=1", "ppo.gamma, critic.lr have no effect under credit.method=grpo"),
        ("credit.method=rloo critic.lora=4", "Remove it, or set critic.lora=null."),
        ("credit.method=marft credit.average=sequence", "credit.average has no effect"),
        ("credit.method=ippo ppo.token_lam=0.5", "with ppo.level=action"),
        ("credit.method=marft train.loss=gspo", "already has one ratio for each reply"),
        ("train.importance_floor=0.1", "without train.importance=mask"),
        ("credit.overlong_penalty=2", "without roles.NAME.overlong_buffer"),
        ("roles.a.overlong_buffer=9", "cannot exceed max_tokens"),
        ("credit.method=gspo", "For gspo, set train.loss=gspo"),
        ("credit.method=absent.py:f", "there is no file"),
        ("credit.method=os.path:samefile", "must be a function of (group) or of (group, role)"),
        ("train.loss=os.path:basename", "must be a function of (inputs, config)"),
        ("checkpoint.keep_best=eval/f1 data.eval_limit=0", "needs held-out questions"),
    ],
)
def test_setting_without_effect_is_refused_before_anything_is_written(settings, tmp_path, overrides, expected):
    with pytest.raises(marl.UserError) as error:
        marl.train(settings, *overrides.split(), quiet=True)
    assert expected in str(error.value)
    assert not (tmp_path / "runs").exists()


def test_clip_settings_are_reported_with_a_single_optimizer_step(settings):
    overrides = ("train.clip_high=0.28", "train.kl_gate=0.1")
    assert "train.clip_high, train.kl_gate have no effect" in marl.train(settings, *overrides, dry_run=True).plan
    assert "no effect" not in marl.train(settings, *overrides, "train.minibatches=2", dry_run=True).plan


@pytest.mark.parametrize("recipe", list_recipes())
def test_every_setting_of_a_recipe_has_an_effect(recipe):
    assert check_ineffective_settings(load_config(recipe), is_resuming=False) == []


@pytest.mark.parametrize(
    ("config", "expected_steps"),
    [
        (CheckpointConfig(keep=1, keep_best="f1"), [2, 5]),
        (CheckpointConfig(keep=1, keep_best="eval/f1", best_mode="min"), [3, 5]),
        (CheckpointConfig(keep=1, keep_best="eval/loss"), [3, 5]),
    ],
)
def test_best_checkpoint_is_kept_and_linked(tmp_path, config, expected_steps):
    run = RunDirectory(tmp_path / "run")
    with run.acquire(load_config({"model": "unused"}), {}):
        for step, score in enumerate([0.3, 0.8, 0.1, 0.8, None], 1):
            with run.create_checkpoint({"step": step}, config.keep):
                pass
            run.append_metrics({"step": step, "eval/f1": score, "eval/loss": score})
            update_best_checkpoint(run, config)
        assert [checkpoint.step for checkpoint in run.list_checkpoints()] == expected_steps
        assert RunDirectory(run.best_checkpoint_link).get_latest_checkpoint().step == expected_steps[0]
        with pytest.raises(marl.UserError, match="Did you mean eval/loss"):
            update_best_checkpoint(run, CheckpointConfig(keep_best="los"))
