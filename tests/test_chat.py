"""The llm command."""

import csv
import functools
import os
import re
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import calibrate
import llm
import llm_client
from experiments import arms, chat_calibrators, figures, migrate, runs, transcripts
from experiments.fingerprints import fingerprint
from experiments.maze_sets import MazeSource
from tests.chat_server import TOO_LONG, completion, failure
from tests.support import ROOT, contents, curve, posix_only, select


class TestChatExperiment:
    def test_the_pipeline_recovers_success_and_replays_without_the_server(self, cli, server):
        flags = "--protocol action prob sampled full solo --calibrate conv rare"
        command = f"{server.command} {flags} --n-test 20 --n-calibrate 30"
        most = int(re.search(r"At most ([\d,]+)", cli(f"{command} --dry-run"))[1].replace(",", ""))
        assert not server.seen
        assert not Path("runs").exists()

        out = cli(command)
        results = runs.load("runs/llm")
        [raw] = curve("runs/llm", "success", protocol="prob", calibrate="none", round=2)
        [repaired] = curve("runs/llm", "success", protocol="prob", calibrate="conv", round=2)
        assert repaired >= max(0.9, raw + 0.3)
        assert curve("runs/llm", "success", protocol="solo") == [1]
        assert "Paired, (probabilities + conv) − (probabilities + rare)" in out
        assert not curve("runs/llm", "success", protocol="sampled", calibrate="conv")
        figure = Figure(layout="constrained")
        figures.chat(figure, results["rows"], results)
        titles = [axes.get_title().partition(":")[0] for axes in figure.axes]
        assert titles == ["As Figure 7", "As Figure 8", "As Figure 10", "The other conditions"]
        [sampled] = curve("runs/llm", "success", protocol="sampled", round=2)
        [generations] = select(results["usage"], "calls", arm="sampled")
        for text in out, figure.axes[1].get_legend().get_title().get_text():
            assert f"(probabilities + conv) − (sampled): {repaired - sampled:+.3f} [" in text
            assert f"sampled: {generations:,} generations" in text
        assert "round 2: The bias is unknown" in out  # the script favours "up", which is no bias of §4's form
        sent = sum(select(results["usage"], "sent"))
        assert len({body["seed"] for body in server.seen}) == len(server.seen) == sent
        assert sent < sum(select(results["usage"], "calls")) <= most
        assert "'=I see" in Path("runs/llm/full.csv").read_text()

        server.stop()
        out = cli(command)
        assert "Reused 2 saved calibrators" in out
        assert "earlier release" not in out
        assert runs.load("runs/llm")["rows"] == results["rows"]
        assert "(correct)" in cli("show --out runs/llm --case rescue")
        for name in "action", "full", "prob-conv":
            assert transcripts.read(f"runs/llm/{name}.csv").columns.group == "group"

    def test_an_edited_calibrator_is_fitted_again_and_show_plays_the_runs_own(self, cli, server, monkeypatch):
        command = f"{server.command} --calibrate conv --calibrator paper"
        cli(command)
        before = curve("runs/llm", "log_loss", calibrate="conv")
        shown = cli("show --out runs/llm")
        with monkeypatch.context() as edit:
            edit.setattr(calibrate, "_BATCH", 2)
            assert cli("show --out runs/llm") == shown
            assert "Reused" not in cli(command)
            assert curve("runs/llm", "log_loss", calibrate="conv") != before
            assert "Reused" in cli(f"{command} --max-calls 0")
        cli(f"{command} --max-calls 0")  # with the edit undone
        assert curve("runs/llm", "log_loss", calibrate="conv") == before

    def test_the_release_is_described_by_its_constants(self):
        """If you have edited the calibrator for your own use, this test is expected to fail."""
        assert fingerprint(arms.fit_calibrator) == chat_calibrators.RELEASED_CODE
        assert f'version = "{llm_client._RELEASE}.' in (ROOT / "pyproject.toml").read_text("utf-8")

    def test_a_new_run_needs_no_migration(self, cli, server, monkeypatch):
        monkeypatch.setattr(migrate, "Client", None)
        cli(server.command)
        assert "differently" not in cli(server.command)

    def test_readings_that_an_edited_reader_would_change_are_counted(self, cli, server, monkeypatch):
        cli(f"{server.command} --protocol solo")
        monkeypatch.setattr(llm, "read_move", lambda *arguments: None)
        assert f"read {len(server.seen)} of the stored replies differently" in cli(f"{server.command} --protocol solo")

    def test_sampled_probabilities_are_calibrated_where_they_are_the_only_ones(self, cli, server):
        cli(f"{server.command} --protocol sampled --calibrate conv")
        assert len(curve("runs/llm", "success", protocol="sampled", calibrate="conv")) == 2

    def test_calibrators_never_see_the_scored_mazes(self, cli, server, monkeypatch):
        fitted_on = []
        fit = arms.fit_calibrator
        monkeypatch.setattr(arms, "fit_calibrator", lambda *args: fitted_on.append(args[3].tolist()) or fit(*args))
        cli(f"{server.command} --calibrate conv --n-test 4")
        source = MazeSource(3, 0.3, 2, seed=0)
        assert fitted_on == [source.draw("calibrate", 4).steps.move.tolist()] * 2
        assert fitted_on[0] != source.draw("test", 4).steps.move.tolist()

    def test_another_model_sets_the_first_ones_run_aside(self, cli, server):
        cli(server.command)
        before = contents("runs/llm")
        cli(f"{server.command} --workers 2 --timeout 9 --max-calls 0")
        assert set(contents("runs/llm")) == set(before)
        cli(f"{server.command} --model other")
        old = max(Path("runs/llm/old").iterdir())
        assert contents(old)["prob.csv"] == before["prob.csv"]
        assert runs.load(old)["config"]["model"] == ["scripted"]
        assert "Model: scripted" in cli(f"show --out {old}")

    def test_show_sends_no_request(self, cli, server):
        cli(server.command)
        server.seen.clear()
        Path("mine.txt").write_text("@..##.##*")
        assert "run llm with --test-mazes" in cli("show --out runs/llm --test-mazes mine.txt", 2)
        Path("runs/llm/replies.sqlite").unlink()
        assert "lacks replies" in cli("show --out runs/llm", 2)
        assert not server.seen

    def test_a_prompt_shows_the_speakers_view_alone(self, cli, server):
        cli(f"{server.command} --n-test 1 --protocol action --workers 1")
        grids = [re.findall(r"^[@.#?] [.#?] [.#?*]$", body["prompt"], re.MULTILINE) for body in server.seen[:2]]
        alice, bob = ["".join(grid).replace(" ", "") for grid in grids]
        hidden_from = [pair.count("?") for pair in zip(alice, bob, strict=True)]
        assert hidden_from == [0, 1, 1, 1, 1, 1, 1, 1, 0]

    def test_unreadable_and_rejected_replies_are_counted_and_lose_their_rollout(self, cli, server):
        unreadable = completion("Hm."), completion("Move: down", finish_reason="length"), completion("No.")
        server.first(*unreadable, *[TOO_LONG] * 5, None, TOO_LONG)  # the probe before the last try succeeds
        out = cli(f"{server.command} --protocol solo --attempts 3 --workers 1 --n-test 4")
        [usage] = runs.load("runs/llm")["usage"]
        assert [usage[name] for name in ("unreadable", "truncated", "rejected", "lost")] == [3, 1, 1, 2]
        assert curve("runs/llm", "success") == [0.5]
        assert "2 conversations ended" in out
        assert "over the context length" in out
        assert len(server.seen) == 3 + 7 + 2 * 4  # nothing is spent on the two lost mazes

    @pytest.mark.parametrize("fault", [failure(400), completion("Hello."), failure(500)])
    def test_a_run_in_which_every_call_fails_prints_no_success_rate(self, cli, server, monkeypatch, fault):
        monkeypatch.setattr(llm_client, "_LONGEST_WAIT", 0.1)
        server.always(fault)
        assert "success" not in cli(server.command, 2)
        assert not Path("runs/llm/results.json").exists()

    def test_an_outage_stops_the_run_with_its_reason_and_poisons_nothing(self, cli, server, monkeypatch):
        monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-key")
        command = f"{server.command} --protocol solo --workers 1"
        broke = failure(400, message="sk-secret-key: your credit balance is too low")
        server.fault = lambda body: broke if len(server.seen) > 6 else None
        error = cli(command, 2)
        assert "credit balance is too low" in error
        assert "sk-secr" not in error
        assert error.count("\n") == 2
        assert f"sent {len(server.seen)} requests, which used {6 * 7} tokens" in error
        server.first()
        cli(command)
        assert curve("runs/llm", "success") == [1]
        assert not any(b"sk-secret" in path.read_bytes() for path in Path().rglob("*.*"))

    def test_a_run_with_a_rejected_prompt_and_a_dropped_setting_replays(self, cli, server):
        def fault(body):
            if "temperature" in body:
                return failure(400, param="temperature", code="unsupported_value")
            return TOO_LONG if body["prompt"] == server.seen[0]["prompt"] else None

        server.fault = fault
        command = f"{server.command} --protocol solo --workers 1"
        cli(command)
        server.stop()
        assert "not sent: temperature" in cli(command)
        assert curve("runs/llm", "success") == [0.5]

    def test_an_error_names_the_flag(self, cli, server):
        server.always(completion("I wonder", finish_reason="length"))
        assert "--max-tokens" in cli(f"{server.command} --n-test 30", 2)

    def test_a_dry_run_gives_the_calls_of_a_run_that_loses_no_maze(self, cli, server):
        command = f"{server.command} --protocol solo --n-test 5 --rollouts 2"
        out = cli(f"{command} --dry-run")
        cli(command)
        assert curve("runs/llm", "success") == [1]
        assert f"At most {len(server.seen)} calls" in out
        assert f"up to {len(server.seen) * 2048:,} output tokens" in out

    def test_two_models_take_turns_and_each_plays_solo(self, cli, server):
        cli(f"{server.command} --protocol solo")
        server.seen.clear()
        command = f"{server.command} --model scripted org/other --protocol action solo --rounds 3"
        assert "limit of 3 calls" in cli(f"{command} --max-calls 3", 3)
        assert [body["model"] for body in server.seen] == ["scripted", "scripted", "org/other"]
        out = cli(command)
        assert {body["model"] for body in server.seen if "partner" not in body["prompt"]} == {"org/other"}
        for text in out, cli("show --out runs/llm"):
            assert "scripted as Alice and org/other as Bob" in text
            assert "solo (scripted)" in text
            assert "solo (org/other)" in text
        with open("runs/llm/action.csv") as file:
            spoke = {(row["round"], row["model"]) for row in csv.DictReader(file)}
        assert spoke == {("1", "scripted"), ("2", "org/other"), ("3", "scripted")}
        assert {"solo-alice.csv", "solo-bob.csv"} < set(contents("runs/llm"))
        assert "need two agents" in cli(f"{command} --agents 3", 2)

    def test_max_calls_stops_cleanly(self, cli, server):
        assert "limit of 5 calls" in cli(f"{server.command} --protocol action --max-calls 5", 3)
        assert len(server.seen) == 5
        cli(f"{server.command} --protocol action")
        assert len({body["seed"] for body in server.seen}) == len(server.seen)

    def test_a_stopped_run_leaves_a_finished_transcript(self, cli, server):
        cli(server.command)
        finished = Path("runs/llm/prob.csv").read_bytes()
        cli(f"{server.command} --rounds 3 --max-calls 0", 3)
        assert Path("runs/llm/prob.csv").read_bytes() == finished
        assert len(transcripts.read("runs/llm/prob.partial.csv").p) == 4

    def test_a_second_run_in_the_folder_is_refused(self, cli, server):
        with runs.locked(Path("runs/llm")):
            assert "another run is using runs/llm" in cli(server.command, 2)
        assert not server.seen
        cli(server.command)

    @posix_only
    @pytest.mark.parametrize("how, repeated", [("SIGKILL", 1), ("SIGINT", 0)])
    def test_a_killed_run_repeats_only_the_call_in_flight(self, cli, server, how, repeated):
        def kill_on_the_sixth(body):
            if len(server.seen) == 6:
                process.send_signal(getattr(signal, how))
                process.stderr.readline()  # it has died, or it says that it is waiting for this reply

        server.fault = kill_on_the_sixth
        command = f"{server.command} --protocol action --workers 1"
        interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        code = "import train; train.printing.Progress.update = lambda *_: None; raise SystemExit(train.main())"
        arguments = [sys.executable, "-c", code, *command.split(), "--out", Path("runs/llm").absolute()]
        with subprocess.Popen(arguments, cwd=ROOT, preexec_fn=interruptible, stderr=subprocess.PIPE) as process:
            assert process.wait(60) in (130, -9)
        cli(command)
        assert len(server.seen) - len({body["seed"] for body in server.seen}) == repeated

    @pytest.mark.skipif("COLLABGAP_TEST_URL" not in os.environ, reason="opt in as docs/chat.md says")
    def test_every_protocol_against_a_real_server(self, cli):
        model = os.environ.get("COLLABGAP_TEST_MODEL", "smol")
        flags = "--preset smoke --protocol action prob sampled full solo --structured --max-tokens 200 --workers 8"
        cli(f"llm --model {model} --base-url {os.environ['COLLABGAP_TEST_URL']} {flags}")
        usage = runs.load("runs/llm")["usage"]
        assert select(usage, "rejected") == [0] * 5
        assert min(select(usage, "tokens")) > 0
        assert len(curve("runs/llm", "success", protocol="action")) == 2


def test_equal_situations_get_independent_replies_unless_they_name_one_draw(server):
    for draw, requests in (None, 3), ("same", 1):
        server.seen.clear()
        with closing(llm.Client("m", server.url)) as client:
            llm.speaker(client, "action")([llm.Situation(["@..", "??.", "?#*"], [], draw)] * 3, None)
        assert len(server.seen) == requests


@pytest.mark.parametrize("grid, moves", [("@..??.?#*", []), (["@..", "??.", "?#*"], "rr")])
def test_a_situation_that_would_give_a_false_prompt_is_refused(grid, moves):
    with pytest.raises(ValueError, match="not a valid situation"):
        llm.Situation(grid, moves)
