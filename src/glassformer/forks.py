"""Keep the libraries' thread pools from hanging a forked child, which has none of their threads."""

import os
import sys

_OMP_PAUSE_SOFT = 1


def guard_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_end_openmp_threads, after_in_child=_tokenize_in_one_thread)


def _end_openmp_threads() -> None:
    """GNU OpenMP, which PyTorch uses on Linux, has no fork handler of its own.

    Parent and child each start new threads when they next need them.
    """
    if sys.platform == "linux" and (library := sys.modules.get("torch._C")):
        import ctypes

        if pause := getattr(ctypes.CDLL(library.__file__), "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)


def _tokenize_in_one_thread() -> None:
    """The library does this by itself, except where the variable tells it to use its threads."""
    if "tokenizers" in sys.modules and "TOKENIZERS_PARALLELISM" in os.environ:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
