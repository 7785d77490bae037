"""§5.2 and Figures 7, 8 and 10: mazes with a chat model.

One conversation decides one move, and a wrong move ends the maze. A rollout is one attempt at a maze. An arm is one
condition of the experiment: what the agents send, and how it is repaired.

The settings and presets come first. To read the experiment itself, start at run_seed() and walk().
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

import calibrate
import collabgap
import llm
import maze
from collabgap import Retelling, Speaker
from experiments import arms, bias_tests, log_files, maze_sets, migrate, printing, runs
from experiments.arms import Arm, Played, Results, Row, Talk
from experiments.chat_calibrators import SavedCalibrators
from experiments.maze_sets import Mazes, MazeSource
from experiments.settings import (
    DRAWN_MAZES,
    FILES,
    MAZES,
    SERVER,
    InputError,
    Need,
    calibrator_setting,
    check_product,
    maze_agents_setting,
    seed_setting,
    setting,
    size_setting,
    wall_density_setting,
)

USAGE = ("calls", "sent", "tokens", "retries", "unreadable", "truncated", "rejected", "lost")

Clients = dict[str, llm.Client]  # by the model's name

SAMPLED = Need("--protocol sampled", lambda run: "sampled" in run.protocol)
PROBABILITIES = Need("--protocol prob or sampled", lambda run: bool({"prob", "sampled"} & set(run.protocol)))


@dataclass(frozen=True)
class Settings:
    preset: str = "laptop"
    model: tuple[str, ...] = setting(
        "The name by which the server knows the model. Give two names to use one model for Alice and another for Bob.",
        (),
        group=SERVER,
        metavar="MODEL",
    )
    base_url: str = setting(
        "The address of the server, including its /v1. By default it is $OPENAI_BASE_URL, or else OpenAI's address.",
        "",
        group=SERVER,
        metavar="URL",
    )
    protocol: tuple[str, ...] = setting(
        "What the agents send. action sends one move, and prob sends the probabilities that the model states. "
        "sampled asks the model several times, and sends how often it chose each move. full sends its whole reply. "
        "With solo, one agent sees the whole maze and has no partner.",
        ("prob",),
        choices=["action", "prob", "sampled", "full", "solo"],
    )
    calibrate: tuple[str, ...] = setting(
        "How to repair the reported probabilities. With self, the correction looks only at the report. With conv, "
        "it also looks at the previous message. With rare, a report that favours up or left, which are rarely correct, "
        "becomes an even split between down and right. If you give both prob and sampled, only prob is repaired.",
        (),
        choices=["none", "self", "conv", "rare"],
        needs=PROBABILITIES,
    )
    calibrator: str = calibrator_setting("tuned")
    rounds: int = setting("The number of messages in a conversation.", 4, limits=(1, 64))
    agents: int = maze_agents_setting()
    size: int = size_setting()
    wall_density: float = wall_density_setting()
    n_calibrate: int = setting("The number of mazes to fit the calibrators on.", 100, limits=(1, 10**6), group=MAZES)
    n_test: int = setting("The number of mazes to score.", 30, limits=(1, 10**6), needs=DRAWN_MAZES, group=MAZES)
    test_mazes: str = setting("Score the mazes in this file instead of random ones.", "", group=MAZES, metavar="FILE")
    rollouts: int = setting("The number of times that each scored maze is played.", 10, limits=(1, 1000), group=MAZES)
    samples: int = setting(
        "For --protocol sampled: the number of replies that make up one message.", 10, limits=(1, 1000), needs=SAMPLED
    )
    digits: int = setting(
        "The number of decimals of each probability in a prompt.", 2, limits=(1, 8), needs=PROBABILITIES
    )
    seed: tuple[int, ...] = seed_setting()
    out: str = setting("The folder for the results and the cached replies.", "runs/llm", group=FILES, metavar="FOLDER")

    attempts: int = setting(
        "Ask the model up to this many times for a reply that can be read.", 5, limits=(1, 100), group=SERVER
    )
    temperature: float = setting("The model's sampling temperature.", 1.0, limits=(0, 2), group=SERVER)
    reasoning_effort: str = setting(
        "How long a reasoning model thinks, such as low or high. Give '' to leave this setting out of the requests.",
        "low",
        group=SERVER,
        metavar="EFFORT",
    )
    max_tokens: int = setting(
        "The largest number of tokens in a reply, including its reasoning.", 2048, limits=(1, 10**6), group=SERVER
    )
    structured: bool = setting(
        "Ask the server to make each reply follow a JSON schema. This helps small models.", False, group=SERVER
    )
    workers: int = setting("The number of requests to send at the same time.", 16, limits=(1, 512), group=SERVER)
    timeout: float = setting(
        "The number of seconds to wait for a reply from the server.", 300, limits=(0.01, 86_400), group=SERVER
    )
    max_calls: int | None = setting(
        "Stop after sending this many requests. With 0, only cached replies are used.",
        None,
        limits=(0, 10**12),
        group=SERVER,
    )
    dry_run: bool = setting(
        "Print a sample prompt, and an upper estimate of the calls and tokens that the run needs. Nothing is sent.",
        False,
        group=SERVER,
    )

    def checked(self) -> Self:
        if len(self.model) not in (1, 2):
            raise InputError(
                f"the command names {len(self.model)} models. "
                "Using the names that the server knows, give one --model, or two for Alice and Bob."
            )
        if len(self.model) == 2 and self.agents != 2:
            raise InputError(f"two names in --model need two agents, but --agents is {self.agents}. Give one name.")
        check_product(10**7, agents=self.agents, rounds=self.rounds, n_test=self.n_test, rollouts=self.rollouts)
        try:
            return replace(self, base_url=llm.resolve_url(self.base_url))
        except llm.ChatError as error:
            raise InputError(str(error)) from None


PRESETS = {
    "laptop": Settings(),
    "paper": Settings(calibrator="paper"),
    "smoke": Settings(rounds=2, size=3, n_calibrate=4, n_test=2, rollouts=1, samples=2),
}


# The experiment


def run(settings: Settings, folder: Path) -> Results:
    given = maze_sets.read(settings.test_mazes, settings.size)
    logs: dict[str, Log] = {}  # by the name of their transcript
    saved = SavedCalibrators(settings.out, settings.calibrator, settings.digits)
    with connected(settings) as clients:
        first = clients[settings.model[0]]  # the clients share their counts
        try:
            results = runs.over_seeds(settings.seed, lambda seed: run_seed(settings, seed, given, clients, saved, logs))
        except BaseException:  # save the conversations so far, without overwriting those of a finished run
            write_logs(logs, folder, ".partial.csv")
            runs.publish(folder)
            usage = first.usage
            printing.say(f"This command sent {usage['sent']:,} requests, which used {usage['sent_tokens']:,} tokens.")
            raise
    write_logs(logs, folder, ".csv")
    dropped = set().union(*(client.dropped for client in clients.values()))
    results["calibrator_code"] = saved.code
    results["reused"] = saved.counts | {name: first.usage[name] for name in ("earlier_readings", "changed_readings")}
    return results | {"dropped": sorted(dropped), "rejections": dict(first.rejections), "given_mazes": given}


def run_seed(
    settings: Settings, seed: int, given_mazes: str, clients: Clients, saved: SavedCalibrators, logs: dict[str, Log]
) -> Results:
    test = test_set(settings, seed, given_mazes)
    so_far = clients[settings.model[0]].usage
    played: Played = {}
    usage = []
    biases = []
    for arm in list_arms(settings):
        log = logs[runs.seeded_name(arm.slug, seed, settings.seed)] = Log()
        before = Counter(so_far)
        talk = walk(speakers_for(arm, settings, seed, clients, saved, log), arm, test, settings.rollouts, seed)
        if not np.isnan(talk.forecasts).all():  # with no readable reply, the success rate is unknown rather than 0
            played[arm] = talk
        usage.append({"arm": str(arm)} | {name: so_far[name] - before[name] for name in USAGE})
        if arm.protocol in ("prob", "sampled"):
            biases += [{"arm": str(arm)} | row for row in log.biases()]
    if not played:
        raise InputError(f"none of the {so_far['calls']} replies was readable. {advice(settings)}")
    pairs = dict.fromkeys([*arms.repair_pairs(played), *arms.chat_figures(played).values()])
    return {
        "mazes": len(test.walls),
        "rows": arms.score(played, test),
        "differences": arms.differences(played, test, list(pairs)),
        "usage": usage,
        "bias": biases,
    }


def walk(speakers: list[Speaker], arm: Arm, mazes: Mazes, rollouts: int, seed: int) -> Talk:
    """Hold a conversation at each step of each solution.

    Each round is scored as if its decisions moved the walker, so a rollout ends once every round has made a mistake.
    """
    steps = mazes.steps
    forecasts = np.full((len(speakers), rollouts, len(steps.move), 4), np.nan)
    alive = np.ones((len(speakers), rollouts, len(mazes.walls)), bool)
    longest = mazes.moves_made.max() + 1
    with printing.Progress(f"{arm}, move", longest) as progress:
        for t in range(longest):
            rollout, step = np.nonzero(alive[:, :, steps.maze].any(0) & (mazes.moves_made == t))
            if not len(step):
                break
            turns = collabgap.converse(speakers, situations(arm, mazes, "test", seed, rollout, step))
            said = np.array([turn.forecast for turn in turns])  # (rounds, conversations, 4)
            forecasts[:, rollout, step] = said
            is_right = (said.argmax(2) == steps.move[step]) & ~np.isnan(said[..., 0])
            alive[:, rollout, steps.maze[step]] &= is_right
            progress.update(t + 1)
    return Talk(forecasts, messages=forecasts)  # a model sends its forecast, which is one-hot for a single move


def speakers_for(
    arm: Arm, settings: Settings, seed: int, clients: Clients, saved: SavedCalibrators, log: Log
) -> list[Speaker]:
    """Return a chat speaker for each round, with the arm's repair applied to its reports."""
    speakers = []
    for k, model in enumerate(models_by_round(arm, settings), 1):
        speaker = llm.speaker(
            clients[model],
            arm.protocol,
            k,
            samples=settings.samples,
            attempts=settings.attempts,
            digits=settings.digits,
            structured=settings.structured,
        )
        speakers.append(log.recording(speaker, k, model))
    if arm.calibrate == "none":
        return speakers
    if arm.calibrate == "rare":  # App. E.3's baseline
        log.repairs = [llm.rare_action_rule] * len(speakers)
        return [collabgap.reporting(speaker, llm.rare_action_rule) for speaker in speakers]

    calibration = source(settings, seed).draw("calibrate", settings.n_calibrate)
    steps = np.arange(len(calibration.steps.move))  # every step is used, even after a wrong move
    views = situations(arm, calibration, "calibrate", seed, np.zeros_like(steps), steps)
    with printing.Progress(f"{arm}, calibrating round", len(speakers)) as progress:

        def fit_repair(reports: np.ndarray, previous: np.ndarray | None) -> Retelling:
            if np.isnan(reports).all():
                raise InputError(f"no reply was readable, so no calibrator can be fitted for {arm}. {advice(settings)}")
            calibrator = saved.calibrator(arm, seed, reports, calibration.steps.move, previous)
            log.repairs.append(arms.as_repair(calibrator, arm))
            progress.update(len(log.repairs))
            return log.repairs[-1]

        return collabgap.calibrate_rounds(speakers, views, fit_repair)


