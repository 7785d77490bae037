"""Calibrate two chat agents on a task of your own, save the calibrators, and use them on new questions.

    python examples/own_chat_task.py --base-url http://localhost:8080/v1 --model MODEL

The task is to say which of four cities a parcel is in. Alice's record names two cities, and so does Bob's.
Only the right city is in both records.
For your own task, replace ACTIONS, draw_questions and prompt. docs/chat.md has a small model's results.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # find the modules without installing collabgap

import calibrate
import collabgap
import llm

ACTIONS = ["Boston", "Chicago", "Oxford", "Washington"]


def draw_questions(n: int, seed: int) -> tuple[list[list[str]], np.ndarray]:
    """Return each agent's n documents, and the labels. Documents name the seed, so two sets share no cached reply."""
    rng = np.random.default_rng(seed)
    # Each row holds the right city, Alice's wrong city, Bob's wrong city, and a city that is not used.
    cities = np.array([rng.permutation(ACTIONS) for _ in range(n)])
    views = []
    for wrong in 1, 2:
        pairs = rng.permuted(cities[:, [0, wrong]], axis=1)
        views.append([f"Your record from day {seed} says {a} or {b}." for a, b in pairs])
    return views, np.array([ACTIONS.index(city) for city in cities[:, 0]])


def prompt(document: str, received: np.ndarray | None) -> str:
    lines = ["Guess which city the parcel is in. Reply with one word.", document]
    if received is not None:  # a small model uses numbers poorly, so name the likely cities, the likeliest first
        likely = [ACTIONS[i] for i in np.argsort(-received, kind="stable") if received[i] >= 0.2]
        lines.append(f"Your partner says {' or '.join(likely)}.")
    return "\n".join(lines)


def fit_calibrators(speakers: list[collabgap.Speaker], protocol: str, n: int) -> list[calibrate.Calibrator]:
    """Fit each round's calibrator on conversations whose earlier rounds are already calibrated (§4)."""
    views, labels = draw_questions(n, seed=1)
    calibrators = []

    def fit(reports: np.ndarray, received: np.ndarray | None) -> collabgap.Retelling:
        calibrators.append(calibrate.Calibrator(actions=ACTIONS).fit(reports, labels, received))
        bias = calibrate.estimate_bias(reports, labels, received)
        anchoring = f", anchoring {shown(bias.anchoring, bias.anchoring_ci)}" if bias.anchoring_ci else ""
        print(f"  bias in round {len(calibrators)}: confidence {shown(bias.confidence, bias.confidence_ci)}{anchoring}")
        return calibrators[-1].predict

    collabgap.calibrate_rounds(speakers, views, fit, protocol=collabgap.PROTOCOLS[protocol])
    return calibrators


def shown(value: float | None, interval: tuple[float, float]) -> str:
    return f"{value:.2f} [{interval[0]:.2f}, {interval[1]:.2f}]"


def main(
    base_url: str, model: str, n_calibrate: int = 100, n_test: int = 200, rounds: int = 2, out: str = "runs/own-chat"
) -> dict[str, float]:
    """Print each condition's scores by round, with 90% intervals. Return each condition's final accuracy."""
    Path(out).mkdir(parents=True, exist_ok=True)
    views, labels = draw_questions(n_test, seed=2)
    accuracy = {}
    # These settings suit one-word replies from a small local model. A reasoning model needs far more tokens.
    with closing(llm.Client(model, base_url, cache=Path(out, "replies.sqlite"), max_tokens=6, workers=1)) as client:
        # A forecast is each city's frequency in five replies. "prob" sends it, and "action" sends only its top city.
        raw = [llm.speaker(client, "sampled", k + 1, samples=5, actions=ACTIONS, prompt=prompt) for k in range(rounds)]
        for protocol in "prob", "action":
            print(protocol)
            calibrate.save(Path(out, f"{protocol}.json"), fit_calibrators(raw, protocol, n_calibrate))

            # Deployment needs only the saved file. The labels of the new questions are used only for scoring.
            calibrators = calibrate.load(Path(out, f"{protocol}.json"))
            calibrated = [collabgap.reporting(raw[k], calibrators[k].predict) for k in range(rounds)]
            for name, agents in ("raw", raw), ("calibrated", calibrated):
                speakers = [collabgap.PROTOCOLS[protocol](agent) for agent in agents]  # apply the protocol last
                for k, turn in enumerate(collabgap.converse(speakers, views), 1):
                    scores = collabgap.scores(turn.forecast, labels)  # a missing forecast counts as a wrong answer
                    means = {key: shown(values.mean(), collabgap.interval(values)) for key, values in scores.items()}
                    print(f"  {name:10} round {k}: accuracy {means['accuracy']}, log loss {means['log_loss']}")
                accuracy[f"{name} {protocol}"] = float(scores["accuracy"].mean())
    print(", ".join(f"{count}: {client.usage[count]}" for count in ("calls", "sent", "unreadable", "lost")))
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    main(**vars(parser.parse_args()))
