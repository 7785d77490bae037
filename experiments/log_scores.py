"""Ours: the scores of a log's rounds, and the verdict on a calibrator. Every interval resamples whole groups."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import calibrate
import collabgap
from experiments import arms, bias_tests, transcripts
from experiments.arms import Results, Row
from experiments.transcripts import Transcript

SCORES = ("accuracy", "squared_loss", "log_loss")
LEAST_GROUPS = 30  # with fewer independent groups, the intervals themselves cannot be trusted
LEAST_CHANGE = 0.01  # as a share of the raw log loss. A smaller change is not worth a repair.

Forecasts = dict[str, np.ndarray]  # by the method's name. The first is "none", and the last is the one that is judged.


class Examples(NamedTuple):
    """Rows of one round."""

    p: np.ndarray
    y: np.ndarray
    prev: np.ndarray | None
    groups: np.ndarray
    rows: np.ndarray  # their places in the transcript

    def take(self, rows: np.ndarray) -> Examples:
        prev = None if self.prev is None else self.prev[rows]
        return Examples(self.p[rows], self.y[rows], prev, self.groups[rows], self.rows[rows])

    def labelled(self) -> Examples:
        return self.take(self.y != transcripts.NO_LABEL)

    def count_groups(self) -> int:
        return len(np.unique(self.groups))


def examples(log: Transcript, k: int) -> Examples:
    rows = np.flatnonzero(log.round == k)
    prev = log.previous(rows) if k > 1 else None
    return Examples(log.p[rows], log.label[rows], prev, log.group[rows], rows)


def speakers_of(log: Transcript, data: Examples) -> dict[str, np.ndarray]:
    """Each speaker's name, and the places of that speaker's rows among these examples."""
    speaker = log.speaker[data.rows]
    return {log.speakers[number]: np.flatnonzero(speaker == number) for number in np.unique(speaker)}


def add_round(results: Results, log: Transcript, k: int, data: Examples, forecasts: Forecasts) -> list[Row]:
    """Add round k's scores to the results. It returns the verdict for each speaker, or the one for the whole round."""
    judged = list(forecasts.values())[-1]
    results["bias"].append({"round": k} | bias_tests.estimate(data.p, data.y, data.prev, data.groups))
    for i, (name, p) in enumerate(forecasts.items()):
        results["rows"].append({"calibrate": name, "round": k} | scores_with_intervals(data, p))
        for other in list(forecasts)[:i]:
            pair = {"round": k, "arm": name, "minus": other}
            results["differences"].append(pair | difference(data, p, forecasts[other]))
    if log.is_panel:
        results["panels"] += [{"round": k} | row for row in panel_scores(log, data, judged)]

    whole_round = {"round": k, "speaker": ""} | summary(log, data, judged)
    results["verdicts"].append(whole_round)
    if len(np.unique(log.speaker[log.round == k])) == 1:
        return [whole_round]
    speakers = []
    for name, rows in speakers_of(log, data).items():
        own = data.take(rows)
        if own.count_groups() >= LEAST_GROUPS:
            bias = bias_tests.estimate(own.p, own.y, own.prev, own.groups)
            speakers.append({"round": k, "speaker": name, "bias": bias} | summary(log, own, judged[rows]))
    results["speakers"] += speakers
    return speakers


