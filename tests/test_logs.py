"""Transcript files and the calibrate command."""

import csv
import hashlib
import json
import os
import random
import re
import shlex
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calibrate
import collabgap
import train
from experiments import own_data, printing, runs, transcripts
from experiments.settings import InputError
from tests.support import ROOT, bayes_forecasts, contents, curve, dirichlet_forecasts, posix_only

SAMPLE = ROOT / "examples/conversations.csv"
DEPLOY = Path("runs/calibrate/deploy.json")


class TestTranscripts:
    CLEAN = "conversation,round,label,p_yes,p_no\na,1,yes,0.7,0.3\na,2,yes,0.93,0.07\nb,1,no,0.5,0.5\n"
    JSON_LINES = "\n".join(json.dumps(row | {"view": [1, None]}) for row in csv.DictReader(CLEAN.splitlines()))

    def read(self, text, **options):
        Path("t.csv").write_text(text, "utf-8", newline="")
        return transcripts.read("t.csv", **options)

    @pytest.mark.parametrize(
        "text",
        [
            "\ufeff" + CLEAN.replace("\n", "\r\n"),
            CLEAN.replace(",", ";").replace(".", ","),
            "sep=\t\n" + CLEAN.replace(",", "\t"),
            CLEAN.upper().replace(",", " , "),
            "My runs, March\n\n" + CLEAN.replace("\nb", "\n\n,,,,\nb"),
            "conversation,round,label,p_yes,p_no\nb,1,no,50,50\na,2,yes,93%,7 %\na,1.0,yes,0.693,0.297\n",
            CLEAN.replace("0.7,0.3", "0.63,0.27").replace("0.5,0.5", "55,55"),  # sums at both ends of the tolerance
            CLEAN.replace("p_no", "p_no,raw_p_yes,raw_p_no,text").replace("0.3", '0.3,1,0,"a, b\nc, ""d"""'),
            CLEAN.replace("0.7", "０．７"),
            CLEAN.replace("yes,0", "TRUE,0").replace("no,0", "0.0,0"),
            CLEAN.replace("b,1,no,0.5,0.5", "\ufeffP_no,p_yes,label,round,conversation\n0.5,0.5,no,1,b"),
            JSON_LINES,
        ],
    )
    def test_files_as_people_save_them(self, text):
        transcript = self.read(text)
        assert transcript.actions == ["yes", "no"]
        assert transcript.label.tolist() == [0, 0, 1]
        assert transcript.round.tolist() == [1, 2, 1]
        assert transcript.p == pytest.approx(np.array([[0.7, 0.3], [0.93, 0.07], [0.5, 0.5]]), abs=1e-14)

    @pytest.mark.parametrize(
        "old, new, message",
        [
            ("2,yes", "2,maybe", "line 3, column label: 'maybe'"),
            ("2,yes", "2," + "maybe" * 1000, "line 3, column label: 'maybe"),
            ("0.93,0.07", "1.07,-0.07", "line 3, column p_no: '-0.07'"),
            ("0.93,", ",", "line 3, column p_yes: an empty cell"),
            ("0.93", "nan", "line 3, column p_yes: 'nan'"),
            ("0.93", "0.82", "line 3, columns p_no, p_yes: the sum is 0.89"),
            ("a,2", "a,1", "line 2, column round: its conversation has round 1 twice"),
            ("a,2", "a,3", "line 3, column round: its conversation has no round 2"),
            ("a,1", "a,0", "line 2, column round: '0'"),
            ("0.93,0.07", "0,93,0,07", "line 3, with more cells than columns"),
            ("0.07", '"0.07', "line 3: a quote runs on"),
            ("b,1,no", "NA,1,no", "line 4, column conversation"),
            ("b,1", "conversation,round,label,p_yes,p_maybe\nb,1", "line 4 is a second header"),
            (CLEAN, "label,p_true,p_yes\n1,0.5,0.5", "'1' is unknown"),
            (CLEAN, '[{"p_yes": 0.7, "p_no": 0.3}]', "JSON array"),
            ("p_no", "P_yes", "column p_yes appears twice"),
            ("round", "turn", "column round is missing"),
            ("p_yes,p_no", "yes,no", "its columns are conversation, round, label, yes, no: rename"),
            (CLEAN, '{"yes": 0.7, "no": 0.3}', "its columns are yes, no: rename"),
            (CLEAN, "", "it is empty"),
        ],
        ids=lambda text: text[:30],
    )
    def test_a_bad_transcript_is_refused_with_its_place(self, old, new, message):
        with pytest.raises(InputError, match=message) as error:
            self.read(self.CLEAN.replace(old, new))
        assert len(str(error.value)) < 300

    @pytest.mark.parametrize("row", ["{text}\t0.7\t0.3\n", "0.7\t0.3\t{text}\n"])
    @pytest.mark.parametrize("closing", ['said "yes"', 'a gap of 5"'])
    def test_a_stray_quote_does_not_swallow_rows(self, row, closing):
        header = row.format(text="text").replace("0.7", "p_yes").replace("0.3", "p_no")
        lines = [row.format(text=text) for text in ("fine", '"cut off', "fine", "fine", closing)]
        with pytest.raises(InputError, match="line 3: a quote runs on over other rows, to line 6"):
            self.read(header + "".join(lines))

    def test_bad_rows_are_counted_and_can_be_skipped_with_their_later_rounds(self):
        text = self.CLEAN + "c,1,no,0.2,0.8\nc,2,no,,\nc,3,no,0.1,0.9\nc,4,no,0.1,0.9\nd,1,no,1,1\n"
        with pytest.raises(InputError, match="2 of 8 rows are bad. The first is line 6.*--skip-bad-rows"):
            self.read(text)
        transcript = self.read(text, skip_bad_rows=True)
        assert transcript.line.tolist() == [2, 3, 4, 5]
        assert transcript.bad_rows == 2
        assert transcript.later_rows == 2

    @pytest.mark.parametrize("broken", ['{"error": "timeout"}', '{"conversation": "c", "rou'])
    def test_a_broken_json_line_can_be_skipped_wherever_it_is(self, broken):
        transcript = self.read(f"{broken}\n{self.JSON_LINES}\n{broken}", skip_bad_rows=True)
        assert transcript.line.tolist() == [2, 3, 4]
        assert transcript.bad_rows == 2

    def test_both_copies_of_a_round_are_bad(self):
        assert self.read(self.CLEAN + "a,2,no,0,1\n", skip_bad_rows=True).line.tolist() == [2, 4]
        with pytest.raises(InputError, match="no row is left"):
            self.read(self.CLEAN + "a,1,no,0,1\nb,1,no,0,1\n", skip_bad_rows=True)

    def test_groups(self):
        text = "conversation,round,p_yes,p_no,Question\na,1,1,0,q\na,2,1,0,\nb,1,1,0,\nc,1,1,0,q\nd,1,1,0,\n"
        assert self.read(text).group.tolist() == [0, 0, 1, 2, 3]
        assert self.read(text).group_column == ""
        assert self.read(text, group="question").group.tolist() == [0, 0, 1, 0, 2]
        assert self.read(text, group="question").group_column == "Question"
        assert self.read(text.replace("Question", "Group")).group.tolist() == [0, 0, 1, 0, 2]
        with pytest.raises(InputError, match="no column 'person' .* conversation, round, p_yes, p_no, Que"):
            self.read(text, group="person")

    def test_a_conversation_has_one_group(self):
        with pytest.raises(InputError, match="line 3, column group: it is not the same as in round 1"):
            self.read("conversation,round,p_yes,p_no,group\na,1,1,0,alice\na,2,1,0,bob\nb,1,1,0,alice\n")

    @pytest.mark.parametrize(
        "header, labels, positions",
        [
            ("p_yes,p_no", "1 0", [0, 1]),
            ("p_0,p_1", "yes False 1.0", [1, 0, 1]),
            ("p_1,p_-1", "'-1 1.0", [1, 0]),
            ("p_a,p_b", "NA NaN null #N/A b", [-1, -1, -1, -1, 1]),
            ("p_na,p_none", "NA None nan", [0, 1, -1]),
        ],
    )
    def test_labels_are_read_by_meaning(self, header, labels, positions):
        transcript = self.read(f"label,{header}\n" + "".join(f"{label},0.9,0.1\n" for label in labels.split()))
        assert transcript.label[transcript.line.argsort()].tolist() == positions

    def test_a_second_header_names_the_rows_below_it(self):
        transcript = self.read("label,p_a,p_b\na,0.8,0.2\nlabel,p_b,p_a\nb,0.9,0.1\n", skip_bad_rows=True)
        assert transcript.p[transcript.line.argsort()].tolist() == [[0.8, 0.2], [0.1, 0.9]]
        assert len(self.read("who,whom,p_a,p_b\np_1,p_2,0.8,0.2\n").p) == 1

    def test_tiny_probabilities_are_kept(self):
        assert self.read("p_a,p_b\n1,1e-40\n").p.tolist() == [[1, 1e-40]]

    @pytest.mark.parametrize("first, kept", [(1, 1.0), (0, 1.0), (1, 0.9)])
    def test_rounds_under_other_names_are_refused(self, first, kept):
        log = pd.read_csv(SAMPLE).rename(columns={"conversation": "conversation_id", "round": "turn"})
        log["turn"] += first - 1
        with pytest.raises(InputError, match="'conversation_id' and 'turn' look like"):
            self.read(log.sample(frac=kept, random_state=0).to_csv())

    def test_other_numbered_columns_are_no_rounds(self):
        rows = [f"{i},model {i % 2},{i // 2},{i % 7 // 6},0.5,0.5\n" for i in range(200)]
        assert len(self.read("row,model,question,flag,p_a,p_b\n" + "".join(rows[::-1])).p) == 200

    @pytest.mark.parametrize(
        "extra", [{"p_value": 0.05}, {"p_value": np.linspace(0, 1, 1700)}, {"p_raw": 0.03, "p_adjusted": 0.04}]
    )
    def test_a_column_that_is_no_action_is_refused(self, extra):
        with pytest.raises(InputError, match=f"sum to 1 without {', '.join(sorted(extra))}"):
            self.read(pd.read_csv(SAMPLE).assign(**extra).to_csv(index=False), skip_bad_rows=True)

    def test_an_action_that_is_never_correct_is_kept(self):
        assert self.read("label,p_a,p_b,p_c\na,0.7,0.29,0.01\nb,0,1,1e-9\n").actions == ["a", "b", "c"]

    def test_csv_holds_no_formula(self):
        transcripts.write("t.csv", ["=note", "number", "sum"], [["@x", "-1.5", " -1+2"]])
        assert Path("t.csv").read_text().splitlines() == ["'=note,number,sum", "'@x,-1.5,' -1+2"]


