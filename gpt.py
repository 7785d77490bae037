"""A small GPT and the loop that fits it (§5.1). It knows no task. Needs torch alone.

The model reads a sequence of tokens, and forecasts an action at chosen places in it.

    tokens   (B, T) integers
    at       (B, Q) the places at which a forecast is wanted
    message  (B, Q, actions) a distribution received for each forecast, or None if it is among the tokens
    x        (B, T, width) the tokens' states; H heads split the width into d each

Text (grid = 0) is the paper's model: causal, with LayerNorm and GELU. A grid is the fast one: tokens are
the cells of a square, and one pass over them serves all Q forecasts. docs/speed.md has what each trick buys.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    vocabulary: int
    length: int
    actions: int
    width: int = 32
    layers: int = 4
    heads: int = 4
    grid: int = 0  # the square's side, or 0 for text


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """softmax(q kᵀ / √d + bias) v, for q of shape (B, H, Q, d), and k and v of shape (B, H, T, d)."""
    if q.is_cuda:  # the same sum as one fused kernel
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype).contiguous().expand(*q.shape[:3], -1))
    return (q / math.sqrt(q.shape[-1]) @ k.mT + bias).softmax(-1) @ v


class Block(nn.Module):
    """Attention, then an MLP. x attends to itself, or else stands at the places `at` of a context."""

    def __init__(self, config: Config, heads: int, by_content: bool) -> None:
        super().__init__()
        width, text = config.width, not config.grid
        self.heads, self.by_content = heads, by_content
        self.bias = _CausalBias(config.length) if text else _OffsetBias(config.grid, heads)
        self.norm1, self.norm2 = _norm(config), _norm(config)
        if by_content:
            self.query, self.key = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        self.value, self.out = nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False)
        hidden = width * (4 if text else 2)
        self.up, self.down = nn.Linear(width, hidden, bias=False), nn.Linear(hidden, width, bias=False)
        self.activation = nn.GELU() if text else nn.LeakyReLU()

    def forward(self, x: Tensor, context: Tensor | None = None, at: Tensor | None = None) -> Tensor:
        def split(states: Tensor) -> Tensor:  # (B, T, width) -> (B, H, T, d)
            return states.unflatten(2, (self.heads, -1)).transpose(1, 2)

        seen, bias = self.norm1(x if context is None else context), self.bias()
        if at is not None:
            bias = bias.index_select(1, at.flatten()).unflatten(1, at.shape).transpose(0, 1)  # (B, H, Q, T)
        v = split(self.value(seen))
        if self.by_content:
            q = self.query(seen if context is None else self.norm1(x))
            heard = attention(split(q), split(self.key(seen)), v, bias).transpose(1, 2)
        else:
            # With scores from the bias alone, one (T, T) matrix a head serves the whole batch.
            # That saves the thousands of tiny products and softmaxes on which a CPU is slow.
            heard = torch.einsum("hqk,bhkd->bqhd", bias.softmax(-1), v)
        x = x + self.out(heard.flatten(2))
        return x + self.down(self.activation(self.up(self.norm2(x))))


def _norm(config: Config) -> nn.Module:
    return nn.Identity() if config.grid else nn.LayerNorm(config.width)


class _CausalBias(nn.Module):
    """(1, T, T): no token looks ahead."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.mask = nn.Buffer(torch.full((1, length, length), -math.inf).triu(1), persistent=False)

    def forward(self) -> Tensor:
        return self.mask


