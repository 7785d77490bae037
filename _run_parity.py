"""§3, §4 and App. B to D: the warm-up and chained parity, measured beside the theorems' figures."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

import _arms
import _scores
import collabgap
import parity
import report
from _arms import Arm, Row
from _settings import Settings
from collabgap import Speaker

if TYPE_CHECKING:
    from _agents import Task

WHOLE_TABLE = 16  # with more bits than this, the oracle's table holds only those that the rounds reach


def warm_up(s: Settings) -> dict[str, Any]:
    views, labels, weights = parity.warm_up(s.epsilon)
    agent, rows = collabgap.oracle(labels, weights), []
    for protocol, speaker in (("action", collabgap.sending_actions(agent)), ("prob", agent)):
        for k, turn in enumerate(collabgap.converse([speaker] * 2, views), 1):
            row = asdict(Arm("oracle", protocol)) | {"round": k, "messages": len(np.unique(turn.message, axis=0))}
            row |= {name: weights @ values for name, values in collabgap.scores(turn.forecast, labels).items()}
            rows.append(row | {"theory": 1.0 if (protocol, k) == ("prob", 2) else 0.75 + s.epsilon})
    return {"rows": rows}


def describe_warm_up(s: Settings, results: dict[str, Any]) -> str:
    rows = results["rows"]
    lines = [[Arm.of(r), r["round"], r["messages"], f"{r['accuracy']:.6f}", f"{r['theory']:.6f}"] for r in rows]
    return (
        f"Alice and Bob hold a bit each. The second action is right only if both are 1 (mass 1/4 − {s.epsilon:g}).\n\n"
        + report.table(["arm", "round", "distinct messages", "accuracy", "App. B"], lines)
        + f"\n\nBob is right {rows[1]['accuracy']:.1%} of the time after Alice's action, "
        f"and {rows[3]['accuracy']:.1%} after her probability."
    )


def run(s: Settings) -> dict[str, Any]:
    alphas = np.array(s.alphas) if s.alphas else parity.halving(s.bits)
    parity.check(alphas)
    _check(s, alphas)
    rows = _oracle_rows(s, alphas) if "oracle" in s.model else []
    rows += _gpt_rows(s, alphas) if "gpt" in s.model else []
    reached = alphas[: min(s.rounds, parity.MAX_BITS)]
    return {"alphas": alphas.tolist(), "assumption_3_1": parity.distinct_sums(reached), "rows": rows}


def _check(s: Settings, alphas: np.ndarray) -> None:
    if not 2 <= s.agents <= s.bits:
        raise ValueError(f"--agents {s.agents} with {s.bits} bits: parity needs 2 or more agents, and a bit for each")
    if "gpt" in s.model and "history" in s.protocol:
        raise ValueError("--protocol history is for the oracle: run it with --model oracle alone")
    if "oracle" not in s.model:
        return
    if min(s.rounds, s.bits) > parity.MAX_BITS:
        raise ValueError(
            f"the oracle's table for --rounds {s.rounds} would not fit in memory: use {parity.MAX_BITS} or fewer"
        )
    if (least := alphas[: s.rounds].min()) < 1e-11:
        raise ValueError(f"weight {least:g} is too small for the oracle to resolve: use weights of 1e-11 or more")
    if s.rounds > s.bits and any(arm.biased for arm in _arms.arms(s, "oracle")):
        raise ValueError(f"App. D's receiver decodes one bit a round: use --rounds {s.bits} or fewer")


def _oracle_rows(s: Settings, alphas: np.ndarray) -> list[Row]:
    # Nobody can learn of S_j before round j, so the bits past the last round only add their Σα² to the excess.
    bits = parity.worlds(s.bits if s.bits <= WHOLE_TABLE else min(s.bits, s.rounds))
    truth, views = parity.posterior(bits, alphas), parity.views(bits, s.agents)
    bayes, rows = collabgap.oracle(truth), []
    for arm in _arms.arms(s, "oracle"):
        speakers = [_arms.with_protocol(bayes, arm.protocol)] * s.rounds
        if arm.biased and arm.calibrate == "none":  # the oracle would see through the bias
            speakers = [_snapping_speaker(arm, k, s, alphas) for k in range(1, s.rounds + 1)]
        elif arm != arm.honest:
            speakers = _calibrated([_distorted(one, arm, s) for one in speakers], arm, s, views, truth)
        for k, turn in enumerate(collabgap.converse(speakers, views), 1):
            rows.append(
                _row(arm, k, turn.forecast, truth, alphas, bits.shape[1]) | {"theory": _theory(arm, k, s, alphas)}
            )
    return rows


def _snapping_speaker(arm: Arm, k: int, s: Settings, alphas: np.ndarray) -> Speaker:
    """App. D: the speaker trusts what it heard, its report is biased, and the report is snapped."""
    return collabgap.reporting(_distorted(parity.trusting(alphas, k, s.agents), arm, s), parity.snapping(alphas[k - 1]))


def _distorted(speaker: Speaker, arm: Arm, s: Settings) -> Speaker:
    biased = collabgap.reporting(speaker, collabgap.bias(arm.confidence, arm.anchoring, clip=arm.model == "gpt"))
    return collabgap.reporting(biased, lambda p, prev: 0.5 + np.arcsinh(8 * (p - 0.5)) / 5) if s.warp else biased


def _calibrated(
    speakers: list[Speaker], arm: Arm, s: Settings, views: list[np.ndarray], truth: np.ndarray
) -> list[Speaker]:
    def conditional_mean(p: np.ndarray, prev: np.ndarray | None) -> collabgap.Retelling:
        """E[y | report] or E[y | report, prev]: the forecast of an oracle whose view is the report."""
        return lambda p, prev: collabgap.oracle(truth)(p, _arms.shown(arm, prev))[0]

    def learned(p: np.ndarray, prev: np.ndarray | None) -> collabgap.Retelling:
        if p.min() < 0:
            raise ValueError(
                f"{arm.uncalibrated} takes reports outside [0, 1]: use --calibrator exact, or a milder bias"
            )
        rng = s.rng("calibration labels")
        rows = rng.integers(len(p), size=s.n_calibrate) if arm.model == "oracle" else np.arange(len(p))
        y = rng.random(len(rows)) < truth[rows, 1]
        return _arms.repair(arm, _arms.fit_calibrator(arm, s, p[rows], y, None if prev is None else prev[rows]))

    exact = s.calibrator == "exact" and arm.model == "oracle"
    return collabgap.calibrate_rounds(speakers, views, conditional_mean if exact else learned)


def _theory(arm: Arm, k: int, s: Settings, alphas: np.ndarray) -> float | None:
    """The excess loss that the paper gives for this arm and round, if it gives one."""
    if arm.protocol == "action":  # Theorem 3.3: only b_1 is ever passed on, so p_1 and p_2 alternate
        return parity.excess_loss(alphas, 2 - k % 2) if alphas[0] > alphas[1] and s.agents == 2 else None
    if arm == arm.honest or arm.calibrate == "conv":  # Theorem 3.2, and §4's full repair
        return parity.excess_loss(alphas, k)
    if arm.calibrate == "self":  # §4: a repair where there is no anchor
        return parity.excess_loss(alphas, k) if k == 1 or not arm.anchoring else None
    if k > 2 or s.warp or arm.model == "gpt":  # App. D covers two rounds of its own receiver
        return None
    penalty = 0 if k == 1 else parity.snapping_penalty(alphas, arm.confidence, arm.anchoring)
    return None if penalty is None else parity.excess_loss(alphas, k) + penalty


def _row(arm: Arm, k: int, forecast: np.ndarray, truth: np.ndarray, alphas: np.ndarray, tabled: int) -> Row:
    """Scores in expectation over the label, free of its noise. `truth` rests on the first `tabled` bits."""
    forecast = np.asarray(forecast, float)
    excess = np.mean((forecast[:, 1] - truth[:, 1]) ** 2) + parity.excess_loss(alphas, tabled)
    row = asdict(arm) | {
        "round": k,
        "excess_loss": excess,
        "squared_loss": excess + 0.25 - parity.excess_loss(alphas, 0),
    }
    row["accuracy"] = np.take_along_axis(truth, forecast.argmax(1)[:, None], 1).mean()
    row["log_loss"] = -(truth * np.log(forecast.clip(1e-12))).sum(1).mean()
    if tabled == len(alphas):
        second, bayes_second = (p[:, 1] - p[:, 0] > collabgap.RESOLUTION for p in (forecast, truth))
        row["bayes_disagreement"] = np.mean(second != bayes_second)
    return row


def _gpt_rows(s: Settings, alphas: np.ndarray) -> list[Row]:
    import _agents

    bits, practice = (
        parity.sample(n, s.bits, s.rng(part)) for part, n in (("test", s.n_test), ("calibrate", s.n_calibrate))
    )
    bits = _with_every_start(bits, s.rounds)
    views, truth = parity.views(bits, s.agents), parity.posterior(bits, alphas)
    trained, rows = {protocol: _agents.train(task(s, alphas), protocol, s) for protocol in s.protocol}, []
    for arm in _arms.arms(s, "gpt"):
        speakers = [_distorted(one, arm, s) if arm != arm.honest else one for one in trained[arm.protocol]]
        if arm.calibrate != "none":
            speakers = _calibrated(
                speakers, arm, s, parity.views(practice, s.agents), parity.posterior(practice, alphas)
            )
        turns = collabgap.converse(speakers, views)
        for k, turn in enumerate(turns, 1):
            row = _row(arm, k, turn.forecast, truth, alphas, bits.shape[1]) | {"theory": _theory(arm, k, s, alphas)}
            row["excess_loss_ci"] = collabgap.interval((turn.forecast[:, 1] - truth[:, 1]) ** 2)
            if k > 1 and arm == Arm("gpt", "prob"):
                message = _without_leak(turns[k - 2].message, bits[:, : k - 1], s.rng("leak"))
                forecast, _ = speakers[k - 1](views[(k - 1) % s.agents], message)
                row["excess_without_leak"] = np.mean((forecast[:, 1] - truth[:, 1]) ** 2)
            rows.append(row)
    return rows


def _with_every_start(bits: np.ndarray, rounds: int) -> np.ndarray:
    """Give the first bits each pattern equally often. Sampling them adds noise as large as round 5's excess."""
    starts = parity.worlds(min(bits.shape[1], rounds + 5, max(1, len(bits).bit_length() - 1)))
    bits = bits[: max(len(bits) // len(starts), 1) * len(starts)].copy()
    bits[:, : starts.shape[1]] = np.resize(starts, (len(bits), starts.shape[1]))
    return bits


def _without_leak(message: np.ndarray, prefix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffle the messages among worlds that start alike. An exact Bayes message would not change."""
    cell, shuffled = collabgap.partition(prefix), np.empty_like(message)
    shuffled[cell.argsort()] = message[np.lexsort([rng.random(len(cell)), cell])]
    return shuffled


def task(s: Settings, alphas: np.ndarray) -> Task:
    import _agents
    import gpt

    length = -(-s.bits // s.agents) + s.digits

    def draw(number: int) -> tuple[list[np.ndarray], np.ndarray]:
        rng = s.rng("train", number)
        bits = parity.sample(s.n_train, s.bits, rng)
        truth = parity.posterior(bits, alphas).astype(np.float32)
        labels = truth if s.labels == "exact" else (rng.random(len(bits)) < truth[:, 1]).astype(np.int64)
        return parity.views(bits, s.agents), labels

    def encode(view: np.ndarray, received: np.ndarray | None) -> _agents.Encoded:
        tokens = parity.tokens(view, received, s.digits)
        tokens = np.pad(tokens, [(0, 0), (length - tokens.shape[1], 0)])  # some agents hold one bit fewer
        # An embedding for each (place, symbol) pair, so that a small model can tell b_1 from b_3 at once.
        return _agents.as_text(tokens + parity.VOCABULARY * np.arange(length, dtype=np.int16))

    config = gpt.Config(parity.VOCABULARY * length, length, 2, s.width, s.layers, s.heads)
    return _agents.Task({"task": "parity", "alphas": alphas.tolist()} | s.pick("labels digits"), draw, encode, config)


def describe(s: Settings, results: dict[str, Any]) -> str:
    alphas, lines, notes = np.array(results["alphas"]), list[list[object]](), []
    disagreement = any("bayes_disagreement" in row for row in results["rows"])
    for arm, rows in _scores.by_arm(results["rows"]).items():
        name = f"{arm}, snapped" if arm.model == "oracle" and arm.biased and arm.calibrate == "none" else str(arm)
        digits = 12 if arm.model == "oracle" else 6
        for row in rows:
            figures = [row["excess_loss"], row["theory"], *[row.get("bayes_disagreement")] * disagreement]
            cells = [
                "-" if x is None else f"{x:.{places}f}" for x, places in zip(figures, (digits, digits, 4), strict=False)
            ]
            lines.append([name if row["round"] == 1 else "", row["round"], *cells])
        lines.append([])
        first = next((row["round"] for row in rows if row["excess_loss"] <= s.epsilon + 1e-15), None)
        notes.append(f"  {name}: " + (f"round {first}" if first else f"not within {s.rounds} rounds"))
    closed = next(k for k in range(1, s.bits + 1) if parity.excess_loss(alphas, k) <= s.epsilon + 1e-15)
    notes.insert(0, f"The excess first falls to ε = {s.epsilon:g} in round {closed} by Theorem 3.2. Measured:")
    if not results["assumption_3_1"]:
        notes.append(
            "Assumption 3.1 fails: two prefixes share a partial sum, so the closed form may need --protocol history."
        )
    notes += _dip_note(results["rows"])
    weights = " ".join(f"{alpha:.4g}" for alpha in alphas[:6]) + " ..." * (s.bits > 6)
    heading = f"Chained parity: {s.bits} bits, {s.agents} agents, α = {weights}" + ", reports bent by arcsinh" * s.warp
    header = ["arm", "round", "excess_loss", "closed form", *["bayes_disagreement"] * disagreement]
    return "\n".join([heading, "", report.table(header, lines), *notes])


def _dip_note(rows: list[Row]) -> list[str]:
    dips = [row for row in rows if "excess_without_leak" in row and row["excess_loss_ci"][1] < row["theory"]]
    if not dips:
        return []
    row = max(dips, key=lambda row: row["theory"] - row["excess_loss"])
    return [
        f"The GPT dips below the closed form, most in round {row['round']}. That curve is no lower bound: a learned",
        "message wobbles with the speaker's later bits, and the partner learns to read them. With the messages",
        f"shuffled among worlds that start alike, that round's excess is {row['excess_without_leak']:.6f}.",
    ]
