"""Transcript files and the calibrate command."""

import csv
import hashlib
import json
import os
import re
import shutil
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import calibrate
import collabgap
from experiments import bias_tests, log_files, log_report, log_scores, own_data, runs, transcripts
from experiments.settings import InputError
from tests.support import ROOT, bayes_forecasts, contents, curve, dirichlet_forecasts, posix_only

SAMPLE = ROOT / "examples/conversations.csv"
DEPLOY = "runs/calibrate/deploy.json"
CLEAN = "conversation,round,label,p_yes,p_no\na,1,yes,0.7,0.3\na,2,yes,0.93,0.07\nb,1,no,0.5,0.5\n"
JSON_LINES = "\n".join(json.dumps(row) for row in csv.DictReader(CLEAN.splitlines()))


def read(text, **options):
    Path("t.csv").write_text(text, "utf-8", newline="")
    return transcripts.read("t.csv", **options)


def read_labels(header, labels, **options):
    """The labels as positions, in the file's order."""
    zeros = ",0" * header.count(",")
    log = read(f"label,{header}\n" + "".join(f"{label},1{zeros}\n" for label in labels), **options)
    return log.label[log.line.argsort()].tolist()


class TestReading:
    @pytest.mark.parametrize(
        "text",
        [
            "\ufeff" + CLEAN.replace("\n", "\r\n"),
            CLEAN.replace(",", ";").replace(".", ","),
            "sep=\t\n" + CLEAN.replace(",", "\t"),
            CLEAN.upper().replace(",", " , "),
            "My runs, March\n\n" + CLEAN.replace("\nb", "\n\n,,,,\nb"),
            CLEAN.replace("\n", ",,\n"),
            "conversation,round,label,p_yes,p_no\nb,1,no,50,50\na,2,yes,93%,7 %\na,1.0,yes,0.693,0.297\n",
            CLEAN.replace("0.7,0.3", "0.63,0.27").replace("0.5,0.5", "55,55"),  # sums at both ends of the tolerance
            CLEAN.replace("p_no", "p_no,raw_p_yes,raw_p_no").replace("0.3", "0.3,1,0"),
            CLEAN.replace("p_no", "p_no,group").replace("0.3", '0.3,"a, b\nc, ""d"""'),
            CLEAN.replace("0.7", "０．７"),
            CLEAN.replace("b,1", "\ufeffConversation,round,label,p_yes,p_no\nb,1"),
            JSON_LINES,
            f'Runs on a 13" laptop\n{JSON_LINES}',
        ],
    )
    def test_files_as_people_save_them(self, text):
        log = read(text)
        assert log.actions == ["yes", "no"]
        assert log.label.tolist() == [0, 0, 1]
        assert log.round.tolist() == [1, 2, 1]
        assert log.p == pytest.approx(np.array([[0.7, 0.3], [0.93, 0.07], [0.5, 0.5]]), abs=1e-14)

    @pytest.mark.parametrize(
        "old, new, message",
        [
            ("2,yes", "2," + "maybe" * 1000, "'maybe.* line 3"),
            ("0.93,0.07", "1.07,-0.07", "line 3, column p_no: '-0.07'"),
            ("0.93,", ",", "line 3, column p_yes"),
            ("0.93", "nan", "line 3, column p_yes"),
            ("0.93", "0.82", "line 3.* 89%"),
            ("a,2", "a,1", "line 3, column round"),
            ("a,2", "a,3", "line 3, column round"),
            ("a,2", "a,two", "line 3, column round"),
            ("0.93,0.07", "0,93,0,07", "line 3.* more cells"),
            ("b,1,no", "NA,1,no", "line 4, column conversation"),
            ("b,1", "conversation,round,label,p_no,p_yes\nb,1", "line 4 .* header"),
            (CLEAN, '[{"p_yes": 0.7, "p_no": 0.3}]', "JSON Lines"),
            ("p_no", "P_yes", "p_yes .* twice"),
            ("round", "turn", "conversation and round"),
            ("p_yes,p_no", "yes,no", "p_<action>"),
            (CLEAN, '{"yes": 0.7, "no": 0.3}', "p_<action>"),
            (CLEAN, "", "p_<action>"),
            (CLEAN, 'yes,no,reply\n0.7,0.3,"So:\n{""yes"": 0.7}"\n', "p_<action>"),
            (CLEAN, 'yes;no;reply\n0.7;0.3;"So:\n[\n0.7]"\n', "p_<action>"),
        ],
        ids=lambda text: text[:30],
    )
    def test_a_bad_transcript_is_refused_with_its_place(self, old, new, message):
        with pytest.raises(InputError, match=message) as error:
            read(CLEAN.replace(old, new))
        assert len(str(error.value)) < 300

    @pytest.mark.parametrize("last", ["", ',said "yes"', ',a gap of 5"'])
    def test_a_stray_quote_does_not_swallow_rows(self, last):
        rows = ["yes,0.7,0.3"] * 400
        rows[99] += ',"unsure'
        with pytest.raises(InputError, match="line 101: .*quote"):
            read("label,p_yes,p_no,note\n" + "\n".join(rows) + last, group="none", skip_bad_rows=True)

    @pytest.mark.parametrize("reply", ["0.7,0.3\n0.6,0.4", "So:\n1,2,3,4,5,6\n7,8,9,10,11,12\nDone", '""1"",0\n0,1\n'])
    @pytest.mark.parametrize(
        "header, row",
        [
            ("p_a,p_b,reply", "0.7,0.3,@"),
            ("label,p_a,p_b,reply", "a,0.7,0.3,@"),
            ("reply,p_a,p_b,label", "@,0.7,0.3,a"),
        ],
    )
    def test_a_quoted_cell_may_hold_lines_of_numbers(self, header, row, reply):
        row = row.replace("@", f'"{reply}"')
        assert read(f"{header}\n{row}\n{row}\n", group="none").p.tolist() == [[0.7, 0.3]] * 2

    def test_the_unused_columns_take_no_memory(self, cli):
        Path("log.csv").write_text("label,p_0,p_1,reply\n" + f"0,0.7,0.3,{'word ' * 4000}\n" * 500)  # 10 MB
        calibrate.save("c.json", [calibrate.MLP().fit([[0.7, 0.3]], [0])])
        tracemalloc.start()
        cli("calibrate log.csv --apply c.json --group none")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 3_000_000 < Path("runs/calibrate/calibrated.csv").stat().st_size

    def test_a_log_past_the_limit_is_refused_before_it_is_parsed(self, monkeypatch):
        monkeypatch.setattr(log_files, "MAX_ROWS", 3)
        assert len(read("p_a,p_b,reply\n" + '1,0,"one\ntwo"\n' * 3, group="none").p) == 3
        with pytest.raises(InputError, match="over 3 rows"):
            read("no header\n" * 5)

    def test_rounds_from_0_cannot_be_skipped(self):
        with pytest.raises(InputError, match="from 1"):
            read(CLEAN.replace("a,1", "a,0").replace("a,2", "a,1"), skip_bad_rows=True)

    def test_a_bad_row_takes_its_conversation(self, cli):
        Path("log.csv").write_text(CLEAN + "c,1,no,0.2,0.8\nc,2,no,,\nc,3,no,0.1,0.9\nd,1,no,1,0\nd,1,no,0,1\n")
        assert re.search("2 of 8 .* line 6.* --skip-bad-rows", cli("calibrate log.csv", 2))
        assert transcripts.read("log.csv", skip_bad_rows=True).line.tolist() == [2, 3, 4]
        assert re.search("2 bad rows.* 3 other", cli("calibrate log.csv --skip-bad-rows"))

    @pytest.mark.parametrize("broken", ["{}", '{"conversation": "c", "rou'])
    def test_a_broken_json_line_can_be_skipped_wherever_it_is(self, broken):
        assert read(f"{broken}\n{JSON_LINES}\n{broken}", skip_bad_rows=True).line.tolist() == [2, 3, 4]

    def test_the_order_of_the_rows_makes_no_difference(self):
        for header, *rows in SAMPLE.read_text().splitlines(), ["label,p_a,p_b", "a,1,0", "b,1,0", "a,0,1"]:
            first = read("\n".join([header, *rows]))
            second = read("\n".join([header, *reversed(rows)]))
            for name in "p", "label", "group":
                assert np.array_equal(getattr(first, name), getattr(second, name))

    def test_tiny_probabilities_are_kept(self):
        assert read("p_a,p_b\n1,1e-40\n").p.tolist() == [[1, 1e-40]]

    @pytest.mark.parametrize("columns, cells", [("p_value", "0.05"), ("p_value", "0.6"), ("p_x, p_y", "0.03,0.04")])
    def test_a_column_that_is_no_action_is_refused(self, columns, cells):
        with pytest.raises(InputError, match=f"without {columns}"):
            read(f"label,p_a,p_b,{columns}\na,0.7,0.3,{cells}\nb,0.2,0.8,{cells}\n", skip_bad_rows=True)

    def test_an_action_that_is_never_correct_is_kept(self):
        assert read("label,p_a,p_b,p_c\na,0.7,0.29,0.01\nb,0,1,1e-9\n").actions == ["a", "b", "c"]

    def test_csv_holds_no_formula(self):
        log_files.write("t.csv", ["=note", "number", "sum"], [["@x", "-1.5", " -1+2"]])
        assert Path("t.csv").read_text().splitlines() == ["'=note,number,sum", "'@x,-1.5,' -1+2"]


