"""The solvers behind `lbfgs` and `newton`. `solver.py` says what one is."""
