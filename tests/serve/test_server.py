"""End-to-end tests of one shared `marl serve` process. Order matters: the last tests update it and then stop it."""

import contextlib
import functools
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import marl
from tests.serve.checkpoints import PASSAGES, create_project, save_checkpoint

API_KEY = "a-key-for-these-tests"
REQUEST_LIMIT = 6
QUESTIONS = [f"Who is the mayor of town{index}?" for index in range(4)]


@dataclass
class ServerProcess:
    """A running `marl serve`, with authenticated clients."""

    url: str
    http: httpx.Client
    openai_client: openai.OpenAI
    directory: Path
    """Its working directory, with the exports `v1` and `v2`, the served symlink `current`, and server.log."""
    process: subprocess.Popen

    def create_completion(self, question, **options):
        messages = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": question}]
        return self.openai_client.chat.completions.create(model="marl", messages=messages, **options)

    def fetch_answer(self, question, **options):
        return self.create_completion(question, **options).choices[0].message.content

    def post_research(self, question, **options):
        return self.http.post("/v1/research", json={"question": question} | options)

    def stream_research(self, question):
        return self.http.stream("POST", "/v1/research", json={"question": question, "stream": True})

    def read_metric(self, name, **labels):
        """Return the sum of the samples of the metric `name` that have all of `labels`."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def read_log(self):
        return (self.directory / "server.log").read_text()

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def find_replicas(self, deployment_name):
        """Return the processes of the deployment's replicas, identified by their process titles."""
        replicas = []
        for process in self.list_descendants():
            with contextlib.suppress(psutil.Error):
                title = "".join(process.cmdline()[:1])
                if title.startswith("ray::ServeReplica") and title.rpartition(":")[2].split(".")[0] == deployment_name:
                    replicas.append(process)
        return replicas


