"""The paper's maze experiment on one page, with the paper's GPT and MLP. It takes one to two minutes on a laptop.

    python examples/walkthrough.py

Two agents each see half of a maze, and take turns to talk about the next move. We compare four conditions: the agents
send actions, probabilities, biased probabilities, or biased probabilities that a calibrator has repaired.

The paper uses 6 × 6 mazes and trains for hours on a GPU. Here the GPT is tiny, and the mazes are 4 × 4. There are so
few such mazes that most test mazes also occur in training, though their cells are divided differently.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # the modules are in the clone's root

import calibrate
import collabgap
import gpt
import maze

SIZE = 4
ROUNDS = 4
DIGITS = 1  # decimals of each probability in a message


def draw(n: int, seed: int) -> tuple[list[np.ndarray], maze.Steps]:
    """Draw n mazes (§5.1). Each step of a solution is one example, and Alice and Bob each have a view of that step."""
    rng = np.random.default_rng(seed)
    walls = maze.generate(n, SIZE, rng=rng)
    owner = maze.deal(walls, rng=rng)  # a fair coin gives each cell to one agent
    steps = maze.solve(walls)  # steps.move is the label
    return maze.views(walls, owner, steps), steps


def text(view: np.ndarray, received: np.ndarray | None) -> np.ndarray:
    """Write the view and the message as characters, (steps, T), as in §5.1. Putting the walker, @, last is our idea."""
    return maze.walker_last(maze.serialise(view, received, DIGITS), view)


def main(updates: int = 1000, mazes: int = 2000) -> dict[str, list[float]]:
    training_views, training = draw(5 * mazes, seed=0)
    calibration_views, calibration = draw(mazes, seed=1)
    test_views, test = draw(mazes, seed=2)

    def fit_gpt(view: np.ndarray, received: np.ndarray | None) -> collabgap.Speaker:
        """§5.1, App. E.2: a fresh GPT learns the next move from its view and its partner's message, as characters."""
        tokens = text(view, received)
        example = "".join(maze.CHARACTERS[token] for token in tokens[1])
        print(f"Training on examples such as  {example}  whose label is {maze.MOVES[training.move[1]]}")

        length = tokens.shape[1]
        config = gpt.Config(len(maze.CHARACTERS), length, actions=4, width=32, layers=2, heads=4)
        plan = gpt.Plan(updates, batch=64, rate=0.01, optimizer="muon")  # Muon is ours: "adamw" needs more updates
        model = gpt.fit(config, tokens, training.move, plan)

        def speak(view: np.ndarray, received: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            forecast = model.forecast(text(view, received)).numpy()  # (steps, 4)
            return forecast, forecast  # §2's probability protocol: the message is the forecast itself

        return speak

    def fit_action_gpt(view: np.ndarray, received: np.ndarray | None) -> collabgap.Speaker:
        """§2's action protocol: the GPT is trained in the same way, but its partner receives only the chosen move."""
        return collabgap.sending_actions(fit_gpt(view, received))

    def fit_mlp(reports: np.ndarray, previous: np.ndarray | None) -> collabgap.Retelling:
        """§4, App. E.3: conversation calibration learns the correct move from a report and the message before it."""
        mlp = calibrate.MLP().fit(reports, calibration.move, previous)
        return mlp.predict  # a Retelling: (report, previous message) -> what is sent in the report's place

    # §5.1: each round's GPT is trained on the honest messages of the round before, and then frozen.
    actions = collabgap.train_rounds(fit_action_gpt, training_views, ROUNDS)
    honest = collabgap.train_rounds(fit_gpt, training_views, ROUNDS)

    # §4: the agents that send probabilities now report timidly (c = 0.3), and anchor on what they heard (λ = 0.5).
    biased = [collabgap.reporting(agent, collabgap.bias(confidence=0.3, anchoring=0.5)) for agent in honest]

    # §4: round by round, an MLP repairs each report before it is sent on.
    calibrated = collabgap.calibrate_rounds(biased, calibration_views, fit_mlp)

    print(f"\n{'':<16}{'mazes solved in rounds 1 to 4':<32}calibration loss in round 4")
    arms = {"actions": actions, "probabilities": honest, "biased": biased, "calibrated": calibrated}
    results = {}
    for name, speakers in arms.items():
        turns = collabgap.converse(speakers, test_views)  # §2
        success = [maze.success(turn.forecast, test).mean() for turn in turns]  # §5.1: every move must be right
        received = turns[-2].message  # what the last speaker heard
        loss = calibrate.calibration_loss(turns[-1].forecast, test.move, received)  # App. E.3.2
        print(f"{name:<16}{'  '.join(f'{share:.3f}' for share in success):<32}{loss:.3f}")
        results[name] = success
    return results


if __name__ == "__main__":
    main()
