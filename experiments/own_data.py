"""Ours: the calibrate command. Measure the bias in a user's own log, and fit, extend or apply its calibrators.

A deployed calibrator changes what the later speakers hear. So a deployment grows by one repaired round for each log.
"""

from __future__ import annotations

import filecmp
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

import calibrate
import collabgap
from experiments import arms, log_files, printing, transcripts
from experiments.arms import Fitted, Results, Row
from experiments.settings import CALIBRATORS, SEEDS, InputError, Need, setting, stream
from experiments.transcripts import Transcript

NAMES = {"none": "raw", "self": "self", "conv": "conv", "saved": "calibrated"}
SCORES = ("accuracy", "squared_loss", "log_loss")
LEAST_GROUPS = 30  # with fewer independent groups, the intervals themselves cannot be trusted
LEAST_CHANGE = 0.01  # as a share of the raw log loss. A smaller change is not worth a repair.
FITTING = Need("a run without --apply", lambda run: not run.apply)


@dataclass(frozen=True)
class Settings:
    file: str = setting("a transcript file: CSV or JSON Lines", "")
    group: str = setting("the column, such as the question, whose values say which rows belong together; or none", "")
    skip_bad_rows: bool = setting("go on without the conversations that have a bad row", False)
    extend: str = setting("keep the deployed calibrators in this file, and fit the next round", "", needs=FITTING)
    apply: str = setting("do not fit: apply the calibrators in this file", "")
    folds: int = setting("parts of the cross-validation", 5, limits=(2, 100), needs=FITTING)
    calibrator: str = setting("the paper's MLP, or our tuned one", "tuned", choices=CALIBRATORS, needs=FITTING)
    seed: int = setting("of the folds and the fits", 0, limits=SEEDS, needs=FITTING)
    out: str = setting("the folder for results and calibrators", "runs/calibrate")

    def checked(self) -> Self:
        outputs = ["calibrated.csv", "calibrated.jsonl"] if self.apply else ["deploy.json", "calibrators.json"]
        for path in [Path(self.out, name) for name in [*outputs, "results.json"]]:
            if path.exists() and path.samefile(self.file):
                raise InputError(f"{self.file} is the input, and would be overwritten: choose another --out")
        return self


def run(settings: Settings, new: Path) -> Results:
    with tempfile.TemporaryFile(dir=new) as copy:  # the system's folder for these may be small, or in memory
        log = transcripts.read(settings.file, group=settings.group, skip_bad_rows=settings.skip_bad_rows, copy=copy)
        results: Results = {"config": {"file_sha256": log.sha256}, "actions": log.actions}
        results |= {"rounds": int(log.round.max()), "has_rounds": log.has_rounds, "group_column": log.group_column}
        results |= {"bad_rows": log.bad_rows, "later_rows": log.later_rows}
        results |= {"rows": [], "bias": [], "differences": [], "passed_on": []}
        if settings.apply:
            name = transcripts.write_calibrated(log, apply(settings, log, results), copy, new)
            results["written"] = str(Path(settings.out, name))
        else:
            save(settings, fit_rounds(settings, log, results), results, new)
    return results


class Examples(NamedTuple):
    """Rows of one round."""

    p: np.ndarray
    y: np.ndarray
    prev: np.ndarray | None
    groups: np.ndarray

    def take(self, rows: np.ndarray) -> Examples:
        prev = None if self.prev is None else self.prev[rows]
        return Examples(self.p[rows], self.y[rows], prev, self.groups[rows])

    def labelled(self) -> Examples:
        return self.take(self.y != transcripts.NO_LABEL)

    def count_groups(self) -> int:
        return len(np.unique(self.groups))


def examples(log: Transcript, k: int) -> Examples:
    rows = np.flatnonzero(log.round == k)
    prev = log.p[rows - 1] if k > 1 else None
    return Examples(log.p[rows], log.label[rows], prev, log.group[rows])


# Fitting


