"""§5.1 and Figures 4 and 5: trained agents talk about mazes, honestly, with a bias, and with the bias repaired.

The settings and presets come first. The experiment is run_seed(), which trains, calibrates and plays.

    arm    one way to talk. `--protocol prob --calibrate conv` plays three: honest, biased (c = 0.3, λ = 0.5), and
           biased with conversation calibration.
    step   one move of a maze's solution, and one row of a view. Only settings.steps counts training steps instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

import collabgap
import gpt
import maze
from collabgap import Speaker
from experiments import arms, devices, log_files, maze_sets, model_files, printing, runs
from experiments.arms import Arm, Calibrators, Played, Results, Talk
from experiments.encoders import GridEncoder, TextEncoder
from experiments.learner import Learner
from experiments.maze_sets import Mazes, MazeSource
from experiments.settings import (
    CALIBRATED,
    CALIBRATORS,
    DRAWN_MAZES,
    REPLIES,
    SEEDS,
    InputError,
    Need,
    Training,
    check_product,
    setting,
    tuning,
)

Agents = dict[str, list[Speaker]]  # for each protocol, the honest speaker of each round

GPT = Need("the GPT (--preset faithful)", lambda run: "gpt" in run.model and run.encoding == "text")
GRID = Need("our grid network (--preset laptop)", lambda run: "gpt" in run.model and run.encoding == "fast")
ORACLE = Need("--model oracle", lambda run: "oracle" in run.model)
REPORTS = Need("--protocol prob and --model gpt", lambda run: "prob" in run.protocol and "gpt" in run.model)
CONFIDENCE = Need(REPORTS.what, lambda run: REPORTS.is_met(run) or run.confidence == (1,))
ANCHORING = Need(
    f"{REPORTS.what}, and {REPLIES.what}",
    lambda run: (REPORTS.is_met(run) and REPLIES.is_met(run)) or run.anchoring == (0,),
)


def protocols() -> list[str]:
    """Those that a maze agent can hear: it reads one message, and no history."""
    return [name for name in collabgap.PROTOCOLS if name != "history"]


@dataclass(frozen=True, kw_only=True)
class Settings(Training):
    """The command starts from FAITHFUL, below, whose values replace the defaults here."""

    preset: str = "faithful"
    protocol: tuple[str, ...] = setting("what a message is", ("prob",), choices=protocols)
    confidence: tuple[float, ...] = setting(
        "the bias's c: 1 is honest, less is timid", (0.3,), limits=(1e-6, 100), needs=CONFIDENCE
    )
    anchoring: tuple[float, ...] = setting(
        "the bias's λ: the previous message's pull", (0.5,), limits=(-100, 100), needs=ANCHORING
    )
    round_to: tuple[int, ...] = setting(
        "also round honest reports to so many decimals", (), limits=(1, 8), needs=REPORTS
    )
    calibrate: tuple[str, ...] = setting(
        "repair each report from itself (self), or also from the previous message (conv)",
        (),
        choices=["none", "self", "conv"],
    )
    calibrator: str = setting("the paper's MLP, or our tuned one", "paper", choices=CALIBRATORS, needs=CALIBRATED)
    model: tuple[str, ...] = setting(
        "gpt is the network that --encoding names, be it a GPT or our grid network; oracle is the Bayes agent",
        ("gpt",),
        choices=["gpt", "oracle"],
    )

    rounds: int = setting("messages in a conversation", 4, limits=(1, 64))
    agents: int = setting("agents among whom the cells are dealt", 2, limits=(1, 64))
    size: int = setting("a maze's side", 6, limits=(3, 7))
    wall_density: float = setting("a cell's chance of starting as a wall", 0.3, limits=(0, 0.5))
    n_calibrate: int = setting("mazes to fit the calibrators on", 4000, limits=(1, 10**6))
    n_test: int = setting("mazes to score", 5000, limits=(1, 10**6), needs=DRAWN_MAZES)
    test_mazes: str = setting("score the mazes in this file", "")
    splits: int = setting("deals of the cells that the scored mazes share", 200, limits=(1, 100_000), needs=ORACLE)
    seed: tuple[int, ...] = setting("of all the randomness; several give means", (0,), limits=SEEDS)
    transcripts: bool = setting("also write each arm's conversations as a transcript file", False)
    out: str = setting("the folder for results and models", "runs/maze")

    encoding: str = tuning("the network: text is the GPT, and fast is our grid network", choices=["fast", "text"])
    digits: int = tuning("GPT: decimals of a probability", 4, GPT, limits=(1, 8))
    walker_last: bool = tuning("GPT, ours: write the cells backwards, to end at the walker", False, GPT)
    expansion: int = tuning("GPT: its MLP's width, over --width", 4, GPT, limits=(1, 16))
    embedding_scale: float = tuning("GPT: the embeddings' size at the start", 0.3, GPT, limits=(1e-3, 10))
    message_floor: float = tuning("grid network: it reads log(message + this)", 0.02, GRID, limits=(1e-9, 1))
    distances: bool = False  # GPT: see gpt.Config
    serialise: Callable[[np.ndarray, Any, int], np.ndarray] = maze.serialise  # GPT: (view, message, digits) -> text

    @property
    def sequences_each(self) -> int:
        """As text, each move of a maze is a sequence, and a maze has at least 2 size − 2 moves."""
        return 2 * self.size - 2 if self.encoding == "text" else 1

    def checked(self) -> Self:
        if "oracle" in self.model and self.size > 4:
            raise InputError(f"the oracle cannot list all mazes of --size {self.size}: use --size 3 or 4")
        if CALIBRATED.is_met(self) and not REPORTS.is_met(self):
            raise InputError(f"--calibrate repairs a network's probabilities: it needs {REPORTS.what}")
        check_product(10**7, agents=self.agents, rounds=self.rounds, n_test=self.n_test)
        check_product(10**7, agents=self.agents, n_calibrate=self.n_calibrate)
        settings = self.with_training_set(self.sequences_each)
        check_product(10**7, agents=self.agents, n_train=settings.n_train)
        return settings


# The paper's GPT, made small. Ours: its text, attention scores by distance, Muon, and more draws of hard examples.
FAITHFUL = Settings(
    encoding="text",
    width=32,
    layers=2,
    heads=4,
    expansion=2,
    digits=1,
    walker_last=True,
    distances=True,
    steps=1450,
    batch=128,
    rate=0.024,
    max_gradient=0.3,
    favour_hard=True,
)
# App. E.1 and E.2. The paper's 2,000,000 moves, at 10.46 a maze, are 191,000 mazes, split 90/10.
PAPER = Settings(
    encoding="text",
    width=240,
    layers=4,
    heads=6,
    steps=50_000,
    batch=1024,
    optimizer="adamw",
    rate=1e-4,
    warm_up=100,
    final_rate=1e-5,
    max_gradient=1.0,
    weight_decay=0.1,
    n_train=172_000,
    n_test=19_000,
    device="cuda",  # a CPU would take weeks
)
# Our grid network
LAPTOP = Settings(encoding="fast", width=32, layers=4, heads=4, steps=800, batch=64, rate=0.025, favour_hard=True)

ABOUT_PRESETS = (
    "faithful is a small GPT, paper is the paper's GPT, and the others are our grid network, which is no GPT"
)
PRESETS = {
    "faithful": FAITHFUL,  # the default
    "paper": PAPER,
    "laptop": LAPTOP,
    "quick": replace(LAPTOP, steps=220, rate=0.03),
    "best": replace(LAPTOP, width=48, layers=6, steps=4000, rate=0.012),
    "smoke": replace(LAPTOP, width=16, layers=2, steps=20, batch=32, n_calibrate=100, n_test=100, splits=5),
}


# The experiment


def run(settings: Settings, folder: Path) -> Results:
    given = maze_sets.read(settings.test_mazes, settings.size)
    return runs.over_seeds(settings.seed, lambda seed: run_seed(settings, seed, given, folder)) | {"given_mazes": given}


def run_seed(settings: Settings, seed: int, given_mazes: str, folder: Path) -> Results:
    """Train the agents, fit the repairs, play every arm on the test mazes, and score it."""
    test = test_set(settings, seed, given_mazes)
    chosen = list_arms(settings)
    agents, model_rows = trained_agents(settings, seed)
    calibrators = fit_calibrators(settings, seed, chosen, agents)
    played = play(settings, chosen, agents, calibrators, test)
    if settings.transcripts:
        for arm, talk in played.items():
            name = runs.seeded_name(f"{arm.model}-{arm.slug}", seed, settings.seed)
            write_transcript(folder / f"{name}.csv", talk, test)
    return {
        "mazes": len(test.walls),
        "rows": arms.score(played, test),
        "differences": arms.differences(played, test, arms.repair_pairs(played)),
        "won_back": arms.won_back(played, test),
        "models": model_rows,
        "calibrators": runs.save_calibrators(calibrators, settings.out),
    }


def fit_calibrators(settings: Settings, seed: int, chosen: list[Arm], agents: Agents) -> Calibrators:
    """§4: each arm's repair, fitted on mazes of its own."""
    repaired = [arm for arm in chosen if arm.calibrate != "none"]
    if not repaired:
        return {}
    mazes = source(settings, seed).draw("calibrate", settings.n_calibrate)
    labels = mazes.steps.move
    agents = with_round_1_cached(agents)
    calibrators: Calibrators = {}
    with printing.Progress("calibrating the arms", len(repaired)) as progress:
        for arm in repaired:
            biased = distorted(agents[arm.protocol], arm)
            calibrators[arm] = arms.fit_calibrators(biased, arm, mazes.views, labels, settings.calibrator, seed)
            progress.update(len(calibrators))
    return calibrators


