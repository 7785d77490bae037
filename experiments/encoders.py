"""How a network reads a view and a message: as text for the paper's GPT, or as cells and numbers for our grid network.

Views, messages, labels and forecasts have one row for each decision. An encoder turns these rows into a network's
examples, and turns the network's output back into rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import gpt
import maze

Network = gpt.CausalGPT | gpt.GridNet

BLOCK = 65_536  # the most rows that we write as text at once


@dataclass(frozen=True)
class TextEncoder:
    """§5.1: each row becomes one example, which is a sequence of tokens."""

    config: gpt.Config
    text: Callable[[np.ndarray, Any], np.ndarray]  # (view, received) -> tokens (rows, T)

    def network(self) -> Network:
        return gpt.CausalGPT(self.config)

    def examples(self, view: np.ndarray, received: Any, labels: np.ndarray) -> gpt.Examples:
        tokens = torch.from_numpy(self.tokens(view, received))
        return gpt.Examples((tokens,), torch.from_numpy(labels), weight=torch.ones(len(labels)))

    def forecast(self, model: Network, view: np.ndarray, received: Any) -> np.ndarray:
        return model.forecast(self.tokens(view, received)).numpy()

    def logits(self, model: Network, view: np.ndarray, received: Any) -> np.ndarray:
        return model(torch.from_numpy(self.text(view, received))).detach().numpy()

    def sum_by_example(self, view: np.ndarray, values: np.ndarray) -> torch.Tensor:
        """Sum the rows' values within each example. Here an example is one row, so the values stay as they are."""
        return torch.from_numpy(values)

    def tokens(self, view: np.ndarray, received: Any) -> np.ndarray:
        """Return text(view, received). A large set is written in blocks, which keeps the temporary arrays small."""
        has_wrong_length = received is not None and len(received) != len(view)  # text() then raises the error
        if len(view) <= BLOCK or has_wrong_length:
            return self.text(view, received)

        def block(rows: slice) -> np.ndarray:
            return self.text(view[rows], None if received is None else received[rows])

        first = block(slice(1))
        tokens = np.empty((len(view), first.shape[1]), first.dtype)
        for start in range(0, len(view), BLOCK):
            rows = slice(start, start + BLOCK)
            tokens[rows] = block(rows)
        return tokens


# Ours: the grid network


@dataclass(frozen=True)
class GridEncoder:
    """Each maze becomes one example, which holds its cells and Q slots for its steps. Unused slots are padding."""

    config: gpt.Config

    def network(self) -> Network:
        return gpt.GridNet(self.config)

    def examples(self, view: np.ndarray, received: Any, labels: np.ndarray) -> gpt.Examples:
        inputs, rows = self.inputs(view, received)
        weight = torch.from_numpy(rows >= 0).float()  # padding does not count in the loss
        return gpt.Examples(inputs, torch.from_numpy(labels[rows]), weight)

    def forecast(self, model: Network, view: np.ndarray, received: Any) -> np.ndarray:
        inputs, rows = self.inputs(view, received)
        return model.forecast(*inputs).numpy()[rows >= 0]

    def logits(self, model: Network, view: np.ndarray, received: Any) -> np.ndarray:
        inputs, rows = self.inputs(view, received)
        return model(*inputs).detach().numpy()[rows >= 0]

    def sum_by_example(self, view: np.ndarray, values: np.ndarray) -> torch.Tensor:
        _, rows = maze.grid_tokens(view)
        return torch.from_numpy(np.where(rows >= 0, values[rows], 0)).sum(1)

    def inputs(self, view: np.ndarray, received: Any) -> tuple[tuple[torch.Tensor, ...], np.ndarray]:
        """Return GridNet.forward's arguments, and each slot's row number (examples, Q), which is -1 for padding."""
        message = np.full((len(view), 4), 0.25) if received is None else received
        cells, rows = maze.grid_tokens(view)
        walker = view[rows, -1]
        arrays = cells, walker, message[rows].astype(np.float32)
        return tuple(map(torch.from_numpy, arrays)), rows


Encoder = TextEncoder | GridEncoder
