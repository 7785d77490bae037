"""§5.1 and Figures 4 and 5: mazes, with trained GPTs or the exact oracle as the agents."""

from __future__ import annotations

from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import _arms
import _scores
import collabgap
import maze
import report
import transcripts
from _arms import Arm, Mazes, Played, Row
from _settings import Settings
from collabgap import Speaker

if TYPE_CHECKING:
    from _agents import Task


def run(s: Settings) -> dict[str, Any]:
    mazes = Mazes.scored(s)
    played = play(s, mazes)
    if s.transcripts:
        for arm, forecasts in played.items():
            _write_transcript(Path(s.out, f"{arm.model}-{arm.slug}.csv"), _scores.messages(arm, forecasts[:, 0]), mazes)
    rows = _scores.score(played, mazes)
    return {"mazes": len(mazes.walls), "rows": rows, "differences": _scores.differences(played, mazes)}


def play(s: Settings, mazes: Mazes) -> Played:
    """Every arm's conversations about every step of these mazes."""
    played: Played = {}
    if "oracle" in s.model:
        played |= {Arm("oracle", protocol): _play_oracle(s, protocol, mazes) for protocol in s.protocol}
    if "gpt" in s.model:
        import _agents  # torch takes a second or two to import, and the oracle has no need of it

        trained = {protocol: _agents.train(task(s), protocol, s) for protocol in s.protocol}
        practice, arms = Mazes.drawn(s, "calibrate", s.n_calibrate), _arms.arms(s, "gpt")
        with report.Progress("playing the arms", len(arms)) as progress:
            for done, arm in enumerate(arms, 1):
                turns = collabgap.converse(_speakers(arm, trained[arm.protocol], practice, s), mazes.views)
                played[arm] = np.array([turn.forecast for turn in turns])[:, None]
                progress.update(done)
    return played


def _speakers(arm: Arm, speakers: list[Speaker], practice: Mazes, s: Settings) -> list[Speaker]:
    """The agents stay as they were trained, on honest messages. Bias and repair wrap them."""
    if arm.biased:
        speakers = [collabgap.reporting(one, collabgap.bias(arm.confidence, arm.anchoring)) for one in speakers]
    if arm.round_to:
        speakers = [collabgap.reporting(one, collabgap.rounding(arm.round_to)) for one in speakers]
    if arm.calibrate == "none":
        return speakers

    def fit(p: np.ndarray, prev: np.ndarray | None) -> collabgap.Retelling:
        return _arms.repair(arm, _arms.fit_calibrator(arm, s, p, practice.steps.move, prev))

    return collabgap.calibrate_rounds(speakers, practice.views, fit)


def task(s: Settings) -> Task:
    import _agents
    import gpt

    def draw(number: int) -> tuple[list[np.ndarray], np.ndarray]:
        pool = Mazes.drawn(s, "train", s.n_train, number)
        return pool.views, pool.steps.move

    def encode(view: np.ndarray, received: np.ndarray | None) -> _agents.Encoded:
        message = np.full((len(view), 4), 0.25, np.float32) if received is None else received.astype(np.float32)
        if s.encoding == "text":
            return _agents.as_text(maze.text_tokens(view, message, s.digits))
        cells, rows = maze.grid_tokens(view)
        return (cells, view[rows, -1], message[rows]), rows

    text = s.encoding == "text"
    length = encode(Mazes.drawn(s, "train", 1).views[0], None)[0][0].shape[1]
    vocabulary = len(maze.ALPHABET if text else maze.SYMBOLS)
    config = gpt.Config(vocabulary, length, 4, s.width, s.layers, s.heads, grid=0 if text else s.size)
    return _agents.Task(
        {"task": "maze"} | s.pick("size wall_density encoding" + " digits" * text), draw, encode, config
    )


