"""What the oracle and the GPTs share on chained parity: the distortion, the scores, and the paper's figure for each."""

from __future__ import annotations

from dataclasses import asdict

import numpy as np

import collabgap
import parity
from experiments.arms import Arm
from experiments.rows import Row


def distorted(speaker: collabgap.Speaker, arm: Arm, warp: bool) -> collabgap.Speaker:
    """§4's bias. The theorems are about unclipped reports, which a GPT could not read."""
    biased = collabgap.reporting(speaker, collabgap.bias(arm.confidence, arm.anchoring, clip=arm.model == "gpt"))
    if warp:  # invertible, but not affine
        return collabgap.reporting(biased, lambda p, previous: 0.5 + np.arcsinh(8 * (p - 0.5)) / 5)
    return biased


def excess(forecast: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(p − p*)² in each world: the squared loss above the Bayes risk, in expectation over the label."""
    return (forecast[:, 1].astype(float) - truth[:, 1]) ** 2


def score(arm: Arm, k: int, forecast: np.ndarray, truth: np.ndarray, alphas: np.ndarray, tabled: int) -> Row:
    """Scores in expectation over the label, free of its noise. `truth` rests on the first `tabled` bits."""
    forecast = np.asarray(forecast, float)
    bayes_risk = 0.25 - parity.excess_loss(alphas, 0)
    row = asdict(arm) | {"round": k}
    row["excess_loss"] = excess(forecast, truth).mean() + parity.excess_loss(alphas, tabled)
    row["squared_loss"] = bayes_risk + row["excess_loss"]
    row["accuracy"] = truth[np.arange(len(truth)), forecast.argmax(1)].mean()
    row["log_loss"] = -(truth * np.log(forecast.clip(1e-12))).sum(1).mean()
    if tabled == len(alphas):
        row["bayes_disagreement"] = np.mean(decision(forecast) != decision(truth))
    return row


def decision(forecast: np.ndarray) -> np.ndarray:
    """Whether the second action is chosen. A tie up to rounding goes to the first."""
    return forecast[:, 1] - forecast[:, 0] > collabgap.RESOLUTION


def theory(arm: Arm, k: int, alphas: np.ndarray, agents: int, warp: bool) -> float | None:
    """The excess loss that the paper gives for this arm and round, if it gives one."""
    if arm.protocol == "action":  # Theorem 3.3: only b_1 is ever passed on, so p_1 and p_2 alternate
        if alphas[0] > alphas[1] and agents == 2:
            return parity.excess_loss(alphas, 1 if k % 2 else 2)
        return None
    if arm == arm.honest or arm.calibrate == "conv":  # Theorem 3.2, and §4's full repair
        return parity.excess_loss(alphas, k)
    if arm.calibrate == "self":  # §4: a full repair where there is no anchor
        return parity.excess_loss(alphas, k) if k == 1 or not arm.anchoring else None
    if k > 2 or warp or arm.model == "gpt":  # App. D covers two rounds of its own receiver
        return None
    penalty = 0 if k == 1 else parity.snapping_penalty(alphas, arm.confidence, arm.anchoring)
    return None if penalty is None else parity.excess_loss(alphas, k) + penalty
