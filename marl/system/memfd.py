"""Anonymous in-memory files (Linux only)."""

import ctypes
import os

MFD_CLOEXEC = 1


def create_memfd(label: str) -> int:
    """Create an anonymous in-memory file and return its descriptor."""
    # Call libc directly, because conda's builds of Python have no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), MFD_CLOEXEC)
    if descriptor < 0:
        error_code = ctypes.get_errno()
        raise OSError(error_code, os.strerror(error_code))
    return descriptor