HEADER = ["conversation", "round", "label", "p_a", "p_b", "p_c", "p_d"]


def write_log(path, messages, y, columns=(0, 1, 2, 3)):
    """The columns of the actions a, b, c and d stand in this order."""
    columns = list(columns)
    lines = [[i, k, "abcd"[y[i]], *p[columns]] for k, sent in enumerate(messages, 1) for i, p in enumerate(sent)]
    transcripts.write(path, HEADER[:3] + [HEADER[3 + column] for column in columns], lines)


def live_conversation(n, seed, calibrators=()):
    """Three rounds of timid speakers, who multiply their own evidence into what they hear. Returns what was sent."""
    rng = np.random.default_rng(seed)
    y = rng.integers(4, size=n)
    sent = []
    for k in range(3):
        previous = sent[-1] if sent else None
        belief = np.exp(np.eye(4)[y] + rng.normal(size=(n, 4))) * (1 if previous is None else previous)
        message = collabgap.bias(0.3)(belief / belief.sum(1, keepdims=True), previous)
        if k < len(calibrators):
            message = calibrators[k].predict(message, previous)
        sent.append(message)
    return sent, y


def honest_rows(seed, n=400):
    rng = np.random.default_rng(seed)
    p = rng.dirichlet([1] * 4, n)
    return p, rng.multinomial(1, p).argmax(1)