class TestLabels:
    @pytest.mark.parametrize(
        "header, labels, positions",
        [
            ("p_Yes,p_no", "yes NO", [0, 1]),
            ("p_1,p_0", "0 1.0", [1, 0]),
            ("p_+,p_-", "'- +", [1, 0]),
            ("p_a,p_b", "NA NaN null #N/A b", [-1, -1, -1, -1, 1]),
            ("p_na,p_none", "NA None nan", [0, 1, -1]),
        ],
    )
    def test_a_label_is_an_actions_name(self, header, labels, positions):
        assert read_labels(header, labels.split()) == positions

    @pytest.mark.parametrize(
        "header, labels",
        [
            ("p_negative,p_neutral,p_positive", [0, 1, 2]),
            ("p_positive,p_negative", [0, 1]),
            ("p_yes,p_no", ["yes", "no", "y"] * 50),
            ("p_1,p_2,p_3", [1, 2] * 100 + [0, 0]),  # rare, but they are positions
        ],
    )
    def test_other_names_cannot_be_skipped(self, header, labels):
        with pytest.raises(InputError, match="(?i)rename"):
            read_labels(header, labels, skip_bad_rows=True)

    def test_labels_for_no_action_are_to_be_left_empty(self):
        with pytest.raises(InputError, match="'tie' on line 11.* leave the label empty"):
            read_labels("p_yes,p_no", (["yes", "no", "no"] * 3 + ["tie"]) * 10)

    def test_a_rare_typing_error_can_be_skipped(self):
        labels = ["yes", "no"] * 50 + ["yse"]
        with pytest.raises(InputError, match="line 102.* --skip-bad-rows"):
            read_labels("p_yes,p_no", labels)
        assert read_labels("p_yes,p_no", labels, skip_bad_rows=True) == [0, 1] * 50


