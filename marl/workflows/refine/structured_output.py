"""Requests JSON that matches a schema from a model, and parses replies that may not match it."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from marl.agents.budget import OutOfBudget
from marl.agents.team import Team
from marl.errors import ContextFull
from marl.records import Passage, Turn
from marl.workflows.refine.attempts import Attempt, AttemptRunner
from marl.workflows.tool_loop import format_passage

Schema = dict[str, Any]
OPERATOR_ROLE = "operator"
"""The role name under which the operator's turns are recorded. If `refine.role` has this name, it can be trained."""
SYSTEM_PROMPT = "You check work on a question. Reply in JSON."
FIELD_OVERHEAD_TOKENS = 12
"""The tokens reserved for a JSON field's name and punctuation."""
SEPARATOR_TOKENS = 2
"""The tokens reserved for the separator after each section of a prompt."""


def make_object_schema(**properties: Schema) -> Schema:
    """Return the schema of an object that has exactly these properties."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def make_enum_schema(values: Iterable[str | int]) -> Schema:
    """Return the schema of one of `values`, which must be all strings or all integers."""
    values = list(values)
    return {"type": "string" if isinstance(values[0], str) else "integer", "enum": values}


def make_array_schema(item_schema: Schema, min_items: int, max_items: int) -> Schema:
    return {"type": "array", "items": item_schema, "minItems": min_items, "maxItems": max_items}


def matches_schema(value: Any, schema: Schema) -> bool:
    """Return whether `value` matches `schema`, ignoring `maxLength`, `maxItems` and extra properties.

    The length limits exist only to keep a constrained reply within `max_tokens`, so a longer reply is still usable.
    """
    if schema["type"] == "object":
        return isinstance(value, dict) and all(
            name in value and matches_schema(value[name], property_schema)
            for name, property_schema in schema["properties"].items()
        )
    if schema["type"] == "array":
        return (
            isinstance(value, list)
            and len(value) >= schema["minItems"]
            and all(matches_schema(item, schema["items"]) for item in value)
        )
    expected_type = {"string": str, "integer": int}[schema["type"]]
    return type(value) is expected_type and value in schema.get("enum", [value])


def parse_json_reply(text: str, schema: Schema) -> dict[str, Any] | None:
    """Return the first JSON object in `text`, or None if it is malformed or does not match `schema`.

    The object may be surrounded by prose or by a code fence.
    """
    try:
        value, _ = json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        return None
    return value if matches_schema(value, schema) else None


class JsonRequester:
    """Sends single-turn, greedy JSON requests about one task, charged to the attempts' budget.

    Every prompt starts with the question, so the requests share a prefix in the engine's cache.
    """

    def __init__(self, runner: AttemptRunner, parent_team: Team | None = None) -> None:
        self.config = runner.config
        self.team = (parent_team or runner.team).sub(temperature=0)
        first_attempt_turns = min(runner.completed, key=lambda attempt: attempt.index).turns
        self.role = self.config.role or (first_attempt_turns[-1].role if first_attempt_turns else self.team.roles[0])
        self._question = f"Question: {runner.task.question}\n\n"
        self.tokenizer = self.team.chat(self.role)

    def make_string_schema(self, string_count: int = 1) -> Schema:
        """Return a string schema whose `maxLength` lets `string_count` such strings likely fit in `max_tokens`."""
        tokens_per_string = self.config.max_tokens // string_count - FIELD_OVERHEAD_TOKENS
        return {"type": "string", "maxLength": max(24, 3 * tokens_per_string)}

    async def request_json(
        self, sections: Sequence[str], instruction: str, schema: Schema, after: Iterable[Turn]
    ) -> dict[str, Any] | None:
        """Prompt the model with the question, `sections` and `instruction`, and return its parsed reply.

        `sections` are truncated to fit the context. `after` lists the turns that they were derived from. Return None if
        the reply does not match `schema`, or if the context or the budget is exhausted.
        """
        agent = self.team.agent(self.role, SYSTEM_PROMPT, alias=OPERATOR_ROLE)
        remaining_tokens = agent.room(self._question + instruction)
        reply_tokens = max(1, min(self.config.max_tokens, remaining_tokens // 2))
        sections = self.truncate_sections(sections, remaining_tokens - reply_tokens)
        message = self._question + "".join(f"{section}\n\n" for section in sections) + instruction
        try:
            turn = await agent.ask(message, after=after, max_tokens=self.config.max_tokens, schema=schema)
            reply = parse_json_reply(turn.content, schema)
        except ContextFull:
            reply = None
        except OutOfBudget:
            return None
        self.team.count("operator_requests")
        self.team.count("unreadable", reply is None)
        return reply

    def format_transcript(self, attempt: Attempt) -> list[str]:
        """Return the prompt sections for `attempt`: its tool results, if any, and then its turns and its answer."""
        turn_texts = "\n".join(f"{turn.prefill}{turn.text}".strip() for turn in attempt.turns)
        tool_results = self.format_tool_results(call.result for call in attempt.calls)
        return [*tool_results, f"Work:\n{turn_texts}\nResult: {attempt.answer}"]

    def format_tool_results(self, results: Iterable[str | Sequence[Passage]]) -> list[str]:
        """Return one prompt section with the distinct `results` truncated to `evidence_tokens`, or none if empty.

        They are sorted, so that their order does not reveal which attempt found them.
        """
        texts = [result if isinstance(result, str) else "\n".join(map(format_passage, result)) for result in results]
        texts = self.truncate_sections(sorted(set(texts)), self.config.evidence_tokens)
        return ["Tool results:\n" + "\n".join(texts)] if any(texts) else []

    def truncate_sections(self, sections: Sequence[str], max_tokens: int) -> list[str]:
        """Truncate `sections` to `max_tokens` in total. Each gets an equal part, and longer ones get what is unused."""
        truncated = list(sections)
        remaining_tokens = max_tokens
        shortest_first = sorted(range(len(sections)), key=lambda index: len(sections[index]))
        for processed_count, index in enumerate(shortest_first):
            token_limit = remaining_tokens // (len(sections) - processed_count) - SEPARATOR_TOKENS
            truncated[index] = self.tokenizer.truncate(sections[index], token_limit) if token_limit > 0 else ""
            remaining_tokens -= self.tokenizer.size(truncated[index]) + SEPARATOR_TOKENS
        return truncated
