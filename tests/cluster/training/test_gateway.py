"""One run on Ray that trains agents on five other libraries, and one in a subprocess, through the gateway."""

import random
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import marl
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.runs.episode_store import read_groups
from marl.runs.run_directory import RunDirectory
from tests.cluster import user_code
from tests.cluster.training.third_party_agents import ROLES

CALLS = (
    '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call><|im_end|>',
    '<tool_call>{"name": "transfer_to_tam", "arguments": {}}</tool_call><|im_end|>',
)


@pytest.fixture(scope="module")
def tool_calling_model(model, tmp_path_factory):
    """A tiny model that has memorized how `CALLS` continue, and otherwise writes a few random tokens."""
    directory = shutil.copytree(model(), tmp_path_factory.mktemp("gateway") / "model")
    chat = ChatTokenizer(model())
    network = AutoModelForCausalLM.from_pretrained(directory)
    optimizer = torch.optim.Adam(network.parameters(), 5e-3)
    rng = random.Random(0)
    for step in range(120):
        call = chat.encode(CALLS[step % 2]).tolist()
        text = [call[-1] if rng.random() < 0.08 else rng.randrange(3, 480) for _ in range(rng.randrange(10, 200))]
        tokens = torch.tensor([text + call])
        network(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(directory)
    return str(directory)


@pytest.mark.slow
def test_agents_on_other_libraries_train_through_a_tool_round_trip(ray_cluster, tool_calling_model, tmp_path, capfd):
    settings = user_code.build_settings(tool_calling_model, tmp_path)
    settings["workflow"] = "tests.cluster.training.third_party_agents:run_all_agents"
    role_settings = {"max_tokens": 64, "max_context": 1024, "temperature": 0.7, "pool": "shared"}
    settings["roles"] = {role: dict(role_settings) for role in ROLES}
    settings["data"]["eval_limit"] = 0
    settings["train"] |= {"steps": 1, "questions": 1, "episodes": 2}
    settings["rollout"] = {"block_timeout": 120}
    trained = marl.train(settings)

    run = RunDirectory(tmp_path / "run")
    ((group, _),) = read_groups(run.get_episodes_path("train", 1))
    for episode in group.episodes:
        assert episode.error is None
        assert {turn.role for turn in episode.turns if "Rain in" in turn.message} == set(ROLES) - {"triage"}
    turns = [turn for episode in group.episodes for turn in episode.turns]
    assert any(turn.trainable and turn.tool_calls and not turn.tool_calls[0].is_malformed for turn in turns)
    (metrics,) = trained.metrics
    for role in ROLES:
        assert metrics[f"{role}/targets"] == sum(
            len(turn.tokens) for turn in turns if turn.trainable and turn.role == role
        )
    assert metrics["logprob_gap"] < 1e-4
    assert metrics["fork_rate"] < 0.5
    assert capfd.readouterr().err.count("top_p") == 1


def test_ask_runs_a_blocking_agent_without_ray(tool_calling_model):
    workflow = "tests.cluster.training.third_party_agents:run_blocking_agent"
    settings = {"model": tool_calling_model, "workflow": workflow, "roles": {"sync": {"max_tokens": 32}}}
    episode = marl.ask(settings | {"cluster": {"gpus": 0}}, "Weather?", quiet=True)
    assert "Rain in" in episode.turns[-1].message
