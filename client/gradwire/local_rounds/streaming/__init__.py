"""Rounds that sync in fragments, in the background, as Streaming DiLoCo (Douillard et al. 2025)."""
