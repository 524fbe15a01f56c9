"""The object that a workflow receives: a team, which creates agents, calls tools and records the episode."""

import copy
import functools
import itertools
import json
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from marl.agents.agent import Agent, AgentContext, PromptPrefix, Turns, validate_turns
from marl.agents.budget import Budget
from marl.agents.conversation import Conversation, TextConversation, TokenConversation
from marl.agents.endpoint import Endpoint
from marl.agents.transcript import Transcript
from marl.config.team import RoleConfig
from marl.engine import Generate
from marl.errors import UnknownNameError, UserError, suggest_name
from marl.inference.chat_tokenizer import ChatTokenizer
from marl.inference.openai_client import OpenAIChatClient
from marl.plugins.tool_specs import ToolDefinition, parse_tools
from marl.records import Note, Passage, Task, ToolCall, ToolSpec, Turn
from marl.seeding import derive_seed

CallTool = Callable[[tuple[str, dict[str, Any]]], Awaitable[ToolCall]]
"""Executes a request that consists of a tool's name and its arguments."""
AnswerChecker = Callable[[str], Awaitable[float]]
"""Returns the reward of an answer."""
Workflow = Callable[[Task, "Team"], Awaitable[str]]
EndpointFactory = Callable[["Team", str], Endpoint]
"""Returns the endpoint of a role on a team."""
EventCallback = Callable[[Turn | ToolCall | Note], object]


@dataclass(frozen=True)
class RolloutDependencies:
    """The resources that all teams in a process share. Engines and tools may be local objects or actor handles."""

    roles: Mapping[str, RoleConfig]
    tokenizers: Mapping[str, ChatTokenizer]
    """The tokenizer of each role."""
    engines: Mapping[str, Generate | OpenAIChatClient]
    """The engine or the endpoint client of each role."""
    tools: tuple[ToolSpec, ...]
    """The tools that workflows may call."""
    call_tool: CallTool
    """Executes `tools`, and also the tools that only rewards call."""
    frozen_roles: frozenset[str] = frozenset()
    """The roles whose policies are not trained."""


