"""One worker of Streaming DiLoCo in plain NumPy, with no thread and no service."""

import math

import numpy as np

from tests.local_rounds.outer import is_statistic


class PlainStream:
    """Its `local` weights last met the shared ones at `base`. All of them are float64.

    For each local step, call `merge_if_due`, then `send` and `receive` if `is_due`, and then
    `merge_if_due` again.
    """

    def __init__(self, x, fragments, local_steps, delay=0, mix=None):
        self.fragments, self.local_steps, self.delay, self.mix = fragments, local_steps, delay, mix
        self.time = self.turns = 0
        self.take(x)

    def take(self, x):
        self.base = {name: np.asarray(array, np.float64) for name, array in x.items()}
        self.local, self.sent = dict(self.base), None

    def time_of(self, turn):
        return math.ceil(turn * self.local_steps / len(self.fragments))

    def skip_to(self, turn):
        self.time += self.time_of(turn) - self.time_of(self.turns)
        self.turns = turn

    @property
    def is_due(self):
        return self.time >= self.time_of(self.turns + 1)

    def send(self):
        names = self.fragments[self.turns % len(self.fragments)]
        self.sent, self.turns = {name: self.local[name] for name in names}, self.turns + 1
        return {name: self.local[name] - self.base[name] for name in names}

    def receive(self, x):
        self.received = {name: np.asarray(array, np.float64) for name, array in x.items()}

    def merge_if_due(self):
        if is_due := bool(self.sent) and self.time >= self.time_of(self.turns) + self.delay:
            self.merge()
        return is_due

    def merge(self):
        for name, shared in self.received.items():
            own, is_sent = self.local[name], name in self.sent
            if is_statistic(name):
                self.local[name] = shared if is_sent else own
            elif is_sent and self.mix is not None:
                self.local[name] = self.mix * own + (1 - self.mix) * shared
            else:
                self.local[name] = shared + own - (self.sent if is_sent else self.base)[name]
        self.base, self.sent = self.received, None
