"""Damaged, missing and rolled back files of a run, code fingerprints, and excluded rows."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import marl
from marl.config import load_config
from marl.data.task_sampler import TaskSampler
from marl.data.tasks.exclusion import compute_row_key, describe_exclusions
from marl.evaluation.fingerprint import compute_evaluation_fingerprint
from marl.records import Episode, Group, Task
from marl.runs.best_checkpoint import update_best_checkpoint
from marl.runs.checksums import CHECKSUMS_FILE_NAME
from marl.runs.code_fingerprint import compute_code_fingerprint, describe_code_change
from marl.runs.code_snapshot import copy_code
from marl.runs.episode_store import read_groups, write_episodes
from marl.runs.run_directory import RunDirectory

CONFIG = load_config({"model": "unused"})
SHARD_BYTES = 2**18
ENDPOINT_TEAM = {
    "model": "unused",
    "workflow": "direct",
    "roles": {"assistant": {"policy": "remote"}},
    "policies": {"remote": {"endpoint": "http://localhost/v1"}},
}


def store_step(run, step, score=0.0, score_names=("reward", "em", "f1")):
    """Store an evaluation and a checkpoint of `step`."""
    episode = Episode(Task("0", "question", ("-5",)), answer="5", scores=dict.fromkeys(score_names, score))
    write_episodes(run.get_episodes_path("eval", step), [(Group(0, (episode,)), None)])
    run.append_metrics({"step": step, "eval/f1": score})
    with run.create_checkpoint({"step": step}, keep=2) as checkpoint:
        checkpoint.shard_directory.mkdir()
        (checkpoint.shard_directory / "weights").write_bytes(b"\1" * SHARD_BYTES)


def resume(run, config=CONFIG):
    with run.acquire(config, {}):
        pass


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def zero_block(path):
    content = path.read_bytes()
    start = len(content) // 4
    length = min(2**16, start)
    path.write_bytes(content[:start] + bytes(length) + content[start + length :])


@pytest.fixture
def run(tmp_path):
    run = RunDirectory(tmp_path / "my run")
    with run.acquire(CONFIG, {}):
        for step in (1, 2):
            store_step(run, step)
    return run


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("shards/weights", zero_block),
        ("shards/weights", lambda path: path.write_bytes(b"")),
        ("shards/weights", Path.unlink),
        ("state.json", zero_block),
        (CHECKSUMS_FILE_NAME, zero_block),
    ],
)
def test_damage_names_the_file_and_a_command_that_falls_back_without_loss(run, name, damage):
    damaged_path = run.get_latest_checkpoint().path / name
    damage(damaged_path)
    (run.path / "evaluations" / "step-000002-abcdef").mkdir(parents=True)
    original_files = read_all_files(run.path)
    with pytest.raises(marl.UserError, match="fall back to the checkpoint of step 1") as error:
        resume(run)
    assert str(error.value).startswith(str(damaged_path))
    assert read_all_files(run.path) == original_files

    subprocess.run(shlex.split(str(error.value).rpartition(": ")[2]), check=True)
    resume(run)
    assert [row["step"] for row in run.read_metrics()] == [run.get_checkpoint_step()] == [1]
    archive = run.path / "rolled_back" / "start-1"
    assert json.loads((archive / "metrics.jsonl").read_text()) == {"step": 2, "eval/f1": 0}
    assert (archive / "episodes" / "eval-000002.parquet").is_file()
    assert (archive / "evaluations" / "step-000002-abcdef").is_dir()


def test_damaged_episodes_are_reported(run):
    path = run.get_episodes_path("eval", 1)
    path.write_bytes(path.read_bytes().replace(b"question", b"QUESTION", 1))
    with pytest.raises(marl.UserError, match=r"eval-000001\.parquet is missing or damaged"):
        list(read_groups(path))


@pytest.mark.parametrize("is_released_run", [False, True])
def test_run_without_its_checkpoints_is_refused_and_not_modified(run, is_released_run):
    shutil.rmtree(run.path / "checkpoints")
    if is_released_run:
        (run.path / "run.json").write_text(json.dumps({"format": 1, "incarnation": 1, "digests": {}}))
    else:
        (run.path / "checkpoints").mkdir()
    original_files = read_all_files(run.path)
    with pytest.raises(marl.UserError, match="checkpoints is missing"):
        resume(run)
    assert read_all_files(run.path) == original_files


def test_run_that_stopped_before_its_first_checkpoint_starts_again(tmp_path):
    run = RunDirectory(tmp_path)
    with run.acquire(CONFIG, {}):
        run.append_metrics({"step": 1})
    resume(run)
    assert run.read_metrics() == []


@pytest.mark.parametrize("reward", ["code/grader.py:reward", "local_package.grader:reward"])
@pytest.mark.parametrize("edited_file", ["local_package/nested/weights.py", "local_helper.py"])
def test_fingerprints_cover_transitive_local_imports(tmp_path, monkeypatch, reward, edited_file):
    monkeypatch.chdir(tmp_path)
    grader = "import json\ndef reward(answer, task):\n    import local_helper\n"
    files = {"code/grader.py": grader, "local_package/grader.py": grader, "unrelated.py": ""}
    files |= {"local_helper.py": "from local_package.nested import weights\n", "local_package/nested/weights.py": ""}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    config = load_config(ENDPOINT_TEAM | {"reward": reward})

    def compute_fingerprints():
        return compute_code_fingerprint(config), compute_evaluation_fingerprint(config, None)

    original = compute_fingerprints()
    Path("unrelated.py").write_text("x = 1\n")
    assert compute_fingerprints() == original
    Path(edited_file).write_text(files[edited_file] + "x = 1\n")
    code, evaluation = compute_fingerprints()
    module_name = edited_file.removesuffix(".py").replace("/", ".")
    assert describe_code_change(original[0], code) == f"the code of reward ({module_name})"
    assert evaluation != original[1]


@pytest.mark.parametrize("statement", ["from . import helper", "from .helper import weight"])
def test_import_after_a_failed_relative_import_is_fingerprinted_and_copied(tmp_path, statement):
    (tmp_path / "grader.py").write_text(f"try:\n    {statement}\nexcept ImportError:\n    import helper\n")
    (tmp_path / "helper.py").touch()
    settings = {"model": "unused", "reward": f"{tmp_path}/grader.py:reward"}
    assert compute_code_fingerprint(load_config(settings))["reward"].keys() == {"grader", "helper"}
    copy_code(settings, tmp_path / "copy", Path("copy"))
    assert (tmp_path / "copy/0/helper.py").is_file()


def test_function_object_is_fingerprinted_by_its_code_and_values_and_not_by_its_location():
    source = """