class Draw(NamedTuple):
    """Says which rollout a situation belongs to. It is part of the cache key, so rollouts get independent replies."""

    seed: int
    part: str  # test or calibrate
    maze: int
    rollout: int


@dataclass(frozen=True)
class Step(llm.Situation):
    """A situation with its correct move. The correct move is only for the log, and no prompt shows it."""

    label: int = 0


def situations(
    arm: Arm, mazes: Mazes, part: str, seed: int, rollouts: np.ndarray, steps: np.ndarray
) -> list[list[Step]]:
    """Return each agent's situation in each conversation. Conversation i is about steps[i], in rollouts[i]."""

    def situation(view: np.ndarray, rollout: int, step: int) -> Step:
        moves_so_far = [maze.MOVES[move] for move in mazes.steps.move[step - mazes.moves_made[step] : step]]
        draw = Draw(seed, part, int(mazes.steps.maze[step]), rollout)
        return Step(maze.draw(view[step]), moves_so_far, draw, mazes.steps.move[step])

    views = [mazes.whole_view] if arm.protocol == "solo" else mazes.views
    conversations = list(zip(rollouts.tolist(), steps.tolist(), strict=True))
    return [[situation(view, rollout, step) for rollout, step in conversations] for view in views]


def list_arms(settings: Settings) -> list[Arm]:
    found = []
    for protocol in settings.protocol:
        if protocol == "solo" and len(settings.model) == 2:
            found += [Arm(settings.model[i], protocol, solo_of=agent) for i, agent in enumerate(["alice", "bob"])]
        else:
            repairs = settings.calibrate if protocol in ("prob", "sampled") else ()
            found += [Arm(" and ".join(settings.model), protocol, calibrate=repair) for repair in ("none", *repairs)]
    if "prob" in settings.protocol:
        # Repairing the sampled probabilities too would cost many times the calls, and no figure needs it.
        paid_for = stored_arms(settings)
        found = [arm for arm in found if arm.protocol == "prob" or arm.calibrate == "none" or arm in paid_for]
    return list(dict.fromkeys(found))


