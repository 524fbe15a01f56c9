"""Converts episodes, their events and passages to JSON objects for the API and the pages. Token ids are omitted."""

from typing import Any

from marl.records import Episode, Note, Passage, ToolCall, Turn

TURN_FIELDS = ("index", "role", "agent", "message", "prefill", "text", "stop", "temperature", "trainable")
"""The fields of a `Turn` that are serialized unchanged, and that the episode files of every release have."""


def serialize_event(event: Turn | ToolCall | Note, include_prompts: bool = True) -> dict[str, Any]:
    """Return `event` as a JSON object whose `type` is `turn`, `call` or `note`.

    The `result` of a call is a string or a list of passages. Without `include_prompts`, a turn's `message` is empty.
    """
    if isinstance(event, Turn):
        fields = {name: getattr(event, name) for name in (*TURN_FIELDS, "reasoning", "content")}
        fields["tool_calls"] = [
            {"name": call.name, "arguments": call.arguments, "is_malformed": call.is_malformed}
            for call in event.tool_calls
        ]
        if not include_prompts:
            fields["message"] = ""
        return {"type": "turn", **fields, "after": list(event.after), "usage": event.usage._asdict()}
    if isinstance(event, ToolCall):
        result = event.result
        return {
            "type": "call",
            "tool": event.tool,
            "arguments": event.arguments,
            "cached": event.cached,
            "role": event.role,
            "result": result if isinstance(result, str) else [serialize_passage(passage) for passage in result],
        }
    return event | {"type": "note"}


def serialize_episode(episode: Episode, include_prompts: bool = True) -> dict[str, Any]:
    """Return `episode` as the `trace` object of a /v1/research response."""
    return {
        "question": episode.task.question,
        "answer": episode.answer,
        "turns": [serialize_event(turn, include_prompts) for turn in episode.turns],
        "calls": [serialize_event(call) for call in episode.calls],
        "notes": [serialize_event(note) for note in episode.notes],
        "counts": episode.counts,
        "error": episode.error,
    }


def serialize_passage(passage: Passage) -> dict[str, Any]:
    return {"id": passage.id, "title": passage.title, "text": passage.text, "score": passage.score}


def serialize_search_hit(passage: Passage, return_scores: bool) -> dict[str, Any]:
    """Return `passage` in the format of Search-R1's retrieval server."""
    title_line = " ".join(passage.title.split())  # Search-R1's clients parse the first line of `contents` as the title.
    contents = f'"{title_line}"\n{passage.text}'
    document = {"id": passage.id, "contents": contents, "title": passage.title, "text": passage.text}
    return {"document": document, "score": passage.score} if return_scores else document
