"""Mazes (§5, App. E.1): generating them, dividing their cells between agents, and writing the text that a GPT reads.

The task is from Davidson et al. (arXiv:2511.02687). A walker goes from the top left to the bottom right.
This module needs only NumPy. A heading with "Ours" marks what we added to the paper.

    walls     (mazes, size, size) booleans
    cell      an index into the grid, row by row
    path      an induced path from start to goal, which means that there is no shortcut between its own cells
    solution  a maze's only open path. A path is open if it meets no wall.
    step      one move of a solution, and one example for the agents
    owner     (mazes, size, size): the agent who sees each cell. Everyone sees the start and the goal.
    view      (steps, size² + 1): each cell as an index into SYMBOLS, then the walker's cell
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

MOVES = ("down", "right", "up", "left")
SYMBOLS = ".#?@*"  # open, wall, hidden, start or walker, goal
CHARACTERS = SYMBOLS + "0123456789="  # the GPT's vocabulary
SIZES = range(3, 8)  # larger grids have too many paths to list
_OPEN, _WALL, _HIDDEN, _WALKER, _GOAL = range(5)


@dataclass(frozen=True)
class Steps:
    """The steps of some mazes' solutions, maze after maze. Each field has shape (steps,)."""

    maze: np.ndarray
    cell: np.ndarray
    move: np.ndarray  # the label: an index into MOVES

    def __post_init__(self) -> None:
        for name in "maze", "cell", "move":  # a frozen dataclass can only be changed in this way
            object.__setattr__(self, name, _whole_numbers(getattr(self, name), f"steps.{name}"))
        shapes = [self.maze.shape, self.cell.shape, self.move.shape]
        if self.maze.ndim != 1 or len(set(shapes)) > 1:
            raise ValueError(
                f"maze, cell and move have the shapes {shapes}. Give each of them one number for every step."
            )


def generate(
    n: int, size: int = 6, wall_density: float = 0.3, rng: np.random.Generator | int | None = None
) -> np.ndarray:
    """Return the walls of n mazes. We draw random solvable mazes, then add walls until each has one solution."""
    if size not in SIZES:
        raise ValueError(f"size {size} is not supported. Use a size from {SIZES[0]} to {SIZES[-1]}.")
    _check_density(wall_density)
    if n < 0:
        raise ValueError(f"the number of mazes, {n}, is negative. Ask for 0 or more.")
    rng = np.random.default_rng(rng)
    batches = [np.zeros((0, size * size), bool)]
    while sum(map(len, batches)) < n:
        walls = rng.random((4096, size * size)) < wall_density
        walls[:, [0, -1]] = False  # the start and the goal
        batches.append(_keep_one_solution(walls, rng))
    return np.concatenate(batches)[:n].reshape(n, size, size)


def solve(walls: np.ndarray) -> Steps:
    """Return the steps of each maze's solution."""
    walls = _checked_walls(walls)
    size = walls.shape[-1]
    cells = _paths(size).cells[_solutions(walls)]  # (mazes, longest), padded with -1
    maze, t = np.nonzero(cells[:, 1:] >= 0)  # step t of a maze leads from its cell t to its cell t + 1
    stride = cells[maze, t + 1] - cells[maze, t]
    move = (stride[:, None] == [size, 1, -size, -1]).argmax(1)  # down, right, up, left
    return Steps(maze, cells[maze, t], move)


def deal(walls: np.ndarray, agents: int = 2, rng: np.random.Generator | int | None = None) -> np.ndarray:
    """Return the owner of each cell, drawn uniformly at random from the agents."""
    return np.random.default_rng(rng).integers(agents, size=_checked_walls(walls).shape, dtype=np.int8)


def views(walls: np.ndarray, owner: np.ndarray, steps: Steps, agents: int = 2) -> list[np.ndarray]:
    """Return each agent's view at every step."""
    walls = _checked_walls(walls)
    owner = _checked_owner(owner, walls, steps, agents)
    symbols = np.where(walls, np.int8(_WALL), np.int8(_OPEN))
    result = np.empty((agents, len(steps.maze), walls.shape[1] ** 2 + 1), np.int8)  # (agents, steps, size² + 1)
    for agent in range(agents):
        cells = np.where(owner == agent, symbols, np.int8(_HIDDEN))
        cells = cells.reshape(len(walls), -1)  # (mazes, size²)
        cells[:, 0] = _WALKER  # here @ marks the start: serialise() moves it to the walker's cell
        cells[:, -1] = _GOAL
        result[agent, :, :-1] = cells[steps.maze]
        result[agent, :, -1] = steps.cell
    return list(result)


