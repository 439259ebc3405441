"""The compiled kernels: made once by another process, kept in the user's cache, loaded from there.

Importing Numba and opening its own cache would add half a second to every command.
"""

import atexit
import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

from glassformer.jit import address_of, processor

ENTRY = "glassformer_work"
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
Work = Callable[[int, int], None]  # kernels.interpreter.work, which runs without the GIL


class CompileError(RuntimeError):
    """The kernels cannot be built on this machine."""


def is_compiled() -> bool:
    """Whether the kernels are ready. If not, they are now being compiled in the background."""
    if read_kernels(object_path()):
        return True
    with suppress(OSError):  # `load` reports what is wrong, should a job come to need them
        _compile_in_background()
    return False


@cache
def load() -> Work:
    """The kernels' entry point, after compiling them if need be."""
    try:
        if not (code := read_kernels(object_path())):
            compiler = _start_compiler(subprocess.PIPE)
            _, errors = compiler.communicate()
            if compiler.returncode:
                raise CompileError(errors.decode(errors="replace")[-500:].strip())
            code = read_kernels(object_path())
        if not code:
            raise CompileError(f"{object_path()} does not read back as it was written")
        return link(code)
    except OSError as error:
        raise CompileError(str(error)) from error


def with_checksum(code: bytes) -> bytes:
    """What the kernels' file holds."""
    return code + hashlib.sha256(code).digest()


def read_kernels(path: Path) -> bytes | None:
    """The code in a file, unless it is missing or damaged: LLVM would crash on that, or run it."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    code = content[: -hashlib.sha256().digest_size]
    return code if with_checksum(code) == content else None


@cache
def _compile_in_background() -> subprocess.Popen[bytes]:
    """It outlives a short job, so that the next one finds the kernels ready."""
    return _start_compiler(subprocess.DEVNULL, "--background")


def _start_compiler(errors: int, *flags: str) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.kernels", object_path(), *flags],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=errors,
        start_new_session=True,
    )


def cache_folder() -> Path | None:
    """The user's, unless it cannot be made."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "glassformer"
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    return None


@cache
def object_path() -> Path:
    """Named after all that the code depends on, so that a stale file is never loaded."""
    here = Path(__file__).parent
    digest = hashlib.sha256(repr((processor(), sys.platform, llvmlite.__version__)).encode())
    for source in (here / "layout.py", *sorted(here.glob("kernels/*.py"))):
        digest.update(source.read_bytes())
    name = f"kernels-{digest.hexdigest()[:16]}.o"
    folder = cache_folder()
    if folder and (os.access(folder, os.W_OK) or read_kernels(folder / name)):
        return folder / name
    folder = Path(tempfile.mkdtemp(prefix="glassformer-"))  # nowhere to keep it: this run only
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder / name


def has_feature(name: str) -> bool:
    return f"+{name}" in processor()[1].split(",")


@cache
def reads_fp16() -> bool:
    """Whether an instruction widens it. Without one, LLVM would call a library."""
    return has_feature("f16c") or not IS_X86


def link(code: bytes) -> Work:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(address_of(ENTRY, code))
