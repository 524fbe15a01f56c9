"""Checksums of the files in a checkpoint or an export, which reveal damage that a loader would accept."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

from marl.system.atomic_write import write_text_atomically

CHECKSUMS_FILE_NAME = "checksums.xxh128"
LINE_PATTERN = re.compile(r"([0-9a-f]{32})  ([^\0]+)")
BUFFER_BYTES = 2**23
"""Large, because a thread competes with the driver for the GIL after each read."""
THREAD_COUNT = 8


def write_checksums(directory: Path, pattern: str = "*") -> None:
    """Store the checksum of each file under `directory` whose name matches `pattern`."""
    paths = sorted(path for path in directory.rglob(pattern) if path.is_file() and path.name != CHECKSUMS_FILE_NAME)
    lines = [f"{checksum}  {path.relative_to(directory)}\n" for path, checksum in _hash_files(paths).items()]
    if lines:
        write_text_atomically(directory / CHECKSUMS_FILE_NAME, "".join(lines))


def describe_damage(directory: Path) -> str | None:
    """Return a sentence that names a damaged file in `directory`, or None if it is intact or has no checksums."""
    checksums_path = directory / CHECKSUMS_FILE_NAME
    if not checksums_path.exists():
        return None
    lines = checksums_path.read_text(encoding="utf-8", errors="replace").splitlines()
    matches = [match for line in lines if (match := LINE_PATTERN.fullmatch(line))]
    if not lines or len(matches) < len(lines):
        return f"{checksums_path} is damaged."
    expected_checksums = {directory / match[2]: match[1] for match in matches}
    try:
        checksums = _hash_files(list(expected_checksums))
    except OSError as error:
        return f"{error.filename} cannot be read: {error.strerror}."
    damaged_paths = (path for path, checksum in checksums.items() if checksum != expected_checksums[path])
    return next((f"{path} is damaged: it does not match its checksum." for path in damaged_paths), None)


def _hash_files(paths: list[Path]) -> dict[Path, str]:
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return dict(zip(paths, executor.map(_hash_file, paths), strict=True))


def _hash_file(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    try:
        with path.open("rb", buffering=0) as file:
            buffer = memoryview(bytearray(min(BUFFER_BYTES, os.fstat(file.fileno()).st_size)))
            while byte_count := file.readinto(buffer):
                hasher.update(buffer[:byte_count])
    except OSError as error:
        error.filename = str(path)  # A failed read names no file.
        raise
    return hasher.hexdigest()
