"""Which CPUs kernels are built for, and loading one into this process."""

import functools
import platform
from typing import Any

import llvmlite.binding as llvm  # type: ignore[import-untyped]

ENTRY = "gradwire_kernel"

# Broad levels instead of exact models, so that an image built on one machine is ready on another.
_V3 = {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
BFLOAT16_CPU = "x86-64-v4+avx512bf16"
_X86 = {"x86-64": set(), "x86-64-v3": _V3, "x86-64-v4": _V4, BFLOAT16_CPU: _V4 | {"avx512bf16"}}
CPUS: dict[str, set[str]] = (
    _X86 if platform.machine().lower() in ("x86_64", "amd64") else {"generic": set()}
)

_engines: list[Any] = []  # Each owns the memory of a loaded kernel.

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


@functools.cache
def runnable_cpus() -> list[str]:
    """The levels that this machine can run, fastest last."""
    if len(CPUS) == 1:
        return list(CPUS)
    features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    return [cpu for cpu, needed in CPUS.items() if needed <= features]


def has_bfloat16() -> bool:
    """Whether kernels here multiply bfloat16 in hardware."""
    return runnable_cpus()[-1] == BFLOAT16_CPU


def target_machine(cpu: str) -> Any:
    target = llvm.Target.from_triple(llvm.get_process_triple())
    level, plus, extension = cpu.partition("+")
    features = ["-prefer-256-bit" if level == "x86-64-v4" else "", plus + extension]
    return target.create_target_machine(level, ",".join(filter(None, features)), opt=3, jit=True)


def link(code: bytes, cpu: str) -> int:
    """Loads an object file permanently, and returns the address of its entry point."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(cpu))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address(ENTRY))
