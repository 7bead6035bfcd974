"""AdamW with its default options, as numba's own JIT and cache would serve it."""

from math import sqrt

import numba
import numpy as np

_TINY = np.finfo(np.float32).smallest_normal
_ZERO = np.float32(0)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def adamw(params, means, squares, gradient, steps):
    """The arithmetic of our kernel's one pass, without its segments, groups and other modes."""
    lr, beta1, beta2, eps, weight_decay = 1e-3, 0.9, 0.999, 1e-8, 1e-2
    steps[0] += 1
    first, second = 1 - beta1 ** steps[0], sqrt(1 - beta2 ** steps[0])
    step_size, floor = np.float32(lr * second / first), np.float32(eps * second)
    gain1, gain2 = np.float32(1 - beta1), np.float32(1 - beta2)
    keep2, decay = np.float32(beta2), np.float32(lr * weight_decay)
    for i in range(params.size):
        g, w = gradient[i], params[i]
        m = means[i] + gain1 * (g - means[i])
        v = keep2 * squares[i] + gain2 * g * g
        w -= decay * w + step_size * (m / (np.sqrt(v) + floor))
        params[i] = _ZERO if abs(w) < _TINY else w
        means[i] = _ZERO if abs(m) < _TINY else m
        squares[i] = _ZERO if abs(v) < _TINY else v
