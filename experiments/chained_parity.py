"""§3, §4 and App. B to D: measure the warm-up and chained parity, and compare the results with the theorems.

The theorems are checked with the exact Bayes agent, which is called the oracle. Figure 3 uses small GPTs.
A world is one setting of all the bits, and p* is the true probability of y = 1 in that world.
"""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

import collabgap
import parity
from collabgap import Retelling, Speaker
from experiments import arms, printing, runs, world_table
from experiments.arms import Arm, Results, Row
from experiments.settings import (
    CALIBRATED,
    CALIBRATORS,
    FILES,
    PAPER_GPT,
    REPLIES,
    TRAINED,
    InputError,
    Need,
    Training,
    anchoring_setting,
    confidence_setting,
    repair_setting,
    seed_setting,
    setting,
    stream,
    tuning,
)

WHOLE_TABLE = 16  # with more bits than this, the oracle's table holds only the bits that the rounds reach


# The warm-up (App. B)


@dataclass(frozen=True)
class WarmUp:
    epsilon: float = setting(
        "Both bits are 1 with probability 1/4 − ε. So if Bob hears only Alice's action, his accuracy is 3/4 + ε.",
        0.05,
        limits=(1e-300, 1),
    )
    out: str = setting("The folder for the results.", "runs/warmup", group=FILES, metavar="FOLDER")

    def checked(self) -> Self:
        if not self.epsilon < 0.25:
            raise InputError(f"--epsilon {self.epsilon} is out of range. Use a value with 0 < epsilon < 0.25.")
        return self


def run_warm_up(settings: WarmUp, folder: Path | None = None) -> Results:
    views, labels, weights = parity.warm_up(settings.epsilon)
    oracle = collabgap.oracle(labels, weights)
    worlds = {"Alice's bit": views[0], "Bob's bit": views[1], "chance": weights, "p*": labels.astype(float)}
    alone = 0.75 + settings.epsilon
    theory = {"action": [alone, alone], "prob": [alone, 1.0]}  # the accuracy by round
    rows = []
    conversations = []
    for protocol in theory:
        arm = Arm("oracle", protocol)
        turns = collabgap.converse([collabgap.PROTOCOLS[protocol](oracle)] * 2, views)
        conversations.append(world_table.record(arm, worlds, views, turns))
        for k, turn in enumerate(turns, 1):
            row = asdict(arm) | {"round": k, "theory": theory[protocol][k - 1]}
            row["messages"] = len(np.unique(turn.message, axis=0))
            for name, values in collabgap.scores(turn.forecast, labels).items():
                row[name] = weights @ values
            rows.append(row)
    return {"rows": rows, "conversations": conversations}


def describe_warm_up(settings: WarmUp, results: Results) -> str:
    rows = results["rows"]
    cells = [[Arm.of(r), r["round"], r["messages"], f"{r['accuracy']:.4f}", f"{r['theory']:.4f}"] for r in rows]
    after_action, after_probability = [row["accuracy"] for row in rows if row["round"] == 2]
    lines = [
        "Alice and Bob each hold one bit. The correct action is a2 if both bits are 1, and a1 otherwise.",
        "Each row below is one world, which is one setting of the bits. p* is the true probability of a2 there.",
        "Each condition is one way for the agents to talk: they send their best action, or their probability of a2.",
        "The agents are exact Bayes agents, which we call the oracle.",
        *world_table.describe(results["conversations"], actions=["a1", "a2"]),
        "",
        "The column App. B is the accuracy that the paper's Appendix B predicts.",
        printing.table(["condition", "round", "distinct messages", "accuracy", "App. B"], cells),
        "",
        f"Bob is right {after_action:.1%} of the time after Alice's action, "
        f"and {after_probability:.1%} after her probability.",
    ]
    return "\n".join(lines)


# Chained parity (§3, §4)

BIASED = Need("--confidence or --anchoring", lambda run: (run.confidence, run.anchoring) != ((1,), (0,)))
NO_ALPHAS = Need("a run without --alphas", lambda run: len(run.alphas) in (0, run.bits))


