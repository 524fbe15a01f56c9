"""Runs a workflow on a task and scores its answer. Training, evaluation, `marl ask` and serving all use it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace

from marl.agents.budget import OutOfBudget
from marl.agents.team import EventCallback, RolloutDependencies, Team, Workflow
from marl.agents.wrapper import WorkflowWrapper
from marl.errors import BadCall, ContextFull, Outage, UnknownNameError, UserError
from marl.records import OVERLONG_PROMPT_COUNT, Episode, Group, Task
from marl.rewards.scorer import Scorer, Scores, add_scores
from marl.rollout.episode_scope import ABORTED_NOTE_KIND, EpisodeAborted, EpisodeScope, describe_task
from marl.rollout.sampling import bind_truncation
from marl.rollout.scoring import add_group_scores, name_workflow_rewards, score_roles
from marl.rollout.workflow_call import open_endpoints
from marl.seeding import derive_seed
from marl.system.tracebacks import TRACEBACK_NOTE_KIND

EXPECTED_ERROR_TYPES = (UnknownNameError, UserError, Outage, BadCall, ContextFull, OutOfBudget)
"""The exceptions from a workflow that are not bugs, from the most to the least severe."""


@dataclass(frozen=True, slots=True)
class RolloutRequest:
    """A request for one group of episodes on a task."""

    group_id: int
    task: Task
    episode_count: int
    seed: int
    temperature: float | None = None
    """Overrides the temperature of every role."""
    is_scored: bool = True
    """False for a task without gold answers. `team.check` is then disabled too."""
    allow_checks: bool = True
    """Whether `team.check` is allowed."""
    skipped_indices: frozenset[int] = frozenset()
    """The indices of the episodes that an earlier request has already run."""
    wrapper: WorkflowWrapper | None = None
    """Overrides the runner's wrapper, for example to refine with other settings."""
    step: int = 0
    """The training step that the group is for, or 0 outside training. Lower steps are admitted first."""
    top_p: float = 1.0
    top_k: int = 0

    @property
    def episode_indices(self) -> list[int]:
        """The indices of the episodes to run."""
        return [index for index in range(self.episode_count) if index not in self.skipped_indices]


