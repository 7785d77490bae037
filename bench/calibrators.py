"""Held-out log loss of the calibrator beside its peers, the bias estimate's accuracy, and their speed.

pip install probmetrics numba scikit-learn
python -m bench.calibrators
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Callable

import numpy as np

import calibrate
import collabgap


def bayes(n: int, rng: np.random.Generator, news: float = 1.0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Exact Bayes forecasts of four actions after one Gaussian signal (prev) and after a second (p), and labels."""
    y = rng.integers(4, size=n)
    first, second = (s * (s * np.eye(4)[y] + rng.normal(size=(n, 4))) for s in (1.2, news))
    return normalised(np.exp(first + second)), normalised(np.exp(first)), y


def normalised(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(1, keepdims=True)


DISTORTIONS: dict[str, collabgap.Retelling] = {
    "honest": lambda p, prev: p,
    "overconfident": lambda p, prev: normalised(p**2.5),
    "clipped": collabgap.bias(2.0),
    "anchored": collabgap.bias(0.3, 0.5),
    "rounded": collabgap.rounding(2),
    "favourite": lambda p, prev: normalised(p * [3, 1, 1, 0.5]),
    "slipped": lambda p, prev: (2 * p + np.roll(p, 1, axis=1)) / 3,
    # The calibrator was tuned on the rows above, and never on this one: the speaker is bold where it agrees
    # with its partner's choice, and timid where it does not.
    "deferent": lambda p, prev: normalised(p ** np.where(p.argmax(1) == prev.argmax(1), 2, 0.5)[:, None]),
}

Method = Callable[[np.ndarray, np.ndarray, np.ndarray], collabgap.Retelling]  # (p, y, prev) -> repair


def without_zeros(p: np.ndarray) -> np.ndarray:
    """A favour to the peers, which work on logarithms."""
    return normalised(np.where(p == 0, 1e-3, p))


def logistic(p: np.ndarray, y: np.ndarray, prev: np.ndarray) -> collabgap.Retelling:
    from sklearn.linear_model import LogisticRegression

    def features(p: np.ndarray, prev: np.ndarray) -> np.ndarray:
        return np.log(np.hstack([without_zeros(p), prev]))

    model = LogisticRegression(max_iter=1000).fit(features(p, prev), y)
    return lambda p, prev: model.predict_proba(features(p, prev))


def probmetrics(name: str) -> Method:
    def fit(p: np.ndarray, y: np.ndarray, prev: np.ndarray) -> collabgap.Retelling:
        from probmetrics.calibrators import get_calibrator

        model = get_calibrator(name, sms_print_init_info=False).fit(without_zeros(p), y)
        return lambda p, prev: model.predict_proba(without_zeros(p))

    return fit


METHODS: dict[str, Method] = {
    "ours": lambda p, y, prev: calibrate.Calibrator().fit(p, y, prev).predict,
    "none": lambda p, y, prev: lambda p, prev: p,
    "paper's MLP": lambda p, y, prev: calibrate.Calibrator(plain=True).fit(p, y, prev).predict,
    "logistic": logistic,
    "temperature": probmetrics("temp-scaling"),
    "SMS": probmetrics("sms"),
}


def excess(distortion: str, rows: int, seed: int) -> list[float]:
    """Each method's log loss above the honest forecast's, in expectation over the label, on 5,000 new rows."""
    rng = np.random.default_rng([seed, rows])
    (p, prev, y), (truth, new_prev, _) = bayes(rows, rng), bayes(5000, rng)
    distort = DISTORTIONS[distortion]
    repairs = [fit(distort(p, prev), y, prev) for fit in METHODS.values()]
    forecasts = [repair(distort(truth, new_prev), new_prev) for repair in repairs]
    return [float((truth * np.log(truth / q.clip(1e-12))).sum(1).mean()) for q in forecasts]


def compare(first_seed: int) -> None:
    print("| Forecasts | Rows |", " | ".join(METHODS), "| ours − best peer |")
    print("|---" * (len(METHODS) + 3) + "|")
    for distortion in DISTORTIONS:
        for rows, seeds in ((100, 40), (1000, 12), (10_000, 4)):
            losses = np.array([excess(distortion, rows, first_seed + seed) for seed in range(seeds)])
            lead = losses[:, 0] - losses[:, 1 + losses.mean(0)[1:].argmin()]
            cells = " | ".join(f"{loss:.4f}" for loss in losses.mean(0))
            error = lead.std(ddof=1) / seeds**0.5
            print(f"| {distortion} | {rows:,} | {cells} | {lead.mean():+.4f} ± {error:.4f} |", flush=True)


def bias_estimates(seeds: int = 1000) -> None:
    print("\n| c | λ | RMS ‖p − prev‖ | Both within 0.05 | c covered | λ covered |\n" + "|---" * 6 + "|")
    for c, anchoring, news in ((0.3, 0.5, 1.0), (0.5, 0.0, 1.0), (0.8, 0.2, 0.455), (0.3, 0.5, 0.455)):
        results = []
        for seed in range(seeds):
            p, prev, y = bayes(20_000, np.random.default_rng(seed), news)
            b = calibrate.estimate_bias(collabgap.bias(c, anchoring)(p, prev), y, prev)
            assert b.anchoring is not None and b.anchoring_ci is not None
            close = max(abs(b.confidence - c), abs(b.anchoring - anchoring)) <= 0.05
            covered = [low <= x <= high for x, (low, high) in ((c, b.confidence_ci), (anchoring, b.anchoring_ci))]
            results.append([close, *covered])
        shares = " | ".join(f"{share:.1%}" for share in np.mean(results, 0))
        print(f"| {c} | {anchoring} | {((p - prev) ** 2).sum(1).mean() ** 0.5:.3f} | {shares} |", flush=True)


def speed() -> None:
    p, prev, y = bayes(1000, np.random.default_rng(0))
    start = time.perf_counter()
    calibrate.Calibrator().fit(DISTORTIONS["anchored"](p, prev), y, prev)
    print(f"\nOne fit on 1,000 rows: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000, help="the first seed; the calibrator was tuned on 0 to 99")
    warnings.simplefilter("ignore")
    compare(parser.parse_args().seed)
    bias_estimates()
    speed()
