"""From a variant to an object file that needs neither numba nor Python."""

from typing import Any, cast

import llvmlite.binding as llvm  # type: ignore[import-untyped]
import numba
import numpy as np

from gradwire_service.optim.kernels import bfloat16, jit, passes
from gradwire_service.optim.kernels.abi import Variant
from gradwire_service.optim.kernels.machine import BFLOAT16_CPU, ENTRY, target_machine
from gradwire_service.optim.kernels.refine import make_refine
from gradwire_service.optim.kernels.sweep import make_sweep

_INSTRUCTIONS = ("llvm.", "sqrt")

# Make a separate loop for each setting of a rule's flags, and interleave two vectors to hide the
# latency of square roots and divisions.
llvm.set_option("gradwire", "-unswitch-threshold=1000")
llvm.set_option("gradwire", "-force-vector-interleave=2")


def translate(variant: Variant) -> str:
    """The variant as LLVM IR, which is not yet tied to one CPU."""
    dtype = np.dtype(variant.dtype)
    if isinstance(variant.source, str):
        function, signature = getattr(passes, variant.source)(dtype)
    elif variant.refines:
        function, signature = make_refine(cast(Any, variant.source), dtype)
    else:
        function, signature = make_sweep(variant.source, variant.used_slots, dtype)
    compiled = numba.cfunc(signature, **jit.FLAGS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for symbol in [*module.functions, *module.global_variables]:
        if symbol.name == compiled.native_name:
            symbol.name = ENTRY
        elif not symbol.is_declaration:
            symbol.linkage = "internal"
            if symbol.is_function:
                symbol.add_function_attribute("alwaysinline")
    return str(module)


def optimize(source: str, cpu: str) -> Any:
    module = llvm.parse_assembly(source)
    if cpu == BFLOAT16_CPU and bfloat16.DOT in source:
        _use_native_dot(module)
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = True
    builder = llvm.create_pass_builder(target_machine(cpu), tuning)
    pipeline = builder.getModulePassManager()
    # Once the body is seen never to raise, these remove the wrapper's calls into Python.
    pipeline.add_ipsccp_pass()
    pipeline.add_global_dead_code_eliminate_pass()
    pipeline.run(module, builder)
    declared = [f.name for f in module.functions if f.is_declaration]
    if outside := [name for name in declared if not name.startswith(_INSTRUCTIONS)]:
        raise TypeError(f"a kernel may not raise, allocate or call a library, but needs {outside}")
    return module


def _use_native_dot(module: Any) -> None:
    native = llvm.parse_assembly(bfloat16.NATIVE_DOT)
    native.triple, native.data_layout = module.triple, module.data_layout
    module.get_function(bfloat16.DOT).linkage = "weak_any"  # So that linking replaces it.
    module.link_in(native)
    module.get_function(bfloat16.DOT).linkage = "internal"


def object_code(source: str, cpu: str) -> bytes:
    return bytes(target_machine(cpu).emit_object(optimize(source, cpu)))
