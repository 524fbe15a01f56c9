"""Episode files in Parquet: one row per episode, with the token IDs and the text of every turn."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from marl.errors import UserError
from marl.records import Episode, Group, ParsedToolCall, Passage, Task, ToolCall, Turn, Usage, Version
from marl.system.atomic_write import write_atomically
from marl.text.reasoning import strip_reasoning
from marl.text.unicode import replace_surrogates

ROW_GROUP_SIZE = 256
"""Episodes per Parquet row group. A reader decodes a row group from its start, and the writer holds one in memory."""
READ_BATCH_SIZE = 32
SCORE_COLUMNS = ("reward", "em", "f1")
"""The scores that have their own columns. All others are in the `parts` column."""
INT_LIST_TYPE = pa.list_(pa.int32())
PARSED_TOOL_CALL_TYPE = pa.struct(
    {"name": pa.string(), "arguments": pa.string(), "is_malformed": pa.bool_(), "id": pa.string()}
)
TURN_TYPE = pa.struct(
    {
        "index": pa.int32(),
        "role": pa.string(),
        "agent": pa.int32(),
        "parent": pa.int32(),
        "new_prompt_tokens": INT_LIST_TYPE,
        "tokens": INT_LIST_TYPE,
        "logprobs": pa.list_(pa.float32()),
        "temperature": pa.float64(),
        "versions": pa.list_(INT_LIST_TYPE),
        "stop": pa.string(),
        "after": INT_LIST_TYPE,
        "cached": pa.int32(),
        "message": pa.string(),
        "prefill": pa.string(),
        "text": pa.string(),
        "trainable": pa.bool_(),
        "reported": INT_LIST_TYPE,
        "advantage": pa.float32(),
        "reasoning": pa.string(),
        "content": pa.string(),
        "tool_calls": pa.list_(PARSED_TOOL_CALL_TYPE),
        "fork_of": pa.int32(),
    }
)
PASSAGE_TYPE = pa.struct({"id": pa.string(), "title": pa.string(), "text": pa.string(), "score": pa.float64()})
TOOL_CALL_TYPE = pa.struct(
    {
        "tool": pa.string(),
        "arguments": pa.string(),
        "text": pa.string(),
        "passages": pa.list_(PASSAGE_TYPE),
        "cached": pa.bool_(),
        "role": pa.string(),
        "turn_count": pa.int32(),
    }
)
EPISODE_SCHEMA = pa.schema(
    {
        "draw": pa.int64(),  # `Group.group_id`
        "dropped": pa.string(),
        "source": pa.string(),
        "id": pa.string(),
        "question": pa.string(),
        "answers": pa.list_(pa.string()),
        "answer": pa.string(),
        "reward": pa.float64(),
        "em": pa.float64(),
        "f1": pa.float64(),
        "parts": pa.map_(pa.string(), pa.float64()),
        "error": pa.string(),
        "counts": pa.map_(pa.string(), pa.int64()),
        "turns": pa.list_(TURN_TYPE),
        "calls": pa.list_(TOOL_CALL_TYPE),
        "notes": pa.list_(pa.string()),
    }
)


def write_episodes(
    path: Path, groups: Iterable[tuple[Group, str | None]], advantages: Mapping[Turn, float] | None = None
) -> None:
    """Write the episodes of `groups` to `path` atomically.

    Args:
        groups: Pairs of a group and the reason why it was dropped from training, or None if it was not.
        advantages: The advantage to store with each trained turn.
    """
    rows = (
        {"draw": group.group_id, "dropped": drop_reason, **_serialize_episode(episode, advantages or {})}
        for group, drop_reason in groups
        for episode in group.episodes
    )
    with (
        write_atomically(path) as temporary_path,
        pq.ParquetWriter(temporary_path, EPISODE_SCHEMA, compression="zstd", write_page_checksum=True) as writer,
    ):
        while row_group := list(itertools.islice(rows, ROW_GROUP_SIZE)):
            writer.write_table(pa.Table.from_pylist(row_group, EPISODE_SCHEMA))


def read_groups(path: Path) -> Iterator[tuple[Group, str | None]]:
    """Lazily yield each group in `path` with the reason why it was dropped, or None."""
    with _open_episodes(path) as file:
        batches = file.iter_batches(READ_BATCH_SIZE)
        rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
        for (group_id, drop_reason), group_rows in itertools.groupby(rows, lambda row: (row["draw"], row["dropped"])):
            yield Group(group_id, tuple(map(_parse_episode, group_rows))), drop_reason


def read_episode_summaries(path: Path) -> Iterator[Episode]:
    """Yield episodes with only their task, answer, scores and error, which avoids the cost of reading turns."""
    columns = ["source", "id", "question", "answers", "answer", "error", "parts", *SCORE_COLUMNS]
    with _open_episodes(path) as file:
        table = file.read(columns=columns)
    for row in table.to_pylist(maps_as_pydicts="strict"):
        yield Episode(_parse_task(row), answer=row["answer"], scores=_parse_scores(row), error=row["error"])


@contextlib.contextmanager
def _open_episodes(path: Path) -> Iterator[pq.ParquetFile]:
    """Open `path` with checksum verification, and report damage that the block finds as a `UserError`."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (OSError, pa.ArrowInvalid):
        raise UserError(f"{path} is missing or damaged. Restore it or delete it: resuming does not need it.") from None


