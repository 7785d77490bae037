"""Fixtures and sample data that several test files share."""

import os
import runpy
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import gpt
import train
from experiments import model_files, printing, runs

ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)

settings.load_profile("seeded")

torch.set_num_threads(1)

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Every test runs in an empty folder, with no key or server of the developer's."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command line, check its exit status, and return what it printed. Figures only on request.

    After a success that is standard output, and `cli.stderr` holds standard error.
    """

    def run(line, status=0, figures=False):
        monkeypatch.setattr(printing, "can_draw", lambda: figures)
        got = train.main(shlex.split(line))
        out, run.stderr = capsys.readouterr()
        assert got == status, run.stderr
        return out if status == 0 else out + run.stderr

    return run


# Another processor rounds differently, and so trains a different network. So every bound on a trained network's score
# lies at least four standard deviations from the mean of eight seeds. Measure again if you change these flags.
TRAINED = "--preset laptop --size 4 --rounds 2 --steps 100 --layers 3 --n-test 1000 --n-calibrate 500"
TRAINED += " --protocol prob action --calibrate conv --transcripts"
TRAINED_GPT = (
    "--size 4 --rounds 2 --steps 300 --batch 64 --n-test 1000 --n-calibrate 300 --calibrate conv --transcripts"
)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a finished run, whose grid networks are good at 4 × 4 mazes. Copy it before you write to it."""
    folder = tmp_path_factory.mktemp("maze")
    assert train.main(["maze", *TRAINED.split(), "--out", str(folder)]) == 0
    return folder


@pytest.fixture(scope="session")
def trained_gpt(tmp_path_factory):
    """The same for the network that users get: the default GPT, with its reordered text."""
    folder = tmp_path_factory.mktemp("gpt")
    assert train.main(["maze", *TRAINED_GPT.split(), "--out", str(folder)]) == 0
    return folder


@pytest.fixture(params=["trained_gpt", "trained"])
def either_network(request):
    return request.getfixturevalue(request.param)


def record_steps(monkeypatch, interrupt):
    """The list of the training steps that are taken from now on. Ctrl-C comes after number `interrupt`, counted from 1.

    That step is in no checkpoint. Patching gpt.Trainer instead would count as an edit to the training code.
    """
    after_step = model_files.Checkpoints.after_step
    taken = []

    def recorded(checkpoints, trainer, loss):
        taken.append(trainer.done - 1)
        if len(taken) == interrupt:
            raise KeyboardInterrupt
        after_step(checkpoints, trainer, loss)

    monkeypatch.setattr(model_files.Checkpoints, "after_step", recorded)
    return taken


def select(found, key, **arm):
    """One key of the rows that have these values."""
    return [row[key] for row in found if all(row[name] == value for name, value in arm.items())]


def curve(folder, key, **arm):
    return select(runs.load(folder)["rows"], key, **arm)


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, env=os.environ | environment, timeout=200)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def example(name):
    """The names that an example defines."""
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def saying(forecast):
    """A speaker that always gives this forecast."""
    forecast = np.array(forecast, float)
    return lambda view, received: (forecast, forecast)


TEXT = gpt.Config(vocabulary=5, length=9, actions=4, width=16, layers=2)

GRID = replace(TEXT, grid=3)


def random_network(architecture, config):
    torch.manual_seed(0)
    model = architecture(config)
    torch.nn.init.normal_(model.head.weight)
    return model


def random_examples(config):
    tokens = torch.randint(5, (64, 9))
    if not config.grid:
        return gpt.Examples((tokens,), torch.randint(4, (64,)), torch.ones(64))
    inputs = tokens, torch.randint(9, (64, 3)), torch.rand(64, 3, 4).softmax(2)
    return gpt.Examples(inputs, torch.randint(4, (64, 3)), torch.ones(64, 3))


def bayes_forecasts(n, seed=0):
    """Exact posteriors after two Gaussian signals (p) and after the first (prev), and the labels."""
    rng = np.random.default_rng(seed)
    y = rng.integers(4, size=n)
    first = np.eye(4)[y] + rng.normal(size=(n, 4))
    second = np.eye(4)[y] + rng.normal(size=(n, 4))
    p = np.exp(first + second)
    prev = np.exp(first)
    return p / p.sum(1, keepdims=True), prev / prev.sum(1, keepdims=True), y


def divergence(truth, q):
    return (truth * np.log(truth / q)).sum(1).mean()


def dirichlet_forecasts(n, actions, seed=0):
    """Honest forecasts over any number of actions, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    p = rng.dirichlet([0.3] * actions, n)
    return p, rng.multinomial(1, p).argmax(1)


SMOKE = "maze --preset smoke --size 4 --rounds 2"


def contents(folder):
    """Each file's bytes, by its name."""
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
