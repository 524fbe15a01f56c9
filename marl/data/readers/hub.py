"""Download of files and of whole datasets from the Hugging Face Hub."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from marl.data.readers.paths import list_files
from marl.data.readers.rows import TABLE_SUFFIXES, get_table_suffix
from marl.errors import UserError
from marl.models.hub import create_progress_bar_class, limit_hub_timeouts

EVAL_SPLITS = ("test", "validation", "dev")
"""The default splits of `data.eval`, in order of preference."""
DEFAULT_SUBSETS = ("default", "main")

_HUB_URI_SYNTAX = "OWNER/NAME[:[SUBSET/]SPLIT], or hf://datasets/OWNER/NAME/FILE where FILE may be a glob"
_FRONT_MATTER_PATTERN = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)


def download_from_hub(source: str) -> Path:
    """Download `hf://datasets/OWNER/NAME[@REVISION]/PATH` into the Hugging Face cache, and return PATH inside it."""
    from huggingface_hub.utils import parse_hf_uri

    with _translate_hub_errors(source):
        uri = parse_hf_uri(source)
        if not uri.path_in_repo or ".." in uri.path_in_repo.split("/"):
            raise UserError(f"{source}: specify the files to read, as in hf://datasets/OWNER/NAME/FILE")
        snapshot = _download_files(uri.id, uri.revision, [uri.path_in_repo, f"{uri.path_in_repo}/*"], uri.type)
    path = snapshot / uri.path_in_repo
    if not path.exists() and not list_files(snapshot, uri.path_in_repo):
        raise UserError(f"{source}: no file of {uri.id} matches {uri.path_in_repo!r}")
    return path


def download_dataset(dataset_id: str, revision: str | None, selection: str | None, is_eval: bool) -> list[Path]:
    """Download one split of a dataset into the Hugging Face cache, and return its files.

    Args:
        selection: `SUBSET/SPLIT`, a subset or a split. The default split is `train`, or one of `EVAL_SPLITS`.
    """
    revision = unquote(revision) if revision else None
    with _translate_hub_errors(dataset_id):
        subsets = _read_subsets(_download_files(dataset_id, revision, ["README.md"]) / "README.md")
        subset, _, split = (selection or "").rpartition("/")
        if not subset and split in subsets:
            subset, split = split, ""
        patterns_by_split = _get_split_patterns(dataset_id, subsets, subset)
        for name in [split] if split else EVAL_SPLITS if is_eval else ["train"]:
            patterns = patterns_by_split.get(name, []) if patterns_by_split else _get_default_patterns(subset, name)
            if not patterns:
                continue
            snapshot = _download_files(dataset_id, revision, patterns)
            files = sorted({file for pattern in patterns for file in list_files(snapshot, pattern)})
            if tables := [file for file in files if get_table_suffix(file) in TABLE_SUFFIXES]:
                return tables
    expected = split or (" or ".join(EVAL_SPLITS) if is_eval else "train")
    found = f" (it has {', '.join(patterns_by_split):.200})" if patterns_by_split else ""
    raise UserError(f"{dataset_id}: found no table of the split {expected}{found}; use the form {_HUB_URI_SYNTAX}")


@contextlib.contextmanager
def _translate_hub_errors(source: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{source}: download from the Hugging Face hub failed ({type(error).__name__}). "
            f"Check that it is a local file or has the form {_HUB_URI_SYNTAX}, and log in if the dataset is gated."
        ) from None
    except ValueError:
        raise UserError(f"{source}: invalid Hugging Face hub path; use the form {_HUB_URI_SYNTAX}") from None


def _download_files(repo_id: str, revision: str | None, globs: list[str], repo_type: str = "dataset") -> Path:
    """Download the files that match any of `globs`, and return the directory of the repository's snapshot."""
    from huggingface_hub import snapshot_download

    limit_hub_timeouts()
    # In the hub's patterns `**/` must match at least one directory, whereas in a glob it may match none.
    patterns = [pattern.replace("**/", "*") for pattern in globs]
    snapshot = snapshot_download(
        repo_id, repo_type=repo_type, revision=revision, allow_patterns=patterns, tqdm_class=create_progress_bar_class()
    )
    return Path(str(snapshot))


def _read_subsets(card_path: Path) -> dict[str, dict[str, Any]]:
    """Return the `configs` in the front matter of a dataset card by name, or {} if it declares none."""
    match = _FRONT_MATTER_PATTERN.match(card_path.read_text(errors="replace")) if card_path.is_file() else None
    try:
        card = (yaml.safe_load(match[1]) if match else None) or {}
        return {str(subset["config_name"]): subset for subset in card.get("configs") or ()}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise UserError(f"{card_path}: the card's `configs` are invalid; use hf://datasets/OWNER/NAME/FILE") from None


def _get_split_patterns(dataset_id: str, subsets: dict[str, dict[str, Any]], subset: str) -> dict[str, list[str]]:
    """Return the globs of each split that the card declares for `subset`, or for the default subset if it is ""."""
    if not subsets:
        return {}
    default_names = [name for name in subsets if subsets[name].get("default")]
    default_names += [name for name in subsets if name in DEFAULT_SUBSETS or len(subsets) == 1]
    name = subset or next(iter(default_names), "")
    if name not in subsets:
        raise UserError(f"{dataset_id}: choose a subset, as in {dataset_id}:SUBSET, from {', '.join(subsets):.300}")
    directory = f"{subsets[name]['data_dir']}/" if subsets[name].get("data_dir") else ""
    patterns: dict[str, list[str]] = {}
    for entry in _convert_to_list(subsets[name].get("data_files")):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        globs = (f"{directory}{path}" for path in _convert_to_list(paths))
        # A card must not select files outside its snapshot.
        patterns.setdefault(str(split), []).extend(glob for glob in globs if not re.search(r"^/|\.\.", glob))
    return patterns or {split: _get_default_patterns(directory.rstrip("/"), split) for split in ("train", *EVAL_SPLITS)}


def _get_default_patterns(subset: str, split: str) -> list[str]:
    """Return the globs of the conventional names of a split's files, for a dataset whose card lists none."""
    directories = [f"{subset}/"] if subset else ["", "data/"]
    return [f"{directory}{split}{ending}" for directory in directories for ending in ("[._-]*", "/*")]


def _convert_to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
