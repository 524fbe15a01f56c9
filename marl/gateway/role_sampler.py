"""Answers one endpoint's requests with the agents of its role.

A client sends its whole history with each request. If that extends a recorded reply, the prompt is that reply's token
ids followed by the rendered new messages. The agent of the reply continues if it has taken no turn since. Every other
request forks: it gets a new agent, so each reply belongs to one agent and is trained in the context that sampled it.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from marl.agents.agent import Agent, AgentState
from marl.agents.team import Team
from marl.errors import BadCall, UserError
from marl.gateway.history_trie import HistoryNode
from marl.gateway.records import FunctionCall, HistoryMessage, ModelReply, ModelRequest
from marl.gateway.tool_calls import build_arguments_schema, build_call_prefill, find_call_error, find_json_error
from marl.inference.messages import Message, parse_tool_call
from marl.inference.openai_client import TokenEstimator
from marl.records import ParsedToolCall, ToolSpec, Turn
from marl.seeding import derive_seed
from marl.text.reasoning import strip_reasoning

CALL_ID_DIGITS = 9
"""The only length that Mistral's templates accept."""


@dataclass(frozen=True, slots=True)
class RecordedReply:
    agent: Agent
    state: AgentState
    """The state of `agent` after the reply."""
    call_ids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Prompt:
    """A request, split into the recorded reply that it extends and the messages after that reply."""

    request: ModelRequest
    parent: RecordedReply | None
    new_messages: tuple[Message, ...]
    after: Sequence[Turn]


