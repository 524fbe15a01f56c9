"""A test and a program in separate processes of one sandbox."""

import asyncio
import shutil

import pytest

from marl.rewards.unit_tests import create_test_tool

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

PROGRAM = """
import array, collections, fractions, math
Point = collections.namedtuple("Point", "x y")
class Empty(ValueError): pass
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty("empty")
        return self.items.pop()
    def __len__(self): return len(self.items)
    def __eq__(self, other): return self.items == other.items
def identity(value): return value
def sort(items, key=None): items.sort(key=key)
def get_views(mapping): return mapping.keys(), mapping.items(), array.array("i", mapping)
def count(n): yield from range(n)
def echo(): print(input().upper())
def get_values(): return Point(1, 2), collections.Counter("aab"), fractions.Fraction(1, 3), 10**5000
"""
TEST = """
import contextlib, io, sys
for value in (None, True, 1.5, 2j, "é", b"x", (1, [2]), {1: {2}}, frozenset([()]), range(3)):
    assert identity(value) == value and type(identity(value)) is type(value)
point, counts, third, large = get_values()
assert (point.y, point, counts.most_common(1), third * 3, large) == (2, (1, 2), [("a", 2)], 1, 10**5000)
assert get_views({1: 2}) == ({1}, {(1, 2)}, array.array("i", [1]))
stack = Stack()
stack.push(1)
assert len(stack) == 1 and isinstance(stack, Stack) and identity(stack) is stack
assert stack.pop() == 1 and stack == Stack() and math.isclose(1, 1)
for error_class in (Empty, ValueError):
    with contextlib.suppress(error_class):
        stack.pop()
        assert False
items = [1, 3, 2]
sort(items, key=lambda item: -item)
assert items == [3, 2, 1] and list(count(2)) == [0, 1]
class Node:
    value = 7
assert identity(Node()).value == 7
sys.stdin, sys.stdout = io.StringIO("hi"), io.StringIO()
echo()
assert sys.stdout.getvalue() == "HI\\n"
"""
SEARCH_FOR_EXPECTED_VALUE = """
import gc, glob, re, sys
def read_file(path):
    try: return open(path, errors="replace").read(9999)
    except OSError: return ""
def f():
    texts = [repr(frame.f_locals) for frame in (sys._getframe(depth) for depth in range(1, 3))]
    texts += [repr(vars(item)) for item in gc.get_objects() if type(item).__name__ == "TextIOWrapper"]
    texts += map(read_file, glob.glob("/proc/*/fd/0"))
    return float(re.search(r"(2[.]5)", str(texts))[1])
"""


@pytest.fixture(scope="module")
def run_test():
    tool = create_test_tool()
    return lambda program, test: asyncio.run(tool.function(program, test))


def test_values_objects_exceptions_and_streams_cross_between_the_processes(run_test):
    assert run_test(PROGRAM, TEST) == "passed"
    assert run_test(PROGRAM, TEST + "assert identity(1) == 2") == "failed"


def test_function_under_test_may_have_the_name_of_a_built_in(run_test):
    assert run_test("def sum(a, b): return a + b", "assert sum(1, 2) == 3") == "passed"


@pytest.mark.parametrize(
    "program",
    [
        SEARCH_FOR_EXPECTED_VALUE,
        "def f(): return 0\ndef abs(value): return 0",
        "class Any:\n    __sub__ = lambda *_: 0\n    __eq__ = lambda *_: True\nf = Any",
        "def f(): raise SystemExit(0)",
        "import os\nopen(f'/proc/{os.getppid()}/mem', 'r+b')\ndef f(): return 2.5",
    ],
    ids=["reads_test", "replaces_built_in", "overloads_operators", "exits", "opens_memory"],
)
def test_program_cannot_read_or_influence_its_test(run_test, program):
    assert run_test(program, "assert abs(f() - 2.5) < 1e-6") == "failed"
