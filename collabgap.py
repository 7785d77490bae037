"""The game (§2, §4): agents with private views talk in turns. Needs NumPy alone.

Everything works on a batch of n worlds at once.

    view      what one agent sees of each world. Only its speaker looks inside.
    forecast  (n, actions): a distribution over the actions. The decision is its argmax.
    message   what the next speaker receives: the forecast, a one-hot action, a history, a text
    speaker   a function (view, received message) -> (forecast, message). Round 1 receives None.
    report    a forecast as it is told: perhaps biased, rounded or calibrated
    u         the uniform forecast
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Speaker = Callable[[Any, Any], tuple[np.ndarray, Any]]
Retelling = Callable[[np.ndarray, Any], np.ndarray]  # (forecast, received message) -> report

RESOLUTION = 1e-13  # to the oracle, numbers closer than this differ by rounding alone
MAX_TABLE = 2**23  # worlds × actions. At this size a conversation of 22 rounds holds about 2 GB.


class Turn(NamedTuple):
    forecast: np.ndarray
    message: Any


def converse(speakers: Sequence[Speaker], views: Sequence[Any], so_far: Sequence[Turn] = ()) -> list[Turn]:
    """§2: one speaker a round, the agents in turn, each with its own view and the previous message.

    Rounds that have been played already can be passed as `so_far`, and are not played again.
    """
    turns = list(so_far)
    for k in range(len(turns), len(speakers)):
        received = turns[-1].message if turns else None
        turns.append(Turn(*speakers[k](views[k % len(views)], received)))
    return turns


# Protocols. A plain speaker sends its probabilities; these wrap it to send something else.


def sending_actions(speaker: Speaker) -> Speaker:
    """§2's action protocol: send the decision alone, one-hot. A tie goes to the first action."""

    def speak(view: Any, received: Any) -> Turn:
        forecast, _ = speaker(view, received)
        return Turn(forecast, np.eye(forecast.shape[1], dtype=forecast.dtype)[forecast.argmax(1)])

    return speak


def sending_history(speaker: Speaker) -> Speaker:
    """App. C.1: send a tuple of all the messages so far."""

    def speak(view: Any, received: tuple[Any, ...] | None) -> Turn:
        forecast, message = speaker(view, received)
        return Turn(forecast, (*(received or ()), message))

    return speak


def reporting(speaker: Speaker, retell: Retelling) -> Speaker:
    """Decide by, and send, retell(forecast, received) in place of the forecast."""

    def speak(view: Any, received: Any) -> Turn:
        report = retell(speaker(view, received)[0], received)
        return Turn(report, report)

    return speak


# Bias and its repair (§4)


