"""Compiles the kernels into one object file, which later loads without Numba."""

import argparse
import os
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout
from llvmlite import binding as llvm

from glassformer.decode.fast.native import (
    ENTRY,
    CompileError,
    link,
    object_path,
    read_kernels,
    with_checksum,
)
from glassformer.jit import target_machine
from glassformer.store.files import replacing


def compile_kernels() -> bytes:
    # Numba would optimize each function again for each of its callers. Once is enough.
    os.environ |= {"NUMBA_OPT": "0", "NUMBA_DISABLE_JIT": "0"}
    from numba import cfunc, types
    from numba.core.event import install_recorder

    from glassformer.decode.fast.kernels.interpreter import work

    signature = types.void(types.CPointer(types.int64), types.int64)
    with install_recorder("numba:compile") as compiled:
        entry = cfunc(signature, error_model="numpy")(work)
    # Kernels that return nothing are loops. Inlining them gains no speed, and doubles LLVM's time.
    loops = {
        version.fndesc.mangled_name
        for _, event in compiled.buffer
        for version in event.data["dispatcher"].overloads.values()
        if version.signature.return_type == types.none
    }
    module = llvm.parse_assembly(entry.inspect_llvm())
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name == entry.native_name:
            symbol.name = ENTRY
        elif not symbol.is_declaration:
            symbol.linkage = "internal"  # so that it may be inlined, and dropped if unused
        if symbol.name in loops:
            symbol.add_function_attribute("noinline")
    llvm.set_option("", "-unroll-runtime=false")  # the tiles are unrolled already
    machine = target_machine()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes = builder.getModulePassManager()
    passes.add_ipsccp_pass()  # finds that no kernel raises, and so drops the code to report it
    passes.add_strip_dead_prototype_pass()
    passes.run(module, builder)
    needs = {f.name for f in module.functions if f.is_declaration and "llvm." not in f.name}
    if needs:  # as when a kernel allocates, or can raise an exception
        raise CompileError(f"The kernels must stand alone, but they call {sorted(needs)}.")
    return machine.emit_object(module)


def write_kernels(path: Path) -> None:
    if not read_kernels(path):
        code = compile_kernels()
        link(code)  # if it cannot be loaded, let this process fail and not the user's
        with replacing(path, writer=f".{os.getpid()}") as draft:
            draft.write_bytes(with_checksum(code))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, nargs="?", help="by default, in the user's cache")
    parser.add_argument("--background", action="store_true", help="use only idle time")
    options = parser.parse_args()
    path = options.path or object_path()
    if not options.background:
        write_kernels(path)
        return
    psutil.Process().nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))
    with suppress(Timeout), FileLock(path.with_suffix(".lock"), blocking=False):  # one is enough
        write_kernels(path)


if __name__ == "__main__":
    main()
