"""Ask three questions that the paper leaves open, using our grid network. Run the maze command first.

    python train.py maze --preset laptop --out runs/grid
    python examples/what_if.py

What if only one agent is biased? What if the bias is a temperature? What if agents are trained on biased messages?
"""

import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # the modules are in the clone's root

import calibrate
import collabgap
import gpt
import maze
import train
from collabgap import Retelling, Speaker, reporting

BIAS = collabgap.bias(confidence=0.3, anchoring=0.5)


def draw(n: int, seed: int) -> tuple[list[np.ndarray], maze.Steps]:
    rng = np.random.default_rng(seed)
    walls = maze.generate(n, rng=rng)
    steps = maze.solve(walls)
    return maze.views(walls, maze.deal(walls, rng=rng), steps), steps


def temperature(t: float) -> Retelling:
    """Return a bias that makes reports timid if t is above 1, and overconfident if t is below 1."""
    return lambda p, previous: p ** (1 / t) / (p ** (1 / t)).sum(1, keepdims=True)


def encode(view: np.ndarray, received: np.ndarray | None) -> tuple[tuple[torch.Tensor, ...], np.ndarray]:
    """Return the grid network's inputs, and the row of `view` that each forecast belongs to (-1 marks padding)."""
    cells, rows = maze.grid_tokens(view)
    message = np.full((len(view), 4), 0.25) if received is None else received
    return (torch.tensor(cells), torch.tensor(view[rows, -1]), torch.tensor(message[rows]).float()), rows


def train_with(retell: Retelling, steps: int) -> list[Speaker]:
    """Train agents whose reports already pass through `retell` in training, so that partners can learn to undo it."""
    views, training = draw(64 * steps, seed=10)

    def fit(view: np.ndarray, received: np.ndarray | None) -> Speaker:
        inputs, rows = encode(view, received)
        torch.manual_seed(0)
        model = gpt.GridNet(gpt.Config(vocabulary=5, length=36, actions=4, grid=6))
        examples = gpt.Examples(inputs, torch.tensor(training.move[rows]), torch.tensor(rows >= 0).float())
        trainer = gpt.Trainer(model, examples, gpt.Plan(steps, batch=64, rate=0.025))
        while trainer.done < steps:
            trainer.step()

        def speak(view: np.ndarray, received: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
            inputs, rows = encode(view, received)
            forecast = model.forecast(*inputs).numpy()[rows >= 0]
            return forecast, forecast

        return reporting(speak, retell)

    return collabgap.train_rounds(fit, views, rounds=4)


def main(folder: str = "runs/grid", mazes: int = 5000, steps: int = 400) -> dict[str, float]:
    agents = train.load_agents(folder)
    calibration_views, calibration = draw(mazes, seed=11)
    test_views, test = draw(mazes, seed=12)

    def fit_mlp(reports: np.ndarray, previous: np.ndarray | None) -> Retelling:
        return calibrate.MLP().fit(reports, calibration.move, previous).predict

    distorted = {
        "only Alice biased": [reporting(one, BIAS) if k % 2 == 0 else one for k, one in enumerate(agents)],
        "only Bob biased": [reporting(one, BIAS) if k % 2 == 1 else one for k, one in enumerate(agents)],
        "temperature 3": [reporting(one, temperature(3)) for one in agents],
        "temperature 1/3": [reporting(one, temperature(1 / 3)) for one in agents],
    }
    arms = {"honest": agents}
    for name, speakers in distorted.items():
        arms[name] = speakers
        arms[f"{name} + conv"] = collabgap.calibrate_rounds(speakers, calibration_views, fit_mlp)
    arms[f"trained for {steps} steps, honest"] = train_with(lambda p, previous: p, steps)
    arms[f"trained for {steps} steps, biased"] = train_with(BIAS, steps)

    results = {}
    print(f"Success in the last round, for the agents in {folder}. '+ conv' adds the paper's MLP as a calibrator.")
    for name, speakers in arms.items():
        results[name] = maze.success(collabgap.converse(speakers, test_views)[-1].forecast, test).mean()
        print(f"{name:<32}{results[name]:.3f}")
    return results


if __name__ == "__main__":
    main()