class RoleSampler:
    """Samples the replies of one role on one team. It must be used on the workflow's event loop."""

    def __init__(self, team: Team, role: str, endpoint_turns: list[Turn]) -> None:
        """`endpoint_turns` has the turns of all endpoints of the workflow. Each request depends on the latest one."""
        self._team = team
        self._role = role
        self._endpoint_turns = endpoint_turns
        self._histories: dict[tuple[ToolSpec, ...], HistoryNode[RecordedReply]] = defaultdict(HistoryNode)
        self._first_agent: Agent | None = None
        self._generating_agents: set[Agent] = set()
        self._last_exchange: tuple[ModelRequest, Turn] | None = None

    async def create_reply(self, request: ModelRequest) -> ModelReply:
        """Sample the reply to `request`, and record its turns on the team."""
        node, matched_count = self._histories[request.tools].find_last_reply(request.messages)
        new_messages = request.messages[matched_count:]
        prompt = Prompt(request, node.reply, _convert_messages(new_messages, node.reply), self._endpoint_turns[-1:])
        if request.tool_choice == "required":
            agent, calls = await self._sample_required_call(prompt)
        else:
            agent, calls = await self._sample_any_reply(prompt)
        turn = agent.turns[-1]
        message = self._build_message(turn, calls if request.allows_parallel_calls else calls[:1])
        # A call that was sampled as plain JSON is not in the model's syntax, so later prompts must render it.
        if turn.tool_calls or not calls:
            reply = RecordedReply(agent, agent.save_state(), tuple(call.id for call in message.calls))
            node.insert([*new_messages, message._replace(content=request.prefill + message.content)], reply)
        is_continuation = prompt.parent is not None and prompt.parent.agent is agent
        self._team.count("gateway_calls")
        self._team.count("gateway_forks", int(self._last_exchange is not None and not is_continuation))
        if request.sets_sampling:
            self._team.count("ignored_sampling")
        self._last_exchange = (request, turn)
        return ModelReply(
            message, turn.stop == "length", self._find_stop_string(turn, request), turn.usage, turn.cached
        )

    def find_last_reply_error(self) -> str | None:
        """Return how the last reply violates the tools or the schema of its request, or None if it does not."""
        if self._last_exchange is None:
            return None
        request, turn = self._last_exchange
        if request.schema and not turn.tool_calls and request.tool_choice != "required":
            return find_json_error(turn.content, request.schema)
        return next(filter(None, (find_call_error(call, request.tools) for call in turn.tool_calls)), None)

    async def _sample_any_reply(self, prompt: Prompt) -> tuple[Agent, Sequence[ParsedToolCall]]:
        """Return the agent whose last turn is the reply, and the calls to send to the client."""
        request = prompt.request
        can_call = bool(request.tools) and request.tool_choice == "auto"
        # A schema would exclude tool calls, so it is only enforced on a reply that has none and does not match it.
        if can_call or not request.schema:
            agent = await self._ask(prompt, prefill=request.prefill)
            turn = agent.turns[-1]
            calls = [call for call in turn.tool_calls if can_call and not call.is_malformed]
            if len(calls) < len(turn.tool_calls):
                self._team.count("bad_calls", len(turn.tool_calls) - len(calls))
            if calls or not request.schema or not find_json_error(turn.content, request.schema):
                return agent, calls
        return await self._ask(prompt, prefill=request.prefill, schema=request.schema), ()

    async def _sample_required_call(self, prompt: Prompt) -> tuple[Agent, Sequence[ParsedToolCall]]:
        """Sample a call without constraints, so that it can be trained. Constrain a second one if it is invalid."""
        request = prompt.request
        tools = tuple(tool for tool in request.tools if request.required_tool in (None, tool.name))
        if not tools:
            raise UserError(f"A request for role {self._role} has a tool_choice that matches none of its tools.")
        tokenizer = self._team.chat(self._role)
        prefill = "" if isinstance(tokenizer, TokenEstimator) else build_call_prefill(tokenizer, tools)
        agent = await self._ask(prompt, prefill=prefill)
        calls = [call for call in agent.turns[-1].tool_calls if not find_call_error(call, tools)]
        if calls:
            return agent, calls
        self._team.count("bad_calls")
        tools_by_name = {tool.name: tool for tool in tools}
        name = tools[0].name
        if len(tools) > 1:
            _, name = await self._sample_json(prompt, '{"name": ', {"enum": list(tools_by_name)})
        prefill = f'{{"name": {json.dumps(tokenizer.escape(name))}, "arguments": '
        agent, arguments = await self._sample_json(prompt, prefill, build_arguments_schema(tools_by_name[name]))
        return agent, [ParsedToolCall(name, arguments)]

    async def _sample_json(self, prompt: Prompt, prefill: str, schema: dict[str, Any]) -> tuple[Agent, Any]:
        agent = await self._ask(prompt, prefill=prefill, schema=schema)
        text = agent.turns[-1].text
        if error := find_json_error(text, schema):
            raise BadCall(f"The model did not complete the call that tool_choice requires. {error}")
        return agent, json.loads(text)

    async def _ask(self, prompt: Prompt, prefill: str, schema: dict[str, Any] | None = None) -> Agent:
        """Sample one turn after `prompt`, and return the agent that took it."""
        request = prompt.request
        agent = self._select_agent(prompt)
        max_tokens = min(request.max_tokens or agent.config.max_tokens, agent.config.max_tokens)
        self._generating_agents.add(agent)
        try:
            turn = await agent.ask(
                prompt.new_messages,
                prefill=prefill,
                stop=request.stop,
                after=prompt.after,
                max_tokens=max_tokens,
                schema=schema,
            )
        finally:
            self._generating_agents.remove(agent)
        self._endpoint_turns.append(turn)
        return agent

    def _select_agent(self, prompt: Prompt) -> Agent:
        """Return the agent of the parent reply if it has not moved past that reply, and otherwise a new agent."""
        parent = prompt.parent
        if parent and parent.agent.turns[-1] is parent.state.turn and parent.agent not in self._generating_agents:
            return parent.agent
        agent = self._team.agent(self._role, tools=prompt.request.tools)
        if self._first_agent is None:
            self._first_agent = agent
        else:
            agent.start_as_fork(self._first_agent, parent.state if parent else None)
        return agent

    def _build_message(self, turn: Turn, calls: Sequence[ParsedToolCall]) -> HistoryMessage:
        """Return `turn` as the client receives it. If no call is returned, an attempted one stays in the text."""
        function_calls = []
        for index, call in enumerate(calls):
            call_id = f"{derive_seed(self._team.seed, turn.index, index) % 10**CALL_ID_DIGITS:0{CALL_ID_DIGITS}}"
            arguments = json.dumps(call.arguments, ensure_ascii=False, default=str)
            function_calls.append(FunctionCall(call_id, call.name, arguments))
        content = turn.content
        if calls and not turn.tool_calls:
            content = ""
        elif turn.tool_calls and not calls:
            content = strip_reasoning(turn.text)
        return HistoryMessage("assistant", content, tuple(function_calls), reasoning=turn.reasoning)

    def _find_stop_string(self, turn: Turn, request: ModelRequest) -> str | None:
        """Return the stop string that ended `turn`. A turn without token ids is assumed to end with the first."""
        if turn.stop != "string":
            return None
        remainder = (
            self._team.chat(self._role).decode(turn.tokens.tolist())[len(turn.text) :] if len(turn.tokens) else ""
        )
        return next(filter(remainder.startswith, request.stop), request.stop[0])


def _convert_messages(messages: Sequence[HistoryMessage], parent: RecordedReply | None) -> tuple[Message, ...]:
    """Convert the `messages` after `parent`. Its calls have no ids in the prompt, so their results are put in order."""
    call_indices = {call_id: index for index, call_id in enumerate(parent.call_ids if parent else ())}
    result_count = next((index for index, message in enumerate(messages) if message.role != "tool"), len(messages))
    results = sorted(messages[:result_count], key=lambda result: call_indices.get(result.call_id, len(call_indices)))
    return (
        *(Message("tool", result.content) for result in results),
        *map(_convert_message, messages[result_count:]),
    )


def _convert_message(message: HistoryMessage) -> Message:
    calls = tuple(parse_tool_call(call._asdict()) for call in message.calls)
    return Message(message.role, message.content, message.reasoning, calls, message.call_id)
