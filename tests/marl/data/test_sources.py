"""Loading of tasks from the sources in a config, and sampling from weighted sources."""

import hashlib
import json
import os
import random
import subprocess
import sys
from collections import Counter

import pytest

from cluster.planning.plan import resolve_paths
from marl.config import load_config
from marl.config.data import DataConfig
from marl.data import sources
from marl.data.synthetic import encyclopedia
from marl.data.task_sampler import TaskSampler
from marl.errors import UserError
from marl.records import Task
from tests.mock_server import MockRequestHandler, MockServer, make_response


def format_rows(prefix, count, **fields):
    return "".join(
        json.dumps({"question": f"{prefix}{index}", "answer": "a", **fields}) + "\n" for index in range(count)
    )


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    directory = tmp_path / "odd [name]"
    for name, text in {
        "nq/test.jsonl": format_rows("n", 60),
        "math/test.jsonl": format_rows("m", 40, label="b"),
        "verl.jsonl": format_rows("x", 9, data_source="nq") + format_rows("y", 9, data_source="popqa"),
    }.items():
        (directory / name).parent.mkdir(exist_ok=True, parents=True)
        (directory / name).write_text(text)
    monkeypatch.chdir(directory)


def load_tasks(*overrides, training=True):
    config = load_config({"model": "m"}, overrides)
    return sources.load_tasks(resolve_paths(config).data, training)


def test_glob_reads_its_files_in_order_as_one_set():
    _, tasks = load_tasks("data.eval=*/test.jsonl", training=False)
    assert [task.question for task in tasks] == [f"m{index}" for index in range(40)] + [
        f"n{index}" for index in range(60)
    ]
    assert len({task.id for task in tasks}) == 100


@pytest.mark.parametrize("sets", ["[nq/test.jsonl, math/test.jsonl]", "{nq: nq/test.jsonl, math: math/test.jsonl}"])
def test_each_evaluation_set_has_its_name_limit_and_columns(sets):
    _, tasks = load_tasks(f"data.eval={sets}", "data.eval_limit=50", "data.answer_column.math=label", training=False)
    assert Counter((task.source, *task.answers) for task in tasks) == {("nq", "a"): 50, ("math", "b"): 40}


def test_each_training_source_has_a_held_out_split():
    train, held_out = load_tasks("data.train=[nq/test.jsonl, math/test.jsonl]", "data.holdout=0.3", "data.eval_limit=2")
    assert [task.source for task in held_out] == ["nq", "nq", "math", "math"]
    assert {task.source for task in train} == {"nq", "math"} and not set(train) & set(held_out)


def test_datasets_in_a_verl_file_share_the_limit_and_accept_weights():
    _, tasks = load_tasks(
        "data.train=verl.jsonl", "data.eval=verl.jsonl", "data.eval_limit=3", "data.weights={nq: 1, popqa: 2}"
    )
    assert [task.source for task in tasks] == ["nq", "popqa", "nq"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train=*.csv"], "no file matches"),
        (["data.train=https://example.test/q.csv"], "only hf:// URLs"),
        (["data.train=[verl.jsonl, verl.jsonl]"], "give each file a name"),
        (["data.train={nq: {path: verl.jsonl, weight: 2}}"], "weights go under data.weights"),
        (["data.train=nq/test.jsonl", "data.weights.nq=1"], "requires named sources"),
        (["data.train=[nq/test.jsonl, math/test.jsonl]", "data.weights.nq=1"], "each of nq, math"),
        (["data.train.nq=nq/test.jsonl", "data.weights.nq=0"], "greater than 0"),
        (["data.train.nq=nq/test.jsonl", "data.answer_column.qn=label"], "set for qn"),
    ],
)
def test_invalid_data_setting_raises(overrides, message):
    with pytest.raises(UserError, match=message):
        load_tasks(*overrides)


def test_symlink_name_determines_the_format():
    os.rename("verl.jsonl", "blob")  # noqa: PTH104
    os.symlink("blob", "verl.jsonl")  # noqa: PTH211
    assert len(load_tasks("data.eval=verl.jsonl", training=False)[1]) == 18


def test_encyclopedia_is_generated_once_and_its_version_matches_its_content(monkeypatch):
    path = sources.locate_source("encyclopedia")
    dataset = sources.SYNTHETIC_DATASETS["encyclopedia"]._replace(generate=lambda seed: pytest.fail("generated twice"))
    monkeypatch.setitem(sources.SYNTHETIC_DATASETS, "encyclopedia", dataset)
    assert sources.locate_source("encyclopedia") == path
    assert (encyclopedia.VERSION, hashlib.sha256(path.read_bytes()).hexdigest()[:8]) == (1, "b67cdc43")


COUNT_TASKS_SCRIPT = """
import sys, marl
for source in sys.argv[1:]:
    try:
        print(len(marl.data_show(source)))
    except marl.UserError as error:
        print(error)
"""


