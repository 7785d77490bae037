"""Ours: the size of an effect with its 90% interval, from a value for each maze under each seed.

Rounds and arms are scored on the same mazes, so they are compared in pairs: a value is one maze's difference.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import report
from experiments.rows import LEAST_LOSS, share_won_back

Z90 = 1.645
T90 = [6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833]  # Student's t, for 2 to 10 seeds or more


class Effect(NamedTuple):
    size: float
    low: float
    high: float

    def shown(self, form: str = "+.4f") -> str:
        return report.estimate(self.size, (self.low, self.high), form)


def mean(values: np.ndarray) -> Effect:
    """The mean of values (seeds, mazes). Its interval is the mazes' or the seeds', whichever is wider."""
    margin = Z90 * values.std() / np.sqrt(values.size)
    if (seeds := len(values)) > 1:
        seeds_margin = T90[min(seeds, 10) - 2] * values.mean(1).std(ddof=1) / np.sqrt(seeds)
        margin = max(margin, seeds_margin)
    size = values.mean()
    return Effect(float(size), float(size - margin), float(size + margin))


def share(gain: np.ndarray, loss: np.ndarray) -> Effect | None:
    """The mean gain as a share of the mean loss, or None if there is hardly a loss."""
    if loss.mean() <= LEAST_LOSS:
        return None
    _, by_maze = share_won_back(gain, loss)
    return mean(by_maze)