def stored_arms(settings: Settings) -> list[Arm]:
    """Return the arms of the finished run in --out, if that run had the same settings."""
    try:
        results = runs.load(settings.out)
    except InputError:
        return []
    free = {"out", "workers", "timeout", "max_calls", "dry_run"}  # these settings do not change the results
    today = runs.config("llm", settings)
    is_same = all(value == today.get(name) for name, value in results["config"].items() if name not in free)
    return [Arm.of(row) for row in results["rows"]] if is_same else []


def models_by_round(arm: Arm, settings: Settings) -> list[str]:
    if arm.protocol == "solo":
        return [arm.model]
    return [settings.model[k % len(settings.model)] for k in range(settings.rounds)]


def source(settings: Settings, seed: int) -> MazeSource:
    return MazeSource(settings.size, settings.wall_density, settings.agents, seed)


def test_set(settings: Settings, seed: int, given_mazes: str) -> Mazes:
    return source(settings, seed).test_set(settings.n_test, given_mazes)


def advice(settings: Settings) -> str:
    if settings.structured:
        return "Try a higher --max-tokens, or a run without --structured."
    return "A reply must end with its answer, so try a higher --max-tokens, or a run with --structured."


# Our additions: caching the replies, replaying a run, and estimating its cost


@contextmanager
def connected(settings: Settings) -> Iterator[Clients]:
    """Yield a client for each model. They share one cache and one usage count, so --max-calls limits their total."""
    cache = runs.home(settings.out) / "replies.sqlite"
    client_class = migrate.Client if migrate.has_old_replies(cache) else llm.Client
    try:
        with ExitStack() as stack:
            clients: Clients = {}
            for model in settings.model:
                client = client_class(
                    model,
                    settings.base_url,
                    cache=cache,
                    temperature=settings.temperature,
                    reasoning_effort=settings.reasoning_effort,
                    max_tokens=settings.max_tokens,
                    workers=settings.workers,
                    timeout=settings.timeout,
                    max_calls=settings.max_calls,
                )
                clients[model] = stack.enter_context(closing(client))
                client.usage = clients[settings.model[0]].usage
                client.rejections = clients[settings.model[0]].rejections
            yield clients
    except llm.CallLimit as stop:
        printing.say(str(stop))
        sys.exit(3)
    except (llm.ChatError, calibrate.FileError) as error:
        raise InputError(str(error)) from None


