"""What the maze experiments share: arms, sets of mazes, and the scores and tables of their conversations."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np

import calibrate
import collabgap
import maze
import report
from _settings import Settings

Row = dict[str, Any]  # of results.json: one arm at one round


@dataclass(frozen=True)
class Arm:
    """One way to hold the conversation."""

    model: str
    protocol: str
    confidence: float = 1.0
    anchoring: float = 0.0
    round_to: int | None = None
    calibrate: str = "none"

    @staticmethod
    def of(row: Row) -> Arm:
        return Arm(**{name: row[name] for name in Arm.__annotations__})

    @property
    def biased(self) -> bool:
        return (self.confidence, self.anchoring) != (1, 0)

    @property
    def honest(self) -> Arm:
        return Arm(self.model, self.protocol)

    @property
    def uncalibrated(self) -> Arm:
        return replace(self, calibrate="none")

    @property
    def slug(self) -> str:
        """For file names: prob-c0.3-a0.5-conv."""
        bias = f"c{self.confidence:g}-a{self.anchoring:g}" if self.biased else ""
        digits = f"d{self.round_to}" if self.round_to else ""
        return "-".join(part for part in (self.protocol, bias, digits, self.calibrate) if part not in ("", "none"))

    @property
    def name(self) -> str:
        if self.biased:
            name = f"c={self.confidence:g}, λ={self.anchoring:g}"
        elif self.round_to:
            name = f"rounded to {10.0**-self.round_to:g}"
        else:
            name = {"prob": "probabilities", "action": "actions", "full": "full response"}.get(
                self.protocol, self.protocol
            )
        return name if self.calibrate == "none" else f"{name} + {self.calibrate}"

    def __str__(self) -> str:
        return f"oracle: {self.name}" if self.model == "oracle" else self.name


def arms(s: Settings, model: str) -> list[Arm]:
    """Each protocol as it is; then each distortion of the probabilities, with and without each repair."""
    found = [Arm(model, protocol) for protocol in s.protocol]
    if "prob" in s.protocol:
        distorted = [Arm(model, "prob", *pair) for pair in product(s.confidence, s.anchoring)]
        distorted += [Arm(model, "prob", round_to=decimals) for decimals in s.round_to]
        found += [replace(arm, calibrate=repair) for arm in distorted for repair in ("none", *s.calibrate)]
    return list(dict.fromkeys(found))


def fit_calibrator(arm: Arm, s: Settings, p: np.ndarray, y: np.ndarray, prev: Any) -> calibrate.Calibrator:
    return calibrate.Calibrator(plain=s.calibrator == "plain", seed=s.seed).fit(p, y, shown(arm, prev))


def shown(arm: Arm, prev: Any) -> Any:
    """What the arm's calibrator sees of the previous message: self-calibration sees nothing."""
    return prev if arm.calibrate == "conv" else None


def repair(arm: Arm, calibrator: calibrate.Calibrator) -> collabgap.Retelling:
    return lambda p, prev: calibrator.predict(p, shown(arm, prev))


@dataclass(frozen=True)
class Mazes:
    walls: np.ndarray
    owner: np.ndarray
    agents: int
    splits: int = 0  # if not 0, maze i has deal number i mod splits

    @staticmethod
    def drawn(s: Settings, purpose: str, n: int, number: int = 0) -> Mazes:
        walls = maze.generate(n, s.size, s.wall_density, s.rng(purpose, number))
        return Mazes(walls, maze.deal(walls, s.agents, s.rng(f"{purpose} deal", number)), s.agents)

    @staticmethod
    def scored(s: Settings) -> Mazes:
        try:
            walls = maze.loads(Path(s.test_mazes).read_text("utf-8-sig"), s.size) if s.test_mazes else None
        except UnicodeError:
            raise ValueError(f"{s.test_mazes} is not UTF-8 text: save it as UTF-8") from None
        except ValueError as error:
            raise ValueError(f"{s.test_mazes}: {error}") from None
        walls = maze.generate(s.n_test, s.size, s.wall_density, s.rng("test")) if walls is None else walls
        owner = maze.deal(walls, s.agents, s.rng("test deal"))
        if "oracle" in s.model and s.command == "maze":  # it needs a whole table for each deal, so there are few
            return Mazes(walls, owner[np.arange(len(walls)) % s.splits], s.agents, s.splits)
        return Mazes(walls, owner, s.agents)

    @cached_property
    def steps(self) -> maze.Steps:
        return maze.solve(self.walls)

    @cached_property
    def views(self) -> list[np.ndarray]:
        return maze.views(self.walls, self.owner, self.steps, self.agents)

    @cached_property
    def whole_view(self) -> np.ndarray:
        return maze.views(self.walls, np.zeros_like(self.owner), self.steps, agents=1)[0]

    def success(self, forecast: np.ndarray) -> np.ndarray:
        """Each maze's success, averaged over rollouts. A step without a forecast is a failure."""
        wrong = np.eye(4)[(self.steps.move + 1) % 4]
        return np.mean([maze.success(np.where(np.isnan(f), wrong, f), self.steps) for f in forecast], 0)

    def interval(self, values: np.ndarray) -> tuple[float, float]:
        """For the mean of a value for each maze. Mazes that share a deal are resampled together."""
        deal = np.arange(len(values)) % (self.splits or len(values))
        return collabgap.interval(np.bincount(deal, values) / np.bincount(deal))


# An arm's forecasts have shape (rounds, rollouts, steps, 4), and are NaN where it gave none.
Played = dict[Arm, np.ndarray]


