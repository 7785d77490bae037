"""Run the exact Bayes agent on a task of your own. Three agents roll a die each: is the sum low, middling or high?

    python examples/own_oracle.py

A task is a table with a row for each world: what each agent sees, the correct action, and optionally a weight.
"""

import itertools
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # the modules are in the clone's root

import collabgap


def main() -> dict[str, list[float]]:
    dice = np.array(list(itertools.product(range(1, 7), repeat=3)))  # (216 worlds, 3 agents)
    labels = np.digitize(dice.sum(1), [9, 13])
    views = list(dice.T)

    oracle = collabgap.oracle(labels)
    results = {}
    for name, speaker in {"probabilities": oracle, "actions": collabgap.sending_actions(oracle)}.items():
        turns = collabgap.converse([speaker] * 6, views)
        results[name] = [collabgap.scores(turn.forecast, labels)["accuracy"].mean() for turn in turns]
        print(f"{name}: accuracy by round", np.round(results[name], 3))
    return results


if __name__ == "__main__":
    main()
