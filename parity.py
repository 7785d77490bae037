"""The warm-up (App. B) and chained parity (§3, App. C and D): their worlds, views and closed-form results.

This module needs only NumPy. A heading with "Ours" marks what we added to the paper.

    bits    (worlds, K): the random signs b_j = ±1. Where `bits` is a plain number, it is K.
    agents  the number of agents, N. Agent (j − 1) mod N sees b_j.
    S_j     the product b_1 ⋯ b_j
    alphas  (K,): the weights α_j, which are positive and sum to less than 1/2
    p*      P(y = 1 | b) = 1/2 + Σ α_j S_j

There are two actions, so a forecast is (1 − p, p).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

MAX_BITS = 22  # the most bits for which worlds() lists every world
VOCABULARY = 10  # tokens() writes only the ten digits
_TIE = 1e-13


def warm_up(epsilon: float = 0.05) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Return App. B's warm-up as (views, labels, weights).

    We chose the table: the second action is correct in just one of the four worlds, which has probability 1/4 − ε.
    """
    if not 0 < epsilon < 0.25:
        raise ValueError(f"epsilon {epsilon} is out of range. Use a value above 0 and below 0.25.")
    alice = np.array([0, 0, 1, 1])
    bob = np.array([0, 1, 0, 1])
    weights = np.array([0.25, 0.25, 0.25 + epsilon, 0.25 - epsilon])
    return [alice, bob], alice & bob, weights


# Chained parity (§3)


def check(alphas: np.ndarray) -> None:
    """Raise an error unless the weights are positive and sum to less than 1/2, so that p* is a probability."""
    alphas = _weights(alphas)
    for alpha in alphas:
        if not alpha > 0:
            raise ValueError(f"weight {alpha:g} is not positive. Every weight must be above 0.")
    if not np.sum(alphas) < 0.5 - _TIE:
        raise ValueError(f"the weights sum to {np.sum(alphas):g}. Reduce them, because the sum must be below 1/2.")


def worlds(bits: int) -> np.ndarray:
    """Return all 2^bits worlds."""
    if not 1 <= bits <= MAX_BITS:
        raise ValueError(
            f"{bits} bits is out of range. Use 1 to {MAX_BITS}, because a larger table would not fit in memory."
        )
    binary = np.indices((2,) * bits, np.int8).reshape(bits, -1).T  # (2^bits, bits): row i is i in binary
    return 2 * binary - 1


def sample(n: int, bits: int, rng: np.random.Generator | int | None = None) -> np.ndarray:
    """Return n random worlds."""
    binary = np.random.default_rng(rng).integers(2, size=(n, bits), dtype=np.int8)
    return 2 * binary - 1


def views(bits: np.ndarray, agents: int = 2) -> list[np.ndarray]:
    """Return each agent's view. With two agents, Alice sees the odd bits and Bob sees the even ones."""
    bits = _checked_bits(bits)
    return [bits[:, agent::agents] for agent in range(agents)]