def replay(settings: Settings, results: Results, chosen: list[Arm], test: Mazes) -> Played:
    """Replay the first rollout of the chosen arms from the cache, for the show command. No request is sent."""
    seed = settings.seed[0]
    saved = SavedCalibrators(settings.out, settings.calibrator, settings.digits, results.get("calibrator_code", ""))
    played = {}
    with connected(replace(settings, max_calls=0)) as clients:
        try:
            for arm in chosen:
                played[arm] = walk(speakers_for(arm, settings, seed, clients, saved, Log()), arm, test, 1, seed)
        except llm.CallLimit:
            raise InputError(
                f"{settings.out} lacks replies that the show command needs. Run its llm command again first."
            ) from None
    return played


def dry_run(settings: Settings) -> str:
    """Return a sample prompt, and the calls that each arm needs if no maze is lost and every reply is readable."""
    given = maze_sets.read(settings.test_mazes, settings.size)
    tests = [test_set(settings, seed, given) for seed in settings.seed]
    calibrations = [source(settings, seed).draw("calibrate", settings.n_calibrate) for seed in settings.seed]

    def sample_prompt(arm: Arm) -> str:
        [situation] = situations(arm, tests[0], "test", 0, rollouts=np.array([0]), steps=np.array([1]))[-1]
        received = {"solo": None, "full": "The cell below is open.\nMove: down"}.get(arm.protocol, [0.7, 0.3, 0, 0])
        return llm.prompt(situation, arm.protocol, received, settings.digits)

    counts = {}
    for arm in list_arms(settings):
        conversations = settings.rollouts * sum(len(mazes.steps.move) for mazes in tests)
        if arm.calibrate in ("self", "conv"):
            conversations += sum(len(mazes.steps.move) for mazes in calibrations)
        replies = settings.samples if arm.protocol == "sampled" else 1
        calls = conversations * len(models_by_round(arm, settings)) * replies
        tokens_in = len(sample_prompt(arm)) // 3 + (settings.max_tokens if arm.protocol == "full" else 0)
        counts[arm] = np.array([calls, calls * tokens_in, calls * settings.max_tokens])

    calls, tokens_in, tokens_out = np.sum(list(counts.values()), 0)
    header = ["condition", "calls", "input tokens", "output tokens"]
    table = printing.table(header, [[arm, *(f"{n:,}" for n in line)] for arm, line in counts.items()])
    return (
        f"A sample prompt:\n\n{sample_prompt(next(iter(counts)))}\n\n{table}\n\n"
        f"At most {calls:,} calls are needed if every reply is readable, or {calls * settings.attempts:,} if each "
        f"reply takes all {settings.attempts} attempts.\nLost mazes and cached replies reduce these numbers.\n"
        f"At 3 characters a token, {calls:,} calls use {tokens_in:,} input tokens, "
        f"and up to {tokens_out:,} output tokens.\n"
        "Nothing was sent."
    )


