"""A user's mapper, rewards and workflow. Actors import this module, so it must not import torch."""

from typing import Any

import marl


def map_row(row: dict[str, Any]) -> dict[str, Any]:
    return {"question": row["question"], "answers": row["answer"]}


def compute_verl_reward(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> Any:
    return {"score": len(solution_str) % 2, "length": len(solution_str)}


def compute_trl_reward(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    return [len(completion) % 2 for completion in completions]


async def play_environment(task: marl.Task, team: marl.Team) -> str:
    """Take as many turns as the task's `steps`, with a reward for each."""
    agent = team.agent("assistant")
    for step in range(task.metadata["steps"]):
        turn = await agent.ask(f"Observation {step}.")
        team.add_reward(0.1)
    return turn.content
