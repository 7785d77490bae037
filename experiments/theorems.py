"""§3, §4 and App. B to D: the exact Bayes agent on the warm-up and on chained parity, beside the theorems' figures."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

import collabgap
import parity
import report
from collabgap import Retelling, Speaker
from experiments import parity_rows
from experiments.arms import Arm, as_repair, fit_calibrator, with_protocol
from experiments.randomness import stream
from experiments.rows import Row
from report import InputError

WHOLE_TABLE = 16  # with more bits than this, the oracle's table holds only those that the rounds reach


# The warm-up (App. B)


def run_warm_up(args: Namespace) -> dict[str, Any]:
    if not args.epsilon < 0.25:
        raise InputError(f"--epsilon {args.epsilon} is out of range: the warm-up needs 0 < epsilon < 0.25")
    return {"rows": warm_up_rows(args.epsilon)}


def warm_up_rows(epsilon: float) -> list[Row]:
    views, labels, weights = parity.warm_up(epsilon)
    oracle = collabgap.oracle(labels, weights)
    theory = {"action": [0.75 + epsilon, 0.75 + epsilon], "prob": [0.75 + epsilon, 1.0]}  # the accuracy by round
    rows = []
    for protocol in theory:
        turns = collabgap.converse([with_protocol(oracle, protocol)] * 2, views)
        for k, turn in enumerate(turns, 1):
            row = asdict(Arm("oracle", protocol)) | {"round": k, "theory": theory[protocol][k - 1]}
            row["messages"] = len(np.unique(turn.message, axis=0))
            for name, values in collabgap.scores(turn.forecast, labels).items():
                row[name] = weights @ values
            rows.append(row)
    return rows


def describe_warm_up(args: Namespace, results: dict[str, Any]) -> str:
    rows = results["rows"]
    lines = [[Arm.of(r), r["round"], r["messages"], f"{r['accuracy']:.6f}", f"{r['theory']:.6f}"] for r in rows]
    table = report.table(["arm", "round", "distinct messages", "accuracy", "App. B"], lines)
    after_action, after_probability = [row["accuracy"] for row in rows if row["round"] == 2]
    return (
        f"Alice and Bob hold a bit each. The second action is right only if both are 1 (mass 1/4 − {args.epsilon:g})."
        f"\n\n{table}\n\nBob is right {after_action:.1%} of the time after Alice's action, "
        f"and {after_probability:.1%} after her probability."
    )


# Chained parity (§3, §4)


def oracle_rows(
    alphas: np.ndarray,
    arms: Sequence[Arm],
    rounds: int,
    agents: int = 2,
    warp: bool = False,
    calibrator: str = "exact",
    n_calibrate: int = 100_000,
    seed: int = 0,
) -> list[Row]:
    check_table(alphas, arms, rounds)
    # Nobody can learn of S_j before round j, so the bits past the last round only add their Σα² to the excess.
    tabled = len(alphas) if len(alphas) <= WHOLE_TABLE else min(len(alphas), rounds)
    bits = parity.worlds(tabled)
    truth = parity.posterior(bits, alphas)  # p*
    views = parity.views(bits, agents)
    oracle = collabgap.oracle(truth)

    rows = []
    for arm in arms:
        speakers = [with_protocol(oracle, arm.protocol)] * rounds
        if arm.calibrate != "none":
            speakers = [parity_rows.distorted(speaker, arm, warp) for speaker in speakers]
            if calibrator == "exact":
                speakers = exactly_calibrated(speakers, arm, views, truth)
            else:
                speakers = calibrated_on_samples(speakers, arm, views, truth, calibrator, n_calibrate, seed)
        elif arm.biased:  # the oracle would see through the bias, so App. D's receiver plays this arm
            speakers = [snapping_speaker(alphas, k, agents, arm, warp) for k in range(1, rounds + 1)]
        for k, turn in enumerate(collabgap.converse(speakers, views), 1):
            row = parity_rows.score(arm, k, turn.forecast, truth, alphas, tabled)
            rows.append(row | {"theory": parity_rows.theory(arm, k, alphas, agents, warp)})
    return rows


def snapping_speaker(alphas: np.ndarray, k: int, agents: int, arm: Arm, warp: bool) -> Speaker:
    """App. D: the speaker trusts what it heard, its report is biased, and the report is snapped."""
    biased = parity_rows.distorted(parity.trusting(alphas, k, agents), arm, warp)
    return collabgap.reporting(biased, parity.snapping(alphas[k - 1]))


def exactly_calibrated(speakers: list[Speaker], arm: Arm, views: list[np.ndarray], truth: np.ndarray) -> list[Speaker]:
    """§4's repair is E[y | report] or E[y | report, previous]: the forecast of an oracle whose view is the report."""
    oracle = collabgap.oracle(truth)

    def conditional_mean(reports: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        forecast, _ = oracle(reports, arm.calibrator_sees(previous))
        return forecast

    return collabgap.calibrate_rounds(speakers, views, lambda reports, previous: conditional_mean)


def calibrated_on_samples(
    speakers: list[Speaker], arm: Arm, views: list[np.ndarray], truth: np.ndarray, kind: str, n: int, seed: int
) -> list[Speaker]:
    """The same repair, learned from n random worlds with labels drawn from p*."""

    def fit_repair(reports: np.ndarray, previous: np.ndarray | None) -> Retelling:
        if reports.min() < 0:
            raise InputError(f"{arm.uncalibrated} takes reports below 0: use --calibrator exact, or a milder bias")
        rng = stream(seed, "calibration labels")
        worlds = rng.integers(len(reports), size=n)
        labels = rng.random(n) < truth[worlds, 1]
        heard = None if previous is None else previous[worlds]
        return as_repair(fit_calibrator(kind, seed, reports[worlds], labels, arm.calibrator_sees(heard)), arm)

    return collabgap.calibrate_rounds(speakers, views, fit_repair)


def check_table(alphas: np.ndarray, arms: Sequence[Arm], rounds: int) -> None:
    if min(rounds, len(alphas)) > parity.MAX_BITS:
        limit = parity.MAX_BITS
        raise InputError(f"the oracle's table for --rounds {rounds} would not fit in memory: use {limit} or fewer")
    if (least := alphas[:rounds].min()) < 1e-11:
        raise InputError(f"weight {least:g} is too small for the oracle to resolve: use weights of 1e-11 or more")
    if rounds > len(alphas) and any(arm.biased for arm in arms):
        raise InputError(f"App. D's receiver decodes one bit a round: use --rounds {len(alphas)} or fewer")
