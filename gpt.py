"""The paper's GPT and the loop that trains it (§5.1, App. E.2). Nothing here depends on a particular task.

The GPT reads a sequence of tokens, and predicts the action that comes after the last token.

    tokens  (B, T) integers: a batch of B sequences of T tokens
    x       (B, T, width): the tokens' hidden states
    H, d    the number of attention heads, and the width of each head: H d = width
    logits  (B, actions)
    place   the position embeddings
    rate    the learning rate

The model is the textbook decoder, with learned positions, LayerNorm before each layer, causal attention and GELU.
It has no dropout, and its blocks' linear layers have no bias terms.

"Ours" marks what we added to the paper. These additions follow the training loop: a faster last block, a window over
the preceding tokens, a check for divergence, attention by distance, the grid network and the Muon optimiser.
The argument checks come last. You can copy this file into another project, because it needs only torch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    vocabulary: int  # the number of distinct tokens
    length: int  # the longest sequence
    actions: int
    width: int = 32
    layers: int = 4
    heads: int = 4
    grid: int = 0  # ours, only for GridNet: the side of its square of cells
    message_floor: float = 0.02  # ours, only for GridNet: this is added to a message before taking its logarithm
    expansion: int = 4  # a block's MLP is this many times as wide as x
    embedding_scale: float = 0.3  # the standard deviation of the embeddings at the start
    distances: bool = False  # ours: attention also learns a score for each distance. See _DistanceScores.
    window: int = 0  # ours: each token is embedded together with this many tokens before it. See _Window.


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Return softmax(q kᵀ / √d + bias) v, for q of shape (B, H, Q, d), and k and v of shape (B, H, T, d).

    In the GPT, `bias` is the causal mask, plus learned scores if config.distances is set. It is unrelated to §4's bias.
    """
    q, k, v, bias = _checked_attention_inputs(q, k, v, bias)
    scores = q / math.sqrt(q.shape[-1]) @ k.mT  # (B, H, Q, T): how well each query matches each key
    weights = (scores + bias).softmax(-1)
    return weights @ v  # (B, H, Q, d)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """(B, T, width) -> (B, H, T, d)"""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _merge_heads(x: Tensor) -> Tensor:
    """(B, H, T, d) -> (B, T, width)"""
    return x.transpose(1, 2).flatten(2)


class _CausalMask(nn.Module):
    """The causal mask (length, length) is −∞ where a key comes after its query, and 0 elsewhere."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.mask = nn.Buffer(torch.full((config.length, config.length), -math.inf).triu(1), persistent=False)

    def forward(self) -> Tensor:
        return self.mask


class _CausalBlock(nn.Module):
    """A block applies attention to the tokens so far, and then an MLP. Each of the two adds its result to x."""

    def __init__(self, config: Config, mask: _CausalMask) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.mask = mask
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, config.expansion * width, bias=False)
        self.down = nn.Linear(config.expansion * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        T = x.shape[1]
        h = self.norm1(x)
        q = _split_heads(self.query(h), self.heads)  # (B, H, T, d)
        k = _split_heads(self.key(h), self.heads)  # (B, H, T, d)
        v = _split_heads(self.value(h), self.heads)  # (B, H, T, d)
        attended = attention(q, k, v, self.mask()[..., :T, :T])  # (B, H, T, d)
        x = x + self.out(_merge_heads(attended))  # (B, T, width)
        return x + self.mlp(x)

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(self.norm2(x))))


class CausalGPT(nn.Module):
    """The paper's model (App. E.2)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        _check_gpt_config(config)
        self.config = config
        self.embed = nn.Embedding(config.vocabulary, config.width)  # a vector for each token
        self.place = nn.Parameter(torch.randn(config.length, config.width))  # and one for each position
        mask_class = _DistanceScores if config.distances else _CausalMask
        self.blocks = nn.ModuleList(_CausalBlock(config, mask_class(config)) for _ in range(config.layers - 1))
        self.last = _LastBlock(config, mask_class(config))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.actions)
        self.window = _Window(config) if config.window else None  # ours
        with torch.no_grad():
            self.embed.weight.mul_(config.embedding_scale)
            self.place.mul_(config.embedding_scale)
            self.head.weight.zero_()  # the first forecasts are close to uniform

    def forward(self, tokens: Tensor) -> Tensor:
        T = tokens.shape[1]
        x = self.embed(tokens.long()) + self.place[:T]  # (B, T, width)
        if self.window:
            x = x + self.window(tokens)
        for block in self.blocks:
            x = block(x)
        x = self.last(x)  # (B, width): the last block returns only the last token's state, which is all we need
        return self.head(self.norm(x))  # (B, actions)

    def forecast(self, inputs: Any) -> Tensor:
        """Return the probabilities (n, actions) for any number of sequences (n, T), given as an array or a tensor."""
        tokens = _checked_tokens(self.config, inputs)
        forecasts = torch.empty(len(tokens), self.config.actions)
        return _forecast_into(forecasts, self, [tokens])