def score(played: Played, mazes: Mazes) -> list[Row]:
    """Success on all mazes, and the losses on the steps that every arm reached in that round."""
    rows = []
    for arm, forecasts in played.items():
        for k, forecast in enumerate(forecasts):
            success = mazes.success(forecast)
            shared = np.all([~np.isnan(other[k, :, :, 0]) for other in played.values() if k < len(other)], 0)
            row = asdict(arm) | {"round": k + 1, "success": success.mean(), "success_ci": mazes.interval(success)}
            row["scored_steps"] = int(shared.sum())
            if shared.any():
                y = np.broadcast_to(mazes.steps.move, shared.shape)[shared]
                row |= losses(forecast[shared], y, messages(arm, forecasts[k - 1][shared]) if k else None)
            rows.append(row)
    return rows


def messages(arm: Arm, forecast: np.ndarray) -> np.ndarray:
    return np.eye(4)[forecast.argmax(-1)] if arm.protocol == "action" else forecast


def losses(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> Row:
    row: Row = {name: values.mean() for name, values in collabgap.scores(p, y).items()}
    row["calibration_loss"] = calibrate.calibration_loss(p, y, prev)
    row["calibration_floor"] = calibrate.calibration_floor(p, prev)
    return row | {"reliability": _reliability(p, y, prev)}


def _reliability(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> dict[str, list[list[float]]]:
    """[mean forecast, frequency, count] in ten bins, for the actions that prev favoured and for the others."""
    right = y[:, None] == np.arange(p.shape[1])
    favoured = np.zeros_like(right) if prev is None else prev.argmax(1)[:, None] == np.arange(p.shape[1])
    curves = {}
    for name, part in (("favoured", favoured), ("other", ~favoured)):
        cell = (p[part] * 10).astype(int).clip(max=9)
        sums = zip(np.bincount(cell, p[part]), np.bincount(cell, right[part]), np.bincount(cell), strict=True)
        curves[name] = [[round(said / n, 4), round(true / n, 4), int(n)] for said, true, n in sums if n]
    return curves


def differences(played: Played, mazes: Mazes) -> list[Row]:
    """Paired differences in final success, between the repairs of one arm."""
    rows = []
    for a, b in combinations(played, 2):
        if a.uncalibrated == b.uncalibrated:
            a, b = (b, a) if a.calibrate == "none" or b.calibrate == "conv" else (a, b)
            gain = mazes.success(played[a][-1]) - mazes.success(played[b][-1])
            rows.append({"arm": str(a), "minus": str(b), "success": gain.mean(), "success_ci": mazes.interval(gain)})
    return rows


def by_arm(rows: list[Row]) -> dict[Arm, list[Row]]:
    grouped: dict[Arm, list[Row]] = {}
    for row in rows:
        grouped.setdefault(Arm.of(row), []).append(row)
    return grouped


def success_table(rows: list[Row]) -> str:
    lines: list[list[object]] = []
    for arm, rounds in by_arm(rows).items():
        for row in rounds:
            success = [report.estimate(row["success"], row["success_ci"]), report.bar(row["success"])]
            loss = f"{row['calibration_loss']:.3f} ({row['calibration_floor']:.3f})" if row["scored_steps"] else "-"
            lines.append([arm if row["round"] == 1 else "", row["round"], *success, loss])
        lines.append([])
    return report.table(["arm", "round", "success [90% CI]", "", "calibration loss (floor)"], lines)


def summary(rows: list[Row]) -> str:
    """The last round in one plain sentence: the first honest arm, actions, and the first repaired arm."""
    final = {arm: rounds[-1] for arm, rounds in by_arm(rows).items()}
    first = min(final, key=lambda arm: (arm.model == "oracle", arm.protocol != "prob"))
    solved = {arm: row["success"] for arm, row in final.items() if arm.model == first.model}
    who = "the oracle solves" if first.model == "oracle" else "the agents solve"
    clauses = [f"After round {final[first]['round']} {who} {solved[first]:.1%} of the mazes with {first.name}"]
    clauses += [f", {solved[arm]:.1%} with {arm.name}" for arm in solved if arm == arm.honest and arm != first]
    if changed := [arm for arm in solved if arm != arm.honest]:
        arm = max(changed, key=lambda arm: (arm.calibrate == "conv", arm.calibrate != "none", arm.biased))
        damaged, lost = solved[arm.uncalibrated], solved[arm.honest] - solved[arm.uncalibrated]
        if arm.uncalibrated != arm.honest:
            clauses.append(f", {damaged:.1%} with {'bias' if arm.biased else 'reports'} {arm.uncalibrated}")
        if arm != arm.uncalibrated:
            name = {"conv": "conversation calibration", "self": "self-calibration", "rare": "the rare-action rule"}
            whose = f" of {arm.honest.name}" if arm.uncalibrated == arm.honest else ""
            clauses.append(f", and {solved[arm]:.1%} after {name[arm.calibrate]}{whose}")
            if lost > 0.02:
                clauses.append(f", which wins back {(solved[arm] - damaged) / lost:.0%} of the loss")
    if first.model != "oracle" and (exact := final.get(replace(first, model="oracle"))):
        clauses.append(f"; the oracle solves {exact['success']:.1%} with {first.name}")
    return "".join(clauses) + "."


def bias_row(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> Row:
    bias = calibrate.estimate_bias(p, y, prev)
    return asdict(bias) | {"identified": bias.identified}


def bias_text(bias: Row) -> str:
    if not bias["identified"]:
        text = "the data cannot " + ("determine c" if bias["anchoring"] is None else "separate c from λ")
    else:
        text = f"c = {report.estimate(bias['confidence'], bias['confidence_ci'], '.2f')}"
        if bias["anchoring"] is not None:
            text += f", λ = {report.estimate(bias['anchoring'], bias['anchoring_ci'], '.2f')}"
    return f"{text}; warning: the reports look clipped, which pulls c toward 1" if bias["clipped"] else text
