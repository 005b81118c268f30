"""Curves of identification, from where the right person stands in each search."""

import numpy as np


def cmc_curve(ranks: np.ndarray, entries: int) -> dict[str, float]:
    """The share of searches that end at a rank or better: 1 to 9, 10 to 90 ... up to `entries`."""
    steps = [digit * 10**power for power in range(len(str(entries))) for digit in range(1, 10)]
    shown = [rank for rank in steps if rank < entries] + [entries]
    return {str(rank): float((ranks <= rank).mean()) for rank in shown if ranks.size}


def rank_1_by_distractors(
    leads_people: np.ndarray, distractors_ahead: np.ndarray, distractors: int
) -> dict[str, float]:
    """Rank-1 among 1, 10, 100 ... of the distractors, and among all of them.

    Each is the exact mean over all subsets of that size, so no order or seed plays a part.
    `leads_people` says for each search whether it would be right without distractors.
    """
    sizes = [10**power for power in range(len(str(distractors))) if 10**power < distractors]
    drawn = np.arange(distractors_ahead.max(initial=0))
    curve = {}
    for size in [*sizes, distractors] if leads_people.size else ():
        # The chance that a subset holds none of 0, 1, 2 ... particular distractors.
        missed = np.append(1, np.cumprod((1 - size / (distractors - drawn)).clip(0)))
        curve[str(size)] = float((missed[distractors_ahead] * leads_people).mean())
    return curve
