"""Ours: every result of the paper that needs no chat model, each with a measurement and a computed verdict."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import maze
import parity
from experiments import chained_parity, maze_claims, maze_networks, mazes, rows, tables, theorems
from experiments.arms import PAPER_CALIBRATOR, Arm
from experiments.maze_claims import Success
from experiments.randomness import stream
from experiments.rows import Row
from experiments.verdicts import DEPENDS, Claim, listed

EXACT = 1e-12
REBUILT = "only confirms a formula that we rebuilt from these results"


def run(parity_args: Namespace, maze_args: Namespace) -> dict[str, Any]:
    moves = maze.solve(maze.generate(20_000, rng=stream(maze_args.seed[0], "statistics"))).move
    theorem_claims = [*warm_up(), *chained_parity_theorems(), *repair_theorems(), *snapping_theorems()]
    parity_claims = resting_on(parity_departures(parity_args), figure_3(chained_parity.run(parity_args)["rows"]))
    found = [claim.row() | {"group": "Exact theorems"} for claim in theorem_claims]
    found += [claim.row() | {"group": "Trained parity"} for claim in parity_claims]
    found.append(generator(moves).row() | {"group": "Trained mazes"})

    maze_rows, by_argmax, by_sampling = play_mazes(maze_args)
    judged = resting_on(maze_departures(maze_args), maze_claims.claims(by_argmax))
    for claim, if_sampled in zip(judged, maze_claims.claims(by_sampling), strict=True):
        sampled = {"verdict_sampled": if_sampled.verdict, "measured_sampled": if_sampled.measured}
        found.append(claim.row() | sampled | {"group": "Trained mazes"})
    return {"rows": found, "maze_rows": maze_rows}


def play_mazes(args: Namespace) -> tuple[list[Row], Success, Success]:
    """The arms' rows, and each maze's success: with moves taken by the argmax, and with moves sampled."""
    by_argmax = defaultdict(list)
    by_sampling = defaultdict(list)

    def play(seed: int) -> dict[str, Any]:
        test = mazes.test_set(args, seed)
        played = mazes.play(args, seed, maze_claims.ARMS, test, maze_networks.learner(args, seed))
        for arm, forecasts in played.items():
            by_argmax[arm].append([test.success(forecast) for forecast in forecasts])
            by_sampling[arm].append([test.success_sampled(forecast) for forecast in forecasts])
        return {"rows": rows.score(played, test, sampled=True)}

    def by_round(success: dict[Arm, list[Any]]) -> Success:
        return {arm: np.stack(seeds, axis=1) for arm, seeds in success.items()}  # (rounds, seeds, mazes)

    return rows.over_seeds(args.seed, play)["rows"], by_round(by_argmax), by_round(by_sampling)


def describe(args: Namespace, results: dict[str, Any]) -> str:
    caveats = list(dict.fromkeys(row["caveat"] for row in results["rows"] if row["caveat"]))
    lines = [f"Preset {args.preset}, {tables.seeds(args.seed)}. Brackets are 90% intervals, paired by maze."]
    for group in dict.fromkeys(row["group"] for row in results["rows"]):
        claims = [row for row in results["rows"] if row["group"] == group]
        count = Counter(row["verdict"] for row in claims)
        others = f", {count['differs']} differ" * bool(count["differs"])
        others += f", {count[DEPENDS]} depend on c and λ" * bool(count[DEPENDS])
        lines += ["", f"{group}: {count['holds']} of {len(claims)} hold{others}."]
        for row in claims:
            verdict = row["verdict"].replace("differs", "DIFFERS")
            mark = f"[{caveats.index(row['caveat']) + 1}]" if row["caveat"] else "   "
            lines.append(f"{verdict:<7} {mark} {row['place']}: {row['says']}. Measured: {row['measured']}.")
            if row.get("verdict_sampled", row["verdict"]) != row["verdict"]:
                lines.append(f"{'':<12}With moves sampled from the forecast, the verdict is: {row['verdict_sampled']}.")
    return "\n".join([*lines, "", *(f"[{i}] The check {caveat}." for i, caveat in enumerate(caveats, 1))])


# Exact theorems


def warm_up() -> Iterator[Claim]:
    action, prob = [row["accuracy"] for row in theorems.warm_up_rows(0.05) if row["round"] == 2]
    says = "Bob is right with probability 3/4 + ε after an action, and 1 after a probability"
    yield Claim("App. B", says, f"{action:.3f} and {prob:.3f} at ε = 0.05", equal([action, prob], [0.8, 1]))


def chained_parity_theorems() -> Iterator[Claim]:
    error = distance_from_theorem_3_2(parity.halving(10), Arm("oracle", "prob"))
    says = "the excess loss after round k is Σ_{j>k} α_j²"
    yield Claim("Theorem 3.2", says, f"off by {error:.0e} on 10 bits", error < EXACT)

    wrong = exact([0.2, 0.15, 0.1], Arm("oracle", "action"), "bayes_disagreement")
    says = "actions miss the Bayes action 1/4 of the time in every round"
    yield Claim("Theorem 3.3", says, listed(wrong), equal(wrong, 0.25))

    alphas = [0.05, 0.05, 0.1, 0.05]
    excess = exact(alphas, Arm("oracle", "prob"))
    says = "without distinct sums the risk still falls, but not by the closed form"
    yield Claim("App. C.1", says, listed(excess, ".6f"), (np.diff(excess) < 0).all() and excess[-1] > EXACT)
    error = distance_from_theorem_3_2(alphas, Arm("oracle", "history"))
    yield Claim("App. C.1", "the whole history restores the closed form", f"off by {error:.0e}", error < EXACT)

    alphas = [0.2, 0.1, 0.05, 0.03, 0.016, 0.007]  # the first weight is just short of all the others
    small_loss = 1 + np.sum(exact(alphas, Arm("oracle", "prob")) > 0.002)
    bayes_action = 1 + np.sum(exact(alphas, Arm("oracle", "prob"), "bayes_disagreement") > 0)
    says = "a small excess loss comes early, while the exact Bayes action can need all K rounds"
    measured = f"0.002 in round {small_loss}, and the action in round {bayes_action} of 6"
    yield Claim("App. C.1", says, measured, small_loss < bayes_action == 6)


def repair_theorems() -> Iterator[Claim]:
    alphas = [0.075, 0.2, 0.11]  # at c = 0.3 and λ = 0.5, two different forecasts give one report in round 2
    error = distance_from_theorem_3_2(alphas, Arm("oracle", "prob", 0.3, 0, calibrate="self"))
    yield Claim("§4", "self-calibration undoes c when λ = 0", f"off by {error:.0e}", error < EXACT, REBUILT)

    for distortion, warp in [("c and λ together", False), ("any invertible distortion, such as arcsinh of that", True)]:
        conv = distance_from_theorem_3_2(alphas, Arm("oracle", "prob", 0.3, 0.5, calibrate="conv"), warp)
        alone = distance_from_theorem_3_2(alphas, Arm("oracle", "prob", 0.3, 0.5, calibrate="self"), warp)
        measured = f"off by {conv:.0e}, where self-calibration is off by {alone:.4f}"
        yield Claim("§4", f"conversation calibration undoes {distortion}", measured, conv < EXACT < alone, REBUILT)


def snapping_theorems() -> Iterator[Claim]:
    def added_loss(c: float, anchoring: float) -> np.ndarray:
        return exact([0.2, 0.1], Arm("oracle", "prob", c, anchoring)) - exact([0.2, 0.1], Arm("oracle", "prob"))

    past = added_loss(0.3, 0.54)  # the threshold is at λ = 0.55
    short = added_loss(0.3, 0.56)
    balanced = added_loss(0.05, 0.95)
    says = "a trusting receiver decodes round 1"
    yield Claim("App. D", says, f"it adds {past[0]:.0e} at c = 0.3", equal(past[0], 0), REBUILT)
    says = "in round 2 it adds 2 α_2² once |c + λ − 1| α_1 > c α_2"
    measured = f"{past[1]:.4f} just past the threshold and {short[1]:.4f} just short of it, at α_2 = 0.1"
    yield Claim("App. D", says, measured, equal([past[1], short[1]], [2 * 0.1**2, 0]), REBUILT)
    says = "it never errs when c + λ = 1"
    yield Claim("App. D", says, f"it adds {balanced[1]:.0e} at c = 0.05", equal(balanced[1], 0), REBUILT)


def exact(alphas: Any, arm: Arm, key: str = "excess_loss", warp: bool = False) -> np.ndarray:
    """The oracle's curve, with one round for each weight."""
    return np.array([row[key] for row in theorems.oracle_rows(np.array(alphas), [arm], len(alphas), warp=warp)])