class TestGroups:
    QUESTIONS = "conversation,round,p_yes,p_no,Question\na,1,1,0,q\na,2,1,0,\nb,1,1,0,\nc,1,1,0,q\nd,1,1,0,\n"

    def test_a_column_or_the_flag_names_them(self):
        assert read(self.QUESTIONS.replace("Question", "Group")).group.tolist() == [0, 0, 1, 0, 2]
        assert read(self.QUESTIONS, group="question").group.tolist() == [0, 0, 1, 0, 2]
        assert read(self.QUESTIONS, group="none").group.tolist() == [0, 0, 1, 2, 3]
        with pytest.raises(InputError, match="person.* Question"):
            read(self.QUESTIONS, group="person")

    @pytest.mark.parametrize("header", ["p_a,p_b,id,turn", "p_a,p_b,id,turn,group"])
    def test_other_columns_are_refused_until_the_groups_are_named(self, header):
        with pytest.raises(InputError, match="id, turn.* rename .* conversation and round.* --group none"):
            read(f"{header}\n1,0,a,1\n1,0,a,2\n")

    def test_numbered_samples_of_a_question_are_first_rounds(self):
        rows = "".join(f"q{i},{sample},0.5,0.5\n" for i in range(40) for sample in range(3))
        log = read(f"question,sample,p_a,p_b\n{rows}", group="question")
        assert log.round.tolist() == [1] * 120
        assert np.bincount(log.group).tolist() == [3] * 40

    def test_letter_case_and_the_spelling_of_accents_split_no_group(self):
        assert read("p_a,p_b,group\n1,0,Zürich\n1,0,ZU\u0308RICH\n").group.tolist() == [0, 0]

    def test_a_conversation_has_one_group(self):
        with pytest.raises(InputError, match="line 2, column group"):
            read("conversation,round,p_yes,p_no,group\na,1,1,0,alice\na,2,1,0,bob\n")

    def test_copies_of_a_question_are_not_new_evidence(self, cli):
        p, _, y = bayes_forecasts(60)
        rows = [[f"q{i}", "abcd"[y[i]], *p[i]] for i in range(60) for _ in range(15)]
        rows[0][1] = "abcd"[y[0] - 1]  # one label is mistyped
        log_files.write("log.csv", ["question", "label", "p_a", "p_b", "p_c", "p_d"], rows)
        assert "--group" in cli("calibrate log.csv", 2)
        cli("calibrate log.csv --folds 2 --group question")
        assert curve("runs/calibrate", "groups", calibrate="none") == [60]
        assert runs.load("runs/calibrate")["passed_on"] == [1]


