"""Measuring and repairing the reports in a conversation (§4, App. E.3). This module needs only NumPy.

The paper's parts come first: calibration_loss (App. E.3.2), and MLP, the calibrator of §5.2. "Ours" marks what we
added: the tuned Calibrator, which is a weighted mean of three forecasters, the loss's noise floor, an estimate of §4's
bias, and calibrator files. A file holds one calibrator for each round, or one for each speaker in a round.

    n, d  the number of rows, and the number of actions
    p     (n, d): the speaker's reports, which are the probabilities that the speaker stated
    prev  (n, d): the message that the speaker had received, or None
    y     (n,): the correct action, as the position of its column in p
    u     the uniform forecast, 1 / d
    c, λ  §4's bias: the confidence factor, and the anchoring towards prev

A calibrator that is fitted with prev does the paper's conversation calibration. Without prev, it does self-calibration.
A row of p or prev that is all NaN is missing. A missing row is neither fitted nor scored, and its forecast is NaN.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

# The conversation calibration loss (App. E.3.2)


def calibration_loss(p: Any, y: Any, prev: Any = None, bins: int = 10) -> float:
    """Return App. E.3.2's loss, Σ (n_cell / n) ‖mean forecast − mean outcome‖₂, over the joint bins of p and prev."""
    p, y, prev, _ = _examples(p, y, prev)
    n, d = p.shape
    cell = _cells(_side_by_side(p, prev), bins)  # (n,)
    n_cell = np.bincount(cell)  # (cells,)
    error = p - np.eye(d)[y]  # (n, d): forecast − outcome
    mean_error = _sum_by(cell, error) / n_cell[:, None]  # (cells, d)
    return float(np.sum(n_cell / n * np.linalg.norm(mean_error, axis=1)))


def _cells(x: np.ndarray, bins: int) -> np.ndarray:
    """Return each row's cell, numbered from 0. Rows share a cell if all their probabilities fall in the same bins."""
    if bins not in range(1, 10_001):
        raise ValueError(f"{bins} bins is out of range. Use a whole number from 1 to 10,000.")
    nudge = 1e-7 * max(bins, 10)  # 0.7 is stored a little below 0.7, and still belongs to the bin that starts there
    binned = np.minimum(x * bins + nudge, bins - 1).astype(np.int16, order="C")
    # Viewing each row as one value is much faster than np.unique(binned, axis=0).
    rows = binned.view(f"V{binned[0].nbytes}").ravel()
    return np.unique(rows, return_inverse=True)[1]


