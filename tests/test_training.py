"""Training a network, saving it, and protocols of one's own."""

import os
import re
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import collabgap
import gpt
import maze
import train
from experiments import maze_settings, model_files, printing, runs, transcripts
from experiments.maze_sets import MazeSource
from tests.support import ROOT, SMOKE, TEXT, curve, posix_only, python, random_examples, random_network, record_steps

# The first process saves only once the second has finished the round, and is waiting for it.
SAVE_LATE = """
import os, sys, numpy, torch.distributed as dist, train

savez, barrier = numpy.savez, dist.barrier
numpy.savez = lambda *args, **arrays: barrier() or savez(*args, **arrays)
if os.environ["RANK"] == "1":
    dist.barrier = lambda: barrier() or barrier()
sys.modules["matplotlib"] = None
sys.exit(train.main())
"""


def on_each_trainer(monkeypatch, look):
    resume = model_files.Checkpoints.resume
    monkeypatch.setattr(model_files.Checkpoints, "resume", lambda self, trainer: look(trainer) or resume(self, trainer))


class TestTraining:
    def test_a_loss_that_is_huge_but_finite_is_an_error_and_no_model_is_saved(self, cli, monkeypatch):
        def blow_up(trainer):
            trainer.model.head.bias.data[0] = 1000

        on_each_trainer(monkeypatch, blow_up)
        assert re.search("diverged.*--rate", cli(SMOKE, 2))
        assert not list(Path().rglob("*.npz"))

    def test_a_run_that_blows_up_stops_early_even_if_it_could_recover(self):
        trainer = gpt.Trainer(random_network(gpt.CausalGPT, TEXT), random_examples(TEXT), gpt.Plan(1000, 8, 1e-9))
        with pytest.raises(ValueError, match="diverged"):
            for step in range(50):
                trainer.model.head.bias.data[0] = 1000 * (step < 10)
                trainer.step()

    def test_fit_stops_at_a_huge_loss_too(self, monkeypatch):
        (tokens,), labels, _ = random_examples(TEXT)
        gpt.fit(TEXT, tokens, labels, gpt.Plan(2, 8, 1e-9))  # learning nothing is no error
        monkeypatch.setattr(gpt.Plan, "schedule", lambda plan, step: 1000)
        with pytest.raises(ValueError, match=r"diverged to a loss of \d"):
            gpt.fit(TEXT, tokens, labels, gpt.Plan(2, 8, 0.1))

    @pytest.mark.parametrize("is_built", [True, False])
    def test_a_build_of_torch_without_cuda_is_named(self, cli, monkeypatch, is_built):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
        assert ("no CUDA support" in cli("maze --preset paper", 2)) != is_built

    def test_a_step_is_torchs_adamw_with_clipping_decay_and_rates(self):
        ours, theirs = (random_network(gpt.CausalGPT, TEXT) for _ in range(2))
        examples = random_examples(TEXT)
        plan = gpt.Plan(3, 64, 0.01, "adamw", final_rate=0.01, max_gradient=0.3, weight_decay=0.6, position_rate=3)
        trainer = gpt.Trainer(ours, examples, plan)
        groups = [
            {"params": [theirs.place], "lr": 0.03, "weight_decay": 0.2},
            {"params": [p for p in theirs.parameters() if p.ndim == 2 and p is not theirs.place], "weight_decay": 0.6},
            {"params": [p for p in theirs.parameters() if p.ndim == 1], "weight_decay": 0},
        ]
        optimizer = torch.optim.AdamW(groups, 0.01, betas=(0.9, 0.99))
        for _ in range(3):
            trainer.step()
            optimizer.zero_grad()
            F.cross_entropy(theirs(*examples.inputs), examples.target).backward()
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
            optimizer.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=3e-4, rtol=0)

    @pytest.mark.parametrize("optimizer", ["muon", "adamw"])
    @pytest.mark.parametrize("frozen", ["blocks.0", "place", "blocks|last"])
    def test_what_is_frozen_stays_and_the_rest_is_trained(self, optimizer, frozen):
        model = random_network(gpt.CausalGPT, TEXT)
        before = {name: p.clone() for name, p in model.named_parameters()}
        for name, p in model.named_parameters():
            p.requires_grad_(not re.match(frozen, name))
        plan = gpt.Plan(2, 8, 0.01, optimizer, max_gradient=1, weight_decay=0.1)
        gpt.Trainer(model, random_examples(TEXT), plan).step()
        assert all(torch.equal(p, before[name]) != p.requires_grad for name, p in model.named_parameters())

    def test_every_protocol_draws_the_same_examples_after_the_same_forecast(self, cli, monkeypatch):
        drawn = []
        on_each_trainer(monkeypatch, lambda trainer: drawn.append(trainer._examples))
        cli(f"{SMOKE} --protocol prob action")
        first, prob, action = drawn
        assert torch.equal(prob.weight, action.weight)
        assert len(prob.weight.unique()) > len(first.weight.unique())
        assert action.inputs[2].unique().tolist() == [0, 1]  # the network hears the action alone

    def test_a_state_restores_two_trainers_alike(self):
        examples = random_examples(TEXT)
        first, *others = (
            gpt.Trainer(random_network(gpt.CausalGPT, TEXT), examples, gpt.Plan(6, 8, 0.01)) for _ in "abc"
        )
        first.step()
        state = first.state()
        for _ in range(5):
            first.step()
        for trainer in others:
            trainer.restore(state)
            for _ in range(5):
                trainer.step()
            torch.testing.assert_close(trainer.model.state_dict(), first.model.state_dict(), atol=0, rtol=0)

    def test_one_training_set_serves_all_rounds_even_if_it_is_seen_often(self, cli, monkeypatch):
        labels = []
        on_each_trainer(monkeypatch, lambda trainer: labels.append(trainer._examples.target.tolist()))
        cli(
            "maze --preset paper --size 4 --rounds 3 --width 6 --steps 2 --batch 64 --n-train 9 --n-test 9 --device cpu"
        )
        assert labels == [MazeSource(4, 0.3, 2, seed=0).draw("train", 9).steps.move.tolist()] * 3

    def test_a_gpu_that_fails_is_left_alone_unless_it_is_asked_for(self, cli, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        cli("maze --size 3 --rounds 1 --steps 2 --n-test 9")
        assert "trained on cpu" in cli.stderr
        assert "(correct)" in cli("show")

    @pytest.mark.parametrize("command", ["maze", "sweep", "parity", "claims"])
    def test_the_papers_preset_does_not_start_on_a_cpu_unasked(self, cli, monkeypatch, command):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(gpt, "Trainer", None)
        assert "use --device cpu" in cli(f"{command} --preset paper", 2)

    @pytest.mark.parametrize("command", ["maze --size 3", "parity --bits 4"])
    def test_a_changed_preset_does_not_pass_for_the_papers(self, cli, command):
        out = cli(
            f"{command} --preset paper --layers 1 --steps 1 --batch 4 --n-train 4 --n-test 4 --rounds 1 --device cpu"
        )
        assert re.search("1 layer of.*\n.*not the paper's .* --layers", out)

    def test_the_printed_loss_leaves_the_padding_out(self, cli):
        cli(f"{SMOKE} --rounds 1 --rate 1e-9")  # so the network stays as it starts
        [on_test_mazes] = curve("runs/maze", "log_loss", confidence=1)
        assert float(re.search(r"final loss (\S+)", cli.stderr)[1]) == pytest.approx(on_test_mazes, abs=0.05)

    def test_a_world_size_without_torchrun_is_one_process(self, cli, monkeypatch):
        monkeypatch.setenv("WORLD_SIZE", "1")
        assert "After round 1" in cli(f"{SMOKE} --rounds 1")

    @posix_only
    def test_two_processes_train_like_one_even_if_saving_is_slow(self, cli):
        flags = f"{SMOKE} --steps 5 --batch 15 --protocol prob action"  # the second protocol loads round 1's file
        cli(f"{flags} --out one")
        Path("slow.py").write_text(SAVE_LATE)
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", "2"]
        command = [*torchrun, "slow.py", *flags.split(), "--out", "two"]
        done = subprocess.run(command, capture_output=True, timeout=200, env=os.environ | {"PYTHONPATH": str(ROOT)})
        assert done.returncode == 0, done.stderr
        assert done.stdout.count(b"After round 2") == 1
        assert curve("two", "log_loss") == pytest.approx(curve("one", "log_loss"), abs=1e-3)


def copy_of_the_source(*edits, command=SMOKE, before=""):
    """Run a command in a copy of the source, after replacing each (file, old, new) in it. It returns the output."""
    for path in [*ROOT.glob("*.py"), *ROOT.glob("experiments/*.py")]:
        copy = "copy" / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes())
    for file, old, new in edits:
        text = Path("copy", file).read_text("utf-8")
        assert old in text
        Path("copy", file).write_text(text.replace(old, new), "utf-8")
    code = "import sys, train; sys.modules['matplotlib'] = None; sys.stderr = sys.stdout"
    return python(f"{code}\n{before}\ntrain.main({command.split()})", PYTHONPATH="copy")


