"""GPT agents on a task of your own. Alice and Bob roll two dice each: is the total low, middling or high?

    python examples/own_task.py

A task needs three things: each agent's view, the correct action, and a way to write a view and a message as tokens.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # the modules are in the clone's root

import collabgap
import gpt

ACTIONS = ("low", "middling", "high")


def draw(n: int, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The views and the labels of n worlds."""
    dice = np.random.default_rng(seed).integers(1, 7, size=(n, 4))
    labels = np.digitize(dice.sum(1), [13, 16])
    return [dice[:, :2], dice[:, 2:]], labels


def tokens(view: np.ndarray, received: np.ndarray | None) -> np.ndarray:
    """(n, T) digits: the speaker's dice, then two decimals of each probability that it received."""
    if received is None:
        return view
    percent = (100 * received).astype(int).clip(max=99)
    digits = np.stack([percent // 10, percent % 10], axis=2)  # (n, actions, 2)
    return np.column_stack([view, digits.reshape(len(view), -1)])


def train(protocol: str, steps: int) -> list[collabgap.Speaker]:
    views, labels = draw(30_000, seed=0)

    def fit_gpt(view: np.ndarray, received: np.ndarray | None) -> collabgap.Speaker:
        config = gpt.Config(vocabulary=10, length=8, actions=len(ACTIONS), width=32, layers=2, heads=2)
        model = gpt.fit(config, tokens(view, received), labels, gpt.Plan(steps, batch=128, rate=0.01))

        def speak(view: np.ndarray, received: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            forecast = model.forecast(tokens(view, received)).numpy()
            return forecast, forecast

        return collabgap.sending_actions(speak) if protocol == "actions" else speak

    return collabgap.train_rounds(fit_gpt, views, rounds=2)


def main(steps: int = 400) -> dict[str, list[float]]:
    views, labels = draw(5000, seed=1)
    results = {}
    for protocol in ("probabilities", "actions"):
        turns = collabgap.converse(train(protocol, steps), views)
        results[protocol] = [collabgap.scores(turn.forecast, labels)["accuracy"].mean() for turn in turns]
        print(f"{protocol}: accuracy by round", np.round(results[protocol], 3))
    return results


if __name__ == "__main__":
    main()
