"""The viewer's JSON API and file readers, without a browser."""

import functools
import json
import random
import shutil
import signal
import subprocess
import sys

import httpx
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, decoders, models

from marl import UserError, view
from marl.config import load_config
from marl.evaluation.prediction_store import EvaluationDirectory
from marl.records import Group, ToolCall
from marl.rollout.runner import RolloutRequest
from serve.viewer import episode_index
from serve.viewer.episode_index import EpisodeIndex, EpisodeQuery
from serve.viewer.episode_reader import read_group
from serve.viewer.metrics_reader import MAX_CURVE_POINTS, MetricsReader
from tests import tiny
from tests.serve.viewer.sample_runs import add_step, create_run, make_episode, make_turn


@pytest.fixture
def run(tmp_path):
    run = create_run(tmp_path / "first")
    einstein_group = [make_episode(), make_episode(answer="Bonn", reward=0.0)]
    add_step(run, 1, einstein_group, [make_episode("Who wrote Émile?", "Rousseau", 0.5)])
    add_step(run, 2, [make_episode(answer="", reward=None, error="The search is down.")], dropped="failed")
    add_step(run, 3, [make_episode(answer="Rome", reward=0.25, counts={"capped": 1})])
    add_step(run, 3, [make_episode(answer="Berne")], kind="eval")
    return run


@pytest.fixture
def http_get(run):
    """A function that sends a GET request to a viewer of `run`. The query defaults to that run's `train` split."""
    with view(run.path, port=0) as viewer, httpx.Client(base_url=viewer.url, trust_env=False) as client:

        def send_request(route, headers=None, **query):
            return client.get(route, params={"run": "first", "split": "train"} | query, headers=headers)

        yield send_request


def get_answers(response):
    return [episode["answer"] for episode in response.json()["episodes"]]


def format_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_episodes_are_filtered_and_sorted(http_get):
    for query, expected in [
        ({}, ["Rome", "", "Ulm", "Bonn", "Rousseau"]),
        ({"order": "oldest", "first": 2}, ["", "Rome"]),
        ({"last": 1, "max_reward": 0.5}, ["Bonn", "Rousseau"]),
        ({"min_reward": 0.25, "order": "worst"}, ["Rome", "Rousseau", "Ulm"]),
        ({"order": "best"}, ["Ulm", "Rousseau", "Rome", "Bonn", ""]),
        ({"question": "éMILE?"}, ["Rousseau"]),
        ({"question": "id-16"}, ["Rousseau"]),
        ({"question": ".*"}, []),
        ({"only": "failed"}, [""]),
        ({"only": "dropped"}, [""]),
        ({"only": "capped"}, ["Rome"]),
        ({"split": "eval"}, ["Berne"]),
    ]:
        assert get_answers(http_get("/api/episodes", **query)) == expected, query


def test_files_are_indexed_newest_first_over_several_searches(run, monkeypatch):
    monkeypatch.setattr(episode_index, "INDEXING_SECONDS", 0)
    monkeypatch.setattr(episode_index, "PAGE_SIZE", 2)
    index = EpisodeIndex(run.path / "episodes", "train-")
    results = [index.search_episodes(EpisodeQuery(page=9)) for _ in range(3)]
    progress = [(result["count"], result["unread"], result["page"]) for result in results]
    assert progress == [(1, 2, 0), (2, 1, 0), (5, 0, 2)]
    assert [episode["answer"] for episode in results[0]["episodes"] + results[2]["episodes"]] == ["Rome", "Rousseau"]


def test_rollback_invalidates_caches_even_if_the_run_reaches_the_same_step(run, http_get):
    assert http_get("/api/curves").json()["reward"]["value"] == [0.1, 0.2, 0.3]
    assert len(get_answers(http_get("/api/episodes"))) == 5
    assert http_get("/api/group", file=3, row=0).json()[0]["answer"] == "Rome"
    run.restart()
    assert http_get("/api/curves").json() == {}
    assert get_answers(http_get("/api/episodes", last=1)) == []
    for restart_count in (1, 2):
        run.restart()
        answer = f"Oslo{restart_count}"
        rewards = [step + restart_count / 10 for step in (1, 2, 3)]
        for step, reward in enumerate(rewards, 1):
            add_step(run, step, [make_episode(answer=answer)], reward=reward)
        assert http_get("/api/curves").json()["reward"]["value"] == rewards
        assert get_answers(http_get("/api/episodes")) == [answer] * 3
        assert http_get("/api/group", file=3, row=0).json()[0]["answer"] == answer


