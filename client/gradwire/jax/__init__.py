"""Gradwire for JAX."""

from gradwire.jax.state import RemoteState
from gradwire.jax.transformation import Remote, remote

__all__ = ["Remote", "RemoteState", "remote"]
