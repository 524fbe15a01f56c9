"""Sends each request to the deployed version of the team, and switches versions without interrupting an episode."""

import asyncio
import logging
import random
from typing import Any

from marl.config import Config
from marl.config.refine import RefineConfig
from marl.errors import Outage, UserError
from marl.records import Task
from marl.retrieval.factory import is_search_configured
from marl.rollout.episode_scope import EpisodeAborted
from marl.rollout.runner import RolloutRequest
from marl.system.concurrency import gather_or_cancel
from marl.workflows.refine.runner import RefinementWrapper
from serve.api.errors import NO_RETRY_HEADERS, ApiError
from serve.api.metrics import ServerMetrics
from serve.api.schemas import MAX_PASSAGES_PER_REQUEST, BaseRequest, RetrieveRequest
from serve.deployment.applications import DeployedVersion
from serve.deployment.handle_calls import EventCallback, call_with_retries
from serve.deployment.messages import WorkflowRequest, WorkflowResult
from serve.deployment.private_api import initialize_router

logger = logging.getLogger("marl.serve")

MIN_TEMPERATURE = 0.01
"""A lower temperature means greedy decoding, because logits overflow when divided by a much smaller number."""
REFINEMENT_TIME_FRACTION = 0.9
"""The fraction of `serve.seconds` that refinement may use, so that it returns an answer before the timeout."""


class RequestDispatcher:
    """Calls the workflow deployment of the version `deployed`, and converts its failures to `ApiError`."""

    def __init__(self, deployed: DeployedVersion) -> None:
        self.deployed = deployed
        self.metrics = ServerMetrics()
        self._accepting = asyncio.Event()
        self._accepting.set()

    @property
    def is_paused(self) -> bool:
        """Whether new requests are waiting for the next version."""
        return not self._accepting.is_set()

    async def switch_version(self, deployed: DeployedVersion | None) -> None:
        """Send new requests to `deployed`, or pause them if it is None, and wait for the previous version to drain."""
        previous = self.deployed
        if deployed:
            self.deployed = deployed
            self._accepting.set()
        else:
            self._accepting.clear()
        if previous.pending_requests:
            await asyncio.wait(previous.pending_requests)
        await previous.handle.shutdown_async()

    async def run_episode(
        self,
        task: Task,
        request: BaseRequest,
        on_event: EventCallback | None = None,
        choice_index: int = 0,
        **options: Any,
    ) -> tuple[WorkflowResult, str]:
        """Run the workflow on `task`, and return the result and the name of the version that produced it.

        `on_event` receives each turn, tool call and note as a JSON object. `options` are fields of `WorkflowRequest`.
        `choice_index` distinguishes the seeds of one request's episodes.
        """
        deployed = await self._wait_for_version()
        rollout = _build_rollout_request(task, choice_index, request, deployed.config)
        workflow_request = WorkflowRequest(rollout, include_prompts=deployed.config.serve.show_prompts, **options)
        method_name = "stream_episode" if on_event else "run_episode"
        result: WorkflowResult = await _call_workflow_deployment(
            deployed, method_name, workflow_request, on_event=on_event
        )
        self.metrics.record_tokens(result.prompt_tokens, result.reply_tokens)
        if result.is_question_too_long:
            message = "The question does not fit in the context (roles.NAME.max_context). Shorten the question."
            raise ApiError(400, "context_length_exceeded", message)
        if result.error:
            raise ApiError(502, "outage", result.error)
        if result.is_capped_before_first_turn:
            message = "refine.calls, refine.tokens or refine.seconds allows no first turn. Raise the budget."
            raise ApiError(400, "no_attempt", message)
        return result, deployed.version

    async def run_episodes(
        self, task: Task, request: BaseRequest, episode_count: int, **options: Any
    ) -> list[tuple[WorkflowResult, str]]:
        """Return the results of `episode_count` concurrent calls of `run_episode`. One failure cancels the others."""
        limit = self.deployed.config.serve.requests
        if episode_count > limit:
            raise ApiError(400, "invalid_value", f"n={episode_count} exceeds serve.requests={limit}. Lower n.", "n")
        if episode_count > 1 and len(self.deployed.pending_requests) + episode_count > limit:
            message = f"n={episode_count} would exceed serve.requests={limit} episodes in flight. Retry later."
            raise ApiError(429, "rate_limit_exceeded", message, headers={"Retry-After": "1"})
        runs = (self.run_episode(task, request, choice_index=index, **options) for index in range(episode_count))
        # An eager start registers each episode before another request is checked against the limit.
        return await gather_or_cancel([asyncio.eager_task_factory(asyncio.get_running_loop(), run) for run in runs])

    async def retrieve_passages(self, request: RetrieveRequest) -> str:
        """Search the team's corpus, and return the JSON body of the response."""
        deployed = await self._wait_for_version()
        if not is_search_configured(deployed.config.search):
            raise ApiError(404, "not_found", "/retrieve is unavailable because search.corpus is not set.")
        top_k = request.topk or deployed.config.search.top_k
        if top_k * len(request.queries) > MAX_PASSAGES_PER_REQUEST:
            message = (
                f"{len(request.queries):,} queries with topk={top_k} exceed the limit of "
                f"{MAX_PASSAGES_PER_REQUEST:,} passages per request. Send fewer queries, or lower topk."
            )
            raise ApiError(400, "too_large", message, "queries")
        return await _call_workflow_deployment(
            deployed, "retrieve_passages", request.queries, top_k, request.return_scores
        )

    async def _wait_for_version(self) -> DeployedVersion:
        """Return the current version, waiting while requests are paused."""
        while self.is_paused:
            await self._accepting.wait()
        return self.deployed


