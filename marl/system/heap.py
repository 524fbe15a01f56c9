"""Returns unused heap memory to the operating system."""

import ctypes
import sys


def trim_heap() -> None:
    """Release the free pages of glibc's heap, and do nothing with another allocator.

    Actors keep freed memory for reuse, so call this only where their demand falls for a long time.
    """
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