def play(settings: Settings, chosen: list[Arm], agents: Agents, calibrators: Calibrators, test: Mazes) -> Played:
    """Each arm's conversations about every step of the test mazes."""
    played = play_oracle([arm for arm in chosen if arm.model == "oracle"], settings, test)  # ours: none by default
    agents = with_round_1_cached(agents)
    with printing.Progress("playing the arms", len(chosen), len(played)) as progress:
        for arm in [arm for arm in chosen if arm.model == "gpt"]:
            speakers = distorted(agents[arm.protocol], arm)
            if arm.calibrate != "none":
                speakers = arms.calibrated(speakers, arm, calibrators[arm])
            turns = collabgap.converse(speakers, test.views)
            forecasts = np.array([[turn.forecast] for turn in turns])  # (rounds, 1 rollout, steps, 4)
            messages = np.array([[turn.message] for turn in turns])
            played[arm] = Talk(forecasts, messages)
            progress.update(len(played))
    return played


def distorted(agents: list[Speaker], arm: Arm) -> list[Speaker]:
    """§4: the agents stay as they were trained. The bias acts on what they say."""
    if arm == arm.honest:
        return agents
    agents = [arms.as_sent(agent) for agent in agents]
    if arm.biased:
        return [collabgap.reporting(agent, collabgap.bias(arm.confidence, arm.anchoring)) for agent in agents]
    if arm.round_to:  # ours
        return [collabgap.reporting(agent, collabgap.rounding(arm.round_to)) for agent in agents]
    return agents


