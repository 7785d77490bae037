"""The command line, a run's folder, and the figures."""

import csv
import math
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import calibrate
import collabgap
import gpt
import train
from experiments import figures, mazes, printing, runs, show, transcripts
from experiments.maze_sets import MazeSource
from experiments.settings import InputError
from tests.support import ROOT, SMOKE, contents, curve, posix_only, python

ONE_MAZE = "@...\n###.\n###.\n###*\n"


class TestResults:
    def test_they_come_back_with_null_for_what_is_not_finite(self):
        runs.save(Path(), {"config": {"command": "maze"}, "rows": [{"x": math.inf}]})
        assert runs.load(".")["rows"] == [{"x": None}]

    @pytest.mark.parametrize(
        "text, message",
        [
            ("{", "is damaged"),
            ("[]", "is damaged"),
            ('{"format": 2, "config": {"command": ""}, "rows": []}', "format 2"),
        ],
    )
    def test_bad_ones_are_named(self, text, message):
        Path("results.json").write_text(text)
        with pytest.raises(InputError, match=message):
            runs.load(".")

    def test_progress_shows_its_note_and_the_time_left(self, capsys, monkeypatch):
        monkeypatch.setattr(time, "monotonic", iter([0, 10]).__next__)
        printing.Progress("round 1", total=100).update(50, "loss 0.25")
        monkeypatch.undo()
        assert capsys.readouterr().err == "round 1: 50 of 100, loss 0.25, about 10 s left\n"


class TestCommandLine:
    def test_a_typed_flag_beats_the_preset(self, trained):
        config = runs.load(trained)["config"]
        assert (config["steps"], config["encoding"]) == (100, "fast")

    @pytest.mark.parametrize(
        "line, message",
        [
            ("maze --rounds 0", "--rounds: 0 is out of range"),
            ("maze --confidence 0", "--confidence: 0 is out of range"),
            ("maze --anchoring nan", "--anchoring: nan is out of range"),
            ("maze --size 8", "from 3 to 7"),
            ("maze --model oracle", "--size 3 or 4"),
            ("maze --width 30 --heads 4", "multiple of 4"),
            ("maze --protocol action --calibrate conv", "needs --protocol prob"),
            ("maze --protocol prob history", "invalid choice: 'history'"),
            ("parity --model gpt --protocol prob history", "cannot read the messages of --protocol history"),
            ("maze --out file/folder", "cannot write to file/folder"),
            ("maze --test-mazes absent.txt", "absent.txt"),
            ("maze --batch 65536 --width 4096 --steps 1", "--batch 65536 × --width 4096"),
            ("maze --agents 64 --n-test 1000000", "--n-test 1000000 is too much"),
            (f"maze --device {'mps' if torch.cuda.is_available() else 'cuda'}", "use --device cpu"),
            ("parity --alphas 0.2 0", "must be above 0"),
            ("parity --alphas 0.3 0.2", "must be below 1/2"),
            ("parity --rounds 30", "would not fit in memory"),
            ("warmup --epsilon 0.3", "< 0.25"),
            ("show --size 3", "show --help"),
            ("llm", "give one --model"),
            ("show", "run an experiment first"),
            ("", "COMMAND"),
            # A flag that would do nothing
            ("maze --protocol action --confidence 0.5", "--confidence does nothing"),
            ("maze --rounds 1 --anchoring 0.9", "two or more --rounds"),
            ("parity --rounds 1 --anchoring 0.9", "two or more --rounds"),
            ("maze --preset laptop --digits 3", "needs the GPT (--preset faithful)"),
            ("maze --message-floor 0.1", "--preset laptop"),
            ("maze --warm-up 5", "needs --optimizer adamw"),
            ("maze --splits=4", "needs --model oracle"),
            ("maze --model oracle --size 3 --no-favour-hard", "needs a trained network"),
            ("maze --calibrator tuned", "needs --calibrate"),
            ("sweep --test-mazes m.txt --n-test 9", "--n-test does nothing"),
            ("parity --steps 9", "needs a trained network"),
            ("parity --warp", "needs --confidence"),
            ("llm --model m --samples 3 --dry-run", "needs --protocol sampled"),
            ("calibrate log.csv --apply c.json --folds 3", "--folds does nothing"),
        ],
    )
    def test_bad_usage_gets_one_line(self, cli, line, message):
        Path("file").touch()
        error = cli(line, 2)
        assert message in error
        assert error.count("\n") == 1
        assert not list(Path().rglob("*.npz"))

    @pytest.mark.parametrize("bug", [ValueError("no broadcast"), RuntimeError("CUDA error: an illegal memory access")])
    def test_a_bug_gets_its_traceback(self, cli, monkeypatch, bug):
        monkeypatch.setattr(collabgap, "converse", Mock(side_effect=bug))
        with pytest.raises(type(bug)):
            cli("warmup")

    def test_running_out_of_memory_gets_one_line(self, cli, monkeypatch):
        monkeypatch.setattr(collabgap, "converse", lambda speakers, views: torch.empty(2**50))
        assert re.fullmatch(r"error: out of memory .*\n", cli("warmup", 2))

    @pytest.mark.parametrize("command", train._COMMANDS)
    def test_help(self, cli, command):
        assert "--out" in cli(f"{command} --help")

    @pytest.mark.parametrize("command", ["maze", "sweep", "claims"])
    def test_help_says_which_presets_run_the_grid_network(self, cli, command):
        about = cli(f"{command} --help").rpartition("--preset")[2]
        assert re.search("faithful is .* GPT.* grid network", " ".join(about.split()))

    def test_a_repeated_value_counts_once_but_a_weight_may_repeat(self, cli):
        cli("parity --seed 0 0 --protocol prob prob --alphas 0.1 0.1")
        config = runs.load("runs/parity")["config"]
        assert (config["seed"], config["protocol"], config["alphas"]) == (0, ["prob"], [0.1, 0.1])

    @posix_only
    def test_a_reader_that_leaves_gets_no_error_and_loses_no_run(self):
        code = "import sys, train; sys.modules['matplotlib'] = None; sys.exit(train.main(['warmup']))"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
        with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
            process.stdout.close()
            assert not re.search(b"(?i)error|pipe", process.stderr.read())
        assert process.returncode == 141
        assert runs.load("runs/warmup")["rows"]

    def test_the_theorems_need_neither_torch_nor_matplotlib_and_redirected_output_is_utf_8(self):
        code = "import sys, train; sys.modules |= dict(torch=None, matplotlib=None); sys.exit(train.main(['parity']))"
        assert "α = 0.245" in python(code, PYTHONPATH=str(ROOT), PYTHONIOENCODING="cp1252")


