"""LLVM, set up for this processor. The kernels of training and of decoding both link through it."""

import os
from contextlib import suppress
from typing import Any

from llvmlite import binding as llvm


def processor() -> tuple[str, str]:
    """This CPU's name and features. Numba's variables may name a lesser one."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return name, os.environ.get("NUMBA_CPU_FEATURES", "")
    with suppress(RuntimeError):  # some systems list no features
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return llvm.get_host_cpu_name(), ""


def target_machine(opt: int = 3) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    name, features = processor()
    relocation = "static" if target.name.startswith("x86") else "default"  # as LLVM's JIT needs
    return target.create_target_machine(name, features, opt=opt, reloc=relocation, jit=True)


def address_of(function: str, code: str | bytes) -> int:
    """Load LLVM's assembly, or an object file. Assembly is compiled for a quick start."""
    is_assembly = isinstance(code, str)
    module = llvm.parse_assembly(code if is_assembly else "")
    engine = llvm.create_mcjit_compiler(module, target_machine(opt=1))
    if not is_assembly:
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address: int = engine.get_function_address(function)
    engine.detach()  # never freed: a helper thread may still be in this code as Python exits
    return address