SURE = 0.999


def is_sure(forecast):
    return forecast.max(1, keepdims=True) > SURE


def sending_doubt(speaker):
    def speak(view, received):
        forecast, message = speaker(view, received)
        return forecast, message / (2 - is_sure(forecast))

    return speak


def clipping(least):
    def protocol(speaker):
        def speak(view, received):
            forecast, message = speaker(view, received)
            return forecast, message.clip(least)

        return speak

    return protocol


class TestSavedModels:
    def test_another_bias_or_thread_count_reuses_every_round(self, cli):
        cli(SMOKE)
        assert len(re.findall(r"round \d of 2: trained on cpu, final loss \d\.\d+", cli.stderr)) == 2
        torch.set_num_threads(2)
        cli(f"{SMOKE} --anchoring 0.2")
        torch.set_num_threads(1)
        assert len(re.findall(r"round \d of 2: reused", cli.stderr)) == 2

    def test_an_edit_to_the_training_trains_anew_and_deletes_nothing(self, cli):
        cli(SMOKE)
        harmless = [("gpt.py", text, f"{text} edited") for text in ("# (B, actions)", "The paper's GPT", "Lower the")]
        harmless.append(("collabgap.py", "raw = u + confidence *", "raw = u + 0.9 * confidence *"))
        harmless.append(("calibrate.py", "_BATCH = 256", "_BATCH = 128"))
        assert copy_of_the_source(*harmless).count("reused") == 2
        out = copy_of_the_source(("gpt.py", "gradient, 0.15", "gradient, 0.16"))
        assert "the code has changed" in out
        assert "reused" not in out
        assert len(list(Path("runs/maze/models").iterdir())) == 4

    def test_an_edit_during_a_run_does_not_put_old_models_under_the_new_codes_name(self):
        edit = "gpt.py", "rate = plan.rate *", "rate = 0.5 * plan.rate *"
        edit_after_import = "import gpt, pathlib; file = pathlib.Path(gpt.__file__)\n"
        edit_after_import += f"file.write_text(file.read_text('utf-8').replace{edit[1:]}, 'utf-8')"
        command = f"{SMOKE} --rounds 1 --seed 0 1"
        assert copy_of_the_source(command=command, before=edit_after_import).count("trained on") == 2
        assert copy_of_the_source(edit, command=command).count("trained on") == 2

    def test_a_constant_that_a_protocols_helper_reads_is_part_of_the_name(self, cli, monkeypatch):
        monkeypatch.setitem(collabgap.PROTOCOLS, "action", sending_doubt)
        cli(f"{SMOKE} --protocol action")
        monkeypatch.setitem(globals(), "SURE", 0.9999)  # too slight for a few sample messages to show
        cli(f"{SMOKE} --protocol action")
        assert re.findall(r"of 2: (reused|trained)", cli.stderr) == ["reused", "trained"]

    def test_a_later_seed_has_the_name_that_it_has_alone(self):
        copy_of_the_source(command=f"{SMOKE} --rounds 1 --seed 0 1")
        assert "reused" in copy_of_the_source(command=f"{SMOKE} --rounds 1 --seed 1")

    def test_another_text_trains_again(self, cli, monkeypatch):
        command = f"{SMOKE} --rounds 1 --encoding text"
        cli(command)
        backwards = replace(
            maze_settings.PRESETS["smoke"], serialise=lambda *step: maze.serialise(*step)[:, ::-1].copy()
        )
        monkeypatch.setitem(maze_settings.PRESETS, "smoke", backwards)
        cli(command)
        assert "trained on" in cli.stderr

    @pytest.mark.parametrize("flags, models", [("", "runs/maze/models"), ("--models nets", "nets")])
    def test_the_next_run_removes_a_killed_runs_temporary_files(self, cli, flags, models):
        cli(f"{SMOKE} --rounds 1 --calibrate self {flags}")
        litter = [Path(models, "round2-abc.123.tmp"), Path("runs/maze/calibrators/prob.json.123.tmp")]
        mine = Path(models, "notes.tmp")
        for path in *litter, mine:
            path.touch()
        cli(f"{SMOKE} --rounds 1 {flags}")
        assert list(Path().rglob("*.tmp")) == [mine]

    def test_an_edit_to_a_protocols_constant_trains_the_rounds_that_hear_it(self, cli, monkeypatch):
        for least in 0.01, 0.02:
            monkeypatch.setitem(collabgap.PROTOCOLS, "prob", clipping(least))
            cli(SMOKE)
        assert re.findall(r"of 2: (reused|trained)", cli.stderr) == ["reused", "trained"]

    def test_a_model_is_not_shown_by_changed_code(self, cli, monkeypatch):
        cli(f"{SMOKE} --encoding text")
        monkeypatch.setattr(F, "gelu", torch.tanh)
        for command in "show", f"{SMOKE} --encoding text":
            assert re.search("the network's code has changed.* delete that file", cli(command, 2))

    def test_a_model_is_not_shown_under_a_changed_protocol(self, cli, monkeypatch):
        monkeypatch.setitem(collabgap.PROTOCOLS, "prob", clipping(0.01))
        cli(SMOKE)
        monkeypatch.setitem(collabgap.PROTOCOLS, "prob", clipping(0.02))
        assert "the protocol prob has changed" in cli("show", 2)
        monkeypatch.setitem(collabgap.PROTOCOLS, "prob", clipping(0.01))
        assert "(correct)" in cli("show")

    def test_a_first_run_says_nothing_of_other_models_and_trains_round_1_once(self, cli, monkeypatch):
        taken = record_steps(monkeypatch, interrupt=None)
        cli(f"{SMOKE} --steps 3 --protocol prob action --seed 0 1")
        assert "models" not in cli.stderr
        assert len(taken) == 2 * 3 * 3

    def test_one_progress_line_counts_the_steps_that_are_still_to_take(self, cli, monkeypatch):
        cli(f"{SMOKE} --rounds 1")
        shown = []
        monkeypatch.setattr(printing.Progress, "update", lambda line, done, note="": shown.append((done, line.total)))
        cli(f"{SMOKE} --rounds 3 --protocol prob action")
        assert shown[:4] == [(20, 80), (40, 80), (60, 80), (80, 80)]

    @pytest.mark.parametrize("flags", ["--steps 5", "--steps 30", "--optimizer adamw", "--width 8"])
    def test_a_checkpoint_of_other_settings_is_neither_offered_nor_taken(self, cli, monkeypatch, flags):
        monkeypatch.setattr(model_files, "CHECKPOINT_SECONDS", -1)
        record_steps(monkeypatch, interrupt=10)
        cli(SMOKE, 130)
        [stopped] = Path("runs/maze/models").iterdir()
        cli(f"{SMOKE} --rounds 1 {flags}")
        assert "checkpoint" not in cli.stderr

        [finished] = set(Path("runs/maze/models").iterdir()) - {stopped}
        finished.unlink()
        renamed = stopped.rename(model_files.checkpoint(finished))
        assert "has other settings" in cli(f"{SMOKE} --rounds 1 {flags}", 2)
        if flags != "--steps 30":  # an earlier release's has no settings, and is judged by whether it fits
            model_files.write(renamed, model_files.read(renamed)[0], {})
            assert "has other settings" in cli(f"{SMOKE} --rounds 1 {flags}", 2)

    def test_a_new_setting_gets_a_new_file(self, cli):
        for flags in "", "--message-floor 1e-6", "--no-favour-hard", "--rate 0.01", "--wall-density 0.3001":
            cli(f"{SMOKE} --rounds 1 {flags}")
            assert "reused" not in cli.stderr

    @pytest.mark.parametrize("flags", ["", "--encoding text --optimizer adamw --n-train 50"])
    def test_an_interrupted_run_ends_like_an_unbroken_one(self, cli, monkeypatch, flags):
        cli(f"{SMOKE} {flags} --out whole")
        taken = record_steps(monkeypatch, interrupt=28)
        monkeypatch.setattr(model_files, "CHECKPOINT_SECONDS", -1)
        cli(f"{SMOKE} {flags} --out broken", 130)
        cli(f"{SMOKE} {flags} --out broken")
        assert taken[28:] == list(range(7, 20))
        assert runs.load("broken")["rows"] == runs.load("whole")["rows"]

    def test_a_damaged_model_or_a_newer_format_is_named(self, cli, monkeypatch):
        cli(f"{SMOKE} --rounds 1")
        [path] = Path("runs/maze/models").iterdir()
        whole = path.read_bytes()
        for damaged in whole[:100], b"", whole[:2000] + bytes(500) + whole[2500:]:
            path.write_bytes(damaged)
            assert f"{path} is damaged" in cli(f"{SMOKE} --rounds 1", 2)
        path.write_bytes(whole)
        monkeypatch.setattr(model_files, "FORMAT", 0)
        assert "has format 1" in cli(f"{SMOKE} --rounds 1", 2)


