"""The paper's whole experiment on a task of your own: five conditions, intervals, a figure and a log.

    python examples/own_task.py
    python train.py calibrate runs/own-task/biased.csv --out runs/own-task/calibrate

Alice and Bob roll two dice each, and must say whether the total is low, middling or high. For your own task, replace
ACTIONS, draw() and tokens(), and adjust the GPT's vocabulary and length. The figure needs matplotlib.
"""

import csv
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # the modules are in the clone's root

import calibrate
import collabgap
import gpt
from collabgap import Retelling, Speaker, Turn

ACTIONS = ("low", "middling", "high")
ROUNDS = 3


def draw(n: int, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each agent's view of n games, and the correct action in each game."""
    dice = np.random.default_rng(seed).integers(1, 7, size=(n, 4))
    labels = np.digitize(dice.sum(1), [13, 16])
    return [dice[:, :2], dice[:, 2:]], labels


def tokens(view: np.ndarray, received: np.ndarray | None) -> np.ndarray:
    """Write the speaker's dice, and then two decimals of each probability that it received, as digits (n, T)."""
    if received is None:
        return view
    percent = (100 * received).astype(int).clip(max=99)
    digits = np.stack([percent // 10, percent % 10], axis=2)  # (n, actions, 2)
    return np.column_stack([view, digits.reshape(len(view), -1)])


def train(protocol: str, steps: int) -> list[Speaker]:
    """Train a fresh GPT for each round, on the honest messages of the round before."""
    views, labels = draw(30_000, seed=0)

    def fit_gpt(view: np.ndarray, received: np.ndarray | None) -> Speaker:
        config = gpt.Config(vocabulary=10, length=8, actions=len(ACTIONS), width=32, layers=2, heads=2)
        model = gpt.fit(config, tokens(view, received), labels, gpt.Plan(steps, batch=128, rate=0.01))

        def speak(view: np.ndarray, received: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            forecast = model.forecast(tokens(view, received)).numpy()
            return forecast, forecast

        return collabgap.PROTOCOLS[protocol](speak)

    return collabgap.train_rounds(fit_gpt, views, ROUNDS)


def five_conditions(steps: int) -> dict[str, list[Speaker]]:
    honest = train("prob", steps)
    biased = [collabgap.reporting(agent, collabgap.bias(confidence=0.3, anchoring=0.5)) for agent in honest]
    views, labels = draw(5000, seed=1)  # the calibrators get games of their own

    def fit_self(reports: np.ndarray, previous: np.ndarray | None) -> Retelling:
        mlp = calibrate.MLP().fit(reports, labels)
        return lambda report, previous: mlp.predict(report)

    def fit_conversation(reports: np.ndarray, previous: np.ndarray | None) -> Retelling:
        return calibrate.MLP().fit(reports, labels, previous).predict

    return {
        "probabilities": honest,
        "actions": train("action", steps),
        "biased": biased,
        "self-calibrated": collabgap.calibrate_rounds(biased, views, fit_self),
        "conversation-calibrated": collabgap.calibrate_rounds(biased, views, fit_conversation),
    }


def with_interval(values: np.ndarray) -> str:
    low, high = collabgap.interval(values)
    return f"{values.mean():.3f} [{low:.3f}, {high:.3f}]"


def share_won_back(honest: np.ndarray, biased: np.ndarray, repaired: np.ndarray) -> np.ndarray:
    """Return a value for each game, such that their mean and its interval are those of the share won back."""
    loss = honest - biased
    gain = repaired - biased
    share = gain.mean() / loss.mean()
    return share + (gain - share * loss) / loss.mean()  # the delta method: how each game moves the ratio


def draw_figure(path: Path, is_right: dict[str, np.ndarray]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="round", ylabel="accuracy, with 90% intervals", xticks=range(1, ROUNDS + 1))
    for (name, rounds), marker in zip(is_right.items(), "o^xs+", strict=True):
        margins = [np.ptp(collabgap.interval(games)) / 2 for games in rounds]
        axes.errorbar(range(1, ROUNDS + 1), rounds.mean(1), margins, label=name, marker=marker, fillstyle="none")
    axes.legend()
    figure.savefig(path)


def write_log(path: Path, turns: list[Turn], labels: np.ndarray) -> None:
    """Write one row for each message, in the form that `train.py calibrate` reads."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["conversation", "round", "label", *(f"p_{action}" for action in ACTIONS)])
        for k, turn in enumerate(turns, 1):
            writer.writerows([game, k, ACTIONS[labels[game]], *p] for game, p in enumerate(turn.message))


def main(steps: int = 400, out: str = "runs/own-task") -> dict[str, list[float]]:
    views, labels = draw(5000, seed=2)
    conversations = {name: collabgap.converse(speakers, views) for name, speakers in five_conditions(steps).items()}
    is_right = {}  # for each condition: (rounds, games)
    print("Accuracy after each round, with 90% intervals")
    for name, turns in conversations.items():
        is_right[name] = np.array([collabgap.scores(turn.forecast, labels)["accuracy"] for turn in turns])
        print(f"{name:<25}" + "  ".join(map(with_interval, is_right[name])))

    honest, biased = is_right["probabilities"][-1], is_right["biased"][-1]
    if collabgap.interval(honest - biased)[0] > 0:  # otherwise there is no clear loss to win back
        for name in "self-calibrated", "conversation-calibrated":
            share = share_won_back(honest, biased, repaired=is_right[name][-1])
            print(f"The {name} agents win back this share of the loss: {with_interval(share)}")

    Path(out).mkdir(parents=True, exist_ok=True)
    write_log(Path(out, "biased.csv"), conversations["biased"], labels)
    if find_spec("matplotlib"):
        draw_figure(Path(out, "figure.png"), is_right)
    print(f"Wrote the biased conversations, and the figure if matplotlib is installed, to {out}.")
    return {name: rounds.mean(1).tolist() for name, rounds in is_right.items()}


if __name__ == "__main__":
    main()