class _OffsetBias(nn.Module):
    """(H, T, T): a learned score for each (row, column) offset. Each head starts by looking at one neighbour."""

    def __init__(self, side: int, heads: int) -> None:
        super().__init__()
        span = 2 * side - 1
        place = (torch.arange(side)[:, None] * span + torch.arange(side)).flatten()
        self.offset = nn.Buffer(place - place[:, None] + span**2 // 2, persistent=False)
        neighbour = span**2 // 2 + torch.tensor([span, 1, -span, -1])[torch.arange(heads) % 4]
        self.score = nn.Parameter(3.0 * F.one_hot(neighbour, span**2))

    def forward(self) -> Tensor:
        return self.score.index_select(1, self.offset.flatten()).unflatten(1, self.offset.shape)


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, width, text = config, config.width, not config.grid
        if width % config.heads:
            raise ValueError(f"width {width} cannot be split among {config.heads} heads: use a multiple")
        # A cell is embedded with its eight neighbours, which does the work of a layer for far less.
        self.embed = nn.Embedding(config.vocabulary, width) if text else nn.Conv2d(config.vocabulary, width, 3, 1, 1)
        self.place = nn.Parameter(torch.randn(config.length, width) * (1 if text else 0.1))
        self.blocks = nn.ModuleList(Block(config, config.heads, by_content=text) for _ in range(config.layers - 1))
        self.last = Block(config, config.heads if text else 1, by_content=True)
        if not text:
            self.hear = nn.Linear(2 * config.actions, width, bias=False)
            self.trust = nn.Parameter(torch.ones(()))
        self.norm, self.head = _norm(config), nn.Linear(width, config.actions)
        nn.init.zeros_(self.head.weight)

    def forward(self, tokens: Tensor, at: Tensor, message: Tensor | None = None) -> Tensor:
        """Logits of shape (B, Q, actions)."""
        tokens, at, side = tokens.long(), at.long(), self.config.grid
        if side:
            image = F.one_hot(tokens, self.config.vocabulary).float().unflatten(1, (side, side))
            x = self.embed(image.permute(0, 3, 1, 2)).flatten(2).mT + self.place
        else:
            x = self.embed(tokens) + self.place
        for block in self.blocks:
            x = block(x)
        # The last block runs on the asked places alone. They never see each other: in a maze, the
        # next place would give the answer away.
        asked = x.gather(1, at[..., None].expand(-1, -1, x.shape[2]))
        if message is None:
            return self.head(self.norm(self.last(asked, x, at)))
        log = (message + 1e-6).log()
        asked = asked + self.hear(torch.cat([message, log / 4], -1))
        return self.head(self.norm(self.last(asked, x, at))) + self.trust * log  # untrained, it repeats its partner

    @torch.no_grad()
    def forecast(self, *inputs: Tensor) -> Tensor:
        """forward()'s probabilities for any number of sequences, in float32 on the CPU."""
        device = self.place.device
        batches = zip(*(x.split(256 if device.type == "cpu" else 4096) for x in inputs), strict=True)
        return torch.cat([self(*(x.to(device) for x in batch)).softmax(-1) for batch in batches]).cpu()


class Examples(NamedTuple):
    inputs: tuple[Tensor, ...]  # forward()'s arguments, for n sequences
    target: Tensor  # (n, Q) actions, or (n, Q, actions) distributions
    weight: Tensor  # (n, Q): each forecast's weight in the loss; 0 for padding


@dataclass(frozen=True)
class Plan:
    steps: int
    batch: int
    rate: float
    optimizer: str = "muon"  # or the paper's "adamw"
    seed: int = 0  # of the examples' order

    def schedule(self, step: int) -> float:
        """The rate's factor: cosine decay for AdamW; a short warm-up, a plateau and a line to 0 for Muon."""
        if self.optimizer == "adamw":
            return (1 + math.cos(math.pi * step / self.steps)) / 2
        return min((step + 1) / (0.03 * self.steps), 1, (1 - step / self.steps) / 0.8)


class Trainer:
    """Fits a model: `while trainer.done < plan.steps: trainer.step()`. A restored state goes on exactly."""

    def __init__(self, model: GPT, examples: Examples, plan: Plan) -> None:
        self.model, self.plan, self.done = model, plan, 0
        self._device = device = model.place.device
        self._data = [x.to(device) for x in (*examples.inputs, examples.target, examples.weight)]
        n, shuffle = len(examples.target), torch.Generator().manual_seed(plan.seed)
        epochs = [torch.randperm(n, generator=shuffle).int() for _ in range(math.ceil(plan.steps * plan.batch / n))]
        self._order = torch.cat(epochs)[: plan.steps * plan.batch].view(plan.steps, -1).to(device)

        muon = plan.optimizer == "muon"
        matrices = [m.weight for b in (*model.blocks, model.last) for m in b.children() if isinstance(m, nn.Linear)]
        rest = [p for p in model.parameters() if not (muon and any(p is m for m in matrices))]
        adam = torch.optim.AdamW(rest, betas=(0.9, 0.99), fused=device.type in ("cpu", "cuda"))
        self._optimizers = [adam, Muon(matrices)] if muon else [adam]
        self._mixed = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)

        # Under torchrun, each process takes its slice of every batch, and their gradients are averaged.
        self._rank, self._processes = (dist.get_rank(), dist.get_world_size()) if _distributed() else (0, 1)
        self._forward = nn.parallel.DistributedDataParallel(model) if _distributed() else model

    def step(self) -> Tensor:
        """One update. The loss stays on the device, since reading it would make the host wait."""
        rows = self._order[self.done, self._rank :: self._processes]
        *inputs, target, weight = (x.index_select(0, rows) for x in self._data)
        with torch.autocast("cuda" if self._mixed else "cpu", torch.bfloat16, enabled=self._mixed):
            logits = self._forward(*inputs)
        losses = F.cross_entropy(logits.float().flatten(0, 1), target.flatten(0, 1), reduction="none")
        loss = losses @ weight.flatten() * self._processes / (self.plan.batch * weight.shape[1])
        self.model.zero_grad()
        loss.backward()
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.plan.rate * self.plan.schedule(self.done)
            optimizer.step()
        self.done += 1
        return loss.detach()

    def state(self) -> dict[str, Tensor]:
        """A copy of all that restore() needs, as named tensors on the CPU."""
        state = {"done": torch.tensor(self.done), **{f"model/{k}": v for k, v in self.model.state_dict().items()}}
        for i, optimizer in enumerate(self._optimizers):
            for parameter, entries in optimizer.state_dict()["state"].items():
                state |= {f"{i}/{parameter}/{name}": value for name, value in entries.items()}
        return {name: value.to("cpu", copy=True) for name, value in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

        self.done = int(state["done"])
        self.model.load_state_dict(under("model/"))
        for i, optimizer in enumerate(self._optimizers):
            groups = optimizer.state_dict()["param_groups"]
            entries = {p: under(f"{i}/{p}/") for group in groups for p in group["params"]}
            optimizer.load_state_dict({"state": entries, "param_groups": groups})


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each matrix's update made nearly orthogonal (Jordan et al., 2024).

    Matrices of one shape are updated as one stack: they are so small that the time goes into calls, not sums.
    """

    def __init__(self, matrices: list[Tensor]) -> None:
        shapes = sorted({m.shape for m in matrices})
        super().__init__([{"params": [m for m in matrices if m.shape == shape]} for shape in shapes], {"lr": 0.02})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            gradient, (rows, columns) = torch.stack([m.grad for m in matrices]), matrices[0].shape
            momentum = self.state[matrices[0]].setdefault("momentum", torch.zeros_like(gradient))
            x = gradient.lerp(momentum.lerp_(gradient, 0.15), 0.85)
            x = (x.mT if rows > columns else x) / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
            for _ in range(5):  # Newton–Schulz: push every singular value toward 1
                square = x @ x.mT
                x = x.baddbmm(square.baddbmm(square, square, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            for matrix, update in zip(matrices, x.mT if rows > columns else x, strict=True):
                matrix.sub_(update, alpha=group["lr"] * max(1, rows / columns) ** 0.5)
