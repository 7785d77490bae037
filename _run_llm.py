"""§5.2: mazes with a chat model. One conversation decides one move, and a wrong move ends the maze."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import _arms
import _scores
import calibrate
import collabgap
import llm
import maze
import report
import transcripts
from _arms import Arm, Mazes, Played, Row
from _settings import Settings
from collabgap import Retelling, Speaker

USAGE = ("calls", "sent", "tokens", "retries", "unreadable", "truncated", "rejected", "lost")
_NUMBERS = [f"{kind}_{move}" for kind in ("p", "raw_p") for move in maze.MOVES]
_HEADER = ["conversation", "round", "label", *_NUMBERS, "view", "text"]
_ADVICE = "try --structured, or more --max-tokens"


class Draw(NamedTuple):
    """Which conversation a situation belongs to. It also keeps the rollouts' replies apart in the cache."""

    seed: int
    part: str  # test or calibrate
    maze: int
    rollout: int


class Said(NamedTuple):
    """One round of a batch of conversations, as the model spoke it: before any repair."""

    round: int
    situations: Sequence[llm.Situation]
    received: Any
    forecast: np.ndarray
    message: Any


@dataclass
class Log:
    """All that was said in one arm, and each round's repair."""

    said: list[Said] = field(default_factory=list)
    repairs: dict[int, Retelling] = field(default_factory=dict)

    def recording(self, speaker: Speaker, k: int) -> Speaker:
        def speak(situations: Sequence[llm.Situation], received: Any) -> tuple[np.ndarray, Any]:
            forecast, message = speaker(situations, received)
            self.said.append(Said(k, situations, received, forecast, message))
            return forecast, message

        return speak


def run(s: Settings) -> dict[str, Any]:
    parts = {"test": Mazes.scored(s), "calibrate": Mazes.drawn(s, "calibrate", s.n_calibrate)}
    mazes, played, usage, biases = parts["test"], {}, [], list[Row]()
    with closing(_client(s)) as client:
        for arm in arms(s):
            before, log = Counter(client.usage), Log()
            try:
                played[arm] = _walk(_speakers(arm, client, s, log), arm, s, mazes)
            finally:  # a run that stops keeps its conversations so far
                if log.said:
                    transcripts.write(Path(s.out, f"{arm.slug}.csv"), _HEADER, _transcript(log, parts))
            usage.append({"arm": str(arm)} | {name: client.usage[name] - before[name] for name in USAGE})
            biases += _biases(arm, log, parts)
    # An arm without one readable reply has no success rate, rather than one of 0.
    played = {arm: forecasts for arm, forecasts in played.items() if not np.isnan(forecasts).all()}
    if not played:
        raise ValueError(f"none of {client.usage['calls']} replies was readable: {_ADVICE}")
    rows, differences = _scores.score(played, mazes), _scores.differences(played, mazes)
    results = {"mazes": len(mazes.walls), "rows": rows, "differences": differences, "usage": usage, "bias": biases}
    return results | {"dropped": sorted(client.dropped)}


def play(s: Settings, mazes: Mazes) -> Played:
    with closing(_client(s)) as client:
        return {arm: _walk(_speakers(arm, client, s, Log()), arm, s, mazes) for arm in arms(s)}


def arms(s: Settings) -> list[Arm]:
    repairs = {protocol: s.calibrate if protocol in ("prob", "sampled") else () for protocol in s.protocol}
    return list(dict.fromkeys(Arm(s.model[0], p, calibrate=r) for p in s.protocol for r in ("none", *repairs[p])))


def _client(s: Settings) -> llm.Client:
    options = s.pick("temperature reasoning_effort max_tokens workers timeout max_calls")
    return llm.Client(s.model[0], s.base_url, cache=Path(s.out, "replies.sqlite"), **options)


def _rounds(arm: Arm, s: Settings) -> int:
    return 1 if arm.protocol == "solo" else s.rounds


def _speakers(arm: Arm, client: llm.Client, s: Settings, log: Log) -> list[Speaker]:
    rounds, options = range(1, _rounds(arm, s) + 1), s.pick("samples attempts digits structured")
    speakers = [log.recording(llm.speaker(client, arm.protocol, k, **options), k) for k in rounds]
    if arm.calibrate == "rare":
        log.repairs = dict.fromkeys(rounds, _where_readable(llm.rare_action_rule))
        return [collabgap.reporting(one, log.repairs[k]) for k, one in enumerate(speakers, 1)]
    return speakers if arm.calibrate == "none" else _calibrated(speakers, arm, s, log)