def _side_by_side(p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
    return p if prev is None else np.hstack([p, prev])


def _sum_by(group: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Add up the rows of `values` that have the same number in `group`."""
    return np.column_stack([np.bincount(group, column) for column in values.T])


# The paper's calibrator (§5.2, App. E.3)

_Weights = dict[str, np.ndarray]  # w1 (inputs, width), b1 (width,), w2 (width, d), b2 (d,)
_BATCH = 256


class MLP:
    """The paper's calibrator applies Linear(d or 2d → 16d), GELU and Linear(→ d) to the raw probabilities.

    The authors train it for 10,000 steps of AdamW at a learning rate of 1e-4. Our fit() trains the same model with
    different settings, and in far fewer steps. If `actions` names the columns of p, the labels may be those names,
    given as text.
    """

    def __init__(self, seed: int = 0, actions: Sequence[str] | None = None) -> None:
        self.seed = seed
        self.actions = _listed(actions)
        self.uses_prev = False
        self._weights: _Weights = {}

    def fit(self, p: Any, y: Any, prev: Any = None) -> Self:
        """Minimise the cross-entropy with Adam, on random batches of rows."""
        p, y, prev, _ = _examples(p, y, prev, self.actions)
        self.uses_prev = prev is not None
        steps = min(200 + len(p) // 5, 5000)  # about 50 passes over the rows; more than 5,000 steps gain nothing
        self._weights = _fit_mlp(p, y, prev, steps, np.random.default_rng(self.seed))
        return self

    def predict(self, p: Any, prev: Any = None, *, speaker: Any = None) -> np.ndarray:
        """Return the calibrated forecasts (n, d), in the order of self.actions. One report (d,) gives one forecast.

        This calibrator ignores `speaker`, which matters only in a round with several speakers. See load().
        """
        return _checked_forecasts(self, p, prev)

    def _forecast(self, p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
        return _mlp_forecast(self._weights, p, prev)


def _fit_mlp(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None, steps: int, rng: np.random.Generator) -> _Weights:
    n, d = p.shape
    x = _side_by_side(p, prev)  # (n, d or 2d)
    outcome = np.eye(d, dtype=np.float32)[y]  # (n, d): one-hot

    # A report and the message before it are strongly correlated, which makes gradient descent slow.
    # So the network is trained on inputs that a linear map has made uncorrelated.
    centre, whiten = _whitening(x)
    x = ((x - centre) @ whiten).astype(np.float32)

    weights = _initial_weights(x.shape[1], 16 * d, d, rng)
    adam = _Adam(weights, steps, learning_rate=0.03, penalty=3 / n)  # the penalty curbs overfitting on few rows
    for _ in range(steps):
        batch = rng.integers(n, size=_BATCH)
        layers = _forward(weights, x[batch])
        # The cross-entropy −log softmax(logits)[y] has the gradient softmax(logits) − onehot(y).
        d_logits = (_softmax(layers.logits) - outcome[batch]) / _BATCH
        adam.step(_backward(weights, layers, d_logits))

    # We fold the whitening into the first layer, which is also linear, so that the layer reads raw probabilities.
    weights["w1"] = whiten @ weights["w1"]
    weights["b1"] = weights["b1"] - centre @ weights["w1"]
    return weights


def _mlp_forecast(weights: _Weights, p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
    return _softmax(_forward(weights, _side_by_side(p, prev)).logits)


class _Layers(NamedTuple):
    """These are the values that a forward pass computes. The backward pass needs them for the gradient."""

    x: np.ndarray  # (B, inputs)
    z: np.ndarray  # (B, width): the first Linear's output
    gate: np.ndarray  # (B, width): GELU(z) = z · gate
    hidden: np.ndarray  # (B, width)
    logits: np.ndarray  # (B, d)


def _forward(weights: _Weights, x: np.ndarray) -> _Layers:
    """Apply Linear, GELU and Linear. We use GELU's usual sigmoid approximation, because NumPy has no normal CDF."""
    z = x @ weights["w1"] + weights["b1"]
    gate = 0.5 + 0.5 * np.tanh(1.702 / 2 * z.astype(np.float32))  # sigmoid(1.702 z), in a form that cannot overflow
    hidden = z * gate
    logits = hidden @ weights["w2"] + weights["b2"]
    return _Layers(x, z, gate, hidden, logits)


def _backward(weights: _Weights, layers: _Layers, d_logits: np.ndarray) -> _Weights:
    """Backpropagate from the logits to each weight. A name d_v means the loss's gradient with respect to v."""
    x, z, gate, hidden, _ = layers
    d_hidden = d_logits @ weights["w2"].T  # (B, width)
    d_z = d_hidden * gate * (1 + 1.702 * z * (1 - gate))  # GELU's derivative, by the product rule
    return {
        "w1": x.T @ d_z,
        "b1": d_z.sum(0),
        "w2": hidden.T @ d_logits,
        "b2": d_logits.sum(0),
    }


class _Adam:
    """Adam divides each weight's recent mean gradient by that gradient's recent size, so weights learn at one pace.

    The learning rate falls linearly to 0 over `steps`.
    An L2 penalty adds penalty / 2 times the sum of the squared entries of each two-dimensional weight to the loss.
    """

    def __init__(self, weights: _Weights, steps: int, learning_rate: float, penalty: float) -> None:
        self.weights = weights
        self.steps = steps
        self.learning_rate = learning_rate
        self.penalty = penalty
        self.done = 0
        self.mean = {name: np.zeros_like(weight) for name, weight in weights.items()}
        self.mean_square = {name: np.zeros_like(weight) for name, weight in weights.items()}

    def step(self, gradients: _Weights) -> None:
        """Change the weights in place."""
        self.done += 1
        learning_rate = self.learning_rate * (1 - self.done / self.steps)
        for name, weight in self.weights.items():
            gradient = gradients[name]
            if weight.ndim == 2:
                gradient = gradient + self.penalty * weight
            mean = self.mean[name]
            mean_square = self.mean_square[name]
            mean += (gradient - mean) / 10  # over about the last 10 steps: β₁ = 0.9
            mean_square += (gradient**2 - mean_square) / min(self.done, 100)  # the last 100, or all so far: β₂ = 0.99
            weight -= learning_rate * mean / (np.sqrt(mean_square) + 1e-8)


def _initial_weights(inputs: int, width: int, d: int, rng: np.random.Generator) -> _Weights:
    """Make the first layer random and the second layer zero, so that the logits start at zero."""
    return {
        "w1": rng.normal(0, inputs**-0.5, (inputs, width)).astype(np.float32),
        "b1": np.zeros(width, np.float32),
        "w2": np.zeros((width, d), np.float32),
        "b2": np.zeros(d, np.float32),
    }


def _whitening(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a centre and a matrix that make the columns of (x − centre) @ matrix uncorrelated, with variance 1."""
    centre = x.mean(0)
    covariance = (x - centre).T @ (x - centre) / len(x)
    variances, directions = np.linalg.eigh(covariance)
    # Probabilities sum to 1, so some directions do not vary at all. The 1e-4 keeps their noise from being blown up.
    return centre, directions / np.sqrt(variances + 1e-4)


def _softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    odds = np.exp(np.maximum(shifted, -60))  # no action is ever impossible
    return odds / odds.sum(1, keepdims=True)


# Ours: the tuned calibrator

_MOST_ROWS = 200_000  # more rows would only add time
_Z90 = 1.6449  # 90% of a normal distribution lies within this many standard deviations


class Calibrator:
    """Our calibrator is safe to use on few rows. Its forecast is a weighted mean of three forecasters:

        the map           is a formula that undoes §4's bias or applies a temperature. It has few parameters,
                          so it can learn from 100 rows.
        the paper's MLP   can learn any smooth distortion, given enough rows.
        a linear model    reads log-probabilities, and can learn which actions a speaker confuses.

    Each forecaster's weight depends on how well it forecasts held-out rows. `actions` means the same as in MLP.
    """

    def __init__(self, *, seed: int = 0, actions: Sequence[str] | None = None) -> None:
        self.seed = seed
        self.actions = _listed(actions)
        self.uses_prev = False
        self._weights: _Weights = {}

    def fit(self, p: Any, y: Any, prev: Any = None, *, groups: Any = None) -> Self:
        """Fit the calibrator. Rows that share an id in `groups`, such as a question's id, need not be independent."""
        p, y, prev, present = _examples(p, y, prev, self.actions)
        self.uses_prev = prev is not None
        rng = np.random.default_rng(self.seed)
        rows = _Rows(p, y, prev, _group_numbers(groups, present))
        rows = rows.take(rng.permutation(len(p))[:_MOST_ROWS])

        mixture = _choose_mixture(rows, rng)
        weights = {"mixture": mixture} | _fit_map(rows)
        if mixture[_MLP]:
            weights |= _fit_quick_mlp(rows, rng)
        if mixture[_LINEAR]:
            weights |= _fit_linear(rows, rng)
        self._weights = weights
        return self

    def predict(self, p: Any, prev: Any = None, *, speaker: Any = None) -> np.ndarray:
        """Return the calibrated forecasts, as MLP.predict does."""
        return _checked_forecasts(self, p, prev)

    def _forecast(self, p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
        if "mixture" not in self._weights:
            return _format_1_forecast(self._weights, p, prev)
        shares = zip(self._weights["mixture"], [_map_forecast, _mlp_forecast, _linear_forecast], strict=True)
        return np.sum([share * forecast(self._weights, p, prev) for share, forecast in shares if share], axis=0)


class _Rows(NamedTuple):
    p: np.ndarray
    y: np.ndarray
    prev: np.ndarray | None
    group: np.ndarray

    def take(self, rows: np.ndarray | slice) -> _Rows:
        return _Rows(self.p[rows], self.y[rows], _take(self.prev, rows), _renumbered(self.group[rows]))


def _identity(actions: list[str], uses_prev: bool) -> Calibrator:
    """Return a calibrator that leaves reports unchanged. `train.py calibrate` stores it where no repair is needed."""
    calibrator = Calibrator(actions=actions)
    calibrator.uses_prev = uses_prev
    theta = np.zeros((1, _INTERCEPTS + len(actions)))
    calibrator._weights = {"mixture": _MAP_ALONE, "knobs": theta, "zeros": np.array([1e-300]), "shares": np.ones(1)}
    return calibrator


# The weights of the three forecasters

_MAP, _MLP, _LINEAR = range(3)
_MAP_ALONE = np.array([1.0, 0, 0])
_MIXTURES = np.array([[6 - mlp - linear, mlp, linear] for mlp in range(7) for linear in range(7 - mlp)]) / 6  # (28, 3)
_PREFERENCE = 3.0  # in nats: the prior prefers the map, which keeps honest reports almost unchanged
_MOST_HELD_OUT = 6000  # this many rows are enough to choose three weights
# The MLP's size grows with the square of the number of actions. With 200 actions, one fit would take a minute.
_MOST_ACTIONS_FOR_MLP = 30


def _choose_mixture(rows: _Rows, rng: np.random.Generator) -> np.ndarray:
    """Return the forecasters' weights: the posterior mean of the candidate mixtures, given held-out rows."""
    n, d = rows.p.shape
    if rows.group.max() < 10 or n < max(120, 30 * d):  # with so little data, only the map can be fitted well
        return _MAP_ALONE
    mixtures = _MIXTURES if d <= _MOST_ACTIONS_FOR_MLP else _MIXTURES[_MIXTURES[:, _MLP] == 0]
    chances = mixtures @ _held_out_chances(rows, rng)  # (mixtures, held-out rows)
    log_likelihood = np.log(chances).sum(1) / _design_effect(rows)
    [posterior] = _softmax(np.array([log_likelihood + _PREFERENCE * mixtures[:, _MAP]]))
    mixture = posterior @ mixtures
    mixture[mixture < 0.02] = 0  # a forecaster with so little weight is not worth fitting
    return mixture / mixture.sum()


def _held_out_chances(rows: _Rows, rng: np.random.Generator) -> np.ndarray:
    """Return (3, rows): the probability that each forecaster gives to a row's label when fitted on the other folds."""
    fold = rng.permutation(rows.group.max() + 1)[rows.group] % 3
    chances = []
    for number in range(3):
        seen = rows.take(fold != number)
        p, y, prev, _ = rows.take(np.flatnonzero(fold == number)[:_MOST_HELD_OUT])
        forecasts = np.zeros((3, *p.shape))
        forecasts[_MAP] = _map_forecast(_fit_map(seen), p, prev)
        forecasts[_LINEAR] = _linear_forecast(_fit_linear(seen, rng), p, prev)
        if p.shape[1] <= _MOST_ACTIONS_FOR_MLP:
            forecasts[_MLP] = _mlp_forecast(_fit_quick_mlp(seen, rng), p, prev)
        chances.append(forecasts[:, np.arange(len(y)), y])
        if np.sum(fold <= number) >= _MOST_HELD_OUT:
            break
    return np.hstack(chances)


def _fit_quick_mlp(rows: _Rows, rng: np.random.Generator) -> _Weights:
    """Fit the paper's MLP in fewer steps than MLP.fit takes, because Calibrator.fit does this up to four times."""
    steps = min(100 + len(rows.p) // 5, 1500)
    return _fit_mlp(rows.p, rows.y, rows.prev, steps, rng)


# The linear model is  softmax(power · log p + prev_power · log prev + log-probabilities @ matrix + intercepts).
#
# The two powers are not penalised. So with few rows the model is close to a weighted product of the two messages,
# and with many rows it is logistic regression on their logarithms.


def _fit_linear(rows: _Rows, rng: np.random.Generator) -> _Weights:
    n, d = rows.p.shape
    # The floor keeps the logarithm of 0 finite. We scale the floor to the reports, because for a model such as
    # naive Bayes, even a probability of 1e-20 carries information.
    floor = np.median(rows.p[rows.p > 0]).clip(1e-30, 0.03)
    logs = _logs(rows.p, rows.prev, floor)  # (n, d or 2d)
    centre = logs.mean(0)
    scale = logs.std() + 1e-6
    x = ((logs - centre) / scale).astype(np.float32)
    outcome = np.eye(d, dtype=np.float32)[rows.y]

    inputs = x.shape[1]
    diagonals = np.eye(inputs, dtype=np.float32).reshape(-1, d, inputs).mT  # (messages, inputs, d): picks one message
    weights = {"matrix": np.zeros((inputs, d), np.float32), "intercepts": np.zeros((1, d), np.float32)}
    weights["powers"] = np.zeros(len(diagonals), np.float32)

    def whole_matrix() -> np.ndarray:
        return weights["matrix"] + np.einsum("m,mia->ia", weights["powers"], diagonals)

    steps = min(100 + n // 10, 1000)
    adam = _Adam(weights, steps, learning_rate=0.25, penalty=2 / n)
    for _ in range(steps):
        batch = rng.integers(n, size=_BATCH) if n > 2 * _BATCH else np.arange(n)
        logits = x[batch] @ whole_matrix() + weights["intercepts"]
        d_logits = (_softmax(logits) - outcome[batch]) / len(batch)
        d_matrix = x[batch].T @ d_logits
        d_powers = np.einsum("ia,mia->m", d_matrix, diagonals)
        adam.step({"matrix": d_matrix, "intercepts": d_logits.sum(0, keepdims=True), "powers": d_powers})

    matrix = whole_matrix().astype(float) / scale  # this folds the standardisation into the matrix
    return {"matrix": matrix, "intercepts": weights["intercepts"][0] - centre @ matrix, "floor": floor}


def _linear_forecast(weights: _Weights, p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
    return _softmax(_logs(p, prev, weights["floor"]) @ weights["matrix"] + weights["intercepts"])


def _logs(p: np.ndarray, prev: np.ndarray | None, floor: np.ndarray) -> np.ndarray:
    """Return the log-probabilities of p and prev side by side, after subtracting each message's own mean."""
    logs = np.log(_side_by_side(p, prev) + floor).reshape(len(p), -1, p.shape[1])  # (n, messages, d)
    return (logs - logs.mean(2, keepdims=True)).reshape(len(p), -1)


def _log_losses(logits: np.ndarray, outcome: np.ndarray) -> np.ndarray:
    """Return −log softmax(logits)[y]. We avoid _softmax, whose cap at 60 nats would leave a fit stuck on a plateau."""
    shifted = logits - logits.max(1, keepdims=True)
    return np.log(np.exp(shifted).sum(1)) - (shifted * outcome).sum(1)


# The map is  softmax(power · log unbiased(p, prev) + prev_power · log prev + intercepts).
#
# The map's parameters form one vector, theta: the six below, and then an intercept for each action. With theta = 0,
# the map changes nothing except reported zeros. The formulas scale each parameter by a constant, so that the same
# prior suits every parameter.
_LOG_GAIN = 0  # log(1 / c)
_ANCHORING = 1  # λ
_LOG_POWER = 2  # log(1 / temperature)
_PREV_POWER = 3  # the weight of log(prev) in the logits
_SMOOTHING = 4  # how gently negative probabilities are made positive
_ZERO_VALUE = 5  # what a reported 0 stands for
_INTERCEPTS = 6
_TEMPERATURE = [_ZERO_VALUE, _LOG_POWER]  # the parameters of temperature scaling


def _map_logits(theta: np.ndarray, underflow: float, p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
    """Return the map's logits for parameters theta: invert §4's bias, apply a temperature, and add a term for prev.

    The inverse treats all probabilities below 1e-12 alike, which loses information for a model such as naive Bayes.
    So if underflow > 0, we skip the inverse and take the exact logarithm of p, with `underflow` in place of any 0.
    """
    if underflow:
        report = np.where(p == 0, underflow, p)
    else:
        report = _unbiased(theta, p, prev)
    logits = np.exp(theta[_LOG_POWER]) * np.log(report) + theta[_INTERCEPTS:] / 2
    if prev is not None:
        logits = logits + theta[_PREV_POWER] * np.log(prev + 1e-3)
    return logits


def _unbiased(theta: np.ndarray, p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
    """Solve §4's formula for the honest forecast, and make every value positive."""
    u = 1 / p.shape[1]
    p = np.where(p == 0, 0.002 * np.exp(2 * theta[_ZERO_VALUE]), p)  # a reported zero was rounded or clipped
    deviation = p - u
    if prev is not None:
        deviation = deviation - theta[_ANCHORING] * (prev - u)
    honest = u + np.exp(theta[_LOG_GAIN]) * deviation

    # An inverse that overshoots gives negative values, so we return a smooth version of max(honest, 0).
    # The larger the correction is, the more we smooth.
    radius = 0.02 * np.hypot(theta[_LOG_GAIN], theta[_ANCHORING]) * np.exp(3 * theta[_SMOOTHING])
    return (honest + np.sqrt(honest**2 + radius**2)) / 2 + 1e-12


def _map_forecast(weights: _Weights, p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
    """Return the map's forecast, which is the weighted mean of its fitted models' forecasts.

    In `weights` and in saved files, theta has the key "knobs", and underflow has the key "zeros".
    """
    underflows = weights.get("zeros", np.zeros(len(weights["shares"])))  # older files do not have this key
    forecast = np.zeros(p.shape)
    for share, theta, underflow in zip(weights["shares"], weights["knobs"], underflows, strict=True):
        forecast += share * _softmax(_map_logits(theta, underflow, p, prev))
    return forecast


class _Model(NamedTuple):
    """A model is the map with only some parameters free. These parameters have normal priors around zero."""

    free: list[int]  # the parameters that are fitted. The others stay at zero.
    underflow: float = 0.0  # see _map_logits
    intercept_prior: float = 1.0  # the prior's standard deviation for the intercepts. For other parameters it is 1.


def _fit_map(rows: _Rows) -> _Weights:
    """Fit the map by Bayesian model averaging: fit a few models, and weight each model by its evidence."""
    d = rows.p.shape[1]
    rows = rows.take(slice(max(40_000 // d, 2000)))  # the map has few parameters, so these rows are enough
    row_weight = 1 / _design_effect(rows)
    # Column-major arrays make the many sums over a few actions several times faster.
    p = np.asfortranarray(rows.p)
    outcome = np.asfortranarray(np.eye(d, dtype=bool)[rows.y])
    prev = None if rows.prev is None else np.asfortranarray(rows.prev)

    models = _models(p, prev)
    fits = [_fit_model(model, p, outcome, prev, row_weight) for model in models]
    best = models[np.argmax([log_evidence for _, log_evidence in fits])]

    # Two more models have intercepts. Small intercepts correct a speaker who favours one action, and large intercepts
    # correct reports that are far off as a whole.
    intercepts = list(range(_INTERCEPTS, _INTERCEPTS + d))
    for base, prior in (best, 1.0), (_Model(_TEMPERATURE), 10.0):
        models.append(_Model(base.free + intercepts, base.underflow, prior))
        fits.append(_fit_model(models[-1], p, outcome, prev, row_weight))

    thetas = np.array([theta for theta, _ in fits])
    underflows = np.array([model.underflow for model in models])
    [shares] = _softmax(np.array([[log_evidence for _, log_evidence in fits]]))
    kept = shares > 1e-3
    return {"knobs": thetas[kept], "zeros": underflows[kept], "shares": shares[kept]}


def _models(p: np.ndarray, prev: np.ndarray | None) -> list[_Model]:
    """Return the candidate models that have no intercepts."""
    temperatures = [_TEMPERATURE]
    inverses = [[_ZERO_VALUE, _LOG_GAIN, _SMOOTHING]]  # this model inverts §4's c
    if prev is not None:
        temperatures.append([_ZERO_VALUE, _LOG_POWER, _PREV_POWER])
        inverses.append([_ZERO_VALUE, _LOG_GAIN, _SMOOTHING, _ANCHORING])  # this model inverts c and λ
        inverses.append([_ZERO_VALUE, _LOG_GAIN, _SMOOTHING, _ANCHORING, _LOG_POWER, _PREV_POWER])
    honest = [_ZERO_VALUE]
    models = [_Model(free) for free in [honest, *temperatures, *inverses]]
    least = p[p > 0].min()
    if least < 1e-12:  # try the temperature models again, with exact logarithms
        models += [_Model(free, underflow=least) for free in temperatures]
    return models


def _design_effect(rows: _Rows) -> float:
    """Return how many rows are worth one independent row.

    The result is 1 if the rows in a group are unrelated, and the group's size if they are copies of each other.
    """
    p, y, prev, group = rows
    outcome = np.eye(p.shape[1], dtype=bool)[y]
    # A row's error along p and along prev measures what the row says about the weight that each of them deserves.
    reports = [p] if prev is None else [p, prev]
    scores = np.column_stack([((outcome - p) * report).sum(1) for report in reports])  # (n, 1 or 2)
    centre, whiten = _whitening(scores)
    scores = (scores - centre) @ whiten
    variance = np.sum(_sum_by(group, scores) ** 2)  # the variance of the sum over all rows
    variance_if_independent = np.sum(scores**2) + 1e-12
    return max(variance / variance_if_independent, 1.0)


def _fit_model(
    model: _Model, p: np.ndarray, outcome: np.ndarray, prev: np.ndarray | None, row_weight: float
) -> tuple[np.ndarray, float]:
    """Minimise the log loss plus the prior's penalty by Gauss–Newton. Return theta and the model's log evidence."""
    free = model.free
    precision = np.where(np.array(free) >= _INTERCEPTS, model.intercept_prior**-2, 1)  # the prior's precision

    def loss(theta: np.ndarray) -> float:
        log_loss = _log_losses(_map_logits(theta, model.underflow, p, prev), outcome).sum()
        return row_weight * log_loss + precision @ theta[free] ** 2 / 2

    theta = np.zeros(_INTERCEPTS + p.shape[1])
    current = loss(theta)
    for _ in range(40):
        gradient, curvature = _derivatives(theta, free, model.underflow, p, outcome, prev)
        gradient = row_weight * gradient + precision * theta[free]
        curvature = row_weight * curvature + np.diag(precision)
        step = np.zeros_like(theta)
        step[free] = -np.linalg.solve(curvature, gradient)
        step /= max(1, np.abs(step).max())
        while (tried := loss(theta + step)) > current and np.abs(step).max() > 1e-8:
            step /= 2
        theta = theta + step
        gained = current - tried
        current = tried
        if gained < 0.01:
            break
    # We use Laplace's approximation, and subtract half a nat for each parameter to favour the simple models.
    log_narrowing = np.linalg.slogdet(curvature)[1] - np.log(precision).sum()  # from the prior to the posterior
    return theta, -current - log_narrowing / 2 - len(free) / 2


def _derivatives(
    theta: np.ndarray, free: list[int], underflow: float, p: np.ndarray, outcome: np.ndarray, prev: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the summed log loss's gradient and Gauss–Newton curvature.

    If `free` includes intercepts, it must include all of them, and they must come last.
    """
    logits = _map_logits(theta, underflow, p, prev)
    q = _softmax(logits).T  # (d, n)
    slopes = []  # the derivative of log q in each parameter except the intercepts, by finite differences
    for parameter in free:
        if parameter < _INTERCEPTS:
            moved = theta.copy()
            moved[parameter] += 1e-7
            slope = (_map_logits(moved, underflow, p, prev) - logits).T / 1e-7  # (d, n)
            slopes.append(slope - (slope * q).sum(0))
    jacobian = np.reshape(slopes, (len(slopes), -1))  # (parameters, d × n)
    gradient = -jacobian @ outcome.T.ravel()
    curvature = jacobian * q.ravel() @ jacobian.T
    if _INTERCEPTS not in free:
        return gradient, curvature

    # An intercept adds half its value to one logit, so we use exact derivatives.
    # Finite differences would take a pass over the rows for each action.
    intercept_gradient = (q - outcome.T).sum(1) / 2  # (d,)
    intercept_curvature = (np.diag(q.sum(1)) - q @ q.T) / 4  # (d, d)
    mixed = (np.array(slopes) * q).sum(2) / 2  # (parameters, d)
    return np.hstack([gradient, intercept_gradient]), np.block([[curvature, mixed], [mixed.T, intercept_curvature]])


# Ours: the noise floor of the binned loss


def calibration_floor(p: Any, prev: Any = None, bins: int = 10, rng: np.random.Generator | int | None = 0) -> float:
    """Return the loss that perfect calibration would show on this sample, by redrawing the outcomes from p itself."""
    p = _probabilities(p, "p")
    p, _, prev, _ = _examples(p, np.zeros(len(p)), prev)  # any labels will do, because they are redrawn
    rng = np.random.default_rng(rng)
    thresholds = p.cumsum(1)[:, :-1]
    losses = []
    for _ in range(np.clip(100_000 // len(p), 2, 100)):  # a large sample needs few redraws
        y = (rng.random((len(p), 1)) >= thresholds).sum(1)
        losses.append(calibration_loss(p, y, prev, bins))
    return float(np.mean(losses))


# Ours: an estimate of §4's c and λ


@dataclass(frozen=True)
class Bias:
    """This holds estimates of §4's c and λ with 90% intervals. λ is None if there is no previous message."""

    confidence: float
    confidence_ci: tuple[float, float]
    anchoring: float | None
    anchoring_ci: tuple[float, float] | None
    clipped: bool  # true if over 1% of the reports hold a zero. Clipping distorts the estimates and their intervals.

    @property
    def identified(self) -> bool:
        """Return whether the intervals are bounded.

        They are unbounded if the data cannot separate c from λ, or cannot show that the reports carry information.
        They are also unbounded if there are fewer than 10 groups of rows.
        """
        return math.isfinite(self.confidence_ci[1])


def estimate_bias(p: Any, y: Any, prev: Any = None, *, groups: Any = None) -> Bias:
    """Fit report = u + c (honest − u) + λ (prev − u), assuming that the honest forecast is calibrated.

    Then E[onehot(y) − u] = β₀ (report − u) + β₁ (prev − u), a linear regression with c = 1 / β₀ and λ = −β₁ / β₀.
    Rows that share an id in `groups`, such as a question's id, need not be independent.
    """
    p, y, prev, present = _examples(p, y, prev)
    group = _group_numbers(groups, present)
    n, d = p.shape
    x = _side_by_side(p, prev).reshape(n, -1, d) - 1 / d  # (n, 1 or 2 regressors, d)
    outcome = np.eye(d)[y] - 1 / d  # (n, d)
    gram = np.einsum("nia,nja->ij", x, x)
    inverse = np.linalg.pinv(gram)
    beta = inverse @ np.einsum("nia,na->i", x, outcome)

    # We compute beta's cluster-robust (sandwich) covariance from how far each group moves the estimate.
    residual = outcome - beta @ x  # (n, d)
    influence = _sum_by(group, np.einsum("nia,na->ni", x, residual)) @ inverse  # (groups, regressors)
    covariance = influence.T @ influence
    collinear = np.linalg.eigvalsh(gram)[0] < 1e-10 * n
    if collinear or len(influence) < 10:
        covariance = np.full_like(covariance, math.inf)

    clipped = bool((p.min(1) == 0).mean() > 0.01)
    c, c_ci = _fieller(1, beta[0], var_a=0, cov=0, var_b=covariance[0, 0])
    if prev is None:
        return Bias(c, c_ci, None, None, clipped)
    anchoring, ci = _fieller(-beta[1], beta[0], var_a=covariance[1, 1], cov=-covariance[0, 1], var_b=covariance[0, 0])
    return Bias(c, c_ci, anchoring, ci, clipped)


def _fieller(a: float, b: float, var_a: float, cov: float, var_b: float) -> tuple[float, tuple[float, float]]:
    """Return the ratio a / b and Fieller's interval, which holds every r for which a − r b could be zero."""
    ratio = float(a / b) if b else math.nan
    # (a − r b)² ≤ z² Var(a − r b) is a quadratic in r, and the interval lies between its roots.
    quadratic = b * b - _Z90**2 * var_b
    if quadratic <= 0:  # b itself could be zero
        return ratio, (-math.inf, math.inf)
    linear = a * b - _Z90**2 * cov
    constant = a * a - _Z90**2 * var_a
    middle = linear / quadratic
    half_width = math.sqrt(max(middle**2 - constant / quadratic, 0))
    return ratio, (float(middle - half_width), float(middle + half_width))


# Ours: files

_FORMAT = 2


class FileError(ValueError):
    """The file does not hold the calibrators that were asked for."""


class _BySpeaker:
    """This holds one calibrator for each speaker in a round. Letter case does not matter in the speakers' names."""

    def __init__(self, speakers: dict[str, MLP | Calibrator]) -> None:
        self.speakers = speakers
        first = next(iter(speakers.values()))
        self.actions = first.actions
        self.uses_prev = first.uses_prev

    def predict(self, p: Any, prev: Any = None, *, speaker: Any = None) -> np.ndarray:
        """Return the calibrated forecasts, using the calibrator of the speaker who sent these reports."""
        for name, calibrator in self.speakers.items():
            if speaker is not None and name.casefold() == str(speaker).casefold():
                return calibrator.predict(p, prev)
        raise ValueError(
            f"speaker={speaker!r:.60} is not a speaker of this round, and each speaker has its own calibrator. "
            f"Pass speaker= as one of {list(self.speakers)!r:.300}."
        )


_Round = MLP | Calibrator | _BySpeaker


def save(path: str | Path, calibrators: Sequence[_Round]) -> None:
    """Write fitted calibrators, such as one for each round, to one JSON file."""
    if isinstance(calibrators, _Round):
        raise ValueError("save() got a single calibrator, but takes a list. Pass [calibrator].")
    _write(path, calibrators)


def _write(path: str | Path, calibrators: Sequence[_Round], **notes: Any) -> None:
    entries = [_entry(calibrator) for calibrator in calibrators]
    temporary = Path(f"{path}.{os.getpid()}.tmp")  # an interrupted write leaves the old file whole
    try:
        temporary.write_text(json.dumps({"format": _FORMAT, **notes, "calibrators": entries}), "utf-8")
        temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary.unlink(missing_ok=True)


def _entry(calibrator: _Round) -> dict[str, Any]:
    if isinstance(calibrator, _BySpeaker):
        return {"speakers": {name: _entry(own) for name, own in calibrator.speakers.items()}}
    if not calibrator._weights:
        raise ValueError("a calibrator is not fitted. Call its fit() before saving.")
    return {
        "plain": isinstance(calibrator, MLP),
        "seed": calibrator.seed,
        "actions": calibrator.actions,
        "uses_prev": calibrator.uses_prev,
        "weights": {name: weight.tolist() for name, weight in calibrator._weights.items()},
    }


def load(path: str | Path) -> list[_Round]:
    """Read a file that save() or `train.py calibrate` wrote, and return one calibrator for each round.

    If the file has a calibrator for each speaker in a round, pass the speaker's name to predict() as `speaker=`.
    """
    return _parsed(Path(path).read_bytes(), path)


def _parsed(contents: bytes, path: str | Path) -> list[_Round]:
    try:
        stored = json.loads(contents)
        if stored["format"] not in (1, _FORMAT):
            raise ValueError(f"it has format {stored['format']!r}, which needs a newer collabgap")
        return [_restored(entry) for entry in stored["calibrators"]]
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        StopIteration,
    ) as error:
        reason = str(error)[:200]
        raise FileError(
            f"{path} is not a readable calibrator file ({reason}). Restore the file, or fit the calibrators again."
        ) from None


def _restored(entry: dict[str, Any]) -> Any:
    if "speakers" in entry:
        return _BySpeaker({name: _restored(own) for name, own in entry["speakers"].items()})
    kind = MLP if entry["plain"] else Calibrator
    calibrator = kind(seed=entry["seed"], actions=entry["actions"])
    calibrator.uses_prev = entry["uses_prev"]
    calibrator._weights = {name: np.array(weight, float) for name, weight in entry["weights"].items()}
    # One forecast shows whether the weights are all there and fit together.
    d = _count_actions(calibrator)
    uniform = np.full(d, 1 / d)
    forecast = calibrator.predict(uniform, uniform if calibrator.uses_prev else None)
    if not np.isfinite(forecast).all():
        raise ValueError("its forecasts are not numbers")
    return calibrator


def _format_1_forecast(weights: _Weights, p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
    """Forecast with a tuned calibrator from a file of format 1, where a network corrects the map's logits."""
    mapped = _map_forecast(weights, p, prev)
    messages = _side_by_side(p, prev)
    features = np.hstack([messages, np.log(messages + 1e-3), mapped])
    correction = _forward(weights, (features - weights["centre"]) / weights["scale"]).logits
    return _softmax(np.log(mapped) + correction)


# Helpers. Most of them check an argument, and raise an error that says what to give instead.


def _examples(p: Any, y: Any, prev: Any, actions: list[str] | None = None) -> tuple[Any, Any, Any, np.ndarray]:
    """Return p, y and prev as checked arrays without the missing rows, and a mask of the rows that were kept."""
    p, prev, present = _reports(p, prev)
    if not present.any():
        raise ValueError(f"all {len(present)} rows are NaN in p or prev. Give at least one row of probabilities.")
    y = _array(y, "y")
    if y.shape != present.shape:
        raise ValueError(f"y has shape {y.shape}. Give one label for each of the {len(present)} rows of p.")
    return p, _positions(y[present], p.shape[1], actions), prev, present


def _reports(p: Any, prev: Any) -> tuple[np.ndarray, Any, np.ndarray]:
    """Return p and prev as checked arrays without the missing rows, and a mask of the rows that were kept."""
    p = _probabilities(p, "p")
    present = ~np.isnan(p[:, 0])
    if prev is None:
        return p[present], None, present
    if isinstance(prev, tuple) and np.ndim(prev[-1]) == 2:  # if prev is a history, we use its latest message
        prev = prev[-1]
    prev = _probabilities(prev, "prev")
    if prev.shape != p.shape:
        raise ValueError(f"prev has shape {prev.shape}. Give it the shape of p, which is {p.shape}.")
    present &= ~np.isnan(prev[:, 0])
    return p[present], prev[present], present


def _array(x: Any, name: str, dtype: type | None = None) -> np.ndarray:
    try:
        array = np.asarray(x)
        return array.astype(dtype or array.dtype, copy=False)
    except (TypeError, ValueError, RuntimeError) as error:  # such as a tensor that is on a GPU, or needs gradients
        raise ValueError(
            f"NumPy cannot read {name} ({error}). Give an array, or a list with rows of equal length."
        ) from None


def _probabilities(x: Any, name: str) -> np.ndarray:
    """Return x as an (n, d) array in which each row is scaled to sum to 1, or is all NaN."""
    if hasattr(x, "keys") or hasattr(x, "columns"):  # we ignore names, so a wrong column order would go unnoticed
        raise ValueError(
            f"{name} is a {type(x).__name__}, but the names in it would be ignored. "
            "Give an array, such as frame[columns].to_numpy()."
        )
    p = np.atleast_2d(_array(x, name, float))
    way_out = f"give rows of numbers ≥ 0 that sum to 1. For two actions: np.column_stack([1 - {name}, {name}])"
    if p.ndim != 2 or p.shape[1] < 2:
        raise ValueError(f"{name} has shape {np.shape(x)}. Instead, {way_out}.")
    total = p.sum(1)
    good = (p >= 0).all(1) & (np.abs(total - 1) <= 0.1 + 1e-6)  # with room for float32's rounding
    bad = ~good & ~np.isnan(p).all(1)
    if bad.any():
        raise ValueError(
            f"row {bad.argmax()} of {name} is {p[bad][0, :4]}, with sum {total[bad][0]:g}. Instead, {way_out}."
        )
    return p / total[:, None]


def _positions(y: np.ndarray, d: int, actions: list[str] | None) -> np.ndarray:
    if actions is not None:
        y = _named_positions(y, d, actions)
    for label in dict.fromkeys(y.tolist()):
        if label not in range(d):
            raise ValueError(
                f"y holds {label!r:.40}, which is not an action. "
                f"Give positions from 0 to {d - 1}, or name the actions with a calibrator's actions= argument."
            )
    return y.astype(int)


def _named_positions(y: np.ndarray, d: int, actions: list[str]) -> np.ndarray:
    """Return the labels, with each action's name replaced by its position."""
    names = [str(action) for action in actions]
    if len(names) != d:
        raise ValueError(f"p has {d} actions, but there are {len(names)} names. Give one name for each column.")
    position = {name: i for i, name in enumerate(names)}
    if y.dtype == bool:  # True would mean the second action, even if the names are "yes" and "no"
        raise ValueError(f"the labels are booleans. Give them as text, using the names {names!r:.60}.")
    if y.dtype.kind in "iuf" and _may_be_names(y, names):
        raise ValueError(
            f"the labels could be either positions or names among {names!r:.60}. "
            "If they are names, convert them to text with y = np.asarray(y).astype(str)"
        )
    for name in names:  # "1.0" and "1" name the same action
        position.setdefault(name.removesuffix(".0"), position[name])
        position.setdefault(f"{name}.0", position[name])
    return np.array([position.get(label, label) for label in y.tolist()], object)


def _may_be_names(y: np.ndarray, names: list[str]) -> bool:
    """Return whether numeric labels are ambiguous. With the names 1 and 2, the label 1 could mean either action."""
    for position, name in enumerate(names):
        if not re.fullmatch(r"-?\d+(\.\d+)?", name) or float(name) == position:
            continue
        looks_like_a_position = name.removesuffix(".0").isdigit()
        if looks_like_a_position or float(name) in y:
            return True
    return False


def _group_numbers(groups: Any, present: np.ndarray) -> np.ndarray:
    """Return the group of each row that is present, numbered from 0. By default, each row is its own group."""
    if groups is None:
        return np.arange(present.sum())
    ids = _array(groups, "groups")
    if ids.shape != present.shape:
        raise ValueError(f"groups has shape {ids.shape}. Give one id for each of the {len(present)} rows of p.")
    missing = np.isin(ids.astype(str), ["", "None", "nan", "NaT", "<NA>"])
    if missing.any():
        raise ValueError(f"row {missing.argmax()} has no id in `groups`. Give the row an id, such as an unused number.")
    if ids.dtype == object:  # values of mixed types cannot be sorted, but their text can
        ids = ids.astype(str)
    return _renumbered(ids[present])


def _renumbered(ids: np.ndarray) -> np.ndarray:
    """Replace the distinct ids by 0, 1, 2 and so on."""
    return np.unique(ids, return_inverse=True)[1]


def _checked_forecasts(calibrator: MLP | Calibrator, p: Any, prev: Any) -> np.ndarray:
    """Return the calibrator's forecasts, after checking that p and prev match what it was fitted on.

    Missing rows stay NaN.
    """
    if not calibrator._weights:
        raise ValueError("this calibrator is not fitted. Call fit() or load() first.")
    if calibrator.uses_prev and prev is None:
        raise ValueError("this calibrator was fitted with prev, but none was given. Pass the previous message as prev.")
    if not calibrator.uses_prev and prev is not None:
        raise ValueError(
            "this calibrator was fitted without prev, but prev was given. "
            "Leave prev out, as in `lambda p, prev: calibrator.predict(p)`."
        )
    reports, prev, present = _reports(p, prev)
    d = _count_actions(calibrator)
    if reports.shape[1] != d:
        raise ValueError(f"p has {reports.shape[1]} actions, but this calibrator was fitted on {d}. Give {d} columns.")

    forecasts = np.full((len(present), d), np.nan)
    rows = np.flatnonzero(present)
    for start in range(0, len(rows), 1024):  # a block at a time, so that the hidden layer stays in the CPU's cache
        block = slice(start, start + 1024)
        forecasts[rows[block]] = calibrator._forecast(reports[block], _take(prev, block))
    return forecasts.reshape(np.shape(p))


def _count_actions(calibrator: MLP | Calibrator) -> int:
    if isinstance(calibrator, MLP):
        return len(calibrator._weights["b2"])
    return calibrator._weights["knobs"].shape[1] - _INTERCEPTS


def _take(prev: np.ndarray | None, rows: np.ndarray | slice) -> np.ndarray | None:
    return None if prev is None else prev[rows]


def _listed(actions: Sequence[str] | None) -> list[str] | None:
    """Return the names as plain Python values, because JSON cannot hold the NumPy values in a classifier's classes_."""
    if actions is None:
        return None
    names = np.asarray(actions).tolist()
    if len(set(names)) < len(names):
        raise ValueError(f"the actions {names!r:.60} repeat a name. Give each column a different name.")
    return names
