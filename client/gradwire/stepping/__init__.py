"""A step, from the caller's gradient arrays to its updated parameters.

`gathering` flattens the gradient, `stepper` makes it count exactly once, `sender` makes each
attempt with a body from `bodies`, and `receivers` takes the result.
"""
