"""Support for datasets with images, encryption or unit tests."""

import ast
import base64
import hashlib
import itertools
import re

from marl.data.columns import ANSWER, PROMPT, QUESTION, Column, Row, format_scalar, is_blank, normalize_name
from marl.data.tasks.messages import has_media_part
from marl.data.tasks.prompts import append_to_question
from marl.data.tasks.serialized import parse_list
from marl.data.tasks.table import Record, Table
from marl.errors import UserError

CANARY = Column("decryption key", ("canary",))

_MEDIA_KEY_PATTERN = re.compile(
    r"(?:decoded|question)?(?:image|img|picture|figure|video|audio)(?:\d*|(?:path|url|file|filename|name|base64)?s?)"
)
_BASE64_PATTERN = re.compile(r"(?:[A-Za-z0-9+/]{4}){3,}[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]{2}")


def skip_rows_with_media(table: Table) -> None:
    """Skip the rows that have an image, a video or audio, in a column of its own or in a message."""
    keys = [key for key in table.keys if _MEDIA_KEY_PATTERN.fullmatch(normalize_name(key))]
    prompt_keys = PROMPT.find_keys(table.keys)
    if table.options.is_version_1:
        keys = [key for key in keys if normalize_name(key) in ("image", "images")]
        prompt_keys = ()

    def has_media(record: Record) -> bool:
        has_media_cell = any(record.row.get(key) and not is_blank(record.row[key]) for key in keys)
        return has_media_cell or any(has_media_part(record.row.get(key)) for key in prompt_keys)

    if keys or prompt_keys:
        table.skip_records(has_media, "an image or other media")


def decrypt_rows(table: Table) -> None:
    """Decrypt the questions and answers in place, if the file has a `canary` and all its questions are base64.

    BrowseComp and xbench encrypt them to keep them from crawlers. Other datasets have a canary and plain text.
    """
    question_keys = QUESTION.find_keys(table.keys) or PROMPT.find_keys(table.keys)
    if not CANARY.find_keys(table.keys) or not question_keys:
        return
    if not all(_BASE64_PATTERN.fullmatch(str(record.row.get(question_keys[0]))) for record in table.records):
        return
    keys = (*question_keys, *ANSWER.find_keys(table.keys))
    table.add_transformation("decrypted the question and the answer")
    for record, canary in zip(table.iter_records(), table.read_cells(CANARY), strict=True):
        record.row |= _decrypt_cells({key: record.row.get(key) for key in keys}, format_scalar(canary).encode())


def _decrypt_cells(cells: Row, canary: bytes) -> Row:
    """Return `cells` XORed with the hash of `canary`, as in BrowseComp, or with `canary` itself, as in xbench."""
    for encryption_key in (hashlib.sha256(canary).digest(), canary):
        try:
            ciphertexts = {key: base64.b64decode(format_scalar(cell)) for key, cell in cells.items()}
            texts = {
                key: bytes(map(int.__xor__, ciphertext, itertools.cycle(encryption_key))).decode()
                for key, ciphertext in ciphertexts.items()
            }
        except ValueError:
            continue
        # A wrong ASCII key yields valid UTF-8, but with control characters.
        if canary and not any(re.search(r"[\x00-\x08\x0e-\x1f]", text) for text in texts.values()):
            return texts
    raise UserError("the row is encrypted, and its `canary` does not decrypt it; decrypt it with data.mapper")


def read_unit_tests(table: Table) -> bool:
    """Make the tests the answers, if the file has MBPP's or HumanEval's columns. Return whether it has.

    Each test is self-contained source code that runs after the model's program.
    """
    if table.options.answer_column and not table.options.is_version_1:
        return False
    if "test_list" in table.keys:
        table.mark_used(
            "tests", *(key for key in ("test_list", "test_imports", "test_setup_code") if key in table.keys)
        )
        table.add_transformation("showed the first test after the question")
        parse_tests = _parse_mbpp_tests
    elif "entry_point" in table.keys and "test" in table.keys:
        table.mark_used("tests", "test", "entry_point")
        parse_tests = _parse_humaneval_tests
    else:
        return False
    for record in table.iter_records():
        record.answers = parse_tests(record)
        record.is_labeled = True
    return True


def _parse_mbpp_tests(record: Record) -> tuple[str, ...]:
    """Return the tests, and append the first to the question, because only they name the function."""
    tests = parse_list(record.row.get("test_list"))
    if not tests:
        raise UserError("`test_list` is empty; a programming task needs at least one test")
    if record.question:
        append_to_question(record, f"Your code should pass this test:\n{tests[0]}")
    setup_lines = [*parse_list(record.row.get("test_imports")), *parse_list(record.row.get("test_setup_code"))]
    return tuple("\n".join([*setup_lines, test]) for test in tests)


def _parse_humaneval_tests(record: Record) -> tuple[str, ...]:
    entry_point = format_scalar(record.row.get("entry_point"))
    test = format_scalar(record.row.get("test"))
    if "def check(" not in test:
        raise UserError("`test` does not define check(candidate), as HumanEval's does; put tests in `test_list`")
    helper_code = _extract_helper_code(format_scalar(record.row.get("prompt")), entry_point)
    return (f"{helper_code}{test}\n\ncheck({entry_point})",)


def _extract_helper_code(prompt: str, entry_point: str) -> str:
    """Return the code that precedes the function `entry_point` in `prompt`, or "" if it is not valid Python.

    Some tests call this code, and a model seldom repeats it.
    """
    helper_code, definition, _ = prompt.partition(f"\ndef {entry_point}(")
    if not definition:
        return ""
    try:
        ast.parse(helper_code)
    except (SyntaxError, ValueError):
        return ""
    return f"{helper_code}\n"