def log_loss(p, y):
    return collabgap.scores(p, y)["log_loss"].mean()


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


@contextmanager
def piped(text):
    read, write = os.pipe()
    with open(write, "w") as pipe:
        pipe.write(text)
    with open(read):
        yield f"/dev/fd/{read}"


class TestFitting:
    def test_calibrating_a_file_and_applying_the_result(self, cli):
        p, prev, y = bayes_forecasts(1500)
        biased = collabgap.bias(0.3, 0.5)(p, prev)
        write_log("log.csv", [prev, biased], y)
        out = cli("calibrate log.csv --folds 2", figures=True)
        assert re.search(r"conv − self: -.*better", out)
        assert re.search("underconfident; λ = .* more than it should", out)
        bias = runs.load("runs/calibrate")["bias"][1]
        assert (bias["confidence"], bias["anchoring"]) == pytest.approx((0.3, 0.5), abs=0.05)
        assert len(calibrate.load(DEPLOY)) == 2  # round 1 needs no repair, so round 2 hears the same live

        lines = [["@x", 7, 2, *biased[0, ::-1]], [-1.5, 7, 1, *prev[0, ::-1]]]
        text = "\n".join(",".join(map(str, line)) for line in lines)
        Path("new.csv").write_text(f"=note,conversation,round,p_d,p_c,p_b,p_a\n{text}\n")
        apply = "--apply runs/calibrate/calibrators.json --out applied"
        cli(f"calibrate new.csv {apply}")
        second, first = csv.DictReader(Path("applied/calibrated.csv").read_text().splitlines())
        live = calibrate.load("runs/calibrate/calibrators.json")[1].predict(biased[0], prev[0])
        assert [float(second[f"p_{action}"]) for action in "abcd"] == pytest.approx(live)
        assert live == pytest.approx(p[0], abs=0.05)
        assert (second["'=note"], first["'=note"], float(first["raw_p_a"])) == ("'@x", "-1.5", prev[0, 0])
        assert "would be overwritten" in cli(f"calibrate applied/calibrated.csv {apply}", 2)

    @pytest.mark.parametrize("kind", ["paper", "tuned"])
    @settings(max_examples=3)
    @given(seed=st.integers(0, 1000), has_rounds=st.booleans())
    def test_the_order_of_rows_and_columns_changes_no_result(self, kind, seed, has_rounds):
        rng = np.random.default_rng(seed)
        (first, second, _), y = live_conversation(120, seed)
        write_log("log.csv", [first.round(2), second.round(2)] if has_rounds else [first.round(2)], y)  # with ties
        log = pd.read_csv("log.csv").iloc[:, 0 if has_rounds else 2 :]
        found = []
        for table in log, log.iloc[rng.permutation(len(log)), rng.permutation(log.shape[1])]:
            table.to_csv("log.csv", index=False)
            new = Path(tempfile.mkdtemp(dir="."))
            results = own_data.run(own_data.Settings("log.csv", folds=2, calibrator=kind), new)
            last = calibrate.load(new / "calibrators.json")[-1]
            assert last.actions == [column[2:] for column in table.columns if column.startswith("p_")]
            order = ["abcd".index(action) for action in last.actions]
            forecast = last.predict(second[:, order], first[:, order] if has_rounds else None)[:, np.argsort(order)]
            found.append(([results[key] for key in ("rows", "bias", "differences", "passed_on")], forecast))
        assert found[0][0] == found[1][0]
        assert found[0][1] == pytest.approx(found[1][1], abs=1e-6)

    def test_every_weight_of_the_tuned_calibrator_follows_the_order_of_the_columns(self, cli):
        p, y = honest_rows(0, 3000)
        write_log("log.csv", [p[:, [1, 0, 2, 3]] * [3, 1, 1, 1] / (1 + 2 * p[:, [1]])], y, columns=[2, 0, 3, 1])
        cli("calibrate log.csv --folds 2")  # only the network can undo that swap, and the intercepts that factor
        log = transcripts.read("log.csv")
        assert log_loss(calibrate.load(DEPLOY)[0].predict(log.p), log.label) < log_loss(p, y) + 0.02

    @pytest.mark.parametrize("header", ["p_a,p_b", "p_b,p_a"])
    def test_a_tie_shares_its_credit(self, cli, header):
        Path("log.csv").write_text(f"label,{header}\n" + "".join(f"{label},0.5,0.5\n" for label in "abbb"))
        cli("calibrate log.csv --folds 2")
        assert curve("runs/calibrate", "accuracy", calibrate="none") == [0.5]

    def test_the_rounds_with_too_few_groups_take_one_line(self, cli):
        lines = [[i, k, "ab"[i % 2], 0.6, 0.4] for i in range(40) for k in range(1, {0: 6, 1: 4}.get(i, 3))]
        transcripts.write("log.csv", HEADER[:5], lines)
        out = cli("calibrate log.csv --folds 2")
        assert re.findall(r"^Round (\d+):", out, re.MULTILINE) == ["1", "2"]
        assert re.search("Too few .* rounds 3, 4, 5", out)
        assert len(calibrate.load("runs/calibrate/calibrators.json")) == 3

    @pytest.mark.parametrize("flags", ["", "--group question"])
    def test_copies_of_a_question_are_not_new_evidence(self, cli, flags):
        p, _, y = bayes_forecasts(60)
        lines = [[f"q{i}", j, "abcd"[y[i]], *p[i]] for i in range(60) for j in "uvwxyz"]
        transcripts.write("log.csv", ["Question", "Model", *HEADER[2:]], lines)
        out = cli(f"calibrate log.csv --folds 2 {flags}")
        assert "360 labelled rows, in 60 independent groups" in out
        assert "better" not in out

    def test_bad_rows_are_counted_and_can_be_skipped(self, cli):
        good = "".join(f"{i},1,yes,0.7,0.3\n" for i in range(5))
        bad = "x,1,no,,\nx,2,no,0.5,0.5\ny,1,no,0.2,0.2\n"
        Path("log.csv").write_text(f"conversation,round,label,p_yes,p_no\n{good}{bad}")
        assert re.search("log.csv: 2 of 8 .* --skip-bad-rows", cli("calibrate log.csv", 2))
        assert "Skipped 2 bad rows, and 1 later" in cli("calibrate log.csv --skip-bad-rows --folds 2")

    @pytest.mark.parametrize("flag", ["--folds 3", "--calibrator paper", "--extend deploy.json"])
    def test_a_flag_for_fitting_is_refused_with_apply(self, cli, flag):
        assert "without --apply" in cli(f"calibrate log.csv --apply c.json {flag}", 2)


