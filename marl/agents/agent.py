"""An agent: one conversation in one role, within the limits of its context length and its budgets."""

import contextlib
import copy
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from marl.agents.budget import Budget, OutOfBudget
from marl.agents.conversation import Conversation, SamplingParams, TurnInput, TurnOutput
from marl.agents.transcript import Exchange, Transcript
from marl.config.team import RoleConfig, validate_temperature
from marl.errors import ContextFull, UserError
from marl.inference.messages import Message, parse_messages
from marl.records import OVERLONG_PROMPT_COUNT, Turn
from marl.seeding import derive_seed

Messages = str | Message | Mapping[str, Any] | Iterable[Message | Mapping[str, Any]]
Turns = Turn | Iterable[Turn]


def validate_items[T](
    item_type: type[T] | tuple[type[T], ...], value: T | Iterable[T], requirement: str
) -> tuple[T, ...]:
    """Return `value`, which is one `item_type` or an iterable of them, as a tuple.

    Raises:
        UserError: An item has another type. The message starts with `requirement`.
    """
    items: tuple[Any, ...] = (value,)
    # The abstract classes are slow to check.
    if isinstance(value, (list, tuple)) or (isinstance(value, Iterable) and not isinstance(value, Mapping)):
        items = tuple(value)
    for item in items:
        if not isinstance(item, item_type):
            raise UserError(f"{requirement}, not {type(item).__name__}.")
    return items


def validate_turns(after: Turns) -> tuple[Turn, ...]:
    """Return the argument `after` as a tuple of turns, or raise `UserError` if it holds another type."""
    return validate_items(Turn, after, "`after` takes the Turn objects that agent.ask returned")


def _validate_messages(message: Messages) -> tuple[Message, ...]:
    """Return the argument `message` as a tuple of messages, or raise `UserError` if it holds another type."""
    requirement = "`message` must be a str, such as task.question or turn.content, or a list of messages"
    if isinstance(message, str):
        return (Message("user", message),)
    return parse_messages(validate_items((Message, Mapping), message, requirement))


def _find_question_index(messages: Sequence[Message]) -> int:
    """Return the index of the first message after the system messages and the earlier replies in `messages`."""
    history_indices = (index for index, message in enumerate(messages) if message.role in ("system", "assistant"))
    return max(history_indices, default=-1) + 1


@dataclass(frozen=True)
class PromptPrefix:
    """Text that is prepended to an agent's first message, and the turns that the text depends on."""

    text: str = ""
    after: tuple[Turn, ...] = ()


@dataclass(frozen=True)
class AgentContext:
    """The state that a team provides to one of its agents."""

    agent_index: int
    """The agent's index in the episode."""
    seed: tuple[int, int]
    """The team's seed, and the agent's index in that team."""
    is_frozen: bool
    prompt_prefix: PromptPrefix
    budgets: tuple[Budget, ...]
    episode_turns: Sequence[Turn]
    """The episode's list of turns, which grows while the episode runs."""
    record_turn: Callable[[Turn], None]
    increment_count: Callable[[str], None]
    transcript: Transcript
    fork_of: int | None = None


@dataclass(frozen=True, slots=True)
class AgentState:
    """A conversation up to the end of `turn`."""

    conversation: Conversation
    turn: Turn
    exchanges: tuple[Exchange, ...]


