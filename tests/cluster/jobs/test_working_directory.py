"""The files that are uploaded with a job, and the configs that are rejected before the upload."""

from pathlib import Path

import pytest
import yaml

import marl
from cluster.jobs import working_directory
from marl.config import load_config


@pytest.fixture
def job_builder(tmp_path, monkeypatch):
    """A function that builds a job's working directory from a sample project, and returns its path."""
    files = {
        "project/team.py": "import os, marl\nfrom lib.deep import x\nfrom bare.text import y\nimport data",
        "project/lib/__init__.py": "",
        "project/lib/deep.py": "x = 1",
        "project/lib/tools.py": "",
        "project/bare/text.py": "y = 1",
        "project/unused.py": "",
        "project/.env": "KEY=1",
        "project/data/a.jsonl": "{}",
        "project/data/.gitignore": "*",
        "project/notes.txt": "",
        "elsewhere/team.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path / "project")
    job_directory = tmp_path / "job"
    job_directory.mkdir()

    def build_job(*overrides, include=()):
        settings = {"model": "m", "workflow": "team.py:f", "roles": {"a": {}}, "run": {"dir": "/shared/run"}}
        working_directory.build_working_directory(load_config(settings, overrides), include, job_directory)
        return job_directory

    return build_job


def test_a_job_gets_the_files_that_its_settings_need_and_no_others(job_builder):
    overrides = [
        "reward=../elsewhere/team.py:g",
        "tools.t=lib.tools:t",
        "tools.u=/on/the/cluster.py:u",
        "data.train=data/*",
        {"data.question_column": "a**b" + "c" * 300},
    ]
    job_directory = job_builder(*overrides, "search.corpus=/shared/corpus.jsonl", include=["notes.txt", "data"])
    assert {str(path.relative_to(job_directory)) for path in job_directory.rglob("*") if path.is_file()} == {
        *("marl-job.yaml", "notes.txt", "data/a.jsonl", "lib/__init__.py", "lib/tools.py"),
        *("code/0/team.py", "code/0/lib/__init__.py", "code/0/lib/deep.py", "code/1/team.py", "code/0/bare/text.py"),
    }
    config = load_config(yaml.safe_load((job_directory / "marl-job.yaml").read_text()))
    assert (config.workflow, config.reward) == ("code/0/team.py:f", "code/1/team.py:g")
    assert config.tools["u"].use == "/on/the/cluster.py:u"


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("run.dir=runs/a", "absolute path"),
        ("engine.args.hf_token=hunter2", "holds a credential"),
        ("workflow=missing.py:f", "no file missing.py"),
        ("data.train=../elsewhere/team.py", "cannot be uploaded"),
        ("data.train=data", "exceeds 0 MiB"),
    ],
)
def test_a_job_that_would_fail_or_leak_is_rejected_before_the_upload(
    job_builder, monkeypatch, override, expected_message
):
    monkeypatch.setattr(working_directory, "MAX_UPLOAD_BYTES", 1)
    with pytest.raises(marl.UserError, match=expected_message):
        job_builder(override)


@pytest.mark.parametrize("value", ["a$PATH", "a${UNSET_1}"])
def test_a_secret_that_ray_would_alter_is_rejected_and_not_shown(monkeypatch, value):
    monkeypatch.setenv("KEY", value)
    with pytest.raises(marl.UserError, match=r"\$ in KEY's value") as error:
        marl.submit("quickstart", secrets=["KEY"])
    assert value not in str(error.value)


def test_a_job_does_not_train_into_its_working_directory_which_ray_deletes(tmp_path, monkeypatch, model):
    job_directory = tmp_path / "working_dir_files" / "_ray_pkg_1"
    job_directory.mkdir(parents=True)
    monkeypatch.chdir(job_directory)
    with pytest.raises(marl.UserError, match="shared storage"):
        marl.train("quickstart", {"model": model(), "cluster.gpus": 0}, dry_run=True)
    assert not any(Path().iterdir())