def serialise(view: np.ndarray, message: np.ndarray | None, digits: int = 4) -> np.ndarray:
    """Write each step as the text that a GPT reads (§5.1). The result (steps, T) holds indices into CHARACTERS.

    First come the cells, with @ where the walker stands. Then come the decimals of the four received
    probabilities, if there is a message. Last comes =, after which the GPT predicts the move. With digits=2:

        .@?        and the message 0.25, 0.70, 0.05, 0.00
        #?.        are the characters  .@?#?.?.*25700500=
        ?.*
    """
    view = _checked_view(view)
    cells = view[:, :-1].astype(np.int8)  # (steps, size²)
    walker = view[:, -1]
    cells[:, 0] = _OPEN  # the start shows as an open cell once the walker has left it
    cells[np.arange(len(view)), walker] = _WALKER
    text = [cells]
    if message is not None:
        for p in _checked_message(message, len(view)).T:
            number = (p.astype(float) * 10**digits).round()
            number = np.minimum(number, 10**digits - 1)  # 1.00 is written as .99
            text.append(CHARACTERS.index("0") + _digits(number, digits))
    text.append(np.full(len(view), CHARACTERS.index("="), np.int8))
    return np.column_stack(text)


def _digits(number: np.ndarray, count: int) -> np.ndarray:
    """Return the last `count` decimal digits of each whole number, most significant first, as (n, count)."""
    powers = 10 ** np.arange(count)[::-1]
    return (number.astype(int)[:, None] // powers % 10).astype(np.int8)


def success(forecast: np.ndarray, steps: Steps) -> np.ndarray:
    """Return whether every move on each maze's solution was forecast correctly (§5.1). NaN counts as wrong."""
    forecast = _row_for_each_step(forecast, len(steps.move), "the forecast")
    wrong = (forecast.argmax(1) != steps.move) | np.isnan(forecast).any(1)
    return np.bincount(steps.maze, wrong) == 0


# The generator's rule (App. E.1), for one maze:
#
#     while more than one path is open:
#         pick an open path at random
#     put a wall on a random cell that another open path uses and the picked path does not
#
# We apply the rule to thousands of mazes at once. The empty grid has few paths (832 at size 6), so a maze's open
# paths fit in a short bit set: a row of 64-bit words, with one bit for each path.


def _keep_one_solution(walls: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Drop the unsolvable mazes from walls (mazes, cells), and apply the rule above to the other mazes."""
    paths = _paths(math.isqrt(walls.shape[1]))
    open_paths = _open_paths(walls)
    solvable = open_paths.any(1)
    walls = walls[solvable]
    open_paths = open_paths[solvable]
    while len(undecided := np.flatnonzero(_count(open_paths) > 1)):
        candidates = open_paths[undecided]
        chosen = _nth(candidates, rng.integers(_count(candidates)))
        spare = _cells_used(candidates, paths) & ~paths.uses[chosen]  # (undecided, cells)
        cell = (rng.random(spare.shape) + spare).argmax(1)  # a random one of the spare cells
        walls[undecided, cell] = True
        open_paths[undecided] &= ~paths.through[cell]
    return walls


@dataclass(frozen=True)
class _Paths:
    """All paths of an empty grid."""

    cells: np.ndarray  # (paths, longest): each path's cells in order, padded with -1
    uses: np.ndarray  # (paths, cells) booleans
    through: np.ndarray  # (cells, words): for each cell, the bit set of the paths that use it


@cache
def _paths(size: int) -> _Paths:
    """List all paths by depth-first search. A path may not enter a cell that is next to one of its earlier cells."""
    grid = [divmod(cell, size) for cell in range(size * size)]
    neighbours = [[i for i, (y, x) in enumerate(grid) if abs(y - row) + abs(x - column) == 1] for row, column in grid]
    found = []
    stack = [([0], {0})]
    while stack:
        path, barred = stack.pop()
        if path[-1] == size * size - 1:
            found.append(path)
            continue
        beside = neighbours[path[-1]]
        stack += [([*path, cell], barred.union(beside)) for cell in beside if cell not in barred]

    cells = np.full((len(found), max(map(len, found))), -1, np.int8)
    uses = np.zeros((64 * math.ceil(len(found) / 64), size * size), bool)  # padded to whole words
    for i, path in enumerate(found):
        cells[i, : len(path)] = path
        uses[i, path] = True
    through = np.packbits(uses.T.copy(), axis=1, bitorder="little").view("<u8")
    return _Paths(cells, uses[: len(found)], through)


def _open_paths(walls: np.ndarray) -> np.ndarray:
    """Return the bit sets (mazes, words) of the paths that meet no wall, given walls of shape (mazes, cells)."""
    through = _paths(math.isqrt(walls.shape[1])).through
    open_paths = np.tile(through[0], (len(walls), 1))  # every path goes through the start
    for cell, is_wall in enumerate(walls.T):
        open_paths[is_wall] &= ~through[cell]
    return open_paths


def _cells_used(sets: np.ndarray, paths: _Paths) -> np.ndarray:
    """Return (mazes, cells) booleans that say whether any path in a maze's bit set uses the cell."""
    words = sets.T.copy()  # NumPy is several times faster along long rows
    return np.column_stack([np.bitwise_or.reduce(words & through[:, None]) > 0 for through in paths.through])


def _count(sets: np.ndarray) -> np.ndarray:
    return np.bitwise_count(sets).sum(1, dtype=int)


def _nth(sets: np.ndarray, n: np.ndarray) -> np.ndarray:
    """Return the n-th path of each bit set, counted from 0. We first find the path's word, and then its bit."""
    rows = np.arange(len(sets))
    counts = np.bitwise_count(sets).astype(int)
    before = counts.cumsum(1) - counts  # the paths in earlier words
    word = (before + counts > n[:, None]).argmax(1)
    bits = np.unpackbits(sets[rows, word][:, None].view(np.uint8), axis=1, bitorder="little")  # (mazes, 64)
    bit = (bits.cumsum(1, dtype=np.uint8) > (n - before[rows, word])[:, None]).argmax(1)
    return 64 * word + bit


def _solutions(walls: np.ndarray) -> np.ndarray:
    """Return the index of each maze's only open path."""
    solutions = np.zeros(len(walls), int)
    for first in range(0, len(walls), 4096):  # a batch at a time, so that the bit sets stay small
        batch = walls[first : first + 4096]
        open_paths = _open_paths(batch.reshape(len(batch), -1))
        count = _count(open_paths)
        if (count != 1).any():
            bad = (count != 1).argmax()
            raise ValueError(f"maze {first + bad} has {count[bad]} solutions. Give mazes with exactly one solution.")
        solutions[first : first + 4096] = _nth(open_paths, np.zeros(len(batch), int))
    return solutions


# Ours: another order for the GPT's text, the table for a Bayes oracle, and the grid network's input


def walker_last(text: np.ndarray, view: np.ndarray) -> np.ndarray:
    """Reorder serialise()'s text: write the cells backwards, and rotate them so that @ is the last cell.

    The walker's neighbours are then always at the same positions, so a GPT learns in fewer steps. We write the cells
    backwards because a token in a causal GPT sees only earlier tokens, while the way from a cell to the goal leads down
    and to the right.

        .@?#?.?.*25700500=   becomes   .*.?.?#?@25700500=
    """
    view = _checked_view(view)
    text = _checked_text(text, view).copy()
    cells = view.shape[1] - 1
    for cell in range(cells):
        here = view[:, -1] == cell  # the steps on which the walker stands in this cell
        walker_first = np.roll(text[here, :cells], -cell, axis=1)
        text[here, :cells] = walker_first[:, ::-1]
    return text


def prior(size: int = 4, wall_density: float = 0.3) -> tuple[np.ndarray, np.ndarray]:
    """Return every maze that generate() can draw, and the exact probability of each.

    Inside this function, a set of cells is an integer with one bit for each cell.
    """
    if size not in (3, 4):
        raise ValueError(f"the mazes of size {size} cannot be listed. Use size 3 or 4.")
    _check_density(wall_density)
    cells = size * size
    bit = 1 << np.arange(cells)
    paths = (_paths(size).uses @ bit).tolist()
    chance = {}
    for walls in range(0, 2 ** (cells - 1), 2):  # no wall on the start or the goal
        count = walls.bit_count()
        chance[walls] = wall_density**count * (1 - wall_density) ** (cells - 2 - count)

    finished = []
    # The generator's rule only adds walls, so probability only moves to patterns that come later in this loop.
    for walls in chance:
        open_paths = [path for path in paths if not path & walls]
        if len(open_paths) == 1 and chance[walls] > 0:
            finished.append(walls)
        for chosen in open_paths:
            spare = [cell for cell in bit.tolist() if any(path & ~chosen & cell for path in open_paths)]
            for cell in spare:
                chance[walls | cell] += chance[walls] / len(open_paths) / len(spare)
    weights = np.array([chance[walls] for walls in finished])
    grids = np.array(finished)[:, None] & bit > 0
    return grids.reshape(-1, size, size), weights / weights.sum()


def grid_tokens(view: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the input of gpt.GridNet, which reads a maze's cells once for all of the maze's steps.

    The first result holds the sequences of cells, (sequences, size²). The second holds the rows of `view` that belong
    to each sequence, (sequences, 2 size), padded with -1. The few solutions with more steps take a second sequence.
    """
    view = _checked_view(view)
    cells = view[:, :-1]
    row = np.arange(len(view))
    slots = 2 * math.isqrt(view.shape[1])
    starts_maze = (view[:, -1] == 0) | np.r_[True, (cells[1:] != cells[:-1]).any(1)]
    first_row = np.maximum.accumulate(row * starts_maze)  # the first row of each row's maze
    slot = (row - first_row) % slots
    starts_sequence = slot == 0
    rows = np.full((starts_sequence.sum(), slots), -1)
    rows[starts_sequence.cumsum() - 1, slot] = row
    return cells[starts_sequence], rows


# Ours: maze files


class FileError(ValueError):
    """The text of a maze file is not valid."""


def draw(view: np.ndarray) -> list[str]:
    """Return one step's view as rows of text, written in SYMBOLS."""
    view = _array(view, "the view")
    if view.ndim != 1:
        raise ValueError(f"the view has shape {view.shape}. Give the view of one step, such as view[0].")
    [view] = _checked_view(view[None])
    size = math.isqrt(len(view))
    return ["".join(SYMBOLS[cell] for cell in row) for row in view[:-1].reshape(size, size)]


def dumps(walls: np.ndarray) -> str:
    """Return the text of a maze file. A line holds the cells row by row, `=`, and the solution in d, r, u and l."""
    walls = _checked_walls(walls)
    steps = solve(walls)
    solutions = np.split(steps.move, np.flatnonzero(np.diff(steps.maze)) + 1)
    lines = []
    for grid, moves in zip(walls, solutions, strict=True):
        inner = "".join(SYMBOLS[int(cell)] for cell in np.ravel(grid)[1:-1])
        lines.append(f"@{inner}*={_letters(moves)}\n")
    return "".join(lines)


def _letters(moves: np.ndarray) -> str:
    return "".join(MOVES[move][0] for move in moves)


def loads(text: str, size: int = 6) -> np.ndarray:
    """Read the walls from the text of a maze file.

    A maze may be on one line, as dumps() writes it, or typed as a grid of rows. `=solution` is optional.
    Spaces, letter case and a title above the first maze make no difference.
    """
    text = re.sub(r"\*(\s+)(=[^\r\n]*)", r"*\2\1", text)  # a solution may stand below its grid
    lines = [(number, "".join(line.lower().split())) for number, line in enumerate(text.splitlines(), 1)]
    while lines and _is_title(lines[0][1], size):
        del lines[0]
    mazes = []
    rows: list[tuple[int, str]] = []
    for number, line in [*lines, (0, "")]:
        if line:
            rows.append((number, line))
        is_whole_maze = len(line) >= size * size
        is_last_row = "=" in line or ("*" in line and len(rows) >= size)
        if rows and (not line or is_whole_maze or is_last_row):
            mazes.append(_read_maze(rows, size))
            rows = []
    if not mazes:
        raise FileError(f"the text holds no maze. Draw a maze with @ . # and *, as {size} rows or on one line.")
    return np.array(mazes)


def _is_title(line: str, size: int) -> bool:
    """Return whether the line is a title. A maze in the wrong symbols is not a title, so it still causes an error."""
    cells = line.partition("=")[0]
    has_maze_shape = len(cells) in (size, size * size) and len(set(cells)) <= 4
    is_mostly_symbols = 2 * sum(map(cells.count, SYMBOLS)) > len(cells)
    return not (cells.startswith("@") or has_maze_shape or is_mostly_symbols)


def _read_maze(rows: list[tuple[int, str]], size: int) -> np.ndarray:
    first = rows[0][0]
    cells = ""
    for number, line in rows:
        row, _, stated = line.partition("=")
        if unknown := re.search(r"[^.#@*]", row):
            raise FileError(
                f"line {number}: unknown character {unknown[0]!r} appears in the maze. "
                "Use @ for the start, * for the goal, . for an open cell and # for a wall."
            )
        if len(rows) > 1 and len(row) != size:
            raise FileError(f"line {number}: a row of {len(row)} cells does not fit size {size}. Give it {size} cells.")
        cells += row
    if len(cells) != size * size:
        raise FileError(
            f"line {first}: a maze of {len(cells)} cells does not fit size {size}. Give it {size * size} cells."
        )
    if not re.fullmatch(r"@[.#]*\*", cells):
        raise FileError(
            f"line {first}: the start or the goal is missing, repeated or misplaced. "
            "Put one @ at the top left and one * at the bottom right."
        )

    walls = np.array([cell == "#" for cell in cells]).reshape(size, size)
    [solutions] = _count(_open_paths(walls.reshape(1, -1)))
    if solutions == 0:
        raise FileError(f"line {first}: the maze has no solution. Remove walls until it has one.")
    if solutions > 1:
        raise FileError(f"line {first}: the maze has {solutions} solutions. Add walls until only one is left.")
    solution = _letters(solve(walls[None]).move)
    if stated not in ("", solution):
        raise FileError(f"line {number}: the solution is {solution}, not {stated!r}. Correct it, or leave it out.")
    return walls


# Helpers. Each one checks an argument, and raises an error that says what to give instead.


def _array(x: Any, name: str) -> np.ndarray:
    if hasattr(x, "columns"):  # we ignore column names, so a wrong column order would go unnoticed
        raise ValueError(f"{name} is a {type(x).__name__}. Give an array, such as frame[columns].to_numpy().")
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:  # such as a tensor that is on a GPU, or needs gradients
        raise ValueError(f"NumPy cannot read {name} ({error}). Give values that np.asarray() accepts.") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds values of type {array.dtype}. Give an array of numbers.")
    return array


def _whole_numbers(x: Any, name: str) -> np.ndarray:
    array = _array(x, name)
    if array.min(initial=0) < 0 or (array.dtype.kind == "f" and (array != array.round()).any()):
        raise ValueError(f"{name} runs from {array.min()} to {array.max()}. Give whole numbers from 0 up.")
    return array if array.dtype.kind == "i" else array.astype(int)


def _check_density(wall_density: float) -> None:
    if not 0 <= wall_density <= 0.5:
        raise ValueError(f"wall density {wall_density} is out of range. Use a density from 0 to 0.5.")


def _checked_walls(walls: Any) -> np.ndarray:
    walls = _array(walls, "the array of walls")
    if walls.ndim != 3 or walls.shape[1] != walls.shape[2] or walls.shape[1] not in SIZES:
        sizes = f"{SIZES[0]} to {SIZES[-1]}"
        raise ValueError(f"the walls have shape {walls.shape}. Give (mazes, size, size), with a size from {sizes}.")
    return walls.astype(bool, copy=False)


def _checked_owner(owner: Any, walls: np.ndarray, steps: Steps, agents: int) -> np.ndarray:
    """Check that `owner` has the shape of the walls, or is one (size, size) grid that applies to all mazes."""
    owner = _whole_numbers(owner, "owner")
    if owner.shape not in (walls.shape, walls.shape[1:]):
        raise ValueError(f"owner has shape {owner.shape}. Give it the shape of the walls, which is {walls.shape}.")
    if steps.maze.max(initial=-1) >= len(walls):
        raise ValueError(f"the steps belong to more than these {len(walls)} mazes. Give solve(walls) as the steps.")
    owners = owner.max(initial=0) + 1
    if owners > agents:
        raise ValueError(f"the cells are divided between {owners} agents, not {agents}, so pass agents={owners}.")
    return owner


def _checked_view(view: Any) -> np.ndarray:
    view = _whole_numbers(view, "the view")
    if view.ndim != 2 or view.shape[1] - 1 not in [size**2 for size in SIZES]:
        raise ValueError(f"the view has shape {view.shape}. Give (steps, size² + 1), as views() returns it.")
    if view[:, :-1].max(initial=0) >= len(SYMBOLS) or view[:, -1].max(initial=0) >= view.shape[1] - 1:
        raise ValueError(f"the view holds numbers up to {view.max()}, which are not cells. Make it with views().")
    return view


def _checked_text(text: Any, view: np.ndarray) -> np.ndarray:
    text = _array(text, "the text")
    if text.ndim != 2 or len(text) != len(view) or text.shape[1] < view.shape[1]:
        raise ValueError(f"the text has shape {text.shape}. Give what serialise() returns for these {len(view)} steps.")
    return text


def _checked_message(message: Any, steps: int) -> np.ndarray:
    p = _row_for_each_step(message, steps, "the message")
    if not 0 <= p.min(initial=0) <= p.max(initial=0) <= 1.001:
        raise ValueError(f"the message runs from {p.min():g} to {p.max():g}, so give probabilities instead.")
    return p


def _row_for_each_step(x: Any, steps: int, name: str) -> np.ndarray:
    p = _array(x, name)
    if p.shape != (steps, len(MOVES)):
        raise ValueError(f"{name} has shape {p.shape}. Give four probabilities for each of the {steps} steps.")
    return p
