"""Ours: estimate §4's c and λ from real reports, and test whether that estimate can be trusted.

The estimate assumes that the previous message was calibrated, and that §4's formula describes the speaker. If either
assumption fails, even the sign of λ can be wrong, so it is not shown. The calibrate and llm commands both use this.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np

import calibrate
from experiments import printing
from experiments.arms import Row


def estimate(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None, groups: np.ndarray) -> Row:
    """The estimate of c and λ, and the results of the two tests. Only replies are tested."""
    bias = calibrate.estimate_bias(p, y, prev, groups=groups)
    row: Row = asdict(bias) | {"identified": bias.identified, "heard_bias": False, "formula_fits": True}
    if prev is None:
        return row
    every = slice(None, None, len(p) // 20_000 + 1)  # more rows would only add time
    p, prev, groups = p[every], prev[every], groups[every]
    outcome = np.eye(p.shape[1])[y[every]]

    # The errors of a calibrated message are unrelated to what it says.
    heard_bias = any(abs(z_score(outcome - prev, term, [], groups)) > 3 for term in (prev, np.log(prev + 1e-3)))

    # Under §4's formula, the expected outcome is linear in both messages. We test this in two ways. First, adding a
    # nonlinear function of p must not improve the regression. Second, if λ is clearly not zero, prev must still matter
    # once those functions are added. Otherwise the apparent anchoring may come from a nonlinear bias or from clipping.
    curves = [np.log(p + 1e-3), p**2]
    is_curved = any(abs(z_score(outcome, curve, [p, prev], groups)) > 3 for curve in curves)
    low, high = row["anchoring_ci"]
    is_confirmed = not bias.clipped and -np.sign(low) * z_score(outcome, prev, [p, *curves], groups) > 1.645
    return row | {"heard_bias": heard_bias, "formula_fits": bool(not is_curved and (low <= 0 <= high or is_confirmed))}


def z_score(target: np.ndarray, term: np.ndarray, given: list[np.ndarray], groups: np.ndarray) -> float:
    """A score test: by how many standard errors `term` improves a regression of `target` on `given`. All are (n, d)."""
    x = np.stack([target, term, *given], axis=-1)
    x = (x - x.mean(1, keepdims=True)).reshape(target.size, -1)  # (n × d, columns)
    target_left, term_left = (x[:, :2] - x[:, 2:] @ np.linalg.lstsq(x[:, 2:], x[:, :2])[0]).T  # what `given` leaves
    group = np.unique(groups, return_inverse=True)[1]
    score = np.bincount(group.repeat(target.shape[1]), target_left * term_left)  # of each group
    # A large log shows departures that are too slight to matter, so it counts as no more than 5,000 groups.
    return float(score.sum() / (np.linalg.norm(score) + 1e-9) * min(1, 5000 / len(score)) ** 0.5)


def why_unknown(row: Row, earlier_rounds: Sequence[Row]) -> str:
    """The reason why this estimate should not be shown, or "" if it can be."""
    if not row["identified"] and row["anchoring"] is None:
        return "the data cannot determine c"
    if not row["identified"]:
        return "the data cannot separate c from λ"
    if row["heard_bias"] or not all(earlier["formula_fits"] for earlier in earlier_rounds):
        return "the speaker heard biased messages, which may have misled it"
    if not row["formula_fits"] or row["confidence"] <= 0:
        return "§4's formula does not fit these reports"
    return ""


def in_words(rounds: list[Row], messages_were_raw: bool = True) -> Iterator[str]:
    """A sentence about each round's estimate."""
    for i, row in enumerate(rounds):
        if reason := why_unknown(row, rounds[:i] if messages_were_raw else []):
            yield f"The bias is unknown, because {reason}."
        else:
            yield f"{confidence_in_words(row)}{anchoring_in_words(row)}."


def confidence_in_words(row: Row) -> str:
    low, high = row["confidence_ci"]
    words = "not clearly overconfident or underconfident"
    if high < 1:
        words = "underconfident"
    elif low > 1 and row["clipped"]:  # reports that were cut off at zero hide some of the bias
        words = "overconfident by this much or more"
    elif low > 1:
        words = "overconfident"
    return f"The confidence factor is c = {printing.estimate(row['confidence'], (low, high), '.2f')}, which is {words}"


def anchoring_in_words(row: Row) -> str:
    if row["anchoring"] is None:
        return ""
    low, high = row["anchoring_ci"]
    words = "which shows no clear anchoring"
    if low > 0:
        words = "so the speaker follows the previous message more than it should"
    elif high < 0:
        words = "so the speaker uses the previous message less than it should"
    return f". The anchoring is λ = {printing.estimate(row['anchoring'], (low, high), '.2f')}, {words}"
