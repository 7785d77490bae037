"""Ours: the calibrators of a chat run are fitted once, and saved.

A calibrator's output goes into prompts. If a second fit moved one digit, those prompts would miss the reply cache,
and would be paid for again. So a run reuses a calibrator that was fitted on the same replies:

    by the same code         always
    by an earlier release    unless the user has edited the calibrator's code, so that an upgrade costs nothing
"""

from __future__ import annotations

import hashlib

import numpy as np

import calibrate
from experiments import arms, runs
from experiments.arms import Arm
from experiments.fingerprints import fingerprint

# The fingerprint of the calibrators' code as this release ships it. Any other fingerprint means that it was edited.
RELEASED_CODE = "78befc"


def running_code() -> str:
    code = fingerprint(arms.fit_calibrator)
    return code if code == RELEASED_CODE else f"edited-{code}"


class SavedCalibrators:
    """A file is named DATA.CODE.json, after the data and the code of its fit. Before 3.2, it was named DATA.json.

    The show command passes the `code` of a finished run, so that it gets the calibrators which that run used.
    """

    def __init__(self, out: str, kind: str, digits: int, code: str | None = None) -> None:
        self.folder = runs.home(out) / "calibrators"
        self.kind = kind
        self.digits = digits
        self.code = running_code() if code is None else code
        self.counts = {"calibrators": 0, "earlier_calibrators": 0}  # of those that were reused

    def calibrator(
        self, arm: Arm, seed: int, p: np.ndarray, y: np.ndarray, prev: np.ndarray | None
    ) -> calibrate._Round:
        data = self.name_of_data(arm, seed, p, y, prev)
        own = self.folder / f"{data}.{self.code}.json"
        usable = [own] if own.exists() else []
        if "edited" not in self.code:
            usable += sorted(path for path in self.folder.glob(f"{data}*.json") if "edited" not in path.name)
        if usable:
            path = usable[0]
            self.counts["calibrators"] += 1
            self.counts["earlier_calibrators"] += path != own
        else:
            path = self.folder / f"{data}.{running_code()}.json"
            self.folder.mkdir(exist_ok=True)
            calibrate.save(path, [arms.fit_calibrator(self.kind, seed, p, y, arm.calibrator_sees(prev))])
        return calibrate.load(path)[0]

    def name_of_data(self, arm: Arm, seed: int, *arrays: np.ndarray | None) -> str:
        """A hash of what was said, to the digits that a prompt shows. Stored files need this rule to stay as it is."""
        said = [x.round(self.digits).tolist() for x in arrays if x is not None]
        kind = {"paper": "plain", "tuned": "mlp"}[self.kind]
        return hashlib.sha256(repr([arm.calibrate, kind, seed, said]).encode()).hexdigest()[:12]
