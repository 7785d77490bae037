"""The parity command: the rows of theorems.py (the oracle) and of figure3.py (GPTs), in one table."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import numpy as np

import parity
import report
from experiments import rows, tables, theorems
from experiments.arms import Arm, calibrator_title, list_arms
from experiments.rows import Row
from report import InputError


def run(args: Namespace) -> dict[str, Any]:
    alphas = np.array(args.alphas) if args.alphas else parity.halving(args.bits)
    try:
        parity.check(alphas)
    except ValueError as error:
        raise InputError(f"--alphas: {error}") from None
    reached = alphas[: min(args.rounds, parity.MAX_BITS)]
    results = rows.over_seeds(args.seed, lambda seed: {"rows": seed_rows(args, alphas, seed)})
    return {"alphas": alphas.tolist(), "assumption_3_1": parity.distinct_sums(reached), **results}


def seed_rows(args: Namespace, alphas: np.ndarray, seed: int) -> list[Row]:
    def arms(model: str) -> list[Arm]:
        return list_arms(model, args.protocol, args.confidence, args.anchoring, args.calibrate)

    found = []
    if "oracle" in args.model:
        found += theorems.oracle_rows(
            alphas, arms("oracle"), args.rounds, args.agents, args.warp, args.calibrator, args.n_calibrate, seed
        )
    if "gpt" in args.model:
        from experiments import figure3  # torch takes a second or two to import, and the oracle has no need of it

        found += figure3.gpt_rows(args, alphas, arms("gpt"), seed)
    return found


def describe(args: Namespace, results: dict[str, Any]) -> str:
    alphas = np.array(results["alphas"])
    curves = rows.curves(results["rows"])
    lines = [*heading(args, alphas), "", table(curves, several_seeds=len(args.seed) > 1)]

    small_enough = args.epsilon + 1e-15
    by_theorem = next(k for k in range(1, args.bits + 1) if parity.excess_loss(alphas, k) <= small_enough)
    lines.append(f"The excess first falls to ε = {args.epsilon:g} in round {by_theorem} by Theorem 3.2. Measured:")
    for arm, curve in curves.items():
        reached = [f"round {row['round']}" for row in curve if row["excess_loss"] <= small_enough]
        lines.append(f"  {title(arm)}: {reached[0] if reached else f'not within {args.rounds} rounds'}")
    if not results["assumption_3_1"]:
        lines.append("Assumption 3.1 fails: two prefixes share a sum, so the closed form may need --protocol history.")
    return "\n".join(lines + dip_note(results["rows"]))


def heading(args: Namespace, alphas: np.ndarray) -> list[str]:
    weights = " ".join(f"{alpha:.4g}" for alpha in alphas[:6])
    if args.bits > 6:
        weights += " ..."
    lines = [f"Chained parity: {args.bits} bits, {args.agents} agents, α = {weights}"]
    if args.warp:
        lines.append("Biased reports are also bent by arcsinh.")
    if "gpt" in args.model:
        labels = "labels drawn from p*" if args.labels == "sampled" else "p* itself, which is our departure"
        lines.append(f"Network: {tables.NETWORKS['text']}, trained on {labels}; {tables.seeds(args.seed)}.")
    if set(args.calibrate) - {"none"}:
        for model in args.model:
            is_exact = model == "oracle" and args.calibrator == "exact"
            calibrator = "the exact conditional mean" if is_exact else calibrator_title(args.calibrator)
            lines.append(f"Calibrator for the {model}: {calibrator}.")
    return lines


def title(arm: Arm) -> str:
    is_app_d = arm.model == "oracle" and arm.biased and arm.calibrate == "none"
    return f"{arm}, snapped" if is_app_d else str(arm)


def table(curves: dict[Arm, list[Row]], several_seeds: bool) -> str:
    header = ["arm", "round", "excess_loss [range]" if several_seeds else "excess_loss", "closed form"]
    if any("bayes_disagreement" in curve[0] for curve in curves.values()):
        header.append("bayes_disagreement")
    lines: list[list[object]] = []
    for arm, curve in curves.items():
        form = ".12f" if arm.model == "oracle" else ".6f"
        for row in curve:
            name = title(arm) if row["round"] == 1 else ""
            excess = cell(row["excess_loss"], form)
            if several_seeds:
                excess = report.estimate(row["excess_loss"], row["excess_loss_ci"], form)
            cells = [name, row["round"], excess, cell(row["theory"], form), cell(row.get("bayes_disagreement"), ".4f")]
            lines.append(cells[: len(header)])
        lines.append([])
    return report.table(header, lines)


def cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def dip_note(found: list[Row]) -> list[str]:
    dips = [row for row in found if "excess_without_leak" in row and row["excess_loss_ci"][1] < row["theory"]]
    if not dips:
        return []
    row = max(dips, key=lambda row: row["theory"] - row["excess_loss"])
    return [
        f"The GPT dips below the closed form, most in round {row['round']} of seed {row['seed']}. That curve is no",
        "lower bound: a learned message wobbles with the speaker's later bits, and the partner learns to read them.",
        f"With messages shuffled among worlds that start alike, that excess is {row['excess_without_leak']:.6f}.",
    ]
