"""The C heap, which a build fills and a call does not need."""

import ctypes
import sys


def return_free_memory() -> None:
    """glibc would keep all that folding and verifying have used."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