def with_round_1_cached(agents: Agents) -> Agents:
    """For speed. Round 1 hears nothing, so it says the same about a set of mazes in every arm."""
    return {protocol: [cached(first), *later] for protocol, (first, *later) in agents.items()}


def cached(first_speaker: Speaker) -> Speaker:
    said: dict[bytes, Any] = {}

    def speak(view: np.ndarray, received: None) -> Any:
        if view.tobytes() not in said:
            said[view.tobytes()] = first_speaker(view, received)
        return said[view.tobytes()]

    return speak


def list_arms(settings: Settings) -> list[Arm]:
    """The oracle's arms, which are all honest, and then the network's."""
    found = []
    if "oracle" in settings.model:
        found += [Arm("oracle", protocol) for protocol in settings.protocol]
    if "gpt" in settings.model:
        biases = settings.confidence, settings.anchoring
        found += arms.list_arms("gpt", settings.protocol, *biases, settings.calibrate, settings.round_to)
    return found


def source(settings: Settings, seed: int) -> MazeSource:
    return MazeSource(settings.size, settings.wall_density, settings.agents, seed)


def test_set(settings: Settings, seed: int, given_mazes: str = "") -> Mazes:
    test = source(settings, seed).test_set(settings.n_test, given_mazes)
    if "oracle" not in settings.model:
        return test
    # The oracle needs a whole table for each deal of the cells, so the scored mazes share a few.
    return replace(test, owner=test.owner[np.arange(len(test.owner)) % settings.splits], deals=settings.splits)


# The agents


