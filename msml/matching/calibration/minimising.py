"""Minimising a convex function of a few bounded numbers. SciPy is too large for a light install."""

from collections.abc import Callable

import numpy as np

Objective = Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]
"""From a point to the value, the gradient and the Hessian there."""

_MOST_STEPS = 300
_TOLERANCE = 1e-8


def minimise(
    objective: Objective, start: np.ndarray, lowest: np.ndarray | float, highest: np.ndarray | float
) -> np.ndarray:
    """Newton's method on the numbers that no bound holds back, damped until a step goes down."""
    point, damping = start, 1e-2
    value, gradient, hessian = objective(point)
    for _ in range(_MOST_STEPS):
        free = ~(((point <= lowest) & (gradient >= 0)) | ((point >= highest) & (gradient <= 0)))
        curvature = hessian[np.ix_(free, free)] + damping * np.eye(free.sum())
        step = np.zeros(len(point))
        step[free] = np.linalg.solve(curvature, -gradient[free])
        if -gradient @ step <= _TOLERANCE * abs(value):
            break
        trial = np.clip(point + step, lowest, highest)
        outcome = objective(trial)
        if outcome[0] < value:
            point, (value, gradient, hessian), damping = trial, outcome, max(damping / 5, 1e-9)
        else:
            damping *= 5
    return point