def test_curves_are_independent_of_partial_writes(tmp_path):
    rng = random.Random(0)
    path = tmp_path / "metrics.jsonl"
    records = [
        {"step": step} | {name: rng.choice([None, 1, 0.5]) for name in rng.sample("abcd", 2)} for step in range(60)
    ]
    text = format_jsonl(records)
    reader = MetricsReader(path)
    written_length = 0
    while written_length < len(text):
        written_length += rng.randint(1, 99)
        path.write_text(text[:written_length])
        curves = reader.read_curves(0, 60)
    for name in "abcd":
        points = zip(curves[name]["step"], curves[name]["value"], strict=True)
        assert list(points) == [(record["step"], record[name]) for record in records if record.get(name)]


def test_downsampling_keeps_spikes_and_confidence_intervals(tmp_path):
    records = [{"step": step, "gap": 9 if step == 777 else 1} for step in range(1, 5001)]
    records.append({"step": 5000, "eval/f1": 0.5, "eval/f1/low": 0.4, "eval/f1/high": 0.7})
    (tmp_path / "metrics.jsonl").write_text(format_jsonl(records))
    reader = MetricsReader(tmp_path / "metrics.jsonl")
    gap, f1 = reader.read_curves(0, 5000).values()
    assert (len(gap["step"]), max(gap["high"]), max(gap["value"])) == (MAX_CURVE_POINTS, 9, (24 + 9) / 25)
    assert f1 == {"step": [5000], "value": [0.5], "low": [0.4], "high": [0.7]}
    assert reader.read_curves(776, 778) == {"gap": {"step": [776, 777, 778], "value": [1, 9, 1]}}


@pytest.mark.parametrize("row_group_size", [None, 50])
def test_group_is_complete_across_batch_and_row_group_boundaries(run, row_group_size):
    groups = [[make_episode(answer=str(row)) for row in range(start, start + 3)] for start in range(0, 300, 3)]
    add_step(run, 4, *groups)
    path = run.get_episodes_path("train", 4)
    pq.write_table(pq.ParquetFile(path).read(), path, row_group_size=row_group_size)
    for row_index in (0, 49, 50, 127, 128, 299):
        start = row_index - row_index % 3
        actual = [(episode["row"], episode["answer"]) for episode in read_group(path, row_index, lambda role: None)]
        assert actual == [(row, str(row)) for row in range(start, start + 3)]


def test_token_spans_appear_once_a_checkpoint_has_the_tokenizer(run, http_get):
    text = "Ulm 日<|im_end|>"
    tokens = [*tiny._train_tokenizer().encode(text).ids, tiny.VOCAB_SIZE - 1]
    add_step(run, 4, [make_episode(turns=(make_turn(0, "system2", text, tokens=tokens),))])
    assert "token_spans" not in http_get("/api/group", file=4, row=0).json()[0]["turns"][0]
    with run.create_checkpoint({"step": 4}, keep=1) as checkpoint:
        tiny.save_tokenizer(checkpoint.get_model_directory("default"))
    spans = http_get("/api/group", file=4, row=0).json()[0]["turns"][0]["token_spans"]
    assert "".join(span_text for span_text, _ in spans) == f"{text}\ufffd"
    assert dict(spans)["日"] == -1.5
    assert sum(logprob for _, logprob in spans) == -0.5 * len(tokens)


def test_undecodable_bytes_omit_token_spans_but_keep_the_text(run):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    add_step(run, 4, [make_episode(turns=(make_turn(0, "system2", "???a", tokens=[0xC3, 0xA9, 0xFF, 256]),))])
    (turn,) = read_group(run.get_episodes_path("train", 4), 0, lambda role: tokenizer)[0]["turns"]
    assert turn["text"] == "???a"
    assert "token_spans" not in turn


def test_evaluation_directory_is_served_inside_its_run_and_standalone(run, http_get):
    directory = run.path / "evaluations" / "step-000003-a"
    episode = make_episode(answer="Graz")
    request = RolloutRequest(0, episode.task, 1, 0)
    with EvaluationDirectory(directory).acquire(load_config("quickstart"), {}, save_episodes=True) as writer:
        writer.get_pending_requests([request])
        writer.add_group(request, Group(0, (episode,)))
    assert get_answers(http_get("/api/episodes", split="evaluations/step-000003-a")) == ["Graz"]
    with view(directory, run.path, port=0) as viewer:
        summary = httpx.get(f"{viewer.url}api/runs", trust_env=False).json()[0]
        query = {"run": summary["name"], "split": summary["splits"][0]}
        assert get_answers(httpx.get(f"{viewer.url}api/episodes", params=query, trust_env=False)) == ["Graz"]


