"""Conversion of the ways to name datasets to strings that a config can store."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

from marl.system.cache import ensure_cache_file

HUB_PREFIX = "hf://"
_HUB_ID = r"(?P<id>\w[\w.-]*/(?P<name>\w[\w.-]*))(?:@(?P<revision>[\w.%-]+))?(?::(?P<selection>[\w.-]+(?:/[\w.-]+)?))?"
HUB_DATASET_PATTERN = re.compile(f"{HUB_PREFIX}datasets/{_HUB_ID}")
"""Matches a whole dataset on the Hugging Face Hub, as opposed to files in it. The selection is `[SUBSET/]SPLIT`."""
_FILE_SUFFIX_PATTERN = re.compile(r"\.[A-Za-z]{2,7}$")


def normalize_sources(sources: Any) -> Any:
    """Convert one dataset to a string, and several to a mapping from name to string, or to None if it is empty.

    The files of a list are named by their stems, or by their parent directories if the stems are not unique.
    """
    if isinstance(sources, dict):
        if any(isinstance(source, Mapping) for source in sources.values()):
            raise ValueError("give each name a path, as in {nq: nq.jsonl}; weights go under data.weights")
        return {str(name): _normalize_source(source) for name, source in sources.items() if source is not None} or None
    if not isinstance(sources, list | tuple) or any(isinstance(source, Mapping) for source in sources):
        return _normalize_source(sources)
    sources = [str(_normalize_source(source)) for source in sources]
    stems = [_get_stem(source) for source in sources]
    directory_names = [PurePath(source).parent.name for source in sources]
    for names in (stems, directory_names):
        if len(set(names)) == len(sources) and all(name and "*" not in name for name in names):
            return dict(zip(names, sources, strict=True)) or None
    raise ValueError("give each file a name, as in {nq: a/test.jsonl, hotpotqa: b/test.jsonl}")


def _normalize_source(source: Any) -> Any:
    """Return a hub id as an `hf://` URI, and rows as the path of a file that holds them."""
    if isinstance(source, str):
        # A mistyped path usually has a suffix, or starts with a directory that exists.
        match = re.fullmatch(_HUB_ID, source)
        is_hub_id = match and not _FILE_SUFFIX_PATTERN.search(source) and not Path(source.partition("/")[0]).exists()
        return f"{HUB_PREFIX}datasets/{source}" if is_hub_id else source
    if isinstance(source, PurePath):
        return str(source)
    if hasattr(source, "to_pylist"):  # An Arrow table
        return _store_rows(source.to_pylist())
    if hasattr(source, "iterrows"):  # A pandas data frame
        return _store_rows(source.to_dict("records"))
    return _store_rows(source) if isinstance(source, Iterable) else source


def _get_stem(source: str) -> str:
    match = HUB_DATASET_PATTERN.fullmatch(source)
    return (match["name"] if match else PurePath(source).name).partition(".")[0]


def _store_rows(rows: Iterable[Any]) -> str:
    """Write `rows` to the cache and return the path. It is named by their content, so that a run can resume."""
    lines = []
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise ValueError(f"row {index} must be a dict of columns, not {row!r:.60}")
        try:
            lines.append(json.dumps(dict(row), default=_convert_to_json) + "\n")
        except TypeError as error:
            raise ValueError(f"row {index} cannot be stored as JSON: {error}") from None
    if not lines:
        raise ValueError("the dataset has no rows")
    text = "".join(lines)
    return str(ensure_cache_file(f"rows-{hashlib.sha256(text.encode()).hexdigest()[:16]}.jsonl", lambda: text))


def _convert_to_json(value: Any) -> Any:
    """Return a NumPy value or a date as a JSON value. Raise TypeError for an object that would lose its content."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it has a value of type {type(value).__name__}")
