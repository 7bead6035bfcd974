"""From a variant to an object file that needs neither numba nor Python."""

from typing import Any

import llvmlite.binding as llvm  # type: ignore[import-untyped]
import numba
import numpy as np

from gradwire_service.optim.kernels import jit, passes
from gradwire_service.optim.kernels.abi import Variant
from gradwire_service.optim.kernels.machine import ENTRY, target_machine
from gradwire_service.optim.kernels.sweep import make_sweep

_INSTRUCTIONS = ("llvm.", "sqrt")

# A loop of its own for each setting of a rule's flags, with two vectors in flight to hide the wait
# for roots and quotients.
llvm.set_option("gradwire", "-unswitch-threshold=1000")
llvm.set_option("gradwire", "-force-vector-interleave=2")


def translate(variant: Variant) -> str:
    """The variant in LLVM's language, which is not yet tied to one CPU."""
    dtype = np.dtype(variant.dtype)
    if isinstance(variant.source, str):
        function, signature = getattr(passes, variant.source)(dtype)
    else:
        function, signature = make_sweep(variant.source, variant.used_slots, dtype)
    compiled = numba.cfunc(signature, **jit.FLAGS)(function)
    # Once inlined, the body is seen never to raise, and the wrapper's calls into Python fall away.
    module = llvm.parse_assembly(compiled.inspect_llvm().replace("noinline", "alwaysinline"))
    for symbol in [*module.functions, *module.global_variables]:
        if symbol.name == compiled.native_name:
            symbol.name = ENTRY
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
    return str(module)


def optimize(source: str, cpu: str) -> Any:
    module = llvm.parse_assembly(source)
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = True
    builder = llvm.create_pass_builder(target_machine(cpu), tuning)
    builder.getModulePassManager().run(module, builder)
    declared = [f.name for f in module.functions if f.is_declaration]
    if outside := [name for name in declared if not name.startswith(_INSTRUCTIONS)]:
        raise TypeError(f"a kernel may not raise, allocate or call a library, but needs {outside}")
    return module


def object_code(source: str, cpu: str) -> bytes:
    return bytes(target_machine(cpu).emit_object(optimize(source, cpu)))
