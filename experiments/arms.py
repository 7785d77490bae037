"""An arm is one way to hold the conversation: who speaks, by which protocol, with which bias and which repair."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

import numpy as np

import calibrate
import collabgap

PROTOCOL_NAMES = {"prob": "probabilities", "action": "actions", "full": "full response"}
REPAIRED = {"self": "self-calibrated", "conv": "conversation-calibrated", "rare": "the rare-action rule"}
PAPER_CALIBRATOR = ("paper", "plain")  # --calibrator has two words for the paper's MLP


@dataclass(frozen=True)
class Arm:
    model: str
    protocol: str
    confidence: float = 1.0
    anchoring: float = 0.0
    round_to: int | None = None
    calibrate: str = "none"
    solo_of: str = ""  # where two chat models talk, each also plays solo: as "alice" and as "bob"

    @staticmethod
    def of(row: dict[str, Any]) -> Arm:
        """The arm of a row of results.json."""
        return Arm(**{field.name: row[field.name] for field in fields(Arm) if field.name in row})

    @property
    def biased(self) -> bool:
        return (self.confidence, self.anchoring) != (1, 0)

    @property
    def honest(self) -> Arm:
        return Arm(self.model, self.protocol, solo_of=self.solo_of)

    @property
    def uncalibrated(self) -> Arm:
        return replace(self, calibrate="none")

    def calibrator_sees(self, previous: Any) -> Any:
        """§4: conversation calibration sees the previous message, and self-calibration does not."""
        return previous if self.calibrate == "conv" else None

    @property
    def slug(self) -> str:
        """For file names: prob-c0.3-a0.5-conv."""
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

    @property
    def in_words(self) -> str:
        """For legends: biased, then conversation-calibrated."""
        words = str(self.honest)
        if self.biased or self.round_to:
            words = "biased" if self.biased else "rounded"
            words = f"oracle: {words}" if self.model == "oracle" else words
        if self.calibrate != "none":
            words += f", then {REPAIRED[self.calibrate]}"
        return words

    def __str__(self) -> str:
        return f"oracle: {self.name}" if self.model == "oracle" else self.name


def list_arms(
    model: str,
    protocols: Sequence[str] = ("prob",),
    confidences: Sequence[float] = (1.0,),
    anchorings: Sequence[float] = (0.0,),
    repairs: Sequence[str] = (),
    decimals: Sequence[int] = (),
) -> list[Arm]:
    """Each protocol as it is. Then each distortion of the probabilities, without a repair and with each."""
    arms = [Arm(model, protocol) for protocol in protocols]
    if "prob" in protocols:
        distorted = [Arm(model, "prob", c, anchoring) for c, anchoring in product(confidences, anchorings)]
        distorted += [Arm(model, "prob", round_to=count) for count in decimals]
        arms += [replace(arm, calibrate=repair) for arm in distorted for repair in ("none", *repairs)]
    return list(dict.fromkeys(arms))


def with_protocol(speaker: collabgap.Speaker, protocol: str) -> collabgap.Speaker:
    if protocol == "action":
        return collabgap.sending_actions(speaker)
    if protocol == "history":
        return collabgap.sending_history(speaker)
    return speaker


def opening_once(speakers: list[collabgap.Speaker]) -> list[collabgap.Speaker]:
    """Round 1 hears nothing, so it says the same about a view in every arm. That is computed once."""
    said: dict[int, tuple[Any, Any]] = {}  # by the view's id. The view is held, so that its id stays its own.

    def speak(view: Any, received: None) -> Any:
        if id(view) not in said:
            said[id(view)] = view, speakers[0](view, received)
        return said[id(view)][1]

    return [speak, *speakers[1:]]


def fit_calibrator(
    name: str, seed: int, p: np.ndarray, y: np.ndarray, prev: Any
) -> calibrate.MLP | calibrate.Calibrator:
    """Fit the calibrator that --calibrator names."""
    if name in PAPER_CALIBRATOR:
        return calibrate.MLP(seed).fit(p, y, prev)
    return calibrate.Calibrator(seed=seed).fit(p, y, prev)


def as_repair(calibrator: calibrate.MLP | calibrate.Calibrator, arm: Arm) -> collabgap.Retelling:
    return lambda p, previous: calibrator.predict(p, arm.calibrator_sees(previous))


def calibrator_title(name: str) -> str:
    return "the paper's MLP" if name in PAPER_CALIBRATOR else "our tuned calibrator"
