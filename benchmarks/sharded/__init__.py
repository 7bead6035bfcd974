"""Sync rounds with a replica for each shard, beside an all-reduce, where all links are equal."""