def fit_rounds(settings: Settings, log: Transcript, results: Results) -> list[Fitted]:
    """A calibrator for each round. With --extend, the rounds in that file stay, and only the next is fitted."""
    rounds = []
    last = results["rounds"]
    least_groups = 2
    if settings.extend:
        rounds = rounds_to_extend(settings, log)
        log = log.in_order(stored_actions(rounds[0], log, settings.extend))  # all rounds share one order
        results["actions"] = log.actions
        last = len(rounds) + 1
        least_groups = LEAST_GROUPS  # a round that joins a deployment stays, so it must be judged
    first = len(rounds) + 1
    with printing.Progress("calibrating round", last, len(rounds)) as progress:
        for k in range(first, last + 1):
            data = examples(log, k).labelled()
            if data.count_groups() < least_groups:  # such as the last rounds of one long conversation
                break
            rounds.append(fit_round(settings, data, k, results))
            progress.update(k)
    if len(rounds) < first:
        raise InputError(f"{settings.file}: to fit round {first}, fill column label in {least_groups} or more groups")

    # The log shows what a speaker would hear live only up to the first round that is repaired.
    repaired = [k for k in range(first, len(rounds) + 1) if k not in results["passed_on"]]
    results["deployable"] = min(repaired, default=first)
    return rounds


def fit_round(settings: Settings, data: Examples, k: int, results: Results) -> Fitted:
    """Round k's calibrator. Unless cross-validation shows a clear gain, it passes reports on as they are."""
    forecasts = {"none": data.p, "self": cross_validated(settings, data._replace(prev=None))}
    if k > 1:
        forecasts["conv"] = cross_validated(settings, data)
    add_scores(results, k, data, forecasts)
    if not is_gain(difference(data, forecasts.get("conv", forecasts["self"]), data.p)):
        results["passed_on"].append(k)
        return calibrate._identity(results["actions"], uses_prev=k > 1)
    calibrator = fit(settings, data)
    calibrator.actions = results["actions"]
    return calibrator


def fit(settings: Settings, data: Examples) -> Fitted:
    if settings.calibrator == "paper":
        return calibrate.MLP(settings.seed).fit(data.p, data.y, data.prev)
    return calibrate.Calibrator(seed=settings.seed).fit(data.p, data.y, data.prev, groups=data.groups)


def cross_validated(settings: Settings, data: Examples) -> np.ndarray:
    """Each row's forecast by a calibrator that saw no row of its group."""
    ids, group = np.unique(data.groups, return_inverse=True)
    fold = stream(settings.seed, "folds").permutation(len(ids))[group] % settings.folds
    forecast = np.empty_like(data.p)
    for number in np.unique(fold):
        calibrator = fit(settings, data.take(fold != number))
        held_out = data.take(fold == number)
        forecast[fold == number] = calibrator.predict(held_out.p, held_out.prev)
    return forecast


# Stored calibrators


def save(settings: Settings, rounds: list[Fitted], results: Results, new: Path) -> None:
    """Write calibrators.json and deploy.json. A deployment changes only by --extend on that very file.

    This log may have been made with it live, and a fit on calibrated reports would be wrong for raw ones.
    """
    deploy = Path(settings.out, "deploy.json")
    fitted = new / "deploy.json"
    calibrate.save(fitted, rounds[: results["deployable"]])
    is_deployed = True
    if deploy.exists() and is_deployment(load(str(deploy))):
        is_extended = bool(settings.extend) and filecmp.cmp(deploy, settings.extend, shallow=False)
        is_deployed = is_extended or filecmp.cmp(deploy, fitted, shallow=False)
    if not is_deployed:
        fitted.unlink()
    calibrate.save(new / "calibrators.json", rounds)
    results |= {"fitted": len(rounds), "deployed": is_deployed, "log_looks_raw": False}
    results |= {"deploy": str(deploy), "written": str(Path(settings.out, "calibrators.json"))}


def is_deployment(rounds: list[Fitted]) -> bool:
    """False for what a first fit leaves if it finds no repair: one round, which passes reports on as they are."""
    if len(rounds) > 1:
        return True
    reports = np.random.default_rng(0).dirichlet(np.ones(count_actions(rounds[0])), 100)
    return not np.allclose(rounds[0].predict(reports), reports, rtol=0, atol=1e-9)