@dataclass(frozen=True)
class Plan:
    """A plan says how to train: take `steps` updates, each on `batch` examples."""

    steps: int
    batch: int
    rate: float  # the peak learning rate
    optimizer: str = "muon"  # "adamw" is the paper's. Muon is ours, and needs far fewer steps.
    seed: int = 0  # the random seed for the order of the examples, and in fit() also for the initial weights
    warm_up: int = 0  # for "adamw": the number of steps in which the learning rate rises to its peak
    final_rate: float = 0.0  # for "adamw": the learning rate at the end
    max_gradient: float = 0.0  # the gradient's norm is clipped to this value. 0 turns clipping off.
    weight_decay: float = 0.0  # this applies to the matrices and embeddings
    position_rate: float = 1.0  # ours: the learning rate of the position embeddings is multiplied by this

    def __post_init__(self) -> None:
        if not 0 < self.rate <= 1:
            raise ValueError(
                f"the learning rate {self.rate:g} is out of range. Use a rate above 0 and at most 1, such as 3e-4."
            )

    def schedule(self, step: int) -> float:
        """Return the learning rate at this step, as a fraction of the peak."""
        return _cosine(self, step) if self.optimizer == "adamw" else _trapezoid(self, step)


def _cosine(plan: Plan, step: int) -> float:
    """Follow App. E.2's schedule: a linear warm-up, then half a cosine down to the final learning rate."""
    if step < plan.warm_up:
        return (step + 1) / plan.warm_up
    final = min(plan.final_rate / plan.rate, 1)
    angle = math.pi * (step - plan.warm_up) / (plan.steps - plan.warm_up)
    return final + (1 - final) * (1 + math.cos(angle)) / 2


def fit(config: Config, tokens: Any, labels: Any, plan: Plan) -> CausalGPT:
    """Return a new GPT, trained to predict labels (n,) from tokens (n, T). Both may be arrays or tensors."""
    tokens, labels = _checked(config, tokens, labels)
    with torch.random.fork_rng(devices=[]):  # this restores the caller's random state afterwards
        torch.default_generator.manual_seed(plan.seed)
        model = CausalGPT(config).to(tokens.device)
    trainer = Trainer(model, Examples((tokens,), labels, weight=torch.ones(len(labels))), plan)
    while trainer.done < plan.steps:
        trainer.step()
    return model


class Examples(NamedTuple):
    """The training data: n sequences, each with the target that the model should forecast."""

    inputs: tuple[Tensor, ...]  # the arguments of the model's forward()
    target: Tensor  # (n,) actions, or (n, actions) distributions
    weight: Tensor  # (n,): each forecast's weight in the loss


