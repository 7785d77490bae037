"""Arrays kept on disk between runs: trained models and checkpoints, each found again by its settings."""

from __future__ import annotations

import hashlib
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1


def name(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


def save(path: Path, settings: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Replace the file in one step, so that a killed run never leaves half of one."""
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    with draft.open("wb") as file:
        np.savez(file, header=json.dumps({"format": FORMAT, "settings": settings}), **arrays)
    draft.replace(path)


def load(path: Path, settings: dict[str, Any]) -> dict[str, np.ndarray]:
    """The archive's checksums catch damage, and nothing is unpickled."""
    try:
        with path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
        header = json.loads(str(arrays.pop("header")))
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError):
        raise ValueError(f"{path} is damaged: delete it, and that round will be trained again") from None
    if header["format"] != FORMAT:
        raise ValueError(f"{path} has format {header['format']}: upgrade collabgap, or choose another --out")
    if header["settings"] != settings:
        raise ValueError(f"{path} was trained with other settings: delete it, and that round will be trained again")
    return arrays