def test_nan_and_lone_surrogate_in_tool_arguments_give_valid_json(run, http_get):
    add_step(run, 4, [make_episode(calls=(ToolCall("add", {"a": float("nan"), "b": "\ud800"}, "", False),))])
    group = json.loads(http_get("/api/group", file=4, row=0).text, parse_constant=pytest.fail)
    assert group[0]["calls"][0]["arguments"] == {"a": "NaN", "b": "\ud800"}


def test_non_loopback_host_header_is_rejected(http_get):
    expected = {"localhost:9": 200, "[::1]": 200, "other.test": 403, "localhost.other.test": 403, "": 403}
    for route in ("/", "/api/runs"):
        assert {host: http_get(route, {"Host": host}).status_code for host in expected} == expected


def test_requests_without_the_viewers_token_are_refused(run):
    with view(run.path, port=0) as viewer, view(run.path, port=0) as other, httpx.Client(trust_env=False) as client:
        url = httpx.URL(viewer.url)
        for prefix in ("/", "//", "/é/", url.path[:-2] + "/", httpx.URL(other.url).path):
            for route in ("", "api/runs"):
                response = client.get(f"http://127.0.0.1:{url.port}{prefix}{route}")
                assert response.status_code == 403 and "marl view printed" in response.text
        assert client.get(viewer.url.removesuffix("/"), follow_redirects=True).url == url


def test_files_outside_the_run_directory_are_not_read(run, http_get, tmp_path):
    other_run = create_run(tmp_path / "other")
    add_step(other_run, 9, [make_episode(answer="Secret")])
    run.get_episodes_path("train", 9).symlink_to(other_run.get_episodes_path("train", 9))
    (run.path / "evaluations").mkdir()
    (run.path / "evaluations" / "linked").symlink_to(other_run.path)
    assert "Secret" not in get_answers(http_get("/api/episodes"))
    for query in [{}, {"run": "other"}, {"run": "../other"}, {"split": "../../other"}, {"split": "evaluations/linked"}]:
        assert http_get("/api/group", file=9, row=0, **query).status_code == 404
    (run.path / "metrics.jsonl").unlink()
    (run.path / "metrics.jsonl").symlink_to(other_run.path / "metrics.jsonl")
    assert "outside the run directory" in http_get("/api/curves").json()["error"]


def test_invalid_parameters_and_corrupt_files_are_reported(run, http_get):
    assert "Invalid value for first" in http_get("/api/episodes", first="soon").json()["error"]
    assert [http_get("/api/group", file=1, row=row).status_code for row in (-1, 3, "x")] == [404, 404, 400]
    run.get_episodes_path("train", 3).write_bytes(b"half a file")
    result = http_get("/api/episodes").json()
    assert (result["count"], result["corrupt"]) == (4, ["train-000003.parquet"])
    assert "is corrupt" in http_get("/api/group", file=3, row=0).json()["error"]
    with (run.path / "metrics.jsonl").open("a") as file:
        file.write("not JSON\n")
    assert "not a valid metrics record" in http_get("/api/runs").json()[0]["error"]
    (run.path / "config.yaml").write_text("roles: [")
    assert "config.yaml is invalid" in http_get("/api/runs").json()[0]["error"]
    shutil.rmtree(run.path)
    assert http_get("/api/runs").json()[0]["state"] == "unreadable"


def test_missing_run_and_unusable_port_are_rejected_at_startup(run, tmp_path):
    with pytest.raises(UserError, match="not a run directory"):
        view(run.path, tmp_path / "missing", port=0)
    with view(run.path, port=0) as viewer:
        for port in (httpx.URL(viewer.url).port, 70_000):
            with pytest.raises(UserError, match=f"Cannot listen on port {port}"):
                view(run.path, port=port)


def test_command_serves_until_sigint_without_importing_ray_or_torch(run):
    script = "import sys, marl.cli\ntry: marl.cli.main()\nfinally: print({'ray', 'torch'} & sys.modules.keys())"
    command = [sys.executable, "-c", script, "view", run.path, "--port=0"]
    # If pytest runs as a shell's background job, its children inherit an ignored SIGINT.
    enable_sigint = functools.partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=enable_sigint) as process:
        try:
            url = process.stdout.readline().split()[1]
            assert httpx.get(f"{url}api/runs", trust_env=False).json()[0]["step"] == 3
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("set()\n", 0)