class TestVerdicts:
    def test_a_repair_is_not_deployed_while_harm_is_merely_unproven(self, cli):
        p, y = honest_rows(2)
        write_log("log.csv", [p], y)
        assert "Safe" not in cli("calibrate log.csv --calibrator paper")
        fresh, _ = honest_rows(3)
        assert calibrate.load(DEPLOY)[0].predict(fresh) == pytest.approx(fresh, abs=1e-9)

    def test_a_lucky_log_without_an_error_is_no_evidence(self, cli):
        write_log("log.csv", [np.tile([0.97, 0.01, 0.01, 0.01], (50, 1))], [0] * 50)  # as one in five honest logs is
        assert "Safe" not in cli("calibrate log.csv --calibrator paper --folds 2")

    def test_rounds_that_were_found_worse_pass_reports_on(self, cli):
        p, y = dirichlet_forecasts(150, 10)
        lines = [[i, k, y[i], *p[i]] for i in range(150) for k in (1, 2)]
        transcripts.write("log.csv", HEADER[:3] + [f"p_{i}" for i in range(10)], lines)
        out = cli("calibrate log.csv --calibrator paper --folds 2")
        assert "worse" in out
        assert "Safe" not in out
        p[0] = np.eye(10)[0]
        assert calibrate.load(DEPLOY)[0].predict(p) == pytest.approx(p, abs=1e-9)
        assert calibrate.load("runs/calibrate/calibrators.json")[1].predict(p, p[::-1]) == pytest.approx(p, abs=1e-9)

    def test_few_groups_get_one_verdict(self, cli):
        p, y = honest_rows(0)
        transcripts.write("log.csv", ["group", *HEADER[2:]], [[i % 5, "abcd"[y[i]], *p[i]] for i in range(400)])
        out = cli("calibrate log.csv --calibrator paper --folds 2")
        assert re.findall("(?i)too few.*groups|too few|worse|better|safe|needs a repair", out) == [
            "Too few labelled groups"
        ]

    def words(self, p, y, prev=None):
        [[line]] = own_data.bias_lines([own_data.bias(p, y, prev, np.arange(len(y)))])
        return line

    @pytest.mark.parametrize(
        "c, anchoring, words",
        [
            (0.3, 0.5, "underconfident; λ = 0.5.* more than"),
            (0.6, -0.2, "underconfident; λ = -0.[12].* less than"),
            (1, 0, "not clearly over- or underconfident; .* no clear anchoring"),
            (2, 0.3, "does not fit"),  # clipping would turn the sign of λ
        ],
    )
    def test_the_bias_in_words(self, c, anchoring, words):
        p, prev, y = bayes_forecasts(3000)
        assert re.search(words, self.words(collabgap.bias(c, anchoring)(p, prev), y, prev))

    def test_clipped_reports_give_a_lower_bound(self):
        p, y = honest_rows(0)
        assert "overconfident, by this much or more" in self.words(collabgap.bias(2)(p, None), y)

    def test_no_anchoring_is_stated_of_a_speaker_that_heard_biased_messages(self, cli):
        out = cli(f"calibrate {shlex.quote(str(SAMPLE))} --folds 2 --calibrator paper")
        first, second = re.findall("Bias: .*", out)
        assert re.search("c = 0.30.*underconfident", first)
        assert "heard biased messages" in second
        assert "λ" not in out

    @pytest.mark.parametrize("n", [300, 2000])
    def test_no_anchoring_is_stated_where_the_formula_does_not_fit(self, n):
        for seed in range(10):
            rng = np.random.default_rng(seed)
            y = rng.integers(3, size=n)
            a, b = np.eye(3)[y] + rng.normal(size=(2, n, 3))
            words = self.words(0.9 * softmax(3 * (a + b)) + 0.1 * softmax(a), y, softmax(a))
            assert "than it should" not in words
            assert "does not fit" in words or n < 2000


