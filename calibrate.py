"""Measuring and repairing the reports in a conversation (§4, App. E.3). Needs NumPy alone.

    p     (n, actions): the speaker's reports. Lists, arrays and tensors are all accepted.
    prev  (n, actions): the message that the speaker had received, or None
    y     (n,): the correct action's index
    u     the uniform forecast

Fitted with prev, a Calibrator is the paper's conversation calibration; without it, self-calibration.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_FORMAT = 1
_Z90 = 1.6449


def calibration_loss(p: Any, y: Any, prev: Any = None, bins: int = 10) -> float:
    """App. E.3.2: Σ (n_cell / n) ‖mean forecast − mean outcome‖₂ over the joint bins of p and prev."""
    p, prev = _reports(p, prev)
    return _binned_loss(p, _labels(y, p), _cells(p, prev, bins))


def calibration_floor(p: Any, prev: Any = None, bins: int = 10, rng: np.random.Generator | int | None = 0) -> float:
    """The loss that perfect calibration would show on this sample: outcomes are redrawn from p itself."""
    p, prev = _reports(p, prev)
    rng, cell, below = np.random.default_rng(rng), _cells(p, prev, bins), p.cumsum(1)[:, :-1]
    redraws = np.clip(100_000 // len(p), 2, 100)  # a large sample needs few
    return float(np.mean([_binned_loss(p, (rng.random((len(p), 1)) >= below).sum(1), cell) for _ in range(redraws)]))


def _cells(p: np.ndarray, prev: np.ndarray | None, bins: int) -> np.ndarray:
    """Number the occupied cells only: there are bins^actions possible ones."""
    if not 1 <= bins <= 10_000:
        raise ValueError(f"{bins} bins is out of range: use 1 to 10,000")
    cell = np.zeros(len(p), np.int64)
    for column in (*p.T, *(() if prev is None else prev.T)):
        if cell.max() > 2**48:
            cell = np.unique(cell, return_inverse=True)[1]
        # 0.7 is stored a little below 0.7, and still belongs to the bin that starts there.
        cell = cell * bins + np.minimum((column * bins + 1e-7 * max(bins, 10)).astype(int), bins - 1)
    return np.unique(cell, return_inverse=True)[1]


def _binned_loss(p: np.ndarray, y: np.ndarray, cell: np.ndarray) -> float:
    gaps = np.array([np.bincount(cell, column - (y == action)) for action, column in enumerate(p.T)])
    return float(np.linalg.norm(gaps, axis=0).sum() / len(p))


@dataclass(frozen=True)
class Bias:
    """§4's c and λ with 90% intervals. λ is None where there is no previous message."""

    confidence: float
    confidence_ci: tuple[float, float]
    anchoring: float | None
    anchoring_ci: tuple[float, float] | None
    clipped: bool  # over 1% of the reports hold a zero. Clipping pulls the estimate of c toward 1.

    @property
    def identified(self) -> bool:
        """False if the intervals are unbounded: the data cannot separate c from λ, or c from no information."""
        return math.isfinite(self.confidence_ci[1])


def estimate_bias(p: Any, y: Any, prev: Any = None) -> Bias:
    """Fit report = u + c (honest − u) + λ (prev − u), given that the honest forecast is calibrated.

    Then E[onehot(y) − u] = (report − u) / c − (prev − u) λ / c, which is a linear regression.
    """
    p, prev = _reports(p, prev)
    u = 1 / p.shape[1]
    x = np.stack([p] if prev is None else [p, prev], axis=2) - u  # (n, actions, 1 or 2)
    outcome = (_labels(y, p)[:, None] == np.arange(p.shape[1])) - u
    gram = np.einsum("nai,naj->ij", x, x)
    inverse = np.linalg.pinv(gram)
    beta = inverse @ np.einsum("nai,na->i", x, outcome)
    influence = np.einsum("nai,na->ni", x, outcome - x @ beta) @ inverse  # a row's actions are not independent
    covariance = influence.T @ influence
    if np.linalg.eigvalsh(gram)[0] < 1e-10 * len(p) or len(p) < 10:
        covariance = np.full_like(covariance, math.inf)
    c, c_ci = _fieller(1, beta[0], 0, 0, covariance[0, 0])
    clipped = bool((p.min(1) == 0).mean() > 0.01)
    if prev is None:
        return Bias(c, c_ci, None, None, clipped)
    return Bias(c, c_ci, *_fieller(-beta[1], beta[0], covariance[1, 1], -covariance[0, 1], covariance[0, 0]), clipped)


