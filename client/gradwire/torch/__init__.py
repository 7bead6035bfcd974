"""Gradwire for PyTorch: an optimizer whose state lives on the service."""

from gradwire.torch.optimizer import RemoteOptimizer

__all__ = ["RemoteOptimizer"]
