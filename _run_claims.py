"""Every result of the paper that needs no chat model, each with a measurement and a computed verdict."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import _run_maze
import _run_parity
import maze
from _arms import Row
from _settings import Settings, settings

EXACT = 1e-12


class Claim(NamedTuple):
    place: str
    says: str
    measured: str
    holds: bool | np.bool


def run(s: Settings) -> dict[str, Any]:
    shared = s.pick("preset seed device out")
    parity = settings("parity", model=("gpt",), protocol=("prob", "action"), **shared)
    arms = dict(protocol=("prob", "action"), calibrate=("self", "conv"), anchoring=(0.0, 0.5))
    claims = [*theorems(), *bias_theorems(), *figure_3(_run_parity.run(parity)["rows"]), *generator(s)]
    claims += figures_4_and_5(_run_maze.run(settings("maze", **arms, **shared))["rows"])
    return {"rows": [claim._replace(holds=bool(claim.holds))._asdict() for claim in claims]}


def describe(s: Settings, results: dict[str, Any]) -> str:
    rows = results["rows"]
    lines = [
        f"{'holds  ' if r['holds'] else 'DIFFERS'}  {r['place']}: {r['says']}. Measured: {r['measured']}." for r in rows
    ]
    return "\n".join([*lines, "", f"{sum(r['holds'] for r in rows)} of {len(rows)} claims hold here."])


def _curve(rows: list[Row], key: str, **arm: Any) -> np.ndarray:
    return np.array([row[key] for row in rows if all(row[name] == value for name, value in arm.items())])


def _listed(values: np.ndarray, form: str = ".3f") -> str:
    return ", ".join(f"{value:{form}}" for value in values)


def _oracle(*alphas: float, **given: Any) -> list[Row]:
    return _run_parity.run(settings("parity", alphas=alphas, **given))["rows"]


def _error(rows: list[Row], **arm: Any) -> float:
    return float(np.abs(_curve(rows, "excess_loss", **arm) - _curve(rows, "theory", **arm)).max())


def theorems() -> Iterator[Claim]:
    rows = _run_parity.warm_up(settings("warmup", epsilon=0.05))["rows"]
    action, prob = _curve(rows, "accuracy", round=2)
    says = "Bob is right with probability 3/4 + ε after an action, and 1 after a probability"
    yield Claim("App. B", says, f"{action:.3f} and {prob:.3f} at ε = 0.05", max(abs(action - 0.8), 1 - prob) < EXACT)

    error = _error(_oracle(bits=10))
    yield Claim(
        "Theorem 3.2", "the excess loss after round k is Σ_{j>k} α_j²", f"off by {error:.0e} on 10 bits", error < EXACT
    )

    rows = _oracle(0.2, 0.15, 0.1, protocol=("action",))
    wrong = _curve(rows, "bayes_disagreement")
    yield Claim(
        "Theorem 3.3",
        "actions miss the Bayes action 1/4 of the time in every round",
        _listed(wrong),
        (wrong == 0.25).all(),
    )

    rows = _oracle(0.05, 0.05, 0.1, 0.05, protocol=("prob", "history"))
    excess, error = _curve(rows, "excess_loss", protocol="prob"), _error(rows, protocol="history")
    says = "without distinct sums the risk still falls, but not by the closed form"
    yield Claim("App. C.1", says, _listed(excess, ".6f"), (np.diff(excess) < 0).all() and excess[-1] > EXACT)
    yield Claim("App. C.1", "the whole history restores the closed form", f"off by {error:.0e}", error < EXACT)

    rows = _oracle(0.2, 0.1, 0.05, 0.03, 0.016, 0.007)  # the first weight is just short of all the others
    small, exact = (
        int((_curve(rows, key) > limit).sum()) + 1 for key, limit in (("excess_loss", 0.002), ("bayes_disagreement", 0))
    )
    says = "a small excess loss comes early, while the exact Bayes action can need all K rounds"
    yield Claim("App. C.1", says, f"0.002 in round {small}, and the action in round {exact} of 6", small < exact == 6)


def bias_theorems() -> Iterator[Claim]:
    alphas = (0.075, 0.2, 0.11)  # at c = 0.3 and λ = 0.5, two different forecasts give one report in round 2
    repairs: dict[str, Any] = {"calibrate": ("self", "conv"), "confidence": (0.3,)}
    error = _error(_oracle(*alphas, **repairs), calibrate="self")
    yield Claim("§4", "self-calibration undoes c when λ = 0", f"off by {error:.0e}", error < EXACT)

    for says, warp in (("c and λ together", False), ("any invertible distortion", True)):
        rows = _oracle(*alphas, **repairs, anchoring=(0.5,), warp=warp)
        error, left = (
            _error(rows, calibrate="conv"),
            _curve(rows, "excess_loss", calibrate="self")[1] - rows[1]["theory"],
        )
        measured = f"off by {error:.0e}{' under arcsinh' * warp}, where self-calibration adds {left:.4f}"
        yield Claim("§4", f"conversation calibration undoes {says}", measured, error < EXACT < left)

    def added(c: float, anchoring: float) -> np.ndarray:
        rows = _oracle(0.2, 0.1, confidence=(c,), anchoring=(anchoring,))
        return _curve(rows, "excess_loss", confidence=c) - _curve(rows, "excess_loss", confidence=1)

    below, above, balanced = added(0.3, 0.56), added(0.3, 0.54), added(0.05, 0.95)  # the threshold is λ = 0.55
    yield Claim(
        "App. D", "a trusting receiver decodes round 1", f"it adds {above[0]:.0e} at c = 0.3", abs(above[0]) < EXACT
    )
    says = "in round 2 it adds 2 α_2² once |c + λ − 1| α_1 > c α_2"
    measured = f"{above[1]:.4f} just past the threshold and {below[1]:.4f} just short of it, at α_2 = 0.1"
    yield Claim("App. D", says, measured, max(abs(above[1] - 2 * 0.1**2), abs(below[1])) < EXACT)
    yield Claim(
        "App. D", "it never errs when c + λ = 1", f"it adds {balanced[1]:.0e} at c = 0.05", abs(balanced[1]) < EXACT
    )


def figure_3(rows: list[Row]) -> Iterator[Claim]:
    prob, theory = (_curve(rows, key, protocol="prob") for key in ("excess_loss", "theory"))
    action = _curve(rows, "excess_loss", protocol="action")
    measured = f"{_listed(prob, '.5f')}, against {_listed(theory, '.5f')}"
    follows = (np.diff(prob) < 0).all() and (prob <= theory + 0.0002).all()
    yield Claim("Figure 3", "transformers that send probabilities follow the theory's curve", measured, follows)
    stalls = action[2:].min() > action[1] - 0.0002 and action.min() > 2 * prob[-1]
    yield Claim("Figure 3", "those that send actions stall", _listed(action, ".5f"), stalls)


def generator(s: Settings) -> Iterator[Claim]:
    share = np.mean(maze.solve(maze.generate(20_000, rng=s.rng("statistics"))).move < 2)
    yield Claim("§5.1", "about 97% of the correct moves are down or right", f"{share:.1%}", abs(share - 0.97) < 0.015)


def figures_4_and_5(rows: list[Row]) -> Iterator[Claim]:
    def curve(protocol: str = "prob", c: float = 1, anchoring: float = 0, repair: str = "none") -> np.ndarray:
        return _curve(rows, "success", protocol=protocol, confidence=c, anchoring=anchoring, calibrate=repair)

    honest, action = curve(), curve("action")
    low, high = _curve(rows, "success_ci", protocol="prob", confidence=1)[-1]
    noise = (high - low) / 2  # a change smaller than the honest arm's interval counts as none
    measured = f"{_listed(honest)}, each ± {noise:.3f}"
    yield Claim("§5.1", "with probabilities, success rises in every round", measured, (np.diff(honest) > noise).all())
    yield Claim("§5.1", "with actions it stalls after round 2", _listed(action), action[-1] - action[1] < 2 * noise)
    gap = (honest - action)[1:]
    yield Claim("§5.1", "probabilities beat actions from round 2 on", f"by {_listed(gap)}", (gap > 2 * noise).all())

    def won_back(anchoring: float, repair: str) -> float:
        biased = curve("prob", 0.3, anchoring)[-1]
        return (curve("prob", 0.3, anchoring, repair)[-1] - biased) / max(honest[-1] - biased, noise)

    for anchoring, bias in ((0, "c = 0.3 alone"), (0.5, "c = 0.3 and λ = 0.5")):
        biased, share = curve("prob", 0.3, anchoring), won_back(anchoring, "self")
        worse = (np.diff(biased) < noise).all() and biased[-1] < biased[0]
        yield Claim("Figures 4, 5", f"with {bias}, success gets worse over the rounds", _listed(biased), worse)
        says = f"with {bias}, self-calibration wins back a part of the loss (5% to 95%)"
        yield Claim("Figures 4, 5", says, f"{share:.0%}", 0.05 < share < 0.95)
    share = won_back(0.5, "conv")
    says = "with both biases, conversation calibration wins back nearly all (95% or more)"
    yield Claim("Figures 4, 5", says, f"{share:.0%}", share >= 0.95)