def test_hub_path_or_id_downloads_only_the_matching_files(tmp_path, monkeypatch):
    def respond_to_head(handler):
        name = handler.path.partition(f"{commit}/")[2]
        etag = hashlib.sha1(name.encode()).hexdigest()
        make_response(ETag=etag, X_Repo_Commit=commit, Content_Length=len(hub_files[name]))(handler)

    commit = "c" * 40
    splits = [{"split": "train", "path": "data/a-*"}, {"split": "test", "path": ["data/a-0.jsonl"]}]
    subsets = [{"config_name": "other", "data_dir": "other"}, {"config_name": "main", "data_files": splits}]
    hub_files = {"data/a-0.jsonl": format_rows("a", 2), "data/a-1.jsonl": format_rows("a", 3), "big.jsonl": ""}
    hub_files |= {
        "README.md": f"---\n{json.dumps({'configs': subsets})}\n---",
        "other/train.jsonl": format_rows("o", 7),
    }
    monkeypatch.setattr(MockRequestHandler, "do_HEAD", respond_to_head, raising=False)
    with MockServer() as hub:
        for revision in ("main", "v2"):
            hub.set_route(f"/api/datasets/me/qa/revision/{revision}", make_response({"id": "me/qa", "sha": commit}))
        tree = [{"type": "file", "path": name, "size": len(text), "oid": name} for name, text in hub_files.items()]
        hub.set_route(f"/api/datasets/me/qa/tree/{commit}", make_response(tree, Connection="close"))
        for name, text in hub_files.items():
            hub.set_route(f"/datasets/me/qa/resolve/{commit}/{name}", make_response(text))
        names = ["qa@v2/data/a-1.jsonl", "qa/**/a-*.jsonl", "qa/*.csv", "gone/a.jsonl"]
        hub_ids = ["me/qa", "me/qa@v2:main/test", "me/qa:other", "me/qa:dev", "me/qa:gone/train"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",
            "no_proxy": "*",
        }
        command = [sys.executable, "-c", COUNT_TASKS_SCRIPT, *(f"hf://datasets/me/{name}" for name in names), *hub_ids]
        output_lines = subprocess.check_output(command, env=environment, text=True, timeout=60).splitlines()
    expected = [
        "3",
        "5",
        "no file of me/qa matches",
        "hub failed",
        "5",
        "2",
        "7",
        "(it has train, test)",
        "from other, main",
    ]
    assert all(part in line for part, line in zip(expected, output_lines, strict=True)), output_lines
    assert [*output_lines[:2], *output_lines[4:7]] == list("35527") and not any(
        "big" in path for path, *_ in hub.request_log
    )


SOURCE_SIZES = {"a": 3, "b": 7, "c": 20}
TASKS = [Task(f"{name}{index}", "q", source=name) for name, size in SOURCE_SIZES.items() for index in range(size)]


@pytest.mark.parametrize("weights", [(1, 1, 1), (0.7, 0.2, 0.1), (1, 1000, 3.3)])
def test_sources_are_sampled_by_weight_with_independent_epochs(weights):
    sampler = TaskSampler(TASKS, 0, weights=dict(zip(SOURCE_SIZES, weights, strict=True)))
    sampled_ids = {name: [] for name in SOURCE_SIZES}
    for count in range(1, 1500):
        _, task = sampler.sample_task()
        sampled_ids[task.source].append(task.id)
        ids_and_weights = zip(sampled_ids.values(), weights, strict=True)
        assert all(abs(len(ids) - count * weight / sum(weights)) < 1.5 for ids, weight in ids_and_weights)
    for name, ids in sampled_ids.items():
        epochs = [ids[start : start + SOURCE_SIZES[name]] for start in range(0, len(ids), SOURCE_SIZES[name])]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)
    assert sampled_ids["b"][:7] != sampled_ids["b"][7:14]


def test_weighted_sampler_resumes_with_the_same_tasks():
    rng = random.Random(0)
    weights = {"a": 0.3, "b": 2, "c": 1}
    sampler = TaskSampler(TASKS, 5, None, weights)
    expected = dict(sampler.sample_task() for _ in range(200))
    completed = {}
    sampler = TaskSampler(TASKS, 5, None, weights)
    while len(completed) < 150:
        batch = dict(rng.sample([sampler.sample_task() for _ in range(6)], 4))
        assert not completed.keys() & batch.keys()
        completed |= batch
        sampler.mark_completed(batch)
        sampler = TaskSampler(TASKS, 5, json.loads(json.dumps(sampler.state_dict())), dict(reversed(weights.items())))
    assert completed.items() <= expected.items()


def test_variants_of_a_held_out_question_are_excluded_from_training(tmp_path):
    for name, suffix in [("a", ""), ("b", "?")]:
        (tmp_path / f"{name}.csv").write_text(
            "question,answer\n" + "".join(f"who is {index}{suffix},x\n" for index in range(99))
        )
    train, held_out = sources.load_tasks(DataConfig(train={name: f"{tmp_path}/{name}.csv" for name in "ab"}), True)
    assert train and not {task.question.strip("?") for task in train} & {task.question.strip("?") for task in held_out}
