"""Runs every method on the held-out questions, in this process, through one `ReplyCache`.

Attempt i has the same prompt and seed under each method, so it is sampled once. Each method is still charged for it.
"""

import asyncio
import contextlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from actors.engines.hf.engine import TransformersEngine
from benchmarks.operators.reply_cache import ReplyCache
from benchmarks.scripted_judge import build_choice_reply, parse_options
from cluster.planning.placement import GpuAllocation
from cluster.planning.plan import Plan
from marl.config.refine import RefineMethod
from marl.engine import Generate, Reply, Request
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.records import Episode, Task
from marl.rewards import f1
from marl.rollout.factory import create_runner
from marl.rollout.runner import RolloutRequest
from marl.rollout.tool_setup import create_tool_executor
from marl.system.concurrency import gather_or_cancel
from marl.workflows.refine.judge import MAX_LOG_ODDS
from marl.workflows.refine.runner import RefinementWrapper
from marl.workflows.refine.structured_output import OPERATOR_ROLE

CONCURRENT_QUESTIONS = 16


@dataclass(frozen=True)
class Method:
    """One row of the comparison."""

    name: str
    refine_method: RefineMethod
    operator: str = "untrained"
    """`untrained`, `trained` or `oracle`."""


ONE_SAMPLE = Method("one greedy sample", "none")
SELF_CONSISTENCY = Method("self-consistency", "self-consistency")
METHODS = (
    SELF_CONSISTENCY,  # It comes first because it samples the most attempts in one batch.
    ONE_SAMPLE,
    Method("best-of-N", "best-of-n"),
    Method("self-refine", "self-refine"),
    *(Method(f"MARINE, {operator} operator", "marine", operator) for operator in ("untrained", "trained", "oracle")),
)


def bind_operator(generate: Generate, operator: str, task: Task, tokenizer: ChatTokenizer) -> Generate:
    """Return `generate` with the operator's adapter, without it, or with an oracle that prefers the higher F1."""

    async def generate_reply(request: Request) -> Reply:
        if operator == "oracle" and request.allowed_tokens:
            first, second = (f1(option, task) for option in parse_options(tokenizer.decode(request.prompt.tolist())))
            return build_choice_reply(request, MAX_LOG_ODDS * ((first > second) - (first < second)))
        return await generate(request if operator == "trained" else replace(request, adapter=None))

    return generate_reply


async def run_methods(plan: Plan, tasks: Sequence[Task], cache_path: Path) -> dict[Method, list[Episode]]:
    """Return the episode of each method on each of `tasks`. `plan` has the trained adapter."""
    config = plan.config
    pool = config.role_pools[OPERATOR_ROLE]
    engine = TransformersEngine(plan.build_engine_spec(pool, GpuAllocation(), training=False)[1])
    cache = ReplyCache(engine.generate, cache_path)
    executor = create_tool_executor(config, plan.index_directory)
    semaphore = asyncio.Semaphore(CONCURRENT_QUESTIONS)

    async def run_method(method: Method, index: int, task: Task) -> Episode:
        generate = bind_operator(cache.generate, method.operator, task, plan.chat_tokenizers[OPERATOR_ROLE])
        runner = create_runner(config, plan.chat_tokenizers, {pool: generate}, executor.specs, executor.call)
        refine = config.refine.model_copy(update={"method": method.refine_method})
        if method.refine_method == "self-refine":  # System 2 must read the feedback.
            refine.blind = ["system1"]
        wrapper = RefinementWrapper(refine, score_oracle=True)
        request = RolloutRequest(index, task, 1, config.seed, temperature=0, allow_checks=False, wrapper=wrapper)
        episode = await runner.run_episode(request)
        if episode.error:
            raise RuntimeError(f"{method.name} failed on question {task.id}: {episode.error}")
        return episode

    async def run_question(index: int, task: Task) -> list[Episode]:
        async with semaphore:
            episodes = [await run_method(method, index, task) for method in METHODS]
        print(f"Finished question {index + 1} of {len(tasks)}", file=sys.stderr, flush=True)
        return episodes

    with contextlib.closing(executor):
        episodes_by_task = await gather_or_cancel(run_question(index, task) for index, task in enumerate(tasks))
    await engine.close()
    return dict(zip(METHODS, map(list, zip(*episodes_by_task, strict=True)), strict=True))
