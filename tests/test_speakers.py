"""Logs with several speakers, panels, and logs that give an answer with a confidence."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest

import calibrate
import collabgap
from experiments import log_files, runs, transcripts
from experiments.settings import InputError
from tests.support import ROOT, bayes_forecasts, curve, select
from tests.test_logs import DEPLOY, read

HEADER = ["conversation", "round", "speaker", "label", "p_a", "p_b", "p_c", "p_d"]
PANEL = "conversation,round,agent,label,p_yes,p_no\n"
PANEL += "q,1,x,yes,0.6,0.4\nq,1,y,yes,0.6,0.4\nq,1,z,yes,0,1\nq,2,x,yes,0.7,0.3\nq,2,y,yes,0.4,0.6\n"
ANSWERS = "label,answer,confidence\nA,B,70\nC,C,90\n"


def write_panel(path, rounds=1, repair=lambda p, speaker: p, seed=0):
    """An honest speaker and a timid one give the same evidence in every round. A third speaks five times."""
    honest, _, y = bayes_forecasts(100, seed)
    reports = {"Honest": honest, "timid": collabgap.bias(0.3)(honest, None), "rare": honest[:5]}
    rows = []
    for k in range(1, rounds + 1):
        for name, p in reports.items():
            rows += [[i, k, name, "abcd"[y[i]], *row] for i, row in enumerate(repair(p, name) if k == 1 else p)]
    log_files.write(path, HEADER, rows)
    return reports


class TestSpeakers:
    def test_each_is_repaired_as_if_it_had_a_log_of_its_own(self, cli):
        reports = write_panel("log.csv")
        out = cli("calibrate log.csv --folds 2")
        assert "1 of the 3 speakers" in out.splitlines()[0]
        assert re.search(r"Too few.*\(rare\)", out)
        assert select(runs.load("runs/calibrate")["speakers"], "speaker") == ["Honest", "timid"]
        assert curve("runs/calibrate", "messages") == [205, 205]

        [first] = calibrate.load(DEPLOY)
        p = reports["timid"]
        for speaker in "honest", "rare":
            assert first.predict(p, speaker=speaker) == pytest.approx(p)
        for speaker in None, "bold":
            with pytest.raises(ValueError, match="speaker=.*timid"):
                first.predict(p, speaker=speaker)

        lines = [line for line in Path("log.csv").read_text().splitlines() if not re.search("Honest|rare", line)]
        Path("alone.csv").write_text("\n".join(lines))
        cli("calibrate alone.csv --folds 2 --out alone")
        assert np.array_equal(first.predict(p, speaker="timid"), calibrate.load("alone/deploy.json")[0].predict(p))
        assert "'Honest'" in cli("calibrate log.csv --apply alone/deploy.json --out applied", 2)

    def test_a_round_without_labels_hides_no_later_round(self, cli):
        write_panel("log.csv", rounds=2)
        Path("log.csv").write_text(re.sub(r"(?m)^(\d+,1,\w+),[abcd]", r"\1,", Path("log.csv").read_text()))
        assert re.search("helps .* in round 2.\nToo few .* round 1", cli("calibrate log.csv --folds 2"))

    def test_a_round_in_which_no_speaker_can_be_judged_is_not_added_to_a_deployment(self, cli):
        p, _, y = bayes_forecasts(60)
        rows = [[i, k, "alice" if k == 1 else i % 3, "abcd"[y[i]], *p[i]] for i in range(60) for k in (1, 2)]
        log_files.write("log.csv", HEADER, rows)
        calibrate.save("c.json", [calibrate._identity(list("abcd"), uses_prev=False)])
        assert "no speaker in round 2" in cli("calibrate log.csv --extend c.json", 2)

    def test_they_can_be_applied_and_extended(self, cli):
        write_panel("log.csv", rounds=2)
        cli("calibrate log.csv --folds 2")
        [first] = calibrate.load(DEPLOY)
        cli(f"calibrate log.csv --apply {DEPLOY} --out applied")
        raw, copy = transcripts.read("log.csv"), transcripts.read("applied/calibrated.csv")
        changed = ~np.isclose(raw.p, copy.p).all(1)
        assert changed.tolist() == ((raw.round == 1) & (raw.speaker == raw.speakers.index("timid"))).tolist()

        Path("other.csv").write_text(Path("log.csv").read_text().replace("rare", "new"))
        assert "'new'" in cli(f"calibrate other.csv --apply {DEPLOY} --out applied", 2)
        assert "does not name" in cli(f"calibrate log.csv --apply {DEPLOY} --speaker none --out applied", 2)

        assert "uncalibrated in round 1" in cli(f"calibrate log.csv --extend {DEPLOY}", 2)
        write_panel("live.csv", 2, lambda p, speaker: first.predict(p, speaker=speaker), seed=1)
        cli(f"calibrate live.csv --extend {DEPLOY} --folds 2")
        assert [list(each.speakers) for each in calibrate.load(DEPLOY)] == [["Honest", "rare", "timid"]] * 2

    def test_a_pooled_calibrator_that_harms_one_speaker_is_not_applied(self, cli):
        reports = write_panel("log.csv")
        _, _, y = bayes_forecasts(100)
        calibrate.save("c.json", [calibrate.Calibrator(actions=list("abcd")).fit(reports["timid"], y)])
        assert "for 'Honest'" in cli("calibrate log.csv --apply c.json", 2)

    @pytest.mark.parametrize(
        "columns, options, speakers",
        [
            ("Model,group", {}, ["A", "b"]),
            ("who,group", {"speaker": "WHO"}, ["A", "b"]),
            ("agent,model", {"speaker": "agent"}, ["A", "b"]),
            ("agent,model", {"speaker": "none"}, [""]),
            ("speaker,note", {"group": "speaker"}, [""]),
        ],
    )
    def test_the_column_that_names_them(self, columns, options, speakers):
        log = read(f"p_yes,p_no,{columns}\n1,0,a,1\n1,0,A,1\n1,0,b,2\n", **options)
        assert [log.speakers[number] for number in np.unique(log.speaker)] == speakers

    @pytest.mark.parametrize(
        "text, message",
        [
            ("p_yes,p_no,agent,model\n1,0,a,b\n", "agent, model .* --speaker"),
            ("p_yes,p_no,agent\n1,0,a\n1,0,\n", "line 3, column agent"),
            (PANEL.replace("1,y", "1,X"), "speaks twice in round 1"),
            (re.sub("agent,|[xyz],", "", PANEL), "two messages in round 1.* column called speaker"),
            (PANEL.replace("q,2", "q,3"), "no round 2"),
        ],
    )
    def test_unclear_speakers_are_refused(self, text, message):
        with pytest.raises(InputError, match=message):
            read(text)


class TestPanels:
    @pytest.mark.parametrize("speaker", ["", "none"])
    def test_the_previous_message_is_the_mean_of_the_round_before(self, speaker):
        log = read(PANEL, speaker=speaker)
        assert log.previous(np.flatnonzero(log.round == 2)) == pytest.approx(np.array([[0.4, 0.6]] * 2))

    def test_the_three_decisions_by_hand(self, cli):
        Path("log.csv").write_text(PANEL)
        flipping = calibrate.MLP(actions=["yes", "no"]).fit([[0.7, 0.3], [0.3, 0.7]] * 50, ["no", "yes"] * 50)
        calibrate.save("c.json", [calibrate._identity(["yes", "no"], uses_prev=False), flipping])
        assert "majority vote" in cli("calibrate log.csv --apply c.json")
        panels = runs.load("runs/calibrate")["panels"]
        assert [[row[way] for way in ("vote", "raw", "calibrated")] for row in panels] == [[1, 0, 0], [0.5, 1, 0]]

    def test_the_sample_panel_gains_by_calibration(self, cli):
        cli(f"calibrate {ROOT / 'examples/panel.csv'} --folds 2")
        first, _ = runs.load("runs/calibrate")["panels"]
        assert first["calibrated"] > max(first["vote"], first["raw"])


class TestAnswers:
    @pytest.mark.parametrize(
        "text",
        [
            ANSWERS,
            ANSWERS.replace("70", "0.7").replace("90", "90%"),
            ANSWERS.replace("70", "70 %").replace("C,C", "C,c"),
            "Results\n\n" + ANSWERS.upper().replace(",", ";").replace("70", "0,7").replace("90", "0,9"),
            ANSWERS.replace("C,C", "label,answer,confidence\nC,C"),
            '{"label": "A", "answer": "B", "confidence": 0.7}\n{"label": "C", "answer": "C", "confidence": 0.9}',
        ],
    )
    def test_the_answer_gets_the_confidence_and_the_others_share_the_rest(self, text):
        log = read(text)
        assert log.actions == ["A", "B", "C"]
        assert log.label.tolist() == [0, 2]
        assert log.p == pytest.approx(np.array([[0.15, 0.7, 0.15], [0.05, 0.05, 0.9]]))

    def test_an_answer_at_chance_is_still_the_decision(self, cli):
        Path("log.csv").write_text("label,answer,confidence\nyes,yes,50\nno,no,50\nno,no,20\nyes,no,90\n")
        assert "3 confidences" in cli("calibrate log.csv --folds 2")
        assert curve("runs/calibrate", "accuracy", calibrate="none") == [0.75]

    @pytest.mark.parametrize(
        "text, message",
        [
            (ANSWERS.replace("0\n", "\n"), "1 to 5 or 1 to 10"),
            (ANSWERS.replace("70", "0.7") + "A,A,0.8\n", "mix of fractions and percentages"),
            (ANSWERS.replace("70", "170"), "line 2, column confidence"),
            (ANSWERS.replace("70", "high"), "line 2, column confidence"),
            (ANSWERS.replace("B", "") + "B,B,70\n", "line 2, column answer"),
            (ANSWERS.replace("C,C", "C,(C)."), r"both 'C' and '\(C\)\.'"),
            (ANSWERS + "A,A,80\n" * 9 + "A,A,0.8\n" * 4, "mix of fractions and percentages"),
            (ANSWERS + "None,none,80\n", "another name"),
            (ANSWERS + "A,A,80\nB,B,80\nC,C,80\n" * 40 + "A,I refuse,50\n", "line 124.* 'I refuse' names no action"),
            (ANSWERS + "A,A,80\nB,B,80\nC,C,80\n" * 40 + "BB,B,50\n", "line 124.* 'BB' names no action"),
            ("label,answer,confidence\ntrue,A,70\nfalse,B,70\n", "correct answer"),
            ("label,answer,confidence\n" + "".join(f"{i},{i + i % 2 * 99},70\n" for i in range(30)), "p_right"),
            ("group,label,answer,confidence\n" + "".join(f"{i},{i},{i},70\n" * 9 for i in range(30)), "p_right"),
        ],
    )
    def test_what_is_unclear_is_refused(self, text, message):
        with pytest.raises(InputError, match=message):
            read(text)

    def test_a_stored_calibrator_supplies_the_actions_and_the_copy_keeps_the_columns(self, cli):
        calibrate.save("c.json", [calibrate._identity(list("ABCD"), uses_prev=False)])
        Path("log.csv").write_text("answer,confidence\nb,70%\n")
        cli("calibrate log.csv --apply c.json")
        [row] = csv.DictReader(Path("runs/calibrate/calibrated.csv").read_text().splitlines())
        assert (row["answer"], row["confidence"]) == ("b", "70%")
        assert [float(row[f"p_{action}"]) for action in "ABCD"] == pytest.approx([0.1, 0.7, 0.1, 0.1])
        Path("log.csv").write_text("answer,confidence\nE,70%\n")
        assert "'E' names no action" in cli("calibrate log.csv --apply c.json", 2)
