"""A `torch.optim` class and the rule of its name, on equal tensors, compared in everything."""

import copy
import functools

import torch

from gradwire import Client
from gradwire.torch import RemoteOptimizer

SHARED = [
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "Muon", "NAdam"),
    *("RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
]
_SHAPES = [(4, 3), (3,), (2, 3, 2), (2, 5), ()]
_MATRICES = [(4, 3), (1, 3), (3, 3), (2, 5), (5, 2)]


def remembering_client(service):
    """Listing the rules, as each constructor does, takes longer than the rest of a case."""
    client = Client(service.url)
    client.optimizers = functools.cache(client.optimizers)
    return client


def tensors(name, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = {"Muon": _MATRICES, "SparseAdam": [*_SHAPES[:-1], (3, 1)]}.get(name, _SHAPES)
    return [torch.randn(s, generator=generator, dtype=dtype).requires_grad_() for s in shapes]


def some_rows(grad, step):
    """Two rows in three, and each step leaves out other ones."""
    rows = torch.tensor([row for row in range(len(grad)) if (row + step) % 3])
    return torch.sparse_coo_tensor(rows[None], grad[rows], grad.shape, check_invariants=True)


class Sides:
    """The tensors are dealt out to `groups`, each of which is a group's own options."""

    def __init__(self, client, name, options, groups=({},), dtype=torch.float64, schedule=None):
        def grouped():
            params = tensors(name, dtype)
            own = enumerate(copy.deepcopy(groups))
            return [{"params": params[place :: len(groups)], **group} for place, group in own]

        self.name, self.dtype, self.steps = name, dtype, 0
        self._is_scheduled = schedule is not None
        self.form = some_rows if name == "SparseAdam" else lambda grad, _: grad
        self.local = getattr(torch.optim, name)(grouped(), **copy.deepcopy(options))
        self.remote = RemoteOptimizer(
            grouped(), name, client=client, schedule=schedule, **copy.deepcopy(options)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remote.close()

    def __iter__(self):
        return iter((self.local, self.remote))

    def give_gradients(self, optimizer):
        generator = torch.Generator().manual_seed(self.steps + 1)
        for number, param in enumerate(params_of(optimizer)):
            grad = torch.randn(param.shape, generator=generator, dtype=param.dtype)
            is_skipped = (number, self.steps) == (1, 1)  # So that the counts differ.
            param.grad = None if is_skipped else self.form(grad, self.steps)

    def step(self, count=1):
        for _ in range(count):
            for optimizer in self:
                self.give_gradients(optimizer)
                optimizer.step()
            self.steps += 1

    def set(self, place, **options):
        for optimizer in self:
            optimizer.param_groups[place].update(options)

    def swap_states(self):
        local, remote = (copy.deepcopy(optimizer.state_dict()) for optimizer in self)
        self.step()  # Or an equal state would count as the optimizer's own, and not be sent.
        self.local.load_state_dict(remote)
        self.remote.load_state_dict(local)

    def check(self):
        local, remote = (optimizer.state_dict() for optimizer in self)
        if self._is_scheduled:
            del remote["param_groups"][0]["gradwire"]
        assert remote.keys() == local.keys()
        assert _in_full(remote["param_groups"]) == _in_full(local["param_groups"])
        assert _in_full([self.remote.defaults]) == _in_full([self.local.defaults])

        error = 3e-6 if self.dtype == torch.float32 else 1e-11
        if self.name in ("ASGD", "NAdam"):  # torch keeps their scalars in float32.
            error = max(error, 2e-7)
        # Muon iterates in bfloat16, where a sum in another order can tip a rounding.
        rate = max(float(group["lr"]) for group in self.local.param_groups)
        of_weights = error + (0.02 * rate if self.name == "Muon" else 0)
        weights = [params_of(optimizer) for optimizer in self]
        torch.testing.assert_close(weights[1], weights[0], rtol=error, atol=of_weights)
        states = [_comparable(each["state"]) for each in (remote, local)]
        torch.testing.assert_close(*states, rtol=error, atol=error)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def _in_full(groups):
    """By `repr`, which tells a list from a tuple and a tensor from a float."""
    return [{key: repr(value) for key, value in group.items()} for group in groups]


def _comparable(state):
    def one(slot, value):
        if slot in ("eta", "mu", "mu_product"):  # The service keeps them in float64.
            return value.double()
        return value.to_dense() if torch.is_tensor(value) else value

    return {key: {s: one(s, v) for s, v in slots.items()} for key, slots in state.items()}
