"""A run whose gradients depend on its parameters, so that one wrong delta spoils all later bits."""

import numpy as np

from gradwire import Client
from tests.client.models import ADAMW

SIZE = 20_000  # Large enough to be stored in chunks.


class Run:
    def __init__(self, client, size=SIZE, **settings):
        self.params = np.linspace(-1, 1, size, dtype=np.float32)
        self.session = client.create(self.params, **{"optimizer": ADAMW, **settings})
        self.id, self.steps = self.session.id, 0
        self.key = f"gradwire:{{:{self.id}}}"
        self._slope = np.linspace(1, 2, size, dtype=np.float32)

    def gradient(self):
        return self.params - self._slope * (self.steps % 7 - 3)

    def step(self, count=1):
        """After an error, the next call resends."""
        for _ in range(count):
            assert self.session.update(self.params, self.gradient()).applied
            self.steps += 1
        return self

    def move_to(self, client):
        """Go on through another client, as a caller that has kept its parameters would."""
        self.session, held = client.session(self.id), self.params.tobytes()
        self.session.load(self.params)
        assert self.params.tobytes() == held

    def is_calm(self, client, **settings):
        """Whether caller and service both hold the bits of an undisturbed run on `client`."""
        calm = Run(client, self.params.size, **settings).step(self.steps)
        calm.session.delete()
        self.session.load(stored := np.empty_like(self.params))
        return calm.params.tobytes() == self.params.tobytes() == stored.tobytes()


def impatient(service, **options):
    """A client that raises where it would resend."""
    return Client(service.url, patience=0, **options)