def scores(p: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    return collabgap.scores(p, y) | {"accuracy": best_actions(p)[np.arange(len(y)), y]}


def best_actions(p: np.ndarray) -> np.ndarray:
    """One-hot decisions. The order of a log's columns means nothing, so actions that tie share the credit."""
    is_best = p >= p.max(1, keepdims=True) - 1e-9  # (rows, actions)
    return is_best / is_best.sum(1, keepdims=True)


def scores_with_intervals(data: Examples, p: np.ndarray) -> Row:
    row: Row = {"messages": len(p), "groups": data.count_groups()} | arms.losses(p, data.y, data.prev)
    for name, values in scores(p, data.y).items():
        row[name] = values.mean()
        row[f"{name}_ci"] = collabgap.interval(values, groups=data.groups)
    margin = 1.645 * calibration_loss_deviation(data._replace(p=p))
    row["calibration_loss_ci"] = (max(row["calibration_loss"] - margin, 0), row["calibration_loss"] + margin)
    return row


def calibration_loss_deviation(data: Examples) -> float:
    """Return the calibration loss's standard deviation under the bootstrap.

    We do not use the bootstrap's quantiles, because resampling makes this loss larger.
    """
    ids, group = np.unique(data.groups, return_inverse=True)
    drawn = min(len(ids), 10_000)  # a larger sample's deviation follows by scaling
    rng = np.random.default_rng(0)
    losses = []
    for _ in range(30):
        times = np.bincount(rng.integers(len(ids), size=drawn), minlength=len(ids))
        sample = data.take(np.repeat(np.arange(len(group)), times[group]))
        losses.append(calibrate.calibration_loss(sample.p, sample.y, sample.prev))
    return float(np.std(losses, ddof=1) * (drawn / len(ids)) ** 0.5)


def summary(log: Transcript, data: Examples, calibrated: np.ndarray) -> Row:
    """How confident and how accurate the raw reports are, and what calibration changes."""
    raw = scores(data.p, data.y)
    confidence = data.p.max(1)
    is_right = raw["accuracy"]
    if sorted(log.actions) == ["right", "wrong"]:  # the speaker has given an answer, and says how likely it is right
        confidence = data.p[:, log.actions.index("right")]
        is_right = data.y == log.actions.index("right")
    return {
        "messages": len(data.p),
        "groups": data.count_groups(),
        "stated_confidence": confidence.mean(),
        "accuracy": is_right.mean(),
        "overconfidence_ci": collabgap.interval(confidence - is_right, groups=data.groups),
        "zeros": int((data.p[np.arange(len(data.y)), data.y] < 1e-12).sum()),
        "squared_loss": raw["squared_loss"].mean(),
        "log_loss": raw["log_loss"].mean(),
        "change": difference(data, calibrated, data.p),
    }


def panel_scores(log: Transcript, data: Examples, calibrated: np.ndarray) -> list[Row]:
    """The accuracy of the panel's decision, on the turns in which every member's row has the same label."""
    turn = log.turn[data.rows]
    turns, first, sizes = np.unique(turn, return_index=True, return_counts=True)
    has_one_label = np.minimum.reduceat(data.y, first) == np.maximum.reduceat(data.y, first)
    is_scored = has_one_label & (sizes == np.bincount(log.turn)[turns])
    if not is_scored.any() or sorted(log.actions) == ["right", "wrong"]:  # there, each member has a label of its own
        return []
    row: Row = {"conversations": int(is_scored.sum())}
    for name, reports in {"vote": best_actions(data.p), "raw": data.p, "calibrated": calibrated}.items():
        accuracy = scores(transcripts.mean_by(turn, reports), data.y[first])["accuracy"][is_scored]
        row[name] = accuracy.mean()
        row[f"{name}_ci"] = collabgap.interval(accuracy, groups=data.groups[first][is_scored])
    return [row]


# The verdict


def difference(data: Examples, p: np.ndarray, other: np.ndarray) -> Row:
    """Subtract the scores of `other` from those of p. Also say whether the change in log loss is worth acting on."""
    ours, theirs = scores(p, data.y), scores(other, data.y)
    changes = {name: (ours[name] - theirs[name]).round(12) for name in SCORES}  # rounding errors are no change
    row: Row = {}
    for name, change in changes.items():
        row[name] = change.mean()
        row[f"{name}_ci"] = collabgap.interval(change, groups=data.groups)

    # The interval knows nothing of rare, costly errors that the log happens to lack. So the change must also add up
    # to 3 nats, a likelihood ratio of 20. Against honest reports, chance reaches that at most once in 20 logs.
    raw_loss = collabgap.scores(data.p, data.y)["log_loss"].mean()
    least = max(LEAST_CHANGE * raw_loss, 3 / independent_rows(data, changes["log_loss"]))
    low, high = row["log_loss_ci"]
    is_clear = data.count_groups() >= LEAST_GROUPS and abs(row["log_loss"]) > least and not low <= 0 <= high
    return row | {"clear": bool(is_clear)}


def independent_rows(data: Examples, change: np.ndarray) -> float:
    """How many independent rows these are worth. That is between the number of groups and the number of rows."""
    _, group = np.unique(data.groups, return_inverse=True)
    # Rows of a group that move together, as copies do, make a sum vary more than independent rows would.
    deviation = change - change.mean()
    design_effect = np.sum(np.bincount(group, deviation) ** 2) / (np.sum(deviation**2) + 1e-300)
    by_variance = len(change) / max(design_effect, 1)

    # Rows that share a group and a label may all be about one event. Only differing labels show that they are not.
    # Each label that differs from its group's most common one counts as two rows, so an even split counts in full.
    actions = data.p.shape[1]
    pairs, counts = np.unique(group * actions + data.y, return_counts=True)
    most_common = np.zeros(group.max() + 1)
    np.maximum.at(most_common, pairs // actions, counts)
    by_labels = len(most_common) + 2 * (len(change) - most_common.sum())
    return max(min(by_variance, by_labels), len(most_common))


def is_gain(change: Row) -> bool:
    return change["clear"] and change["log_loss"] < 0


def is_harm(change: Row) -> bool:
    return change["clear"] and change["log_loss"] > 0
