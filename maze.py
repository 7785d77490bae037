"""Mazes (§5, App. E.1): drawing them, dealing their cells to agents, and reading and writing them.

The task is from Davidson et al. (arXiv:2511.02687). A walker goes from the top left to the bottom right.

    walls     (mazes, size, size) booleans
    cell      an index into the grid, row by row
    solution  an induced path: one with no shortcut between its own cells. A maze has exactly one.
    step      one move of a solution, and one example for the agents
    owner     (mazes, size, size): the agent who sees each cell. Everyone sees the start and the goal.
    view      (steps, size² + 1): each cell as an index into SYMBOLS, then the walker's cell
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cache

import numpy as np

MOVES = ("down", "right", "up", "left")
SYMBOLS = ".#?@*"
ALPHABET = SYMBOLS + "0123456789 "
_HIDDEN, _START, _GOAL = 2, 3, 4  # after False for open, and True for a wall
SIZES = range(3, 8)  # a maze's walls must fit in 64 bits, and its possible solutions in a list


@dataclass(frozen=True)
class Steps:
    """The steps of some mazes' solutions, maze after maze. Each field has shape (steps,)."""

    maze: np.ndarray
    cell: np.ndarray
    move: np.ndarray  # the label: an index into MOVES


def generate(
    n: int, size: int = 6, wall_density: float = 0.3, rng: np.random.Generator | int | None = None
) -> np.ndarray:
    """The walls of n mazes: independent draws that are solvable, then walled down to one solution."""
    if size not in SIZES:
        raise ValueError(f"size {size} is not supported: use {SIZES[0]} to {SIZES[-1]}")
    if not 0 <= wall_density <= 0.5:
        raise ValueError(f"wall density {wall_density} is out of range: use 0 to 0.5")
    if n < 0:
        raise ValueError(f"cannot generate {n} mazes: ask for 0 or more")
    rng = np.random.default_rng(rng)
    chunks = [np.zeros(0, np.uint64)]
    while sum(map(len, chunks)) < n:
        walls = rng.random((4096, size, size)) < wall_density
        walls[:, 0, 0] = walls[:, -1, -1] = False
        chunks.append(_keep_one_solution(walls, rng))
    return _unpack(np.concatenate(chunks)[:n], size * size).reshape(n, size, size)