def _serialize_episode(episode: Episode, advantages: Mapping[Turn, float]) -> dict[str, Any]:
    """Convert `episode` to a row of `EPISODE_SCHEMA`. Arrow ignores the keys that the schema does not have."""
    nested_columns = {
        "parts": {name: score for name, score in episode.scores.items() if name not in SCORE_COLUMNS},
        "turns": [_serialize_turn(turn) | {"advantage": advantages.get(turn)} for turn in episode.turns],
        "calls": [_serialize_tool_call(call) for call in episode.calls],
        "notes": [json.dumps(note) for note in episode.notes],
    }
    return _serialize_fields(episode) | _serialize_fields(episode.task) | episode.scores | nested_columns


def _serialize_turn(turn: Turn) -> dict[str, Any]:
    tool_calls = [_serialize_fields(call) | {"arguments": json.dumps(call.arguments)} for call in turn.tool_calls]
    return _serialize_fields(turn) | {"tool_calls": tool_calls, "parent": turn.parent and turn.parent.index}


def _serialize_tool_call(call: ToolCall) -> dict[str, Any]:
    """Convert `call` to a value of `TOOL_CALL_TYPE`, with its result in either `text` or `passages`."""
    row = _serialize_fields(call)
    row["arguments"] = json.dumps(call.arguments, default=repr)
    if isinstance(call.result, str):
        row["text"] = replace_surrogates(call.result)
    else:
        row["passages"] = [_serialize_fields(passage) for passage in call.result]
    return row


def _serialize_fields(record: Any) -> dict[str, Any]:
    """Return the fields of a dataclass by name, with strings made valid for UTF-8."""
    values = ((field.name, getattr(record, field.name)) for field in fields(record))
    return {name: replace_surrogates(value) if isinstance(value, str) else value for name, value in values}


def _parse_episode(row: dict[str, Any]) -> Episode:
    return Episode(
        task=_parse_task(row),
        turns=_parse_turns(row["turns"]),
        calls=tuple(map(_parse_tool_call, row["calls"])),
        answer=row["answer"],
        scores=_parse_scores(row),
        counts=row["counts"],
        error=row["error"],
        notes=tuple(map(json.loads, row["notes"])),
    )


def _parse_task(row: dict[str, Any]) -> Task:
    return Task(row["id"], row["question"], tuple(row["answers"]), row["source"])


def _parse_scores(row: dict[str, Any]) -> dict[str, float]:
    return {name: row[name] for name in SCORE_COLUMNS if row[name] is not None} | row["parts"]


def _parse_turns(rows: list[dict[str, Any]]) -> tuple[Turn, ...]:
    """Return an episode's turns, each linked to its parent."""
    turns: list[Turn] = []
    for row in rows:
        if "prompt" in row:  # Format 1 stored each whole prompt.
            row |= {"parent": None, "new_prompt_tokens": row["prompt"]}
        turns.append(_parse_turn(row, None if row["parent"] is None else turns[row["parent"]]))
    return tuple(turns)


def _parse_turn(row: dict[str, Any], parent: Turn | None) -> Turn:
    values = {field.name: row[field.name] for field in fields(Turn) if field.name in row}
    if "content" not in row:  # Release 0.1.0 stored only the text.
        values["content"] = strip_reasoning(row["text"])
    tool_calls = (call | {"arguments": json.loads(call["arguments"])} for call in row.get("tool_calls", ()))
    values.update(
        tool_calls=tuple(ParsedToolCall(**call) for call in tool_calls),
        parent=parent,
        new_prompt_tokens=np.array(row["new_prompt_tokens"], dtype=np.int32),
        tokens=np.array(row["tokens"], dtype=np.int32),
        logprobs=np.array(row["logprobs"], dtype=np.float32),
        after=tuple(row["after"]),
        versions=tuple(Version(*version) for version in row["versions"]),
        reported=row["reported"] and Usage(*row["reported"]),
    )
    return Turn(**values)


def _parse_tool_call(row: dict[str, Any]) -> ToolCall:
    result = row["text"] if row["passages"] is None else tuple(Passage(**passage) for passage in row["passages"])
    return ToolCall(
        row["tool"], json.loads(row["arguments"]), result, row["cached"], row["role"], row.get("turn_count")
    )
