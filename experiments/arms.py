"""The conditions of an experiment, and their scores.

The code calls a condition an arm. An arm says who speaks, what they send, and how their reports are biased and
repaired. A row of results.json holds the scores of one arm at one round, with one seed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np

import calibrate
import collabgap
from experiments.maze_sets import Mazes
from experiments.settings import InputError

Fitted = calibrate.MLP | calibrate.Calibrator
Row = dict[str, Any]
Results = dict[str, Any]  # what results.json holds

PROTOCOL_NAMES = {"prob": "probabilities", "action": "actions", "full": "full response"}
LEAST_LOSS = 0.02  # if a bias lowers success by less than this, the share that is won back is mostly noise


@dataclass(frozen=True)
class Arm:
    model: str
    protocol: str
    confidence: float = 1.0
    anchoring: float = 0.0
    round_to: int | None = None
    calibrate: str = "none"
    solo_of: str = ""  # if two different chat models talk, this says which of them plays alone: "alice" or "bob"
    raw: bool = False  # if true, the parity oracle's biased report is sent as it is, and not snapped as in App. D

    @staticmethod
    def of(row: Row) -> Arm:
        return Arm(**{field.name: row[field.name] for field in fields(Arm) if field.name in row})

    @property
    def biased(self) -> bool:
        return (self.confidence, self.anchoring) != (1, 0)

    @property
    def is_snapped(self) -> bool:
        return self.model == "oracle" and self.biased and self.calibrate == "none" and not self.raw

    @property
    def honest(self) -> Arm:
        return Arm(self.model, self.protocol, solo_of=self.solo_of)

    @property
    def uncalibrated(self) -> Arm:
        return replace(self, calibrate="none")

    def calibrator_sees(self, previous: Any) -> Any:
        """§4: conversation calibration sees the previous message, and self-calibration does not."""
        return previous if self.calibrate == "conv" else None

    def speaker(self, k: int, agents: Sequence[str]) -> str:
        """Name the round that follows k rounds, and its speaker. For example, k = 1 gives "2 Bob"."""
        return f"{k + 1} {self.solo_of.title() or agents[k % len(agents)]}"

    @property
    def slug(self) -> str:
        """The arm's name in file names, such as prob-c0.3-a0.5-conv."""
        parts = [self.protocol]
        if self.solo_of:
            parts.append(self.solo_of)
        if self.biased:
            parts.append(f"c{self.confidence:g}-a{self.anchoring:g}")
        if self.round_to:
            parts.append(f"d{self.round_to}")
        if self.calibrate != "none":
            parts.append(self.calibrate)
        return "-".join(parts)

    @property
    def name(self) -> str:
        name = PROTOCOL_NAMES.get(self.protocol, self.protocol)
        if self.solo_of:
            name += f" ({self.model})"
        if self.biased:
            name = f"c={self.confidence:g}, λ={self.anchoring:g}"
        if self.round_to:
            name = f"rounded to {10.0**-self.round_to:g}"
        if self.calibrate != "none":
            name += f" + {self.calibrate}"
        return name

    def __str__(self) -> str:
        name = self.name + ", snapped" * self.is_snapped + ", raw" * self.raw
        return f"oracle: {name}" if self.model == "oracle" else name


def list_arms(
    model: str,
    protocols: Sequence[str],
    confidences: Sequence[float],
    anchorings: Sequence[float],
    repairs: Sequence[str],
    decimals: Sequence[int] = (),
) -> list[Arm]:
    """List an honest arm for each protocol, and then each distortion of the probabilities with and without repairs."""
    arms = [Arm(model, protocol) for protocol in protocols]
    if "prob" in protocols:
        distorted = [Arm(model, "prob", c, anchoring) for c, anchoring in product(confidences, anchorings)]
        distorted += [Arm(model, "prob", round_to=count) for count in decimals]
        arms += [replace(arm, calibrate=repair) for arm in distorted for repair in ("none", *repairs)]
    return list(dict.fromkeys(arms))


def fit_calibrator(kind: str, seed: int, p: np.ndarray, y: np.ndarray, prev: Any) -> Any:
    """Fit the calibrator that --calibrator names."""
    calibrator = calibrate.MLP(seed) if kind == "paper" else calibrate.Calibrator(seed=seed)
    return calibrator.fit(p, y, prev)


def as_repair(calibrator: calibrate._Round, arm: Arm) -> collabgap.Retelling:
    return lambda p, previous: calibrator.predict(p, arm.calibrator_sees(previous))