class Team:
    """Provides a workflow with agents and tools, and records their turns and calls. It lasts for one episode."""

    def __init__(
        self,
        dependencies: RolloutDependencies,
        seed: int,
        temperature: float | None = None,
        check_answer: AnswerChecker | None = None,
        on_event: EventCallback | None = None,
    ) -> None:
        self.tools = dependencies.tools
        self.roles = tuple(dependencies.roles)
        self.turns: list[Turn] = []
        self.calls: list[ToolCall] = []
        self.notes: list[Note] = []
        self.counts: Counter[str] = Counter()
        self.rewards: dict[str | None, float] = {}
        """The sums of `add_reward`, by role. The key of the whole team's is None."""
        self.seed = seed
        self._dependencies = dependencies
        self._temperature = temperature
        self._check_answer = check_answer
        self._on_event = on_event
        self._endpoint_factory: EndpointFactory | None = None
        self._episode_agent_indices = itertools.count()
        self._agent_count = 0
        self._subteam_count = 0
        self._ancestors: tuple[Team, ...] = ()
        """The enclosing teams, from the parent to the episode's root team."""
        self._prompt_prefixes: dict[str, PromptPrefix] = {}
        self._budgets: tuple[Budget, ...] = ()
        self._transcripts: list[Transcript] = []
        self._unread_turns: dict[int, tuple[Turn, Team]] = {}
        """By index, the `train_if_read` turns that no turn depends on yet, with their teams. Sub-teams share it."""

    def sub(
        self,
        *,
        temperature: float | None = None,
        context: Mapping[str, str] | None = None,
        after: Turns = (),
        budget: Budget | None = None,
    ) -> "Team":
        """Return a sub-team to run a workflow on. It has separate `turns` and `calls`, which this team records too.

        Args:
            temperature: Overrides the temperature of every role.
            context: By role, text to prepend to the first message of each agent of that role.
            after: The turns that `context` depends on.
            budget: A budget that applies in addition to this team's budgets.
        """
        # The shallow copy shares the episode's notes, counts, rewards, agent indices, transcripts and unread turns.
        subteam = copy.copy(self)
        subteam.turns = []
        subteam.calls = []
        subteam.seed = derive_seed(self.seed, "sub", self._subteam_count)
        subteam._ancestors = (self, *self._ancestors)
        subteam._agent_count = 0
        subteam._subteam_count = 0
        self._subteam_count += 1
        if temperature is not None:
            subteam._temperature = temperature
        if budget and budget not in self._budgets:
            subteam._budgets = (budget, *self._budgets)
        subteam._prompt_prefixes = dict(self._prompt_prefixes)
        dependency_turns = validate_turns(after)
        for role, text in (context or {}).items():
            self._validate_role(role)
            inherited = self._prompt_prefixes.get(role, PromptPrefix())
            subteam._prompt_prefixes[role] = PromptPrefix(inherited.text + text, inherited.after + dependency_turns)
        return subteam

    def agent(
        self,
        role: str,
        system: str = "",
        tools: Sequence[ToolDefinition] = (),
        alias: str | None = None,
        *,
        train_if_read: bool = False,
    ) -> Agent:
        """Start a new conversation in `role`, and return its agent.

        Args:
            role: A key of the setting `roles`.
            system: The system prompt. The setting `roles.ROLE.system` overrides it.
            tools: Items of `team.tools`, functions or OpenAI-style dicts, which are described to the model. The
                workflow runs the calls in `Turn.tool_calls`.
            alias: If set, the agent only uses the role's model: it keeps `system`, records its turns under this name,
                and is not trained.
            train_if_read: Train each turn only if a later turn depends on it, as declared by `after`.
        """
        self._validate_role(role)
        config = self._dependencies.roles[role]
        if self._temperature is not None:
            config = config.model_copy(update={"temperature": self._temperature})
        if config.system is not None and not alias:
            system = config.system
        transcript = Transcript(role, system, parse_tools(tools))
        if not alias:
            self._transcripts.append(transcript)
        conversation = self._create_conversation(role, system, transcript.tools)
        root_team = self._ancestors[-1] if self._ancestors else self
        context = AgentContext(
            agent_index=next(self._episode_agent_indices),
            # Unlike `agent_index`, the index within this team does not depend on the timing of other teams.
            seed=(self.seed, self._agent_count),
            is_frozen=bool(alias) or role in self._dependencies.frozen_roles,
            prompt_prefix=self._prompt_prefixes.get(alias or role, PromptPrefix()),
            budgets=self._budgets,
            episode_turns=root_team.turns,
            record_turn=functools.partial(self._record_turn, train_if_read=train_if_read),
            increment_count=self.count,
            transcript=transcript,
        )
        self._agent_count += 1
        return Agent(alias or role, config, conversation, context)

    def get_endpoint(self, role: str) -> Endpoint:
        """Return the settings with which an OpenAI or Anthropic client samples from `role` until the workflow ends."""
        self._validate_role(role)
        if self._endpoint_factory is None:
            raise UserError("team.get_endpoint works only on the team that a workflow receives, and on its sub-teams.")
        return self._endpoint_factory(self, role)

    def set_endpoint_factory(self, factory: EndpointFactory) -> None:
        """Enable `get_endpoint` on this team and on its later sub-teams. The runner calls this before a workflow."""
        self._endpoint_factory = factory

    def export_conversations(self, turn_indices: Container[int]) -> list[dict[str, Any]]:
        """Return a row for `marl sft` from each agent of the episode whose last turn is in `turn_indices`."""
        rows = (
            transcript.build_row(self.chat(transcript.role), self._unread_turns)
            for transcript in self._transcripts
            if transcript.exchanges and transcript.exchanges[-1].turn.index in turn_indices
        )
        return list(filter(None, rows))

    def chat(self, role: str) -> ChatTokenizer:
        """Return the tokenizer and chat template of `role`, for example to count tokens."""
        self._validate_role(role)
        return self._dependencies.tokenizers[role]

    async def call(self, tool: str, /, **arguments: Any) -> str | tuple[Passage, ...]:
        """Execute `tool` with `arguments`, and return its text or passages.

        Raises:
            BadCall: The tool's name or its arguments are invalid.
            Outage: The tool failed.
        """
        if not self.tools:
            raise UserError(
                f"The workflow calls the tool {tool}, but no tool is configured. "
                "Set search.corpus, or add the tool under `tools`."
            )
        tool_names = [spec.name for spec in self.tools]
        if tool not in tool_names:
            # Workflows show this message to the model, so its wording affects training.
            raise UnknownNameError(f"There is no tool named {tool}. The tools are: {', '.join(tool_names)}.")
        role = self.turns[-1].role if self.turns else ""
        turn_count = len((self._ancestors[-1] if self._ancestors else self).turns)
        tool_call = replace(await self._dependencies.call_tool((tool, arguments)), role=role, turn_count=turn_count)
        self._record_event(tool_call)
        return tool_call.result

    @property
    def can_check(self) -> bool:
        """Whether `check` is allowed: in training, and in evaluation with `eval.checks`, if the task is scored."""
        return all(team._check_answer is not None for team in (self, *self._ancestors))

    async def check(self, answer: str) -> float:
        """Return the reward that `answer` would receive. Each call increments the metric `counts/checks`."""
        if self._check_answer is None or not self.can_check:
            raise UserError(
                "The workflow calls team.check in an episode that may not depend on the gold answer. "
                "Test team.can_check first, or evaluate with eval.checks=true."
            )
        self.count("checks")
        return await self._check_answer(answer)

    def forbid_checks(self) -> None:
        """Disable `check` for this team and its sub-teams, to keep a wrapped workflow from using the gold answer."""
        self._check_answer = None

    def add_reward(self, value: float, role: str | None = None) -> None:
        """Add `value` to the team's reward, or only to that of `role`. It has no effect in an unscored episode."""
        if not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
            raise UserError(f"team.add_reward takes a finite number, but got {value!r}.")
        if role is not None:
            self._validate_role(role)
        self.rewards[role] = self.rewards.get(role, 0.0) + float(value)

    def count(self, name: str, amount: int = 1) -> None:
        """Add `amount` to the counter `name`, whose mean over episodes is reported as the metric `counts/<name>`."""
        if not isinstance(amount, Integral):
            raise UserError(
                f"team.count takes an integer amount, but got {amount!r} for {name}. Use team.note for other values."
            )
        self.counts[name] += int(amount)

    def note(self, kind: str, /, **data: Any) -> None:
        """Append `data`, which must be JSON-serializable, to the episode's `notes`."""
        try:
            note = json.loads(json.dumps({"kind": kind} | data, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The workflow's note {kind!r} cannot be stored as JSON: {error}. Pass only JSON values to team.note."
            ) from None
        self.notes.append(note)
        if self._on_event:
            self._on_event(note)

    def _create_conversation(self, role: str, system: str, tools: tuple[ToolSpec, ...]) -> Conversation:
        engine = self._dependencies.engines[role]
        if isinstance(engine, OpenAIChatClient):
            return TextConversation(engine, system, tools)
        return TokenConversation(engine, self._dependencies.tokenizers[role], system, tools)

    def _record_turn(self, turn: Turn, train_if_read: bool) -> None:
        """Record `turn`, and restore `trainable` on the unread turns that it depends on."""
        for index in self._unread_turns.keys() & turn.after:
            read_turn, owner = self._unread_turns.pop(index)
            owner._replace_turn(read_turn)
        self._record_event(turn)
        if train_if_read:
            self._unread_turns[turn.index] = (turn, self)
            self._replace_turn(replace(turn, trainable=False))

    def _replace_turn(self, turn: Turn) -> None:
        """Replace the recorded turn that has the index of `turn`, in this team and in its ancestors."""
        for team in (self, *self._ancestors):
            team.turns[:] = [turn if recorded.index == turn.index else recorded for recorded in team.turns]

    def _record_event(self, event: Turn | ToolCall) -> None:
        """Append `event` to this team and to its ancestors, and pass it to the event callback."""
        for team in (self, *self._ancestors):
            if isinstance(event, Turn):
                team.turns.append(event)
            else:
                team.calls.append(event)
        if self._on_event:
            self._on_event(event)

    def _validate_role(self, role: str) -> None:
        if role not in self._dependencies.roles:
            hint = suggest_name(str(role), self.roles) or " Add it to that setting."
            raise UserError(f"The workflow uses the role {role!r}, which is not under `roles`.{hint}")
