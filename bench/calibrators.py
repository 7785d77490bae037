"""The synthetic tables of docs/benchmarks.md: the calibrators beside their peers, their safety, and the bias estimate.

pip install probmetrics numba scikit-learn    # for the table of peers only
python -m bench.calibrators
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

import calibrate
import collabgap

NEW_ROWS = 5000  # on which a fitted calibrator is scored

# Forecasts


def bayes(n: int, rng: np.random.Generator, news: float = 1.0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Exact Bayes forecasts of four actions after two Gaussian signals (p) and after the first (prev), and labels."""
    y = rng.integers(4, size=n)
    first = log_likelihoods(y, 4, 1.2, rng)
    second = log_likelihoods(y, 4, news, rng)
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


def raw(p: np.ndarray, y: np.ndarray, prev: Any, groups: Any) -> collabgap.Retelling:
    return lambda p, prev: p


def tuned(p: np.ndarray, y: np.ndarray, prev: Any, groups: Any) -> collabgap.Retelling:
    return calibrate.Calibrator().fit(p, y, prev, groups=groups).predict


def papers_mlp(p: np.ndarray, y: np.ndarray, prev: Any, groups: Any) -> collabgap.Retelling:
    return calibrate.MLP().fit(p, y, prev).predict


def logistic(p: np.ndarray, y: np.ndarray, prev: Any, groups: Any) -> collabgap.Retelling:
    from sklearn.linear_model import LogisticRegression

    def features(p: np.ndarray, prev: Any) -> np.ndarray:
        return np.hstack([np.log(without_zeros(x)) for x in (p, prev) if x is not None])

    model = LogisticRegression(max_iter=1000).fit(features(p, prev), y)
    return lambda p, prev: model.predict_proba(features(p, prev))


def probmetrics(name: str) -> Method:
    def fit(p: np.ndarray, y: np.ndarray, prev: Any, groups: Any) -> collabgap.Retelling:
        from probmetrics.calibrators import get_calibrator

        model = get_calibrator(name, sms_print_init_info=False).fit(without_zeros(p), y)
        return lambda p, prev: model.predict_proba(without_zeros(p))

    return fit


def without_zeros(p: np.ndarray) -> np.ndarray:
    """The peers work on logarithms, so they get 0.001 in place of 0."""
    return normalised(np.where(p == 0, 1e-3, p))


METHODS: dict[str, Method] = {
    "raw": raw,
    "tuned": tuned,
    "paper's MLP": papers_mlp,
    "logistic": logistic,
    "temperature": probmetrics("temp-scaling"),
    "SMS": probmetrics("sms"),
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
        for rows, seeds in (100, 40), (1000, 12), (10_000, 4):
            losses = np.empty((seeds, len(METHODS)))
            for seed in range(seeds):
                rng = np.random.default_rng([first_seed + seed, rows])
                p, prev, y = bayes(rows, rng)
                truth, new_prev, _ = bayes(NEW_ROWS, rng)
                for column, fit in enumerate(METHODS.values()):
                    repair = fit(distort(p, prev), y, prev, None)
                    losses[seed, column] = excess_loss(truth, repair(distort(truth, new_prev), new_prev))
            print_row(name, f"{rows:,}", *(f"{loss:.3f}" for loss in losses.mean(0)))


def safety(first_seed: int) -> None:
    """What the tuned calibrator loses on honest reports and leaves on biased ones, and the time of one fit."""
    print_header("Actions", "Rows", "honest, self", "honest, conv", "biased, raw", "biased, conv", "Seconds")
    distort = DISTORTIONS["anchored"]
    for actions, (rows, seeds) in product((2, 4, 20, 100, 200), ((100, 40), (1000, 8), (10_000, 2))):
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


TABLES = {"peers": peers, "safety": safety, "estimates": estimates}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", choices=TABLES, nargs="+", default=list(TABLES), help="default: all of them")
    parser.add_argument("--seed", type=int, default=1000, help="the first seed; the calibrators were tuned below 1000")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers warn when they stop before they have converged
    for table in arguments.table:
        TABLES[table](arguments.seed)