def _fieller(a: float, b: float, var_a: float, cov: float, var_b: float) -> tuple[float, tuple[float, float]]:
    """The ratio a / b, and Fieller's interval: every r for which a − r b could be zero."""
    ratio, square = float(a / b) if b else math.nan, b * b - _Z90**2 * var_b
    if square <= 0:
        return ratio, (-math.inf, math.inf)
    middle = (a * b - _Z90**2 * cov) / square
    reach = math.sqrt(max(middle**2 - (a * a - _Z90**2 * var_a) / square, 0))
    return ratio, (float(middle - reach), float(middle + reach))


class Calibrator:
    """An MLP with one hidden layer, fitted by log loss, that corrects a small map of the report.

    The small map undoes §4's bias and applies a temperature, and learns from a hundred rows. The MLP
    adds to its logits under a penalty that holds it at zero until the data show what the map misses.
    plain=True gives the paper's MLP: raw probabilities in, no small map, no penalty.
    `actions` may name the columns of p, and is saved with the weights.
    """

    def __init__(self, *, plain: bool = False, seed: int = 0, actions: Sequence[str] | None = None) -> None:
        self.plain, self.seed, self.actions = plain, seed, None if actions is None else list(actions)
        self._weights: dict[str, np.ndarray] = {}
        self.uses_prev = False

    def fit(self, p: Any, y: Any, prev: Any = None) -> Calibrator:
        p, prev = _reports(p, prev)
        y, rng = _labels(y, p), np.random.default_rng(self.seed)
        rows = rng.permutation(len(p))[:_MLP_ROWS]
        p, y, prev = p[rows], y[rows], None if prev is None else prev[rows]
        self.uses_prev = prev is not None
        self._weights = {} if self.plain else _fit_small_map(p, y, prev)
        features, skip = self._inputs(p, prev)
        if self.plain:  # with no penalty, only stopping early guards the fit
            centre, scale = np.zeros(()), np.ones(())
            width, steps, penalty = 16 * p.shape[1], min(_STEPS, 20 + len(p) // 5), 0.0
        else:
            centre, scale = features.mean(0), features.std(0) + 0.01
            width, steps, penalty = 64, _STEPS, _PENALTY / len(p)
        self._weights |= {"centre": centre, "scale": scale}
        self._weights |= _fit_mlp((features - centre) / scale, skip, y, width, steps, penalty, rng)
        return self

    def predict(self, p: Any, prev: Any = None) -> np.ndarray:
        """The calibrated forecasts. A single report, of shape (actions,), gives a single forecast."""
        if not self._weights:
            raise ValueError("this calibrator is not fitted: call fit() or load() first")
        if (prev is not None) != self.uses_prev:
            raise ValueError(f"this calibrator was fitted {'with prev: pass it' if self.uses_prev else 'without prev'}")
        w, single = self._weights, _array(p).ndim == 1
        p, prev = _reports(p, prev)
        if p.shape[1] != len(w["b2"]):
            raise ValueError(f"p has {p.shape[1]} actions: this calibrator was fitted on {len(w['b2'])}")
        forecast = np.empty(p.shape)
        for start in range(0, len(p), 1024):  # a block at a time, so that the hidden layer stays in the cache
            rows = slice(start, start + 1024)
            x, skip = self._inputs(p[rows], None if prev is None else prev[rows])
            hidden = _gelu((x - w["centre"]) / w["scale"] @ w["w1"] + w["b1"])[0]
            forecast[rows] = _softmax(skip + hidden @ w["w2"] + w["b2"])
        return forecast[0] if single else forecast

    def _inputs(self, p: np.ndarray, prev: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The MLP's features, and the logits that it adds to."""
        x = p if prev is None else np.hstack([p, prev])
        if self.plain:
            return x, np.zeros(p.shape)
        settings = zip(self._weights["shares"], self._weights["knobs"], strict=True)
        mapped = np.sum([share * _softmax(_small_map(knobs, p, prev)) for share, knobs in settings], 0)
        return np.hstack([x, np.log(x + 1e-3), mapped]), np.log(mapped)

    def save(self, path: str | Path) -> None:
        save(path, [self])

    @staticmethod
    def load(path: str | Path) -> Calibrator:
        calibrators = load(path)
        if len(calibrators) != 1:
            raise ValueError(f"{path} holds {len(calibrators)} calibrators: read them with calibrate.load()")
        return calibrators[0]


# The small map's knobs, followed by one offset for each action. At zero they change nothing but exact zeros.
_GAIN, _ANCHOR, _SHARPNESS, _ECHO, _SOFTNESS, _FILL, _OFFSETS = range(7)
_MAP_ENTRIES, _MLP_ROWS = 40_000, 200_000  # more data would only add time
_STEPS = 800
_PENALTY = 30  # the precision of a normal prior on the MLP's weights


def _small_map(knobs: np.ndarray, p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
    """Logits: invert §4's bias (gain = −log c, anchor = λ), then reweigh the result and prev in log space."""
    gain, anchor, sharpness, echo, softness, fill = knobs[:_OFFSETS]
    u = 1 / p.shape[1]
    p = p + (p == 0) * 0.002 * np.exp(2 * fill)  # a reported zero was rounded or clipped
    honest = u + np.exp(gain) * (p - u - (0 if prev is None else anchor * (prev - u)))
    # An inverse that overshoots gives negative values. They bend to positive ones, as gently as it is unsure.
    bend = 0.02 * np.hypot(gain, anchor) * np.exp(3 * softness)
    logits = np.exp(sharpness) * np.log((honest + np.sqrt(honest**2 + bend**2)) / 2 + 1e-12) + knobs[_OFFSETS:] / 2
    return logits if prev is None else logits + echo * np.log(prev + 1e-3)


def _fit_small_map(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> dict[str, np.ndarray]:
    """Fit a few sets of knobs, and give each setting a share of the forecast by its evidence."""
    rows = _MAP_ENTRIES // p.shape[1]
    # Column-major arrays make the many sums over a few actions several times faster.
    p, y, prev = np.asfortranarray(p[:rows]), y[:rows], None if prev is None else np.asfortranarray(prev[:rows])
    sets = [[], [_SHARPNESS], [_GAIN, _SOFTNESS]]
    if prev is not None:
        sets += [[_GAIN, _ANCHOR, _SOFTNESS], [_SHARPNESS, _ECHO], [_GAIN, _ANCHOR, _SOFTNESS, _SHARPNESS, _ECHO]]
    fits = [_fit_knobs([*free, _FILL], p, y, prev) for free in sets]
    best = sets[np.argmax([evidence for _, evidence in fits])]
    fits.append(_fit_knobs([*best, _FILL, *range(_OFFSETS, _OFFSETS + p.shape[1])], p, y, prev))
    knobs, evidence = map(np.array, zip(*fits, strict=True))
    shares = _softmax(evidence[None])[0]
    return {"knobs": knobs[shares > 1e-3], "shares": shares[shares > 1e-3]}


def _fit_knobs(free: list[int], p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> tuple[np.ndarray, float]:
    """Gauss–Newton on the log loss, with a standard normal prior on each free knob.

    Also gives the log evidence: Laplace's approximation, less half a nat a knob to favour the simple sets.
    """
    onehot = np.asfortranarray(y[:, None] == np.arange(p.shape[1]))
    axes = np.eye(_OFFSETS + p.shape[1])[free]

    def loss(knobs: np.ndarray) -> float:
        return float(knobs @ knobs / 2 - np.log((_softmax(_small_map(knobs, p, prev)) * onehot).sum(1)).sum())

    knobs, best = 0 * axes[0], loss(0 * axes[0])
    for _ in range(40):
        logits = _small_map(knobs, p, prev)
        q = _softmax(logits).T  # (actions, n)
        slope = np.array([(_small_map(knobs + 1e-7 * axis, p, prev) - logits).T for axis in axes]) / 1e-7
        slope = (slope - (slope * q).sum(1, keepdims=True)).reshape(len(free), -1)  # of log q
        curvature = slope * q.ravel() @ slope.T + np.eye(len(free))
        step = np.linalg.solve(curvature, slope @ onehot.T.ravel() - knobs[free]) @ axes
        step /= max(1, np.abs(step).max())
        while (tried := loss(knobs + step)) > best and np.abs(step).max() > 1e-8:
            step /= 2
        knobs, best, gained = knobs + step, tried, best - tried
        if gained < 0.01:
            break
    return knobs, -best - (np.linalg.slogdet(curvature)[1] + len(free)) / 2


def _fit_mlp(
    x: np.ndarray, skip: np.ndarray, y: np.ndarray, width: int, steps: int, penalty: float, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Adam on the log loss of softmax(skip + MLP(x)), plus penalty / 2 times the squared weights."""
    (n, features), actions = x.shape, skip.shape[1]
    w = {
        "w1": rng.normal(0, features**-0.5, (features, width)),
        "b1": np.zeros(width),
        "w2": np.zeros((width, actions)),
        "b2": np.zeros(actions),
    }
    mean, square = {name: 0 * w[name] for name in w}, {name: 0 * w[name] for name in w}
    for step in range(1, steps + 1):
        rows = rng.integers(n, size=256) if n > 256 else np.arange(n)
        hidden, slope = _gelu(x[rows] @ w["w1"] + w["b1"])
        error = _softmax(skip[rows] + hidden @ w["w2"] + w["b2"]) - (y[rows, None] == np.arange(actions))
        error /= len(rows)
        back = error @ w["w2"].T * slope
        gradients = {"w1": x[rows].T @ back, "b1": back.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}
        for name, gradient in gradients.items():
            gradient += penalty * w[name]
            mean[name] += 0.1 * (gradient - mean[name])
            square[name] += (gradient**2 - square[name]) / min(step, 100)
            w[name] -= 0.02 * (1 - step / steps) * mean[name] / (np.sqrt(square[name]) + 1e-8)
    return w


def _gelu(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """GELU in its sigmoid form, and its derivative."""
    gate = 0.5 + 0.5 * np.tanh(0.851 * x.astype(np.float32))
    return x * gate, gate * (1 + 1.702 * x * (1 - gate))


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp((logits - logits.max(1, keepdims=True)).clip(-60))  # no action is ever impossible
    return weights / weights.sum(1, keepdims=True)


def save(path: str | Path, calibrators: Sequence[Calibrator]) -> None:
    """Write fitted calibrators, such as one for each round, to one JSON file."""
    if not all(c._weights for c in calibrators):
        raise ValueError("a calibrator is not fitted: call fit() before saving")
    entries = [
        {"plain": c.plain, "seed": c.seed, "actions": c.actions, "uses_prev": c.uses_prev, "weights": c._weights}
        for c in calibrators
    ]
    draft = Path(f"{path}.{os.getpid()}.tmp")
    draft.write_text(json.dumps({"format": _FORMAT, "calibrators": entries}, default=np.ndarray.tolist), "utf-8")
    draft.replace(path)


def load(path: str | Path) -> list[Calibrator]:
    """Read what save() wrote."""
    calibrators = []
    try:
        stored = json.loads(Path(path).read_text("utf-8-sig"))
        if stored["format"] != _FORMAT:
            raise ValueError(f"it has format {stored['format']}, which needs a newer collabgap")
        for entry in stored["calibrators"]:
            c = Calibrator(plain=entry["plain"], seed=entry["seed"], actions=entry["actions"])
            c.uses_prev, c._weights = entry["uses_prev"], {k: np.array(w, float) for k, w in entry["weights"].items()}
            uniform = np.ones_like(c._weights["b2"]) / len(c._weights["b2"])
            _forecasts(c.predict(uniform, uniform if c.uses_prev else None), "its output")
            calibrators.append(c)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a readable calibrator file ({error}): restore it, or fit again") from None
    return calibrators


def _array(x: Any) -> np.ndarray:
    return np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x, float)


def _forecasts(x: Any, name: str) -> np.ndarray:
    p = np.atleast_2d(_array(x))
    if p.ndim != 2 or p.shape[1] < 2 or not len(p):
        raise ValueError(f"{name} has shape {p.shape}: give (rows, actions), with two or more actions")
    total = p @ np.ones(p.shape[1])
    bad = (p < 0).any(1) | ~(np.abs(total - 1) <= 0.1)
    if bad.any():
        raise ValueError(
            f"row {bad.argmax()} of {name} is {p[bad.argmax()].tolist()}: give probabilities that sum to 1"
        )
    return p / total[:, None]


def _reports(p: Any, prev: Any) -> tuple[np.ndarray, Any]:
    p, prev = _forecasts(p, "p"), None if prev is None else _forecasts(prev, "prev")
    if prev is not None and prev.shape != p.shape:
        raise ValueError(f"prev has shape {prev.shape}: give it p's shape, {p.shape}")
    return p, prev


def _labels(y: Any, p: np.ndarray) -> np.ndarray:
    y = _array(y)
    if y.shape != (len(p),):
        raise ValueError(f"y has shape {y.shape}: give one label for each of the {len(p)} rows of p")
    bad = ~np.isin(y, np.arange(p.shape[1]))
    if bad.any():
        raise ValueError(f"row {bad.argmax()} of y is {y[bad.argmax()]:g}: give an index from 0 to {p.shape[1] - 1}")
    return y.astype(int)