def bias(confidence: float, anchoring: float = 0.0, clip: bool = True) -> Retelling:
    """§4: raw = u + c (p − u) + λ (previous − u). The theorems are about the report with clip=False."""
    if not confidence > 0:
        raise ValueError(f"confidence {confidence} is not positive: use c > 0, where 1 is honest")

    def distort(p: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        u = 1 / p.shape[1]
        raw = u + confidence * (p.astype(float) - u)
        if previous is not None:
            raw += anchoring * (previous - u)
        return _normalised(raw.clip(0)) if clip else raw

    return distort


def rounding(decimals: int) -> Retelling:
    """A distortion that cannot be inverted. A forecast that rounds to all zeros becomes uniform."""

    def distort(p: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        rounded = p.astype(float).round(decimals)
        return _normalised(rounded + ~rounded.any(1, keepdims=True))

    return distort


def _normalised(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(1, keepdims=True)


def calibrate_rounds(
    speakers: Sequence[Speaker], views: Sequence[Any], fit: Callable[[np.ndarray, Any], Retelling]
) -> list[Speaker]:
    """§4: give each round a repair, fitted on conversations whose earlier rounds are repaired already.

    fit(reports, received) holds the labels of these views, and returns the repair.
    """
    repaired: list[Speaker] = []
    turns: list[Turn] = []
    for speaker in speakers:
        received = turns[-1].message if turns else None
        raw = converse([*repaired, speaker], views, turns)[-1].forecast
        repair = fit(raw, received)
        report = repair(raw, received)
        repaired.append(reporting(speaker, repair))
        turns.append(Turn(report, report))
    return repaired


# The exact Bayes agent


def oracle(labels: np.ndarray, weights: np.ndarray | None = None) -> Speaker:
    """The Bayes agent of a finite table of worlds: it forecasts P(label | view, received message).

    labels: each world's correct action (worlds,), or a distribution over it (worlds, actions).
    weights: each world's probability, up to a factor. The speaker's batch is always the whole table.
    """
    labels = np.asarray(labels)
    worlds, actions = labels.shape if labels.ndim == 2 else (len(labels), max(2, int(labels.max()) + 1))
    if worlds * actions > MAX_TABLE:
        raise ValueError(f"{worlds:,} worlds × {actions} actions is too large: keep the product within {MAX_TABLE:,}")
    if labels.min() < 0:
        raise ValueError(f"label {labels.min()} is negative: number the actions from 0")
    weights = np.ones(worlds) if weights is None else np.asarray(weights, float)
    if weights.shape != (worlds,) or not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError(f"give one positive weight for each of the {worlds} worlds, and leave out impossible worlds")
    mass = (labels if labels.ndim == 2 else labels[:, None] == np.arange(actions)) * weights[:, None]

    def speak(view: np.ndarray, received: Any) -> Turn:
        if len(view) != worlds:
            raise ValueError(f"the oracle got {len(view)} views: give one for each of its {worlds} worlds")
        heard = () if received is None else received if isinstance(received, tuple) else (received,)
        cell = partition(view, *heard)
        sizes = np.bincount(cell)
        # reduceat sums pairwise, so its error stays below RESOLUTION even in a cell of a million worlds.
        posterior = _normalised(np.add.reduceat(mass[cell.argsort(kind="stable")], sizes.cumsum() - sizes))
        rank, value = _distinct(posterior.ravel())  # equal values become identical, so a tie is a tie
        forecast = value[rank].reshape(posterior.shape)[cell]
        return Turn(forecast, forecast)

    return speak


def partition(*tables: np.ndarray) -> np.ndarray:
    """Number the worlds from 0, so that two share a number when their rows agree in every table."""
    cell, cells = np.zeros(len(tables[0]), np.int64), 1
    for table in tables:
        for column in np.atleast_2d(np.transpose(table)):
            rank, value = _distinct(column)
            if cells * len(value) >= 2**63:
                cell, cells = _distinct(cell)[0], len(cell)
            cell, cells = cell * len(value) + rank, cells * len(value)
    return _distinct(cell)[0]


def _distinct(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's rank among the distinct values, and those values.

    Floats are cut at the gaps between them. Rounding them would split two equal ones that straddle a digit.
    """
    value = np.unique(x)
    if x.dtype.kind == "f":
        value = value[np.diff(value, prepend=-np.inf) > RESOLUTION]
    return np.searchsorted(value, x, side="right") - 1, value


# Scores


def scores(forecast: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Each example's accuracy, squared loss (summed over the actions) and log loss (in nats, at most 27.6)."""
    forecast = np.asarray(forecast, float)
    right = forecast[np.arange(len(forecast)), labels]
    return {
        "accuracy": (forecast.argmax(1) == labels).astype(float),
        "squared_loss": (forecast**2).sum(1) - 2 * right + 1,
        "log_loss": -np.log(right.clip(1e-12)),
    }


def interval(values: np.ndarray, rng: np.random.Generator | int | None = 0) -> tuple[float, float]:
    """A 90% bootstrap interval for the mean of independent values."""
    values = np.asarray(values, float)
    value, count = np.unique(values, return_counts=True)
    if len(value) > 2000:  # the bootstrap has reached its normal limit, which costs nothing
        margin = 1.645 * values.std() / len(values) ** 0.5
        return float(values.mean() - margin), float(values.mean() + margin)
    means = np.random.default_rng(rng).multinomial(len(values), count / len(values), 2000) @ value / len(values)
    low, high = np.quantile(means, [0.05, 0.95])
    return float(low), float(high)
