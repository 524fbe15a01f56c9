"""Serving with vLLM, the default engine on a GPU."""

import httpx
import pytest
import torch

import marl
from tests.serve.checkpoints import create_project, save_checkpoint
from tests.tiny import SMALL_VLLM_ARGS

QUESTIONS = [f"Who is the mayor of town{index}?" for index in range(8)]


def fetch_answer(url, question):
    response = httpx.post(f"{url}/v1/research", json={"question": question}, timeout=120)
    return response.raise_for_status().json()["answer"]


@pytest.mark.vllm
def test_each_version_on_vllm_matches_its_cpu_answers(model, tmp_path):
    settings = create_project(model(), tmp_path)
    runs = [save_checkpoint(tmp_path / f"v{seed}", settings, 1, model(seed=seed)) for seed in (1, 2)]
    hardware = {"cluster.gpus": 1, "dtype": "bfloat16"} if torch.cuda.is_available() else {}
    engine = {"engine.kind": "vllm", "engine.args": SMALL_VLLM_ARGS | {"enforce_eager": True}}
    expected_by_version = [[marl.ask(run, question).answer for question in QUESTIONS] for run in runs]

    def count_matches(url):
        """Return how many served answers equal those of each version. bfloat16 can flip a near tie, so not all do."""
        answers = [fetch_answer(url, question) for question in QUESTIONS]
        return [sum(map(str.__eq__, answers, expected)) for expected in expected_by_version]

    with marl.serve(runs[0], hardware, engine, port=0, quiet=True) as server:
        v1_matches, v2_matches = count_matches(server.url)
        assert v1_matches >= 4 > v2_matches
        server.roll_out(runs[1])
        v1_matches, v2_matches = count_matches(server.url)
        assert v2_matches >= 4 > v1_matches
