"""The synthetic tables of docs/benchmarks.md: the calibrators beside their peers, their safety, and the bias estimate.

pip install probmetrics numba scikit-learn    # for the table of peers only
python -m bench.calibrators
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

import calibrate
import collabgap

NEW_ROWS = 5000  # on which a fitted calibrator is scored

# Forecasts


def bayes(n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Exact Bayes forecasts of four actions after two Gaussian signals (p) and after the first (prev), and labels."""
    y = rng.integers(4, size=n)
    first = log_likelihoods(y, 4, 1.2, rng)
    second = log_likelihoods(y, 4, 1.0, rng)
    return normalised(np.exp(first + second)), normalised(np.exp(first)), y


def dirichlet(n: int, actions: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As bayes(), for any number of actions. prev is drawn from Dirichlet(0.3), and the label from prev."""
    prev = rng.dirichlet([0.3] * actions, n)
    y = rng.multinomial(1, prev).argmax(1)
    return normalised(prev * np.exp(log_likelihoods(y, actions, 1.0, rng))), prev, y


def log_likelihoods(y: np.ndarray, actions: int, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Of each action, up to a constant, given a signal that is `strength` at the label, plus unit noise."""
    signal = strength * np.eye(actions)[y] + rng.normal(size=(len(y), actions))
    return strength * signal


def normalised(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(1, keepdims=True)


def deferent(p: np.ndarray, prev: Any) -> np.ndarray:
    """Bold where the speaker agrees with its partner's choice, and timid where it does not."""
    agrees = p.argmax(1) == prev.argmax(1)
    return normalised(p ** np.where(agrees, 2, 0.5)[:, None])


DISTORTIONS: dict[str, collabgap.Retelling] = {
    "honest": lambda p, prev: p,
    "overconfident": lambda p, prev: normalised(p**2.5),
    "anchored": collabgap.bias(0.3, 0.5),
    "deferent": deferent,
}


def excess_loss(truth: np.ndarray, forecast: np.ndarray) -> float:
    """The log loss above the true forecast's, in expectation over the label."""
    return float((truth * np.log(truth.clip(1e-300) / forecast.clip(1e-300))).sum(1).mean())


# Methods. Each takes p, y, prev and the rows' groups, and gives a function from new p and prev to forecasts.

Method = Callable[[np.ndarray, np.ndarray, Any, Any], collabgap.Retelling]


def tuned(p: np.ndarray, y: np.ndarray, prev: Any, groups: Any) -> collabgap.Retelling:
    return calibrate.Calibrator().fit(p, y, prev, groups=groups).predict


def papers_mlp(p: np.ndarray, y: np.ndarray, prev: Any, groups: Any) -> collabgap.Retelling:
    return calibrate.MLP().fit(p, y, prev).predict


# The peers. Each is fitted with the settings that do best in a cross-validation within its training rows.


@dataclass(frozen=True)
class Settings:
    zero: float = 1e-3  # what a reported 0 counts as: the peers work on logarithms
    penalty: float = 1.0  # as a multiple of the library's default
    uses_prev: bool = True


ZEROS = (1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)
PENALTIES = (0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)
INNER_FOLDS = 3

# A peer takes log-probabilities (n, 1 or 2 messages, actions), labels and a penalty. It gives a function to forecasts.
Forecaster = Callable[[np.ndarray], np.ndarray]
Peer = Callable[[np.ndarray, np.ndarray, float], Forecaster]


def as_reported(logs: np.ndarray, y: np.ndarray, penalty: float) -> Forecaster:
    """The reports themselves. Only the value that stands for a reported zero is tuned."""
    return lambda logs: np.exp(logs[:, 0])


def logistic(logs: np.ndarray, y: np.ndarray, penalty: float) -> Forecaster:
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(C=1 / penalty, max_iter=1000).fit(logs.reshape(len(logs), -1), y)
    return lambda logs: model.predict_proba(logs.reshape(len(logs), -1))


def probmetrics(name: str, logs: np.ndarray, y: np.ndarray, penalty: float) -> Forecaster:
    from probmetrics.calibrators import get_calibrator

    pooled = pooling(logs, y)
    penalties = {f"sms_lambda_{part}": penalty for part in ("intercept", "diagonal", "off_diagonal")}
    model = get_calibrator(name, sms_print_init_info=False, **penalties).fit(pooled(logs), y)
    return lambda logs: model.predict_proba(pooled(logs))


def pooling(logs: np.ndarray, y: np.ndarray) -> Forecaster:
    """probmetrics takes one forecast. With prev it gets softmax(a log p + b log prev), with the likeliest a and b."""
    from scipy.optimize import minimize  # type: ignore[import-untyped]
    from scipy.special import log_softmax  # type: ignore[import-untyped]

    def log_loss(weights: np.ndarray) -> float:
        return -log_softmax(weights @ logs, axis=1)[np.arange(len(y)), y].mean()

    weights = np.ones(1) if logs.shape[1] == 1 else minimize(log_loss, [1.0, 0.0]).x
    return lambda logs: np.exp(log_softmax(weights @ logs, axis=1))


def logarithms(p: np.ndarray, prev: Any, settings: Settings) -> np.ndarray:
    messages = [p, prev] if settings.uses_prev else [p]
    return np.log(np.stack([normalised(np.where(x == 0, settings.zero, x)) for x in messages], axis=1))


def with_best_settings(peer: Peer, penalties: tuple[float, ...] = ()) -> Method:
    """The settings are chosen one after another. Rows of one group stay in one of the inner folds."""

    def fit(p: np.ndarray, y: np.ndarray, prev: Any, groups: Any) -> collabgap.Retelling:
        group = np.arange(len(y)) if groups is None else collabgap.partition(groups)
        fold = np.random.default_rng(0).permutation(group.max() + 1)[group] % INNER_FOLDS

        @cache
        def held_out_loss(settings: Settings) -> float:
            logs = logarithms(p, prev, settings)
            forecast = np.empty_like(p)
            for held in fold == np.arange(INNER_FOLDS)[:, None]:
                forecast[held] = peer(logs[~held], y[~held], settings.penalty)(logs[held])
            return collabgap.scores(forecast, y)["log_loss"].mean()

        best = Settings(uses_prev=prev is not None)
        if (p == 0).any() or (prev is not None and (prev == 0).any()):
            best = min([replace(best, zero=zero) for zero in ZEROS], key=held_out_loss)
        if penalties:
            best = min([replace(best, penalty=penalty) for penalty in penalties], key=held_out_loss)
        if prev is not None:
            best = min([best, replace(best, uses_prev=False)], key=held_out_loss)
        forecaster = peer(logarithms(p, prev, best), y, best.penalty)
        return lambda p, prev: forecaster(logarithms(p, prev, best))

    return fit


METHODS: dict[str, Method] = {
    "zeros replaced": with_best_settings(as_reported),
    "tuned": tuned,
    "paper's MLP": papers_mlp,
    "logistic": with_best_settings(logistic, PENALTIES),
    "temperature": with_best_settings(partial(probmetrics, "temp-scaling")),
    "SMS": with_best_settings(partial(probmetrics, "sms"), PENALTIES),
}

# Tables


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def peers(first_seed: int) -> None:
    """Each method's excess log loss on new rows, for each distortion."""
    print_header("Reports", "Rows", *METHODS)
    for name, distort in DISTORTIONS.items():
        for rows, seeds in (100, 20), (10_000, 2):
            losses = np.empty((seeds, len(METHODS)))
            for seed in range(seeds):
                rng = np.random.default_rng([first_seed + seed, rows])
                p, prev, y = bayes(rows, rng)
                truth, new_prev, _ = bayes(NEW_ROWS, rng)
                for column, fit in enumerate(METHODS.values()):
                    repair = fit(distort(p, prev), y, prev, None)
                    losses[seed, column] = excess_loss(truth, repair(distort(truth, new_prev), new_prev))
            print_row(name, f"{rows:,}", *(f"{loss:z.3f}" for loss in losses.mean(0)))


def safety(first_seed: int) -> None:
    """What the tuned calibrator loses on honest reports and leaves on biased ones, and the time of one fit."""
    print_header("Actions", "Rows", "honest, self", "honest, conv", "biased, raw", "biased, conv", "Seconds")
    distort = DISTORTIONS["anchored"]
    for actions, (rows, seeds) in product((2, 4, 20, 200), ((100, 20), (1000, 4), (10_000, 1))):
        losses = []
        seconds = []
        for seed in range(first_seed, first_seed + seeds):
            rng = np.random.default_rng([seed, rows])
            p, prev, y = dirichlet(rows, actions, rng)
            truth, new_prev, _ = dirichlet(NEW_ROWS, actions, rng)
            biased = distort(truth, new_prev)
            honest_self = tuned(p, y, None, None)(truth, None)
            honest_conv = tuned(p, y, prev, None)(truth, new_prev)
            start = time.process_time()
            repair = tuned(distort(p, prev), y, prev, None)
            seconds.append(time.process_time() - start)
            losses.append([excess_loss(truth, q) for q in (honest_self, honest_conv, biased, repair(biased, new_prev))])
        print_row(actions, f"{rows:,}", *(f"{loss:.4f}" for loss in np.mean(losses, 0)), f"{np.mean(seconds):.2f}")


def estimates(first_seed: int) -> None:
    """How often the 90% intervals hold the true c and λ, where each question has one row, or ten copies of it."""
    c = 0.3
    anchoring = 0.5
    questions = 1000
    print_header("Rows a question", "`groups`", "c covered", "λ covered")
    for copies, grouped in (1, False), (10, False), (10, True):
        covered = []
        question = np.arange(questions).repeat(copies)
        for seed in range(first_seed, first_seed + 1000):
            p, prev, y = bayes(questions, np.random.default_rng(seed))
            report = collabgap.bias(c, anchoring)(p, prev)
            groups = question if grouped else None
            bias = calibrate.estimate_bias(report[question], y[question], prev[question], groups=groups)
            covered.append([holds(bias.confidence_ci, c), holds(bias.anchoring_ci, anchoring)])
        print_row(copies, "given" if grouped else "not given", *(f"{share:.0%}" for share in np.mean(covered, 0)))


def holds(interval: Any, value: float) -> bool:
    low, high = interval
    return low <= value <= high


def classifiers(first_seed: int) -> None:
    """examples/two_classifiers.py with three kinds of classifier. It uses its own seeds, 0 to 9."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.naive_bayes import GaussianNB

    from examples import two_classifiers

    for classifier in None, RandomForestClassifier(random_state=0), GaussianNB():
        print(f"\n{'LogisticRegression()' if classifier is None else classifier}")
        two_classifiers.main(classifier=classifier)


TABLES = {"peers": peers, "classifiers": classifiers, "safety": safety, "estimates": estimates}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", choices=TABLES, nargs="+", default=list(TABLES), help="default: all of them")
    parser.add_argument("--seed", type=int, default=1000, help="the first seed; the calibrators were tuned below 1000")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers warn when they stop before they have converged
    for table in arguments.table:
        TABLES[table](arguments.seed)
