"""The peer: gloo's all-reduce of the workers' gradients. It runs no optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import distributed

from benchmarks.sharded.worker import Exchange, Seat


class AllReduce(NamedTuple):
    """Of one flat array, in `buckets` equal parts that all start at once, as DDP's may."""

    meeting_file: str
    buckets: int

    @contextmanager
    def __call__(self, seat: Seat) -> Iterator[Exchange]:
        torch.set_num_threads(1)
        grads = np.concatenate([grad.ravel() for grad in seat.gradients()])
        total = np.empty_like(grads)
        buckets = torch.from_numpy(total).chunk(self.buckets)

        def all_reduce() -> None:
            total[:] = grads
            for work in [distributed.all_reduce(bucket, async_op=True) for bucket in buckets]:
                work.wait()

        meeting = f"file://{self.meeting_file}"
        distributed.init_process_group("gloo", meeting, rank=seat.rank, world_size=seat.workers)
        try:
            yield Exchange(all_reduce, [total])
        finally:
            distributed.destroy_process_group()