@pytest.fixture(scope="module")
def server(model, tmp_path_factory, environment):
    """A server of a symlink to an export, whose run and source files have been deleted."""
    project = tmp_path_factory.mktemp("project")
    directory = tmp_path_factory.mktemp("server")
    settings = create_project(model(), project) | {"tools": {"spend": f"{project / 'flow.py'}:spend_quota"}}
    for step in (1, 2):
        run = save_checkpoint(project / "run", settings, step, model(seed=step))
        marl.export(run, project / "out").rename(directory / f"v{step}")
    shutil.rmtree(project)
    (directory / "current").symlink_to("v1")
    overrides = [
        f"serve.requests={REQUEST_LIMIT}",
        "serve.request_kib=64",
        "serve.refine_calls=12",
        "engine.kind=tests.cluster.faulty_engines:RecordingEngine",
    ]
    command = [sys.executable, "-m", "marl", "serve", "current", "--port=0", "--follow", *overrides]
    variables = os.environ | {"MARL_API_KEY": API_KEY}
    with (
        (directory / "server.log").open("w") as log,
        subprocess.Popen(command, cwd=directory, env=variables, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            first_line = process.stdout.readline().decode()
            assert first_line, (directory / "server.log").read_text()
            url = first_line.split()[-1]
            with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {API_KEY}"}, timeout=120) as http:
                openai_client = openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)
                yield ServerProcess(url, http, openai_client, directory, process)
        finally:
            process.terminate()


@functools.cache
def run_reference_episode(export, question):
    """Return the episode of `marl ask`, which the server's answers must match."""
    return marl.ask(export, question)


def iter_events(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line.startswith("data: "))


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"The condition did not hold within {timeout_seconds} s."
        time.sleep(0.02)


def test_openai_client_gets_the_answers_of_marl_ask_with_and_without_streaming(server):
    models = server.openai_client.models
    assert [model.id for model in models.list()] == [models.retrieve("marl").id]
    for question in QUESTIONS:
        episode = run_reference_episode(server.directory / "v1", question)
        completion = server.create_completion(question, temperature=0)
        *chunks, usage_chunk = server.create_completion(question, stream=True, stream_options={"include_usage": True})
        assert completion.choices[0].message.content == episode.answer != ""
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == episode.answer
        assert chunks[-1].choices[0].finish_reason == ("length" if episode.turns[-1].stop == "length" else "stop")
        assert completion.system_fingerprint == "v1@1"
        token_count = sum(sum(turn.usage) for turn in episode.turns)
        assert completion.usage.total_tokens == usage_chunk.usage.total_tokens == token_count


def test_episode_can_make_concurrent_calls(server):
    expected = run_reference_episode(server.directory / "v1", "concurrent").answer
    assert server.fetch_answer("concurrent", timeout=60) == expected


def test_chat_parameters_take_effect(server):
    fetch_answer = functools.partial(server.fetch_answer, QUESTIONS[0])
    full_answer = fetch_answer()
    truncated = server.create_completion(QUESTIONS[0], max_tokens=2).choices[0]
    assert truncated.finish_reason == "length"
    assert full_answer.startswith(truncated.message.content)
    assert truncated.message.content != full_answer
    stop_string = full_answer[-2:]
    assert fetch_answer(stop=stop_string) == full_answer[: full_answer.index(stop_string)]
    assert fetch_answer(temperature=1e-40) == full_answer
    seeded_answer = fetch_answer(temperature=1, seed=1)
    assert seeded_answer == fetch_answer(temperature=1, seed=1) != fetch_answer(temperature=1, seed=2)
    choices = server.create_completion(QUESTIONS[0], temperature=1, seed=1, n=2).choices
    assert choices[0].message.content == seeded_answer != choices[1].message.content
    assert fetch_answer(temperature=2) != fetch_answer(temperature=2)
    assert server.fetch_answer("unknown_tool").startswith("There is no tool named nothing.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("question", "options", "status", "message"),
    [
        (" ", {}, 400, "empty"),
        ("x y " * 500, {}, 400, "does not fit"),
        ("x" * 70_000, {}, 413, "64 KiB"),
        ("?", {"n": 0}, 400, "Invalid n"),
        ("?", {"tools": [{"type": "function"}]}, 400, "parameter: 'tools'"),
        ("outage", {}, 502, "The service is down."),
        ("bug", {}, 500, "See the server's log"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_errors_have_the_openai_format(server, question, options, status, message, stream):
    with pytest.raises(openai.APIStatusError) as raised:
        server.create_completion(question, stream=stream, **options)
    error = raised.value
    assert error.status_code == status
    assert message in error.body["message"]
    assert error.body.keys() == {"message", "type", "param", "code"}
    assert "private" not in str(error)


def test_research_streams_events_while_the_episode_runs(server, tmp_path):
    question = f"wait {tmp_path}"
    with server.stream_research(question) as response:
        events = iter_events(response)
        assert [next(events)["type"] for _ in range(3)] == ["call", "turn", "note"]
        (tmp_path / "resume").touch()
        turn, done = events
    assert (turn["type"], done["type"], len(done["trace"]["turns"])) == ("turn", "done", 2)
    assert turn["message"] == ""
    assert server.post_research(question).json()["answer"] == done["answer"]
    with server.stream_research("outage") as response:
        assert list(iter_events(response))[-1] == {"type": "error", "message": "The service is down."}


def test_sources_and_retrieve_use_the_exported_index(server):
    source = server.post_research(QUESTIONS[3]).json()["sources"][0]
    assert source == PASSAGES[3] | {"score": source["score"]}
    response = server.http.post("/retrieve", json={"queries": [QUESTIONS[3], ""], "topk": 3, "return_scores": True})
    (top_hit, _, _), empty_query_hits = response.json()["result"]
    assert top_hit["document"]["contents"] == '"Town 3"\nThe mayor of town3 is person3.'
    assert top_hit["score"] == source["score"]
    assert empty_query_hits == []
    assert server.http.post("/retrieve", json={"queries": ["town3"]}).json() == {"result": [[top_hit["document"]]]}


def test_requested_refinement_is_capped_by_the_server_limit(server):
    response = server.post_research(QUESTIONS[0], refine={"method": "marine", "calls": 1000})
    assert 2 < len(response.json()["trace"]["turns"]) <= 12


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_cancels_the_episode(server, tmp_path, stream):
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/v1/research", json={"question": f"wait {tmp_path}", "stream": stream}, timeout=1)
    wait_until((tmp_path / "canceled").exists)
    assert server.read_metric("marl_requests_in_flight") == 0


def test_disconnect_aborts_the_engine_request(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("s")  # The path must be short enough to fit in the context.
    with server.stream_research(f"stall {directory}"):
        wait_until((directory / "started").exists)
    wait_until((directory / "aborted").exists)
    assert server.read_metric("marl_requests_in_flight") == 0


def test_user_exception_class_crosses_replicas_and_bugs_are_logged_with_the_question(server):
    assert server.fetch_answer("spend") == "QuotaError 7 The limit is 7."
    assert server.post_research("bug 17").status_code == 500
    assert "The workflow was running task 0 ('bug 17')" in server.read_log()


def test_workflow_that_blocks_or_exits_fails_only_its_own_request(server, tmp_path):
    (replica,) = server.find_replicas("rollout")
    with ThreadPoolExecutor(2) as executor:
        waiting_request = executor.submit(server.create_completion, f"wait {tmp_path}")
        wait_until((tmp_path / "waiting").exists)
        blocking_request = executor.submit(server.post_research, f"block {tmp_path}")
        wait_until((tmp_path / "blocked").exists)
        (tmp_path / "resume").touch()
        assert server.create_completion(QUESTIONS[0]).choices
        assert waiting_request.result().choices
    block_response = blocking_request.result()
    exit_response = server.post_research("exit")
    assert (block_response.status_code, exit_response.status_code) == (500, 500)
    assert "flow.py" not in block_response.text + exit_response.text
    log = server.read_log()
    assert re.search(r"\('block /.*'\) blocked the event loop for .* at /\S+/flow.py:\d+.*serve.block_timeout", log)
    assert re.search(r"\('exit'\) called sys.exit\(3\) at /\S+/flow.py:\d+", log)
    assert server.find_replicas("rollout") == [replica]


def test_overload_gives_429_while_accepted_requests_complete(server, tmp_path):
    with ThreadPoolExecutor(REQUEST_LIMIT) as executor:
        accepted = [executor.submit(server.create_completion, f"wait {tmp_path}") for _ in range(REQUEST_LIMIT)]
        wait_until(lambda: server.read_metric("marl_requests_in_flight") == REQUEST_LIMIT)
        rejected = [server.post_research("?") for _ in range(10 * REQUEST_LIMIT)]
        readiness = server.http.get("/ready").json()
        (tmp_path / "resume").touch()
    assert {(response.status_code, response.headers["Retry-After"]) for response in rejected} == {(429, "1")}
    assert readiness == {"version": "v1@1", "replicas": {"agent": 1, "tools": 1, "rollout": 1}}
    assert all(request.result().choices for request in accepted)
    assert server.read_metric("marl_requests_total", status="429") == 10 * REQUEST_LIMIT


def test_every_route_except_health_requires_the_api_key(server):
    paths = [*server.http.get("/openapi.json").json()["paths"], "/", "/openapi.json", "/-/routes"]
    with httpx.Client(base_url=server.url) as client:
        for headers in ({}, {"Authorization": f"Bearer {API_KEY}x"}, {"Authorization": b"Basic \xff"}):
            accessible_paths = {
                path
                for path in paths
                for method in ("GET", "POST")
                if client.request(method, path, headers=headers).status_code != 401
            }
            assert accessible_paths == {"/health"}
        assert client.get("/health").status_code == 200
        assert "<textarea" in client.get("/", auth=("anyone", API_KEY)).text
        assert client.post("/v1/research", auth=("", API_KEY), content='{"question": "?"}').status_code == 415


@pytest.mark.parametrize("body", [b"[" * 60_000, b"\xff", b'{"question": "?", "temperature": NaN}', b""], ids=range(4))
def test_invalid_json_gives_400(server, body):
    response = server.http.post("/v1/research", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 400
    assert response.json()["error"]["message"]


def test_schemathesis_finds_no_server_error(server, tmp_path):
    options = [
        "--checks=not_a_server_error,response_schema_conformance",
        "--max-examples=15",
        "--seed=0",
        "--phases=fuzzing",
        f"--header=Authorization: Bearer {API_KEY}",
    ]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


def test_all_listening_sockets_are_on_loopback(server):
    listeners = [
        (process.name(), ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:")))
        for process in [psutil.Process(server.process.pid), *server.list_descendants()]
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    ]
    assert len(listeners) > 5
    assert [name for name, address in listeners if not address.is_loopback] == []


@pytest.mark.slow
def test_killed_engine_and_version_switch_lose_no_request_and_mix_no_versions(server, tmp_path):
    long_question = f"wait {tmp_path}"
    completions = []

    def send_requests_until_v2():
        while not completions or completions[-1].system_fingerprint != "v2@2":
            completions.append(server.create_completion(QUESTIONS[0]))

    with ThreadPoolExecutor(3) as executor:
        try:
            long_request = executor.submit(server.create_completion, long_question)
            load_generator = executor.submit(send_requests_until_v2)
            wait_until(lambda: completions and (tmp_path / "waiting").exists())
            (engine,) = server.find_replicas("agent")
            engine.kill()
            (server.directory / "next").symlink_to("v2")
            (server.directory / "next").replace(server.directory / "current")
            load_generator.result()
        finally:
            (tmp_path / "resume").touch()
    assert server.http.post("/reload", json={}).json() == {"version": "v2@2"}
    assert len(server.find_replicas("agent")) <= 2
    expected = {
        ("v1@1", run_reference_episode(server.directory / "v1", QUESTIONS[0]).answer),
        ("v2@2", run_reference_episode(server.directory / "v2", QUESTIONS[0]).answer),
    }
    actual = {(completion.system_fingerprint, completion.choices[0].message.content) for completion in completions}
    assert actual == expected
    long_answer = long_request.result().choices[0].message.content
    assert long_answer == run_reference_episode(server.directory / "v1", long_question).answer


def test_old_version_keeps_serving_if_the_new_one_cannot_start(server):
    old_version = server.create_completion("?").system_fingerprint
    broken_export = shutil.copytree(server.directory / "v1", server.directory / "v3", ignore=lambda *_: ["config.json"])
    (server.directory / "current").unlink()
    (server.directory / "current").symlink_to(broken_export)
    response = server.http.post("/reload", json={})
    assert response.status_code == 409
    assert "has no config.json" in response.text
    assert server.create_completion("?").system_fingerprint == old_version


def test_sigterm_drains_requests_and_leaves_no_process(server, tmp_path):
    descendants = server.list_descendants()
    with ThreadPoolExecutor(1) as executor:
        waiting_request = executor.submit(server.create_completion, f"wait {tmp_path}")
        wait_until((tmp_path / "waiting").exists)
        server.process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        (tmp_path / "resume").touch()
    assert waiting_request.result().choices
    assert server.process.wait(60) == 0
    _, survivors = psutil.wait_procs(descendants, 5)
    assert [process for process in survivors if process.status() != "zombie"] == []