def count_actions(calibrator: Fitted) -> int:
    return len(calibrator._weights["b2"])


def load(path: str) -> list[Fitted]:
    try:
        rounds = calibrate.load(path)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not rounds or rounds[0].uses_prev:
        raise InputError(f"{path} has no calibrator for round 1, which has no previous message: save one a round")
    return rounds


def rounds_to_extend(settings: Settings, log: Transcript) -> list[Fitted]:
    """The rounds in --extend's file, after checking that the log was made with them deployed."""
    file, deployed = settings.file, settings.extend
    rounds = load(deployed)
    if len(rounds) >= log.round.max():
        raise InputError(f"{file} has no round {len(rounds) + 1} to add to {deployed}: extend the file that you deploy")
    for k, calibrator in enumerate(rounds, 1):
        data = examples(log, k).labelled()
        if len(data.p) and is_gain(difference(data, predict(calibrator, data, log, deployed), data.p)):
            raise InputError(
                f"{file} looks uncalibrated in round {k}, where {deployed} still improves it: log what is sent with "
                "that file deployed. If you did, its calibrators no longer suit the speakers: fit anew in another --out"
            )
    return rounds


def apply(settings: Settings, log: Transcript, results: Results) -> np.ndarray:
    """Every row's probabilities under --apply's calibrators, which are scored where there are labels."""
    file, stored = settings.file, settings.apply
    rounds = load(stored)
    if log.round.max() > len(rounds):
        raise InputError(f"{file} has {log.round.max()} rounds, and {stored} only {len(rounds)}: fit on longer ones")
    calibrated = np.empty_like(log.p)
    for k, calibrator in enumerate(rounds[: log.round.max()], 1):
        calibrated[log.round == k] = predict(calibrator, examples(log, k), log, stored)
        data = examples(log, k).labelled()
        if len(data.p):
            add_scores(results, k, data, {"none": data.p, "saved": predict(calibrator, data, log, stored)})
            change = results["differences"][-1]
            if change["clear"] and not is_gain(change):
                raise InputError(
                    f"{stored} would raise the log loss of round {k} by {change['log_loss']:.3f}, so {file} is "
                    "calibrated already, or comes from other speakers: apply it to raw reports, or fit on this log"
                )
    return calibrated


def predict(calibrator: Fitted, data: Examples, log: Transcript, path: str) -> np.ndarray:
    """A stored calibrator's forecasts, with the actions in the log's order."""
    order = [log.actions.index(action) for action in stored_actions(calibrator, log, path)]
    prev = None
    if calibrator.uses_prev and data.prev is not None:
        prev = data.prev[:, order]
    return calibrator.predict(data.p[:, order], prev)[:, np.argsort(order)]


def stored_actions(calibrator: Fitted, log: Transcript, path: str) -> list[str]:
    """The log's actions, in a stored calibrator's order. One that was fitted without names has 0, 1, 2 and so on."""
    stored = calibrator.actions or range(count_actions(calibrator))
    names = [transcripts.action_name(action) for action in stored]
    in_log = {transcripts.action_name(action): action for action in log.actions}
    if sorted(names) != sorted(in_log):
        needed = log_files.listing([f"p_{action}" for action in stored])
        raise InputError(f"{path} needs the columns {needed}: rename the log's, or fit it with other actions=")
    return [in_log[name] for name in names]


# Scores. Every interval resamples whole groups.