def _play_oracle(s: Settings, protocol: str, mazes: Mazes) -> np.ndarray:
    """For each deal, hold the exact conversation on the table of all mazes, and look the scored ones up in it."""
    walls, weights = maze.prior(s.size, s.wall_density)
    steps, index = maze.solve(walls), {grid.tobytes(): i for i, grid in enumerate(walls)}
    if missing := [i for i, grid in enumerate(mazes.walls, 1) if grid.tobytes() not in index]:
        raise ValueError(f"maze {missing[0]} cannot occur at --wall-density {s.wall_density:g}: use a higher one")
    first = np.searchsorted(steps.maze, [index[grid.tobytes()] for grid in mazes.walls])
    scored = mazes.steps.maze
    row = first[scored] + mazes.place

    agent = collabgap.oracle(np.eye(4)[steps.move], weights[steps.maze])
    speakers = [_arms.with_protocol(agent, protocol)] * s.rounds
    forecasts = np.empty((s.rounds, 1, len(row), 4))
    deals, deal = np.unique(mazes.owner, axis=0, return_inverse=True)
    with report.Progress(f"oracle, {protocol}: deals", len(deals)) as progress:
        for i, owner in enumerate(deals):
            views = [collabgap.partition(view) for view in maze.views(walls, owner, steps, s.agents)]
            here = deal.ravel()[scored] == i
            forecasts[:, 0, here] = [turn.forecast[row[here]] for turn in collabgap.converse(speakers, views)]
            progress.update(i + 1)
    return forecasts


def _write_transcript(path: Path, sent: np.ndarray, mazes: Mazes) -> None:
    header = ["conversation", "round", "label", *(f"p_{move}" for move in maze.MOVES)]
    rows = (
        [step + 1, k + 1, maze.MOVES[move], *(f"{p:.6g}" for p in sent[k, step])]
        for (step, move), k in product(enumerate(mazes.steps.move), range(len(sent)))
    )
    transcripts.write(path, header, rows)


def describe(s: Settings, results: dict[str, Any]) -> str:
    agents = "one agent" if s.agents == 1 else f"{s.agents} agents"
    source = "given" if s.test_mazes else "unseen" if s.size > 5 else "freshly drawn"  # small mazes recur
    heading = f"{results['mazes']:,} {source} {s.size} × {s.size} mazes, {agents}, seed {s.seed}."
    if any(arm.biased for arm in _scores.by_arm(results["rows"])):
        c, anchoring = (", ".join(f"{x:g}" for x in values) for values in (s.confidence, s.anchoring))
        heading += f" Bias: confidence c = {c}; anchoring λ = {anchoring}."
    if "oracle" in s.model:
        heading += (
            f"\nThe oracle is exact for the generator's own distribution, given each of {s.splits} deals of the cells."
        )
    return f"{heading}\n\n{_scores.success_table(results['rows'])}\n{_scores.summary(results['rows'])}"


def describe_sweep(s: Settings, results: dict[str, Any]) -> str:
    final: dict[Arm, Row] = {arm: rows[-1] for arm, rows in _scores.by_arm(results["rows"]).items()}
    repairs = list(dict.fromkeys(("none", *s.calibrate)))
    lines = []
    for arm in dict.fromkeys(arm.uncalibrated for arm in final):
        rows = {other.calibrate: row for other, row in final.items() if other.uncalibrated == arm}
        cells = [report.estimate(rows[r]["success"], rows[r]["success_ci"]) if r in rows else "-" for r in repairs]
        # Rounding always loses information. The bias does if some honest report and message take it below 0.
        lossy = (
            "rounds" if arm.round_to else "clips" if arm.confidence + max(arm.anchoring, -3 * arm.anchoring) > 1 else ""
        )
        lines.append([arm, *cells, lossy])
    heading = f"Success after round {s.rounds} [90% CI] on {results['mazes']:,} mazes, by distortion and calibration."
    return f"{heading}\n\n{report.table(['reports', *repairs, 'not invertible'], lines)}"
