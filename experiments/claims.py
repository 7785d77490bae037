"""Ours: measure each result of the paper that needs no chat model, and compute a verdict on it.

docs/results.md lists the rules for the verdicts.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

import maze
import parity
from experiments import arms, chained_parity, maze_settings, mazes, printing, runs
from experiments.arms import Arm, Results, Row
from experiments.settings import (
    FILES,
    calibrator_setting,
    device_setting,
    models_setting,
    seed_setting,
    setting,
    stream,
)

EXACT = 1e-12
DEPENDS = "depends on c and λ"
REBUILT = "only confirms a formula that we rebuilt from these results"


@dataclass(frozen=True)
class Settings:
    preset: str = "faithful"  # the maze and parity experiments both use this preset
    calibrator: str = calibrator_setting("paper", needs=None)
    seed: tuple[int, ...] = seed_setting()
    device: str = device_setting()
    models: str = models_setting()
    out: str = setting("The folder for the results and the models.", "runs/claims", group=FILES, metavar="FOLDER")

    def checked(self) -> Self:
        return self

    def experiment(self, presets: dict[str, Any], **changes: Any) -> Any:
        """Return the settings of the maze or parity experiment, with both protocols."""
        preset = replace(presets[self.preset], seed=self.seed, device=self.device, models=self.models, out=self.out)
        return replace(preset, preset=self.preset, protocol=("prob", "action"), **changes).checked()


PRESETS = {
    name: Settings(name, device=maze_settings.PRESETS[name].device) for name in ("faithful", "paper", "laptop", "smoke")
}


class Effect(NamedTuple):
    """The size of an effect, with its 90% interval."""

    size: float
    low: float
    high: float

    def shown(self, form: str = "+.4f") -> str:
        return printing.estimate(self.size, (self.low, self.high), form)


class Claim(NamedTuple):
    place: str
    says: str
    measured: str
    holds: bool | np.bool
    caveat: str = ""
    depends: bool = False  # true if the claim holds at only one of the two strengths of the bias
    effects: Sequence[Effect] = ()

    @property
    def verdict(self) -> str:
        if self.depends:
            return DEPENDS
        return "holds" if self.holds else "differs"

    def row(self) -> dict[str, Any]:
        """Return the claim as a row of results.json."""
        row = {name: getattr(self, name) for name in ("place", "says", "measured", "caveat", "verdict", "effects")}
        return row | {"holds": bool(self.holds)}


def run(settings: Settings, folder: Path) -> Results:
    theorem_claims = [*warm_up(), *chained_parity_theorems(), *repair_theorems(), *snapping_theorems()]
    rows = [claim.row() | {"group": "Exact theorems"} for claim in theorem_claims]

    parity_settings = settings.experiment(chained_parity.PRESETS, model=("gpt",))
    parity_results = chained_parity.run(parity_settings)
    parity_claims = resting_on(parity_departures(parity_settings), figure_3(parity_results["rows"]))
    rows += [claim.row() | {"group": "Trained parity"} for claim in parity_claims]

    moves = maze.solve(maze.generate(20_000, rng=stream(settings.seed[0], "statistics"))).move
    rows.append(generator(moves).row() | {"group": "Trained mazes"})
    on_mazes = settings.experiment(maze_settings.PRESETS, calibrator=settings.calibrator)
    maze_results, by_argmax, by_sampling = play_mazes(on_mazes)
    judged = resting_on(maze_departures(on_mazes), maze_claims(by_argmax))
    for claim, if_sampled in zip(judged, maze_claims(by_sampling), strict=True):
        sampled = {"verdict_sampled": if_sampled.verdict, "measured_sampled": if_sampled.measured}
        rows.append(claim.row() | sampled | {"group": "Trained mazes"})
    models = parity_results["models"] + maze_results["models"]
    return {"rows": rows, "maze_rows": maze_results["rows"], "models": models}


def describe(settings: Settings, results: Results) -> str:
    caveats = list(dict.fromkeys(row["caveat"] for row in results["rows"] if row["caveat"]))
    network = printing.NETWORK_NAMES[maze_settings.PRESETS[settings.preset].encoding]
    lines = [
        f"Results for the preset {settings.preset}, {printing.seeds_in_words(settings.seed)}. "
        f"The mazes are played by {network}.",
        "Each line gives our verdict, the paper's claim, and our measurement. A mark such as [1] refers to a note.",
        "Ranges in brackets are 90% intervals. Rounds and conditions are compared maze by maze.",
    ]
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
    rows = chained_parity.run_warm_up(chained_parity.WarmUp(epsilon=0.05))["rows"]
    action, prob = [row["accuracy"] for row in rows if row["round"] == 2]
    says = "Bob is right with probability 3/4 + ε after an action, and 1 after a probability"
    yield Claim("App. B", says, f"{action:.3f} and {prob:.3f} at ε = 0.05", equal([action, prob], [0.8, 1]))


def chained_parity_theorems() -> Iterator[Claim]:
    error = distance_from_theorem_3_2(parity.halving(10), Arm("oracle", "prob"))
    says = "the excess loss after round k is Σ_{j>k} α_j²"
    yield Claim("Theorem 3.2", says, f"the largest error on 10 bits is {error:.0e}", error < EXACT)

    wrong = exact([0.2, 0.15, 0.1], Arm("oracle", "action"), "bayes_disagreement")
    says = "agents that send actions miss the Bayes action 1/4 of the time in every round"
    yield Claim("Theorem 3.3", says, listed(wrong), equal(wrong, 0.25))

    alphas = [0.05, 0.05, 0.1, 0.05]
    excess = exact(alphas, Arm("oracle", "prob"))
    says = "if Assumption 3.1 fails, the excess loss still falls, but it does not follow the closed form"
    yield Claim("App. C.1", says, listed(excess, ".6f"), (np.diff(excess) < 0).all() and excess[-1] > EXACT)
    error = distance_from_theorem_3_2(alphas, Arm("oracle", "history"))
    says = "sending the whole history of messages restores the closed form"
    yield Claim("App. C.1", says, f"the largest error is {error:.0e}", error < EXACT)

    alphas = [0.2, 0.1, 0.05, 0.03, 0.016, 0.007]  # the first weight is just below the sum of the others
    small_loss = 1 + np.sum(exact(alphas, Arm("oracle", "prob")) > 0.002)
    bayes_action = 1 + np.sum(exact(alphas, Arm("oracle", "prob"), "bayes_disagreement") > 0)
    says = "the excess loss gets small early, but finding the exact Bayes action can take all K rounds"
    measured = f"the loss reaches 0.002 in round {small_loss}, and the action is found in round {bayes_action} of 6"
    yield Claim("App. C.1", says, measured, small_loss < bayes_action == 6)


def repair_theorems() -> Iterator[Claim]:
    alphas = [0.075, 0.2, 0.11]  # at c = 0.3 and λ = 0.5, two different forecasts give one report in round 2
    error = distance_from_theorem_3_2(alphas, Arm("oracle", "prob", 0.3, 0, calibrate="self"))
    says = "self-calibration undoes the confidence bias c when the anchoring λ is 0"
    yield Claim("§4", says, f"the largest error is {error:.0e}", error < EXACT, REBUILT)

    for distortion, warp in [("c and λ together", False), ("any invertible distortion, such as arcsinh", True)]:
        conv = distance_from_theorem_3_2(alphas, Arm("oracle", "prob", 0.3, 0.5, calibrate="conv"), warp)
        alone = distance_from_theorem_3_2(alphas, Arm("oracle", "prob", 0.3, 0.5, calibrate="self"), warp)
        measured = f"the largest error is {conv:.0e}, against {alone:.4f} for self-calibration"
        yield Claim("§4", f"conversation calibration undoes {distortion}", measured, conv < EXACT < alone, REBUILT)


def snapping_theorems() -> Iterator[Claim]:
    def added_loss(c: float, anchoring: float) -> np.ndarray:
        return exact([0.2, 0.1], Arm("oracle", "prob", c, anchoring)) - exact([0.2, 0.1], Arm("oracle", "prob"))

    past = added_loss(0.3, 0.54)  # the threshold is at λ = 0.55
    short = added_loss(0.3, 0.56)
    balanced = added_loss(0.05, 0.95)
    says = "a receiver that trusts a biased report still decodes round 1 correctly"
    yield Claim("App. D", says, f"the added loss is {past[0]:.0e} at c = 0.3", equal(past[0], 0), REBUILT)
    says = "in round 2, that receiver adds 2 α_2² to the loss once |c + λ − 1| α_1 > c α_2"
    measured = f"{past[1]:.4f} just past the threshold and {short[1]:.4f} just short of it, at α_2 = 0.1"
    yield Claim("App. D", says, measured, equal([past[1], short[1]], [2 * 0.1**2, 0]), REBUILT)
    says = "that receiver never decodes wrongly when c + λ = 1"
    yield Claim("App. D", says, f"the added loss is {balanced[1]:.0e} at c = 0.05", equal(balanced[1], 0), REBUILT)


def exact(alphas: Any, arm: Arm, key: str = "excess_loss", warp: bool = False) -> np.ndarray:
    """Return the oracle's score after each round, with one round for each weight."""
    settings = replace(chained_parity.LAPTOP, alphas=tuple(alphas), rounds=len(alphas), warp=warp)
    return curve(chained_parity.oracle_results(settings, [arm])["rows"], key)


