"""Settings of the whole process, which cannot be undone.

The command owns its process and makes them. The Python functions leave their caller's alone.
"""

import gc
import os
import sys

from glassformer.host import allowed_threads


def collect_garbage_rarely() -> None:
    """Imports make some 300,000 objects and no garbage, so the first search waits for more."""
    gc.set_threshold(500_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(50_000))


def limit_threads() -> None:
    """Size the thread pools of PyTorch and of the tokenizer, before either is imported."""
    n_processors = os.cpu_count() or 1
    if (n_threads := allowed_threads(n_processors)) < n_processors:
        import psutil

        # Left alone, PyTorch takes one thread a core, and a core may count as two processors.
        os.environ["OMP_NUM_THREADS"] = str(min(n_threads, psutil.cpu_count(False) or n_threads))
        os.environ.setdefault("RAYON_NUM_THREADS", str(n_threads))


def keep_freed_memory() -> None:
    """Have glibc reuse a step's tensors. Asking the kernel anew can double a small model's time."""
    import ctypes
    import platform

    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        set_option = ctypes.CDLL(None).mallopt
        set_option(mmap_threshold, 2**25)
        set_option(trim_threshold, 2**29)
