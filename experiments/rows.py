"""From the arms' forecasts to the rows of results.json. A row is one arm at one round, with one seed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any

import numpy as np

import calibrate
import collabgap
from experiments import output
from experiments.arms import Arm
from experiments.maze_sets import Mazes

Row = dict[str, Any]
Played = dict[Arm, np.ndarray]  # each arm's forecasts (rounds, rollouts, steps, 4), NaN where it gave none

LEAST_LOSS = 0.02  # a share of a smaller loss in success would be mostly noise


def score(played: Played, mazes: Mazes, sampled: bool = False) -> list[Row]:
    """Success on all mazes, and the losses on the steps that every arm reached in that round.

    `sampled` adds the success with sampled moves, which needs a forecast for every step.
    """
    rows = []
    for arm, forecasts in played.items():
        for k, forecast in enumerate(forecasts):
            success = mazes.success(forecast)
            reached = np.all([~np.isnan(other[k, :, :, 0]) for other in played.values() if k < len(other)], 0)
            row = asdict(arm) | {
                "round": k + 1,
                "success": success.mean(),
                "success_ci": mazes.interval(success),
                "scored_steps": int(reached.sum()),
            }
            if sampled:
                row["success_sampled"] = mazes.success_sampled(forecast).mean()
            if reached.any():
                labels = np.broadcast_to(mazes.steps.move, reached.shape)[reached]
                previous = messages(arm, forecasts[k - 1][reached]) if k else None
                row |= losses(forecast[reached], labels, previous)
            rows.append(row)
    return rows


def messages(arm: Arm, forecast: np.ndarray) -> np.ndarray:
    """What the arm sends of a forecast."""
    if arm.protocol == "action":
        return np.eye(4)[forecast.argmax(-1)]
    return forecast


def losses(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> Row:
    row: Row = {name: values.mean() for name, values in collabgap.scores(p, y).items()}
    row["calibration_loss"] = calibrate.calibration_loss(p, y, prev)
    row["calibration_floor"] = calibrate.calibration_floor(p, prev)
    row["reliability"] = reliability(p, y, prev)
    return row


def reliability(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> dict[str, list[list[float]]]:
    """Curves of [mean forecast, frequency, count] in ten bins, for parts of the (row, action) pairs."""
    is_correct = y[:, None] == np.arange(p.shape[1])
    parts = {"favoured": np.zeros(p.shape, bool), "other": np.ones(p.shape, bool)}
    if prev is not None:
        parts["favoured"] = prev.argmax(1)[:, None] == np.arange(p.shape[1])
        parts["other"] = ~parts["favoured"]
    return {name: _binned(p[part], is_correct[part]) for name, part in parts.items()}


def _binned(forecast: np.ndarray, is_correct: np.ndarray) -> list[list[float]]:
    bins = (forecast * 10).astype(int).clip(max=9)
    points = []
    for number in np.unique(bins):
        inside = bins == number
        means = [round(float(values[inside].mean()), 4) for values in (forecast, is_correct)]
        points.append([*means, int(inside.sum())])
    return points


def differences(played: Played, mazes: Mazes) -> list[Row]:
    """Paired differences in final success, between the repairs of one arm."""
    rows = []
    for first, second in combinations(played, 2):
        if first.uncalibrated != second.uncalibrated:
            continue
        if first.calibrate == "none" or second.calibrate == "conv":  # so that a gain is positive
            first, second = second, first
        gain = mazes.success(played[first][-1]) - mazes.success(played[second][-1])
        rows.append(
            {"arm": str(first), "minus": str(second), "success": gain.mean(), "success_ci": mazes.interval(gain)}
        )
    return rows


def won_back(played: Played, mazes: Mazes) -> list[Row]:
    """For each repaired arm, the share of the distortion's loss in final success that the repair wins back."""
    success = {arm: mazes.success(forecasts[-1]) for arm, forecasts in played.items()}
    rows = []
    for arm in played:
        if arm == arm.uncalibrated:
            continue
        loss = success[arm.honest] - success[arm.uncalibrated]  # (mazes,)
        gain = success[arm] - success[arm.uncalibrated]
        if loss.mean() > LEAST_LOSS:
            share, by_maze = share_won_back(gain, loss)
            rows.append(asdict(arm) | {"share": share, "share_ci": mazes.interval(by_maze)})
    return rows


def share_won_back(gain: np.ndarray, loss: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean gain over the mean loss, and a value for each maze whose mean has that ratio's size and spread."""
    share = gain.mean() / loss.mean()
    influence = (gain - share * loss) / loss.mean()  # the delta method: how each maze moves the ratio
    return share, share + influence


def bias(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None, groups: np.ndarray) -> Row:
    estimate = calibrate.estimate_bias(p, y, prev, groups=groups)
    return asdict(estimate) | {"identified": estimate.identified}


# Several seeds


def over_seeds(seeds: Sequence[int], run: Callable[[int], dict[str, Any]]) -> dict[str, Any]:
    """run(seed) for each seed. Their lists of rows are joined, and every row names its seed."""
    results: dict[str, Any] = {}
    for seed in seeds:
        if len(seeds) > 1:
            output.say(f"Seed {seed}")
        for name, value in run(seed).items():
            if isinstance(value, list):
                value = results.get(name, []) + [row | {"seed": seed} for row in value]
            results[name] = value
    return results


def curves(rows: list[Row]) -> dict[Arm, list[Row]]:
    """Each arm's rows, one a round, with the seeds averaged."""
    grouped: dict[Arm, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        grouped[Arm.of(row)][row.get("round", 0)].append(row)
    return {arm: [_averaged(seeds) for seeds in rounds.values()] for arm, rounds in grouped.items()}


def _averaged(rows: list[Row]) -> Row:
    """One row from several seeds' rows: each measurement's mean, and its range in place of its interval."""
    mean = dict(rows[0])
    if len(rows) == 1:
        return mean
    for name, value in rows[0].items():
        if isinstance(value, float):
            values = [row[name] for row in rows if name in row]
            mean[f"{name}_ci"] = (min(values), max(values))
            if len(set(values)) > 1:
                mean[name] = float(np.mean(values))
    return mean


def spread(rows: list[Row]) -> str:
    """What the brackets and bands around the curves of these rows mean."""
    seeds = {row.get("seed") for row in rows}
    return "90% CI" if len(seeds) == 1 else f"range of {len(seeds)} seeds"