def distance_from_theorem_3_2(alphas: Any, arm: Arm, warp: bool = False) -> float:
    closed_form = [parity.excess_loss(alphas, k) for k in range(1, len(alphas) + 1)]
    return float(np.abs(exact(alphas, arm, warp=warp) - closed_form).max())


def equal(measured: Any, expected: Any) -> bool:
    return bool(np.all(np.abs(np.subtract(measured, expected)) < EXACT))


# Trained parity


def figure_3(found: list[Row]) -> Iterator[Claim]:
    curves = arms.curves(found)
    prob = curve(curves[Arm("gpt", "prob")], "excess_loss")
    theory = curve(curves[Arm("gpt", "prob")], "theory")
    action = curve(curves[Arm("gpt", "action")], "excess_loss")
    tolerance = 0.25 * theory + 0.0001

    says = "transformers that send probabilities follow the theory's curve (within 25% + 0.0001, on either side)"
    follows = (np.diff(prob) < 0).all() and (np.abs(prob - theory) <= tolerance).all()
    yield Claim("Figure 3", says, f"{listed(prob, '.5f')}, against {listed(theory, '.5f')}", follows)

    says = "transformers that send actions stall (their loss stays between the theory's for rounds 1 and 2)"
    stalls = ((action <= theory[0] + tolerance[0]) & (action >= theory[1] - tolerance[1])).all()
    yield Claim("Figure 3", says, listed(action, ".5f"), stalls)


