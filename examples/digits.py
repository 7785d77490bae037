"""Try the method on real data with random forests. Alice sees the top half of a digit, and Bob sees the bottom half.

    pip install scikit-learn
    python examples/digits.py

A random forest memorises its training rows, so its messages about those rows would be too good. We therefore train the
agents with cross_fit_rounds, our own addition, which takes each message from a forest that has not seen that row.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier

sys.path.insert(0, str(Path(__file__).parents[1]))  # the modules are in the clone's root

import calibrate
import collabgap
from collabgap import Speaker

ROUNDS = 4


def halves(pixels: np.ndarray) -> list[np.ndarray]:
    """Return Alice's and Bob's views of the 8 × 8 images. Each view has shape (n, 32)."""
    return [pixels[:, :32], pixels[:, 32:]]


def features(view: np.ndarray, received: np.ndarray | None) -> np.ndarray:
    return view if received is None else np.hstack([view, received])


def main(seed: int = 0, trees: int = 200) -> dict[str, list[float]]:
    pixels, digits = load_digits(return_X_y=True)  # 1,797 images
    rows = np.random.default_rng(seed).permutation(len(digits))
    training, calibration, test = np.split(rows, [700, 1100])

    def fit_forest(view: np.ndarray, received: np.ndarray | None, labels: np.ndarray) -> Speaker:
        forest = RandomForestClassifier(trees, random_state=seed).fit(features(view, received), labels)

        def speak(view: np.ndarray, received: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            forecast = forest.predict_proba(features(view, received))  # (n, 10)
            return forecast, forecast

        return speak

    def fit_action_forest(view: np.ndarray, received: np.ndarray | None, labels: np.ndarray) -> Speaker:
        return collabgap.sending_actions(fit_forest(view, received, labels))

    def fit_calibrator(reports: np.ndarray, previous: np.ndarray | None) -> collabgap.Retelling:
        return calibrate.Calibrator().fit(reports, digits[calibration], previous).predict

    views = halves(pixels[training])
    honest = collabgap.cross_fit_rounds(fit_forest, views, digits[training], ROUNDS, rng=seed)
    biased = [collabgap.reporting(agent, collabgap.bias(confidence=0.3, anchoring=0.5)) for agent in honest]
    arms = {
        "probabilities": honest,
        "actions": collabgap.cross_fit_rounds(fit_action_forest, views, digits[training], ROUNDS, rng=seed),
        "biased": biased,
        "biased, then calibrated": collabgap.calibrate_rounds(biased, halves(pixels[calibration]), fit_calibrator),
    }
    conversations = {name: collabgap.converse(speakers, halves(pixels[test])) for name, speakers in arms.items()}
    sees_all = fit_forest(pixels[training], None, digits[training])
    conversations["one forest, all pixels"] = collabgap.converse([sees_all], [pixels[test]])

    print(f"The scores are on {len(test)} unseen digits.")
    print("The bias has confidence 0.3 and anchoring 0.5. The calibrator is our tuned one, not the paper's MLP.")
    print(f"{'':<26}{'accuracy by round':<28}last squared loss")
    results = {}
    for name, turns in conversations.items():
        scores = [collabgap.scores(turn.forecast, digits[test]) for turn in turns]
        results[name] = [score["accuracy"].mean() for score in scores]
        accuracies = "  ".join(f"{accuracy:.3f}" for accuracy in results[name])
        print(f"{name:<26}{accuracies:<28}{scores[-1]['squared_loss'].mean():.3f}")
    return results


if __name__ == "__main__":
    main()
