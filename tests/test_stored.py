"""What each release stored opens whole. Each folder of tests/data was written by the release that it is named after."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import calibrate
import collabgap
import gpt
import llm
import train
from experiments import figures, migrate, runs
from experiments.maze_sets import MazeSource
from tests.chat_server import completion
from tests.support import ROOT, SMOKE, contents, curve, record_steps, select

TINY = "--preset laptop --size 3 --rounds 2 --width 8 --layers 2 --heads 2 --steps 30 --batch 16 --n-test 50"


@pytest.fixture(params=["1.0", "1.1", "1.2", "2.0", "3.0", "3.1"])
def release(request, scratch):
    shutil.copytree(ROOT / "tests/data" / request.param, ".", dirs_exist_ok=True)
    return request.param


@pytest.mark.parametrize("folder", ["grid", "text"])
def test_models_and_results(cli, monkeypatch, release, folder):
    monkeypatch.setattr(gpt, "Trainer", None)  # nothing may be trained
    test = MazeSource(3, 0.3, 2, seed=0).draw("test", 50)
    for protocol in runs.load(folder)["config"]["protocol"]:
        turns = collabgap.converse(train.load_agents(folder, protocol), test.views)
        losses = [collabgap.scores(turn.forecast, test.steps.move)["log_loss"].mean() for turn in turns]
        assert losses == pytest.approx(curve(folder, "log_loss", confidence=1, protocol=protocol), abs=1e-3)
    assert "(correct)" in cli(f"show --out {folder}")
    results = runs.load(folder)
    figure = Figure(layout="constrained")
    figures.mazes(figure, results["rows"], results)
    assert figure.axes[0].lines[0].get_ydata().tolist() == curve(folder, "success", confidence=1, protocol="prob")


def test_a_new_run_keeps_the_stored_one(cli, release):
    stored = contents("grid")
    shown = cli("show --out grid")
    cli(f"{SMOKE} --out grid")
    [old] = Path("grid/old").iterdir()
    assert contents(old)["results.json"] == stored["results.json"]
    assert cli(f"show --out {old}") == shown


def test_a_checkpoint_goes_on_to_the_unbroken_runs_result(cli, monkeypatch, release):
    """The changelog's step: the run names the checkpoint that it found and the one that it wants. Rename it."""
    taken = record_steps(monkeypatch, interrupt=1)
    command = (
        f"maze {TINY} --device cpu --message-floor {runs.load('grid')['config']['message_floor']} --out checkpoint"
    )
    found, wanted = re.findall(r"round1-\w+\.partial\.npz", cli(command, 130))
    Path("checkpoint/models", found).rename(Path("checkpoint/models", wanted))
    cli(command)
    assert taken[:2] == [0, 12]
    assert curve("checkpoint", "log_loss") == pytest.approx(curve("grid", "log_loss", protocol="prob"), abs=1e-3)


def test_the_changelogs_flags_go_on_from_the_default_gpt_of_2_0(cli, monkeypatch):
    shutil.copytree(ROOT / "tests/data/2.0/text-checkpoint", "runs/maze")
    [flags] = re.findall("2.0's network is `(.*?)`", (ROOT / "CHANGELOG.md").read_text("utf-8"))
    command = f"maze {flags} --size 3 --rounds 2 --width 8 --steps 30 --batch 16 --n-train 120 --n-test 50"
    taken = record_steps(monkeypatch, interrupt=1)
    wanted = re.findall(r"round\S+\.npz", cli(command, 130).partition("wants")[2])
    for path, name in zip(sorted(Path("runs/maze/models").iterdir()), wanted, strict=True):
        path.rename(path.with_name(name))
    cli(command)
    assert taken[1:] == list(range(12, 30))