def trained_agents(settings: Settings, seed: int) -> tuple[Agents, list[arms.Row]]:
    """§5.1: each protocol's honest speakers, trained now or reused, and the list of their files for results.json."""
    if "gpt" not in settings.model:
        return {}, []
    devices.prepare(settings)
    learner = make_learner(settings, seed)
    files = model_files.ModelFiles(learner, make_learner, settings.protocol, settings.rounds)
    agents = {protocol: files.agents(protocol) for protocol in settings.protocol}  # this calls learner.train
    return agents, files.rows()


def make_learner(settings: Settings, seed: int) -> Learner:
    encoder = text_encoder(settings) if settings.encoding == "text" else grid_encoder(settings)
    return Learner(encoder, source(settings, seed).training_set, settings, seed)


def text_encoder(settings: Settings) -> TextEncoder:
    """§5.1: the GPT reads each step's view and message as characters."""

    def characters(view: np.ndarray, received: np.ndarray | None) -> np.ndarray:
        text = settings.serialise(view, received, settings.digits)  # (steps, T)
        if settings.walker_last:  # ours
            text = maze.walker_last(text, view)
        return text

    any_view = np.zeros((1, settings.size**2 + 1), np.int8)
    longest_text = characters(any_view, received=np.zeros((1, 4)))
    config = gpt.Config(
        vocabulary=len(maze.CHARACTERS),
        length=longest_text.shape[1],
        actions=len(maze.MOVES),
        width=settings.width,
        layers=settings.layers,
        heads=settings.heads,
        expansion=settings.expansion,
        embedding_scale=settings.embedding_scale,
        distances=settings.distances,
    )
    return TextEncoder(config, characters)


def grid_encoder(settings: Settings) -> GridEncoder:
    """Ours: the grid network reads a maze's cells once for all its steps, and the message as numbers."""
    config = gpt.Config(
        vocabulary=len(maze.SYMBOLS),
        length=settings.size**2,
        actions=len(maze.MOVES),
        width=settings.width,
        layers=settings.layers,
        heads=settings.heads,
        grid=settings.size,
        message_floor=settings.message_floor,
    )
    return GridEncoder(config)


def saved_agents(settings: Settings, results: Results, protocol: str) -> list[Speaker]:
    """A finished run's honest speakers, for its first seed. Nothing is trained."""
    seed = settings.seed[0]
    files = [row["file"] for row in results["models"] if (row["protocol"], row["seed"]) == (protocol, seed)]
    if not files:
        raise InputError(f"{settings.out} has no agents for {protocol!r}: run maze with that --protocol")
    if protocol not in collabgap.PROTOCOLS:
        raise InputError(f"the run in {settings.out} has the protocol {protocol!r}: add it to collabgap.PROTOCOLS")
    learner = make_learner(settings, seed)
    return [model_files.load_agent(learner, runs.home(settings.out) / file, protocol) for file in files]


def play_oracle(chosen: Sequence[Arm], settings: Settings, test: Mazes) -> Played:
    """Ours: the exact Bayes agent on small mazes, which shows how much of the gap is the protocol's own.

    For each deal of the cells, it talks about the table of all mazes, and the scored ones are looked up in that.
    """
    if not chosen:
        return {}
    walls, chance = maze.prior(settings.size, settings.wall_density)
    steps = maze.solve(walls)
    oracle = collabgap.oracle(np.eye(4)[steps.move], chance[steps.maze])

    number = {grid.tobytes(): i for i, grid in enumerate(walls)}
    for i, grid in enumerate(test.walls, 1):
        if grid.tobytes() not in number:
            raise InputError(f"maze {i} cannot occur at --wall-density {settings.wall_density:g}: use a higher one")
    first_row = np.searchsorted(steps.maze, [number[grid.tobytes()] for grid in test.walls])
    row = first_row[test.steps.maze] + test.moves_made  # of each scored step, in the table

    played = {arm: Talk(*np.empty((2, settings.rounds, 1, len(row), 4))) for arm in chosen}
    deals, deal_of_maze = np.unique(test.owner, axis=0, return_inverse=True)
    with printing.Progress("the oracle's deals", len(deals)) as progress:
        for i, owner in enumerate(deals):
            views = [collabgap.partition(view) for view in maze.views(walls, owner, steps, test.agents)]
            here = deal_of_maze.ravel()[test.steps.maze] == i
            for arm, talk in played.items():
                turns = collabgap.converse([collabgap.PROTOCOLS[arm.protocol](oracle)] * settings.rounds, views)
                talk.forecasts[:, 0, here] = [turn.forecast[row[here]] for turn in turns]
                talk.messages[:, 0, here] = [arms.checked_message(turn, arm.protocol)[row[here]] for turn in turns]
            progress.update(i + 1)
    return played