class TestDeploying:
    def test_the_loop_ends_better_than_raw_and_then_needs_no_repair(self, cli):
        def final_loss(calibrators):
            sent, y = live_conversation(5000, 99, calibrators)
            return log_loss(sent[-1], y)

        write_log("raw.csv", *live_conversation(500, 0))
        out = cli("calibrate raw.csv --folds 2")
        assert "do not deploy" in out
        from_one_log = calibrate.load("runs/calibrate/calibrators.json")
        for deployed in 1, 2:
            calibrators = calibrate.load(DEPLOY)
            assert len(calibrators) == deployed
            write_log("NEW.csv", *live_conversation(500, deployed, calibrators))
            out = cli(re.search(r"python train.py (calibrate NEW.csv .*)", out)[1] + " --folds 2")
        assert "nothing more to fit" in out
        looped = calibrate.load(DEPLOY)
        assert len(looped) == 3
        assert final_loss(looped) < min(final_loss([]), final_loss(from_one_log)) - 0.1

        write_log("healthy.csv", *live_conversation(300, 3, looped))
        out = cli("calibrate healthy.csv --folds 2")
        assert "No round needs a repair" in out
        assert not re.search("worse|do not deploy", out)
        assert len(calibrate.load(DEPLOY)) == 3

    def test_a_calibrated_log_is_not_calibrated_twice_and_leaves_its_calibrator_deployed(self, cli):
        p, y = honest_rows(0)
        write_log("raw.csv", [collabgap.bias(0.3)(p, None)], y)
        assert "Safe to deploy" in cli("calibrate raw.csv --folds 2")
        deployed = DEPLOY.read_bytes()
        p, y = honest_rows(1)
        write_log("sent.csv", [calibrate.load(DEPLOY)[0].predict(collabgap.bias(0.3)(p, None))], y)
        assert "calibrated already" in cli(f"calibrate sent.csv --apply {DEPLOY.as_posix()}", 2)
        assert "No round needs a repair" in cli("calibrate sent.csv --folds 2")
        assert DEPLOY.read_bytes() == deployed

    def test_extending_on_the_wrong_log_or_file_is_refused(self, cli):
        write_log("raw.csv", *live_conversation(200, 0))
        cli("calibrate raw.csv --folds 2")
        before = contents("runs/calibrate")
        extend = f"--extend {DEPLOY.as_posix()}"
        write_log("again.csv", *live_conversation(200, 1))
        assert "has no round 4" in cli("calibrate again.csv --extend runs/calibrate/calibrators.json", 2)
        assert "looks uncalibrated" in cli(f"calibrate again.csv {extend}", 2)
        pd.read_csv("raw.csv").iloc[::-1, ::-1].to_json("exported.jsonl", orient="records", lines=True)
        assert "fitted on exported.jsonl already" in cli(f"calibrate exported.jsonl {extend}", 2)
        write_log("short.csv", *live_conversation(20, 1, calibrate.load(DEPLOY)))
        assert "30 or more groups" in cli(f"calibrate short.csv {extend}", 2)
        assert "raw.csv is not a readable calibrator" in cli("calibrate again.csv --extend raw.csv", 2)
        assert contents("runs/calibrate") == before

    def test_no_sequence_of_commands_takes_a_deployment_backwards(self, monkeypatch):
        monkeypatch.setattr(printing, "can_draw", lambda: False)
        DEPLOY.parent.mkdir(parents=True)
        rng = random.Random(0)
        logs = []
        after = []
        for step in range(12):
            before = after
            if not logs or rng.random() < 0.6:
                logs.append(live_conversation(80, step, calibrate.load(DEPLOY) if step else []))
            write_log("log.csv", *rng.choice([logs[-1], logs[-1], rng.choice(logs)]), rng.sample(range(4), 4))
            file = str(rng.choice([DEPLOY, DEPLOY, *sorted(DEPLOY.parent.glob("old/*/deploy.json"))[-1:]]))
            extend = ["--folds", "2", "--extend", file]
            flags = rng.choice([["--folds", "2"], extend, extend, ["--apply", file]]) if step else ["--folds", "2"]
            saved = set(contents(DEPLOY.parent).values())
            train.main(["calibrate", "log.csv", *flags])

            after = json.loads(DEPLOY.read_text())["calibrators"]
            assert saved <= {path.read_bytes() for path in DEPLOY.parent.rglob("*.*") if path.is_file()}
            assert len(before) <= len(after) <= len(before) + 1
            assert all(entry["actions"] == after[0]["actions"] for entry in after)
            assert len({entry["source"] for entry in after}) == len(after)
            if len(before) > 1:
                assert after[: len(before)] == before
            if "--apply" in flags:
                assert after == before
        assert len(after) > 1

    def test_a_log_in_another_order_extends_to_the_same_calibrator(self, cli):
        write_log("raw.csv", *live_conversation(100, 0))
        cli("calibrate raw.csv --folds 2")
        live = live_conversation(100, 1, calibrate.load(DEPLOY))
        for out, columns in ("same", [0, 1, 2, 3]), ("other", [2, 0, 3, 1]):
            write_log("live.csv", *live, columns)
            assert "better" in cli(f"calibrate live.csv --folds 2 --extend {DEPLOY.as_posix()} --out {out}")
        assert Path("other/deploy.json").read_text() == Path("same/deploy.json").read_text()

    def test_the_same_command_finishes_an_interrupted_extension(self, cli, monkeypatch):
        write_log("raw.csv", *live_conversation(100, 0))
        cli("calibrate raw.csv --folds 2")
        write_log("live.csv", *live_conversation(100, 1, calibrate.load(DEPLOY)))
        line = f"calibrate live.csv --folds 2 --extend {DEPLOY.as_posix()}"
        replace = Path.replace

        def interrupted(path, target):
            replace(path, target)
            if path.name == "deploy.json":
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", interrupted)
            cli(line, 130)
        deployed = DEPLOY.read_bytes()
        assert "To fit round 3" in cli(line)
        assert DEPLOY.read_bytes() == deployed
        assert runs.load("runs/calibrate")["deployable"] == 2

    def test_nothing_of_an_earlier_run_is_lost(self, cli):
        DEPLOY.parent.mkdir(parents=True)
        for seed in 0, 1:
            before = set(contents("runs/calibrate").values())
            sent, y = live_conversation(100, seed)
            write_log("log.csv", sent[:1], y)
            cli("calibrate log.csv --folds 2")
        assert before <= {path.read_bytes() for path in Path("runs").rglob("*.*") if path.is_file()}
        assert DEPLOY.read_bytes() not in before