@pytest.mark.parametrize("release", ["3.0", "3.1"])
def test_the_changelogs_flags_go_on_from_the_default_gpt_of_3_0_and_3_1(cli, monkeypatch, release):
    shutil.copytree(ROOT / "tests/data" / release, ".", dirs_exist_ok=True)
    [flags] = re.findall("3.1's network is `(.*?)`", (ROOT / "CHANGELOG.md").read_text("utf-8"))
    command = f"maze {flags} {TINY.removeprefix('--preset laptop')} --n-train 120 --out text-checkpoint"
    taken = record_steps(monkeypatch, interrupt=1)
    found, wanted = re.findall(r"round1-\w+\.partial\.npz", cli(command, 130))
    Path("text-checkpoint/models", found).rename(Path("text-checkpoint/models", wanted))
    cli(command)
    assert taken[:2] == [0, 12]
    assert curve("text-checkpoint", "log_loss")[0] == pytest.approx(curve("text", "log_loss")[0], abs=1e-3)


def test_a_finished_model_is_shown_but_not_reused(cli, release):
    floor = runs.load("grid")["config"]["message_floor"]
    cli(f"maze {TINY} --device cpu --message-floor {floor} --protocol prob action --out grid")
    assert "prob, round 2 of 2: trained" in cli.stderr
    assert "action, round 2 of 2: trained" in cli.stderr


def test_both_calibrators(release):
    expected = {
        "1.0": [0.5233784588, 0.3868706959],
        "1.1": [0.3143270486, 0.3555331234],
        "1.2": [0.3143270486, 0.3555331234],
        "2.0": [0.4691181911, 0.5040320936],
        "3.0": [0.5660886275, 0.5975424458],
        "3.1": [0.5660886275, 0.5975424458],
    }
    forecasts = [calibrator.predict([0.3, 0.7], [0.6, 0.4])[0] for calibrator in calibrate.load("calibrators.json")]
    assert forecasts == pytest.approx(expected[release], abs=1e-6)


def test_an_earlier_releases_calibrators_are_not_replayed_after_an_edit(cli, monkeypatch, release):
    monkeypatch.setattr(calibrate, "_BATCH", 16)
    config = runs.load("chat")["config"]
    before = set(Path("chat/calibrators").iterdir())
    flags = f"--base-url {config['base_url']} --protocol prob --max-calls 0"
    train.main(f"llm --model stand-in --preset smoke --calibrate conv {flags} --out chat".split())
    assert set(Path("chat/calibrators").iterdir()) > before


def test_a_chat_run_replays_without_a_request(cli, release):
    stored = runs.load("chat")
    config = stored["config"]
    flags = f"--base-url {config['base_url']} --protocol {' '.join(config['protocol'])} --max-calls 0"
    assert "(correct)" in cli("show --out chat")
    for _ in range(2):  # the second time, results.json is today's
        out = cli(f"llm --model stand-in --preset smoke --calibrate conv {flags} --out chat")
        assert re.search("(?s)An earlier release fitted.*as an earlier release read them", out)
        assert curve("chat", "log_loss") == pytest.approx(select(stored["rows"], "log_loss"), abs=1e-6)


@pytest.mark.parametrize(
    "protocol, reply, forecast",
    [
        ("action", "Move: down, or rather\nMove: up\nThe goal is 7 cells away.", [0, 0, 1, 0]),
        ("prob", "down: 0.7, right: 0.3\nI am fairly sure.", [0.7, 0.3, 0, 0]),
        ("prob", "I would say [0.1, 0.9, 0, 0].", [0.1, 0.9, 0, 0]),
    ],
)
def test_a_reply_without_a_stored_reading_is_read_as_it_was(server, protocol, reply, forecast):
    """Releases 1.0 and 1.1 took these replies, and stored no readings. Today's rules would ask again."""
    situations = [llm.Situation(["@..", "??.", "?#*"], [])]
    server.always(completion(reply))
    with closing(llm.Client("m", server.url, cache="replies.sqlite")) as client:
        llm.speaker(client, protocol, attempts=1)(situations, None)
    with closing(sqlite3.connect("replies.sqlite")) as database:
        database.executescript("DROP TABLE readings; DROP TABLE upgrades")
    with closing(migrate.Client("m", server.url, cache="replies.sqlite", max_calls=0)) as client:
        assert llm.speaker(client, protocol)(situations, None)[0][0] == pytest.approx(forecast)
        assert client.usage["earlier_readings"] == client.usage["changed_readings"] == 1