class Trainer:
    """A trainer runs the training loop one step at a time: `while trainer.done < plan.steps: trainer.step()`."""

    def __init__(self, model: Any, examples: Examples, plan: Plan) -> None:
        self.model = getattr(model, "module", model)  # the network itself, if DistributedDataParallel wraps it
        self.plan = plan
        self.done = 0
        self._forward = model  # the network with its wrapper, if it has one
        device = self.model.place.device
        self._examples = _checked_examples(examples, device)
        self._batches = _batches(len(examples.target), plan).to(device)
        self._optimizers = _optimizers(self.model, plan)
        self._matrices = [p for p in self.model.parameters() if p.ndim > 1]  # these include the embeddings
        self._watch = _DivergenceWatch(self.model, self._examples, plan)

        self._slice_weight = 1.0
        if model is not self.model:  # each process takes its slice of every batch, and their gradients are averaged
            self._batches = self._batches[:, dist.get_rank() :: dist.get_world_size()]
            self._slice_weight = self._batches.shape[1] * dist.get_world_size() / plan.batch  # slices may be unequal

    def step(self) -> Tensor:
        """Take one update. The returned loss stays on the device, because reading it makes the CPU wait for a GPU."""
        rows = self._batches[self.done]
        inputs, target, weight = _take(self._examples, rows)
        with _mixed_precision(rows.device):
            logits = self._forward(*inputs)  # (B, actions)
        losses = _cross_entropy(logits, target)  # (B,)
        loss = (weight * losses).mean() * self._slice_weight  # _slice_weight is 1 in a single process

        self.model.zero_grad()
        loss.backward()
        self._update()
        self.done += 1
        self._watch.after_step(self.done, loss.detach())  # ours: this raises an error if training has diverged
        return loss.detach()

    def _update(self) -> None:
        """Clip the gradient, decay the weights, and take the optimisers' step."""
        plan = self.plan
        if plan.max_gradient:
            nn.utils.clip_grad_norm_(self.model.parameters(), plan.max_gradient)
        rate = plan.rate * plan.schedule(self.done)
        for matrix in self._matrices:  # AdamW's decoupled weight decay, done here so that Muon has it too
            if plan.weight_decay and matrix.requires_grad:
                matrix.data.mul_(1 - rate * plan.weight_decay)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group.get("factor", 1)  # the factor is plan.position_rate
            optimizer.step()

    # Ours: checkpoints. A restored trainer continues exactly as the original trainer would have.

    def state(self) -> dict[str, Tensor]:
        """Return a copy of everything that restore() needs, as named tensors on the CPU."""
        state = {"done": torch.tensor(self.done)}
        state |= {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for i, optimizer in enumerate(self._optimizers):
            for parameter, entries in optimizer.state_dict()["state"].items():  # `parameter` is an index
                state |= {f"{i}/{parameter}/{name}": value for name, value in entries.items()}
        return {name: value.to("cpu", copy=True) for name, value in state.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            """Copy the entries with this prefix. An optimiser would overwrite the originals if it were given them."""
            names = [name for name in state if name.startswith(prefix)]
            return {name.removeprefix(prefix): state[name].clone() for name in names}

        done = int(state["done"])
        optimizers = {name.partition("/")[0] for name in state} - {"done", "model"}
        if done > self.plan.steps or len(optimizers) not in (0, len(self._optimizers)):
            raise ValueError(
                f"this state from step {done} does not fit {self.plan}. Use the plan that the state was saved with."
            )
        self.done = done
        self.model.load_state_dict(under("model/"))
        for i, optimizer in enumerate(self._optimizers):
            groups = optimizer.state_dict()["param_groups"]
            entries = {parameter: under(f"{i}/{parameter}/") for group in groups for parameter in group["params"]}
            optimizer.load_state_dict({"state": entries, "param_groups": groups})


def _take(examples: Examples, rows: Tensor) -> Examples:
    inputs = tuple(x.index_select(0, rows) for x in examples.inputs)
    return Examples(inputs, examples.target.index_select(0, rows), examples.weight.index_select(0, rows))


def _cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Return each forecast's loss, for logits of shape (..., actions)."""
    shape = logits.shape[:-1]
    logits = logits.float().flatten(0, -2)  # (forecasts, actions)
    return F.cross_entropy(logits, target.flatten(0, len(shape) - 1), reduction="none").view(shape)


def _mixed_precision(device: torch.device) -> torch.autocast:
    """Compute in bfloat16 on a GPU that supports it. On other devices, this changes nothing."""
    has_it = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast("cuda" if has_it else "cpu", torch.bfloat16, enabled=has_it)


def _batches(n: int, plan: Plan) -> Tensor:
    """Return the rows for each step, as (steps, batch). Every pass over the n examples has a new random order."""
    if min(n, plan.steps, plan.batch) < 1:
        raise ValueError(
            f"{plan} on {n} examples trains nothing. Make the steps, the batch and the number of examples positive."
        )
    generator = torch.Generator().manual_seed(plan.seed)
    needed = plan.steps * plan.batch
    passes = [torch.randperm(n, generator=generator).int() for _ in range(math.ceil(needed / n))]
    return torch.cat(passes)[:needed].view(plan.steps, plan.batch)


def _optimizers(model: CausalGPT, plan: Plan) -> list[torch.optim.Optimizer]:
    if plan.optimizer == "adamw":  # App. E.2. Trainer.step applies the weight decay.
        return [_adamw(model, plan, without=[], weight_decay=0)]
    if plan.optimizer == "muon":  # ours
        # AdamW trains the other parameters, with a weight decay of 0.01 on top of plan.weight_decay.
        matrices = _muon_matrices(model)
        return [_adamw(model, plan, without=matrices, weight_decay=0.01), Muon(matrices)]
    raise ValueError(f"optimizer {plan.optimizer!r} is unknown. Use 'adamw' or 'muon'.")


def _adamw(model: CausalGPT, plan: Plan, without: list[Tensor], weight_decay: float) -> torch.optim.AdamW:
    apart = {model.place, *without}
    groups: list[dict[str, Any]] = [
        {"params": [model.place], "factor": plan.position_rate},
        {"params": [p for p in model.parameters() if p not in apart]},
    ]
    can_fuse = model.place.device.type in ("cpu", "cuda")  # a fused step updates all parameters in one call
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=weight_decay, fused=can_fuse)


@torch.no_grad()
def _forecast_into(forecasts: Tensor, model: Any, inputs: list[Tensor]) -> Tensor:
    """Fill `forecasts` with the softmax of the model's logits. Joining pieces at the end would take more memory."""
    device = model.place.device
    size = 256 if device.type == "cpu" else 4096  # a CPU is fastest while the attention scores fit in its cache
    for start in range(0, len(forecasts), size):
        batch = [x[start : start + size].to(device) for x in inputs]
        forecasts[start : start + size] = model(*batch).softmax(-1)
    return forecasts


# Ours: two ways to make the GPT fast


class _LastBlock(_CausalBlock):
    """This block gives the same result as _CausalBlock(x)[:, -1], with a small part of the work.

    With one query, we need not compute a key and a value for every token. A score is q · (W_k h) = (q W_k) · h, so we
    apply W_k to the query instead. In the same way, we apply W_v after the weighted sum of the states, not before it.
    """

    def forward(self, x: Tensor) -> Tensor:
        T = x.shape[1]
        h = self.norm1(x)  # (B, T, width)
        q = self.query(h[:, -1]).unflatten(1, (self.heads, -1))  # (B, H, d)
        key_matrices = self.key.weight.unflatten(0, (self.heads, -1))  # (H, d, width)
        value_matrices = self.value.weight.unflatten(0, (self.heads, -1))  # (H, d, width)

        q = torch.einsum("bhd,hdw->bhw", q / math.sqrt(q.shape[-1]), key_matrices)  # (B, H, width)
        weights = (q @ h.mT + self.mask()[..., T - 1, :T]).softmax(-1)  # (B, H, T)
        attended = torch.einsum("bhw,hdw->bhd", weights @ h, value_matrices)  # (B, H, d)
        x = x[:, -1] + self.out(attended.flatten(1))  # (B, width)
        return x + self.mlp(x)


class _Window(nn.Module):
    """This short causal convolution reads the one-hot codes of the tokens just before each token.

    A textbook GPT spends its first block on gathering each token's neighbours. A window makes that block unnecessary.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.size = config.window
        self.one_hot = nn.Buffer(torch.eye(config.vocabulary), persistent=False)
        # The text is read as an image with one row, because torch's Conv2d is faster on a CPU than its Conv1d.
        self.convolution = nn.Conv2d(config.vocabulary, config.width, (1, config.window), bias=False)
        nn.init.normal_(self.convolution.weight, std=0.25)

    def forward(self, tokens: Tensor) -> Tensor:
        codes = F.embedding(tokens[:, :-1].long(), self.one_hot)  # (B, T − 1, vocabulary)
        codes = F.pad(codes, (0, 0, self.size, 0))  # nothing comes before the first token
        image = codes.mT[:, :, None]  # (B, vocabulary, 1, size + T − 1)
        return self.convolution(image)[:, :, 0].mT  # (B, T, width)


# Ours: noticing that training has diverged


class _Diverged(ValueError):
    """Training made the network far worse than it was at the start."""


class _DivergenceWatch:
    """This watch raises _Diverged if training diverges. A short run that merely learns nothing is not an error.

    A run has diverged if a parameter is not finite, or if the loss is more than one nat above both the untrained
    network's loss and the uniform forecast's loss.
    """

    def __init__(self, model: Any, examples: Examples, plan: Plan) -> None:
        self.model = model
        self.plan = plan
        self.mean_weight = examples.weight.float().mean().clamp(min=1e-12)
        n = len(examples.target)
        self.sample = _take(examples, torch.arange(0, n, math.ceil(n / 256), device=examples.target.device))
        self.untrained_loss = self.sample_loss()
        self.recent_loss = self.untrained_loss  # a running mean, over about 50 steps

    def after_step(self, done: int, loss: Tensor) -> None:
        self.recent_loss = self.recent_loss.lerp((loss / self.mean_weight).float(), 1 / 50)
        if done % 50 == 0 or done == self.plan.steps:  # we check rarely, because reading the loss waits for a GPU
            self.check(self.recent_loss)
        if done == self.plan.steps:  # the last updates may have ruined the network too
            self.check(self.sample_loss())

    @torch.no_grad()
    def sample_loss(self) -> Tensor:
        """Return the mean loss on up to 256 examples, or the uniform forecast's loss if that is higher."""
        inputs, target, weight = self.sample
        logits = self.model(*inputs)
        loss = (weight * _cross_entropy(logits, target)).sum() / weight.sum().clamp(min=1e-12)
        return loss.float().clamp(min=math.log(logits.shape[-1]))

    def check(self, loss: Tensor) -> None:
        is_finite = all(parameter.isfinite().all() for parameter in self.model.parameters())
        if not (is_finite and loss <= self.untrained_loss + 1):
            rate = self.plan.rate
            raise _Diverged(f"training diverged to a loss of {loss:.3g} at the learning rate {rate:g}. Lower the rate.")


# Ours: attention by distance


class _DistanceScores(_CausalMask):
    """This mask (H, length, length) adds a learned score for each head and each distance from query to key.

    T5 does the same. A head can then attend to "the token six places back" without learning that for each position.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        position = torch.arange(config.length)
        self.distance = nn.Buffer((position[:, None] - position).clamp(min=0), persistent=False)
        self.score = nn.Parameter(torch.zeros(config.heads, config.length))

    def forward(self) -> Tensor:
        scores = self.score.index_select(1, self.distance.flatten()).unflatten(1, self.distance.shape)
        return self.mask + 4 * scores  # under AdamW, the factor of 4 acts like a learning rate four times as high


# Ours: the grid network
#
# The grid network is not a GPT. Its tokens are the cells of a square, which attend to each other in all directions.
# One pass over the cells gives Q forecasts, so the network is several times as fast as the GPT. See docs/speed.md.
#
#     at       (B, Q) the cells at which a forecast is wanted
#     message  (B, Q, actions) the distribution that was received for each forecast
#
# Trainer also trains this network. The target and the weight of the Examples then have the shape (n, Q).


class _OffsetScores(nn.Module):
    """This module learns an attention score for each (row, column) offset between cells, and returns (H, T, T).

    At the start of training, each head favours one of a cell's four neighbours.
    """

    def __init__(self, side: int, heads: int) -> None:
        super().__init__()
        span = 2 * side - 1  # offsets along one axis
        centre = span**2 // 2  # the index of the offset (0, 0)
        position = (torch.arange(side)[:, None] * span + torch.arange(side)).flatten()  # (T,)
        self.offset = nn.Buffer(centre + position - position[:, None], persistent=False)  # (T, T)
        neighbours = centre + torch.tensor([span, 1, -span, -1])  # below, right, above, left
        self.score = nn.Parameter(3.0 * F.one_hot(neighbours[torch.arange(heads) % 4], span**2))

    def forward(self) -> Tensor:
        return self.score.index_select(1, self.offset.flatten()).unflatten(1, self.offset.shape)


class _OffsetBlock(nn.Module):
    """This block applies attention whose scores depend only on the offset between cells, and then an MLP.

    Each head therefore uses one (T, T) matrix for the whole batch. That saves thousands of tiny products and softmaxes,
    on which a CPU is slow.
    """

    def __init__(self, config: Config, heads: int) -> None:
        super().__init__()
        width = config.width
        self.heads = heads
        self.bias = _OffsetScores(config.grid, heads)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        weights = self.bias().softmax(-1)  # (H, T, T)
        v = _split_heads(self.value(x), self.heads)  # (B, H, T, d)
        attended = torch.einsum("hqk,bhkd->bqhd", weights, v)
        x = x + self.out(attended.flatten(2))
        return x + self.down(F.leaky_relu(self.up(x)))


class _ReadingBlock(nn.Module):
    """In this block, the states x of the cells `at` attend to all cells, by content and by offset. An MLP follows."""

    def __init__(self, config: Config, heads: int) -> None:
        super().__init__()
        width = config.width
        self.heads = heads
        self.bias = _OffsetScores(config.grid, heads)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor, cells: Tensor, at: Tensor) -> Tensor:
        scores = self.bias().index_select(1, at.flatten())  # (H, B Q, T)
        scores = scores.unflatten(1, at.shape).transpose(0, 1)  # (B, H, Q, T)
        v = _split_heads(self.value(cells), self.heads)  # (B, H, T, d)
        q = _split_heads(self.query(x), self.heads)  # (B, H, Q, d)
        k = _split_heads(self.key(cells), self.heads)  # (B, H, T, d)
        x = x + self.out(_merge_heads(attention(q, k, v, scores)))
        return x + self.down(F.leaky_relu(self.up(x)))


class GridNet(nn.Module):
    """Our fast network for a square of cells reads the message m as numbers: m and log(m + message_floor).

    With a tiny message_floor, the network learns to use differences far smaller than the last digit that the paper's
    agents send, and then even a slight bias upsets its forecasts.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        _check_grid_config(config)
        self.config = config
        # A cell is embedded with its eight neighbours, which does the work of a layer for far less.
        self.embed = nn.Conv2d(config.vocabulary, config.width, kernel_size=3, padding=1)
        self.place = nn.Parameter(torch.randn(config.length, config.width) * 0.1)  # a vector for each cell
        self.blocks = nn.ModuleList(_OffsetBlock(config, config.heads) for _ in range(config.layers - 1))
        self.last = _ReadingBlock(config, heads=1)
        self.hear = nn.Linear(2 * config.actions, config.width, bias=False)  # embeds the message
        self.trust = nn.Parameter(torch.ones(()))  # the weight of log m in the logits
        self.head = nn.Linear(config.width, config.actions)
        nn.init.zeros_(self.head.weight)  # so an untrained network repeats its partner

    def forward(self, tokens: Tensor, at: Tensor, message: Tensor | None = None) -> Tensor:
        """Return logits of shape (B, Q, actions)."""
        side = self.config.grid
        at = at.long()
        image = F.one_hot(tokens.long(), self.config.vocabulary).float()  # (B, T, vocabulary)
        image = image.unflatten(1, (side, side)).permute(0, 3, 1, 2)  # (B, vocabulary, side, side)
        cells = self.embed(image).flatten(2).mT + self.place  # (B, T, width)
        for block in self.blocks:
            cells = block(cells)
        # The forecasts never see each other: in a maze, the next step's cell would give the answer away.
        x = cells.gather(1, at[..., None].expand(-1, -1, cells.shape[2]))  # (B, Q, width)
        if message is None:
            return self.head(self.last(x, cells, at))
        log_message = (message + self.config.message_floor).log()
        x = x + self.hear(torch.cat([message, log_message / 4], -1))
        return self.head(self.last(x, cells, at)) + self.trust * log_message

    def forecast(self, *inputs: Any) -> Tensor:
        """Return the probabilities (n, Q, actions) for any number of sequences, given (tokens, at, message)."""
        tensors = _checked_grid_inputs(self.config, inputs)
        at = tensors[1]  # (n, Q)
        return _forecast_into(torch.empty(*at.shape, self.config.actions), self, tensors)


# Ours: Muon


class Muon(torch.optim.Optimizer):
    """Muon is Nesterov momentum, with each matrix's update made nearly orthogonal (Jordan et al., 2024).

    We update matrices of the same shape as one stack. They are so small that calling torch costs more time than the
    arithmetic does.
    """

    def __init__(self, matrices: Iterable[Tensor]) -> None:
        matrices = list(matrices)
        shapes = sorted({matrix.shape for matrix in matrices})
        if any(len(shape) != 2 for shape in shapes):
            raise ValueError(
                f"Muon got parameters of the shapes {[tuple(shape) for shape in shapes]}. Give it matrices alone."
            )
        groups = [{"params": [matrix for matrix in matrices if matrix.shape == shape]} for shape in shapes]
        super().__init__(groups, {"lr": 0.02})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            rows, columns = matrices[0].shape
            gradients = [torch.zeros_like(matrix) if matrix.grad is None else matrix.grad for matrix in matrices]
            gradient = torch.stack(gradients)  # (matrices, rows, columns)
            momentum = self.state[matrices[0]].setdefault("momentum", torch.zeros_like(gradient))
            momentum.lerp_(gradient, 0.15)  # a running mean of the gradients
            updates = _orthogonalised(gradient.lerp(momentum, 0.85))  # Nesterov's look ahead
            rate = group["lr"] * max(1, rows / columns) ** 0.5
            for matrix, update in zip(matrices, updates, strict=True):
                if matrix.grad is not None:  # a frozen matrix has no gradient
                    matrix.sub_(update, alpha=rate)


def _orthogonalised(stack: Tensor) -> Tensor:
    """Five Newton–Schulz steps, x ← a x + (b G + c G²) x with G = x xᵀ, push every singular value toward 1."""
    tall = stack.shape[1] > stack.shape[2]
    x = stack.mT if tall else stack  # so that G is the smaller square
    x = x / (stack.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        polynomial = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)
        x = x.baddbmm(polynomial, x, beta=3.4445)
    return x.mT if tall else x


def _trapezoid(plan: Plan, step: int) -> float:
    """Follow Muon's schedule: warm up over 3% of the steps, hold, and fall linearly to 0 over the last 80%."""
    rising = (step + 1) / (0.03 * plan.steps)
    falling = (1 - step / plan.steps) / 0.8
    return min(rising, 1, falling)


def _muon_matrices(model: CausalGPT | GridNet) -> list[Tensor]:
    """Muon updates the weights of the blocks' linear layers, and leaves the other parameters to AdamW."""
    layers = [layer for block in (*model.blocks, model.last) for layer in block.children()]
    return [layer.weight for layer in layers if isinstance(layer, nn.Linear)]


# Helpers. Each one checks an argument, and raises an error that says what to give instead.


def _check_gpt_config(config: Config) -> None:
    _check_sizes(config)
    if config.window < 0:
        raise ValueError(f"window={config.window} is negative. Use 0 for no window, or a number of tokens.")
    if config.grid:
        raise ValueError(
            f"grid={config.grid} is for a GridNet. Leave it out for a GPT, or train a GridNet with Trainer."
        )


def _check_grid_config(config: Config) -> None:
    _check_sizes(config)
    if config.length != config.grid**2:
        raise ValueError(
            f"a square with grid={config.grid} does not have length={config.length} cells. "
            "To make them agree, give the square's side as grid and its number of cells as length."
        )


def _check_sizes(config: Config) -> None:
    if min(config.layers, config.heads) < 1:
        raise ValueError(
            f"a network cannot have {config.layers} layers and {config.heads} heads. Use 1 or more of each."
        )
    if config.width % config.heads:
        raise ValueError(
            f"width {config.width} cannot be split among {config.heads} heads. Use a multiple of {config.heads}."
        )


def _checked(config: Config, tokens: Any, labels: Any) -> tuple[Tensor, Tensor]:
    tokens = _checked_tokens(config, tokens)
    labels = _tensor(labels).to(tokens.device)
    if labels.shape != tokens.shape[:1] or not len(labels):
        raise ValueError(
            f"the tokens have shape {tuple(tokens.shape)}, and the labels have shape {tuple(labels.shape)}. "
            "Each sequence needs one label, so give shapes (n, T) and (n,), with n at least 1."
        )
    _check_range("labels", labels, config.actions)
    return tokens, labels.long()


def _checked_examples(examples: Examples, device: torch.device) -> Examples:
    """Return the examples as tensors on the device."""
    *inputs, target, weight = (_tensor(x).to(device) for x in (*examples.inputs, examples.target, examples.weight))
    shapes = [tuple(x.shape) for x in (*inputs, target, weight)]
    if len({shape[:1] for shape in shapes}) > 1 or not weight.ndim:
        raise ValueError(
            f"the inputs, the target and the weight have the shapes {shapes}. For n examples, give n of each."
        )
    forecasts = target.shape[:-1] if target.is_floating_point() else target.shape
    if weight.shape != forecasts:
        raise ValueError(
            f"the weights have shape {shapes[-1]}, and the target has shape {shapes[-2]}. Give the target as integers "
            "or as distributions, and give the weights as numbers, one for each forecast."
        )
    return Examples(tuple(inputs), target if target.is_floating_point() else target.long(), weight)


def _checked_attention_inputs(*inputs: Any) -> list[Tensor]:
    q, k, v, bias = map(_tensor, inputs)
    if not bias.is_floating_point():
        raise ValueError(f"the bias holds {bias.dtype}. Give 0 where a key may be seen, and -inf where it may not.")
    are_alike = min(q.ndim, k.ndim) > 1 and q.shape[-1] == k.shape[-1] and k.shape[:-1] == v.shape[:-1]
    if not are_alike or bias.shape[-1:] != k.shape[-2:-1]:
        shapes = [tuple(x.shape) for x in (q, k, v, bias)]
        raise ValueError(f"the shapes are {shapes}. Give q (B, H, Q, d), k and v (B, H, T, d), and a bias (Q, T).")
    return [q, k, v, bias]


def _checked_tokens(config: Config, tokens: Any) -> Tensor:
    tokens = _tensor(tokens)
    if tokens.ndim != 2 or not tokens.shape[1]:
        raise ValueError(f"the tokens have shape {tuple(tokens.shape)}. For n sequences, give tokens of shape (n, T).")
    if tokens.shape[1] > config.length:
        raise ValueError(
            f"sequences of {tokens.shape[1]} tokens are too long. Raise Config.length, which is {config.length}."
        )
    _check_range("tokens", tokens, config.vocabulary)
    return tokens


def _checked_grid_inputs(config: Config, inputs: tuple[Any, ...]) -> list[Tensor]:
    """Return the tokens, `at` and the message, if there is one, as tensors."""
    tensors = [_tensor(x) for x in inputs]
    if len(tensors) not in (2, 3) or len({x.shape[:1] for x in tensors}) > 1:
        shapes = [tuple(x.shape) for x in tensors]
        raise ValueError(
            f"the inputs have the shapes {shapes}. Give the tokens, `at` and any message, with n rows in each."
        )
    tokens, at, *message = tensors
    _checked_tokens(config, tokens)
    _check_range("positions", at, config.length)
    fits_the_message = not message or message[0].shape == (*at.shape, config.actions)
    if tokens.shape[1] != config.length or at.ndim != 2 or not fits_the_message:
        shapes = [tuple(x.shape) for x in tensors]
        raise ValueError(
            f"the inputs have the shapes {shapes}. "
            f"Give tokens (n, {config.length}), at (n, Q), and a message (n, Q, {config.actions})."
        )
    if message and (message[0] > 1.1).any():
        raise ValueError(f"the message holds {message[0].max():g}. Give probabilities that sum to 1.")
    return [tokens, at, *(x.float() for x in message)]


def _check_range(name: str, values: Tensor, count: int) -> None:
    if not values.numel():
        return
    low = values.min().item()
    high = values.max().item()
    if low < 0 or high >= count or (values.is_floating_point() and (values % 1).any()):
        raise ValueError(f"the {name} run from {low} to {high}. Use whole numbers from 0 to {count - 1}.")


def _tensor(x: Any) -> Tensor:
    """Convert an array or a list to a tensor, with any floats as float32. Return a tensor unchanged."""
    if isinstance(x, Tensor):
        return x
    if hasattr(x, "iloc"):  # torch would read a pandas Series by its index, and not in its order
        x = x.to_numpy().tolist()
    elif min(getattr(x, "strides", None) or [0]) < 0:  # torch cannot read a reversed array
        x = x.copy()
    try:
        tensor = torch.as_tensor(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"this {type(x).__name__} is not an array of numbers ({error}). Give numbers.") from None
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot compare these
        return tensor.long()
    return tensor.float() if tensor.is_floating_point() else tensor
