"""What each network reads of a maze: the paper's GPT reads characters, and our grid network reads cells."""

from __future__ import annotations

from argparse import Namespace

import numpy as np

import gpt
import maze
from experiments import networks
from experiments.networks import Encoded, Learner


def learner(args: Namespace, seed: int) -> Learner:
    """The learner that --encoding names."""
    if args.encoding == "text":
        return gpt_learner(args, seed)
    return grid_learner(args, seed)


def gpt_learner(args: Namespace, seed: int) -> Learner:
    """§5.1: one example a step, as characters."""
    serialise = text_with_coordinates if args.walker == "coordinates" else maze.serialise

    def encode(view: np.ndarray, received: np.ndarray | None) -> Encoded:
        return networks.as_text(serialise(view, received, args.digits))

    any_view = np.zeros((1, args.size**2 + 1), np.int8)
    config = gpt.Config(
        vocabulary=len(maze.CHARACTERS),
        length=serialise(any_view, uniform(any_view), args.digits).shape[1],
        actions=len(maze.MOVES),
        width=args.width,
        layers=args.layers,
        heads=args.heads,
        expansion=args.expansion,
        embedding_scale=args.embedding_scale,
    )
    flags = "size wall_density encoding digits walker expansion embedding_scale"
    sequences_per_maze = 2 * args.size - 2
    return networks.learner(args, seed, gpt.CausalGPT, config, encode, task(args, flags), sequences_per_maze)


def grid_learner(args: Namespace, seed: int) -> Learner:
    """Ours: one sequence of cells for all the steps of a maze, and the message as numbers."""

    def encode(view: np.ndarray, received: np.ndarray | None) -> Encoded:
        message = uniform(view) if received is None else received.astype(np.float32)
        cells, rows = maze.grid_tokens(view)
        walker = view[rows, -1]
        return Encoded((cells, walker, message[rows]), rows)

    config = gpt.Config(
        vocabulary=len(maze.SYMBOLS),
        length=args.size**2,
        actions=len(maze.MOVES),
        width=args.width,
        layers=args.layers,
        heads=args.heads,
        grid=args.size,
        message_floor=args.message_floor,
    )
    flags = "size wall_density encoding message_floor"
    return networks.learner(args, seed, gpt.GridNet, config, encode, task(args, flags))


def task(args: Namespace, flags: str) -> dict[str, object]:
    """The settings that shape a maze model: these flags of its network, and those of its training."""
    flags += " favour_hard max_gradient weight_decay position_rate" + " easy_chance" * args.favour_hard
    return {"task": "maze"} | {name: getattr(args, name) for name in flags.split()}


def uniform(view: np.ndarray) -> np.ndarray:
    return np.full((len(view), 4), 0.25, np.float32)


def text_with_coordinates(view: np.ndarray, received: np.ndarray | None, digits: int) -> np.ndarray:
    """The text that collabgap 1.0's models read."""
    message = uniform(view) if received is None else received.astype(np.float32)
    return maze.text_tokens(view, message, digits)
