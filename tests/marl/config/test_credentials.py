"""Credentials in settings, and references to environment variables."""

import asyncio

import pytest
import yaml

from marl import UserError
from marl.config import load_config
from marl.config.credentials import is_credential
from marl.rollout.factory import load_workflow
from marl.runs import storage
from marl.runs.run_directory import RunDirectory
from serve.viewer.run_reader import RunReader

BASE = {"model": "unused", "workflow": f"{__name__}:return_options", "roles": {"a": {}}}
RANDOM_TEXT = "hunter2a8F3k9Qz7Lm1x"


async def return_options(task, team, *, openai_key: str = "", secret: str = ""):
    return f"{openai_key} {secret}"


@pytest.mark.parametrize(
    "override",
    [
        *[{f"options.{name}": "hunter2"} for name in ("openai_key", "apiKey", "db.password", "headers.X-Api-Key")],
        *[{f"options.{name}": RANDOM_TEXT} for name in ("secret", "token", "grader_key")],
        {"options.headers": {"Authorization": "Bearer hunter2"}},
        {"options.servers": [{"url": "postgres://me:hunter2@db.test/x"}]},
        {"options.repository": "https://a1b2c3d4e5f6a7b8c9d0@git.test/x"},
        {"options.url": "https://a.test/?api_key=hunter2"},
        {"options.login": f"sk-{RANDOM_TEXT}"},
        {"options.api_keys": ["hunter2"]},
        {"options.dsn": "host=db.test password=hunter2"},
        {"tools.mcp.command": "server --header 'X-API-Key: hunter2'"},
        {"engine.args.hf_token": "hunter2"},
        {"policies.default.endpoint": "http://me:hunter2@a.test/v1"},
        *[
            {"tools.mcp.command": command}
            for command in ("server --verbose --api-key hunter2", "server --api-key=hunter2", "env API_KEY=hunter2 a")
        ],
    ],
    ids=str,
)
def test_literal_credential_is_rejected_without_quoting_it(override):
    with pytest.raises(UserError, match=r"holds a credential.*environment variable") as error:
        load_config(BASE, [override])
    assert "hunter2" not in str(error.value)


def test_innocent_settings_and_references_are_stored_and_expanded_only_for_use(tmp_path, monkeypatch):
    options = {"secret": "apple", "answer_key": "gold", "pad_token": "<pad>", "api_key": "EMPTY", "text": "${name}"}
    options |= {"headers": {"Authorization": "Bearer ${env:KEY}"}, "url": "postgres://me:${env:KEY}@db.test/x"}
    command = "server --api-key ${env:KEY} --max-tokens 5 --sort-key name"
    monkeypatch.setenv("KEY", "hunter2")
    storage.write_settings(tmp_path, load_config(BASE | {"options": options, "tools": {"mcp": {"command": command}}}))
    assert storage.read_settings(tmp_path)["options"] == options
    config = load_config(BASE, ["options.openai_key=${env:KEY}", "options.secret=apple"])
    assert asyncio.run(load_workflow(config)(None, None)) == "hunter2 apple"
    monkeypatch.delenv("KEY")
    with pytest.raises(UserError, match=r"options\.openai_key needs the environment variable KEY"):
        load_workflow(config)


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("model", "/models/hf_checkpoint_step_100"),
        ("run.dir", "runs/hf_Qwen3-4B-Instruct-2507"),
        ("roles.a.system", "Basic 3rd-grade problems, with sk-learn-LogisticRegression"),
        ("options.answer_key", "reward_model.ground_truth_v2"),
        ("options.metric_key", "eval/sets/gsm8k/reward"),
        ("options.use_api_key", "no"),
        ("options.api_key", "not-needed"),
        ("tools.mcp.command", "server --api-key ${env:KEY} documents"),
        ("tools.mcp.command", "server --header 'Authorization: Bearer ${env:KEY}' https://a.test/v1"),
    ],
)
def test_path_name_or_reference_is_not_a_credential(key, text):
    assert not is_credential(key, text)


def test_reference_in_a_setting_that_does_not_expand_it_is_rejected():
    with pytest.raises(UserError, match="model cannot refer to the environment"):
        load_config(BASE, ["model=${env:MODEL}"])


def test_run_that_stored_a_credential_opens_and_resumes_but_does_not_spread_it(tmp_path):
    run = RunDirectory(tmp_path / "run")
    with run.acquire(load_config(BASE), {}), run.create_checkpoint({"step": 1}, keep=1):
        settings = run.read_settings() | {"options": {"openai_key": "hunter2"}}
        (run.path / "config.yaml").write_text(yaml.safe_dump(settings))
    config = load_config(run.read_settings())
    with run.acquire(config, {}):
        assert run.read_settings()["options"] == {"openai_key": "hunter2"}
    upgraded_config = load_config(run.read_settings(), ["options.openai_key=${env:KEY}", "options.secret=apple"])
    assert run.validate_config(upgraded_config, {}) == []
    storage.write_settings(tmp_path, config)
    for shown_settings in (storage.read_settings(tmp_path), RunReader(run, "run").read_settings()):
        assert shown_settings["options"] == {"openai_key": "${env:OPTIONS_OPENAI_KEY}"}