def distance_from_theorem_3_2(alphas: Any, arm: Arm, warp: bool = False) -> float:
    closed_form = [parity.excess_loss(alphas, k) for k in range(1, len(alphas) + 1)]
    return float(np.abs(exact(alphas, arm, warp=warp) - closed_form).max())


def equal(measured: Any, expected: Any) -> bool:
    return bool(np.all(np.abs(np.subtract(measured, expected)) < EXACT))


# Trained parity


def figure_3(found: list[Row]) -> Iterator[Claim]:
    curves = rows.curves(found)
    prob = curve(curves[Arm("gpt", "prob")], "excess_loss")
    theory = curve(curves[Arm("gpt", "prob")], "theory")
    action = curve(curves[Arm("gpt", "action")], "excess_loss")
    tolerance = 0.25 * theory + 0.0001

    says = "transformers that send probabilities follow the theory's curve (within 25% + 0.0001, on either side)"
    follows = (np.diff(prob) < 0).all() and (np.abs(prob - theory) <= tolerance).all()
    yield Claim("Figure 3", says, f"{listed(prob, '.5f')}, against {listed(theory, '.5f')}", follows)

    says = "those that send actions stall (between the theory's rounds 1 and 2)"
    stalls = ((action <= theory[0] + tolerance[0]) & (action >= theory[1] - tolerance[1])).all()
    yield Claim("Figure 3", says, listed(action, ".5f"), stalls)


def parity_departures(args: Namespace) -> list[str]:
    departures = ["our choice of weights"]
    if args.labels == "exact":
        departures.append("training on p* itself")
    if args.preset != "paper":
        departures.append("a smaller GPT")
    return departures


# Trained mazes


def generator(moves: np.ndarray) -> Claim:
    share = np.mean(moves < 2)
    return Claim("§5.1", "about 97% of the correct moves are down or right", f"{share:.1%}", abs(share - 0.97) < 0.015)


def maze_departures(args: Namespace) -> list[str]:
    departures = ["our bias formula and values of c and λ"]
    if args.encoding != "text":
        departures.append("our grid network in place of the paper's GPT")
    elif args.preset != "paper":
        departures.append("the paper's GPT at a smaller size, trained our way")
    if args.calibrator not in PAPER_CALIBRATOR:
        departures.append("our tuned calibrator in place of the paper's MLP")
    return departures


def resting_on(departures: Sequence[str], claims: Iterator[Claim]) -> list[Claim]:
    return [claim._replace(caveat=f"rests on departures: {'; '.join(departures)}") for claim in claims]


def curve(rounds: list[Row], key: str) -> np.ndarray:
    return np.array([row[key] for row in rounds])
