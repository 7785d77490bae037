"""The game (§2, §4): agents with private views talk in turns. Needs NumPy alone.

Everything works on a batch of n worlds at once.

    view      what one agent sees of each world. Only its speaker looks inside.
    forecast  (n, actions): a distribution over the actions. The decision is its argmax.
    message   what the next speaker receives: the forecast, a one-hot action, a history, a text
    speaker   a function (view, received message) -> (forecast, message). Round 1 receives None.
    report    a forecast as it is told: perhaps biased, rounded or calibrated
    lost      a conversation whose forecast is NaN, because a chat model's reply was unreadable
    u         the uniform forecast
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Speaker = Callable[[Any, Any], tuple[np.ndarray, Any]]
Retelling = Callable[[np.ndarray, Any], np.ndarray]  # (forecast, received message) -> report


class Turn(NamedTuple):
    forecast: np.ndarray
    message: Any


# The conversation (§2)


def converse(speakers: Sequence[Speaker], views: Sequence[Any], so_far: Sequence[Turn] = ()) -> list[Turn]:
    """§2: one speaker a round, the agents in turn, each with its own view and the previous message.

    Rounds that have been played already can be passed as `so_far`, and are not played again.
    """
    turns = list(so_far)
    for k in range(len(turns), len(speakers)):
        view = views[k % len(views)]
        forecast, message = speakers[k](view, _last_message(turns))
        turns.append(Turn(forecast, message))
    return turns


def _last_message(turns: Sequence[Turn]) -> Any:
    return turns[-1].message if turns else None


# The protocols. A plain speaker sends its probabilities, and these wrap it to send something else.


def sending_actions(speaker: Speaker) -> Speaker:
    """§2's action protocol: send the decision alone, one-hot. A tie goes to the first action."""

    def speak(view: Any, received: Any) -> Turn:
        forecast, _ = speaker(view, received)
        one_hot = np.eye(forecast.shape[1], dtype=forecast.dtype)
        action = one_hot[forecast.argmax(1)]
        return Turn(forecast, np.where(np.isnan(forecast), forecast, action))  # a lost row stays lost

    return speak


def sending_history(speaker: Speaker) -> Speaker:
    """App. C.1: send a tuple of all the messages so far."""

    def speak(view: Any, received: tuple[Any, ...] | None) -> Turn:
        forecast, message = speaker(view, received)
        history = received or ()
        return Turn(forecast, (*history, message))

    return speak


# Training (§5.1)


def train_rounds(fit: Callable[[Any, Any], Speaker], views: Sequence[Any], rounds: int) -> list[Speaker]:
    """§5.1: train a fresh speaker for each round, on the messages that the rounds before it send.

    fit(view, received) holds the labels of these views, and returns that round's speaker.
    """
    speakers: list[Speaker] = []
    turns: list[Turn] = []
    for k in range(rounds):
        turns = converse(speakers, views, turns)  # the newest speaker, now frozen, says its part
        view = views[k % len(views)]
        speakers.append(fit(view, _last_message(turns)))
    return speakers


# Bias and its repair (§4)