def parity_departures(settings: chained_parity.Settings) -> list[str]:
    departures = ["our choice of weights"]
    if settings.labels == "exact":
        departures.append("training on p* itself")
    if settings.preset != "paper":
        departures.append("a smaller GPT")
    return departures


# Trained mazes. A claim that success rises, falls or is higher holds only if the whole interval is on that side of 0.
# A claim about a share is judged by the estimate alone. All rounds and arms are scored on the same mazes, so they are
# compared maze by maze.

Success = dict[Arm, np.ndarray]  # each arm's (rounds, seeds, mazes)

# Success stalls if it changes by at most this much after round 2. We do not use a significance test here, because with
# enough mazes even a tiny change would be significant.
STALL = 0.02
HONEST = Arm("gpt", "prob")
ACTIONS = Arm("gpt", "action")
# The paper's c and λ are not known to us, so each claim about bias is judged with a strong bias and a mild one.
C_ALONE = [Arm("gpt", "prob", 0.3, 0.0), Arm("gpt", "prob", 0.7, 0.0)]
BOTH_BIASES = [Arm("gpt", "prob", 0.3, 0.5), Arm("gpt", "prob", 0.7, 0.2)]
ARMS = [
    HONEST,
    ACTIONS,
    *(replace(arm, calibrate=repair) for arm in C_ALONE for repair in ("none", "self")),
    *(replace(arm, calibrate=repair) for arm in BOTH_BIASES for repair in ("none", "self", "conv")),
]


T90 = [6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833]  # Student's t for 2, 3, ..., 10 or more seeds


def play_mazes(settings: maze_settings.Settings) -> tuple[Results, Success, Success]:
    """Return the arms' rows, each maze's success with the most likely moves, and its success with sampled moves."""
    by_argmax = defaultdict(list)
    by_sampling = defaultdict(list)

    def play(seed: int) -> Results:
        test = mazes.test_set(settings, seed)
        agents, models = mazes.trained_agents(settings, seed)
        calibrators = mazes.fit_calibrators(settings, seed, ARMS, agents)
        played = mazes.play(settings, ARMS, agents, calibrators, test)
        for arm, talk in played.items():
            by_argmax[arm].append([test.success(forecast) for forecast in talk.forecasts])
            by_sampling[arm].append([test.success_sampled(forecast) for forecast in talk.forecasts])
        return {"rows": arms.score(played, test), "models": models}

    def by_round(success: dict[Arm, list[Any]]) -> Success:
        return {arm: np.stack(seeds, axis=1) for arm, seeds in success.items()}  # (rounds, seeds, mazes)

    return runs.over_seeds(settings.seed, play), by_round(by_argmax), by_round(by_sampling)


def generator(moves: np.ndarray) -> Claim:
    share = np.mean(moves < 2)
    return Claim("§5.1", "about 97% of the correct moves are down or right", f"{share:.1%}", abs(share - 0.97) < 0.015)


class Finding(NamedTuple):
    holds: bool
    measured: str
    effects: list[Effect]