# Our addition: a log of all that a chat model said in one arm, for the transcript and for estimating the model's bias


class Said(NamedTuple):
    """What the model said in one round of one conversation, before any repair."""

    round: int
    model: str
    step: Step
    received: Any
    forecast: np.ndarray
    text: str

    @property
    def group(self) -> str:
        """Name the maze. Conversations about the same maze form a group, because they are not independent."""
        return f"{self.step.draw.part} maze {self.step.draw.maze + 1}"


@dataclass
class Log:
    said: list[Said] = field(default_factory=list)
    repairs: list[Retelling] = field(default_factory=list)  # the repair of each round, as far as they are fitted

    def recording(self, speaker: Speaker, k: int, model: str) -> Speaker:
        def speak(steps: Sequence[Step], received: Any) -> tuple[np.ndarray, Any]:
            forecast, message = speaker(steps, received)
            for i in np.flatnonzero(~np.isnan(forecast[:, 0])).tolist():
                text = message[i] if isinstance(message, list) else ""
                self.said.append(Said(k, model, steps[i], None if k == 1 else received[i], forecast[i], text))
            return forecast, message

        return speak

    def by_round(self) -> Iterator[tuple[int, list[Said], np.ndarray, Any]]:
        """Yield each round's number and entries, and their forecasts and received messages as arrays."""
        for k in sorted({said.round for said in self.said}):
            entries = [said for said in self.said if said.round == k]
            heard = [said.received for said in entries]
            received = np.array(heard) if isinstance(heard[0], np.ndarray) else None
            yield k, entries, np.array([said.forecast for said in entries]), received

    def lines(self) -> Iterator[list[Any]]:
        for k, entries, forecasts, received in self.by_round():
            sent = self.repairs[k - 1](forecasts, received) if k <= len(self.repairs) else forecasts
            for said, message in zip(entries, sent, strict=True):
                step = said.step
                name = f"{said.group} rollout {step.draw.rollout + 1} move {len(step.moves) + 1}"
                numbers = [f"{p:.6g}" for p in (*message, *said.forecast)]
                yield [
                    name,
                    k,
                    maze.MOVES[step.label],
                    *numbers,
                    "/".join(step.grid),
                    said.text,
                    said.group,
                    said.model,
                ]

    def biases(self) -> Iterator[Row]:
        """Estimate c and λ of each round's raw reports. Use only the first rollout, as the others repeat its labels."""
        first_rollout = Log([said for said in self.said if said.step.draw.rollout == 0])
        for k, entries, forecasts, received in first_rollout.by_round():
            labels = np.array([said.step.label for said in entries])
            groups = np.array([said.group for said in entries])
            estimate = bias_tests.estimate(forecasts, labels, received, groups)
            yield {"round": k, "repaired": bool(self.repairs)} | estimate


