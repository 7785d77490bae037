"""The examples, the docs, and each module on its own."""

import importlib
import io
import re
import runpy
import shutil
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import train
from experiments import chat, runs, show, transcripts
from tests.chat_server import completion
from tests.support import (
    ROOT,
    example,
    python,
)


class TestChatExample:
    def test_the_client_example_pays_once(self, server, capsys):
        server.always(completion("Move: right"))
        main = runpy.run_path(ROOT / "examples/chat_client.py")["main"]
        for sent in 3, 0:
            main(server.url, "m")
            assert capsys.readouterr().out == "right\n" * 3 + f"3 calls, {sent} requests sent, 21 tokens\n"

    def test_calibration_repairs_a_favourite_answer_and_probabilities_then_beat_actions(self, server):
        def favour_boston(body):
            """Three replies of five say Boston. The others name its record's cities, or the one that it also heard."""
            record, _, heard = body["prompt"].partition("Your partner")
            cities = re.search(r"says (\w+) or (\w+)", record).groups()
            agreed = [city for city in cities if city in heard] or cities
            return completion([agreed[0], agreed[-1], "Boston", "Boston", "Boston"][len(server.seen) % 5])

        server.fault = favour_boston
        main = runpy.run_path(ROOT / "examples/own_chat_task.py")["main"]
        with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")):  # as on Windows
            accuracy = main(server.url, "m", n_calibrate=24, n_test=16)
        assert accuracy["raw prob"] == accuracy["raw action"] < 0.5  # both always decide on Boston
        assert accuracy["calibrated prob"] > accuracy["calibrated action"] > accuracy["raw action"] + 0.2
        assert Path("runs/own-chat/prob.json").exists()


DOCS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

MODULES = ["collabgap", "parity", "maze", "gpt", "calibrate", "llm", "train"]

NEIGHBOURS = ["llm_client", "llm_replies"]  # of llm.py

MODULES += NEIGHBOURS


class TestExamples:
    def test_the_walkthrough_gains_by_talking(self):
        """So short a run cannot rank the protocols reliably. test_the_maze_oracle ranks them with exact agents."""
        success = example("walkthrough")["main"](updates=80, mazes=100)
        alone = success["probabilities"][0]
        assert success["probabilities"][-1] > alone + 0.2
        assert success["actions"][-1] > alone + 0.05
        assert success["calibrated"][-1] > alone + 0.1

    def test_the_five_conditions_on_another_task(self, cli, capsys):
        accuracy = example("own_task")["main"](steps=60)
        assert accuracy["probabilities"][1] > accuracy["actions"][1] + 0.1
        assert accuracy["conversation-calibrated"][1] > accuracy["biased"][1] + 0.15
        assert len(re.findall(r"win back .*\[", capsys.readouterr().out)) == 2
        assert Path("runs/own-task/figure.png").exists()
        log = transcripts.read("runs/own-task/biased.csv")
        assert np.mean((log.p.argmax(1) == log.label)[log.round == 2]) == pytest.approx(accuracy["biased"][1])

    def test_forests_on_halves_of_digits_gain_by_talking(self):
        alone, *_, together = example("digits")["main"](trees=5)["probabilities"]
        assert together > alone + 0.04

    def test_two_frozen_classifiers_gain_by_calibration_and_the_winner_is_named(self, capsys):
        loss = example("two_classifiers")["main"](splits=1)
        assert loss["calibrated, the paper's MLP"] < loss["their mean"] < min(loss["Alice alone"], loss["Bob alone"])
        assert f'is that of "{min(loss, key=loss.get)}"' in capsys.readouterr().out

    def test_the_oracle_on_another_task(self):
        accuracy = example("own_oracle")["main"]()
        assert accuracy["probabilities"][-1] == 1 > accuracy["actions"][-1]

    def test_an_agent_of_ones_own(self):
        first, second = example("own_agent")["main"]()
        assert second > first

    def test_forecasts_of_ones_own(self, capsys):
        example("own_forecasts")
        raw, calibrated = map(float, re.findall(r"log loss: (.*)", capsys.readouterr().out))
        assert calibrated < raw - 0.03

    def test_what_if(self, cli):
        cli("maze --preset smoke --steps 40 --rounds 2 --confidence 1 --anchoring 0 --out runs/grid")
        success = example("what_if")["main"](mazes=40, steps=2)
        assert len(success) == 11
        assert success["only Alice biased + conv"] > success["only Alice biased"]


TEXT = "".join(page.read_text("utf-8") for page in DOCS)

COMMANDS = [line.strip() for line in re.findall(r"python train\.py ([a-z]+[^`#\n]*)", TEXT)]


