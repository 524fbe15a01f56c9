"""The settings and the workflow for operator training. Ray workers import this module."""

import random

ANSWERS = ("river", "mayor")
SETTINGS = {
    "workflow": "tests.marl.workflows.operator_workflow:guess_answer",
    "reward": "em",
    "policies": {"default": {"frozen": True}, "operator": {"lora": 8}},
    "roles": {"solver": {"max_tokens": 1, "pool": "adapters"}, "operator": {"system": ""}},
    "refine": {"method": "marine", "role": "operator", "steps": 0, "rounds": 1, "batch": 4},
}


async def guess_answer(task, team):
    """Take one turn, and return one of `ANSWERS` at random. A tiny model could not write either."""
    await team.agent("solver").ask(task.question)
    return random.Random(team.seed).choice(ANSWERS)
