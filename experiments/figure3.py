"""Figure 3: GPTs on chained parity. With probabilities they follow Theorem 3.2's curve, and with actions they stall."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Sequence
from functools import partial

import numpy as np

import collabgap
import gpt
import parity
from collabgap import Retelling, Speaker
from experiments import networks, parity_rows
from experiments.arms import Arm, as_repair, fit_calibrator
from experiments.networks import Encoded, Learner
from experiments.randomness import stream
from experiments.rows import Row


def gpt_rows(args: Namespace, alphas: np.ndarray, arms: Sequence[Arm], seed: int) -> list[Row]:
    test = with_every_start(parity.sample(args.n_test, args.bits, stream(seed, "test")), args.rounds)
    views = parity.views(test, args.agents)
    truth = parity.posterior(test, alphas)
    calibration = parity.sample(args.n_calibrate, args.bits, stream(seed, "calibrate"))

    learner = gpt_learner(args, alphas, seed)
    draw = partial(training_set, alphas, args.agents, args.labels, seed)
    agents = {protocol: learner.train(draw, protocol, args.rounds) for protocol in args.protocol}

    rows = []
    for arm in arms:
        speakers = agents[arm.protocol]
        if arm != arm.honest:
            speakers = [parity_rows.distorted(speaker, arm, args.warp) for speaker in speakers]
        if arm.calibrate != "none":
            speakers = calibrated(speakers, arm, calibration, alphas, args.agents, args.calibrator, seed)
        turns = collabgap.converse(speakers, views)
        for k, turn in enumerate(turns, 1):
            row = parity_rows.score(arm, k, turn.forecast, truth, alphas, args.bits)
            row["theory"] = parity_rows.theory(arm, k, alphas, args.agents, args.warp)
            row["excess_loss_ci"] = collabgap.interval(parity_rows.excess(turn.forecast, truth))
            if k > 1 and arm == Arm("gpt", "prob"):  # ours: a check on curves that dip below the theory
                message = without_leak(turns[k - 2].message, test[:, : k - 1], stream(seed, "leak"))
                forecast, _ = speakers[k - 1](views[(k - 1) % args.agents], message)
                row["excess_without_leak"] = parity_rows.excess(forecast, truth).mean()
            rows.append(row)
    return rows


def training_set(
    alphas: np.ndarray, agents: int, labels: str, seed: int, n: int, number: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """The agents' views of n worlds, and the targets."""
    rng = stream(seed, "train", number)
    bits = parity.sample(n, len(alphas), rng)
    target = parity.posterior(bits, alphas).astype(np.float32)  # ours: p* itself, which has no label noise
    if labels == "sampled":  # the paper's: y drawn from p*
        target = (rng.random(len(bits)) < target[:, 1]).astype(np.int64)
    return parity.views(bits, agents), target


def gpt_learner(args: Namespace, alphas: np.ndarray, seed: int) -> Learner:
    length = math.ceil(args.bits / args.agents) + args.digits

    def encode(view: np.ndarray, received: np.ndarray | None) -> Encoded:
        tokens = parity.tokens(view, received, args.digits)
        tokens = np.pad(tokens, [(0, 0), (length - tokens.shape[1], 0)])  # some agents hold one bit fewer
        # An embedding for each (position, symbol) pair, so that a small model can tell b_1 from b_3 at once.
        return networks.as_text(tokens + parity.VOCABULARY * np.arange(length, dtype=np.int16))

    config = gpt.Config(parity.VOCABULARY * length, length, 2, args.width, args.layers, args.heads)
    task = {"task": "parity", "alphas": alphas.tolist(), "labels": args.labels, "digits": args.digits}
    return networks.learner(args, seed, gpt.CausalGPT, config, encode, task)


def calibrated(
    speakers: list[Speaker], arm: Arm, bits: np.ndarray, alphas: np.ndarray, agents: int, kind: str, seed: int
) -> list[Speaker]:
    labels = stream(seed, "calibration labels").random(len(bits)) < parity.posterior(bits, alphas)[:, 1]

    def fit_repair(reports: np.ndarray, previous: np.ndarray | None) -> Retelling:
        return as_repair(fit_calibrator(kind, seed, reports, labels, arm.calibrator_sees(previous)), arm)

    return collabgap.calibrate_rounds(speakers, parity.views(bits, agents), fit_repair)


def with_every_start(bits: np.ndarray, rounds: int) -> np.ndarray:
    """Give the first bits each pattern equally often. Sampling them adds noise as large as round 5's excess."""
    most = max(1, int(math.log2(len(bits))))  # every pattern must fit in the sample
    starts = parity.worlds(min(bits.shape[1], rounds + 5, most))
    repeats = max(len(bits) // len(starts), 1)
    rest = np.resize(bits, (repeats * len(starts), bits.shape[1]))[:, starts.shape[1] :]
    return np.hstack([np.tile(starts, (repeats, 1)), rest])


def without_leak(message: np.ndarray, prefix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffle the messages among worlds that start alike. An exact Bayes message would not change."""
    cell = collabgap.partition(prefix)
    by_cell_at_random = np.lexsort([rng.random(len(cell)), cell])
    shuffled = np.empty_like(message)
    shuffled[cell.argsort()] = message[by_cell_at_random]
    return shuffled