def bias(confidence: float, anchoring: float = 0.0, clip: bool = True) -> Retelling:
    """§4: raw = u + c (p − u) + λ (previous − u). The theorems are about the report with clip=False.

    We rebuilt this formula from the paper's results, all of which follow from it.
    """
    if not confidence > 0:
        raise ValueError(f"confidence {confidence} is not positive: use c > 0, where 1 is honest")

    def distort(p: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        u = 1 / p.shape[1]
        raw = u + confidence * (p.astype(float) - u)
        if previous is not None:  # round 1 has no anchor
            raw += anchoring * (previous - u)
        if clip:
            raw = raw.clip(0)
            raw /= raw.sum(1, keepdims=True)
        return raw

    return distort


def reporting(speaker: Speaker, retell: Retelling) -> Speaker:
    """Decide by, and send, retell(forecast, received) in place of the forecast. A bias or a repair goes in here."""

    def speak(view: Any, received: Any) -> Turn:
        forecast, _ = speaker(view, received)
        report = _retold(retell, forecast, received)  # retell(forecast, received), except on lost rows
        return Turn(report, report)

    return speak


def calibrate_rounds(
    speakers: Sequence[Speaker], views: Sequence[Any], fit: Callable[[np.ndarray, Any], Retelling]
) -> list[Speaker]:
    """§4: give each round a repair, fitted on conversations whose earlier rounds are repaired already.

    fit(reports, received) holds the labels of these views, and returns the repair. Lost rows reach it as
    NaN, so that rows and labels still match. The calibrators of calibrate.py leave those rows out.
    """
    repaired: list[Speaker] = []
    received = None
    for k, speaker in enumerate(speakers):
        raw, _ = speaker(views[k % len(views)], received)
        repair = fit(raw, received)
        repaired.append(reporting(speaker, repair))
        received = _retold(repair, raw, received)  # the next round hears the repaired report
    return repaired


# The exact Bayes agent (§2)


def oracle(labels: np.ndarray, weights: np.ndarray | None = None) -> Speaker:
    """The Bayes agent of a finite table of worlds: it forecasts P(label | view, received message).

    labels: each world's correct action (worlds,), or a distribution over it (worlds, actions).
    weights: each world's probability, up to a factor. The speaker's batch is always the whole table.
    """
    chances, weights = _checked_table(labels, weights)  # P(action | world), and P(world)
    mass = chances * weights[:, None]  # (worlds, actions): P(world, action)

    def speak(view: np.ndarray, received: Any) -> Turn:
        if len(view) != len(mass):
            raise ValueError(f"the oracle got {len(view)} views: give one for each of its {len(mass)} worlds")
        group = partition(view, *_messages(received))  # worlds that the speaker cannot tell apart
        joint = _sum_by(group, mass)  # (groups, actions): P(group, action)
        posterior = joint / joint.sum(1, keepdims=True)  # Bayes' rule: P(action | group)
        posterior = _with_exact_ties(posterior)  # this changes nothing but rounding errors
        forecast = posterior[group]  # (worlds, actions)
        return Turn(forecast, forecast)

    return speak


def partition(*tables: np.ndarray) -> np.ndarray:
    """Number the worlds from 0, so that two share a number when their rows agree in every table."""
    group = np.zeros(len(tables[0]), np.int64)
    groups = 1  # a bound on the numbers so far
    for table in tables:
        for column in np.atleast_2d(np.transpose(table)):
            rank, values = _ranks(column)  # 0 for the column's least value, 1 for the next, and so on
            if groups * len(values) >= 2**63:  # renumber before the numbers overflow
                group, _ = _ranks(group)
                groups = len(group)
            group = group * len(values) + rank  # the column becomes one more digit of the number
            groups *= len(values)
    group, _ = _ranks(group)
    return group


def _sum_by(group: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The sum of the rows in each group. reduceat adds pairwise, so a million rows stay within RESOLUTION."""
    sizes = np.bincount(group)
    starts = sizes.cumsum() - sizes
    return np.add.reduceat(rows[group.argsort(kind="stable")], starts)


def _messages(received: Any) -> tuple[Any, ...]:
    """What was received as a tuple: no message, one, or a history."""
    if received is None:
        return ()
    if isinstance(received, tuple):
        return received
    return (received,)


# ---- Ours: scores and intervals, and one more distortion ----


def scores(forecast: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Each example's accuracy, squared loss (summed over the actions) and log loss (in nats).

    A lost conversation gets the worst of each: an accuracy of 0, a squared loss of 2 and a log loss of 27.6.
    """
    forecast = np.asarray(forecast, float)
    if forecast.ndim != 2 or forecast.shape[1] < 2:
        raise ValueError(f"the forecast has shape {forecast.shape}: give (rows, actions), with two or more actions")
    labels = _action_numbers(labels, *forecast.shape)
    lost = _lost(forecast)
    p_correct = np.where(lost, 0, forecast[np.arange(len(forecast)), labels])
    return {
        "accuracy": np.where(lost, 0.0, forecast.argmax(1) == labels),
        "squared_loss": np.where(lost, 2, (forecast**2).sum(1) - 2 * p_correct + 1),
        "log_loss": -np.log(p_correct.clip(1e-12)),
    }


def interval(
    values: np.ndarray, rng: np.random.Generator | int | None = 0, groups: np.ndarray | None = None
) -> tuple[float, float]:
    """A 90% bootstrap interval for a mean. Values are independent, unless `groups` names a group for each."""
    values = np.asarray(values, float)
    if groups is not None:
        # One value for each group: how far it pulls the mean. These are independent, and have the same mean.
        _, group = np.unique(groups, return_inverse=True)
        pull = np.bincount(group, values - values.mean())
        values = values.mean() + pull * len(pull) / len(values)
    n = len(values)
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > 2000:  # the bootstrap has reached its normal limit, which costs nothing
        margin = 1.645 * values.std() / n**0.5
        return float(values.mean() - margin), float(values.mean() + margin)
    resamples = np.random.default_rng(rng).multinomial(n, counts / n, 2000)  # how often each value is drawn
    low, high = np.quantile(resamples @ distinct / n, [0.05, 0.95])
    return float(low), float(high)


def rounding(decimals: int) -> Retelling:
    """A distortion that cannot be inverted. A forecast that rounds to all zeros becomes uniform."""

    def distort(p: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        rounded = p.astype(float).round(decimals)
        rounded[~rounded.any(1)] = 1
        return rounded / rounded.sum(1, keepdims=True)

    return distort


# ---- Ours: lost conversations, checks and numerical care ----

RESOLUTION = 1e-13  # to the oracle, numbers closer than this differ by rounding alone
MAX_TABLE = 2**23  # worlds × actions. At this size a conversation of 22 rounds holds about 2 GB.


def _lost(forecast: np.ndarray) -> np.ndarray:
    return np.isnan(forecast).any(-1)


def _retold(retell: Retelling, forecast: np.ndarray, received: Any) -> np.ndarray:
    """retell(forecast, received), where a lost row is shown to it as uniform, and comes back as lost."""
    lost = _lost(forecast)[..., None]
    if not lost.any():
        return retell(forecast, received)
    u = 1 / forecast.shape[1]
    if np.shape(forecast) == getattr(received, "shape", None):
        received = np.where(lost, u, received)
    report = retell(np.where(lost, u, forecast), received)
    return np.where(lost, np.nan, report)


def _action_numbers(labels: Any, rows: int, actions: int) -> np.ndarray:
    """The labels as integers of shape (rows,). A column of them, or one for all rows, is read as meant."""
    labels = np.asarray(labels)
    if labels.shape not in [(rows,), (rows, 1), (1,), ()]:
        raise ValueError(f"the labels have shape {labels.shape}: give one action for each of the {rows} rows")
    labels = np.broadcast_to(labels.ravel(), rows)
    unknown = labels[~np.isin(labels, np.arange(actions))]
    if len(unknown):
        raise ValueError(f"label {unknown[0]} is not an action: use the whole numbers from 0 to {actions - 1}")
    return labels.astype(int)


def _checked_table(labels: Any, weights: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each world's distribution over the actions, (worlds, actions), and its weight, (worlds,)."""
    labels = np.asarray(labels)
    worlds = len(labels)
    is_distribution = labels.ndim == 2 and labels.shape[1] > 1
    actions = labels.shape[1] if is_distribution else max(2, int(labels.max()) + 1)
    if worlds * actions > MAX_TABLE:
        raise ValueError(f"{worlds:,} worlds × {actions} actions is too large: keep the product within {MAX_TABLE:,}")
    if not is_distribution:
        if (labels % 1).any():
            raise ValueError(f"label {labels[labels % 1 != 0][0]} is not an action: give chances as rows [1 − p, p]")
        labels = _action_numbers(labels, worlds, actions)[:, None] == np.arange(actions)
    if not labels.min() >= 0:
        raise ValueError(f"the labels hold {labels.min()}: give each world a distribution over the actions")
    weights = np.ones(worlds) if weights is None else np.asarray(weights, float)
    if weights.shape != (worlds,) or not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError(f"give one positive weight for each of the {worlds} worlds, and leave out impossible worlds")
    return labels, weights


def _with_exact_ties(x: np.ndarray) -> np.ndarray:
    """Make values that differ by rounding alone identical, so that a tie is a tie."""
    rank, values = _ranks(x.ravel())
    return values[rank].reshape(x.shape)


def _ranks(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's rank among the distinct values, and those values.

    Floats are cut at the gaps between them. Rounding them would split two equal ones that straddle a digit.
    """
    values = np.unique(x)
    if x.dtype.kind == "f":
        values = values[np.diff(values, prepend=-np.inf) > RESOLUTION]
    return np.searchsorted(values, x, side="right") - 1, values
