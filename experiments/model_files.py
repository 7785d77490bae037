"""A trained network's file: its name, and its contents.

The name is roundK-HASH.npz. The first half of the hash is of the settings, and the second of the source code. So a
file is reused only by a run that would train the same network. The .npz archive's checksums catch damage.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import json
import os
import textwrap
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from experiments import printing
from experiments.settings import InputError, is_first_process

Tensors = dict[str, torch.Tensor]

FORMAT = 1
HALF = 6  # hexadecimal digits in each half of the hash


def name(k: int, settings: list[Any], sources: list[str]) -> str:
    halves = [hashlib.sha256(repr(part).encode()).hexdigest()[:HALF] for part in (settings, sources)]
    return f"round{k}-{''.join(halves)}.npz"


def source(code: Any) -> str:
    """The source of a module or a function, without its comments."""
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, TypeError, SyntaxError):  # a function that was typed at a prompt has none
        return ""


def checkpoint(path: Path) -> Path:
    return path.with_suffix(".partial.npz")


def explain_other_files(paths: list[Path]) -> None:
    """Before training: say why the files that lie beside these are not used."""
    folder = paths[0].parent
    k, path = next((k, path) for k, path in enumerate(paths, 1) if not path.exists())
    if checkpoint(path).exists():
        return
    if any(folder.glob(f"{path.stem[:-HALF]}*.npz")):
        printing.say(f"Training anew from round {k}: the source has changed since the models in {folder} were saved.")
    elif any(folder.glob(f"round{k}-*.npz")):
        printing.say(f"Training from round {k}: the models in {folder} have other settings, or another release's.")

    for k, path in enumerate(paths, 1):
        for found in sorted(folder.glob(f"round{k}-*.partial.npz")):
            if not path.exists() and found != checkpoint(path):
                wanted = ", ".join(file.name for file in [*paths[: k - 1], checkpoint(path)])
                printing.say(f"Found the checkpoint {found}. To go on from it, this run wants the names {wanted}.")


def write(path: Path, tensors: Tensors, header: dict[str, Any]) -> None:
    if not is_first_process():
        return
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{os.getpid()}.tmp")  # so that a killed run never leaves half a model
    try:
        with temporary.open("wb") as file:
            np.savez(file, header=json.dumps({"format": FORMAT} | header, default=np.ndarray.tolist), **arrays)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: Path) -> tuple[Tensors, dict[str, Any]]:
    if not path.exists():
        raise InputError(f"{path} is missing: put the run's models back, or run its experiment again")
    try:
        with path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
        header = json.loads(str(arrays.pop("header")))
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError):
        raise InputError(f"{path} is damaged: delete it, and that round will be trained again") from None
    if header["format"] != FORMAT:
        raise InputError(f"{path} has format {header['format']}: upgrade collabgap, or choose another --out")
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, header
