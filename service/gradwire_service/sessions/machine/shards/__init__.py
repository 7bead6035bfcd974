"""A session whose arrays are in slices. Like all the machine, it does no I/O.

The session's own journal has its settings and counters, and decides everything. Where `decide`
needs the arrays, it asks each slice a question. `replica/shards/` carries the questions.
"""