def _keep_one_solution(walls: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Drop the unsolvable mazes. In the rest, pick an open path and wall a cell that only others use; repeat."""
    bits, size = _pack(walls), walls.shape[1]
    maze, path = _open_paths(walls)
    solvable, used = np.unique(maze), _paths(size)[0][path]
    while len(maze):
        mazes, first, count = np.unique(maze, return_index=True, return_counts=True)
        spare = np.bitwise_or.reduceat(used, first) & ~used[first + rng.integers(count)]
        mazes, spare = mazes[count > 1], _unpack(spare[count > 1], size * size)
        cell = (rng.random(spare.shape) + spare).argmax(1)
        bits[mazes] |= np.uint64(1) << cell.astype(np.uint64)
        undecided = np.repeat(count > 1, count) & (used & bits[maze] == 0)
        maze, used = maze[undecided], used[undecided]
    return bits[solvable]


def _open_paths(walls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (maze, path) pair in which the path meets no wall, ordered by maze."""
    bits, masks = _pack(walls), _paths(walls.shape[1])[0]
    chunk = 2**18 // len(masks)  # keeps each comparison in the processor's cache
    pairs = [
        np.flatnonzero(bits[i : i + chunk, None] & masks == 0) + i * len(masks) for i in range(0, len(bits), chunk)
    ]
    return np.divmod(np.concatenate([np.zeros(0, int), *pairs]), len(masks))


@cache
def _paths(size: int) -> tuple[np.ndarray, np.ndarray]:
    """All induced corner-to-corner paths of the empty grid: as bit masks, and as cells padded with -1."""
    grid = [divmod(cell, size) for cell in range(size * size)]
    near = [[i for i, (y, x) in enumerate(grid) if abs(y - row) + abs(x - col) == 1] for row, col in grid]
    found, stack = [], [([0], {0})]
    while stack:
        path, barred = stack.pop()
        if path[-1] == size * size - 1:
            found.append(path)
        else:
            beside = barred.union(near[path[-1]])  # entering one of these later would leave a shortcut
            stack += [([*path, cell], beside) for cell in near[path[-1]] if cell not in barred]
    longest = max(map(len, found))
    masks = np.array([sum(1 << cell for cell in path) for path in found], np.uint64)
    return masks, np.array([path + [-1] * (longest - len(path)) for path in found], np.int8)


def _pack(walls: np.ndarray) -> np.ndarray:
    cells = walls.shape[1] ** 2
    return walls.reshape(-1, cells) @ (np.uint64(1) << np.arange(cells, dtype=np.uint64))


def _unpack(bits: np.ndarray, cells: int) -> np.ndarray:
    return np.unpackbits(bits.astype("<u8")[:, None].view(np.uint8), axis=1, count=cells, bitorder="little").view(bool)


def solve(walls: np.ndarray) -> Steps:
    """The steps of each maze's one solution."""
    walls = np.asarray(walls, bool)
    size = walls.shape[-1]
    if walls.shape[1:] != (size, size) or size not in SIZES:
        raise ValueError(f"walls of shape {walls.shape}: give (mazes, size, size), with size {SIZES[0]} to {SIZES[-1]}")
    maze, path = _open_paths(walls)
    count = np.bincount(maze, minlength=len(walls))
    if (count != 1).any():
        bad = (count != 1).argmax()
        raise ValueError(f"maze {bad} has {count[bad]} solutions: it needs exactly one")
    cells = _paths(size)[1][path]
    maze, t = np.nonzero(cells[:, 1:] >= 0)
    stride = cells[maze, t + 1] - cells[maze, t]
    return Steps(maze, cells[maze, t], (stride[:, None] == [size, 1, -size, -1]).argmax(1))


def deal(walls: np.ndarray, agents: int = 2, rng: np.random.Generator | int | None = None) -> np.ndarray:
    """The owner of each cell, by a fair draw."""
    return np.random.default_rng(rng).integers(agents, size=np.shape(walls), dtype=np.int8)


def views(walls: np.ndarray, owner: np.ndarray, steps: Steps, agents: int = 2) -> list[np.ndarray]:
    """Each agent's view at every step."""
    seen = []
    for agent in range(agents):
        cells = np.where(owner == agent, walls, np.int8(_HIDDEN)).reshape(len(walls), -1)
        cells[:, 0], cells[:, -1] = _START, _GOAL
        seen.append(np.column_stack([cells[steps.maze], steps.cell.astype(np.int8)]))
    return seen


def success(forecast: np.ndarray, steps: Steps) -> np.ndarray:
    """For each maze, whether every move on its solution was right (§5.1)."""
    return np.bincount(steps.maze, forecast.argmax(1) != steps.move) == 0


def prior(size: int = 4, wall_density: float = 0.3) -> tuple[np.ndarray, np.ndarray]:
    """Every maze that generate() can draw, and its exact probability: the table for a Bayes oracle."""
    if size not in (3, 4):
        raise ValueError(f"mazes of size {size} are too many to list: use size 3 or 4")
    cells, paths = size * size, _paths(size)[0].tolist()
    patterns = range(0, 2 ** (cells - 1), 2)  # no wall on the start or the goal
    chance = {b: wall_density ** b.bit_count() * (1 - wall_density) ** (cells - 2 - b.bit_count()) for b in patterns}
    finished = []
    for bits in patterns:  # a repair only adds a wall, so it passes chance to a pattern that is yet to come
        open_paths = [path for path in paths if not path & bits]
        if len(open_paths) == 1 and chance[bits] > 0:
            finished.append(bits)
        for kept in open_paths:
            spare = [cell for cell in range(cells) if any((path & ~kept) >> cell & 1 for path in open_paths)]
            for cell in spare:
                chance[bits | 1 << cell] += chance[bits] / len(open_paths) / len(spare)
    weights = np.array([chance[bits] for bits in finished])
    return _unpack(np.array(finished), cells).reshape(-1, size, size), weights / weights.sum()


# What a GPT reads


def grid_tokens(view: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The fast encoding: one sequence of cells serves a maze's steps, so the maze is read once, not ten times.

    Returns the cells (sequences, size²), and the rows of `view` that each serves (sequences, 2 size),
    padded with -1. The few solutions that are longer take a second sequence.
    """
    cells, row, places = view[:, :-1], np.arange(len(view)), 2 * math.isqrt(view.shape[1])
    starts = (view[:, -1] == 0) | np.r_[True, (cells[1:] != cells[:-1]).any(1)]
    place = (row - np.maximum.accumulate(row * starts)) % places
    rows = np.full(((place == 0).sum(), places), -1)
    rows[(place == 0).cumsum() - 1, place] = row
    return cells[place == 0], rows


def text_tokens(view: np.ndarray, message: np.ndarray, digits: int = 4) -> np.ndarray:
    """The paper's encoding, as indices into ALPHABET: `@.?#?.?.* 12 0.2500 0.7500 0.0000 0.0000`."""
    space, zero = np.full(len(view), ALPHABET.index(" "), np.int8), np.int8(ALPHABET.index("0"))
    row, column = np.divmod(view[:, -1], np.int8(math.isqrt(view.shape[1])))
    text = [view[:, :-1], space, zero + row, zero + column]
    for number in (message.T.astype(float) * 10**digits).round().astype(int):
        units, *decimals = (zero + (number // 10**power % 10).astype(np.int8) for power in range(digits, -1, -1))
        text += [space, units, np.full_like(space, ALPHABET.index(".")), *decimals]
    return np.column_stack(text)


# Mazes as text


def draw(view: np.ndarray) -> list[str]:
    """The rows of one step's view, in SYMBOLS."""
    size = math.isqrt(len(view))
    return ["".join(SYMBOLS[cell] for cell in row) for row in view[:-1].reshape(size, size)]


def dumps(walls: np.ndarray) -> str:
    """A maze file: on each line the cells row by row, `=`, and the solution in the letters d, r, u, l."""
    steps = solve(walls)
    solutions = np.split(steps.move, np.flatnonzero(np.diff(steps.maze)) + 1)
    return "".join(
        f"@{''.join(SYMBOLS[int(cell)] for cell in np.ravel(grid)[1:-1])}*={''.join(MOVES[m][0] for m in moves)}\n"
        for grid, moves in zip(walls, solutions, strict=True)
    )


def loads(text: str, size: int = 6) -> np.ndarray:
    """The walls in a maze file: one maze a line as dumps() writes, or grids typed as rows. `=solution` is optional.

    Spaces, letter case and a title above the first maze make no difference.
    """
    text = re.sub(r"\*(\s+)(=[^\r\n]*)", r"*\2\1", text)  # a solution may stand below its grid
    lines = [(number, "".join(line.lower().split())) for number, line in enumerate(text.splitlines(), 1)]
    while lines and _is_title(lines[0][1], size):
        del lines[0]
    mazes, rows = [], []
    for number, line in [*lines, (0, "")]:
        if line:
            rows.append((number, line))
        if rows and (not line or "=" in line or len(line) >= size * size or ("*" in line and len(rows) >= size)):
            mazes.append(_read_maze(rows, size))
            rows = []
    if not mazes:
        raise ValueError(f"no maze found: draw one with @ . # and *, as {size} rows or on one line")
    return np.array(mazes)


def _is_title(line: str, size: int) -> bool:
    """Words, and not a maze in other symbols, which is refused like any bad maze."""
    cells = line.partition("=")[0]
    shaped = len(cells) in (size, size * size) and len(set(cells)) <= 4
    return not (cells.startswith("@") or shaped or 2 * sum(map(cells.count, SYMBOLS)) > len(cells))


def _read_maze(rows: list[tuple[int, str]], size: int) -> np.ndarray:
    first, cells, stated = rows[0][0], "", ""
    for number, line in rows:
        row, _, stated = line.partition("=")
        if unknown := re.search(r"[^.#@*]", row):
            raise ValueError(f"line {number}: unknown character {unknown[0]!r}: use @ start, * goal, . open, # wall")
        if len(rows) > 1 and len(row) != size:
            raise ValueError(f"line {number}: a row of {len(row)} cells, where size {size} needs {size}")
        cells += row
    if len(cells) != size * size:
        raise ValueError(f"line {first}: a maze of {len(cells)} cells, where size {size} needs {size * size}")
    if not re.fullmatch(r"@[.#]*\*", cells):
        raise ValueError(f"line {first}: put the one @ at the top left, and the one * at the bottom right")
    walls = np.array([cell == "#" for cell in cells]).reshape(1, size, size)
    if not (solutions := len(_open_paths(walls)[0])):
        raise ValueError(f"line {first}: the maze has no solution: remove a wall")
    if solutions > 1:
        raise ValueError(f"line {first}: the maze has {solutions} solutions: add walls until one is left")
    solution = "".join(MOVES[move][0] for move in solve(walls).move)
    if stated not in ("", solution):
        raise ValueError(f"line {rows[-1][0]}: the solution is {solution}, not {stated!r}: correct it, or leave it out")
    return walls[0]
