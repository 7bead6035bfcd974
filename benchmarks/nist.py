"""NIST's nonlinear regression problems, as residuals and their Jacobian.

The data are NIST's Statistical Reference Datasets. Gould and Rees wrote them for CUTEst, Gratton
and Toint's S2MPJ translates that to Python, and the `optiprofiler` package carries it.
"""

import numpy as np
from optiprofiler.problem_libs.s2mpj.s2mpj_tools import _import_native_problem

# DANIWOOD has the model that NIST gives for DanWood.
NAMES = (
    *("BENNETT5", "BOXBOD", "CHWIRUT1", "CHWIRUT2", "DANIWOOD", "ECKERLE4", "ENSO", "GAUSS1"),
    *("GAUSS2", "GAUSS3", "HAHN1", "KIRBY2", "LANCZOS1", "LANCZOS2", "LANCZOS3", "MGH09", "MGH10"),
    *("MGH17", "MISRA1A", "MISRA1B", "MISRA1C", "MISRA1D", "NELSON", "RAT42", "RAT43", "ROSZMAN1"),
    "THURBER",
)


class Regression:
    """S2MPJ gives only the sum of squares for six of them, so this reads the terms of that sum.

    Each residual is a linear part plus a weighted sum of nonlinear elements.
    """

    def __init__(self, name: str) -> None:
        self.source = source = getattr(_import_native_problem(f"{name}LS"), f"{name}LS")()
        source.getglobs()
        self.start = source.x0.ravel()
        self._observed = source.gconst.ravel().astype(float)
        shape = len(self._observed), len(self.start)
        self._linear = source.A.toarray() if hasattr(source, "A") else np.zeros(shape)
        self._terms = [
            (row, float(weight), element, np.array(source.elvar[element], int))
            for row, (elements, weights) in enumerate(zip(source.grelt, source.grelw, strict=True))
            for element, weight in zip(elements, weights, strict=True)
        ]

    @np.errstate(all="ignore")
    def residuals(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        source, column = self.source, point.astype(float)[:, None]
        residuals, jacobian = self._linear @ point - self._observed, self._linear.copy()
        for row, weight, element, places in self._terms:
            function = getattr(source, source.elftype[element])
            value, slopes = function(source, 2, column[places], element)
            residuals[row] += weight * value
            jacobian[row, places] += weight * slopes
        return residuals, jacobian

    @np.errstate(all="ignore")
    def gauss_newton(self, point: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The sum of squares, its gradient, and the Hessian that a caller of `newton` sends."""
        residuals, jacobian = self.residuals(point)
        return residuals @ residuals, 2 * jacobian.T @ residuals, 2 * jacobian.T @ jacobian