@dataclass(frozen=True, kw_only=True)
class Settings(Training):
    preset: str = "laptop"
    model: tuple[str, ...] = setting(
        "Who speaks: trained networks (gpt), or exact Bayes agents (oracle). Give both to compare them.",
        ("oracle",),
        choices=["gpt", "oracle"],
    )
    protocol: tuple[str, ...] = setting(
        "What the agents send: their probability (prob), their best action (action), or all the probabilities so far "
        "(history). Only the oracle can read a history.",
        ("prob",),
        choices=collabgap.PROTOCOLS,
    )
    confidence: tuple[float, ...] = confidence_setting(1.0)
    anchoring: tuple[float, ...] = anchoring_setting(0.0, needs=REPLIES)
    warp: bool = setting(
        "Also bend each biased report with a curve (arcsinh), to test whether calibration undoes a nonlinear bias.",
        False,
        needs=BIASED,
    )
    calibrate: tuple[str, ...] = repair_setting()
    calibrator: str = setting(
        "The model that corrects reports. exact computes the true chance of the label from the messages that it sees. "
        "paper fits the paper's small neural network, and tuned fits this program's own design. "
        "With --model gpt, tuned is used in place of exact.",
        "exact",
        choices=["exact", *CALIBRATORS],
        needs=CALIBRATED,
    )

    alphas: tuple[float, ...] = setting(
        "The weights α, which say how far each bit moves the probability of the label. "
        "By default each weight is half of the one before, and they sum to 0.49.",
        (),
        may_repeat=True,
    )
    bits: int = setting("The number of bits in a world.", 30, limits=(1, 64), needs=NO_ALPHAS)
    epsilon: float = setting(
        "Print the first round whose squared loss is at most this far above the loss of an agent who sees every bit.",
        0.001,
        limits=(1e-300, 1),
    )
    rounds: int = setting(
        "The number of messages in a conversation. The default is 5. "
        "With 12 bits or fewer, the default is the number of bits.",
        0,
        limits=(1, 64),
    )
    agents: int = setting("The number of agents. Each bit is shown to one of them.", 2, limits=(2, 64))
    n_calibrate: int = setting("The number of worlds to fit the calibrators on.", 100_000, limits=(1, 10**6))
    n_test: int = setting("The number of worlds to score a GPT on.", 20_000, limits=(1, 10**6), needs=TRAINED)
    seed: tuple[int, ...] = seed_setting()
    out: str = setting("The folder for the results and the models.", "runs/parity", group=FILES, metavar="FOLDER")

    labels: str = tuning(
        "What the GPT is trained on: the true probability of the label (exact), "
        "or labels that are drawn with that probability, as in the paper (sampled).",
        choices=["exact", "sampled"],
    )
    digits: int = tuning("The number of decimals of the probability that the GPT reads.", limits=(1, 8))

    @property
    def weights(self) -> np.ndarray:
        return np.array(self.alphas) if self.alphas else parity.halving(self.bits)

    def checked(self) -> Self:
        bits = len(self.weights)
        try:
            parity.check(self.weights)
        except ValueError as error:
            raise InputError(f"--alphas: {error}") from None
        if (BIASED.is_met(self) or CALIBRATED.is_met(self)) and "prob" not in self.protocol:
            raise InputError("only probabilities can be biased or calibrated. Add --protocol prob.")
        if self.agents > bits:
            raise InputError(f"--agents {self.agents} is more than the number of bits, {bits}. Give each agent a bit.")
        rounds = self.rounds or (bits if bits <= 12 else 5)
        return replace(self, bits=bits, rounds=rounds).with_training_set(sequences_each=1)


WITHOUT_FLAGS = ["max_gradient", "weight_decay", "position_rate", "favour_hard", "easy_chance"]

LAPTOP = Settings(labels="exact", digits=2, width=32, layers=1, heads=4, steps=1000, batch=256, rate=0.003)
PAPER = Settings(
    **PAPER_GPT,
    model=("gpt",),
    calibrator="paper",
    labels="sampled",
    digits=4,
    steps=2000,
    n_train=1_800_000,
    n_test=200_000,
    device="cuda",
)
ABOUT_PRESETS = (
    "paper trains the paper's full-size GPT, which needs a GPU. "
    "The others use the oracle. With --model gpt, they train a small GPT instead, or a tiny one for smoke."
)
PRESETS = {
    "laptop": LAPTOP,
    "faithful": LAPTOP,  # the network here is always the GPT
    "paper": PAPER,
    "smoke": replace(LAPTOP, width=16, steps=20, batch=32, n_calibrate=100, n_test=100),
}


