"""The callers of Ray's servers, as actors. Nothing here imports torch, so they start quickly."""

from typing import Any

from benchmarks.peers.caller import Arrays, Caller


class Worker:
    def reset(self, layout: str, packed: bool) -> None:
        self._caller = Caller(layout, packed)

    def loop(self, server: Any, steps: int) -> None:
        """Call the server directly, step after step."""
        import ray  # Only once `ray_cluster` has set it up.

        for _ in range(steps):
            self._caller.step(lambda grads: ray.get(server.step_arrays.remote(grads)))

    def gradient_at(self, params: Arrays | None) -> Arrays:
        """Take the last round's parameters and give a gradient, for a driver to pass on."""
        if params is not None:
            self._caller.load(params)
        return self._caller.message()
