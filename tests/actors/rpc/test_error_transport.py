"""Error transport without actors. tests/cluster/rollout/test_episode_faults.py tests it through real actors."""

import json
import pickle
import sys

import pydantic
import pytest

from actors.rpc.batching import ReplicaUnavailableError
from actors.rpc.error_transport import TransportedError
from marl import BadCall, ContextFull, Outage, OutOfBudget
from marl.plugins.loader import import_object

USER_SOURCE = """
import marl

class RateError(marl.Outage):
    def __init__(self, *, status):
        self.status = status

    def __str__(self):
        return f"HTTP {self.status}"
"""


def transport_error(error):
    """Return `error` as another process would receive it."""
    return pickle.loads(pickle.dumps(TransportedError(error)))


@pytest.mark.parametrize(
    "error",
    [
        ContextFull("full"),
        OutOfBudget(),
        ReplicaUnavailableError(),
        Outage("down", retry_after=2),
        KeyError("key"),
        json.JSONDecodeError("bad", "{", 1),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        ExceptionGroup("several", [Outage("down"), KeyError("key")]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_keeps_its_class_message_and_attributes(error):
    received = transport_error(error)
    assert (type(received), str(received)) == (type(error), str(error))
    assert vars(error).items() <= vars(received).items()


def test_an_error_from_an_extension_module_keeps_its_class():
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.TypeAdapter(int).validate_python("many")
    received = transport_error(raised.value)
    assert (type(received), received.errors()) == (pydantic.ValidationError, raised.value.errors())


def test_a_local_class_arrives_as_its_base_class():
    class LocalError(BadCall):
        def __str__(self):
            return "custom"

    received = transport_error(LocalError())
    assert (type(received), str(received)) == (BadCall, "custom")


def test_a_class_from_a_users_file_is_found_under_any_module_name(tmp_path, monkeypatch):
    (tmp_path / "rate_tools.py").write_text(USER_SOURCE)
    error_class = import_object(f"{tmp_path}/rate_tools.py:RateError", "tools")
    data = pickle.dumps(TransportedError(error_class(status=429)))
    imported_class = __import__("rate_tools").RateError
    received = pickle.loads(data)
    assert isinstance(received, error_class) and isinstance(received, imported_class)
    for name in ("rate_tools", error_class.__module__):
        monkeypatch.delitem(sys.modules, name)
    received = pickle.loads(data)
    assert (type(received).__name__, str(received), received.retry_after) == ("RateError", "HTTP 429", None)
