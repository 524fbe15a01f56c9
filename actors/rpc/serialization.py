"""Pickles requests, replies and groups in about half the time of `pickle.dumps`. `pickle.loads` reads the result.

Callers pickle before Ray does, because arrays that Ray serializes would pin object store memory for their lifetime.
"""

import copyreg
import dataclasses
import io
import operator
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from marl.engine import Reply, Request
from marl.records import Episode, Group, ParsedToolCall, Passage, Task, ToolCall, Turn
from marl.rollout.runner import RolloutRequest

PROTOCOL = 5
RECORD_CLASSES = (Episode, Group, ParsedToolCall, Passage, Reply, Request, RolloutRequest, Task, ToolCall, Turn)
VECTOR_DTYPES = (np.dtype(np.int32), np.dtype(np.float32))


def serialize_value(value: Any) -> bytes:
    """Return the pickle of `value`."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | _REDUCERS
    pickler.dump(value)
    return buffer.getvalue()


def find_serialization_error(value: Any) -> Exception | None:
    """Return the error that pickling `value` raises, or None if it succeeds."""
    try:
        serialize_value(value)
    except Exception as error:
        return error
    return None


def _create_record_reducer(record_class: type) -> Callable[[Any], Any]:
    """Return a reducer to the constructor's arguments. A dataclass's own reducer lists its fields for each instance."""
    get_arguments = operator.attrgetter(*(field.name for field in dataclasses.fields(record_class) if field.init))
    return lambda record: (record_class, get_arguments(record))


def _reduce_array(array: np.ndarray) -> Any:
    """Reduce token ids or log-probabilities to their bytes. A read-only array stays read-only."""
    if array.ndim == 1 and array.flags.c_contiguous and array.dtype in VECTOR_DTYPES:
        return np.frombuffer, (pickle.PickleBuffer(array), array.dtype)
    return array.__reduce_ex__(PROTOCOL)


_REDUCERS = {np.ndarray: _reduce_array} | {cls: _create_record_reducer(cls) for cls in RECORD_CLASSES}
