"""`python -m gradwire_service.optim.compile` builds every kernel ahead of time, as for an image.

With `--this-cpu` it builds only for this machine's instruction set. A running service starts it
with `--pipe`, to read kernels' labels from stdin and write their object files to stdout.
"""

import gc
import itertools
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec

from gradwire.protocol.errors import Invalid, PluginFailed
from gradwire_service.optim import RULES, Average
from gradwire_service.optim.kernels import cache, machine
from gradwire_service.optim.kernels.abi import Variant
from gradwire_service.optim.kernels.library import label_of, variants_for
from gradwire_service.optim.plugins.loading import register
from gradwire_service.optim.plugins.source import is_from_plugin

_MOST_PROCESSES = 4  # Each holds a compiler in memory, and a container sees all its host's cores.


def all_variants() -> dict[str, Variant]:
    rules = [Average(), *(rule.model_validate({}) for rule in RULES.values())]
    variants = [
        default._replace(used_slots=used_slots)
        for default in variants_for(rules, "float32") | variants_for(rules, "float64")
        # A slot that is off by default is one that an option turns on.
        for used_slots in itertools.product(*({used, True} for used in default.used_slots))
    ]
    return {label_of(variant): variant for variant in variants}


def build_all(cpus: Sequence[str]) -> None:
    with ProcessPoolExecutor(min(os.cpu_count() or 1, _MOST_PROCESSES)) as pool:
        builds = [
            pool.submit(_build_and_store, variant, missing)
            for label, variant in sorted(all_variants().items())
            if (missing := [cpu for cpu in cpus if cache.read(label, cpu) is None])
        ]
        paths = [path for build in builds for path in build.result()]
    if None in paths:
        sys.exit("No folder can hold the kernels. Name one in GRADWIRE_KERNEL_CACHE.")
    for path in paths:
        print(path)


def _build_and_store(variant: Variant, cpus: Sequence[str]) -> list[Path | None]:
    from gradwire_service.optim.kernels import build

    source = build.translate(variant)
    return [cache.write(variant.label, cpu, build.object_code(source, cpu)) for cpu in cpus]


def build_for_parent() -> None:
    """Replies with the object files, or with a message if a plug-in is at fault."""
    fingerprint, cpu, plugins, wanted = msgspec.msgpack.decode(sys.stdin.buffer.read())
    if fingerprint != cache.FINGERPRINT:
        sys.exit("Gradwire's files have changed since this process started. Restart it.")
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # A plug-in may print.
        pipe.write(msgspec.msgpack.encode(_reply(cpu, plugins, wanted)))


def _reply(cpu: str, plugins: list[str], wanted: list[tuple[str, list[bool]]]) -> list[bytes] | str:
    for plugin in plugins:
        with suppress(Invalid):  # It may have been edited since, and may not be needed here.
            register(plugin)
    known = {label_of(v._replace(used_slots=())): v for v in all_variants().values()}
    if changed := [label for label, _ in wanted if label not in known]:
        return (
            f"The plug-in with the class {changed[0].rsplit('_', 2)[0]} is not as it was when the "
            "service loaded it. If it was edited, restart the service."
        )
    variants = [known[label]._replace(used_slots=tuple(used)) for label, used in wanted]
    try:
        return [_object_code(variant, cpu) for variant in variants]
    except PluginFailed as error:
        return error.detail


def _object_code(variant: Variant, cpu: str) -> bytes:
    from gradwire_service.optim.kernels import build

    if isinstance(variant.source, str) or not is_from_plugin(variant.source):
        return build.object_code(build.translate(variant), cpu)
    # Only now, since importing it changes how numba compiles powers.
    from gradwire_service.optim.plugins.compiling import plugin_object_code

    return plugin_object_code(variant, cpu)


if __name__ == "__main__":
    # numba reads these on import. `build` optimizes each kernel once, whole and for a named CPU.
    os.environ.update(NUMBA_OPT="0", NUMBA_DISABLE_JIT="0")
    gc.set_threshold(100_000)  # At the default, collecting takes a tenth of a compile.
    if "--pipe" in sys.argv:
        build_for_parent()
    else:
        build_all(machine.runnable_cpus()[-1:] if "--this-cpu" in sys.argv else list(machine.CPUS))