def run(settings: Settings, folder: Path | None = None) -> Results:
    def run_seed(seed: int) -> Results:
        results: Results = {"rows": [], "conversations": []}
        if "oracle" in settings.model:
            results = oracle_results(settings, list_arms("oracle", settings), seed)
        if "gpt" in settings.model:
            for name, rows in gpt_results(settings, seed).items():
                results[name] = results.get(name, []) + rows
        return results

    reached = settings.weights[: min(settings.rounds, parity.MAX_BITS)]
    results = runs.over_seeds(settings.seed, run_seed)
    return {"alphas": settings.weights.tolist(), "assumption_3_1": parity.distinct_sums(reached), **results}


def list_arms(model: str, settings: Settings) -> list[Arm]:
    """List the arms. The oracle plays each unrepaired bias twice: with App. D's receiver, and with §4's raw report."""
    found = []
    for arm in arms.list_arms(model, settings.protocol, settings.confidence, settings.anchoring, settings.calibrate):
        found += [arm, replace(arm, raw=True)] if arm.is_snapped else [arm]
    return found


def distorted(speaker: Speaker, arm: Arm, warp: bool) -> Speaker:
    """Apply §4's bias. The theorems are about unclipped reports, but a GPT can only read clipped ones."""
    bias = collabgap.bias(arm.confidence, arm.anchoring, clip=arm.model == "gpt")
    biased = collabgap.reporting(arms.as_sent(speaker), bias)
    if warp:  # invertible, but not affine
        return collabgap.reporting(biased, lambda p, previous: 0.5 + np.arcsinh(8 * (p - 0.5)) / 5)
    return biased


def in_every_world(arm: Arm, speakers: list[Speaker], reporters: list[Speaker], settings: Settings) -> Row:
    """Record the arm's conversation in each world, together with the world's bits and p*."""
    bits = parity.worlds(len(settings.weights))
    views = parity.views(bits, settings.agents)
    agents = printing.agent_names(settings.agents)
    worlds = {f"b{j + 1} ({agents[j % len(agents)]})": np.char.mod("%+d", bit) for j, bit in enumerate(bits.T)}
    worlds["p*"] = parity.posterior(bits, settings.weights)[:, 1]
    return world_table.record(arm, worlds, views, collabgap.converse(speakers, views), reporters)


# The oracle


def oracle_results(settings: Settings, chosen: list[Arm], seed: int = 0) -> Results:
    alphas = settings.weights
    rounds = range(1, settings.rounds + 1)
    check_table(alphas, chosen, settings.rounds)
    # Nobody can know S_j before round j, so the bits past the last round only add their Σα² to the excess.
    tabled = len(alphas) if len(alphas) <= WHOLE_TABLE else min(len(alphas), settings.rounds)
    bits = parity.worlds(tabled)
    truth = parity.posterior(bits, alphas)  # p*
    views = parity.views(bits, settings.agents)
    oracle = collabgap.oracle(truth)

    rows = []
    conversations = []
    for arm in chosen:
        speakers = [collabgap.PROTOCOLS[arm.protocol](oracle) for k in rounds]
        if arm.is_snapped:  # App. D: each speaker trusts what it heard
            speakers = [parity.trusting(alphas, k, settings.agents) for k in rounds]
        if arm != arm.honest:
            speakers = [distorted(speaker, arm, settings.warp) for speaker in speakers]

        reporters = []  # the speakers before their reports are snapped or repaired
        if arm.is_snapped:
            reporters = speakers
            speakers = [collabgap.reporting(reporters[k - 1], parity.snapping(alphas[k - 1])) for k in rounds]
        if arm.calibrate != "none":
            reporters = speakers
            speakers = calibrated_oracles(reporters, arm, views, truth, settings, seed)

        for k, turn in enumerate(collabgap.converse(speakers, views), 1):
            rows.append(score(arm, k, turn.forecast, truth, tabled, settings))
        if len(alphas) <= world_table.MOST_BITS:
            conversations.append(in_every_world(arm, speakers, reporters, settings))
    return {"rows": rows, "conversations": conversations}