# The output


def describe(settings: Settings, results: Results) -> str:
    table = printing.success_table(results["rows"])
    return f"{heading(settings, results)}\n\n{table}\n{printing.summary(results['rows'], results['won_back'])}"


def heading(settings: Settings, results: Results) -> str:
    """What was scored, and which of the parts were the paper's."""
    origin = "unseen" if settings.size > 5 else "freshly drawn"  # small mazes recur
    if settings.test_mazes:
        origin = "given"
    mazes = f"{results['mazes']:,} {origin} {settings.size} × {settings.size} mazes"
    agents = "one agent" if settings.agents == 1 else f"{settings.agents} agents"
    lines = [f"{mazes}, {agents}, {printing.seeds_in_words(settings.seed)}.", printing.parts_used(results["config"])]
    if GRID.is_met(settings):
        lines.append("That network is no GPT: --preset faithful, the default, runs one.")
    elif GPT.is_met(settings):
        lines.append(how_like_the_papers(settings))
    if any(Arm.of(row).biased for row in results["rows"]):
        lines.append("Bias: c is the confidence, and λ the anchoring to the previous message.")
    if "oracle" in settings.model:
        lines.append(f"The oracle is exact for the generator's distribution, given each of {settings.splits} deals.")
    return "\n".join(lines)


def how_like_the_papers(settings: Settings) -> str:
    if settings.preset == "paper":
        return printing.changes_in_words(settings.changes_to(PAPER))
    ours = "its size and its training"
    if settings.distances:
        ours = "its size, its text, attention by distance, and its training"
    return f"It stands in for the paper's causal GPT. Ours: {ours}. See docs/departures.md."


def write_transcript(path: Path, talk: Talk, mazes: Mazes) -> None:
    """One conversation for each step. A maze's steps form a group."""
    sent = arms.as_distribution(talk.messages[:, 0])  # (rounds, steps, 4)
    header = ["conversation", "round", "label", *(f"p_{move}" for move in maze.MOVES), "group"]
    lines = (
        [step + 1, k, maze.MOVES[move], *(f"{p:.6g}" for p in message), f"maze {mazes.steps.maze[step] + 1}"]
        for step, move in enumerate(mazes.steps.move)
        for k, message in enumerate(sent[:, step], 1)
    )
    log_files.write(path, header, lines)


# Ours: the sweep is the same experiment under many biases and roundings, printed as one table of the last round


SWEEP_PRESETS = {
    name: replace(
        preset,
        confidence=(0.3, 0.5, 0.7, 0.9, 0.97, 1.0, 2.0),
        anchoring=(0.0, 0.5),
        round_to=(1, 2, 3),
        calibrate=("self", "conv"),
        n_calibrate=min(preset.n_calibrate, 2000),
        n_test=min(preset.n_test, 2000),
        out="runs/sweep",
    )
    for name, preset in PRESETS.items()
}


def describe_sweep(settings: Settings, results: Results) -> str:
    final = {arm: curve[-1] for arm, curve in arms.curves(results["rows"]).items()}
    repairs = list(dict.fromkeys(("none", *settings.calibrate)))
    lines = []
    for arm in dict.fromkeys(arm.uncalibrated for arm in final):
        repaired = [final.get(replace(arm, calibrate=repair)) for repair in repairs]
        cells = [printing.estimate(row["success"], row["success_ci"]) if row else "-" for row in repaired]
        lines.append([arm, *cells, information_lost(arm)])
    caption = (
        f"Success after round {settings.rounds} [{printing.spread(results['rows'])}], by distortion and calibration."
    )
    table = printing.table(["reports", *repairs, "not invertible"], lines)
    return f"{heading(settings, results)}\n{caption}\n\n{table}"


def information_lost(arm: Arm) -> str:
    if arm.round_to:
        return "rounds"
    # The lowest report, as a multiple of u = 1/4, is for p = 0 and a previous message of 0 or, if λ < 0, of 1.
    lowest = 1 - arm.confidence + min(-arm.anchoring, 3 * arm.anchoring)
    return "clips" if lowest < -1e-12 else ""