@dataclass(frozen=True)
class EpisodeRunner:
    """Runs and scores the episodes of one workflow. `marl.rollout.factory.create_runner` builds it from a config."""

    workflow: Workflow
    scorer: Scorer
    dependencies: RolloutDependencies
    role_scorers: Mapping[str, Scorer] = field(default_factory=dict)
    """The scorer of each role that has an individual reward."""
    wrapper: WorkflowWrapper | None = None
    """If None, an episode runs the workflow once."""
    timeout_seconds: float | None = None
    """The time limit of one episode, including its reward."""

    async def run_group(self, request: RolloutRequest, on_episode_end: Callable[[], object] = lambda: None) -> Group:
        """Run the episodes of `request` concurrently, and call `on_episode_end` after each."""

        async def run_and_notify(episode_index: int) -> Episode:
            episode = await self.run_episode(request, episode_index)
            on_episode_end()
            return episode

        episodes = await asyncio.gather(*map(run_and_notify, request.episode_indices))
        if request.is_scored and any(scorer.has_group_terms for scorer in (self.scorer, *self.role_scorers.values())):
            episodes = await self._score_group(request, episodes)
        return Group(request.group_id, tuple(episodes))

    async def run_episode(
        self, request: RolloutRequest, episode_index: int = 0, on_event: EventCallback | None = None
    ) -> Episode:
        """Run and score one episode of `request`. An outage or an abort is returned in `Episode.error`.

        `on_event` is called with each turn, tool call and note as it is recorded. Rewards that take a whole group
        are left to `run_group`.
        """
        task = request.task
        wrapper = request.wrapper or self.wrapper
        scores_by_answer: dict[str, Scores] = {}

        async def score_answer(answer: str) -> Scores:
            """Return the scores of `answer`, cached so that an answer passed to `team.check` is not scored again."""
            if answer not in scores_by_answer or not self.scorer.depends_only_on_answer:
                episode = _build_episode(task, team, answer)
                scores_by_answer[answer] = await self.scorer.score_alone(episode, request.step)
            return scores_by_answer[answer]

        async def check_answer(answer: str) -> float:
            return (await score_answer(answer))["reward"]

        seed = derive_seed(request.seed, request.group_id, episode_index)
        can_check = request.is_scored and request.allow_checks
        dependencies = bind_truncation(self.dependencies, request.top_p, request.top_k)
        team = Team(dependencies, seed, request.temperature, check_answer if can_check else None, on_event)
        answer = ""

        async def generate_and_score() -> Scores:
            nonlocal answer  # An episode keeps its answer even if the reward fails.
            try:
                answer = await self._generate_answer(task, team, wrapper)
            except Exception as error:
                error.add_note(f"The workflow was running {describe_task(task)}.")
                raise
            if team.counts[OVERLONG_PROMPT_COUNT] and not (answer or team.turns):  # The model has had no part in it.
                raise Outage("The question does not fit in the context. Shorten it, or raise roles.NAME.max_context.")
            if not request.is_scored:
                return {}
            episode = _build_episode(task, team, answer)
            if self.scorer.depends_only_on_answer:
                team_scores = await score_answer(answer)
            else:
                team_scores = await self.scorer.score_episode(episode, request.step)
            role_scores = await score_roles(self.role_scorers, episode, request.step)
            scores = add_scores(team_scores, role_scores, name_workflow_rewards(team.rewards))
            if wrapper:
                scores = add_scores(scores, await wrapper.compute_extra_scores(team, score_answer))
            return scores

        try:
            scores = await EpisodeScope(task).run(generate_and_score(), self.timeout_seconds)
        except (Outage, EpisodeAborted) as error:
            return _mark_failed(_build_episode(task, team, answer), error)
        finally:
            team.forbid_checks()  # This breaks a reference cycle, so the episode's memory is reused at once.
        return replace(_build_episode(task, team, answer), scores=scores)

    async def _score_group(self, request: RolloutRequest, episodes: list[Episode]) -> list[Episode]:
        """Add the rewards that take a whole group. They have a timeout of their own, and fail all `episodes` alike."""
        scored = [episode for episode in episodes if episode.error is None]
        try:
            scoring = add_group_scores(self.scorer, self.role_scorers, scored, request.step)
            results = await EpisodeScope(request.task).run(scoring, self.timeout_seconds)
        except (Outage, EpisodeAborted) as error:
            results = [_mark_failed(episode, error) for episode in scored]
        replacements = dict(zip(scored, results, strict=True))
        return [replacements.get(episode, episode) for episode in episodes]

    async def _generate_answer(self, task: Task, team: Team, wrapper: WorkflowWrapper | None) -> str:
        """Run the workflow without the gold answers. An uncaught error that the model caused gives an empty answer."""
        task = task.redact_answers()
        try:
            if wrapper:
                return await wrapper.run_workflow(self._run_workflow, task, team)
            return await self._run_workflow(task, team)
        except (ContextFull, OutOfBudget):
            team.counts["capped"] = 1
            return ""
        except BadCall as error:
            team.count("bad_calls")
            team.note("bad_call", error=str(error))
            return ""

    async def _run_workflow(self, task: Task, team: Team) -> str:
        """Run the workflow once. Raise `UserError` for an unknown tool or argument name, or an answer of wrong type."""
        try:
            with open_endpoints(team):
                answer = await _unwrap_exception_group(self.workflow(task, team))
        except UnknownNameError as error:
            # Scored as an empty answer, a typo in the workflow would look like a model that does not learn.
            raise UserError(
                f"{error} Fix the name in the workflow's team.call or, if a model wrote it, catch marl.BadCall."
            ) from None
        if not isinstance(answer, str):
            raise UserError(
                f"A workflow must return its answer as a str, such as turn.content, not {type(answer).__name__}."
            )
        return answer


async def _unwrap_exception_group(workflow_run: Awaitable[str]) -> str:
    """Await `workflow_run`, and raise the most severe member of an `ExceptionGroup` in place of the group.

    An `asyncio.TaskGroup` raises such groups. A group that contains an unexpected exception propagates unchanged.
    """
    try:
        return await workflow_run
    except ExceptionGroup as group:
        _, unexpected_errors = group.split(EXPECTED_ERROR_TYPES)
        if unexpected_errors:
            raise
        subgroups = (group.subgroup(error_type) for error_type in EXPECTED_ERROR_TYPES)
        error: Exception = next(subgroup for subgroup in subgroups if subgroup)
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None


def _build_episode(task: Task, team: Team, answer: str) -> Episode:
    """Return what `team` has recorded so far, as an episode without scores."""
    return Episode(
        task, tuple(team.turns), tuple(team.calls), answer, counts=dict(team.counts), notes=tuple(team.notes)
    )


def _mark_failed(episode: Episode, error: Outage | EpisodeAborted) -> Episode:
    """Return `episode` without scores, and with the message of `error` and a note on its cause."""
    notes = list(episode.notes)
    if isinstance(error, EpisodeAborted):
        notes.append({"kind": ABORTED_NOTE_KIND})
    elif error.tool_traceback:
        notes.append({"kind": TRACEBACK_NOTE_KIND, "text": error.tool_traceback})
    return replace(episode, scores={}, error=str(error) or type(error).__name__, notes=tuple(notes))