class Grader:
    words = {"yes", "true", "right"}
    def grade(self, answer):
        return SCALE * (answer in self.words)
def reward(answer, task):
    return Grader().grade(answer)
"""

    def compute_fingerprint(text, filename="cell-1", scale=1):
        namespace = {"__name__": "__main__", "SCALE": scale}
        exec(compile(text, filename, "exec"), namespace)
        return compute_code_fingerprint(load_config({"model": "unused", "reward": namespace["reward"]}))

    original = compute_fingerprint(source)
    assert compute_fingerprint(f"\n\n{source}", "cell-2") == original
    assert compute_fingerprint(source, scale=2) != original
    assert compute_fingerprint(source.replace(" in self", " not in self")) != original


def test_rewards_are_not_compared_across_an_edit(tmp_path):
    reward_path = tmp_path / "grader.py"
    config = load_config({"model": "unused", "reward": f"{reward_path}:reward", "checkpoint.keep_best": "f1"})
    run = RunDirectory(tmp_path / "run")
    for step, (text, score) in enumerate([("old = 1", 0.9), ("new = 1", 0.1), ("new = 1", 0.2)], 1):
        reward_path.write_text(text)
        with run.acquire(config, {}):
            store_step(run, step, score)
            update_best_checkpoint(run, config.checkpoint)
    first, second, third = (run.get_episodes_path("eval", step) for step in (1, 2, 3))
    assert "reward" not in marl.compare(first, second)
    assert marl.compare(second, third)["reward"] == pytest.approx(0.1)
    assert run.best_checkpoint_link.resolve().name == "step-000003"
    assert (run.path / "checkpoints/best-before-000002").resolve(strict=True).name == "step-000001"


@pytest.mark.parametrize("adds_reward", [False, True])
def test_edited_workflow_changes_the_reward_only_if_it_adds_to_it(tmp_path, adds_reward):
    workflow_path = tmp_path / "game.py"
    config = load_config({"model": "unused", "workflow": f"{workflow_path}:play", "roles": {"player": {}}})
    run = RunDirectory(tmp_path / "run")
    for step in (1, 2):
        workflow_path.write_text(f"PRIZE = {step}")
        with run.acquire(config, {}):
            store_step(run, step, step, ["reward", "em", "f1"] + ["reward/add_reward"] * adds_reward)
    comparison = marl.compare(run.get_episodes_path("eval", 1), run.get_episodes_path("eval", 2))
    assert ("reward" in comparison) != adds_reward


def test_run_keeps_rows_from_memory_after_the_cache_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("MARL_CACHE", str(tmp_path / "cache"))
    rows = [{"question": "Capital of Norway?", "answer": "Oslo"}]
    run = RunDirectory(tmp_path / "run")
    resume(run, load_config({"model": "unused", "data.eval": rows}))
    shutil.rmtree(tmp_path / "cache")
    assert marl.data_show(run.read_settings()["data"]["eval"], quiet=True)[0].answers == ("Oslo",)


def test_scores_of_an_earlier_grader_version_are_computed_again(run, tmp_path):
    released_run = RunDirectory(tmp_path / "released")
    with released_run.acquire(CONFIG, {}):
        store_step(released_run, 1, score=1.0)  # Release 0.1.0 equated 5 with -5.
    (released_run.path / "run.json").write_text(json.dumps({"format": 1, "incarnation": 1, "digests": {}}))
    comparison = marl.compare(released_run.path, run.path)
    assert (comparison["em/first"], comparison["em"], "reward" in comparison) == (0, 0, False)


def test_excluded_rows_are_skipped_and_the_others_keep_their_group_ids():
    tasks = [Task(str(index // 2), f"question {index}") for index in range(8)]
    exclusions = [compute_row_key(tasks[0]), "3"]
    complete_sampler = TaskSampler(tasks, seed=0)
    expected = [complete_sampler.sample_task() for _ in range(16)]
    expected = [(group_id, task) for group_id, task in expected if task in tasks[1:6]]
    sampler = TaskSampler(tasks, 0, {"next": 8, "open": list(range(8))}, exclusions=exclusions)
    assert [sampler.sample_task() for _ in expected] == expected
    assert sampler.state_dict()["open"] == [group_id for group_id, _ in expected]
    with pytest.raises(marl.UserError, match="has 9, which is not"):
        describe_exclusions(tasks, [], ["9"])
    with pytest.raises(marl.UserError, match="every row"):
        describe_exclusions(tasks, tasks[:1], exclusions)
