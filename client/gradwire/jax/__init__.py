"""Gradwire for JAX."""

from gradwire.jax.lossy_state import LossyState
from gradwire.jax.state import RemoteState
from gradwire.jax.transformation import Remote, remote

__all__ = ["LossyState", "Remote", "RemoteState", "remote"]