def calibrated_oracles(
    speakers: list[Speaker], arm: Arm, views: list[np.ndarray], truth: np.ndarray, settings: Settings, seed: int
) -> list[Speaker]:
    """§4's repair is E[y | report] or E[y | report, previous]. It is computed exactly, or learned from a sample."""

    def conditional_mean(reports: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
        """Return the forecast of an oracle whose view is the report."""
        forecast, _ = collabgap.oracle(truth)(reports, arm.calibrator_sees(previous))
        return forecast

    def fit(reports: np.ndarray, previous: np.ndarray | None) -> Retelling:
        if settings.calibrator == "exact":
            return conditional_mean
        if reports.min() < 0:
            raise InputError(
                f"the bias {arm.uncalibrated} pushes some reports below 0, and a fitted calibrator cannot read them. "
                "Use --calibrator exact, or a milder bias."
            )
        rng = stream(seed, "calibration labels")
        worlds = rng.integers(len(reports), size=settings.n_calibrate)
        labels = rng.random(len(worlds)) < truth[worlds, 1]
        heard = None if previous is None else arm.calibrator_sees(previous[worlds])
        return arms.as_repair(arms.fit_calibrator(settings.calibrator, seed, reports[worlds], labels, heard), arm)

    return collabgap.calibrate_rounds(speakers, views, fit)


def check_table(alphas: np.ndarray, chosen: list[Arm], rounds: int) -> None:
    if min(rounds, len(alphas)) > parity.MAX_BITS:
        limit = parity.MAX_BITS
        raise InputError(f"the oracle's table for --rounds {rounds} would not fit in memory. Use {limit} or fewer.")
    if (least := alphas[:rounds].min()) < 1e-11:
        raise InputError(f"the weight {least:g} is too small for the oracle to resolve. Use weights of 1e-11 or more.")
    if rounds > len(alphas) and any(arm.biased for arm in chosen):
        raise InputError(
            f"--rounds {rounds} is too many for biased reports, because App. D's receiver decodes one bit in each "
            f"round. Use --rounds {len(alphas)} or fewer."
        )


# Figure 3: GPTs


def gpt_results(settings: Settings, seed: int) -> Results:
    alphas = settings.weights
    agents, models = trained_agents(settings, seed)
    test = with_every_start(parity.sample(settings.n_test, settings.bits, stream(seed, "test")), settings.rounds)
    views = parity.views(test, settings.agents)
    truth = parity.posterior(test, alphas)
    calibration = parity.sample(settings.n_calibrate, settings.bits, stream(seed, "calibrate"))
    labels = stream(seed, "calibration labels").random(len(calibration)) < parity.posterior(calibration, alphas)[:, 1]

    rows = []
    conversations = []
    for arm in list_arms("gpt", settings):
        speakers = agents[arm.protocol]
        if arm != arm.honest:
            speakers = [distorted(speaker, arm, settings.warp) for speaker in speakers]
        reporters = []
        if arm.calibrate != "none":
            reporters = speakers
            calibration_views = parity.views(calibration, settings.agents)
            calibrators = arms.fit_calibrators(reporters, arm, calibration_views, labels, settings.calibrator, seed)
            speakers = arms.calibrated(reporters, arm, calibrators)
        if settings.bits <= world_table.MOST_BITS:
            conversations.append(in_every_world(arm, speakers, reporters, settings))
        turns = collabgap.converse(speakers, views)
        for k, turn in enumerate(turns, 1):
            row = score(arm, k, turn.forecast, truth, settings.bits, settings)
            row["excess_loss_ci"] = collabgap.interval(excess(turn.forecast, truth))
            if k > 1 and arm == Arm("gpt", "prob"):  # ours: this explains a loss below the theory's (see dip_note)
                message = without_leak(turns[k - 2].message, test[:, : k - 1], stream(seed, "leak"))
                forecast, _ = speakers[k - 1](views[(k - 1) % settings.agents], message)
                row["excess_without_leak"] = excess(forecast, truth).mean()
            rows.append(row)
    return {"rows": rows, "conversations": conversations, "models": models}


def trained_agents(settings: Settings, seed: int) -> tuple[dict[str, list[Speaker]], list[Row]]:
    """Train or load each protocol's speakers. Also return the list of their files, for results.json."""
    from experiments import devices, model_files  # imported here, so that the oracle runs without torch

    devices.prepare(settings)
    learner = gpt_learner(settings, seed)
    task_code = gpt_learner, settings.weights
    return model_files.load_or_train(learner, task_code, settings.protocol, settings.rounds)


def gpt_learner(settings: Settings, seed: int) -> Any:
    import gpt
    from experiments.encoders import TextEncoder
    from experiments.learner import Learner

    length = math.ceil(settings.bits / settings.agents) + settings.digits

    def encode(view: np.ndarray, received: np.ndarray | None) -> np.ndarray:
        tokens = parity.tokens(view, received, settings.digits)
        tokens = np.pad(tokens, [(0, 0), (length - tokens.shape[1], 0)])  # some agents hold one bit fewer
        # Each (position, symbol) pair has its own embedding, so that a small model can tell b_1 from b_3 at once.
        return tokens + parity.VOCABULARY * np.arange(length, dtype=np.int16)

    def draw(n: int) -> tuple[list[np.ndarray], np.ndarray]:
        rng = stream(seed, "train")
        bits = parity.sample(n, settings.bits, rng)
        target = parity.posterior(bits, settings.weights).astype(np.float32)  # ours: p* itself, free of label noise
        if settings.labels == "sampled":  # the paper's: y drawn from p*
            target = (rng.random(n) < target[:, 1]).astype(np.int64)
        return parity.views(bits, settings.agents), target

    shape = settings.width, settings.layers, settings.heads
    # The embeddings start small, so that the forecast hardly varies with bits that do not matter yet. See dip_note.
    config = gpt.Config(parity.VOCABULARY * length, length, 2, *shape, embedding_scale=0.05)
    return Learner(TextEncoder(config, encode), draw, settings, seed)


def with_every_start(bits: np.ndarray, rounds: int) -> np.ndarray:
    """Give every pattern of the first bits equal weight. Sampling them would add noise as large as round 5's excess."""
    most = max(1, int(math.log2(len(bits))))  # every pattern must fit in the sample
    starts = parity.worlds(min(bits.shape[1], rounds + 5, most))
    repeats = max(len(bits) // len(starts), 1)
    rest = np.resize(bits, (repeats * len(starts), bits.shape[1]))[:, starts.shape[1] :]
    return np.hstack([np.tile(starts, (repeats, 1)), rest])


def without_leak(message: np.ndarray, prefix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffle the messages among worlds with the same first bits. An exact Bayes message would not change."""
    cell = collabgap.partition(prefix)
    by_cell_at_random = np.lexsort([rng.random(len(cell)), cell])
    shuffled = np.empty_like(message)
    shuffled[cell.argsort()] = message[by_cell_at_random]
    return shuffled


# The scores, and the values that the paper predicts for them


def excess(forecast: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return (p − p*)² in each world. This is the squared loss above the Bayes risk, in expectation over the label."""
    return (forecast[:, 1].astype(float) - truth[:, 1]) ** 2


def score(arm: Arm, k: int, forecast: np.ndarray, truth: np.ndarray, tabled: int, settings: Settings) -> Row:
    """Score a round in expectation over the label, to avoid label noise. `truth` uses only the first `tabled` bits."""
    alphas = settings.weights
    forecast = np.asarray(forecast, float)
    bayes_risk = 0.25 - parity.excess_loss(alphas, 0)
    row: Row = asdict(arm) | {"round": k, "theory": theory(arm, k, settings)}
    row["excess_loss"] = excess(forecast, truth).mean() + parity.excess_loss(alphas, tabled)
    row["squared_loss"] = bayes_risk + row["excess_loss"]
    row["accuracy"] = truth[np.arange(len(truth)), forecast.argmax(1)].mean()
    row["log_loss"] = -(truth * np.log(forecast.clip(1e-12))).sum(1).mean()
    if tabled == len(alphas):
        row["bayes_disagreement"] = np.mean(decision(forecast) != decision(truth))
    return row


def decision(forecast: np.ndarray) -> np.ndarray:
    """Say whether the second action is chosen. A tie up to rounding goes to the first."""
    return forecast[:, 1] - forecast[:, 0] > collabgap.RESOLUTION


def theory(arm: Arm, k: int, settings: Settings) -> float | None:
    """Return the excess loss that the paper gives for this arm and round, if it gives one."""
    alphas = settings.weights
    if arm.protocol == "action" and alphas[0] > alphas[1] and settings.agents == 2:
        return theorem_3_3(alphas, k)
    if arm.protocol not in ("prob", "history"):
        return None
    if arm == arm.honest or arm.calibrate == "conv":  # Theorem 3.2, and §4's full repair
        return parity.excess_loss(alphas, k)
    if arm.calibrate == "self":  # §4: the repair is complete if there is no anchoring
        return parity.excess_loss(alphas, k) if k == 1 or not arm.anchoring else None
    if settings.warp or arm.model == "gpt":
        return None
    if arm.raw:
        return raw_excess(alphas, k, arm.confidence, arm.anchoring)
    if k > 2:  # App. D covers two rounds
        return None
    penalty = 0.0 if k == 1 else parity.snapping_penalty(alphas, arm.confidence, arm.anchoring)
    return None if penalty is None else parity.excess_loss(alphas, k) + penalty


def theorem_3_3(alphas: np.ndarray, k: int) -> float:
    """Return the excess loss in round k when two agents send actions, and α_1 > α_2.

    By Theorem 3.3, every message only repeats b_1. So Alice never knows more than she did in round 1. Bob combines
    b_1 with his own b_2, and never knows more than he did in round 2.
    """
    is_alices_turn = k % 2 == 1
    return parity.excess_loss(alphas, 1 if is_alices_turn else 2)


def raw_excess(alphas: np.ndarray, k: int, confidence: float, anchoring: float) -> float | None:
    """§4: the excess loss of round k's raw report. Without anchoring, it adds (1 − c)² Σ_{j≤k} α_j² to Theorem 3.2's.

    The report is 1/2 + Σ_{j≤k} w_j α_j S_j. Each round gives a term the weight c, plus λ times its last weight.
    """
    weights = np.zeros(0)
    for j in range(k):
        if j and not parity.distinct_sums(weights * alphas[:j]):
            return None  # two prefixes share a report, so the next speaker cannot work out its own forecast
        weights = confidence + anchoring * np.append(weights, 0)
    return float(np.sum(((1 - weights) * alphas[:k]) ** 2)) + parity.excess_loss(alphas, k)


# The output


def describe(settings: Settings, results: Results) -> str:
    curves = arms.curves(results["rows"])
    lines = [*heading(settings), printing.ABOUT_CONDITIONS, "p* is the true probability of y=1, given all the bits."]
    if "oracle" in settings.model:
        lines.append("The oracle is an exact Bayes agent.")
    if results["conversations"]:
        lines.append("Each row below is one world, which is one setting of the bits.")
        lines.append("An agent sends its best action, or its own probability of y=1.")
    if any(arm.is_snapped for arm in curves):
        lines.append("snapped: the receiver trusts a biased report, and decodes it as the nearest honest one (App. D).")
        lines.append("raw: the biased report is sent on and scored as it is (§4).")
    if CALIBRATED.is_met(settings):
        lines.append("+ self: a calibrator repairs each report. + conv: the calibrator also sees the previous message.")
    lines += world_table.describe(results["conversations"], actions=["y=0", "y=1"])

    lines += ["", "excess_loss is the mean of (forecast − p*)², and the closed form is what the theory gives for it."]
    if "action" in settings.protocol:
        lines.append("When agents send actions, we score the forecast from which the speaker picks its action.")
    if "bayes_disagreement" in results["rows"][0]:
        lines.append("bayes_disagreement is the share of worlds in which the decision is not the one that p* gives.")
    lines += ["", table(curves, several_seeds=len(settings.seed) > 1)]
    is_about_theorem_3_2 = all(arm == arm.honest and arm.protocol in ("prob", "history") for arm in curves)
    if is_about_theorem_3_2 or settings.epsilon != LAPTOP.epsilon:  # a changed --epsilon must always have an effect
        lines += rounds_to_epsilon(settings, curves)
    if not results["assumption_3_1"] and "history" not in settings.protocol:
        lines.append("Assumption 3.1 fails, because two different prefixes of the bits have the same weighted sum.")
        lines.append("So the loss may match the closed form only with --protocol history.")
    return "\n".join(lines + dip_note(results["rows"])).rstrip()


def rounds_to_epsilon(settings: Settings, curves: dict[Arm, list[Row]]) -> list[str]:
    small_enough = settings.epsilon + 1e-15
    rounds = range(1, settings.bits + 1)
    by_theorem = next(k for k in rounds if parity.excess_loss(settings.weights, k) <= small_enough)
    lines = [
        f"Theorem 3.2 predicts that the excess loss first reaches ε = {settings.epsilon:g} in round {by_theorem}. "
        "The measured rounds are:"
    ]
    for arm, curve in curves.items():
        reached = [f"round {row['round']}" for row in curve if row["excess_loss"] <= small_enough]
        lines.append(f"  {arm}: {reached[0] if reached else f'not within {settings.rounds} rounds'}")
    return lines


def heading(settings: Settings) -> list[str]:
    weights = " ".join(f"{alpha:.4g}" for alpha in settings.weights[:6]) + " ..." * (settings.bits > 6)
    lines = [f"Chained parity with {settings.bits} bits, {settings.agents} agents, and the weights α = {weights}"]
    if settings.warp:
        lines.append("Biased reports also pass through arcsinh.")
    if "gpt" in settings.model:
        labels = "labels drawn from p*" if settings.labels == "sampled" else "p* itself (the paper samples labels)"
        network = f"a causal GPT, {printing.network_size(settings.layers, settings.width)}"
        lines.append(f"Network: {network}, trained on {labels}, {printing.seeds_in_words(settings.seed)}.")
        if settings.preset == "paper":
            lines.append(printing.changes_in_words(settings.changes_to(PAPER)))
    if CALIBRATED.is_met(settings):
        for model in settings.model:
            exact = "the exact conditional mean" if model == "oracle" else printing.CALIBRATOR_NAMES["tuned"]
            lines.append(f"Calibrator for the {model}: {printing.CALIBRATOR_NAMES.get(settings.calibrator, exact)}.")
    return lines


def table(curves: dict[Arm, list[Row]], several_seeds: bool) -> str:
    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    header = ["condition", "round", "excess_loss [range]" if several_seeds else "excess_loss", "closed form"]
    if any("bayes_disagreement" in curve[0] for curve in curves.values()):
        header.append("bayes_disagreement")
    # Show at least four decimals, and enough for two digits of the smallest loss that is not a rounding error.
    losses = [row["excess_loss"] for curve in curves.values() for row in curve]
    smallest = min([loss for loss in losses if loss > 1e-12], default=1)
    form = f".{max(4, 1 - math.floor(math.log10(smallest)))}f"
    lines: list[list[object]] = []
    for arm, curve in curves.items():
        for row in curve:
            name = arm if row["round"] == 1 else ""
            loss = cell(row["excess_loss"], form)
            if several_seeds:
                loss = printing.estimate(row["excess_loss"], row["excess_loss_ci"], form)
            cells = [name, row["round"], loss, cell(row["theory"], form), cell(row.get("bayes_disagreement"), ".3f")]
            lines.append(cells[: len(header)])
        lines.append([])
    return printing.table(header, lines)


def dip_note(rows: list[Row]) -> list[str]:
    dips = [row for row in rows if "excess_without_leak" in row and row["excess_loss_ci"][1] < row["theory"]]
    if not dips:
        return []
    row = max(dips, key=lambda row: row["theory"] - row["excess_loss"])
    return [
        f"The GPT's loss dips below the closed form, most of all in round {row['round']} of seed {row['seed']}.",
        "This can happen because a learned message also varies with the speaker's later bits, and the partner learns",
        "to read them. When we hide those bits, by shuffling the messages among worlds with the same first bits,",
        f"the excess loss in that round is {row['excess_without_leak']:.6f}.",
    ]
