"""Reads one group of episodes from a Parquet file, with its events in the format of `serve.serialization`."""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from marl.errors import UserError
from serve.serialization import TURN_FIELDS, serialize_event
from serve.viewer.episode_index import FileSignature, get_file_signature

READ_BATCH_ROWS = 128
PROMPT_FIELDS = frozenset({"new_prompt_tokens", "prompt"})
"""The turn fields that hold prompt tokens. The second is that of format 1."""
MISSING_EPISODE_MESSAGE = "This episode is not in the run. A rollback removes the episodes after its checkpoint."
JsonObject = dict[str, Any]


def read_group(path: Path, row_index: int, load_tokenizer: Callable[[str], Tokenizer | None]) -> list[JsonObject]:
    """Return the episodes of the group that contains row `row_index` of the file `path`.

    The turns of that row also get `token_spans`, if `load_tokenizer` returns a tokenizer for their role.
    """
    if path.is_symlink() or not path.is_file():
        raise UserError(MISSING_EPISODE_MESSAGE)
    try:
        start, end = _find_group_rows(path, row_index)
        rows = _read_rows(path, get_file_signature(path.stat()), start, end)
    except (OSError, KeyError, pa.ArrowInvalid):
        raise UserError(f"{path} is corrupt: it cannot be read as a Parquet file of episodes.") from None
    episodes = []
    for index, row in enumerate(rows, start):
        turns = [
            _serialize_stored_turn(turn, load_tokenizer(turn["role"]) if index == row_index else None)
            for turn in row["turns"]
        ]
        calls = [_serialize_stored_call(call) for call in row["calls"]]
        notes = [serialize_event(json.loads(note)) for note in row.get("notes", ())]
        episodes.append(row | {"row": index, "turns": turns, "calls": calls, "notes": notes})
    return episodes


def decode_token_spans(
    tokenizer: Tokenizer, tokens: Sequence[int], logprobs: Sequence[float]
) -> list[tuple[str, float]]:
    """Return each token's text and log-probability. Tokens that together encode one character form one span."""
    stream = DecodeStream(skip_special_tokens=False)
    spans = []
    span_logprob = 0.0
    for token, logprob in zip(tokens, logprobs, strict=True):
        span_logprob += logprob
        text = stream.step(tokenizer, token)
        if text:
            spans.append((text, span_logprob))
            span_logprob = 0.0
    if tokens and not text:  # The last tokens do not decode to a complete character.
        spans.append(("\ufffd", span_logprob))
    return spans


def _find_group_rows(path: Path, row_index: int) -> tuple[int, int]:
    """Return the half-open range of consecutive rows that have the same group id as row `row_index`."""
    with pq.ParquetFile(path) as file:
        group_ids = np.asarray(file.read(["draw"])["draw"])
    if not 0 <= row_index < len(group_ids):
        raise UserError(MISSING_EPISODE_MESSAGE)
    boundaries = np.flatnonzero(np.diff(group_ids, prepend=-1, append=-1))
    return int(boundaries[boundaries <= row_index][-1]), int(boundaries[boundaries > row_index][0])


@functools.lru_cache(4)
def _read_rows(path: Path, _signature: FileSignature, start: int, end: int) -> list[JsonObject]:
    """Return rows `start` to `end` (exclusive). `_signature` invalidates the cache when the file is replaced.

    Earlier Parquet row groups are skipped, and so are the prompt tokens, which make up most of the file.
    """
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**18, page_checksum_verification=True) as file:
        columns = [column.path for column in file.schema if PROMPT_FIELDS.isdisjoint(column.path.split("."))]
        row_counts = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
        row_group_starts = np.cumsum([0, *row_counts])
        first_row_group = int(np.searchsorted(row_group_starts, start, "right")) - 1
        offset = int(row_group_starts[first_row_group])
        rows = []
        for batch in file.iter_batches(READ_BATCH_ROWS, range(first_row_group, file.num_row_groups), columns):
            rows += batch[max(start - offset, 0) : end - offset].to_pylist(maps_as_pydicts="strict")
            offset += len(batch)
            if offset >= end:
                break
    return rows


def _serialize_stored_turn(turn: JsonObject, tokenizer: Tokenizer | None) -> JsonObject:
    event = {"type": "turn", **{name: turn[name] for name in (*TURN_FIELDS, "after", "advantage")}}
    event["usage"] = {"reply": turn["reported"][1] if turn["reported"] else len(turn["tokens"])}
    if tokenizer and turn["tokens"]:
        # `tokenizers` raises a plain Exception for invalid bytes that change text it has already decoded.
        with contextlib.suppress(Exception):
            event["token_spans"] = decode_token_spans(tokenizer, turn["tokens"], turn["logprobs"])
    return event


def _serialize_stored_call(call: JsonObject) -> JsonObject:
    return {
        "type": "call",
        "tool": call["tool"],
        "cached": call["cached"],
        "role": call["role"],
        "arguments": json.loads(call["arguments"]),
        "result": call["text"] if call["passages"] is None else call["passages"],
    }