def write_log(path, messages, y, order="abcd"):
    """`messages` has the actions a, b, c and d. The file has their columns in `order`."""
    columns = ["abcd".index(action) for action in order]
    rows = [[i, k, "abcd"[y[i]], *p[columns]] for k, sent in enumerate(messages, 1) for i, p in enumerate(sent)]
    log_files.write(path, ["conversation", "round", "label", *(f"p_{action}" for action in order)], rows)


def live_conversation(n, seed, calibrators=()):
    """Three rounds of timid speakers, who multiply their own evidence into what they hear. Returns what was sent."""
    rng = np.random.default_rng(seed)
    y = rng.integers(4, size=n)
    sent = []
    previous = None
    for k in range(3):
        belief = np.exp(np.eye(4)[y] + rng.normal(size=(n, 4)))
        if previous is not None:
            belief *= previous
        message = collabgap.bias(0.3)(belief / belief.sum(1, keepdims=True), previous)
        if k < len(calibrators):
            message = calibrators[k].predict(message, previous)
        sent.append(message)
        previous = message
    return sent, y


def log_loss(p, y):
    return collabgap.scores(p, y)["log_loss"].mean()


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def passed_on():
    return runs.load("runs/calibrate")["passed_on"]


class TestVerdicts:
    def test_an_honest_round_is_passed_on_and_an_anchored_reply_is_repaired(self, cli):
        p, prev, y = bayes_forecasts(250)
        biased = collabgap.bias(0.3, 0.5)(p, prev)
        write_log("log.csv", [prev, biased], y, order="cadb")
        assert re.search("conv − self .*better", cli("calibrate log.csv --folds 2"))
        bias = runs.load("runs/calibrate")["bias"][1]
        assert (bias["confidence"], bias["anchoring"]) == pytest.approx((0.3, 0.5), abs=0.1)
        first, second = calibrate.load(DEPLOY)  # round 1 needs no repair, so round 2 hears the same live
        assert first.actions == second.actions == list("cadb")
        assert first.predict(prev) == pytest.approx(prev, abs=1e-9)
        order = [2, 0, 3, 1]
        assert abs(second.predict(biased[:, order], prev[:, order]) - p[:, order]).mean() < 0.05

    @pytest.mark.parametrize("events, is_repaired", [(58, True), (240, False)])  # of 265 ± 16
    def test_a_small_loss_is_repaired_if_a_large_share_of_it_is_bias(self, events, is_repaired):
        p = np.tile([265 / 40_000, 1 - 265 / 40_000], (40_000, 1))
        y = np.repeat([0, 1], [events, 40_000 - events])
        data = log_scores.Examples(p, y, None, groups=np.arange(40_000), rows=np.arange(40_000))
        forecast = own_data.cross_validated(own_data.Settings(folds=2), data)
        assert log_scores.is_gain(log_scores.difference(data, forecast, p)) == is_repaired

    def test_a_calibrator_that_does_harm_is_not_deployed(self, cli):
        p, y = dirichlet_forecasts(100, 4)
        write_log("log.csv", [p], y)
        assert "Safe" not in cli("calibrate log.csv --calibrator paper --folds 2")
        p[0] = [1, 0, 0, 0]
        assert calibrate.load(DEPLOY)[0].predict(p) == pytest.approx(p, abs=1e-9)

    def test_a_lucky_log_without_an_error_is_no_evidence(self, cli):
        write_log("log.csv", [np.tile([0.97, 0.01, 0.01, 0.01], (50, 1))], [0] * 50)  # as one in five honest logs is
        cli("calibrate log.csv --calibrator paper --folds 2")
        assert passed_on() == [1]

    @pytest.mark.parametrize("independent_rows, is_repaired", [(4000, True), (40, False)])
    def test_the_evidence_is_that_of_the_independent_rows(self, cli, independent_rows, is_repaired):
        rng = np.random.default_rng(0)
        logit = rng.normal(0, 1.5, independent_rows)
        labels = np.where(rng.random(independent_rows) < 1 / (1 + np.exp(-logit)), "yes", "no")
        p = 1 / (1 + np.exp(-2 * logit))
        which = np.arange(4000) * independent_rows // 4000
        rows = [[row // 100, labels[i], p[i], 1 - p[i]] for row, i in enumerate(which)]
        log_files.write("log.csv", ["group", "label", "p_yes", "p_no"], rows)
        assert cli("calibrate log.csv --folds 2").startswith("Calibration helps") == is_repaired

    def test_rows_that_share_their_label_count_as_one_event_however_their_reports_vary(self):
        p = np.random.default_rng(0).uniform(0.96, 0.98, 4000)  # all 40 questions come out right, by luck
        p = np.column_stack([p, 1 - p])
        data = log_scores.Examples(p, np.zeros(4000, int), None, np.arange(4000) // 100, np.arange(4000))
        change = log_scores.difference(data, np.tile([1.0, 0], (4000, 1)), p)
        assert change["log_loss_ci"][1] < 0
        assert not change["clear"]
        assert log_report.verdict(change) == "a real but small gain"

    def test_overconfidence_is_given_as_two_shares_and_zeros_are_counted(self, cli):
        rows = [["right" if i % 20 < 7 else "wrong", p, 1 - p] for i, p in enumerate([0.7, 1.0] * 100)]
        log_files.write("log.csv", ["label", "p_right", "p_wrong"], rows)
        out = cli("calibrate log.csv --folds 2")
        assert re.search("85% .* 35%.* overconfident", out)
        assert "In 70 rows" in out
        assert "c = -" not in out

    def test_few_groups_are_not_judged(self, cli):
        sent, y = live_conversation(29, 0)
        write_log("log.csv", sent[:1], y)
        out = cli("calibrate log.csv --folds 2")
        assert re.findall("Too few|worse|better|Safe|help", out) == ["Too few"]
        assert passed_on() == [1]

    def test_without_a_round_column_the_verdict_covers_first_messages_alone(self, cli):
        write_log("log.csv", *live_conversation(60, 0))
        Path("log.csv").write_text(Path("log.csv").read_text().replace("conversation,round", "conversation_id,turn"))
        out = cli("calibrate log.csv --group conversation_id --folds 2")
        assert "for first messages alone" in out
        assert not re.search("every round|nothing more", out)

    def test_a_tie_shares_its_credit(self, cli):
        Path("log.csv").write_text("label,p_a,p_b\n" + "".join(f"{label},0.5,0.5\n" for label in "abbb"))
        cli("calibrate log.csv --folds 2")
        assert curve("runs/calibrate", "accuracy", calibrate="none") == [0.5]


def bias_in_words(p, y, prev=None):
    [line] = bias_tests.in_words([bias_tests.estimate(p, y, prev, np.arange(len(y)))])
    return line


class TestBias:
    @pytest.mark.parametrize(
        "c, anchoring, words",
        [
            (0.3, 0.5, "underconfident.* λ = 0.5.* more"),
            (0.6, -0.2, "underconfident.* λ = -0.[12].* less"),
            (1, 0, "not clearly .* no clear"),
            (2, 0.3, "does not fit"),  # clipping would turn the sign of λ
        ],
    )
    def test_the_bias_in_words(self, c, anchoring, words):
        p, prev, y = bayes_forecasts(3000)
        assert re.search(words, bias_in_words(collabgap.bias(c, anchoring)(p, prev), y, prev))

    def test_clipped_reports_give_a_lower_bound(self):
        p, _, y = bayes_forecasts(1000)
        assert re.search("overconfident.* or more", bias_in_words(collabgap.bias(2)(p, None), y))

    def test_no_anchoring_is_stated_of_a_speaker_that_heard_biased_messages(self):
        log = transcripts.read(SAMPLE)
        first, second = log.p[log.round == 1], log.p[log.round == 2]
        y = log.label[log.round == 1]
        assert "c = 0.30" in bias_in_words(first, y)
        assert "heard biased" in bias_in_words(second, y, first)

    @pytest.mark.parametrize("n", [300, 2000])
    def test_no_anchoring_is_stated_where_the_formula_does_not_fit(self, n):
        for seed in range(10):
            rng = np.random.default_rng(seed)
            y = rng.integers(3, size=n)
            a, b = np.eye(3)[y] + rng.normal(size=(2, n, 3))
            words = bias_in_words(0.9 * softmax(3 * (a + b)) + 0.1 * softmax(a), y, softmax(a))
            assert "than it should" not in words
            assert "does not fit" in words or n < 2000


@pytest.fixture(scope="module")
def fitted_once(tmp_path_factory):
    """A folder with a raw log of three rounds, and its calibrators in runs/calibrate."""
    folder = tmp_path_factory.mktemp("fitted")
    out = folder / "runs/calibrate"
    out.mkdir(parents=True)
    write_log(folder / "raw.csv", *live_conversation(120, 0))
    own_data.run(own_data.Settings(str(folder / "raw.csv"), folds=2, out=str(out)), out)
    return folder


class TestDeploying:
    @pytest.fixture(autouse=True)
    def fitted(self, scratch, fitted_once):
        shutil.copytree(fitted_once, ".", dirs_exist_ok=True)

    def test_extending_round_by_round_beats_the_calibrators_of_one_log(self, cli):
        def final_loss(calibrators):
            sent, y = live_conversation(3000, 99, calibrators)
            return log_loss(sent[-1], y)

        from_one_log = calibrate.load("runs/calibrate/calibrators.json")
        write_log("NEW.csv", *live_conversation(120, 1, calibrate.load(DEPLOY)), order="cadb")
        out = cli(f"calibrate NEW.csv --extend {DEPLOY} --folds 2")
        assert "uncalibrated in round 2" in cli(f"calibrate NEW.csv --extend {DEPLOY}", 2)
        write_log("NEW.csv", *live_conversation(120, 2, calibrate.load(DEPLOY)))
        cli(re.search(r"python train.py (.*)", out)[1] + " --folds 2")
        extended = calibrate.load(DEPLOY)
        assert [calibrator.actions for calibrator in extended] == [list("abcd")] * 3
        assert final_loss(extended) < min(final_loss([]), final_loss(from_one_log)) - 0.1

    def test_extending_on_the_wrong_log_or_file_is_refused(self, cli):
        before = contents("runs/calibrate")
        sent, y = live_conversation(120, 1, calibrate.load(DEPLOY))
        write_log("unlabelled.csv", sent, y)
        Path("unlabelled.csv").write_text(re.sub(r"(?m)^(\d+,1),[abcd]", r"\1,", Path("unlabelled.csv").read_text()))
        assert "too few labels in round 1" in cli(f"calibrate unlabelled.csv --extend {DEPLOY}", 2)
        assert "no round 4" in cli("calibrate raw.csv --extend runs/calibrate/calibrators.json", 2)
        assert "uncalibrated" in cli(f"calibrate raw.csv --extend {DEPLOY}", 2)
        assert "calibrator file" in cli("calibrate raw.csv --extend raw.csv", 2)
        write_log("short.csv", *live_conversation(20, 1, calibrate.load(DEPLOY)))
        assert "30 or more" in cli(f"calibrate short.csv --extend {DEPLOY}", 2)
        assert before.items() <= contents("runs/calibrate").items()

    def test_extending_leaves_the_file_for_raw_logs_and_its_own_file_is_refused_for_them(self, cli):
        for_raw_logs = Path("runs/calibrate/calibrators.json").read_bytes()
        write_log("NEW.csv", *live_conversation(120, 1, calibrate.load(DEPLOY)))
        cli(f"calibrate NEW.csv --extend {DEPLOY} --folds 2")
        assert Path("runs/calibrate/calibrators.json").read_bytes() == for_raw_logs
        shutil.copy(DEPLOY, "renamed.json")
        assert "calibrators.json" in cli("calibrate raw.csv --apply renamed.json --out applied", 2)

        for path in DEPLOY, "runs/calibrate/calibrators.json":  # as 3.1 left them: equal, and without a mark
            calibrate.save(path, calibrate.load(DEPLOY))
        assert "was extended" in cli("calibrate raw.csv --apply runs/calibrate/calibrators.json --out applied", 2)

    def test_an_unlabelled_copy_is_not_calibrated_twice(self, cli):
        Path("log.csv").write_text("p_a,p_b,p_c,p_d,raw_p_a,raw_p_b,raw_p_c,raw_p_d\n0.4,0.2,0.2,0.2,40,20,20,20\n")
        cli(f"calibrate log.csv --apply {DEPLOY} --out once")  # its raw numbers are the same, as in a transcript of llm
        assert "calibrated already" in cli(f"calibrate once/calibrated.csv --apply {DEPLOY} --out twice", 2)

    def test_rounds_without_a_calibrator_are_left_as_they_are(self, cli):
        assert re.search("rounds 2 and 3.* left as they are", cli(f"calibrate raw.csv --apply {DEPLOY} --out applied"))
        raw, copy = transcripts.read("raw.csv"), transcripts.read("applied/calibrated.csv")
        assert np.isclose(raw.p, copy.p).all(1).tolist() == (raw.round > 1).tolist()

    def test_a_deployment_of_several_rounds_is_left_alone(self, cli):
        shutil.copy(DEPLOY, "earlier.json")
        shutil.copy("runs/calibrate/calibrators.json", DEPLOY)
        deployed = Path(DEPLOY).read_bytes()
        sent, y = live_conversation(100, 1)
        write_log("log.csv", sent[:1], y)
        write_log("live.csv", *live_conversation(40, 1, calibrate.load("earlier.json")))
        for arguments in "log.csv", "live.csv --extend earlier.json":
            assert "another --out" in cli(f"calibrate {arguments} --folds 2")
            assert Path(DEPLOY).read_bytes() == deployed

    def test_forgetting_extend_leaves_a_live_repair_alone(self, cli):
        deployed = Path(DEPLOY).read_bytes()
        write_log("live.csv", *live_conversation(120, 1, calibrate.load(DEPLOY)))
        assert "name it with --extend" in cli("calibrate live.csv --folds 2")
        assert runs.load("runs/calibrate")["passed_on"] == [1]  # so the new fit would send round 1's reports raw
        assert Path(DEPLOY).read_bytes() == deployed

    def test_a_file_that_repairs_nothing_gives_way_to_a_repair(self, cli):
        _, honest, y = bayes_forecasts(100)
        write_log("honest.csv", [honest], y)
        assert "nothing to deploy" in cli("calibrate honest.csv --folds 2 --out new")
        write_log("timid.csv", [collabgap.bias(0.3)(honest, None)], y)
        for _ in range(2):  # the same fit again is no replacement
            assert "Safe to deploy" in cli("calibrate timid.csv --folds 2 --out new")
        assert calibrate.load("new/deploy.json")[0].predict([0.4, 0.2, 0.2, 0.2])[0] > 0.5

    def test_a_calibrated_log_is_not_calibrated_twice_and_leaves_its_calibrator_deployed(self, cli):
        deployed = Path(DEPLOY).read_bytes()
        sent, y = live_conversation(120, 1, calibrate.load(DEPLOY))
        write_log("sent.csv", sent[:1], y)
        assert "calibrated already" in cli(f"calibrate sent.csv --apply {DEPLOY}", 2)
        cli("calibrate sent.csv --folds 2")
        assert passed_on() == [1]
        assert Path(DEPLOY).read_bytes() == deployed

    def test_applying_gives_the_live_forecasts_whatever_the_order_of_the_columns(self, cli):
        sent, y = live_conversation(5, 1)
        write_log("log.csv", sent, y, order="cadb")
        apply = "--apply runs/calibrate/calibrators.json --out applied"
        cli(f"calibrate log.csv {apply}")
        copy = transcripts.read("applied/calibrated.csv")
        live = calibrate.load("runs/calibrate/calibrators.json")[2].predict(sent[2], sent[1])
        assert copy.p[copy.round == 3] == pytest.approx(live[:, [2, 0, 3, 1]])
        assert "overwritten" in cli(f"calibrate applied/calibrated.csv {apply}", 2)


@pytest.mark.parametrize("release", ["2.0", "3.0", "3.1"])
def test_what_a_release_deployed_is_applied_and_extended(cli, release):
    shutil.copytree(ROOT / "tests/data" / release / "own", "own")
    [stored] = calibrate.load("own/deploy.json")
    log = transcripts.read(SAMPLE)
    first, second = log.p[log.round == 1][:100], log.p[log.round == 2][:100]
    labels = np.array(log.actions)[log.label[log.round == 1]]
    header = ["conversation", "round", "label", *(f"p_{action}" for action in log.actions[::-1])]

    def write(path, *sent):
        rows = [[i, k, labels[i], *p[i, ::-1]] for k, p in enumerate(sent, 1) for i in range(100)]
        log_files.write(path, header, rows)

    write("raw.csv", first)
    cli("calibrate raw.csv --apply own/deploy.json")
    copy = transcripts.read("runs/calibrate/calibrated.csv")
    assert copy.p[copy.line.argsort(), ::-1] == pytest.approx(stored.predict(first))

    write("live.csv", stored.predict(first), second)
    keys = runs.load("own").keys()
    cli("calibrate live.csv --extend own/deploy.json --out own --folds 2")
    kept, added = calibrate.load("own/deploy.json")
    assert np.array_equal(kept.predict(first), stored.predict(first))
    assert added.actions == stored.actions
    assert runs.load("own").keys() >= keys


@contextmanager
def piped(text):
    read_end, write_end = os.pipe()
    with open(write_end, "w") as pipe:
        pipe.write(text)
    with open(read_end):
        yield f"/dev/fd/{read_end}"


class TestCopies:
    @pytest.fixture(autouse=True)
    def calibrator(self, scratch):
        calibrator = calibrate.Calibrator(actions=["Yes", "No"]).fit([[0.9, 0.1], [0.6, 0.4]] * 5, ["No", "Yes"] * 5)
        calibrate.save("c.json", [calibrator])
        return calibrator

    def test_a_copy_keeps_other_columns_and_earlier_raw_numbers_and_leaves_out_bad_rows(self, cli, calibrator):
        Path("log.csv").write_text("p_no,p_yes,raw_p_no,=note\n0.9,0.1,1,@x\n,,1,0\n0.3,0.7\n")
        cli("calibrate log.csv --apply c.json --skip-bad-rows --group none")
        header, first, second = csv.reader(Path("runs/calibrate/calibrated.csv").read_text().splitlines())
        assert header == ["p_no", "p_yes", "raw_p_no", "'=note", "raw_raw_p_no", "raw_raw_p_yes"]
        assert first[2:] == ["1", "'@x", "0.9", "0.1"]
        assert float(second[1]) == pytest.approx(calibrator.predict([0.7, 0.3])[0])

    def test_a_copy_in_json_lines(self, cli, calibrator):
        Path("log.txt").write_text('{"p_yes": 1, "p_no": 0}\n{"p_yes": "0.7", "p_no": 0.3, "view": [1, null]}')
        cli("calibrate log.txt --apply c.json --group none")
        last = json.loads(Path("runs/calibrate/calibrated.jsonl").read_text().splitlines()[1])
        assert last["p_yes"] == pytest.approx(calibrator.predict([0.7, 0.3])[0])
        assert (last["raw_p_yes"], last["view"]) == ("0.7", [1, None])

    @posix_only
    def test_inputs_can_come_through_pipes(self, cli):
        text = "p_yes,p_no\n0.7,0.3\n0.4,0.6\n"
        with piped(text) as log, piped(Path("c.json").read_text()) as stored:
            cli(f"calibrate {log} --apply {stored}")
        assert len(transcripts.read("runs/calibrate/calibrated.csv").p) == 2
        assert runs.load("runs/calibrate")["config"]["file_sha256"] == hashlib.sha256(text.encode()).hexdigest()

    @pytest.mark.parametrize("release", ["1.1", "1.2", "2.0"])
    def test_a_calibrator_without_names_takes_numbered_columns_only(self, cli, release):
        stored = calibrate.load(ROOT / "tests/data" / release / "calibrators.json")[0]
        calibrate.save("c.json", [calibrate.MLP().fit([[0.9, 0.1]], [0]), stored])
        Path("log.csv").write_text("p_a,p_b\n0.7,0.3\n")
        assert "p_0, p_1" in cli("calibrate log.csv --apply c.json", 2)
        Path("log.csv").write_text("conversation,round,p_1,p_0\na,1,0.4,0.6\na,2,0.7,0.3\n")
        cli("calibrate log.csv --apply c.json")
        reply = transcripts.read("runs/calibrate/calibrated.csv").p[1]
        assert reply[::-1] == pytest.approx(stored.predict([0.3, 0.7], [0.6, 0.4]))