def add_scores(results: Results, k: int, data: Examples, forecasts: dict[str, np.ndarray]) -> None:
    """Round k's bias, each method's scores, and their paired differences."""
    results["bias"].append({"round": k} | bias(*data))
    for i, (name, p) in enumerate(forecasts.items()):
        row: Row = {"calibrate": name, "round": k, "messages": len(p), "groups": data.count_groups()}
        row |= arms.losses(p, data.y, data.prev)
        scores = collabgap.scores(p, data.y) | {"accuracy": accuracy_sharing_ties(p, data.y)}
        for score in SCORES:
            row[score] = scores[score].mean()
            row[f"{score}_ci"] = collabgap.interval(scores[score], groups=data.groups)
        margin = 1.645 * calibration_loss_deviation(data._replace(p=p))
        row["calibration_loss_ci"] = (max(row["calibration_loss"] - margin, 0), row["calibration_loss"] + margin)
        results["rows"].append(row)
        for other in list(forecasts)[:i]:
            pair = {"round": k, "arm": name, "minus": other}
            results["differences"].append(pair | difference(data, p, forecasts[other]))


def difference(data: Examples, p: np.ndarray, other: np.ndarray) -> Row:
    """p's log loss less the other forecast's, and whether that is clear. Every verdict of the command rests on this."""
    change = collabgap.scores(p, data.y)["log_loss"] - collabgap.scores(other, data.y)["log_loss"]
    low, high = collabgap.interval(change, groups=data.groups)
    groups = data.count_groups()
    # The interval knows nothing of rare, costly errors that the log happens to lack. So the change must also add up
    # to 3 nats, a likelihood ratio of 20: against honest reports, chance reaches that at most once in 20 logs.
    raw_loss = collabgap.scores(data.p, data.y)["log_loss"].mean()
    is_large = abs(change.mean()) > max(LEAST_CHANGE * raw_loss, 3 / groups)
    is_clear = groups >= LEAST_GROUPS and is_large and not low <= 0 <= high
    return {"log_loss": change.mean(), "log_loss_ci": (low, high), "clear": bool(is_clear)}


def is_gain(change: Row) -> bool:
    return change["clear"] and change["log_loss"] < 0


