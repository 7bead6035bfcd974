"""A whole session as one safetensors file, with its tensors by name."""

from gradwire_service.sessions.machine.checkpoints.assembling import Assembly
from gradwire_service.sessions.machine.checkpoints.metadata import without_round
from gradwire_service.sessions.machine.checkpoints.reading import Checkpoint
from gradwire_service.sessions.machine.checkpoints.writing import write

__all__ = ["Assembly", "Checkpoint", "without_round", "write"]