async def _call_workflow_deployment(
    deployed: DeployedVersion, method_name: str, *arguments: Any, on_event: EventCallback | None = None
) -> Any:
    """Call `WorkflowReplica.<method_name>` within `serve.seconds`. Raise ApiError on any failure."""
    timeout_seconds = deployed.config.serve.seconds
    request_done = asyncio.get_running_loop().create_future()
    deployed.pending_requests.add(request_done)
    initialize_router(deployed.handle)
    timeout = asyncio.timeout(timeout_seconds)
    try:
        async with timeout:
            return await call_with_retries(getattr(deployed.handle, method_name), *arguments, on_event=on_event)
    except Outage as outage:
        raise ApiError(502, "outage", str(outage)) from None
    except Exception as error:
        if timeout.expired():
            message = f"The request timed out after serve.seconds={timeout_seconds:g} s."
            raise ApiError(504, "timeout", message, headers=NO_RETRY_HEADERS) from None
        if isinstance(error, UserError | EpisodeAborted):
            logger.error("The workflow failed: %s", " ".join([str(error), *getattr(error, "__notes__", ())]))
        else:
            logger.exception("The workflow failed: %s", error)
        message = "The workflow failed. See the server's log for the cause."
        raise ApiError(500, "workflow_failed", message, headers=NO_RETRY_HEADERS) from None
    finally:
        deployed.pending_requests.discard(request_done)
        request_done.set_result(None)


def _build_rollout_request(task: Task, choice_index: int, request: BaseRequest, config: Config) -> RolloutRequest:
    """Return the request for one unscored episode. Its temperature and seed default to those of `marl ask`.

    The exception is a request that samples without a `seed`, which gets a random one.
    """
    if not task.question.strip():
        raise ApiError(400, "invalid_value", "The question is empty. Send at least one non-whitespace character.")
    temperature = config.eval.temperature if request.temperature is None else request.temperature
    if temperature < MIN_TEMPERATURE:
        temperature = 0
    if request.top_p == 0:
        temperature = 0
    seed = request.seed
    if seed is None:
        seed = random.getrandbits(63) if temperature else config.seed
    return RolloutRequest(
        group_id=choice_index,
        task=task,
        episode_count=1,
        seed=seed,
        temperature=temperature,
        top_p=request.top_p or config.eval.top_p,
        top_k=config.eval.top_k if request.top_k is None else max(request.top_k, 0),
        is_scored=False,
        wrapper=RefinementWrapper(_build_refine_config(request, config)),
    )


def _build_refine_config(request: BaseRequest, config: Config) -> RefineConfig:
    """Return `config.refine`, overridden by `request.refine` and capped by the limits in `config.serve`."""
    refine = config.refine
    limits = RefineConfig(calls=None, seconds=REFINEMENT_TIME_FRACTION * config.serve.seconds)
    if request.refine:
        if not config.serve.refine_calls and request.refine.method != "none":
            message = "Refinement on request is disabled by serve.refine_calls=0. Remove the parameter refine."
            raise ApiError(400, "unsupported_parameter", message, "refine")
        refine = refine.model_copy(update=request.refine.model_dump(exclude_none=True))
        limits.calls = config.serve.refine_calls
        limits.tokens = config.serve.refine_tokens
    return refine.with_budget_limits(limits)