def as_sent(speaker: collabgap.Speaker) -> collabgap.Speaker:
    """Replace the speaker's forecast with its message. The two differ only if you have edited PROTOCOLS["prob"]."""

    def speak(view: np.ndarray, received: np.ndarray | None) -> collabgap.Turn:
        _, message = speaker(view, received)
        return collabgap.Turn(message, message)

    return speak


def checked_message(turn: collabgap.Turn, protocol: str) -> np.ndarray:
    message = turn.message
    is_array = isinstance(message, np.ndarray) and message.shape == turn.forecast.shape
    if not is_array or not ((message >= 0) & (message <= 1.001)).all():
        raise InputError(
            f"a network cannot read the messages of --protocol {protocol}. "
            "Use a protocol that sends an array with a number from 0 to 1 for each action."
        )
    return message


def fit_calibrators(
    speakers: list[collabgap.Speaker], arm: Arm, views: list[np.ndarray], labels: np.ndarray, kind: str, seed: int
) -> list[Fitted]:
    """§4: fit a calibrator for each round, on conversations about these views."""
    calibrators = []

    def fit(reports: np.ndarray, previous: np.ndarray | None) -> collabgap.Retelling:
        calibrators.append(fit_calibrator(kind, seed, reports, labels, arm.calibrator_sees(previous)))
        return as_repair(calibrators[-1], arm)

    collabgap.calibrate_rounds(speakers, views, fit)
    return calibrators


def calibrated(
    speakers: list[collabgap.Speaker], arm: Arm, calibrators: Sequence[calibrate._Round]
) -> list[collabgap.Speaker]:
    """§4: pass each speaker's reports through the calibrator of its round."""
    rounds = zip(speakers, calibrators, strict=True)
    return [collabgap.reporting(speaker, as_repair(calibrator, arm)) for speaker, calibrator in rounds]


# Scores on mazes


class Talk(NamedTuple):
    """One arm's conversations. Both arrays have shape (rounds, rollouts, steps, 4), with NaN where nothing was said."""

    forecasts: np.ndarray
    messages: np.ndarray


Played = dict[Arm, Talk]
Calibrators = dict[Arm, Sequence[calibrate._Round]]  # one for each round of each arm that has a repair


def score(played: Played, mazes: Mazes) -> list[Row]:
    """Score success on all mazes, and the losses on the steps that every arm reached. Only chat models miss steps."""
    rows = []
    for arm, (forecasts, messages) in played.items():
        for k, forecast in enumerate(forecasts):
            success = mazes.success(forecast)
            all_arms = [talk.forecasts[k] for talk in played.values() if k < len(talk.forecasts)]
            reached = np.all([~np.isnan(other[:, :, 0]) for other in all_arms], 0)  # (rollouts, steps)
            row = asdict(arm) | {
                "round": k + 1,
                "success": success.mean(),
                "success_ci": mazes.interval(success),
                "scored_steps": int(reached.sum()),
            }
            if not np.isnan(forecast).any():  # this score needs every step, but a chat model stops at a wrong move
                row["success_sampled"] = mazes.success_sampled(forecast).mean()
            if reached.any():
                labels = np.broadcast_to(mazes.steps.move, reached.shape)[reached]
                previous = as_distribution(messages[k - 1][reached]) if k else None
                row |= losses(forecast[reached], labels, previous)
            rows.append(row)
    return rows


def as_distribution(message: np.ndarray) -> np.ndarray:
    """Scale each message to sum to 1, because a protocol need not do so. A message of all zeros becomes uniform."""
    weights = np.where(message.any(-1, keepdims=True), message, 1).astype(float)
    return weights / weights.sum(-1, keepdims=True)


