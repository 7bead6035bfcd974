"""A session as a pure state machine: `decide(state, command, now)` and `apply(state, event)`.

Nothing here reads a clock, waits or touches the store. `replica/transaction.py` does all that.
"""