def _calibrated(speakers: list[Speaker], arm: Arm, s: Settings, log: Log) -> list[Speaker]:
    practice = Mazes.drawn(s, "calibrate", s.n_calibrate)
    every_step = [(0, step) for step in range(len(practice.steps.move))]  # these mazes are never cut short
    progress = report.Progress(f"{arm}, calibrating round", len(speakers))

    def fit(p: np.ndarray, prev: np.ndarray | None) -> Retelling:
        k = len(log.repairs) + 1
        log.repairs[k] = _where_readable(_arms.repair(arm, _calibrator(arm, s, p, practice.steps.move, prev)))
        progress.update(k)
        return log.repairs[k]

    with progress:
        return collabgap.calibrate_rounds(speakers, _situations(arm, s, practice, "calibrate", every_step), fit)


def _where_readable(repair: Retelling) -> Retelling:
    def partial(p: np.ndarray, prev: np.ndarray | None) -> np.ndarray:
        repaired, readable = p.copy(), ~np.isnan(p[:, 0])
        if readable.any():
            repaired[readable] = repair(p[readable], None if prev is None else prev[readable])
        return repaired

    return partial


def _calibrator(arm: Arm, s: Settings, p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> calibrate.Calibrator:
    """Fitted once and kept. Its output goes into prompts, so a refit that moved one digit would miss the cache."""
    readable = ~np.isnan(p[:, 0])
    if not readable.any():
        raise ValueError(f"{arm}: no readable reply to fit a calibrator on: {_ADVICE}")
    # Named by what was said, to the digits that a prompt shows: rounding noise must not change the name.
    said = [x.round(s.digits).tolist() for x in (p, y, *(() if prev is None else (prev,)))]
    name = hashlib.sha256(repr([arm.calibrate, s.calibrator, s.seed, said]).encode()).hexdigest()[:12]
    path = Path(s.out, "calibrators", f"{name}.json")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        _arms.fit_calibrator(arm, s, p[readable], y[readable], None if prev is None else prev[readable]).save(path)
    return calibrate.Calibrator.load(path)


def _walk(speakers: list[Speaker], arm: Arm, s: Settings, mazes: Mazes) -> np.ndarray:
    """Step along the solutions, with one conversation for each rollout that some round has not yet lost."""
    steps, place = mazes.steps, mazes.place
    forecasts = np.full((len(speakers), s.rollouts, len(steps.move), 4), np.nan)
    alive = np.ones((len(speakers), s.rollouts, len(mazes.walls)), bool)
    with report.Progress(f"{arm}, move", place.max() + 1) as progress:
        for t in range(place.max() + 1):
            rollout, step = np.nonzero(alive[:, :, steps.maze].any(0) & (place == t))
            if not len(step):
                break
            views = _situations(arm, s, mazes, "test", list(zip(rollout.tolist(), step.tolist(), strict=True)))
            said = np.array([turn.forecast for turn in collabgap.converse(speakers, views)])
            forecasts[:, rollout, step] = said
            alive[:, rollout, steps.maze[step]] &= (said.argmax(2) == steps.move[step]) & ~np.isnan(said[..., 0])
            progress.update(t + 1)
    return forecasts


def _situations(
    arm: Arm, s: Settings, mazes: Mazes, part: str, wanted: list[tuple[int, int]]
) -> list[list[llm.Situation]]:
    """Each agent's situation at each wanted (rollout, step)."""
    steps = mazes.steps
    views = [mazes.whole_view] if arm.protocol == "solo" else mazes.views

    def situation(view: np.ndarray, rollout: int, step: int) -> llm.Situation:
        moves = [maze.MOVES[move] for move in steps.move[step - mazes.place[step] : step]]
        return llm.Situation(maze.draw(view[step]), moves, Draw(s.seed, part, int(steps.maze[step]), rollout))

    return [[situation(view, *pair) for pair in wanted] for view in views]


def _label(situation: llm.Situation, parts: dict[str, Mazes]) -> int:
    steps = parts[situation.draw.part].steps
    return int(steps.move[np.searchsorted(steps.maze, situation.draw.maze) + len(situation.moves)])


def _transcript(log: Log, parts: dict[str, Mazes]) -> Iterator[list[Any]]:
    for said in log.said:
        repair = log.repairs.get(said.round)
        sent = repair(said.forecast, said.received) if repair else said.forecast
        for i in np.flatnonzero(~np.isnan(sent[:, 0])).tolist():
            situation, text = said.situations[i], said.message[i] if isinstance(said.message, list) else ""
            draw: Draw = situation.draw
            name = f"{draw.part} maze {draw.maze + 1} rollout {draw.rollout + 1} move {len(situation.moves) + 1}"
            numbers = [f"{p:.6g}" for p in (*sent[i], *said.forecast[i])]
            yield [name, said.round, maze.MOVES[_label(situation, parts)], *numbers, "/".join(situation.grid), text]


def _biases(arm: Arm, log: Log, parts: dict[str, Mazes]) -> Iterator[Row]:
    """c and λ of the model's own reports in each round, from the first rollout: the others repeat its labels."""
    for k in sorted({said.round for said in log.said if arm.protocol in ("prob", "sampled")}):
        batches = [said for said in log.said if said.round == k]
        situations = [situation for said in batches for situation in said.situations]
        p, y = np.concatenate([said.forecast for said in batches]), np.array([_label(x, parts) for x in situations])
        used = ~np.isnan(p[:, 0]) & np.array([situation.draw.rollout == 0 for situation in situations])
        if used.any():
            prev = np.concatenate([said.received for said in batches])[used] if k > 1 else None
            yield {"arm": str(arm), "round": k} | _scores.bias_row(p[used], y[used], prev)


def dry_run(s: Settings) -> str:
    mazes, practice = Mazes.scored(s), Mazes.drawn(s, "calibrate", s.n_calibrate)
    lines: list[list[object]] = []
    total = 0
    for arm in arms(s):
        conversations = len(mazes.steps.move) * s.rollouts
        if arm.calibrate in ("self", "conv"):
            conversations += len(practice.steps.move)
        calls = conversations * _rounds(arm, s) * (s.samples if arm.protocol == "sampled" else 1)
        lines.append([arm, f"{calls:,}"])
        total += calls
    first = arms(s)[0]
    received = {"solo": None, "full": "The cell below you is open.\nMove: down"}.get(first.protocol, [0.7, 0.3, 0, 0])
    sample = llm.prompt(_situations(first, s, mazes, "test", [(0, 1)])[-1][0], first.protocol, received, s.digits)
    return (
        f"A sample prompt:\n\n{sample}\n\n{report.table(['arm', 'calls if no maze is lost'], lines)}\n\n"
        f"At most {total:,} calls if every reply is readable, and {total * s.attempts:,} if each takes all "
        f"{s.attempts} attempts. Nothing was sent."
    )


def describe(s: Settings, results: dict[str, Any]) -> str:
    heading = f"{report.printable(s.model[0])}: {results['mazes']} mazes of {s.size} × {s.size}"
    heading += f", rollouts of each: {s.rollouts}."
    shared = ", ".join(str(n) for n in {row["round"]: row["scored_steps"] for row in results["rows"]}.values())
    lines = [
        heading,
        f"Losses are on the steps that all arms reached: by round, {shared}.",
        "",
        _scores.success_table(results["rows"]),
    ]
    counts = [[row["arm"], *(f"{row[name]:,}" for name in USAGE)] for row in results["usage"]]
    lines += [report.table(["arm", *USAGE], counts), ""]
    if results["bias"]:
        biases = [[row["arm"], row["round"], _scores.bias_text(row)] for row in results["bias"]]
        lines += [report.table(["arm", "round", "bias of the model's own reports [90% CI]"], biases), ""]
    for row in results["differences"]:
        lines.append(
            f"Paired, ({row['arm']}) − ({row['minus']}): {report.estimate(row['success'], row['success_ci'], '+.3f')}"
        )
    scored = _scores.by_arm(results["rows"])
    lines += [f"{arm}: no reply was readable, so there is no success rate." for arm in arms(s) if arm not in scored]
    if lost := sum(row["lost"] for row in results["usage"]):
        lines.append(f"{lost:,} conversations ended without a readable reply. Scored ones count as failures.")
    if results["dropped"]:
        lines.append(f"Not taken by this server, and not sent: {', '.join(results['dropped'])}.")
    return "\n".join([*lines, _scores.summary(results["rows"])])
