"""`minimize`, in the manner of SciPy's, and as a `method` for it."""

from gradwire.minimizer.arguments import minimize
from gradwire.minimizer.result import MinimizeResult

__all__ = ["MinimizeResult", "minimize"]
