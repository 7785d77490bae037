"""The warm-up (App. B) and chained parity (§3, App. C and D): worlds, views and closed forms. Needs NumPy alone.

    bits    (worlds, K) fair signs b_j. Of N agents, agent (j − 1) mod N sees b_j.
    S_j     the product b_1 ⋯ b_j
    alphas  (K,) the weights α_j: positive, with a sum below 1/2
    p*      P(y = 1 | b) = 1/2 + Σ α_j S_j

There are two actions, so a forecast is (1 − p, p).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

MAX_BITS = 22  # in a table of all worlds
VOCABULARY = 10  # of tokens(): the digits
_TIE = 1e-13


def warm_up(epsilon: float = 0.05) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """App. B as (views, labels, weights): the second action is right in one state, of mass 1/4 − ε."""
    if not 0 < epsilon < 0.25:
        raise ValueError(f"epsilon {epsilon} is out of range: the warm-up needs 0 < epsilon < 0.25")
    alice, bob = np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1])
    return [alice, bob], alice & bob, np.array([0.25, 0.25, 0.25 + epsilon, 0.25 - epsilon])


def halving(bits: int) -> np.ndarray:
    """Weights that halve, and so meet Assumption 3.1, with App. E.1's sum of 0.49."""
    alphas = 0.5 ** np.arange(bits)
    return 0.49 * alphas / alphas.sum()


def check(alphas: np.ndarray) -> None:
    """Refuse weights for which p* is not a probability."""
    for alpha in alphas:
        if not alpha > 0:
            raise ValueError(f"weight {alpha:g} is not positive: every α must be above 0")
    if not np.sum(alphas) < 0.5 - _TIE:
        raise ValueError(f"the weights sum to {np.sum(alphas):g}: the sum must be below 1/2")


def worlds(bits: int) -> np.ndarray:
    """All 2^bits worlds."""
    if not 1 <= bits <= MAX_BITS:
        raise ValueError(f"a table of {bits} bits would not fit in memory: use 1 to {MAX_BITS}")
    return 2 * np.indices((2,) * bits, np.int8).reshape(bits, -1).T - 1


def sample(n: int, bits: int, rng: np.random.Generator | int | None = None) -> np.ndarray:
    """n random worlds."""
    return 2 * np.random.default_rng(rng).integers(2, size=(n, bits), dtype=np.int8) - 1


def views(bits: np.ndarray, agents: int = 2) -> list[np.ndarray]:
    return [bits[:, agent::agents] for agent in range(agents)]


def posterior(bits: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    """The forecast that the first k bits justify: p* if they are all, and Theorem 3.2's p_k if not."""
    signs = bits.cumprod(1, dtype=np.int8)
    return _forecast(0.5 + np.einsum("nk,k->n", signs, np.asarray(alphas, float)[: bits.shape[1]]))


def _forecast(p: np.ndarray) -> np.ndarray:
    return np.column_stack([1 - p, p])


def tokens(view: np.ndarray, received: np.ndarray | None, digits: int = 2) -> np.ndarray:
    """What a GPT reads: the speaker's bits as 0 and 1, then the decimals of the p that it received."""
    p = np.full(len(view), 0.5) if received is None else received[:, 1].astype(float)
    # Cut, not rounded: halving weights give p_1 = 0.745, and a model's noise would decide between 74 and 75.
    number = (p * 10**digits).clip(0, 10**digits - 1).astype(int)
    return np.column_stack([view > 0, number[:, None] // 10 ** np.arange(digits)[::-1] % 10]).astype(np.uint8)


def distinct_sums(alphas: np.ndarray) -> bool:
    """Assumption 3.1: distinct prefixes give distinct partial sums."""
    return bool((np.diff(_partial_sums(alphas)[0]) > _TIE).all())


def _partial_sums(alphas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every value that p_k can take, in order, and the S_k that goes with it."""
    signs = worlds(len(alphas))
    sums = 0.5 + np.einsum("nk,k->n", signs, np.asarray(alphas, float))
    order = sums.argsort(kind="stable")
    return sums[order], signs[order, -1]


def excess_loss(alphas: np.ndarray, k: int) -> float:
    """Theorem 3.2: after round k, the squared loss exceeds the full-information Bayes risk by Σ_{j>k} α_j²."""
    return float(np.sum(np.square(alphas[k:])))


# App. D's receiver takes a report for honest, and snaps it to the nearest message that honesty allows.


def trusting(alphas: np.ndarray, k: int, agents: int = 2) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """Round k's speaker: it reads S_{k−1} off the message, and adds its own term α_k S_k."""

    def speak(view: np.ndarray, received: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        p, sign = np.array(0.5), np.array(1)
        if received is not None:
            sums, signs = _partial_sums(alphas[: k - 1])
            nearest = np.searchsorted((sums[1:] + sums[:-1]) / 2, received[:, 1])
            p, sign = sums[nearest], signs[nearest]
        forecast = _forecast(p + alphas[k - 1] * sign * view[:, (k - 1) // agents])
        return forecast, forecast

    return speak


def snapping(alpha: float) -> Callable[[np.ndarray, np.ndarray | None], np.ndarray]:
    """Decode a report as the nearer of p_{k−1} ± α_k. A tie goes to the lower."""

    def snap(report: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        p = 0.5 if previous is None else previous[:, 1]
        return _forecast(p + np.where(report[:, 1] > p + _TIE, alpha, -alpha))

    return snap


def snapping_penalty(alphas: np.ndarray, confidence: float, anchoring: float) -> float | None:
    """App. D: snapping costs 2 α_2² in round 2 if |c + λ − 1| α_1 > c α_2, and nothing below. None at a tie."""
    margin = abs(confidence + anchoring - 1) * alphas[0] - confidence * alphas[1]
    return None if abs(margin) <= _TIE else float(2 * alphas[1] ** 2 * (margin > 0))