def posterior(bits: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    """Return the Bayes forecast given the first k bits. This is Theorem 3.2's p_k, which is p* when k = K."""
    bits = _checked_bits(bits)
    alphas = _weights(alphas)
    if bits.shape[1] > len(alphas):
        raise ValueError(f"the bits have shape {bits.shape}. Give (worlds, k), with k at most {len(alphas)}.")
    signs = bits.cumprod(1, dtype=np.int8)  # S_1 to S_k
    return _forecast(_chance(signs, alphas))


def _chance(signs: np.ndarray, alphas: np.ndarray) -> np.ndarray:
    """Return 1/2 + Σ α_j S_j. einsum avoids a float copy of the signs, which would take eight times the memory."""
    k = signs.shape[1]
    return 0.5 + np.einsum("nk,k->n", signs, alphas[:k])


def _forecast(p: np.ndarray) -> np.ndarray:
    return np.column_stack([1 - p, p])


def distinct_sums(alphas: np.ndarray) -> bool:
    """Return whether Assumption 3.1 holds: distinct prefixes give distinct partial sums."""
    sums, _ = _partial_sums(_weights(alphas))
    return bool((np.diff(sums) > _TIE).all())


def _partial_sums(alphas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every value that p_k can take, in ascending order, and the S_k that goes with each value."""
    signs = worlds(len(alphas))
    sums = _chance(signs, alphas)
    order = sums.argsort(kind="stable")
    return sums[order], signs[order, -1]


def excess_loss(alphas: np.ndarray, k: int) -> float:
    """Return Σ_{j>k} α_j², by which round k's squared loss exceeds the full-information Bayes risk (Theorem 3.2)."""
    return float(np.sum(np.square(_weights(alphas)[k:])))


# App. D's receiver assumes that a report is honest, and snaps it to the nearest message that an honest speaker sends.


def trusting(alphas: np.ndarray, k: int, agents: int = 2) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """Return round k's speaker, which decodes p_{k−1} and S_{k−1} from the message and adds its own term α_k S_k."""
    alphas = _weights(alphas)
    if k not in range(1, len(alphas) + 1):
        raise ValueError(f"there is no round {k} for {len(alphas)} weights. Count the rounds from 1.")

    def speak(view: np.ndarray, received: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        view = _checked_bits(view)
        p = np.array(0.5)  # p_{k−1}
        sign = np.array(1)  # S_{k−1}
        if received is not None:
            sums, signs = _partial_sums(alphas[: k - 1])
            midpoints = (sums[1:] + sums[:-1]) / 2
            nearest = np.searchsorted(midpoints, _second_column(received, len(view)))
            p = sums[nearest]
            sign = signs[nearest]
        own_bit = view[:, (k - 1) // agents]  # b_k
        forecast = _forecast(p + alphas[k - 1] * sign * own_bit)
        return forecast, forecast

    return speak


def snapping(alpha: float) -> Callable[[np.ndarray, np.ndarray | None], np.ndarray]:
    """Return a function that decodes a report as the nearer of p_{k−1} ± α_k. A tie goes to the lower value."""

    def snap(report: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        reported = _second_column(report)
        p = 0.5 if previous is None else _second_column(previous, len(reported))
        return _forecast(p + np.where(reported > p + _TIE, alpha, -alpha))

    return snap


def snapping_penalty(alphas: np.ndarray, confidence: float, anchoring: float) -> float | None:
    """Return the squared loss that snapping adds in round 2 (App. D).

    The penalty is 2 α_2² if |c + λ − 1| α_1 > c α_2, 0 if the left side is smaller, and None if the sides are equal.
    """
    alphas = _weights(alphas)
    if len(alphas) < 2:
        raise ValueError(f"the weights {alphas} have no round 2. Give two or more weights.")
    margin = abs(confidence + anchoring - 1) * alphas[0] - confidence * alphas[1]
    if abs(margin) <= _TIE:
        return None
    if margin < 0:
        return 0.0
    return float(2 * alphas[1] ** 2)


# Ours: the default weights, and the text for Figure 3's GPT


def halving(bits: int) -> np.ndarray:
    """Return weights that sum to App. E.1's 0.49. Each weight is half the one before, so Assumption 3.1 holds."""
    alphas = 0.5 ** np.arange(bits)
    return 0.49 * alphas / alphas.sum()


def tokens(view: np.ndarray, received: np.ndarray | None, digits: int = 2) -> np.ndarray:
    """Return the GPT's input: the speaker's bits as 0 and 1, then the decimals of the p that the speaker received."""
    view = _checked_bits(view)
    p = np.full(len(view), 0.5) if received is None else _second_column(received, len(view))
    # We truncate p. Halving weights give p_1 = 0.745, so if we rounded, a model's noise would decide between 74 and 75.
    number = (p * 10**digits).clip(0, 10**digits - 1).astype(int)
    decimals = [number // 10**power % 10 for power in reversed(range(digits))]
    return np.column_stack([view > 0, *decimals]).astype(np.uint8)


# Helpers. Each one checks an argument, and raises an error that says what to give instead.


def _array(x: Any, name: str, dimensions: int) -> np.ndarray:
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:  # such as a tensor that is on a GPU, or needs gradients
        raise ValueError(f"NumPy cannot read {name} ({error}). Give values that np.asarray() accepts.") from None
    if array.ndim != dimensions or array.dtype.kind not in "biuf":
        form = "a list of numbers" if dimensions == 1 else "a row of numbers for each world"
        raise ValueError(f"{name} have shape {array.shape} and type {array.dtype}. Give {form}.")
    return array


def _weights(alphas: Any) -> np.ndarray:
    return _array(alphas, "the weights", dimensions=1).astype(float)


def _checked_bits(bits: Any) -> np.ndarray:
    bits = _array(bits, "the bits", dimensions=2)
    if (np.abs(bits) != 1).any():
        raise ValueError(f"a bit is {bits[np.abs(bits) != 1][0]}. Use −1 and +1, which 2 * b - 1 makes from 0 and 1.")
    return bits


def _second_column(forecast: Any, worlds: int | None = None) -> np.ndarray:
    """Return the p of each forecast (1 − p, p)."""
    p = _array(forecast, "the forecasts", dimensions=2)
    if p.shape[1] != 2 or worlds not in (None, len(p)):
        raise ValueError(f"the forecasts have shape {p.shape}. Give one row (1 − p, p) for each world.")
    return p[:, 1].astype(float)