class TestDocs:
    @pytest.mark.parametrize("line", sorted(set(COMMANDS)))
    def test_every_command_is_accepted(self, cli, monkeypatch, line):
        stop = Mock(side_effect=KeyboardInterrupt)
        for module, name in (train, "_experiment"), (chat, "dry_run"), (show, "run"):
            monkeypatch.setattr(module, name, stop)
        cli(line, 0 if "--help" in line else 130)

    def test_each_subcommands_first_command_runs(self, cli, server):
        """tests/test_claims.py runs `claims`."""
        shutil.copytree(ROOT / "examples", "examples")
        small = {
            "maze": "--preset smoke --size 4 --rounds 2",
            "show": "",
            "sweep": "--preset smoke --size 4 --rounds 2 --confidence 0.3 --round-to 1",
            "parity": "",
            "warmup": "",
            "calibrate examples/panel": "--folds 2",
            "llm": f"--preset smoke --base-url {server.url}",
        }
        for command, flags in small.items():
            line = next(line for line in COMMANDS if line.startswith(command))
            assert cli(f"{line} {flags}")
        for code in re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL):
            if "PROTOCOLS" not in code:  # test_training.py runs that recipe
                exec(code, {})

    def test_the_loss_by_hand_prints_what_its_comments_say(self, capsys):
        [code] = [code for code in re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL) if "calibration_loss" in code]
        exec(code, {})
        assert capsys.readouterr().out.split() == re.findall(r"# (\S+)", code) == ["0.000", f"{0.25 * 2**0.5:.3f}"]

    def test_the_dice_print_what_their_comment_says(self, capsys):
        [code] = [code for code in re.findall(r"```python\n(.*?)```", TEXT, re.DOTALL) if "collabgap.oracle" in code]
        exec(code, {})
        assert capsys.readouterr().out.split() == re.findall(r"\d\.\d\d", code)

    def test_section_4s_table_is_the_commands(self, cli):
        cli("parity --alphas 0.075 0.2 --confidence 0.3 --anchoring 0.5 --calibrate self conv")
        *_, by_self, by_conv = runs.load("runs/parity")["conversations"]
        alice, bob = by_conv["messages"]
        columns = by_conv["worlds"]["p*"], alice, by_conv["reports"][1], by_self["messages"][1], bob
        rows = [re.findall(r"0\.\d+", line) for line in re.findall(r"(?m)^\| [−+]1 .*", TEXT)]
        assert np.array(rows, float) == pytest.approx(np.transpose(columns))

    def test_the_names_and_links_exist(self):
        names = re.findall(rf"`({'|'.join(MODULES)})\.(?!py`)(\w+)", TEXT)
        assert len(names) > 25
        assert [(module, name) for module, name in names if not hasattr(importlib.import_module(module), name)] == []
        paths = [ROOT / path for path in re.findall(r"(?:experiments|examples|bench)/\w+\.py", TEXT)]
        for page in DOCS:
            paths += [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]
        assert [path for path in paths if not path.exists()] == []

    def test_links_lead_to_headings(self):
        for page in [*DOCS, ROOT / "CHANGELOG.md"]:
            for file, anchor in re.findall(r"\]\(([\w/.]*)#([^)]+)\)", page.read_text("utf-8")):
                headings = re.findall("(?m)^#+ (.*)", (page.parent / (file or page.name)).read_text("utf-8"))
                assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    @pytest.mark.parametrize(
        "module, check",
        [
            ("collabgap", "oracle([0, 1])([0, 1], None)[0].tolist() == [[1, 0], [0, 1]]"),
            ("parity", "excess_loss([0.25, 0.125], 1) == 0.125**2"),
            ("maze", "generate(2, rng=0).shape == (2, 6, 6)"),
            ("calibrate", "MLP().fit([[0.9, 0.1]] * 4, [0, 0, 1, 1]).predict([0.9, 0.1])[0] < 0.9"),
            ("gpt", "CausalGPT(Config(3, 2, 4)).forecast([[0, 1]]).shape == (1, 4)"),
            ("llm", "read_move('Move: up').argmax() == 2"),
            ("llm_client", "Client('m', 'http://127.0.0.1:1/v1').map(len, ['ab']) == [2]"),
            ("llm_replies", "answer('<think>Hm.</think>Yes') == 'Yes'"),
        ],
    )
    def test_a_module_works_alone_in_an_empty_folder(self, module, check):
        copied = [module, *NEIGHBOURS] if module == "llm" else [module]
        for name in copied:
            shutil.copy(ROOT / f"{name}.py", ".")
        absent = [name for name in (*MODULES, "experiments") if name not in copied]
        if module == "llm_client":
            absent.append("numpy")
        if module != "gpt":
            absent.append("torch")
        code = f"import sys; sys.modules |= dict.fromkeys({absent}); from {module} import *; print({check})"
        assert python(code).strip() == "True"

    def test_the_root_and_the_package_hold_the_same_modules(self):
        listed = re.search(r"py-modules = \[(.*?)\]", (ROOT / "pyproject.toml").read_text("utf-8"), re.DOTALL)[1]
        assert set(re.findall(r"\w+", listed)) == set(MODULES)
        assert {path.stem for path in ROOT.glob("*.py")} == {*MODULES, "test_all"}
