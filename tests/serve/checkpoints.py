"""Creates runs with checkpoints without training, and the workflow and corpus files that they refer to."""

import json
import warnings

import torch
import torch.distributed.checkpoint as dcp

from marl.config import load_config
from marl.models.hub import copy_config_and_tokenizer, find_local_copy
from marl.models.lora import LoraLayers
from marl.runs.run_directory import RunDirectory
from tests import tiny

WORKFLOW_SOURCE = '''
import asyncio, pathlib, sys, time, marl
from prompting import build_prompt

class QuotaError(marl.BadCall):
    def __init__(self, *, limit):
        super().__init__(f"The limit is {limit}.")
        self.limit = limit

def spend_quota(amount: int):
    raise QuotaError(limit=amount - 1)

async def run_workflow(task, team):
    """Search and take two turns. The question's first word can select a command that injects a fault."""
    command, _, directory = task.question.partition(" ")
    hits = await team.call("search", query=task.question)
    draft = await team.agent("agent").ask(build_prompt(task.question, hits))
    team.note("drafted", hits=len(hits))
    if command == "wait":
        try:
            pathlib.Path(directory, "waiting").touch()
            while not pathlib.Path(directory, "resume").exists():
                await asyncio.sleep(0.02)
        except asyncio.CancelledError:
            pathlib.Path(directory, "canceled").touch()
            raise
    if command == "outage":
        raise marl.Outage("The service is down.")
    if command == "bug":
        raise KeyError("a private detail")
    if command == "concurrent":
        turns = await asyncio.gather(*(team.agent("agent").ask(str(index)) for index in range(16)))
        await asyncio.gather(*(team.call("search", query=str(index)) for index in range(16)))
        return "".join(turn.text for turn in turns)
    if command == "block":
        pathlib.Path(directory, "blocked").touch()
        time.sleep(3600)
    if command == "exit":
        sys.exit(3)
    if command == "spend":
        try:
            await team.call("spend", amount=8)
        except QuotaError as error:
            return f"{type(error).__name__} {error.limit} {error}"
    if command == "unknown_tool":
        try:
            await team.call("nothing")
        except marl.BadCall as error:
            return str(error)
    return draft.text + (await team.agent("agent").ask(draft.text)).text
'''
PROMPTING_SOURCE = "def build_prompt(question, hits):\n    return ' '.join([*(hit.text for hit in hits), question])\n"
"""A second module, which an export must copy because the workflow imports it."""
PASSAGES = [
    {"id": str(index), "title": f"Town {index}", "text": f"The mayor of town{index} is person{index}."}
    for index in range(20)
]


def create_project(model, directory):
    """Write the workflow and its corpus to `directory`, and return settings that use them with `model`."""
    (directory / "flow.py").write_text(WORKFLOW_SOURCE)
    (directory / "prompting.py").write_text(PROMPTING_SOURCE)
    (directory / "passages.jsonl").write_text("".join(json.dumps(passage) + "\n" for passage in PASSAGES))
    return {
        "model": model,
        "dtype": "float32",
        "workflow": f"{directory / 'flow.py'}:run_workflow",
        "roles": {"agent": {"max_tokens": 4, "max_context": 256}},
        "search": {"corpus": str(directory / "passages.jsonl"), "top_k": 2},
        "cluster": {"gpus": 0},
    }


def save_checkpoint(run_directory, settings, step, trained_model):
    """Save a checkpoint and return the run's path.

    A fully trained policy gets the weights of `trained_model`, and a LoRA policy gets random adapter weights.
    """
    run = RunDirectory(run_directory)
    with run.acquire(load_config(settings), {}) as config:
        write_checkpoint(run, config, step, trained_model)
    return run.path


def write_checkpoint(run, config, step, trained_model):
    """Do the same as `save_checkpoint`, in a run that is already locked."""
    policies = {name: policy for name, policy in config.local_policies.items() if policy.is_trainable}
    policy_states = {name: _build_policy_state(policy) for name, policy in policies.items()}
    state = {"step": step, "dtype": "float32", "policies": policy_states}
    with run.create_checkpoint(state, keep=1) as checkpoint:
        weights = {name: {"weights": _create_weights(policy, trained_model)} for name, policy in policies.items()}
        for name, policy in policies.items():
            copy_config_and_tokenizer(find_local_copy(policy.model), checkpoint.get_model_directory(name))
        with warnings.catch_warnings(action="ignore"):
            dcp.save(weights, checkpoint_id=checkpoint.shard_directory, no_dist=True)


def _build_policy_state(policy):
    lora_fields = {"rank": policy.lora, "alpha": 2 * policy.lora} if policy.lora else {}
    return {"model": policy.model} | lora_fields


def _create_weights(policy, trained_model):
    if not policy.lora:
        return {name: weight.data for name, weight in tiny.load_reference_model(trained_model).named_parameters()}
    # Bypass the cache, so that LoraLayers does not modify a model that other tests share.
    shapes = LoraLayers(tiny.load_reference_model.__wrapped__(policy.model)).get_weight_shapes(policy.lora)
    return {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
