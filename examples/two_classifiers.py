"""The simplest use of the idea: calibrate one frozen classifier's report, given the report of another.

    pip install scikit-learn
    python examples/two_classifiers.py

Alice's classifier sees the top half of a digit, and Bob's the bottom half. Neither is trained to listen to the other.
Conversation calibration joins them, and is compared with the usual ways to do that.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

sys.path.insert(0, str(Path(__file__).parents[1]))  # the modules are in the clone's root

import calibrate
import collabgap


def joined_forecasts(seed: int, classifier: Any) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return each method's forecasts for the test rows of one random split, and the labels of those rows."""
    pixels, digits = load_digits(return_X_y=True)  # 1,797 images of 8 × 8
    rows = np.random.default_rng(seed).permutation(len(digits))
    training, calibration, test = np.split(rows, [600, 1200])

    def frozen_classifier(view: np.ndarray) -> np.ndarray:
        """Fit a classifier on the training rows, and return its reports about all rows: (1797, 10)."""
        return clone(classifier).fit(view[training], digits[training]).predict_proba(view)

    alice = frozen_classifier(pixels[:, :32] / 16)
    bob = frozen_classifier(pixels[:, 32:] / 16)
    product = (alice + 1e-12) * (bob + 1e-12)  # some classifiers report exact zeros
    forecasts = {
        "Alice alone": alice,
        "Bob alone": bob,
        "their mean": (alice + bob) / 2,
        "their product": product / product.sum(1, keepdims=True),
    }

    # The other methods learn from the calibration rows. Stacking is logistic regression on the logarithms of both
    # reports. It chooses its penalty, and the number that it adds before the logarithm, by cross-validation.
    reports = np.hstack([alice, bob])  # (1797, 20)
    logarithm = FunctionTransformer(lambda p, floor: np.log(p + floor))
    stack = Pipeline([("log", logarithm), ("regression", LogisticRegression(solver="newton-cg"))])
    floors = [{"floor": floor} for floor in (1e-30, 1e-12, 1e-3, 0.01, 0.1)]
    choices = {"log__kw_args": floors, "regression__C": np.logspace(-4, 1, 11)}
    search = GridSearchCV(stack, choices, scoring="neg_log_loss", cv=3).fit(reports[calibration], digits[calibration])
    forecasts["stacked logistic regression"] = search.predict_proba(reports)

    # §4: Bob's report is calibrated, given Alice's as the previous message.
    for name, calibrator in ("the paper's MLP", calibrate.MLP()), ("our tuned calibrator", calibrate.Calibrator()):
        calibrator.fit(bob[calibration], digits[calibration], prev=alice[calibration])
        forecasts[f"calibrated, {name}"] = calibrator.predict(bob, prev=alice)

    return {name: forecast[test] for name, forecast in forecasts.items()}, digits[test]


def main(splits: int = 10, classifier: Any = None) -> dict[str, float]:
    """`classifier` may be any scikit-learn classifier with predict_proba. The default is logistic regression."""
    if classifier is None:
        classifier = LogisticRegression(max_iter=1000)
    results = [joined_forecasts(seed, classifier) for seed in range(splits)]
    print(f"Means over {splits} random splits, each with {len(results[0][1])} test digits.")
    print(f"{'':<34}{'accuracy':<10}log loss")
    log_losses = {}  # each method's, in each split
    for name in results[0][0]:
        scores = [collabgap.scores(forecasts[name], labels) for forecasts, labels in results]
        accuracy = np.mean([score["accuracy"] for score in scores])
        log_losses[name] = np.array([score["log_loss"].mean() for score in scores])
        print(f"{name:<34}{accuracy:<10.3f}{log_losses[name].mean():.3f}")

    means = {name: float(losses.mean()) for name, losses in log_losses.items()}
    best, second, *_ = sorted(means, key=lambda name: means[name])
    wins = np.sum(log_losses[best] < log_losses[second])
    print(f'The lowest log loss is that of "{best}". It beats "{second}" in {wins} of the {splits} splits.')
    return means


if __name__ == "__main__":
    main()