def refuse(*args, **options):
    raise PermissionError(13, "Permission denied")


def set_aside(folder):
    """The contents of each folder in old/, the earliest first."""
    return [contents(old) for old in sorted(Path(folder).glob("old/*"))]


class TestFolders:
    def test_a_users_files_are_kept(self, cli):
        Path("own").mkdir()
        mine = {name: f"my {name}".encode() for name in ("results.json", "figure.png", "notes.txt")}
        for name, text in mine.items():
            Path("own", name).write_bytes(text)
        cli("warmup --out own")
        cli("warmup --out own")  # the same files again, so nothing is set aside
        Path("own/figure.png").write_text("my edit")
        cli("plot --out own", figures=True)
        assert contents("own")["notes.txt"] == mine.pop("notes.txt")
        assert set_aside("own") == [mine, {"figure.png": b"my edit"}]

    def test_another_run_sets_the_whole_earlier_one_aside(self, cli, trained):
        shutil.copytree(trained, "runs/maze")
        shown = cli("show --maze 1")
        before = contents("runs/maze")
        cli(f"{SMOKE} --transcripts")
        del before["run.lock"]
        assert set_aside("runs/maze") == [before]
        assert set(contents("runs/maze")) == {"results.json", "run.lock", *runs.load("runs/maze")["files"]}
        assert cli(f"show --maze 1 --out {next(Path('runs/maze/old').iterdir())}") == shown

    def test_a_run_keeps_the_mazes_that_it_was_given(self, cli):
        Path("my.txt").write_text(ONE_MAZE)
        cli(f"{SMOKE} --test-mazes my.txt --transcripts")
        first = contents("runs/maze")
        shown = cli("show")
        Path("my.txt").write_text("@###\n.###\n.###\n...*\n")
        assert cli("show") == shown
        cli(f"{SMOKE} --test-mazes my.txt --transcripts")
        assert set_aside("runs/maze")[0]["gpt-prob.csv"] == first["gpt-prob.csv"]

    @pytest.mark.parametrize("method", ["write_text", "rename", "replace"])
    @pytest.mark.parametrize("times", [1, 2])
    def test_wherever_a_run_stops_the_folder_holds_one_run_whole(self, cli, monkeypatch, method, times):
        """Stopping twice also stops the clean-up, as kill -9 would."""

        def run(mark):
            with runs.writing("out") as new:
                (new / f"{mark}.csv").write_text(mark)
                (new / "both.csv").write_text(mark)
                runs.save(new, {"config": {"command": mark}, "rows": []})

        def stopping(*args):
            if stops:
                raise stops.pop()
            return real(*args)

        run("first")
        stops = [KeyboardInterrupt] * times
        real = getattr(Path, method)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, method, stopping)
            run("second")
        if times == 2:
            cli("plot --out out")
        mark = runs.load("out")["config"]["command"]
        assert mark == ("first" if method == "write_text" else "second")
        assert {path.name for path in Path("out").glob("*.csv")} == {"both.csv", f"{mark}.csv"}
        assert Path("out/both.csv").read_text() == mark

    def test_a_folder_that_refuses_modes_and_times_takes_a_second_run(self, cli, monkeypatch):
        cli("warmup")
        monkeypatch.setattr(os, "chmod", refuse)
        monkeypatch.setattr(os, "utime", refuse)
        cli("warmup --epsilon 0.1")
        assert runs.load("runs/warmup")["config"]["epsilon"] == 0.1

    @pytest.mark.parametrize("method", ["rename", "replace"])
    def test_a_refused_move_shows_the_table_and_keeps_the_results(self, cli, monkeypatch, method):
        with monkeypatch.context() as patch:
            patch.setattr(Path, method, refuse)
            assert "Bob is right" in cli("warmup --epsilon 0.1", 2)
        cli("plot --out runs/warmup")
        assert runs.load("runs/warmup")["config"]["epsilon"] == 0.1

    def test_a_second_run_in_the_folder_is_refused(self, cli):
        with runs.writing("runs/maze"):
            assert re.search("another run is using runs/maze, or .* no locks", cli(SMOKE, 2))

    def test_show_finds_the_models_from_anywhere_and_never_trains(self, cli, monkeypatch):
        Path("mazes.txt").write_text(ONE_MAZE)
        cli(f"{SMOKE} --models nets --test-mazes mazes.txt --out {Path('run').absolute()}")
        shown = cli("show --out run --device cpu")
        monkeypatch.setattr(gpt, "Trainer", None)
        monkeypatch.chdir("nets")
        assert cli("show --out ../run --device cpu") == shown
        assert len(train.load_agents("../run", device="cpu")) == 2
        next(Path().glob("round2-*")).unlink()
        assert "is missing" in cli("show --out ../run --device cpu", 2)

    def test_a_sweep_uses_the_maze_commands_agents(self, cli):
        cli(SMOKE)
        out = cli(f"{SMOKE.replace('maze', 'sweep')} --confidence 2 --anchoring 0 --round-to 1", figures=True)
        assert cli.stderr.count("reused") == 2
        assert re.search(r"c=2, λ=0 .* clips", out)

    @pytest.mark.parametrize(
        "line, owner, method",
        [("warmup", Path, "write_text"), (SMOKE, np, "savez"), (f"{SMOKE} --transcripts", csv, "writer")],
    )
    def test_a_full_disk_names_the_folder_and_leaves_no_litter(self, cli, monkeypatch, line, owner, method):
        def full(*args, **options):
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(owner, method, full)
        assert re.search(r"error: runs\S*: No space left", cli(line, 2))
        assert {path.suffix for path in Path().rglob("*") if path.is_file()} <= {".lock", ".npz"}


