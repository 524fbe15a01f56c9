"""Evaluating and serving, on engines that reply at once."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import httpx

import marl
from benchmarks.features.data import generate_conversation
from benchmarks.features.feature import Calls, Feature, build_calls, build_separate_calls, write_config, write_rows
from benchmarks.features.scoring import USER_CODE
from benchmarks.workloads import SMOLLM
from cluster.runtime.connection import start_local_ray

REQUEST_COUNT = 10
SETTINGS = {
    "model": SMOLLM,
    "workflow": "direct",
    "roles": {"assistant": {"max_context": 8192, "max_tokens": 8}},
    "engine": {"kind": "benchmarks.latency:FixedLatencyEngine", "args": {"seconds": 0, "slots": 1024}},
}


def prepare_environment(directory: Path, turn_count: int) -> Calls:
    """Evaluate 20 episodes of an environment, with a reward in verl's signature and one in TRL's."""
    rewards = {f"{USER_CODE}:compute_verl_reward": 1, f"{USER_CODE}:compute_trl_reward": 1}
    rows = [{"seed": seed, "steps": turn_count} for seed in range(20)]
    settings = SETTINGS | {"workflow": f"{USER_CODE}:play_environment", "reward": rewards}
    config = write_config(directory, settings | {"data": {"eval": write_rows(directory / "rows.jsonl", rows)}})
    return build_separate_calls(lambda interface: build_calls("eval", config, out=str(directory / interface)))


class ChatServer:
    """One `marl serve` for all of the HTTP measurements."""

    url = ""

    @contextlib.contextmanager
    def start(self) -> Iterator[None]:
        with marl.serve(SETTINGS, "cluster.gpus=0", port=0, quiet=True) as server:
            self.url = server.url
            yield

    def prepare_history(self, _: Path, turn_count: int) -> Calls:
        return {"HTTP": functools.partial(self._send_requests, turn_count, choice_count=1)}

    def prepare_choices(self, _: Path, choice_count: int) -> Calls:
        return {"HTTP": functools.partial(self._send_requests, 12, choice_count)}

    def _send_requests(self, turn_count: int, choice_count: int) -> None:
        with httpx.Client(base_url=self.url, timeout=60) as client:
            for index in range(REQUEST_COUNT):
                body = {"messages": generate_conversation(index, turn_count)["messages"][:-1], "n": choice_count}
                client.post("/v1/chat/completions", json=body).raise_for_status()


SERVER = ChatServer()
FEATURES = [
    Feature(f"serve, {REQUEST_COUNT} histories", 12, "turns", SERVER.prepare_history, SERVER.start),
    Feature(f"serve, {REQUEST_COUNT} requests with n", 2, "choices", SERVER.prepare_choices, SERVER.start),
    Feature("eval, 20 episodes of an environment", 12, "turns", prepare_environment, start_local_ray),
]
