"""A module and a tree of arrays behind one interface, with every way to rebind their tensors."""

import io
import pickle

import numpy as np
import torch
from torch import nn

from gradwire.protocol.dtypes import dtype_named
from gradwire.torch.arrays import to_array


class Net(nn.Module):
    """One of each kind of tensor that needs care."""

    SHARED = (
        *("embed.weight", "conv.weight", "conv.bias", "norm.weight", "norm.bias"),
        *("norm.running_mean", "norm.running_var", "head.bias"),
    )

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.base = nn.Linear(4, 4).requires_grad_(False)
        self.conv = nn.Conv2d(4, 4, 2)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.tensor([0, 0, 0, 0, -torch.inf]))
        self.register_buffer("scale", torch.full((4,), 0.5), persistent=False)

    def forward(self, tokens):
        image = self.base(self.embed(tokens)).permute(0, 3, 1, 2)
        return self.head(self.norm(self.conv(image).flatten(1)) * self.scale) + self.mask


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_pickle(state):
    return pickle.loads(pickle.dumps(state))


def tensor_of(array):
    """Of the same type, which `torch.from_numpy` cannot do for bfloat16."""
    return torch.tensor(array.astype(np.float64), dtype=getattr(torch, array.dtype.name))


class InModule:
    def __init__(self, dtype):
        self.model, self.dtype = Net().to(getattr(torch, dtype)), dtype_named(dtype)
        self.frozen = set()

    def read(self):
        state = self.model.state_dict()
        assert state["mask"].tolist() == [0, 0, 0, 0, -np.inf]
        assert torch.equal(state["head.weight"], state["embed.weight"])
        return {name: to_array(state[name]).copy() for name in Net.SHARED}

    def write(self, values, rng):
        state = {name: tensor_of(array) for name, array in values.items()}
        state["head.weight"] = state["embed.weight"]
        self.model.load_state_dict(state, strict=False, assign=rng.random() < 0.3)
        if rng.random() < 0.5:
            self.model.head.weight = self.model.embed.weight

    def rebind(self, rng):
        model, way = self.model, rng.integers(4)
        model.head.weight = model.embed.weight
        if way == 0:
            vector = torch.cat([param.detach().flatten() for param in model.parameters()])
            nn.utils.vector_to_parameters(vector, model.parameters())
        elif way == 1:
            model.conv.bias.data = model.conv.bias.data.clone()
            model.norm.running_var = model.norm.running_var.clone()
        elif way == 2:
            model.to(memory_format=torch.channels_last)
        else:
            model.conv = through_pickle(model.conv)

    def convert(self, dtype):
        self.model.head.weight = self.model.embed.weight
        self.model.to(getattr(torch, dtype))
        self.dtype = dtype_named(dtype)

    def freeze_or_thaw(self):
        self.frozen ^= {"head.bias"}
        self.model.head.bias.requires_grad_(not self.frozen)


class InArrays:
    frozen = frozenset()

    def __init__(self, dtype):
        self.dtype = dtype_named(dtype)
        layers = [np.zeros((2, 3), self.dtype), np.zeros((), self.dtype)]
        norm = {"running_var": np.ones(3, self.dtype), "seen": np.array(7)}
        self.model = {"layers": layers, "norm": norm}

    def _places(self):
        layers, norm = self.model["layers"], self.model["norm"]
        return {
            "layers.0": (layers, 0),
            "layers.1": (layers, 1),
            "norm.running_var": (norm, "running_var"),
        }

    def read(self):
        assert self.model["norm"]["seen"] == 7
        return {name: parent[key].copy() for name, (parent, key) in self._places().items()}

    def write(self, values, rng):
        for name, (parent, key) in self._places().items():
            if rng.random() < 0.3:
                parent[key] = np.array(values[name])
            else:
                parent[key][...] = values[name]

    def rebind(self, rng):
        if rng.random() < 0.5:
            self.model["layers"] = [array.copy(order="F") for array in self.model["layers"]]
        else:
            self.model["norm"] = through_pickle(self.model["norm"])

    def convert(self, dtype):
        self.dtype = dtype_named(dtype)
        for parent, key in self._places().values():
            parent[key] = parent[key].astype(self.dtype)

    def freeze_or_thaw(self):
        """Arrays have no such thing."""
