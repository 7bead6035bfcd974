"""Gradwire for JAX."""

from gradwire.jax.host import RemoteState
from gradwire.jax.transformation import Remote, remote

__all__ = ["Remote", "RemoteState", "remote"]
