"""Ours: one claim of the paper, with a measurement and a verdict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from experiments.effects import Effect

DEPENDS = "depends on c and λ"


class Claim(NamedTuple):
    place: str
    says: str
    measured: str
    holds: bool | np.bool
    caveat: str = ""
    depends: bool = False  # it holds at one size of the bias, and not at the other
    effects: Sequence[Effect] = ()

    @property
    def verdict(self) -> str:
        if self.depends:
            return DEPENDS
        return "holds" if self.holds else "differs"

    def row(self) -> dict[str, Any]:
        """For results.json."""
        row = {name: getattr(self, name) for name in ("place", "says", "measured", "caveat", "verdict", "effects")}
        return row | {"holds": bool(self.holds)}


def listed(values: np.ndarray, form: str = ".3f") -> str:
    return ", ".join(f"{value:{form}}" for value in values)