def maze_claims(success: Success) -> Iterator[Claim]:
    honest = success[HONEST]
    actions = success[ACTIONS]

    gains = [effect(gain) for gain in np.diff(honest, axis=0)]
    says = "with probabilities, success rises in every round"
    measured = f"{by_round(honest)}, with gains of {shown(gains)}"
    yield Claim("§5.1", says, measured, all(gain.low > 0 for gain in gains), effects=gains)

    changes = [effect(later - actions[1]) for later in actions[2:]]
    says = f"with actions, success stalls (it stays within {STALL} of round 2)"
    measured = f"{by_round(actions)}, with changes since round 2 of {shown(changes)}"
    yield Claim("§5.1", says, measured, all(abs(change.size) <= STALL for change in changes), effects=changes)

    gaps = [effect(gap) for gap in (honest - actions)[1:]]
    says = "probabilities beat actions from round 2 on"
    yield Claim("§5.1", says, f"they lead by {shown(gaps)}", all(gap.low > 0 for gap in gaps), effects=gaps)

    for name, sizes in ("c alone", C_ALONE), ("c and λ", BOTH_BIASES):
        says = f"with {name}, success gets worse from round 2 on"
        yield at_both_sizes(says, sizes, lambda arm: falls(success[arm]))
        says = f"with {name}, self-calibration wins back a part of the drop in success (5% to 95%)"
        yield at_both_sizes(says, sizes, lambda arm: wins_back(success, arm, "self", least=0.05, most=0.95))
    says = "with c and λ, conversation calibration wins back nearly all of the drop (95% or more)"
    yield at_both_sizes(says, BOTH_BIASES, lambda arm: wins_back(success, arm, "conv", least=0.95, most=np.inf))


def at_both_sizes(says: str, sizes: list[Arm], judge: Callable[[Arm], Finding]) -> Claim:
    strong, mild = map(judge, sizes)
    measured = f"at {sizes[0]}: {strong.measured}; at {sizes[1]}: {mild.measured}"
    holds = strong.holds and mild.holds
    depends = strong.holds != mild.holds
    return Claim("Figures 4, 5", says, measured, holds, depends=depends, effects=strong.effects + mild.effects)


def falls(success: np.ndarray) -> Finding:
    """Judge whether success falls after round 2, the first to use both views. A bias cannot change round 1's move."""
    change = effect(success[-1] - success[1])
    some_round_rises = any(effect(gain).low > 0 for gain in np.diff(success[1:], axis=0))
    measured = f"{by_round(success)}, a change since round 2 of {change.shown()}"
    return Finding(change.high < 0 and not some_round_rises, measured, [change])


def wins_back(success: Success, biased: Arm, repair: str, least: float, most: float) -> Finding:
    repaired = success[replace(biased, calibrate=repair)]
    last = success[biased][-1]
    loss = success[HONEST][-1] - last
    if loss.mean() <= arms.LEAST_LOSS:
        return Finding(False, f"{by_round(repaired)}, but the bias did too little harm to measure a repair", [])
    share = effect(arms.share_won_back(repaired[-1] - last, loss))
    return Finding(least <= share.size < most, f"{by_round(repaired)}, which wins back {share.shown('.1%')}", [share])


def by_round(success: np.ndarray) -> str:
    return listed(success.mean((1, 2)))


def shown(found: list[Effect]) -> str:
    return ", ".join(effect.shown() for effect in found)


def effect(values: np.ndarray) -> Effect:
    """Average the values (seeds, mazes). The interval is taken over mazes or over seeds, whichever is wider."""
    margin = 1.645 * values.std() / np.sqrt(values.size)
    if (seeds := len(values)) > 1:
        seeds_margin = T90[min(seeds, 10) - 2] * values.mean(1).std(ddof=1) / np.sqrt(seeds)
        margin = max(margin, seeds_margin)
    size = values.mean()
    return Effect(float(size), float(size - margin), float(size + margin))


def maze_departures(settings: maze_settings.Settings) -> list[str]:
    departures = ["our bias formula and values of c and λ"]
    if settings.encoding != "text":
        departures.append("our grid network in place of the paper's GPT")
    elif settings.preset != "paper":
        departures.append("a smaller GPT, with our own input text, token window and training method")
    if settings.calibrator != "paper":
        departures.append("our tuned calibrator in place of the paper's MLP")
    return departures


def resting_on(departures: Sequence[str], claims: Iterator[Claim]) -> list[Claim]:
    return [
        claim._replace(caveat=f"relies on these departures from the paper: {'; '.join(departures)}") for claim in claims
    ]


def curve(rounds: list[Row], key: str) -> np.ndarray:
    return np.array([row[key] for row in rounds])


def listed(values: np.ndarray, form: str = ".3f") -> str:
    return ", ".join(f"{value:{form}}" for value in values)