def accuracy_sharing_ties(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The order of a log's columns means nothing, so the actions that tie for the most probability share the credit."""
    is_best = p >= p.max(1, keepdims=True) - 1e-9  # (rows, actions)
    return is_best[np.arange(len(p)), y] / is_best.sum(1)


def calibration_loss_deviation(data: Examples) -> float:
    """Its standard deviation under the bootstrap. The quantiles would not do, as resampling inflates the loss."""
    ids, group = np.unique(data.groups, return_inverse=True)
    drawn = min(len(ids), 10_000)  # a larger sample's deviation follows by scaling
    rng = np.random.default_rng(0)
    losses = []
    for _ in range(30):
        times = np.bincount(rng.integers(len(ids), size=drawn), minlength=len(ids))
        sample = data.take(np.repeat(np.arange(len(group)), times[group]))
        losses.append(calibrate.calibration_loss(sample.p, sample.y, sample.prev))
    return float(np.std(losses, ddof=1) * (drawn / len(ids)) ** 0.5)


# §4's c and λ. The llm command reports them too.


def bias(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None, groups: np.ndarray) -> Row:
    """The estimate, and tests of the two things that it assumes of a reply."""
    estimate = calibrate.estimate_bias(p, y, prev, groups=groups)
    row: Row = asdict(estimate) | {"identified": estimate.identified, "heard_bias": False, "formula_fits": True}
    if prev is None:
        return row
    every = slice(None, None, len(p) // 20_000 + 1)  # more rows would only add time
    p, prev, groups = p[every], prev[every], groups[every]
    outcome = np.eye(p.shape[1])[y[every]]

    # The errors of a calibrated message are unrelated to what it says.
    heard_bias = any(abs(z_score(outcome - prev, term, [], groups)) > 3 for term in (prev, np.log(prev + 1e-3)))

    # Under §4's formula the outcome is linear in both messages. So a curve in p explains no more of it, and a λ that
    # is clearly not zero stays so beside such curves. Otherwise prev merely stands in for a curve, or for clipping.
    curves = [np.log(p + 1e-3), p**2]
    is_curved = any(abs(z_score(outcome, curve, [p, prev], groups)) > 3 for curve in curves)
    low, high = row["anchoring_ci"]
    is_confirmed = not estimate.clipped and -np.sign(low) * z_score(outcome, prev, [p, *curves], groups) > 1.645
    return row | {"heard_bias": heard_bias, "formula_fits": bool(not is_curved and (low <= 0 <= high or is_confirmed))}


def z_score(target: np.ndarray, term: np.ndarray, given: list[np.ndarray], groups: np.ndarray) -> float:
    """A score test: by how many standard errors `term` improves a regression of `target` on `given`. All are (n, d)."""
    x = np.stack([target, term, *given], axis=-1)
    x = (x - x.mean(1, keepdims=True)).reshape(target.size, -1)  # (n × d, columns)
    target_left, term_left = (x[:, :2] - x[:, 2:] @ np.linalg.lstsq(x[:, 2:], x[:, :2])[0]).T  # what `given` leaves
    group = np.unique(groups, return_inverse=True)[1]
    score = np.bincount(group.repeat(target.shape[1]), target_left * term_left)  # of each group
    # A large log shows departures that are too slight to matter, so it counts as no more than 5,000 groups.
    return float(score.sum() / (np.linalg.norm(score) + 1e-9) * min(1, 5000 / len(score)) ** 0.5)


def bias_lines(rounds: list[Row], messages_were_raw: bool = True) -> Iterator[str]:
    """Each round's estimate in words. Where an assumption fails, even its sign may be wrong, so it is not given."""
    for i, row in enumerate(rounds):
        heard_misfit = messages_were_raw and not all(earlier["formula_fits"] for earlier in rounds[:i])
        if not row["identified"] and row["anchoring"] is None:
            yield "the data cannot determine c"
        elif not row["identified"]:
            yield "the data cannot separate c from λ"
        elif row["heard_bias"] or heard_misfit:
            yield "unknown: the speaker heard biased messages, so its own bias cannot be told from being misled"
        elif not row["formula_fits"]:
            yield "unknown: §4's formula does not fit these reports well enough to give c and λ"
        else:
            yield confidence_in_words(row) + anchoring_in_words(row)


def confidence_in_words(row: Row) -> str:
    low, high = row["confidence_ci"]
    words = "not clearly over- or underconfident"
    if high <= 0:
        words = "the reports point away from the correct action"
    elif high < 1:
        words = "underconfident"
    elif low > 1 and row["clipped"]:  # reports that were cut off at zero hide some of it
        words = "overconfident, by this much or more"
    elif low > 1:
        words = "overconfident"
    return f"c = {printing.estimate(row['confidence'], (low, high), '.2f')}: {words}"


def anchoring_in_words(row: Row) -> str:
    if row["anchoring"] is None:
        return ""
    low, high = row["anchoring_ci"]
    words = "no clear anchoring"
    if low > 0:
        words = "follows the previous message more than it should"
    elif high < 0:
        words = "uses the previous message less than it should"
    return f"; λ = {printing.estimate(row['anchoring'], (low, high), '.2f')}: {words}"


# The report


def describe(settings: Settings, results: Results) -> str:
    method = f"Calibrator: {printing.CALIBRATOR_NAMES[settings.calibrator]}, cross-validated in {settings.folds} folds."
    if settings.apply:
        method = f"Calibrated by {settings.apply}."
    independent = "conversations"
    if results["group_column"]:
        independent = f"the values of column {results['group_column']}"
    lines = [f"{settings.file}: actions {', '.join(results['actions'])}. {method} Brackets are 90% intervals."]
    lines.append(f"Taken as independent: {independent}.")
    lines.append(printing.ABOUT_FLOOR)
    if not results["has_rounds"]:
        lines.append("With no columns conversation and round, every row is taken for a first message.")
    if results["bad_rows"]:
        others = f"{results['later_rows']:,} other rows of their conversations"
        lines.append(f"Skipped {results['bad_rows']:,} bad rows, and {others}.")

    groups = {row["round"]: row["groups"] for row in results["rows"]}
    rounds = groups if settings.apply or settings.extend else range(1, results["rounds"] + 1)
    few = [k for k in rounds if groups.get(k, 0) < LEAST_GROUPS]
    for k, words in zip(groups, bias_lines(results["bias"]), strict=True):
        if k not in few:
            lines += ["", *score_table(results, k), *verdicts(results, k), f"Bias: {words}."]
        elif k == min(groups):  # the last rounds of a few long conversations get no table
            lines += ["", *score_table(results, k)]
    lines.append("")
    if few:
        lines.append(f"Too few labelled groups to judge {numbered(few)}: that takes {LEAST_GROUPS}.")
    if settings.apply:
        lines.append(f"Wrote the calibrated transcript to {results['written']}")
    else:
        lines += next_steps(settings, results, has_few_groups=bool(few))
    return "\n".join(map(printing.printable, lines))


def score_table(results: Results, k: int) -> list[str]:
    rows = [row for row in results["rows"] if row["round"] == k]
    title = f"Round {k}: {rows[0]['messages']:,} labelled rows, in {rows[0]['groups']:,} independent groups."
    header = ["", "accuracy", "squared loss", "log loss", "calibration loss", "floor"]
    cells = []
    for row in rows:
        estimates = [printing.estimate(row[name], row[f"{name}_ci"]) for name in (*SCORES, "calibration_loss")]
        cells.append([NAMES[row["calibrate"]], *estimates, f"{row['calibration_floor']:.3f}"])
    return [title, *printing.table(header, cells).splitlines()]


def verdicts(results: Results, k: int) -> Iterator[str]:
    for row in results["differences"]:
        if row["round"] == k:
            verdict = "no clear change"
            if row["clear"]:
                verdict = "better" if is_gain(row) else "worse"
            change = printing.estimate(row["log_loss"], row["log_loss_ci"], "+.3f")
            yield f"log loss, {NAMES[row['arm']]} − {NAMES[row['minus']]}: {change}, {verdict}"


def next_steps(settings: Settings, results: Results, has_few_groups: bool) -> Iterator[str]:
    """What was found, what may be deployed, and the command for the next round."""
    deploy, last = results["deploy"], results["deployable"]
    has_gain = any(is_gain(row) for row in results["differences"] if row["minus"] == "none")
    if not (has_gain or has_few_groups or settings.extend):
        messages = "No round needs a" if results["has_rounds"] else "First messages need no"
        yield f"{messages} repair, as far as this log and this calibrator show."
    elif results["passed_on"]:
        yield f"Reports are passed on as they are in {numbered(results['passed_on'])}."
    if results["fitted"] > last and last not in results["passed_on"]:
        yield f"Wrote each round's calibrator to {results['written']}, for --apply to logs like this one."
        yield f"Do not use that file live: repairing round {last} changes what the later speakers hear."

    if not results["deployed"]:
        yield f"{deploy} is not from this fit, and stays as it is."
        yield "To add a round, name it with --extend. For a fresh start, use another --out."
    elif last in results["passed_on"] and not settings.extend:
        yield f"There is nothing to deploy: {deploy} changes no report."
    elif not results["has_rounds"]:
        yield f"If no row is a reply, {deploy} is safe to deploy, for first messages alone."
        yield "If some are, do not deploy it: name the columns conversation and round, and fit in another --out."
    elif last == results["rounds"]:
        yield f"Safe to deploy: {deploy}, for every round of this log. There is nothing more to fit."
    else:
        command = ["python", "train.py", "calibrate", "NEW.csv", "--extend", deploy, "--out", settings.out]
        command += ["--calibrator", settings.calibrator]
        if settings.group:
            command += ["--group", settings.group]
        yield f"Safe to deploy: {deploy}, for {numbered(range(1, last + 1))}."
        yield f"To fit round {last + 1}, deploy it, log what is sent as NEW.csv, and run:"
        yield f"    {shlex.join(command)}"


def numbered(rounds: Sequence[int]) -> str:
    noun = "round" if len(rounds) == 1 else "rounds"
    return f"{noun} {log_files.listing([str(k) for k in rounds])}"