def losses(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> Row:
    row: Row = {name: values.mean() for name, values in collabgap.scores(p, y).items()}
    row["calibration_loss"] = calibrate.calibration_loss(p, y, prev)
    row["calibration_floor"] = calibrate.calibration_floor(p, prev)

    # One reliability curve is for the action that the previous message favoured, and one is for the other actions.
    actions = np.arange(p.shape[1])
    is_correct = y[:, None] == actions  # (rows, actions)
    favoured = np.zeros(p.shape, bool) if prev is None else prev.argmax(1)[:, None] == actions
    parts = {"favoured": favoured, "other": ~favoured}
    row["reliability"] = {name: binned(p[part], is_correct[part]) for name, part in parts.items()}
    return row


def binned(forecast: np.ndarray, is_correct: np.ndarray) -> list[list[float]]:
    """Sort the forecasts into ten bins, and return [mean forecast, frequency, count] for each bin that is not empty."""
    bins = (forecast * 10).astype(int).clip(max=9)
    points = []
    for number in np.unique(bins):
        inside = bins == number
        means = [round(float(values[inside].mean()), 4) for values in (forecast, is_correct)]
        points.append([*means, int(inside.sum())])
    return points


def repair_pairs(arms: Collection[Arm]) -> list[tuple[Arm, Arm]]:
    """List the pairs of arms that differ only in their repair. The arm that should do better comes first."""
    pairs = [(a, b) for a, b in combinations(arms, 2) if a.uncalibrated == b.uncalibrated]
    return [(b, a) if a.calibrate == "none" or b.calibrate == "conv" else (a, b) for a, b in pairs]


def chat_figures(arms: Collection[Arm]) -> dict[str, tuple[Arm, Arm]]:
    """List the figures of §5.2 that these arms can show. Each compares calibrated probabilities with another arm."""
    model = max((arm.model for arm in arms), key=len)  # if two models talk, a solo arm names only one of them
    calibrated = Arm(model, "prob", calibrate="conv")
    rivals = {
        "Figure 7: calibration against the rare-action rule": Arm(model, "prob", calibrate="rare"),
        "Figure 8: calibration against sampling": Arm(model, "sampled"),
        "Figure 10: calibration against full responses": Arm(model, "full"),
    }
    return {title: (calibrated, rival) for title, rival in rivals.items() if calibrated in arms and rival in arms}


def differences(played: Played, mazes: Mazes, pairs: list[tuple[Arm, Arm]]) -> list[Row]:
    """For each pair of arms, compare the last round's success maze by maze."""
    rows = []
    for arm, other in pairs:
        gain = mazes.success(played[arm].forecasts[-1]) - mazes.success(played[other].forecasts[-1])
        rows.append({"arm": str(arm), "minus": str(other), "success": gain.mean(), "success_ci": mazes.interval(gain)})
    return rows


def won_back(played: Played, mazes: Mazes) -> list[Row]:
    """A distortion lowers the last round's success. Compute the share of that drop which each repair wins back."""
    success = {arm: mazes.success(talk.forecasts[-1]) for arm, talk in played.items()}
    rows = []
    for arm in played:
        loss = success[arm.honest] - success[arm.uncalibrated]  # (mazes,)
        gain = success[arm] - success[arm.uncalibrated]
        if arm.calibrate != "none" and loss.mean() > LEAST_LOSS:
            by_maze = share_won_back(gain, loss)
            rows.append(asdict(arm) | {"share": by_maze.mean(), "share_ci": mazes.interval(by_maze)})
    return rows


def share_won_back(gain: np.ndarray, loss: np.ndarray) -> np.ndarray:
    """Return a value for each maze. Their mean is mean gain / mean loss, and has the standard error of that ratio."""
    share = gain.mean() / loss.mean()
    influence = (gain - share * loss) / loss.mean()  # the delta method: how each maze moves the ratio
    return share + influence


# Several seeds


def curves(rows: list[Row]) -> dict[Arm, list[Row]]:
    """Group the rows by arm, with one row for each round. Several seeds are averaged."""
    grouped: dict[Arm, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        grouped[Arm.of(row)][row.get("round", 0)].append(row)
    return {arm: [averaged(seeds) for seeds in rounds.values()] for arm, rounds in grouped.items()}


def averaged(rows: list[Row]) -> Row:
    """Merge several seeds' rows into one row of means. The range over the seeds replaces each interval."""
    mean = dict(rows[0])
    for name, value in rows[0].items():
        if isinstance(value, float) and len(rows) > 1:
            values = [row[name] for row in rows if name in row]
            mean[f"{name}_ci"] = (min(values), max(values))
            if len(set(values)) > 1:
                mean[name] = float(np.mean(values))
    return mean


def headline(rows: list[Row]) -> Arm:
    """Choose the arm for the summary. Prefer conversation calibration, then anchoring, then the most harmful bias."""
    solved = {arm: curve[-1]["success"] for arm, curve in curves(rows).items()}

    def rank(arm: Arm) -> tuple[float, ...]:
        is_changed = arm != arm.honest
        damage = -solved.get(arm.uncalibrated, 0)
        return arm.calibrate == "conv", arm.calibrate != "none", is_changed, arm.anchoring != 0, damage

    return max(solved, key=rank)
