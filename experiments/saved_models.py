"""A round's weights and checkpoint on disk, found again by the settings that shaped them.

A file is an .npz archive: its checksums catch damage, and nothing is unpickled. Its header holds the settings,
and the network's logits on a few examples. If today's code gives other logits, the code has changed.
"""

from __future__ import annotations

import hashlib
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from experiments import configs, folders, output
from report import InputError

FORMAT = 1

Tensors = dict[str, torch.Tensor]


def without_legacy_values(settings: dict[str, Any]) -> dict[str, Any]:
    """A newer setting joins a file's name only where it differs from the legacy value, so older files keep theirs."""
    legacy = configs.legacy_values(settings.get("encoding"))
    return {name: value for name, value in settings.items() if (name, value) not in legacy.items()}


class Probe(NamedTuple):
    """A few examples, as a speaker gets them."""

    view: np.ndarray
    received: np.ndarray | None

    @staticmethod
    def first_rows(view: Any, received: Any) -> Probe:
        if received is not None:
            received = np.array(received[:8], np.float32)
        return Probe(np.array(view[:8], np.int8), received)


@dataclass(frozen=True)
class ModelFile:
    folder: Path
    settings: dict[str, Any]
    logits: Callable[[Tensors, Probe], np.ndarray]  # of a network with these weights, by today's code

    @property
    def path(self) -> Path:
        name = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:12]
        return self.folder / f"round{self.settings['round']}-{name}.npz"

    @property
    def checkpoint(self) -> Path:
        return self.path.with_suffix(".partial.npz")

    def exists(self) -> bool:
        return self.path.exists()

    def save(self, weights: Tensors, probe: Probe) -> None:
        if output.is_first_process():
            self._write(self.path, weights, probe)
            self.checkpoint.unlink(missing_ok=True)

    def save_checkpoint(self, state: Tensors, probe: Probe) -> None:
        if output.is_first_process():
            self._write(self.checkpoint, state, probe)

    def load(self, expected: Tensors) -> tuple[Tensors, bool]:
        """Weights with the names and shapes of `expected`, and whether the file had a probe to check them by."""
        return self._read(self.path, expected)

    def load_checkpoint(self, expected: Tensors) -> Tensors:
        state, _ = self._read(self.checkpoint, expected)
        return state

    def _write(self, path: Path, tensors: Tensors, probe: Probe) -> None:
        logits = self.logits(_weights_in(tensors), probe)
        header = {"format": FORMAT, "settings": self.settings, "probe": probe, "logits": logits}
        arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
        self.folder.mkdir(parents=True, exist_ok=True)
        with folders.drafting(path) as draft, draft.open("wb") as file:  # a killed run never leaves half a model
            np.savez(file, header=json.dumps(header, default=np.ndarray.tolist), **arrays)

    def _read(self, path: Path, expected: Tensors) -> tuple[Tensors, bool]:
        way_out = "delete it, and that round will be trained again"
        try:
            with path.open("rb") as file:
                arrays = dict(np.lib.npyio.NpzFile(file))
            header = json.loads(str(arrays.pop("header")))
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError):
            raise InputError(f"{path} is damaged: {way_out}") from None
        if header["format"] != FORMAT:
            raise InputError(f"{path} has format {header['format']}: upgrade collabgap, or choose another --out")
        if header["settings"] != self.settings:
            raise InputError(f"{path} was trained with other settings: {way_out}")
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if not self._suits_the_code(_weights_in(tensors), expected, header):
            raise InputError(
                f"the network's code has changed since {path} was trained: "
                f"delete {self.folder} to train again, or keep it and choose another --out"
            )
        return tensors, "probe" in header

    def _suits_the_code(self, weights: Tensors, expected: Tensors, header: dict[str, Any]) -> bool:
        if _shapes(weights) != _shapes(expected):
            return False
        if "probe" not in header:
            return True
        logits = self.logits(weights, Probe.first_rows(*header["probe"]))
        return np.allclose(logits, header["logits"], rtol=1e-4, atol=1e-3, equal_nan=True)


def _weights_in(tensors: Tensors) -> Tensors:
    """A checkpoint holds the weights under model/, beside the optimisers' state."""
    if "done" not in tensors:
        return tensors
    return {name.removeprefix("model/"): value for name, value in tensors.items() if name.startswith("model/")}


def _shapes(weights: Tensors) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}