class TestProtocols:
    @pytest.fixture(autouse=True)
    def restore_the_table(self):
        table = dict(collabgap.PROTOCOLS)
        yield
        for name in collabgap.PROTOCOLS.keys() - table:
            del collabgap.PROTOCOLS[name]

    def test_action_under_another_name_gives_the_action_arms_figures(self, cli):
        collabgap.PROTOCOLS["again"] = collabgap.sending_actions
        cli(f"{SMOKE} --protocol action again --model oracle gpt --size 3")
        for key in "success", "log_loss", "calibration_loss":
            assert curve("runs/maze", key, protocol="again") == curve("runs/maze", key, protocol="action")

    def test_the_docs_recipe_is_trained_scored_drawn_and_shown(self, cli):
        page = (ROOT / "docs/copying.md").read_text("utf-8")
        [recipe] = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "PROTOCOLS" in code]
        exec(recipe, vars(collabgap).copy())
        assert "with doubt" in cli(f"{SMOKE} --protocol action doubt --transcripts", figures=True)
        assert ((transcripts.read("runs/maze/gpt-doubt.csv").p > 0).sum(1) == 1).all()
        losses = [curve("runs/maze", "log_loss", protocol=name)[1] for name in ("doubt", "action")]
        assert losses[0] != losses[1]
        assert re.search(r"doubt\n.* sent\n.* \w+ \d+%\n", cli("show"))

        test = MazeSource(4, 0.3, 2, seed=0).draw("test", 100)
        first, second = collabgap.converse(train.load_agents("runs/maze", "doubt", "cpu"), test.views)
        assert first.message.sum(1).tolist() == (0.5 + 0.5 * (first.forecast.max(1) > 0.9)).tolist()
        assert maze.success(second.forecast, test.steps).mean() == curve("runs/maze", "success", protocol="doubt")[1]