class TestShowAndFigures:
    @pytest.mark.parametrize(
        "case, names",
        [("gap", ["actions", "probabilities"]), ("rescue", ["probabilities", "c=0.3, λ=0.5", "c=0.3, λ=0.5 + conv"])],
    )
    def test_a_case_is_wrong_in_one_arm_and_right_in_the_other(self, cli, trained, trained_gpt, case, names):
        folder = trained if case == "gap" else trained_gpt
        _, _, *blocks = cli(f"show --case {case} --out {folder}").split("\n\n")
        assert [block.splitlines()[0] for block in blocks] == names
        assert [re.findall("[✓✗]", block)[-1] for block in blocks[-2:]] == ["✗", "✓"]

    def test_the_search_for_a_rescue_stops_at_the_first(self, cli, trained_gpt, monkeypatch):
        played = []
        play = mazes.play
        monkeypatch.setattr(mazes, "play", lambda *args: played.append(len(args[-1].walls)) or play(*args))
        monkeypatch.setattr(calibrate.MLP, "fit", None)  # the run has stored its calibrators
        number, move = map(
            int, re.match(r"Maze (\d+), move (\d+)", cli(f"show --case rescue --out {trained_gpt}")).groups()
        )
        assert sum(played) < number + show.BATCH

        biased, repaired = (transcripts.read(trained_gpt / f"gpt-prob-c0.3-a0.5{name}.csv") for name in ("", "-conv"))
        is_rescue = (biased.p.argmax(1) != biased.label) & (repaired.p.argmax(1) == biased.label) & (biased.round == 2)
        first = (biased.line[is_rescue].min() - 2) // 2  # two lines a step, below the header
        test = MazeSource(4, 0.3, 2, seed=0).draw("test", 1000)
        assert (number, move) == (test.steps.maze[first] + 1, test.moves_made[first] + 1)

    @pytest.mark.parametrize("case, trained_rounds", [("gap", 1), ("rescue", 0)])
    def test_a_case_without_its_arms_gives_the_command_that_adds_them(self, cli, case, trained_rounds):
        cli(f"{SMOKE} --no-favour-hard --seed 3 --out 'my run'")
        command = cli(f"show --case {case} --out 'my run'", 2).partition("python train.py")[2]
        cli(command)
        assert cli.stderr.count("trained on") == trained_rounds
        assert "(correct)" in cli(f"show --case {case} --out 'my run'")

    @pytest.mark.parametrize("decimals, panels", [("1", 1), ("1 2", 2)])
    def test_a_sweep_draws_no_panel_for_one_rounding(self, cli, decimals, panels):
        cli(f"{SMOKE.replace('maze', 'sweep')} --confidence 0.5 --anchoring 0 --calibrate none --round-to {decimals}")
        results = runs.load("runs/sweep")
        figure = Figure(layout="constrained")
        figures.sweep(figure, results["rows"], results)
        assert len(figure.axes) == panels

    def test_calibrators_that_are_missing_are_fitted_again(self, cli, trained):
        shutil.copytree(trained, "runs/maze", ignore=shutil.ignore_patterns("calibrators"))
        assert cli("show --maze 3") == cli(f"show --maze 3 --out {trained}")

    def test_a_maze_of_ones_own_is_shown_and_drawn(self, cli, trained):
        shutil.copytree(trained, "runs/maze")
        Path("mine.txt").write_text(ONE_MAZE)
        shown = cli("show --test-mazes mine.txt --step 4", figures=True)
        assert "The correct move is to go down" in shown
        assert " @  .  . [.]" in shown
        for name in "figure", "reliability", "conversation":
            assert Path(f"runs/maze/{name}.png").read_bytes().startswith(b"\x89PNG")

    def test_a_transcript_holds_what_was_scored(self, trained):
        written = transcripts.read(trained / "gpt-prob.csv")
        right = (written.p.argmax(1) == written.label)[written.round == 2].mean()
        assert right == pytest.approx(curve(trained, "accuracy")[1])

    def test_the_main_figure_plots_each_arms_success_by_round(self, trained):
        results = runs.load(trained)
        figure = Figure(layout="constrained")
        figures.mazes(figure, results["rows"], results)
        points = [point for line in figure.axes[0].lines for point in line.get_xydata().tolist()]
        assert points == [[row["round"], row["success"]] for row in results["rows"]]

    def test_lines_that_lie_on_each_other_share_a_label(self, cli):
        cli("parity --alphas 0.075 0.2 --confidence 0.3 --anchoring 0.5 --calibrate self conv")
        results = runs.load("runs/parity")
        figure = Figure(layout="constrained")
        figures.parity(figure, results["rows"], results)
        _, *lines = figure.axes[0].lines  # the first is the theorem's wide band
        assert len({tuple(line.get_ydata().round(6)) for line in lines}) == len(lines) == 3
        assert re.search("(?s)probabilities.*snapped.*conversation-calibrated", lines[0].get_label())
