"""The simplest use of the idea: two frozen classifiers, and the second one's report calibrated on the first one's.

    pip install scikit-learn
    python examples/two_classifiers.py

Alice's classifier sees the top half of a digit, and Bob's the bottom half. Neither is trained to listen to the other.
Conversation calibration joins them, and is compared with the usual ways to do that.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

sys.path.insert(0, str(Path(__file__).parents[1]))  # the modules are in the clone's root

import calibrate
import collabgap


def joined_forecasts(seed: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each method's forecasts for the test rows of one random split, and those rows' labels."""
    pixels, digits = load_digits(return_X_y=True)  # 1,797 images of 8 × 8
    rows = np.random.default_rng(seed).permutation(len(digits))
    training, calibration, test = np.split(rows, [600, 1200])

    def frozen_classifier(view: np.ndarray) -> np.ndarray:
        """Its reports about all rows, (1797, 10). It has seen only the training rows."""
        return LogisticRegression(max_iter=1000).fit(view[training], digits[training]).predict_proba(view)

    alice = frozen_classifier(pixels[:, :32] / 16)
    bob = frozen_classifier(pixels[:, 32:] / 16)
    product = alice * bob
    forecasts = {
        "Alice alone": alice,
        "Bob alone": bob,
        "their mean": (alice + bob) / 2,
        "their product": product / product.sum(1, keepdims=True),
    }

    # The other methods learn from the calibration rows. Stacking chooses its penalty on them, by cross-validation.
    features = np.log(np.hstack([alice, bob]))  # (1797, 20)
    regression = LogisticRegression(solver="newton-cg")
    stack = GridSearchCV(regression, {"C": np.logspace(-2, 1, 7)}, scoring="neg_log_loss")
    stack.fit(features[calibration], digits[calibration])
    forecasts["stacked logistic regression"] = stack.predict_proba(features)

    # §4: Bob's report is calibrated, given Alice's as the previous message.
    for name, calibrator in ("the paper's MLP", calibrate.MLP()), ("our tuned calibrator", calibrate.Calibrator()):
        calibrator.fit(bob[calibration], digits[calibration], prev=alice[calibration])
        forecasts[f"calibrated, {name}"] = calibrator.predict(bob, prev=alice)

    return {name: forecast[test] for name, forecast in forecasts.items()}, digits[test]


def main(splits: int = 10) -> dict[str, float]:
    results = [joined_forecasts(seed) for seed in range(splits)]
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
