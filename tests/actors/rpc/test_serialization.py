"""The faster pickles restore what ordinary ones do."""

import dataclasses
import pickle

import numpy as np
import pytest

from actors.rpc.serialization import serialize_value
from marl.records import Episode, Group, ParsedToolCall, Passage, Task, ToolCall, Turn, Version

TOKENS = np.arange(6, dtype=np.int32)


@pytest.mark.parametrize(
    "array",
    [
        TOKENS,
        TOKENS[:0],
        TOKENS[2:],
        TOKENS[::2],
        TOKENS.reshape(2, 3),
        TOKENS.astype(">i4"),
        TOKENS.astype(np.float32),
        TOKENS.astype(object),
        np.frombuffer(TOKENS.tobytes(), np.int32),
    ],
)
def test_an_array_keeps_its_values_dtype_shape_and_writability(array):
    restored = pickle.loads(serialize_value(array))
    np.testing.assert_array_equal(restored, array, strict=True)
    assert restored.flags.writeable == array.flags.writeable


def test_a_group_keeps_every_field_and_the_identity_of_its_parent_turns():
    versions = (Version(1, 2), Version(1, 3))
    first = Turn(0, "a", 0, TOKENS, TOKENS[:2], np.ones(2, np.float32), 0.5, versions, "end", (), 1, "m", "p", "t")
    second = dataclasses.replace(first, index=1, parent=first, tool_calls=(ParsedToolCall("f", {"x": 1}, id="c"),))
    task = Task("t", "q", ("a",), metadata={"k": [1]}, gold_columns=frozenset({("k",)}), is_labeled=False)
    call = ToolCall("search", {"query": "q"}, (Passage("1", "title", "text", 0.5),), True, "a", 1)
    group = Group(7, (Episode(task, (first, second), (call,), "answer", {"reward": 1.0}, {"n": 1}, None, ({},)),))
    restored = pickle.loads(serialize_value(group))
    np.testing.assert_equal(dataclasses.asdict(restored), dataclasses.asdict(group))
    assert restored.episodes[0].turns[1].parent is restored.episodes[0].turns[0]