def write_logs(logs: dict[str, Log], folder: Path, suffix: str) -> None:
    """Write each arm's transcript. The p_ columns hold what was sent, and the raw_p_ columns the model's own report."""
    numbers = [f"{kind}_{move}" for kind in ("p", "raw_p") for move in maze.MOVES]
    header = ["conversation", "round", "label", *numbers, "view", "text", "group", "model"]
    for name, log in logs.items():
        if log.said:
            log_files.write(folder / f"{name}{suffix}", header, log.lines())


# The output


def describe(settings: Settings, results: Results) -> str:
    def name(row: Row) -> str:
        return printing.printable(f"{row['arm']}, seed {row['seed']}" if len(settings.seed) > 1 else row["arm"])

    mazes = f"{results['mazes']} mazes of {settings.size} × {settings.size}"
    reached = {row["round"]: row["scored_steps"] for row in results["rows"]}
    counts = [[name(row), *(f"{row[count]:,}" for count in USAGE)] for row in results["usage"]]
    lines = [
        f"{mazes}, {printing.seeds_in_words(settings.seed)}. Rollouts of each maze: {settings.rollouts}.",
        printing.parts_used(results["config"]),
        "Losses are measured on the steps that every condition reached. "
        f"The numbers of those steps by round are {', '.join(map(str, reached.values()))}.\n",
        printing.success_table(results["rows"]),
        printing.table(["condition", *USAGE], counts) + "\n",
    ]
    for arm_name in dict.fromkeys(map(name, results["bias"])):
        estimates = [row for row in results["bias"] if name(row) == arm_name]
        lines.append(f"The bias of the model's own reports [90% CI], {arm_name}:")
        for row, words in zip(estimates, bias_tests.in_words(estimates, not estimates[0]["repaired"]), strict=True):
            lines.append(f"  round {row['round']}: {words}")
    for row in results["differences"]:
        gain = printing.estimate(row["success"], row["success_ci"], "+.3f")
        lines.append(f"Paired, ({name(row)}) − ({row['minus']}): {gain}")

    scored = arms.curves(results["rows"])
    for title, pair in arms.chat_figures(scored).items():
        lines += [title, *(f"  {line}" for line in printing.chat_figure_lines(results, *pair))]
    for arm in list_arms(settings):
        if arm not in scored:
            lines.append(printing.printable(f"{arm}: no reply was readable, so there is no success rate."))
    if lost := sum(row["lost"] for row in results["usage"]):
        lines.append(f"{lost:,} conversations ended without a readable reply. On a scored maze, that is a failure.")
    for reason, count in results["rejections"].items():
        lines.append(printing.printable(f"The server rejected {count:,} prompts: {reason}"))
    if dropped := [name for name in results["dropped"] if name != "max_tokens"]:  # max_tokens is only renamed
        lines.append(f"The server does not accept these settings, so they were not sent: {', '.join(dropped)}.")
    return "\n".join([*lines, *what_was_reused(results["reused"]), printing.summary(results["rows"], shares=[])])


def what_was_reused(count: dict[str, int]) -> Iterator[str]:
    if count["calibrators"]:
        yield f"Reused {count['calibrators']:,} saved calibrators."
    if count["earlier_calibrators"]:
        yield (
            f"An earlier release fitted {count['earlier_calibrators']:,} of them. To fit them again, delete the folder "
            "calibrators in --out. New calibrators change the prompts, so the run will send new requests."
        )
    if count["earlier_readings"]:
        yield f"Replayed {count['earlier_readings']:,} replies as an earlier release read them."
    if count["earlier_readings"] or count["changed_readings"]:
        yield f"The current code would read {count['changed_readings']:,} of the stored replies differently."
