"""Two chat agents on a task of your own: calibrate them round by round, save that, and use it on new questions.

    python examples/own_chat_task.py --base-url http://localhost:8080/v1 --model MODEL

Which of four suppliers is cheapest in all? Alice has the price list and Bob the delivery charges.
For your own task, replace ACTIONS, draw_questions and prompt. As it stands, it makes about 800 calls.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # so that it runs from a clone, with nothing installed

import calibrate
import collabgap
import llm

ACTIONS = ["A", "B", "C", "D"]


def draw_questions(n: int, seed: int) -> tuple[list[list[str]], np.ndarray]:
    """Each agent's n documents, and the index of each question's right answer."""
    rng = np.random.default_rng(seed)
    prices = rng.uniform(10, 50, (n, len(ACTIONS))).round(2)
    charges = rng.uniform(10, 50, (n, len(ACTIONS))).round(2)
    alice = [f"Prices: {listed(row)}" for row in prices]
    bob = [f"Delivery charges: {listed(row)}" for row in charges]
    return [alice, bob], (prices + charges).argmin(1)


def listed(numbers: np.ndarray) -> str:
    return ", ".join(f"{action}: {number:.2f}" for action, number in zip(ACTIONS, numbers, strict=True))


def prompt(document: str, received: np.ndarray | None) -> str:
    lines = [
        "Which supplier is cheapest, with price and delivery together? Each of the two lies between 10 and 50.",
        f"You have one document, and your partner has the other.\n{document}",
    ]
    if received is not None:
        lines.append(f"Your partner's probabilities: {listed(received)}")
    lines.append('End your reply with four probabilities that sum to 1, in the form "A: p, B: p, C: p, D: p".')
    return "\n".join(lines)


def fit_calibrators(speakers: list[collabgap.Speaker], n: int) -> list[calibrate.Calibrator]:
    """§4: each round's calibrator is fitted on conversations whose earlier rounds are calibrated already."""
    views, labels = draw_questions(n, seed=0)
    calibrators = []

    def fit(reports: np.ndarray, received: np.ndarray | None) -> collabgap.Retelling:
        calibrator = calibrate.Calibrator(actions=ACTIONS).fit(reports, labels, received)
        calibrators.append(calibrator)
        return calibrator.predict

    collabgap.calibrate_rounds(speakers, views, fit)
    return calibrators


def main(
    base_url: str, model: str, n_calibrate: int = 200, n_test: int = 100, rounds: int = 2, out: str = "runs/own-chat"
) -> dict[str, float]:
    """Returns the accuracy after the last round, raw and calibrated."""
    Path(out).mkdir(parents=True, exist_ok=True)
    saved = Path(out, "calibrators.json")
    with closing(llm.Client(model, base_url, cache=Path(out, "replies.sqlite"))) as client:
        raw = [llm.speaker(client, "prob", k + 1, actions=ACTIONS, prompt=prompt) for k in range(rounds)]
        calibrate.save(saved, fit_calibrators(raw, n_calibrate))

        # Deployment needs only the saved file. The labels of the new questions serve for scoring alone.
        calibrators = calibrate.load(saved)
        calibrated = [collabgap.reporting(raw[k], calibrators[k].predict) for k in range(rounds)]
        views, labels = draw_questions(n_test, seed=1)
        accuracy = {}
        for name, speakers in {"raw": raw, "calibrated": calibrated}.items():
            forecast = collabgap.converse(speakers, views)[-1].forecast
            scores = collabgap.scores(forecast, labels)  # an unreadable reply counts as a wrong answer
            accuracy[name] = float(scores["accuracy"].mean())
            print(f"{name}: accuracy {accuracy[name]:.2f}, squared loss {scores['squared_loss'].mean():.2f}")
    print(f"{client.usage['calls']} calls, and {client.usage['lost']} conversations without a readable reply")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    main(**vars(parser.parse_args()))