class TestApplying:
    @pytest.fixture(autouse=True)
    def calibrator(self, scratch):
        p, y = dirichlet_forecasts(50, 2)
        calibrator = calibrate.Calibrator(actions=["yes", "no"]).fit(p, np.array(["yes", "no"])[y])
        calibrate.save("c.json", [calibrator])
        return calibrator

    def test_a_copy_keeps_earlier_raw_numbers_and_leaves_out_bad_rows(self, cli, calibrator):
        Path("log.csv").write_text("p_no,p_yes,raw_p_no,raw_p_yes\n0.3,0.7,1,0\n,,1,0\n0.9,0.1\n")
        cli("calibrate log.csv --apply c.json --skip-bad-rows")
        copy = pd.read_csv("runs/calibrate/calibrated.csv")
        assert list(copy.columns) == ["p_no", "p_yes", "raw_p_no", "raw_p_yes", "raw_raw_p_no", "raw_raw_p_yes"]
        assert copy["raw_raw_p_yes"].tolist() == [0.7, 0.1]
        assert copy["p_yes"].tolist() == pytest.approx(calibrator.predict([[0.7, 0.3], [0.1, 0.9]])[:, 0])

    def test_a_copy_in_json_lines(self, cli, calibrator):
        Path("log.txt").write_text('{"p_1": 1, "p_0": 0}\n{"p_1": "0.7", "p_0": 0.3, "view": [1, null]}')
        cli("calibrate log.txt --apply c.json")
        last = json.loads(Path("runs/calibrate/calibrated.jsonl").read_text().splitlines()[1])
        assert last["p_1"] == pytest.approx(calibrator.predict([0.7, 0.3])[0])
        assert (last["raw_p_1"], last["view"]) == ("0.7", [1, None])

    @posix_only
    def test_inputs_can_come_through_pipes(self, cli):
        text = "label,p_yes,p_no\n" + "yes,0.7,0.3\nno,0.4,0.6\n" * 2
        with piped(text) as log:
            assert "4 labelled rows" in cli(f"calibrate {log} --folds 2")
        with piped(text) as log, piped(DEPLOY.read_text()) as stored:
            cli(f"calibrate {log} --apply {stored}")
        assert len(transcripts.read("runs/calibrate/calibrated.csv").p) == 4
        assert runs.load("runs/calibrate")["config"]["file_sha256"] == hashlib.sha256(text.encode()).hexdigest()

    @pytest.mark.parametrize("actions", [None, [0, 1, 2]])
    def test_a_calibrator_without_names_takes_numbered_columns_only(self, cli, actions):
        calibrator = calibrate.Calibrator(actions=actions).fit(*dirichlet_forecasts(20, 3))
        calibrate.save("c.json", [calibrator])
        for header in "p_a,p_b,p_c", "p_0,p_1":
            Path("log.csv").write_text(f"{header}\n0.7,0.3{',0' * (header.count(',') - 1)}\n")
            assert "c.json needs the columns p_0, p_1, p_2" in cli("calibrate log.csv --apply c.json", 2)
        Path("log.csv").write_text("p_2,p_0,p_1\n0,0.7,0.3\n")
        cli("calibrate log.csv --apply c.json")
        copy = pd.read_csv("runs/calibrate/calibrated.csv")
        assert copy.loc[0, ["p_0", "p_1", "p_2"]].tolist() == pytest.approx(calibrator.predict([0.7, 0.3, 0]))