class Agent:
    """One multi-turn conversation in one role. Create it with `Team.agent`."""

    def __init__(self, role: str, config: RoleConfig, conversation: Conversation, context: AgentContext) -> None:
        self.role = role
        self.config = config
        self.turns: list[Turn] = []
        self._conversation = conversation
        self._context = context
        self._inherited_turn: Turn | None = None
        """In a fork, the last turn of the conversation that it continues."""
        self._is_generating = False

    def room(self, message: Messages = (), prefill: str = "") -> int:
        """Return the number of context tokens that would remain for a reply to `message` and `prefill`."""
        turn_input = TurnInput(self._add_prompt_prefix(_validate_messages(message)), prefill)
        return self.config.max_context - self._conversation.count_prompt_tokens(turn_input)

    async def ask(
        self,
        message: Messages = (),
        *,
        prefill: str = "",
        stop: Sequence[str] = (),
        after: Turns = (),
        max_tokens: int | None = None,
        temperature: float | None = None,
        reserve: int = 0,
        schema: Mapping[str, Any] | None = None,
        choices: tuple[str, str] | None = None,
    ) -> Turn:
        """Append `message` to the conversation, sample a reply, and return it as a turn.

        Args:
            message: Text, or messages such as `task.messages`. Tokens that could end a turn are escaped in them.
            prefill: The start of the reply's content, or of its reasoning if it opens that, as `<think>` does. It is
                not trained, and it may contain control tokens.
            stop: Generation ends with the token that completes one of these strings outside the reasoning.
                `Turn.text` excludes the string.
            after: The turns of other agents that `message` depends on.
            max_tokens: Overrides the role's `max_tokens`.
            temperature: Overrides the role's `temperature`.
            reserve: The number of context tokens to keep free for later turns.
            schema: A JSON Schema that constrains the reply, if the engine supports that. Such a turn is not trained.
            choices: Two replies to choose between. Only the first token in which they differ is sampled, so
                `Turn.logprobs[0]` is the log-probability of the choice in `Turn.text`. Such a turn is not trained.
                An endpoint ignores this.

        Raises:
            ContextFull: No reply fits in the context. The conversation is unchanged.
            OutOfBudget: The team's budget does not cover the complete reply.
        """
        if self._is_generating:
            raise UserError(
                f"ask was called twice at once on an agent of role {self.role}. "
                "Create one agent for each concurrent conversation."
            )
        messages = _validate_messages(message)
        if choices is not None and (isinstance(choices, str) or len(choices) != 2 or schema is not None):
            raise UserError(f"`choices` takes two strings and cannot be combined with `schema`, but got {choices!r}.")
        is_constrained = schema is not None or choices is not None
        turn_input = TurnInput(self._add_prompt_prefix(messages), prefill, is_constrained, choices)
        dependencies = validate_turns(after)
        prompt_length = self._conversation.count_prompt_tokens(turn_input)
        token_limit = min(max_tokens or self.config.max_tokens, self.config.max_context - prompt_length - reserve)
        try:
            if token_limit < 1:
                raise ContextFull(
                    f"A prompt of {prompt_length} tokens, with reserve={reserve}, leaves no tokens for a reply within "
                    f"roles.{self.role}.max_context={self.config.max_context}."
                )
            params = self._build_sampling_params(token_limit, temperature, stop, schema)
            output, budgeted_tokens = await self._generate_within_budgets(turn_input, params, prompt_length)
        except ContextFull:
            if not self._context.episode_turns:
                self._context.increment_count(OVERLONG_PROMPT_COUNT)
            raise
        turn = self._record_turn(turn_input, dependencies, params, output)
        self._context.transcript.exchanges.append(Exchange(messages, params.stop, turn))
        if turn.stop == "length" and budgeted_tokens < token_limit:
            raise OutOfBudget
        return turn

    def save_state(self) -> AgentState:
        """Return the conversation so far, which later turns leave unchanged."""
        return AgentState(copy.copy(self._conversation), self.turns[-1], tuple(self._context.transcript.exchanges))

    def start_as_fork(self, original: "Agent", state: AgentState | None) -> None:
        """Make this new agent's turns count as one trajectory with `original`'s. If given, continue from `state`."""
        self._context = replace(self._context, fork_of=original._context.agent_index)
        if state:
            self._conversation = copy.copy(state.conversation)
            self._inherited_turn = state.turn
            self._context.transcript.exchanges.extend(item._replace(is_inherited=True) for item in state.exchanges)
            self._context = replace(self._context, prompt_prefix=PromptPrefix(after=(state.turn,)))

    def _add_prompt_prefix(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Return `messages`, with the prompt prefix prepended on the first turn."""
        prefix = self._context.prompt_prefix.text
        if self.turns or not prefix:
            return messages
        index = _find_question_index(messages)
        question, *later_messages = messages[index:] or (Message("user", ""),)
        return (*messages[:index], replace(question, content=prefix + question.content), *later_messages)

    def _build_sampling_params(
        self, max_tokens: int, temperature: float | None, stop: Sequence[str], schema: Mapping[str, Any] | None
    ) -> SamplingParams:
        try:
            temperature = validate_temperature(self.config.temperature if temperature is None else temperature)
        except ValueError as error:
            raise UserError(f"Invalid argument for an agent of role {self.role}: {error}.") from None
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=temperature,
            seed=derive_seed(*self._context.seed, len(self.turns)),
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            schema=None if schema is None else json.dumps(schema),
        )

    async def _generate_within_budgets(
        self, turn_input: TurnInput, params: SamplingParams, prompt_length: int
    ) -> tuple[TurnOutput, int]:
        """Sample a reply and charge it to every budget. Return it with the `max_tokens` that the budgets allowed."""
        self._is_generating = True
        try:
            if not self._context.budgets:
                return await self._conversation.generate_reply(turn_input, params), params.max_tokens
            async with contextlib.AsyncExitStack() as stack:
                reservations = []
                for budget in self._context.budgets:
                    reservation = await stack.enter_async_context(budget.reserve(prompt_length, params.max_tokens))
                    reservations.append(reservation)
                    params = params._replace(max_tokens=reservation.max_reply_tokens)
                output = await self._conversation.generate_reply(turn_input, params)
                usage = output.reported_usage or (prompt_length, len(output.reply.tokens))
                for reservation in reservations:
                    reservation.charged_tokens = sum(usage)
                return output, params.max_tokens
        finally:
            self._is_generating = False

    def _record_turn(
        self, turn_input: TurnInput, dependencies: tuple[Turn, ...], params: SamplingParams, output: TurnOutput
    ) -> Turn:
        """Build the turn for `output`, and append it to this agent's turns and to its team's."""
        context = self._context
        reply = output.reply
        parsed = output.parsed
        if params.schema and parsed.text.startswith(("{", '["', "[{")):  # JSON strings may mention any delimiter.
            parsed = parsed._replace(content=parsed.text, tool_calls=())
        implicit_dependencies = self.turns[-1:] or context.prompt_prefix.after
        turn = Turn(
            index=len(context.episode_turns),
            role=self.role,
            agent=context.agent_index,
            parent=self.turns[-1] if self.turns else self._inherited_turn,
            new_prompt_tokens=output.new_prompt_tokens,
            tokens=reply.tokens,
            logprobs=reply.logprobs,
            temperature=params.temperature,
            versions=reply.versions,
            stop=reply.stop,
            after=tuple(sorted({dependency.index for dependency in (*implicit_dependencies, *dependencies)})),
            cached=reply.cached,
            message="\n".join(message.content for message in turn_input.messages),
            prefill=turn_input.prefill,
            trainable=params.temperature > 0 and not context.is_frozen and not turn_input.is_constrained,
            reported=output.reported_usage,
            routed_experts=reply.extend_routed_experts(self.turns[-1].routed_experts if self.turns else ()),
            fork_of=context.fork_of,
            text=parsed.text,
            reasoning=parsed.reasoning,
            content=parsed.content,
            tool_calls=parsed.tool_calls,
        )
        self.turns.append(turn)
        context.record_turn(turn)
        return turn
