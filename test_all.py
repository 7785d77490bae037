"""All tests: a class for each module, then one for each experiment. Each compares with something independent."""

import ast
import csv
import functools
import graphlib
import hashlib
import importlib
import itertools
import json
import math
import os
import pickle
import random
import re
import runpy
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import tracemalloc
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import asdict, replace
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import calibrate
import collabgap
import gpt
import llm
import llm_client
import llm_replies
import maze
import parity
import report
import train
import transcripts
from experiments import (
    chat_models,
    claims,
    configs,
    cores,
    devices,
    effects,
    figure3,
    figures,
    folders,
    idle_flags,
    maze_claims,
    maze_networks,
    mazes,
    memory,
    output,
    rows,
    saved_models,
    tables,
    theorems,
    training,
)
from experiments.arms import Arm, with_protocol
from experiments.maze_sets import MazeSource

ROOT = Path(__file__).parent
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

    After a success that is standard output, and `cli.news` holds standard error.
    """

    def run(line, status=0, figures=False):
        monkeypatch.setattr(output, "can_draw", lambda: figures)
        got = train.main(shlex.split(line))
        out, run.news = capsys.readouterr()
        assert got == status, run.news
        return out if status == 0 else out + run.news

    return run


def select(found, key, **arm):
    """One key of the rows that have these values."""
    return [row[key] for row in found if all(row[name] == value for name, value in arm.items())]


def curve(folder, key, **arm):
    return select(report.load(folder)["rows"], key, **arm)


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


# collabgap.py


def exact_conversation(views, labels, weights, protocol):
    """Five rounds of Bayes' rule, by brute force and in fractions."""
    heard = [()] * len(labels)
    for k in range(5):
        knowledge = list(zip(views[k % len(views)], heard, strict=True))
        mass = defaultdict(lambda: [Fraction(0)] * 3)
        for known, label, weight in zip(knowledge, labels, weights, strict=True):
            mass[known][label] += weight
        forecasts = [tuple(m / sum(mass[known]) for m in mass[known]) for known in knowledge]
        yield forecasts
        if protocol == "prob":
            heard = forecasts
        elif protocol == "action":
            heard = [p.index(max(p)) for p in forecasts]
        else:
            heard = list(zip(heard, forecasts, strict=True))


class TestGame:
    def test_the_loop_passes_each_agent_its_view_and_the_last_message(self):
        def speaker(view, received):
            return np.zeros((1, 2)), f"{received or ''}{view}"

        turns = collabgap.converse([speaker] * 5, "abc")
        assert [turn.message for turn in turns] == ["a", "ab", "abc", "abca", "abcab"]
        assert collabgap.converse([None, None, speaker], "abc", turns[:2])[-1].message == "abc"

    def test_each_round_is_trained_on_the_round_before_and_plays_once(self):
        fitted = []
        spoken = []

        def speak(view, received):
            spoken.append(view)
            return None, f"{received or ''}{view}"

        def fit(view, received):
            fitted.append((view, received))
            return speak

        assert collabgap.train_rounds(fit, "ab", 3) == [speak] * 3
        assert fitted == [("a", None), ("b", "a"), ("a", "ab")]
        assert spoken == ["a", "b"]

    def test_an_action_is_the_first_mode_and_the_forecast_is_kept(self):
        p = [[0.4, 0.4, 0.2], [0.1, 0.2, 0.7]]
        forecast, message = collabgap.sending_actions(saying(p))(None, None)
        assert forecast.tolist() == p
        assert message.tolist() == [[1, 0, 0], [0, 0, 1]]

    def test_bias_by_hand(self):
        p = np.array([[0.9, 0.1]])
        assert collabgap.bias(0.5, 0.5)(p, np.array([[0.2, 0.8]]))[0] == pytest.approx([0.55, 0.45])
        assert collabgap.bias(0.5, 0.5)(p, None)[0] == pytest.approx([0.7, 0.3])
        assert collabgap.bias(2, clip=False)(p, None)[0] == pytest.approx([1.3, -0.3])
        assert collabgap.bias(2)(p, None)[0] == pytest.approx([1, 0])

    @pytest.mark.parametrize("protocol", ["prob", "action", "history"])
    def test_the_oracle_matches_brute_force_in_fractions(self, protocol):
        for seed in range(60):
            rng = np.random.default_rng(seed)
            views = rng.integers(5, size=(2 + seed % 2, 40))
            labels = rng.integers(3, size=40)
            tenths = rng.integers(1, 4, 40)  # 0.1 + 0.2 is not 0.3 in floats
            speaker = with_protocol(collabgap.oracle(labels, tenths / 10), protocol)
            exact = exact_conversation(views.tolist(), labels, [Fraction(int(t), 10) for t in tenths], protocol)
            for turn, forecasts in zip(collabgap.converse([speaker] * 5, views), exact, strict=True):
                assert turn.forecast == pytest.approx(np.array(forecasts, float), abs=1e-13)
                assert len(np.unique(turn.forecast, axis=0)) == len(set(forecasts))

    def test_the_oracle_keeps_near_messages_apart(self):
        assert collabgap.partition(np.array([0.3, 0.1 + 0.2, 0.3 + 1e-12])).tolist() == [0, 0, 1]

    @pytest.mark.parametrize(
        "labels, message",
        [
            (np.broadcast_to(0.5, (2**40, 2)), "too large"),
            ([0.2, 0.9, 1.0], "label 0.2 is not an action"),
            ([0, -1], "label -1 is not an action"),
            ([[0.5, 0.5], [math.nan, 1]], "hold nan"),
        ],
    )
    def test_the_oracle_refuses_what_is_no_table_of_labels(self, labels, message):
        with pytest.raises(ValueError, match=message):
            collabgap.oracle(labels)

    def test_scores_by_hand(self):
        scores = collabgap.scores([[0.7, 0.2, 0.1]], np.array([1]))
        assert [values[0] for values in scores.values()] == pytest.approx([0, 0.49 + 0.64 + 0.01, -math.log(0.2)])

    def test_scores_read_a_column_of_labels_and_refuse_wrong_ones(self):
        p = [[0.7, 0.3], [0.6, 0.4]]
        assert collabgap.scores(p, [[0], [1]])["accuracy"].tolist() == [1, 0]
        for labels in [0, -1], [0, 2], [0, 0.5], [0, 1, 1]:
            with pytest.raises(ValueError, match="label"):
                collabgap.scores(p, labels)

    def test_a_lost_conversation_is_never_the_first_action(self):
        speaker = saying([[0.9, 0.1], [math.nan, math.nan]])
        to_first_action = collabgap.reporting(speaker, lambda p, previous: np.eye(2)[p.argmax(1)])
        for wrapped in collabgap.sending_actions(speaker), to_first_action:
            forecast, message = wrapped(None, None)
            assert message[0].tolist() == [1, 0]
            assert np.isnan(message[1]).all()
            scores = collabgap.scores(forecast, [0, 0])
            assert scores["accuracy"].tolist() == [1, 0]
            assert scores["squared_loss"][1] == 2

    def test_calibration_leaves_lost_conversations_out(self):
        speakers = [saying([[0.9, 0.1]] * 200 + [[math.nan, math.nan]] * 200)] * 2
        labels = np.array([1] * 200 + [0] * 200)
        repaired = collabgap.calibrate_rounds(
            speakers, [None], lambda p, prev: calibrate.MLP().fit(p, labels, prev).predict
        )
        forecast = collabgap.converse(repaired, [None])[-1].forecast
        assert forecast[0, 1] > 0.9
        assert np.isnan(forecast[200:]).all()

    def test_an_interval_counts_groups_and_not_their_copies(self):
        values = np.arange(1000) < 300
        margin = 1.645 * math.sqrt(0.3 * 0.7 / 1000)
        expected = pytest.approx((0.3 - margin, 0.3 + margin), abs=0.002)
        assert collabgap.interval(values) == expected
        assert collabgap.interval(np.tile(values, 9), groups=np.tile(np.arange(1000), 9)) == expected

    def test_one_group_gives_no_interval(self):
        assert collabgap.interval([0, 1, 1], groups=["q"] * 3) == (-math.inf, math.inf)

    @pytest.mark.parametrize(
        "call, message",
        [
            (lambda: collabgap.scores([[70, 30]], [0]), "has sum 100"),
            (lambda: collabgap.scores([[2.2, -0.7]], [0]), "has sum 1.5"),
            (lambda: collabgap.bias(0.5)([[70, 30]], None), "has sum 100"),
            (lambda: collabgap.bias(0.5, 0.5)(np.eye(2), np.array([[0], [1]])), "previous message has shape"),
            (lambda: collabgap.bias(0.5, math.nan), "no bias"),
            (lambda: collabgap.rounding(1)(np.array([[70, 30]]), None), "has sum 100"),
            (lambda: collabgap.sending_actions(saying([[0.9], [0.1]]))(None, None), "two or more actions"),
            (lambda: collabgap.interval([0, 1, 1], [5, 5, 6]), "pass them as groups="),
            (lambda: collabgap.interval(np.eye(3)), "one number for each row"),
            (lambda: collabgap.oracle(pd.Series(["cat", "dog"])), "number the actions"),
            (lambda: collabgap.partition([1, 2], [1]), "a row for every world"),
        ],
    )
    def test_what_would_give_a_wrong_number_is_refused(self, call, message):
        with pytest.raises(ValueError, match=message):
            call()

    def test_an_unclipped_report_keeps_its_squared_loss_and_has_no_negative_log_loss(self):
        with pytest.warns(UserWarning, match="negative numbers"):
            scores = collabgap.scores([[1.25, -0.25]], [0])
        assert [values[0] for values in scores.values()] == [1, 0.125, 0]

    def test_tables_are_not_read_against_their_names(self):
        p = pd.DataFrame({"p_yes": [0.9, 0.2] * 10, "p_no": [0.1, 0.8] * 10})
        assert collabgap.bias(0.5, 0.5)(p, p[["p_no", "p_yes"]]) == pytest.approx(p.to_numpy())
        assert collabgap.scores(p[["p_no", "p_yes"]], [True, False] * 10)["accuracy"].all()
        for names in p.columns, ["spam", "ham"], [1.0, 0.0]:
            with pytest.raises(ValueError, match="a position or a name"):
                collabgap.scores(p.set_axis(names, axis=1), [True, False] * 10)
        with pytest.warns(UserWarning, match="different orders"):
            collabgap.scores(pd.DataFrame(p.to_numpy()), pd.Series([0, 1] * 10)[::-1])
        with pytest.warns(UserWarning, match="read as a position"):
            assert collabgap.scores(p, [0, 1] * 10)["accuracy"].all()

    def test_missing_values_and_images_are_views_too(self):
        assert collabgap.partition([-math.inf, 1, math.nan, 2, math.nan]).tolist() == [0, 1, 3, 2, 3]
        assert collabgap.partition(pd.DataFrame({"a": ["x", None, "x"], "b": [1, 1, 1]})).tolist() == [0, 1, 0]
        assert collabgap.partition(pd.DataFrame({"a": [0.0, -0.0], "b": [True, True]})).tolist() == [0, 0]
        assert collabgap.partition(np.array([np.eye(2), np.ones((2, 2)), np.eye(2)])).tolist() == [0, 1, 0]


class TestCrossFitting:
    @pytest.mark.parametrize("kind", [list, np.array, lambda x: pd.Series(x, index=np.array(x)[::-1])])
    @pytest.mark.parametrize("message_kind", [list, np.array])
    def test_a_message_is_about_its_own_row_from_a_fit_that_saw_none_of_its_group(self, kind, message_kind):
        fits = []

        def fit(view, received, labels):
            assert list(labels) == [-row for row in view]
            assert received is None or list(received) == [f"{row} unseen" for row in view]
            fits.append(len(view))
            seen = {row // 3 for row in view}
            said = {True: "seen", False: "unseen"}
            return lambda view, received: (None, message_kind([f"{row} {said[row // 3 in seen]}" for row in view]))

        view = kind(list(range(24)))
        labels = kind([-row for row in range(24)])
        speakers = collabgap.cross_fit_rounds(fit, [view, view], labels, 3, 4, groups=[f"g{i // 3}" for i in range(24)])
        assert fits == [24, 18, 18, 18, 18] * 2 + [24]
        assert list(speakers[-1]([0], None)[1]) == ["0 seen"]

    def test_data_frames_stay_data_frames(self):
        def fit(view, received, labels):
            assert received is None or received.equals(view)
            return lambda view, received: (None, view)

        view = pd.DataFrame({"a": np.arange(10.0)}, index=list("qwertyuiop"))
        assert len(collabgap.cross_fit_rounds(fit, [view], range(10), rounds=3)) == 3

    def test_a_history_is_passed_on_and_the_folds_are_shuffled(self):
        heard = []

        def fit(view, received, labels):
            heard.append((view, received))
            return collabgap.sending_history(lambda view, received: (None, 2 * view))

        view = np.arange(20)
        collabgap.cross_fit_rounds(fit, [view], view, rounds=3, folds=2)
        assert np.array_equal(heard[-1][1], [2 * view, 2 * view])
        assert len(set(np.diff(heard[1][0]))) > 1

    @pytest.mark.parametrize(
        "labels, folds, message",
        [
            ([0, 1], 2, "the same rows"),
            ([0, 1, 1], 4, "folds=4"),
            ([0, 1, 1], 1, "folds=1"),
            ([0, 1, 2], 3, "2 of the 3"),
        ],
    )
    def test_what_cannot_be_cross_fitted_is_refused(self, labels, folds, message):
        with pytest.raises(ValueError, match=message):
            collabgap.cross_fit_rounds(lambda *rows: saying([[0.5, 0.5]]), [[7, 8, 9]], labels, 2, folds)


# parity.py


class TestParity:
    def test_the_posterior_by_hand(self):
        forecast = parity.posterior(np.array([[1, -1], [-1, -1]]), [0.2, 0.1])
        assert forecast[:, 1] == pytest.approx([0.5 + 0.2 - 0.1, 0.5 - 0.2 + 0.1])

    def test_bits_of_zero_and_one_and_huge_tables_are_refused(self):
        with pytest.raises(ValueError, match="a bit is 0"):
            parity.posterior(np.array([[1, 0]]), [0.2, 0.1])
        with pytest.raises(ValueError, match="memory"):
            parity.worlds(30)

    def test_tokens_by_hand(self):
        assert parity.tokens(np.array([[1, -1]]), np.array([[0.255, 0.745]])).tolist() == [[1, 0, 7, 4]]


# maze.py


def induced_paths(walls):
    """Depth-first search, with no bit sets."""
    size = len(walls)

    def extend(path):
        if path[-1] == (size - 1, size - 1):
            yield path
            return
        for dy, dx in (1, 0), (0, 1), (-1, 0), (0, -1):
            y = path[-1][0] + dy
            x = path[-1][1] + dx
            is_open = 0 <= y < size and 0 <= x < size and not walls[y, x]
            if is_open and all(abs(y - a) + abs(x - b) > 1 for a, b in path[:-1]):
                yield from extend([*path, (y, x)])

    return list(extend([(0, 0)]))


class TestMaze:
    VIEW = np.array([[3, 0, 2, 1, 2, 0, 2, 0, 4, 5]], np.int8)  # @.? #?. ?.* with the walker in cell 5

    @pytest.mark.parametrize("size", range(3, 8))
    def test_a_maze_has_one_solution_and_the_labels_follow_it(self, size):
        walls = maze.generate(100, size, rng=size)
        steps = maze.solve(walls)
        names = {(1, 0): "down", (0, 1): "right", (-1, 0): "up", (0, -1): "left"}
        for i, grid in enumerate(walls):
            [path] = induced_paths(grid)
            assert steps.cell[steps.maze == i].tolist() == [y * size + x for y, x in path[:-1]]
            moves = [names[b[0] - a[0], b[1] - a[1]] for a, b in itertools.pairwise(path)]
            assert [maze.MOVES[move] for move in steps.move[steps.maze == i]] == moves

    def test_mazes_have_the_papers_statistics(self):
        walls = maze.generate(30_000, rng=0)
        moves = maze.solve(walls).move
        assert np.bincount(moves) / len(moves) == pytest.approx([0.489, 0.489, 0.011, 0.011], abs=0.001)
        assert len(moves) / len(walls) == pytest.approx(10.5, abs=0.07)
        assert walls.sum() / len(walls) / 34 == pytest.approx(0.390, abs=0.002)

    def test_the_largest_empty_grid_takes_little_memory(self):
        tracemalloc.start()
        [walls] = maze.generate(1, 7, 0.0, rng=0)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 200e6
        assert len(induced_paths(walls)) == 1

    def test_the_exact_prior_is_the_generators(self):
        walls, chance = maze.prior(3)
        counts = Counter(grid.tobytes() for grid in maze.generate(100_000, 3, rng=0))
        assert len(counts) == len(walls)
        assert [counts[grid.tobytes()] / 100_000 for grid in walls] == pytest.approx(chance, abs=0.003)

    @pytest.mark.parametrize("agents", [1, 2, 3])
    def test_views_are_disjoint_and_complete(self, agents):
        walls = maze.generate(50, rng=0)
        steps = maze.solve(walls)
        views = np.array(maze.views(walls, maze.deal(walls, agents, 0), steps, agents))
        inner_cells = views[:, :, 1:-2]
        assert ((inner_cells != maze.SYMBOLS.index("?")).sum(0) == 1).all()
        assert (inner_cells.min(0) == walls.reshape(50, 36)[steps.maze, 1:-1]).all()

    def test_a_deal_among_more_agents_is_refused(self):
        walls = maze.generate(5, rng=0)
        with pytest.raises(ValueError, match="pass agents=3"):
            maze.views(walls, maze.deal(walls, 3, 0), maze.solve(walls))

    def test_an_example_as_the_paper_writes_it(self):
        def spelt(message):
            [tokens] = maze.serialise(self.VIEW, message, 2)
            return "".join(maze.CHARACTERS[token] for token in tokens)

        assert spelt(None) == "..?#?@?.*="
        assert spelt(np.array([[0.256, 0.7, 0.044, 0]])) == "..?#?@?.*26700400="
        assert spelt(np.array([[0, 1, 0, 0]])) == "..?#?@?.*00990000="

    def test_the_released_text(self):
        [text] = maze.text_tokens(self.VIEW, np.array([[1, 0.256, 0, 0]]), 2)
        assert "".join(maze.ALPHABET[token] for token in text) == "@.?#?.?.* 12 1.00 0.26 0.00 0.00"

    def test_grid_tokens_serve_every_step_once(self):
        view = MazeSource(6, 0.3, 2, seed=0).draw("test", 300).views[0]
        cells, served = maze.grid_tokens(view)
        assert served[served >= 0].tolist() == list(range(len(view)))
        assert 300 < len(cells) < 330
        sequence, _ = np.nonzero(served >= 0)
        assert (cells[sequence] == view[:, :-1]).all()

    def test_a_lost_step_fails_its_maze(self):
        steps = maze.Steps(maze=np.array([0, 1]), cell=np.array([0, 0]), move=np.array([0, 0]))
        assert maze.success(np.array([[1, 0, 0, 0], [math.nan] * 4]), steps).tolist() == [True, False]

    @pytest.mark.parametrize(
        "text",
        [
            "@..##.##*=rrdd\n@##.##..*=ddrr",
            "@..##.##*\r\n\r\n@##.##..* = DDRR\r\n",
            "Mazes...\n\n@ . .\n# # .\n# # *\n\n\n@##\n.##\n..*\n=ddrr",
        ],
    )
    def test_maze_files(self, text):
        assert maze.dumps(maze.loads(text, 3)) == "@..##.##*=rrdd\n@##.##..*=ddrr\n"

    @pytest.mark.parametrize("first", ["S..##.##G", "S0011011E=rrdd", "S00\n110\n11E\n"])
    def test_a_bad_first_maze_is_not_taken_for_a_title(self, first):
        with pytest.raises(ValueError, match="line 1: unknown character 's'"):
            maze.loads(f"{first}\n@..##.##*", 3)


# gpt.py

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


def as_torch_layer(block):
    """torch's own transformer layer, with this block's weights."""
    layer = torch.nn.TransformerEncoderLayer(16, 4, 64, 0, "gelu", batch_first=True, norm_first=True, bias=False)
    layer.self_attn.in_proj_weight.data = torch.cat([block.query.weight, block.key.weight, block.value.weight])
    layer.self_attn.out_proj.weight = block.out.weight
    layer.linear1.weight = block.up.weight
    layer.linear2.weight = block.down.weight
    return layer


class TestNetworks:
    def test_attention_matches_torchs(self):
        torch.manual_seed(0)
        q, k, v = torch.randn(3, 2, 4, 9, 8)
        bias = torch.randn(4, 9, 9)
        torch.testing.assert_close(gpt.attention(q, k, v, bias), F.scaled_dot_product_attention(q, k, v, bias))

    def test_the_gpt_is_torchs_causal_transformer(self):
        model = random_network(gpt.CausalGPT, TEXT)
        tokens = torch.randint(5, (8, 7))  # shorter than the longest
        x = model.embed(tokens) + model.place[:7]
        for block in (*model.blocks, model.last):
            x = as_torch_layer(block)(x, torch.nn.Transformer.generate_square_subsequent_mask(7))
        torch.testing.assert_close(model(tokens), model.head(model.norm(x[:, -1])), atol=1e-4, rtol=0)

    @pytest.mark.parametrize("optimizer", ["adamw", "muon"])
    def test_fit_learns_and_the_trainer_is_the_same_loop(self, optimizer):
        tokens = np.random.default_rng(0).integers(4, size=(500, 9))
        labels = tokens[:, 2]
        plan = gpt.Plan(steps=100, batch=32, rate=0.01, optimizer=optimizer, seed=3)
        fitted = gpt.fit(TEXT, tokens, labels, plan)
        assert (fitted.forecast(tokens).argmax(1).numpy() == labels).mean() > 0.95

        torch.manual_seed(3)
        examples = gpt.Examples((torch.tensor(tokens),), torch.tensor(labels), torch.ones(500))
        trainer = gpt.Trainer(gpt.CausalGPT(TEXT), examples, plan)
        while trainer.done < plan.steps:
            trainer.step()
        torch.testing.assert_close(trainer.model.forecast(tokens), fitted.forecast(tokens), atol=1e-3, rtol=0)

    @pytest.mark.parametrize(
        "tokens, labels, message",
        [
            ([[0, 1]], [[1]], "give shapes"),
            ([[0, 5]], [1], "from 0 to 4"),
            ([[0]], [-1], "from 0 to 3"),
            ([[0] * 10], [1], "too long"),
        ],
    )
    def test_fit_refuses_wrong_examples(self, tokens, labels, message):
        with pytest.raises(ValueError, match=message):
            gpt.fit(TEXT, tokens, labels, gpt.Plan(1, 1, 0.01))

    def test_fit_leaves_the_callers_random_state_and_reads_pandas_by_position(self):
        tokens = np.random.default_rng(0).integers(4, size=(50, 9))
        plan = gpt.Plan(5, 8, 0.01)
        before = torch.get_rng_state()
        expected = gpt.fit(TEXT, tokens, tokens[:, 0], plan).forecast(tokens)
        assert torch.equal(torch.get_rng_state(), before)
        table = pd.DataFrame(tokens, index=range(49, -1, -1))
        assert torch.equal(gpt.fit(TEXT, table, table[0], plan).forecast(table), expected)
        assert torch.equal(gpt.fit(TEXT, tokens.astype(np.uint16), tokens[:, 0], plan).forecast(tokens), expected)

    @pytest.mark.parametrize(
        "call, message",
        [
            (lambda: gpt.CausalGPT(TEXT).forecast([[0.7, 1.2]]), "whole numbers"),
            (lambda: gpt.CausalGPT(TEXT).forecast([0, 1]), "give tokens"),
            (lambda: gpt.CausalGPT(replace(TEXT, layers=0)), "0 layers"),
            (lambda: gpt.GridNet(GRID).forecast([[0] * 9], [[0]], [[[70.0, 30, 0, 0]]]), "holds 70"),
            (lambda: gpt.fit(TEXT, [[0]], ["cat"], gpt.Plan(1, 1, 0.01)), "no array of numbers"),
            (lambda: gpt.fit(TEXT, [[0]], [0], gpt.Plan(1, 1, -0.01)), "trains nothing"),
            (lambda: gpt.attention(*torch.ones(3, 1, 1, 2, 2), torch.eye(2).bool()), "booleans"),
            (
                lambda: gpt.Trainer(
                    gpt.CausalGPT(TEXT), random_examples(TEXT)._replace(target=torch.ones(3)), gpt.Plan(1, 1, 0.01)
                ),
                "give n of each",
            ),
        ],
    )
    def test_what_would_give_a_wrong_number_is_refused(self, call, message):
        with pytest.raises(ValueError, match=message):
            call()

    def test_the_papers_schedule(self):
        plan = gpt.Plan(1100, 1, rate=1e-4, optimizer="adamw", warm_up=100, final_rate=1e-5)
        assert [plan.schedule(step) for step in (0, 99, 600, 1100)] == pytest.approx([0.01, 1, 0.55, 0.1])

    def test_the_grid_networks_forecasts_do_not_see_each_other(self):
        model = random_network(gpt.GridNet, GRID)
        tokens, at, message = random_examples(GRID).inputs
        torch.testing.assert_close(model(tokens, at, message)[:, :1], model(tokens, at[:, :1], message[:, :1]))

    def test_the_floor_hides_tiny_differences_in_a_message(self):
        tokens, at, _ = random_examples(GRID).inputs
        certain = torch.eye(4)[at % 4]
        nearly = 0.9999 * certain + 0.0001 / 4
        changes = []
        for floor in 1e-6, 0.02:
            model = random_network(gpt.GridNet, replace(GRID, message_floor=floor))
            changes.append((model(tokens, at, certain) - model(tokens, at, nearly)).abs().max())
        assert changes[0] > 1 > 0.01 > changes[1]

    def test_muon_matches_torchs(self):
        torch.manual_seed(0)
        ours = [torch.zeros(shape) for shape in [(8, 16), (16, 8), (8, 16)]]
        theirs = [matrix.clone() for matrix in ours]
        optimizers = gpt.Muon(ours), torch.optim.Muon(theirs, lr=0.02, weight_decay=0, momentum=0.85)
        for _ in range(3):
            for a, b in zip(ours, theirs, strict=True):
                a.grad = torch.randn_like(a)
                b.grad = a.grad.clone()
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)  # torch's works in bfloat16

    @pytest.mark.parametrize("architecture, config", [(gpt.CausalGPT, TEXT), (gpt.GridNet, GRID)])
    def test_a_step_reads_nothing_back_from_the_device(self, architecture, config):
        model = architecture(config).to("meta")  # meta tensors have no values to read
        loss = gpt.Trainer(model, random_examples(config), gpt.Plan(2, 8, 0.01)).step()
        assert loss.is_meta
        assert all(p.grad.dtype == torch.float32 for p in model.parameters())

    @pytest.mark.skipif(devices.present() == ["cpu"], reason="needs a GPU")
    @pytest.mark.parametrize("architecture, config", [(gpt.CausalGPT, TEXT), (gpt.GridNet, GRID)])
    def test_a_gpu_forecasts_as_the_cpu_does(self, architecture, config):
        model = random_network(architecture, config)
        inputs = random_examples(config).inputs
        on_cpu = model.forecast(*inputs)
        torch.testing.assert_close(model.to(devices.choose("auto")).forecast(*inputs), on_cpu, atol=5e-3, rtol=0)

    def test_the_released_class_is_either_network(self):
        class Subclass(gpt.GPT):
            def __init__(self):
                super().__init__(GRID)

        assert isinstance(Subclass(), gpt.GridNet)
        assert isinstance(gpt.CausalGPT(TEXT), gpt.GPT)
        assert isinstance(gpt.GridNet(GRID), gpt.GPT)
        released = random_network(gpt.GPT, TEXT)
        tokens = torch.randint(5, (8, 9))
        assert torch.equal(released(tokens), random_network(gpt.CausalGPT, TEXT)(tokens))
        at_every_token = released(tokens, torch.arange(9).expand(8, 9))
        torch.testing.assert_close(at_every_token[:, 4], random_network(gpt.CausalGPT, TEXT)(tokens[:, :5]))

    def test_the_released_block_by_offset_is_attention_with_zero_queries(self):
        by_offset = gpt.Block(GRID, 4, by_content=False)
        by_content = gpt.Block(GRID, 4, by_content=True)
        by_content.load_state_dict(by_offset.state_dict(), strict=False)
        torch.nn.init.zeros_(by_content.query.weight)
        x = torch.randn(2, 9, 16)
        torch.testing.assert_close(by_offset(x), by_content(x))


# calibrate.py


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


both_calibrators = pytest.mark.parametrize("kind", [calibrate.MLP, calibrate.Calibrator])


class TestCalibrationLoss:
    @pytest.mark.parametrize(
        "p, y, bins, loss",
        [
            ([0.95, 1.0], [1, 0], 10, 0.475),
            ([1, 1, 1, 1, 0], [0, 0, 1, 1, 1], 2, 0.6),
            ([0.9, 0.8, 0.2], [1, 1, 0], 3, 1 / 6),
        ],
    )
    def test_by_hand(self, p, y, bins, loss):
        forecasts = [[1 - x, x] for x in p]
        assert calibrate.calibration_loss(forecasts, y, bins=bins) == pytest.approx(loss * math.sqrt(2))

    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    @pytest.mark.parametrize("edge", [0.3, 0.6, 0.7])
    def test_a_value_on_an_edge_starts_its_bin(self, edge, dtype):
        p = np.array([[edge, 0.15, 0.85 - edge], [edge + 0.01, 0.14, 0.85 - edge]], dtype)
        one_cell = np.linalg.norm(p.mean(0) - [0.5, 0.5, 0])
        assert calibrate.calibration_loss(p, [0, 1]) == pytest.approx(one_cell, abs=1e-6)

    def test_the_previous_message_splits_cells(self):
        p = [[0.5, 0.5], [0.5, 0.5]]
        assert calibrate.calibration_loss(p, [0, 1]) == 0
        assert calibrate.calibration_loss(p, [0, 1], prev=[[1, 0], [0, 1]]) == pytest.approx(0.5**0.5)

    def test_many_actions_do_not_overflow_the_cells(self):
        always_wrong = np.roll(np.arange(20), 1)
        assert calibrate.calibration_loss(np.eye(20), always_wrong, np.eye(20)) == pytest.approx(2**0.5)

    def test_the_floor_is_the_loss_of_a_calibrated_forecaster(self):
        p, prev, y = bayes_forecasts(2000)
        floor = calibrate.calibration_floor(p, prev)
        assert floor == pytest.approx(calibrate.calibration_loss(p, y, prev), rel=0.05)
        assert floor > calibrate.calibration_floor(p) > 0.1

    def test_lost_rows_are_left_out(self):
        p, prev, y = bayes_forecasts(50)
        p[0] = np.nan
        prev[1] = np.nan
        assert calibrate.calibration_loss(p, y, prev) == calibrate.calibration_loss(p[2:], y[2:], prev[2:])
        assert calibrate.calibration_floor(p, prev) == calibrate.calibration_floor(p[2:], prev[2:])
        with pytest.raises(ValueError, match="all 2 rows are NaN"):
            calibrate.calibration_loss(p[:2], y[:2], prev[:2])

    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_sums_from_0_9_to_1_1_are_scaled_to_1(self, dtype):
        p = np.array([[0.45, 0.45], [0.55, 0.55]], dtype)
        assert calibrate.calibration_loss(p, [0, 1]) == 0

    @pytest.mark.parametrize("row", [[0, 0], [math.nan, 1], [-0.1, 1.1], [2, 3], [0.5, 0.39], [0.5, 0.61]])
    def test_a_bad_forecast_is_refused_with_its_row(self, row):
        with pytest.raises(ValueError, match="row 1 of p"):
            calibrate.calibration_loss([[0.5, 0.5], row], [0, 1])

    @pytest.mark.parametrize(
        "p, y, message",
        [
            (np.full(100_000, 0.3), np.zeros(100_000), r"np.column_stack\(\[1 - p, p\]\)"),
            (np.full((100_000, 1), 0.3), np.zeros(100_000), r"np.column_stack\(\[1 - p, p\]\)"),
            ({"p_yes": [0.3, 0.6]}, [0, 1], r"np.column_stack\(\[1 - p, p\]\)"),
            (np.full((2, 100_000), 0.3), [0, 1], "row 0 of p"),
            ([[0.5, 0.5], [1.0]] * 1000, [0, 1], "all of one length"),
            ([[0.5, 0.5]], ["yes" * 1000], "row 0 of y .* name the actions"),
            ([[0.5, 0.5]], [-1], "row 0 of y is -1"),
            ([[0.5, 0.5]], [[1]], "y has shape"),
        ],
    )
    def test_a_wrong_shape_or_label_is_refused_in_one_short_line(self, p, y, message):
        with pytest.raises(ValueError, match=message) as error:
            calibrate.calibration_loss(p, y)
        assert len(str(error.value)) < 200


class TestMLP:
    """The paper's calibrator, and what the tuned one shares with it."""

    def test_it_is_linear_gelu_linear_on_raw_probabilities(self):
        p, prev, y = bayes_forecasts(300)
        mlp = calibrate.MLP().fit(p, y, prev)
        w = {name: torch.tensor(weight).double() for name, weight in mlp._weights.items()}
        assert {name: weight.shape for name, weight in w.items()} == dict(w1=(8, 64), b1=(64,), w2=(64, 4), b2=(4,))
        hidden = torch.nn.functional.gelu(torch.tensor(np.hstack([p, prev])) @ w["w1"] + w["b1"])
        forecast = (hidden @ w["w2"] + w["b2"]).softmax(1)
        assert mlp.predict(p, prev) == pytest.approx(forecast.numpy(), abs=0.05)  # torch's GELU is the exact one

    def test_the_gradient_matches_torchs(self):
        rng = np.random.default_rng(0)
        shapes = dict(w1=(3, 5), b1=(5,), w2=(5, 2), b2=(2,))
        weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
        x = rng.normal(size=(4, 3))
        y = np.array([0, 1, 1, 0])
        layers = calibrate._forward(weights, x)
        gradients = calibrate._backward(weights, layers, calibrate._softmax(layers.logits) - np.eye(2)[y])

        w = {name: torch.tensor(weight, requires_grad=True) for name, weight in weights.items()}
        z = torch.tensor(x) @ w["w1"] + w["b1"]
        logits = (z * torch.sigmoid(1.702 * z)) @ w["w2"] + w["b2"]
        torch.nn.functional.cross_entropy(logits, torch.tensor(y), reduction="sum").backward()
        for name in weights:
            assert gradients[name] == pytest.approx(w[name].grad.numpy(), abs=1e-5)

    @pytest.mark.parametrize("rows, most", [(100, 0.2), (1000, 0.07), (20_000, 0.012)])
    def test_it_undoes_the_bias_better_with_more_rows(self, rows, most):
        bias = collabgap.bias(0.3, 0.5)
        p, prev, y = bayes_forecasts(rows)
        truth, new_prev, _ = bayes_forecasts(2000, seed=99)
        mlp = calibrate.MLP().fit(bias(p, prev), y, prev)
        assert divergence(truth, mlp.predict(bias(truth, new_prev), new_prev)) < most

    def test_plain_is_the_papers_mlp(self):
        p, prev, y = bayes_forecasts(50)
        plain = calibrate.Calibrator(plain=True, seed=3).fit(p, y, prev)
        assert plain.plain and isinstance(plain, calibrate.Calibrator)
        assert (plain.predict(p, prev) == calibrate.MLP(seed=3).fit(p, y, prev).predict(p, prev)).all()
        assert (pickle.loads(pickle.dumps(plain)).predict(p, prev) == plain.predict(p, prev)).all()

    @both_calibrators
    def test_four_rows_move_the_forecast_toward_their_frequency(self, kind):
        p = kind().fit([[0.9, 0.1]] * 4, [0, 0, 0, 1]).predict([0.9, 0.1])
        assert 0.74 < p[0] < 0.89

    @both_calibrators
    def test_tensors_of_certain_forecasts_give_positive_probabilities(self, kind):
        onehot = torch.eye(3, requires_grad=True)[[0, 1, 0, 1]]
        p = kind().fit(onehot, torch.tensor([0, 1, 1, 1]), onehot).predict(onehot, onehot)
        assert p.shape == (4, 3)
        assert (p > 0).all()
        assert p.sum(1) == pytest.approx(1)

    @both_calibrators
    def test_a_lost_row_is_not_fitted_and_stays_lost(self, kind):
        p, prev, y = bayes_forecasts(50)
        p[0] = np.nan
        prev[1] = np.nan
        forecast = kind().fit(p, y, prev).predict(p, prev)
        assert np.isnan(forecast[:2]).all()
        assert forecast[2:] == pytest.approx(kind().fit(p[2:], y[2:], prev[2:]).predict(p[2:], prev[2:]))

    @both_calibrators
    def test_labels_and_tables_are_read_by_name(self, kind):
        p, prev, y = bayes_forecasts(50)
        actions = ["down", "right", "up", "left"]
        expected = kind().fit(p, y, prev).predict(p, prev)
        reversed_p = pd.DataFrame(p[:, ::-1], columns=["p_Left", "p_up", "p_right", "p_down"])
        prev_by_name = dict(zip(actions, prev.T, strict=True))
        fitted = kind(actions=actions).fit(reversed_p, [actions[label] for label in y], prev_by_name)
        assert fitted.predict(reversed_p, prev_by_name) == pytest.approx(expected)
        with pytest.raises(ValueError, match="p has the columns .*'north'.*: name them .*'down'"):
            fitted.predict(pd.DataFrame(p, columns=["north", "east", "south", "west"]), prev)
        with pytest.raises(ValueError, match="row 0 of y is 'north'"):
            kind(actions=actions).fit(p[:1], ["north"])
        with pytest.raises(ValueError, match="4 actions, and there are 2 names"):
            kind(actions=["no", "yes"]).fit(p, y)

    @both_calibrators
    @pytest.mark.parametrize("names", [("true", "false"), ("1", "0"), ("Yes", "No"), ("class_1", "class_0")])
    def test_booleans_and_bits_never_invert_a_calibrator(self, kind, names):
        rng = np.random.default_rng(0)
        p = rng.random(1500)
        happened = rng.random(1500) < p
        table = pd.DataFrame({f"p_{names[0]}": p, f"p_{names[1]}": 1 - p})
        for labels in happened, pd.Series(happened, dtype="boolean"), np.where(happened, *names):
            assert kind().fit(table, labels).predict([0.9, 0.1])[0] == pytest.approx(0.9, abs=0.05)
        for measure in kind().fit, calibrate.calibration_loss, calibrate.estimate_bias:
            with pytest.raises(ValueError, match="may mean .* by position, or .* by name"):
                measure(table, happened.astype(int))
        with pytest.warns(UserWarning, match="read by position"):  # positions that were right stay right
            assert kind().fit(table, 1 - happened).predict([0.9, 0.1])[0] == pytest.approx(0.9, abs=0.05)
        with pytest.raises(ValueError, match="may mean"):
            kind().fit({"spam": p, "ham": 1 - p}, happened)

    def test_a_classifiers_classes_are_names_and_can_be_saved(self):
        p, _, y = bayes_forecasts(50)
        classes = np.array([-1, 1, 2, 7])
        calibrate.save("c.json", [calibrate.MLP(actions=classes).fit(p, classes[y])])
        assert calibrate.load("c.json")[0].predict(p) == pytest.approx(calibrate.MLP().fit(p, y).predict(p))

    def test_rows_that_pandas_would_match_otherwise_get_a_warning(self):
        p = pd.DataFrame([[0.9, 0.1], [0.2, 0.8]])
        with pytest.warns(UserWarning, match="matched by position"):
            calibrate.calibration_loss(p, pd.Series([1, 0], index=[1, 0]))

    def test_the_error_shows_how_to_self_calibrate(self):
        speakers = [saying([[0.9, 0.1]] * 4)] * 2
        with pytest.raises(ValueError, match=r"lambda p, prev: calibrator.predict\(p\)"):
            collabgap.calibrate_rounds(speakers, [None], lambda p, prev: calibrate.MLP().fit(p, [0, 0, 0, 1]).predict)

    def test_a_table_names_the_actions_if_nothing_else_does(self):
        mlp = calibrate.MLP().fit({"p_no": [0.9, 0.2], "p_yes": [0.1, 0.8]}, ["no", "yes"])
        assert mlp.actions == ["no", "yes"]
        assert (mlp.predict({"yes": 0.1, "no": 0.9}) == mlp.predict([0.9, 0.1])).all()

    @both_calibrators
    def test_it_saves_and_loads(self, kind):
        p, prev, y = bayes_forecasts(50)
        fitted = kind(actions=list("abcd")).fit(p, y, prev)
        calibrate.save("c.json", [fitted])
        loaded = calibrate.Calibrator.load("c.json")
        assert isinstance(loaded, kind)
        assert loaded.uses_prev and loaded.actions == list("abcd")
        assert (loaded.predict(p, prev) == fitted.predict(p, prev)).all()
        with pytest.raises(ValueError, match="fitted with prev"):
            loaded.predict(p)

    @pytest.mark.parametrize(
        "old, new, message",
        [
            ('"format": 1', '"format": 2', "newer"),
            ('"w1"', '"w0"', "c.json is not a readable"),
            ('"b2": [', '"b2": [], "unused": [', "c.json is not a readable"),
            ("}]}", "", "c.json is not a readable"),
        ],
    )
    def test_a_damaged_or_newer_file_is_named(self, old, new, message):
        calibrate.Calibrator().fit([[0.9, 0.1]], [0]).save("c.json")
        Path("c.json").write_text(Path("c.json").read_text().replace(old, new))
        with pytest.raises(calibrate.FileError, match=message):
            calibrate.load("c.json")

    def test_a_format_1_mlp_opens(self):
        weights = dict(centre=0, scale=1, w1=[[40], [0]], b1=[0], w2=[[math.log(3) / 20, 0]], b2=[0, 0])
        entry = dict(plain=True, seed=0, actions=None, uses_prev=False, weights=weights)
        Path("c.json").write_text(json.dumps({"format": 1, "calibrators": [entry]}))
        assert calibrate.Calibrator.load("c.json").predict([0.5, 0.5]) == pytest.approx([0.75, 0.25])


class TestTunedCalibrator:
    def test_a_hundred_honest_rows_do_no_harm(self):
        truth, new_prev, _ = bayes_forecasts(2000, seed=99)
        harm = []
        for seed in range(6):
            p, prev, y = bayes_forecasts(100, seed)
            fitted = calibrate.Calibrator().fit(p, y, prev)
            harm.append(divergence(truth, fitted.predict(truth, new_prev)))
        assert np.mean(harm) < 0.01

    @pytest.mark.parametrize("actions, rows", [(20, 3000), (100, 3000), (200, 100)])
    def test_many_actions_do_no_harm_and_a_bias_is_still_undone(self, actions, rows):
        p, y = dirichlet_forecasts(rows, actions)
        truth, _ = dirichlet_forecasts(500, actions, seed=99)
        assert divergence(truth, calibrate.Calibrator().fit(p, y).predict(truth)) < 0.02
        timid = collabgap.bias(0.3)
        repaired = calibrate.Calibrator().fit(timid(p, None), y).predict(timid(truth, None))
        assert divergence(truth, repaired) < divergence(truth, timid(truth, None)) / 4

    def test_only_conversation_calibration_undoes_anchoring(self):
        bias = collabgap.bias(0.3, 0.5)
        p, prev, y = bayes_forecasts(2000)
        truth, new_prev, _ = bayes_forecasts(2000, seed=99)
        with_prev = calibrate.Calibrator().fit(bias(p, prev), y, prev).predict(bias(truth, new_prev), new_prev)
        alone = calibrate.Calibrator().fit(bias(p, prev), y).predict(bias(truth, new_prev))
        assert divergence(truth, with_prev) < 0.005
        assert divergence(truth, alone) > 0.05

    def test_the_intercepts_undo_a_favourite_action(self):
        p, _, y = bayes_forecasts(400)
        favouring = p * [4, 1, 1, 1]
        favouring /= favouring.sum(1, keepdims=True)
        assert divergence(p, favouring) > 0.1
        assert divergence(p, calibrate.Calibrator().fit(favouring, y).predict(favouring)) < 0.015

    def test_the_network_learns_what_the_map_cannot(self):
        p, _, y = bayes_forecasts(5000)
        swapped = p[:, [1, 0, 2, 3]]
        assert divergence(p, swapped) > 0.3
        assert divergence(p, calibrate.Calibrator().fit(swapped, y).predict(swapped)) < 0.03

    def test_copies_of_a_question_are_not_mistaken_for_evidence(self):
        p, prev, y = bayes_forecasts(100)
        truth, new_prev, _ = bayes_forecasts(2000, seed=99)
        question = np.arange(100).repeat(20)
        copies = p[question], y[question], prev[question]
        grouped = calibrate.Calibrator().fit(*copies, groups=[f"q{number}" for number in question])
        ungrouped = calibrate.Calibrator().fit(*copies)
        assert divergence(truth, grouped.predict(truth, new_prev)) < 0.01
        assert divergence(truth, ungrouped.predict(truth, new_prev)) > 0.1
        with pytest.raises(ValueError, match="one id for each of the 2000 rows"):
            calibrate.Calibrator().fit(*copies, groups=[1, 2])

    def test_a_format_1_calibrator_opens(self):
        weights = dict(knobs=[[0, 0, math.log(2), 0, 0, 0, 0, 0]], shares=[1], centre=[0] * 6, scale=[1] * 6)
        weights |= dict(w1=[[0]] * 6, b1=[0], w2=[[0, 0]], b2=[0, math.log(3)])
        entry = dict(plain=False, seed=0, actions=["a", "b"], uses_prev=False, weights=weights)
        Path("c.json").write_text(json.dumps({"format": 1, "calibrators": [entry]}))
        assert calibrate.Calibrator.load("c.json").predict([0.75, 0.25]) == pytest.approx([9 / 12, 3 / 12])


class TestBiasEstimate:
    @pytest.mark.parametrize("copies", [1, 5])
    def test_the_intervals_hold_the_truth_nine_times_in_ten(self, copies):
        question = np.arange(1000).repeat(copies)
        groups = question if copies > 1 else None
        covered = []
        for seed in range(200):
            p, prev, y = bayes_forecasts(1000, seed)
            report = collabgap.bias(0.4, 0.3)(p, prev)
            bias = calibrate.estimate_bias(report[question], y[question], prev[question], groups=groups)
            assert bias.identified and not bias.clipped
            c_low, c_high = bias.confidence_ci
            anchoring_low, anchoring_high = bias.anchoring_ci
            covered.append([c_low < 0.4 < c_high, anchoring_low < 0.3 < anchoring_high])
        assert np.mean(covered, 0) == pytest.approx([0.9, 0.9], abs=0.05)

    def test_what_the_data_cannot_tell(self):
        p, prev, y = bayes_forecasts(1000)
        assert not calibrate.estimate_bias(prev, y, prev).identified
        assert not calibrate.estimate_bias(p, y, groups=np.arange(1000) % 3).identified
        assert calibrate.estimate_bias(collabgap.bias(2)(p, None), y).clipped
        assert calibrate.estimate_bias(p, y).anchoring is None


# llm.py


@functools.cache
def posterior_of(grid, cell):
    walls, chance = maze.prior(3)
    steps = maze.solve(walls)
    seen = np.array(list(grid))
    fits = (walls.reshape(-1, 9) == (seen == "#"))[:, seen != "?"].all(1)
    return np.bincount(steps.move, (chance * fits)[steps.maze] * (steps.cell == cell), 4) + 1e-9


def player(prompt):
    """A script, not a language model: it combines its view of a 3 × 3 maze with the message, and favours "up"."""
    grid = "".join(re.findall(r"^[@.#?] [.#?] [.#?*]$", prompt, re.MULTILINE)).replace(" ", "")
    if not grid:  # the client's probe
        return "OK"
    row, column = map(int, re.search(r"row (\d), column (\d)", prompt).groups())
    p = posterior_of(grid, 3 * row + column - 4)
    if heard := re.search("probabilities: (.*)", prompt):
        p = p * (np.array(re.findall(r"\d\.\d+", heard[1]), float) + 0.01)
    if "How likely" not in prompt:
        return f"=I see {grid}\nMove: {llm.MOVES[p.argmax()]}"
    report = 0.45 * p / p.sum() + [0, 0, 0.55, 0]
    return ", ".join(f"{move}: {x:.2f}" for move, x in zip(llm.MOVES, report, strict=True))


def completion(text, **choice):
    return 200, {}, {"choices": [{"message": {"content": text}, **choice}], "usage": {"total_tokens": 7}}


def failure(status, headers=None, **error):
    if headers is None:
        headers = {"retry-after-ms": "1"}
    return status, headers, {"error": {"message": "no", **error}}


class Server(ThreadingHTTPServer):
    """A stand-in on loopback. fault(body) may return a response; otherwise the player answers."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.command = f"llm --model scripted --base-url {self.url} --preset smoke"
        self.fault = lambda body: None
        self.seen = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def first(self, *responses):
        queue = list(responses)
        self.fault = lambda body: queue.pop(0) if queue else None

    def always(self, response):
        self.fault = lambda body: response

    def refuse(self, **responses):
        """Give a setting's response to every request that holds that setting."""
        self.fault = lambda body: next((responses[name] for name in responses if name in body), None)

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that hangs up is part of the tests


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body |= {"prompt": body["messages"][-1]["content"], "headers": self.headers, "port": self.client_address[1]}
        self.server.seen.append(body)
        status, headers, data = self.server.fault(body) or completion(player(body["prompt"]))
        if status is None:
            self.close_connection = True
            return
        content = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if "Trickle" not in headers:
            self.wfile.write(content)
            return
        for byte in content:
            self.wfile.write(bytes([byte]))
            time.sleep(headers["Trickle"])

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    server = Server()
    yield server
    server.stop()


@pytest.fixture
def connect(server, monkeypatch):
    """connect(**options) gives a client of the stand-in. Its back-off is a thousand times shorter than a real one."""
    back_off = llm_client._back_off
    monkeypatch.setattr(llm_client, "_back_off", lambda failures: back_off(failures) / 1000)
    clients = []

    def connect(model="m", **options):
        clients.append(llm.Client(model, server.url, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


SITUATION = llm.Situation(["@..", "##.", "##*"], [])
PROMPT = llm.prompt(SITUATION, "solo")
LETTERS = ["A", "B", "C", "D"]
AWKWARD = ["yes", "no", "no, never", "not sure", "C", "C++", "N/A", "wait", "yes (partly)"]
NUMBERS = ["1", "2", "-1", "10"]
OWN = "down: 0.6, right: 0.3, up: 0.1, left: 0"
OTHER = "down: 0.1, right: 0.8, up: 0.05, left: 0.05"
TOO_LONG = failure(400, message="over the context length")
EMPTY = (200, {}, {"choices": [{"message": {"content": ""}, "finish_reason": None}], "usage": {"total_tokens": 0}})


def move_in(reply, actions=llm.MOVES):
    one_hot = llm.read_move(reply, actions)
    return None if one_hot is None else actions[one_hot.argmax()]


def released_cache(server, replies, draw="{}"):
    """An open cache as version 1.0.0 wrote it, with a write-ahead log. Draw i of the prompt "Hi" has replies[i]."""
    cache = sqlite3.connect("released.sqlite", isolation_level=None)
    cache.executescript("PRAGMA user_version = 1; PRAGMA journal_mode = WAL")
    cache.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL)")
    request = '{"max_tokens": 2048, "messages": [{"content": "Hi", "role": "user"}], "model": "m", '
    request += '"reasoning_effort": "low", "temperature": 1.0}'
    for i, fields in enumerate(replies):
        key = hashlib.sha256(f'["{server.url}", {request}, {draw.format(i)}]'.encode()).hexdigest()
        reply = {"text": "", "tokens": 0, "retries": 0, "truncated": False, "rejected": ""} | fields
        cache.execute("INSERT INTO replies VALUES (?, ?)", [key, json.dumps(reply)])
    return closing(cache)


class TestReadingReplies:
    @pytest.mark.parametrize(
        "reply",
        [
            "Right is a wall.\n**Move:** Down.",
            "Move: up. Wait. Move: down",
            '{"move": "down"}',
            '```json\n{"reasoning": "If my partner says \\"Move: right\\", that fails.\\nSo.", "move": "down"}\n```',
            "<think>Move: up</think>\nDOWN",
            "<thought>Move: up</thought>down",
            "<|channel|>analysis<|message|>Move: up<|end|><|channel|>final<|message|>down<|return|>",
            "The best move is down.",
            "It is open, so Move: down",
            "Since my partner suggests it, the best move is down.",
            "My partner proposes right, but that is a wall. Move: down",
            "Answer: Up leaves the map, so the correct move is down.",
            "Move: down because right is a wall",
            "Move: down, because right is a wall",
            "Move: right. So, after all, Move: down",
            "Move: down\n\nNote: the worst move is up.",
            "Move: down\nBlocked:\n- right",
            "Move: down\n\nExplanation: the goal is at the bottom right, and the cell on the right is far from it.",
            "Move: down\n\nMy partner wrote:\n> It is open.\n> Move: right",
            'Move: down\nMy partner said "It is open. Move: right"',
            "It is open.\n\n> **Move: down**",
            "Move: up\nThat leaves the map. The final answer is $\\boxed{\\text{down}}$.",
            "Move: ~~right~~ down",
            "Ｍｏｖｅ：down。",
            "My partner and I agree:\nMove: down",
            "My partner cannot see this wall:\nMove: down",
            "Based on what my partner sent:\nMove: down",
            "My partner proposes right, which is a wall on my map:\nMove: down",
            "I'd suggest:\nMove: down",
            "If my partner is right about the wall:\nMove: down",
            "At first I thought Move: up.\nMove: down",
            "Move: down\nThe goal is to the right and below.",
            "Move: down\nAfter that we can go right.",
            "Move: down\nMy partner proposed right, but that is a wall.",
        ],
    )
    def test_a_move_is_read(self, reply):
        assert move_in(reply) == "down"

    @pytest.mark.parametrize(
        "reply",
        [
            "",
            "All right, I give up.",
            "Move: down, right, up or left",
            "Move: down or right",
            "Move: down?",
            "Answer: Up to you",
            "Moves so far: down",
            "Open moves:\ndown\nright",
            "Options:\n- Move: down\n- Move: right",
            "Partner's move: down is blocked. I am unsure.",
            "According to my partner, the best move is right.",
            "I don't think the best move is up.",
            "If it is open, Move: right. Otherwise, Move: down.",
            "Move: right\nMove: south",
            "Move: right\nWait, that cannot be.",
            "Move: right\nRight is blocked.",
            "Move: right\nOnly down remains.",
            "Move: right. A wall forces us down.",
            "Move: right. Wait, that is a wall.",
            "Move: right\nThe wall above means that we go down.",
            "Move: down, Move: right",
            "Move: right\nReason: we should go down.",
            "Move: right\nGoing down is safer than right.",
            "Move: right (if it is open)",
            "Step 1: Move: down\nStep 2: Move: right",
            "<thinking>Move: up",
            "My partner went with:\nMove: up",
            "My partner's reply reads:\nMove: up",
            "The message from my partner:\nMove: up",
            "Move: down\n\nMy partner wrote:\nI see an opening.\nMove: right",
            "My answer is Move: down.\nThe step after that:\nMove: right",
            "I could say Move: down, or else\nMove: right",
            "If the cell below is open:\nMove: down\nIf not, I can't say.",
            "Here is what my partner sent:\nMove: up",
            "My partner's answer, which I disagree with:\nMove: up",
            "Option 1:\nMove: down\nOption 2:\nMove: right",
            "Move: right\nI take that back.",
        ],
    )
    def test_an_unclear_move_is_unreadable(self, reply):
        assert move_in(reply) is None

    @pytest.mark.parametrize(
        "reply, p",
        [
            ("**Down**: 70%, right: 29.5%, up: .5%, left: 0%", [0.7, 0.295, 0.005, 0]),
            ("LEFT = 0.1\nUp: 0.2\n- right: 0.3\n- down: 0.4.", [0.4, 0.3, 0.2, 0.1]),
            ("<think>maybe up … [0, 0, 1, 0]</think>[0.5, 0.5, 0, 0]", [0.5, 0.5, 0, 0]),
            ("First [1, 0, 0, 0]. On reflection [0, 1, 0, 0]", [0, 1, 0, 0]),
            ("down: 1, right: 0, up: 0, left: 0. No: (0.2, 0.8, 0, 0)", [0.2, 0.8, 0, 0]),
            ("down: 0.5, right: 0.3, up: 0.1, left: 0.1. Final: right: 0.9, down: 0.1", [0.1, 0.9, 0, 0]),
            ("down: 0.08 (a wall?)\nright: 0.9 (open)\nup: 0.01 (wall)\nleft: 0.01", [0.08, 0.9, 0.01, 0.01]),
            ("down: 0.92, right: 0.06, up: 0.01, left: 0.01\nI favour down (0.92).", [0.92, 0.06, 0.01, 0.01]),
            ("Not down: 1, right: 0, up: 0, left: 0. So down is 0, right is 1, up is 0, left is 0", [0, 1, 0, 0]),
            ("down 0.7, right 0.3", [0.7, 0.3, 0, 0]),
            ("Go up 2 rows.\ndown: 0.9, right: 0.1", [0.9, 0.1, 0, 0]),
            ("(0.33, 0.33, 0.33, 0)", [1 / 3, 1 / 3, 1 / 3, 0]),
            ('{"down": 60, "right": 40, "up": 0, "left": 0}', [0.6, 0.4, 0, 0]),
            ("{'right': 1/4, 'down': 3/4}", [0.75, 0.25, 0, 0]),
            ("$P(\\text{down}) = \\frac{4}{5}$ and $P(\\text{up}) = 20\\%$", [0.8, 0, 0.2, 0]),
            ("| Move | P |\n|---|---|\n| down | 0.4 |\n| right | 0.6 |", [0.4, 0.6, 0, 0]),
            ("down: 0.5, right: 0.5, up: 0.1, left: 0", [5 / 11, 5 / 11, 1 / 11, 0]),
            (f"Partner: {OTHER}\nCombining my view with my partner's:\n{OWN}", [0.6, 0.3, 0.1, 0]),
            (f"The other moves look unlikely:\n{OWN}", [0.6, 0.3, 0.1, 0]),
            (f"Partner's probabilities are consistent with my map, and I agree:\n\n{OWN}", [0.6, 0.3, 0.1, 0]),
            ("Probability of down: 0.6\nProbability of right: 0.4", [0.6, 0.4, 0, 0]),
            (f"{OWN}\nThe goal is 3 cells down and 4 right.", [0.6, 0.3, 0.1, 0]),
            (f"{OWN}\nSum: 0.6 + 0.3 + 0.1 + 0 = 1.0", [0.6, 0.3, 0.1, 0]),
        ],
    )
    def test_probabilities_are_read(self, reply, p):
        assert llm.read_probabilities(reply) == pytest.approx(p)

    @pytest.mark.parametrize(
        "reply",
        [
            "",
            "I cannot help with that.",
            "I would go down 1 cell.",
            "5% down\n90% right\n5% up\n0% left",
            "0% down 90% right 10% up 0% left",
            "down: 0,7; right: 0,3; up: 0; left: 0",
            "down: 0.6-0.7, right: 0.4-0.3",
            "| Move | Theirs | Mine |\n| down | 0.1 | 0.7 |\n| right | 0.9 | 0.3 |",
            "[0, 0, 0, 0]",
            "[0.05, 0.05, 0.05, 0.05]",
            "[1.2, -0.2, 0, 0]",
            "<think>so [1, 0, 0, 0]",
            "For left, right, up and down: [0.1, 0.2, 0.3, 0.4]",
            "[0.1, 0.2, 0.3, 0.4] (U, D, L, R)",
            f"My partner's probabilities: {OTHER}",
            "down: 0.6, right: 0.3, up or left: 0.1",
            f"{OWN}\nFor comparison: {OTHER}",
            f"{OWN}\nIf that cell were a wall: {OTHER}",
            f"{OTHER}\nFinal: 60% down, 40% right",
            f"{OTHER}\nActually, that is too bold.",
            f"{OTHER}\nFinal: 60/40",
            f"{OTHER}\nDown deserves 0.5, though.",
            f"{OTHER}\nThose are wrong.",
            f"{OTHER}\nI'd raise down to 0.8.",
            "Chance of a wall down: 0.7\nChance of a wall right: 0.3",
            f"{OWN}\nA bolder version:\n{OTHER}",
        ],
    )
    def test_unclear_probabilities_are_unreadable(self, reply):
        assert llm.read_probabilities(reply) is None

    @pytest.mark.parametrize(
        "reply, actions, choice",
        [
            ("Answer: (B). It is a good fit.", LETTERS, "B"),
            ("Answer: B\nI'd say that it fits.", LETTERS, "B"),
            ("Answer: B\n\nExplanation: A describes rain, and C describes snow.", LETTERS, "B"),
            ("Answer: A good choice is hard to find.", LETTERS, None),
            ("The answer is a bit unclear.", LETTERS, None),
            ("Answer: B\nA makes more sense.", LETTERS, None),
            ("Answer: no idea", AWKWARD, None),
            ("Answer: No one can say from this document.", ["yes", "no"], None),
            ("Answer: yes\nThere is no other evidence.", ["yes", "no"], "yes"),
            ("The answer is (B).\nThe capacitance is\n\\boxed{C}", LETTERS, None),
            ("\\boxed{a + b}", LETTERS, None),
            ("Answer: C#", AWKWARD, None),
            ("Answer: yes\nThe answer is no", AWKWARD, None),
            ("Answer: 1.5", NUMBERS, None),
            ("Answer: -2", NUMBERS, None),
        ],
    )
    def test_actions_are_told_from_words(self, reply, actions, choice):
        assert move_in(reply, actions) == choice

    @pytest.mark.parametrize("actions", [["a", "A"], ["A", "A*"], ["a"], "ab", [0, 1], ["a", ""]])
    def test_actions_that_cannot_be_told_apart_are_refused(self, actions):
        with pytest.raises(llm.ChatError, match="the actions"):
            llm.read_move("a", actions)

    @pytest.mark.parametrize("actions", [llm.MOVES, LETTERS, AWKWARD, NUMBERS])
    def test_a_dressed_answer_is_never_misread(self, actions):
        """What comes before an answer must leave it readable. What comes after may make it unreadable, never wrong."""
        before = ["", "<think>@</think>", "[THINK]@[/THINK]", "@\nWait, no.\n", "My partner wrote:\n> Hm.\n> @\n\n"]
        before += ["My partner had @.\n", "First guess\n@\n\n### Final answer\n", "There is a 70% chance of rain. "]
        markup = ["@", "**@**", "`@`", '"@"', "```\n@\n```", "$\\boxed{\\text{@}}$", "<answer>@</answer>", "- @."]
        after = ["\n(My partner had @.)", '\nMy partner said "@".', "\nIf I am wrong, @", "\n> @", "\nEarlier: @"]
        after += ["\n\n**Partner's view**\n@", "\n<think>@", " ~~@~~", "\nFor example, @", "\nCompare with @"]
        rng = random.Random(0)

        def choice():
            i = rng.randrange(len(actions))
            return f"{rng.choice(['Move', 'Answer', 'Final answer'])}: {actions[i]}", np.eye(len(actions))[i]

        def probabilities():
            p = np.bincount(rng.choices(range(len(actions)), k=20), minlength=len(actions)) / 20
            form = rng.choice(["{}: {:.2f}", "{} = {:.0%}", "P({}) = {:.2f}", "'{}': {:g}"])
            pairs = [form.format(action, x) for action, x in zip(actions, p, strict=True)]
            rng.shuffle(pairs)
            return rng.choice([", ", "; ", "\n"]).join(pairs), p

        for read, draw in (llm.read_move, choice), (llm.read_probabilities, probabilities):
            for _ in range(150):
                statement, right = draw()
                reply = rng.choice(before).replace("@", draw()[0].replace("\n", ", "))
                reply += rng.choice(markup).replace("@", statement)
                assert read(reply, actions) == pytest.approx(right), reply
                reply += rng.choice(after).replace("@", draw()[0].replace("\n", ", "))
                reading = read(reply, actions)
                assert reading is None or reading == pytest.approx(right), reply

    @pytest.mark.parametrize("actions", [llm.MOVES, LETTERS, ["yes", "no"]])
    def test_prose_before_a_well_formed_answer_and_harmless_remarks_after_it_change_nothing(self, actions):
        prose = ["My partner suggests @.", "Is it @?", "If @ is open, we take it.", "I can't be sure.", "Wait, no."]
        prose += [
            "At first I leaned to @, at about 0.8.",
            "The other side has 12 cells.",
            "Earlier rounds said little.",
        ]
        prose += ["- Row 3, column 2 is hidden", "**Analysis**\nActually, @ was wrong.", "That was my last idea (70%)."]
        lead_ins = ["", "My partner and I agree:", "The other choices look unlikely:", "My partner is right:", "So:"]
        lead_ins += ["Taking my partner's view into account:", "The last cell is open:", "### Conclusion"]
        lead_ins += ["My partner's numbers match my map:", "Previous moves make this clear enough:"]
        remarks = ["", "The goal is 7 cells away.", "This follows the 2019 season.", "I am about 80% sure.", "Thanks!"]
        remarks += ["Let me know what you see.", "I will wait for my partner's reply.", "(We are in row 2, column 3.)"]
        rng = random.Random(0)
        for _ in range(300):
            p = np.bincount(rng.choices(range(len(actions)), k=20), minlength=len(actions)) / 20
            word = rng.choice(["", "Option ", "Probability of "])
            pairs = rng.choice([", ", "\n"]).join(f"{word}{a}: {x:.2f}" for a, x in zip(actions, p, strict=True))
            choice = f"{rng.choice(['Move', 'Answer'])}: {actions[p.argmax()]}"
            one_hot = np.eye(len(actions))[p.argmax()]
            for read, statement, right in (llm.read_move, choice, one_hot), (llm.read_probabilities, pairs, p):
                before = [text.replace("@", rng.choice(actions)) for text in rng.choices(prose, k=rng.randrange(4))]
                reply = "\n".join([*before, rng.choice(lead_ins), statement, *rng.choices(remarks, k=2)])
                assert read(reply, actions) == pytest.approx(right), reply

    @pytest.mark.parametrize("filler", [".", ":", " \n", "(", "1", "down: 0.5 x ", "</think>"])
    def test_a_very_long_reply_is_read(self, filler):
        """In quadratic time this would take minutes."""
        padding = filler * (100_000 // len(filler))
        assert move_in(f"{padding}\n\nSo.\nMove: down") == "down"
        assert llm.read_probabilities(f"{padding}\n\nSo.\n{OWN}") == pytest.approx([0.6, 0.3, 0.1, 0])


class TestChatSpeaker:
    def test_the_rare_action_rule(self):
        p = np.array([[0.1, 0.2, 0.6, 0.1], [0.4, 0.3, 0.3, 0]])
        assert llm.rare_action_rule(p).tolist() == [[0.5, 0.5, 0, 0], [0.4, 0.3, 0.3, 0]]
        assert np.isnan(llm.rare_action_rule(np.full((1, 4), np.nan))).all()

    def test_a_message_is_read_as_meant(self):
        assert "proposes: left\n" in llm.prompt(SITUATION, "action", "left")
        assert "proposes: left\n" in llm.prompt(SITUATION, "action", [0, 0, 0, 1])

    @pytest.mark.parametrize(
        "protocol, received",
        [("action", 3), ("action", "west"), ("prob", "left"), ("prob", [np.nan] * 4), ("full", [1]), ("probs", None)],
    )
    def test_a_message_of_the_wrong_kind_is_refused(self, protocol, received):
        with pytest.raises(llm.ChatError):
            llm.prompt(SITUATION, protocol, received)

    def test_a_task_of_ones_own_needs_its_prompt(self, connect):
        with pytest.raises(llm.ChatError, match="give a prompt"):
            llm.speaker(connect(), "action", actions=LETTERS)
        with pytest.raises(llm.ChatError, match="no Situation"):
            llm.speaker(connect(), "action")(["a document"], None)

    def test_equal_views_get_independent_replies_that_replay(self, server, connect):
        server.fault = lambda body: completion(f"Answer: {LETTERS[body['seed'] % 4]}")
        speak = llm.speaker(connect(), "sampled", samples=5, actions=LETTERS, prompt=lambda view, received: view)
        forecast, _ = speak(["Which?"] * 3, None)
        assert len({body["seed"] for body in server.seen}) == 15
        counts = np.bincount([body["seed"] % 4 for body in server.seen], minlength=4)
        assert 5 * forecast.sum(0) == pytest.approx(counts)
        assert np.array_equal(speak(["Which?"] * 3, None)[0], forecast)
        assert len(server.seen) == 15

    def test_an_unreadable_reply_ends_its_conversation_alone(self, server, connect):
        replies = {"easy": "<thinking>Answer: A</thinking>It fits.\nAnswer: B", "hard": "Hello."}
        server.fault = lambda body: completion(replies[body["prompt"][:4]])
        client = connect()
        options = {"attempts": 2, "actions": LETTERS, "prompt": lambda view, received: f"{view}: {received}"}
        speakers = [llm.speaker(client, "full", k, **options) for k in (1, 2)]
        forecast = collabgap.converse(speakers, [["easy", "hard"]])[-1].forecast
        assert forecast[0].tolist() == [0, 1, 0, 0]
        assert np.isnan(forecast[1]).all()
        assert [client.usage[name] for name in ("calls", "unreadable", "lost")] == [4, 2, 1]
        assert server.seen[-1]["prompt"] == "easy: It fits.\nAnswer: B"  # without the hidden reasoning

    @pytest.mark.parametrize(
        "stored, move, sent",
        [
            (["Move: up", "Move: left"], "left", 0),  # the release could not read the first
            (["", "Move: left"], "left", 0),
            (["Move: left\nRight is tempting."], "left", 0),  # it took a reply that we doubt
            (["Hard to say."], "down", 1),  # it was stopped between two attempts
            (["Hm.", "Hm.", "Move: left\nWait, no."], None, 0),
        ],
    )
    def test_a_released_run_goes_on_from_the_reply_that_it_took(self, server, connect, stored, move, sent):
        with released_cache(server, [{"text": text} for text in stored], draw="[0, 1, 0, {}]"):
            server.always(completion("Move: down"))
        speak = llm.speaker(connect(cache="released.sqlite"), "action", attempts=3, prompt=lambda view, _: view)
        for _ in range(2):
            [forecast], _ = speak(["Hi"], None)
            assert (None if np.isnan(forecast[0]) else llm.MOVES[forecast.argmax()]) == move
            assert len(server.seen) == sent

    @pytest.mark.parametrize("later_reading", [None, np.eye(4)[0]])
    def test_a_run_replays_whatever_becomes_of_the_reader(self, server, connect, monkeypatch, later_reading):
        server.first(completion("Hm."), completion("Move: left"), completion("Hm."), completion("Hm."))
        client = connect(workers=1)
        first, _ = llm.speaker(client, "action", attempts=2, prompt=lambda view, _: view)(["a", "b"], None)
        monkeypatch.setattr(llm_replies, "read_move", lambda *args: later_reading)
        again, _ = llm.speaker(client, "action", attempts=2, prompt=lambda view, _: view)(["a", "b"], None)
        assert np.array_equal(again, [[0, 0, 0, 1], [math.nan] * 4], equal_nan=True)
        assert np.array_equal(again, first, equal_nan=True)
        assert len(server.seen) == 4

    def test_a_new_reply_that_was_never_read_is_not_taken_for_a_legacy_one(self, server, connect, monkeypatch):
        server.first(completion("Move: right\nWait, that is a wall."), completion("Move: down"))
        client = connect()
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(llm_replies, "read_move", lambda *args: 1 / 0)
            llm.speaker(client, "action")([SITUATION], None)
        assert llm.speaker(client, "action")([SITUATION], None)[0].tolist() == [[1, 0, 0, 0]]

    def test_a_schema_holds_the_users_actions(self, server, connect):
        server.always(completion('{"N/A": 0.25, "no, never": 0.75}'))
        options = {"structured": True, "actions": ["no, never", "N/A"], "prompt": lambda view, received: view}
        forecast, _ = llm.speaker(connect(), "prob", **options)(["Well?"], None)
        assert forecast.tolist() == [[0.75, 0.25]]
        assert server.seen[0]["response_format"]["json_schema"]["schema"]["required"] == ["no, never", "N/A"]


class TestChatClient:
    def test_requests_overlap_and_draws_stay_apart(self, server, connect):
        together = threading.Barrier(10, timeout=20)

        def answer_together(body):
            together.wait()
            return completion(str(body["seed"]))

        server.fault = answer_together
        for _ in range(2):
            client = connect(cache="replies.sqlite")
            replies = client.map(functools.partial(client.ask, PROMPT), range(10))
            assert len(set(replies)) == len(server.seen) == 10

    def test_one_call_from_many_workers_is_paid_once(self, server, connect):
        client = connect()
        client.map(client.ask, [PROMPT] * 16)
        assert len(server.seen) == 1

    def test_a_system_message_is_sent_and_makes_a_new_call(self, server, connect):
        connect(cache="replies.sqlite").ask(PROMPT)
        connect(cache="replies.sqlite", system="Be brief.").ask(PROMPT)
        assert server.seen[1]["messages"] == [{"role": "system", "content": "Be brief."}, *server.seen[0]["messages"]]

    # Rate limits

    def test_a_rate_limit_is_no_failure_and_is_reported_once(self, server, connect, caplog):
        server.first(*[failure(429)] * 12)
        assert connect().ask(PROMPT).retries == 12
        assert caplog.text.count("limits the rate") == 1

    def test_all_workers_keep_to_one_pace(self, server, connect):
        """One call is allowed in 20 ms. Workers that each retried on their own would be refused many times a call."""
        allowed_at = [0.0]

        def limit(body):
            if time.monotonic() < allowed_at[-1] + 0.02:
                return failure(429)
            allowed_at.append(time.monotonic())

        server.fault = limit
        client = connect()
        replies = client.map(functools.partial(client.ask, PROMPT), range(50))
        assert all(reply.text for reply in replies)
        assert len(server.seen) < 2 * 50

    def test_single_refusals_slow_nobody_down(self, server, connect, caplog):
        server.fault = lambda body: failure(429) if len(server.seen) % 5 == 0 else None
        client = connect(workers=1)
        assert all(reply.text for reply in client.map(functools.partial(client.ask, PROMPT), range(40)))
        assert client._pace._gap == 0
        assert not caplog.text

    def test_a_rate_limit_that_never_lifts_stops_the_run(self, server, connect, monkeypatch):
        monkeypatch.setattr(llm_client, "_LONGEST_WAIT", 0.05)
        server.always(failure(429, message="over the daily limit"))
        with pytest.raises(llm.ChatError, match="over the daily limit"):
            connect().ask(PROMPT)

    # Outages

    @pytest.mark.parametrize(
        "fault",
        [
            *(failure(status) for status in (408, 409, 429, 500, 503)),
            failure(200),
            failure(200, code=502),
            failure(400, {"x-should-retry": "true", "Retry-After": "0"}),
            failure(429, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
            (200, {}, b"\n\n"),
            (502, {}, b"<html>"),
            (None, {}, b""),
            (200, {"Trickle": 0.05}, json.dumps(completion("too late")[2]).encode()),
            EMPTY,
        ],
    )
    def test_a_transient_fault_is_retried(self, server, connect, fault):
        server.first(fault)
        reply = connect(timeout=1).ask(PROMPT)
        assert reply.text.endswith("Move: right")
        assert reply.retries == 1
        assert len(server.seen) == 2

    @pytest.mark.parametrize(
        "fault, message",
        [
            (EMPTY, "no completion"),
            (failure(400, message="Your credit balance is too low"), "credit balance is too low"),
            (failure(429, code="insufficient_quota"), "quota"),
            (failure(429, {"Retry-After": "500"}), "wait 500 s"),
            (failure(404), "no model 'm'"),
            (failure(503, {"x-should-retry": "false"}), "check that it is running"),
            ((400, {}, {"message": {"detail": "account closed"}}), "account closed"),
            ((400, {}, [{"error": {"message": "account closed"}}]), "account closed"),
            ((500, {}, {"detail": "账户已关闭"}), "账户已关闭"),
            ((200, {}, {"msg": "account closed"}), "account closed"),
            ((200, {}, b"account\nclosed"), "account closed"),
        ],
    )
    def test_an_outage_stops_with_the_servers_reason_and_is_not_kept(self, server, connect, fault, message):
        client = connect()
        client.ask(PROMPT, 0)
        server.always(fault)
        with pytest.raises(llm.ChatError, match=message):
            client.ask(PROMPT, 1)
        server.first()
        assert client.ask(PROMPT, 1).text.endswith("Move: right")
        assert not client.dropped

    def test_a_token_limit_reported_as_an_error_is_a_truncated_reply(self, server, connect):
        server.first(failure(400, message="Could not finish. Please try again with higher max_tokens."))
        client = connect()
        assert client.ask(PROMPT).truncated
        assert not client.dropped

    # The reach of a failure

    @pytest.mark.parametrize(
        "fault", [failure(500), EMPTY, failure(403), failure(404), failure(400, message="its reasoning was: ...")]
    )
    def test_a_failure_of_one_seed_loses_nothing(self, server, connect, fault):
        server.fault = lambda body: fault if body["seed"] == server.seen[0]["seed"] else None
        client = connect()
        assert all(reply.text for reply in client.map(functools.partial(client.ask, PROMPT), range(3)))
        assert not client.dropped

    @pytest.mark.parametrize("workers", [1, 16])
    @pytest.mark.parametrize(
        "fault",
        [
            failure(500),
            failure(403, message="flagged"),
            failure(400, message="its reasoning was: ...", param="reasoning_effort"),
            completion(None, finish_reason="content_filter: PROHIBITED_CONTENT"),
        ],
    )
    def test_a_failure_of_some_prompts_loses_those_alone_and_replays(self, server, connect, fault, workers):
        prompts = [f"{'bad' if i % 4 == 0 else 'good'} {i}" for i in range(60)]
        server.fault = lambda body: fault if "bad" in body["prompt"] else None
        for options, sent in [({}, None), ({"max_calls": 0}, 0), ({}, 15)]:  # a live rerun asks once more
            client = connect(cache="replies.sqlite", workers=workers, **options)
            replies = client.map(client.ask, prompts)
            assert [bool(reply.rejected) for reply in replies] == ["bad" in prompt for prompt in prompts]
            assert not client.dropped
            assert sent in (None, client.usage["sent"])
        server.first()
        assert client.ask("bad 0").text == "OK"

    def test_a_lone_call_raises_unless_its_prompt_is_too_long(self, server, connect):
        server.fault = lambda body: {"bad": failure(500), "long": TOO_LONG}.get(body["prompt"])
        client = connect()
        with pytest.raises(llm.ChatError, match="fails on this prompt"):
            client.ask("bad")
        assert client.ask("long").rejected == "HTTP 400: over the context length"

    @pytest.mark.parametrize("fault", [failure(400, message="Context size has been exceeded"), failure(402)])
    def test_calls_that_fail_together_and_then_succeed_lose_nothing(self, server, connect, fault):
        server.first(*[fault] * 4)
        client = connect(workers=4)
        assert all(reply.text for reply in client.map(functools.partial(client.ask, PROMPT), range(8)))
        assert not client.dropped

    @pytest.mark.parametrize("workers", [1, 16])
    @pytest.mark.parametrize(
        "fault, message",
        [
            (completion("I wonder", finish_reason="length"), "'I wonder'. It was cut off: raise max_tokens=2048"),
            (completion("Hard to say."), "'Hard to say.'. Try structured=True"),
            (TOO_LONG, "rejects every prompt .*context length"),
        ],
    )
    def test_a_run_that_gets_nothing_stops_early(self, server, connect, fault, message, workers):
        server.fault = lambda body: fault if "question" in body["prompt"] else None
        speak = llm.speaker(connect(workers=workers), "sampled", prompt=lambda view, received: f"question {view}")
        with pytest.raises(llm.ChatError, match=message):
            speak(range(300), None)
        assert len(server.seen) < 130

    def test_one_unreadable_prompt_stops_no_run_however_often_it_is_asked(self, server, connect):
        server.fault = lambda body: completion("Move: up" if body["prompt"] == "easy" else "Hm.")
        speak = llm.speaker(connect(), "sampled", samples=30, prompt=lambda view, received: view)
        assert speak(["easy"], None)[0][0, 2] == 1
        assert np.isnan(speak(["hard"], None)[0]).all()

    def test_a_server_that_queues_is_paid_once_for_each_reply(self, server, connect, caplog):
        one_at_a_time = threading.Lock()

        def serve(body):
            with one_at_a_time:
                time.sleep(0.15)

        server.fault = serve
        client = connect(workers=8, timeout=1)
        assert all(reply.text for reply in client.map(functools.partial(client.ask, PROMPT), range(8)))
        assert len(server.seen) == 8
        assert re.search("timeout=1.*workers=8", caplog.text)

    def test_a_reply_that_comes_after_its_timeout_is_cached(self, server, connect):
        gave_up = threading.Event()
        server.fault = lambda body: None if body["prompt"] == PROMPT and gave_up.wait(20) else failure(401)
        client = connect(timeout=0.05, retries=0, workers=500)
        with pytest.raises(llm.ChatError):
            client.ask(PROMPT)
        gave_up.set()
        for _ in range(1000):
            if not client._cache._database.total_changes:
                time.sleep(0.01)
        assert client.ask(PROMPT).text.endswith("Move: right")
        assert client.usage["sent"] == 2

    def test_a_gateway_is_told_not_to_stream(self, server, connect):
        server.fault = lambda body: None if body.get("stream") is False else (200, {}, b"data: {}")
        assert connect().ask(PROMPT).text

    def test_the_usage_tells_an_outage_and_a_cut_from_a_reply(self, server, connect):
        nothing_written = completion("", finish_reason="length")[2] | {
            "usage": {"prompt_tokens": 90, "total_tokens": 90}
        }
        at_the_cap = completion("left: 0.1", finish_reason="stop")[2] | {"usage": {"completion_tokens": 50}}
        server.first((200, {}, nothing_written), (200, {}, at_the_cap))
        client = connect(max_tokens=50)
        assert client.ask(PROMPT) == llm.Reply("", retries=1, truncated=True)
        assert client.usage["sent_tokens"] == 90

    def test_no_wait_is_beyond_ctrl_c_on_windows(self, server, connect, monkeypatch):
        wait = threading.Event.wait

        def interruptible(event, timeout=None):
            is_starting_a_thread = sys._getframe(1).f_code.co_name == "start"
            assert timeout or is_starting_a_thread or threading.current_thread() is not threading.main_thread()
            return wait(event, timeout)

        client = connect()
        with monkeypatch.context() as patch:
            patch.setattr(threading.Event, "wait", interruptible)
            assert client.map(client.ask, [PROMPT])[0].text

    @pytest.mark.parametrize("tokens, counted", [("12", 12), (12.0, 12), (None, 0), ("many", 0), ([12], 0)])
    def test_an_odd_token_count_spoils_no_reply(self, server, connect, tokens, counted):
        server.first((200, {}, completion("Hello")[2] | {"usage": {"total_tokens": tokens}}))
        assert connect().ask(PROMPT) == llm.Reply("Hello", counted)

    @pytest.mark.parametrize("status", [400, 401, 403, 500])
    def test_no_part_of_the_key_is_shown(self, server, connect, status):
        server.always(failure(status, message="the key sk-Zq81xW7... (ending in ***Jv5K)\x1b[2J may not"))
        with pytest.raises(llm.ChatError, match="may not") as caught:
            connect(api_key="sk-Zq81xW7pLm3Jv5K").ask(PROMPT)
        assert not re.search("Zq8|v5K|\x1b", str(caught.value))

    # Refused settings

    @pytest.mark.parametrize(
        "setting, refusal",
        [
            ("reasoning_effort", failure(400, message='"m" does not support thinking')),
            ("reasoning_effort", failure(400, message='think value "low" is not supported')),
            ("reasoning_effort", (400, {}, {"error": "This model takes no reasoningEffort."})),
            ("reasoning_effort", failure(400, message="must be one of none or default")),
            ("seed", (422, {}, {"message": {"detail": [{"loc": ["body", "seed"], "msg": "Extra input"}]}})),
            ("temperature", failure(400, message="With reasoning_effort, this is fixed.", param="temperature")),
            ("temperature", (400, {}, b"Bad Request")),
        ],
    )
    def test_a_refused_default_is_dropped_whatever_the_wording(self, server, connect, caplog, setting, refusal):
        server.refuse(**{setting: refusal})
        connect(cache="replies.sqlite").ask(PROMPT, 0)
        assert caplog.text.count(f"does not take {setting}") == 1
        server.seen.clear()
        client = connect(cache="replies.sqlite")
        client.ask(PROMPT, 1)
        [request] = server.seen
        assert {"seed", "temperature", "reasoning_effort", "max_tokens"} - set(request) == client.dropped == {setting}

    def test_many_workers_blame_no_other_setting(self, server, connect):
        server.refuse(reasoning_effort=failure(400))
        client = connect()
        client.map(functools.partial(client.ask, PROMPT), range(40))
        assert client.dropped == {"reasoning_effort"}

    def test_the_token_cap_is_renamed(self, server, connect):
        server.refuse(
            max_tokens=failure(400, param="max_tokens", message="Unsupported. Use 'max_completion_tokens'."),
            temperature=failure(400, param="temperature", code="unsupported_value"),
        )
        client = connect(max_tokens=99)
        assert all(client.ask(PROMPT, draw).text for draw in range(3))
        assert server.seen[-1]["max_completion_tokens"] == 99
        assert client.dropped == {"max_tokens", "temperature"}
        assert len({body["port"] for body in server.seen}) == 1  # one connection served them all

    def test_a_cap_that_is_too_large_is_not_hidden_under_another_name(self, server, connect):
        server.fault = lambda body: failure(400) if body.get("max_tokens", 0) > 100 else None
        with pytest.raises(llm.ChatError, match="max_tokens=2048"):
            connect().ask(PROMPT)

    @pytest.mark.parametrize("message", ["max_tokens is too large", "max_tokens and max_completion_tokens are unknown"])
    def test_the_token_cap_is_never_dropped(self, server, connect, message):
        server.always(failure(400, message=message))
        with pytest.raises(llm.ChatError, match="max_tokens=2048"):
            connect().ask(PROMPT)
        assert all("max_tokens" in body or "max_completion_tokens" in body for body in server.seen)

    @pytest.mark.parametrize("is_named", [True, False])
    @pytest.mark.parametrize(
        "setting, value",
        [("temperature", 0), ("reasoning_effort", "none")],
    )
    def test_a_refused_choice_stops_the_run_and_is_named(self, server, connect, setting, value, is_named):
        server.refuse(**{setting: failure(400, param=setting if is_named else None)})
        with pytest.raises(llm.ChatError, match=f"{setting}={value}"):
            connect(**{setting: value}).ask(PROMPT)
        assert all(setting in body for body in server.seen)  # so every request was refused, and nothing was spent

    # The cache

    def test_a_released_cache_opens_whole_and_loses_its_write_ahead_log(self, server, connect):
        with released_cache(server, [{"text": "Hello", "tokens": "12"}, {"truncated": True}]):
            for suffix in "", "-wal":  # as a killed run leaves it: the replies are in the log alone
                Path(f"replies.sqlite{suffix}").write_bytes(Path(f"released.sqlite{suffix}").read_bytes())
        client = connect(cache="replies.sqlite", max_calls=0)
        assert client.ask("Hi", 0) == llm.Reply("Hello", 12)
        assert client.ask("Hi", 1).truncated
        with closing(sqlite3.connect("replies.sqlite")) as cache:
            assert cache.execute("PRAGMA journal_mode").fetchone() == ("delete",)

    @pytest.mark.parametrize("stored", [{}, {"rejected": "HTTP 400: credit balance is too low"}])
    def test_an_outage_in_a_released_cache_is_asked_again(self, server, connect, stored):
        with released_cache(server, [stored]):
            server.always(completion("Hello"))
        assert connect(cache="released.sqlite").ask("Hi").text == "Hello"

    def test_a_full_disk_is_named(self, server, connect):
        server.always(completion("long " * 9999))
        client = connect(cache="replies.sqlite")
        client._cache._database.execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on a full disk
        with pytest.raises(llm.ChatError, match="replies.sqlite cannot be used .*disk is full"):
            client.ask(PROMPT)

    def test_only_a_damaged_cache_is_called_unreadable(self, connect):
        Path("replies.sqlite").write_bytes(b"junk" * 100)
        with pytest.raises(llm.ChatError, match="replies.sqlite is unreadable"):
            connect(cache="replies.sqlite")
        with pytest.raises(llm.ChatError, match="check that its folder exists"):
            connect(cache="absent/replies.sqlite")

    @pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
    def test_a_second_ctrl_c_leaves_without_the_reply(self, server):
        in_flight = threading.Event()
        test_is_over = threading.Event()

        def hang(body):
            in_flight.set()
            test_is_over.wait()

        server.fault = hang
        code = "import signal, llm; signal.signal(signal.SIGINT, signal.default_int_handler); "
        code += f"client = llm.Client('m', '{server.url}'); client.map(client.ask, ['a', 'b'])"
        with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert in_flight.wait(60)
                process.send_signal(signal.SIGINT)
                assert "Waiting for the replies in flight" in process.stderr.readline()
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == -signal.SIGINT
            finally:
                test_is_over.set()
                process.kill()


class TestChatExample:
    def test_the_client_example_pays_once(self, server, capsys):
        server.always(completion("Move: right"))
        main = runpy.run_path(ROOT / "examples/chat_client.py")["main"]
        for sent in 3, 0:
            main(server.url, "m")
            assert capsys.readouterr().out == "right\n" * 3 + f"3 calls, {sent} requests sent, 21 tokens\n"

    def test_the_deployed_conversation_beats_the_raw_one(self, server):
        def favour_a(body):
            """It weighs its document and the message, then puts over half on A. Some questions it will not answer."""
            rows = np.array(re.findall(r"\d+\.\d\d", body["prompt"]), float).reshape(-1, 4)
            if rows[0, 0] > 48:
                return completion("I cannot say.")
            p = np.exp(-rows[0] / 10) * (rows[1:] + 0.01).prod(0)
            report = 0.45 * p / p.sum() + [0.55, 0, 0, 0]
            return completion("A: {:.2f}, B: {:.2f}, C: {:.2f}, D: {:.2f}".format(*report))

        server.fault = favour_a
        main = runpy.run_path(ROOT / "examples/own_chat_task.py")["main"]
        accuracy = main(server.url, "m", n_calibrate=80, n_test=40)
        assert accuracy["calibrated"] > accuracy["raw"] + 0.3
        assert Path("runs/own-chat/calibrators.json").exists()


# transcripts.py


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
            JSON_LINES,
        ],
    )
    def test_files_as_people_save_them(self, text):
        transcript = self.read(text)
        assert transcript.actions == ["yes", "no"]
        assert transcript.label.tolist() == [0, 0, 1]
        assert transcript.round.tolist() == [1, 2, 1]
        assert transcript.p == pytest.approx(np.array([[0.7, 0.3], [0.93, 0.07], [0.5, 0.5]]), abs=1e-14)
        assert transcripts.is_json_lines("t.csv") == (text == self.JSON_LINES)

    @pytest.mark.parametrize(
        "old, new, message",
        [
            ("2,yes", "2,maybe", "line 3, column label: 'maybe'"),
            ("2,yes", "2," + "maybe" * 1000, "line 3, column label: 'maybe"),
            ("0.93,0.07", "1.07,-0.07", "line 3, column p_no: '-0.07'"),
            ("0.93,", ",", "line 3, column p_yes: an empty cell"),
            ("0.93", "nan", "line 3, column p_yes: 'nan'"),
            ("0.93", "0.82", "line 3, columns p_yes to p_no: the sum is 0.89"),
            ("a,2", "a,1", "line 3, column round: conversation 'a' has round 1 twice"),
            ("a,2", "a,3", "line 3, column round: conversation 'a' has no round 2"),
            ("a,1", "a,0", "line 2, column round: '0'"),
            ("0.93,0.07", "0,93,0,07", "line 3: 7 cells under 5 columns"),
            ("0.07", '"0.07', "line 3: a quote is never closed"),
            ("p_no", "P_yes", "column p_yes appears twice"),
            ("round", "turn", "column round is missing"),
            ("p_yes,p_no", "yes,no", "its columns are conversation, round, label, yes, no: rename"),
            (CLEAN, '{"yes": 0.7, "no": 0.3}', "its columns are yes, no: rename"),
            (CLEAN, "", "it is empty"),
        ],
        ids=lambda text: text[:30],
    )
    def test_a_bad_transcript_is_refused_with_its_place(self, old, new, message):
        with pytest.raises(transcripts.FileError, match=message) as error:
            self.read(self.CLEAN.replace(old, new))
        assert len(str(error.value)) < 300

    @pytest.mark.parametrize("row", ["{text}\t0.7\t0.3\n", "0.7\t0.3\t{text}\n"])
    @pytest.mark.parametrize("closing", ['said "yes"', 'a gap of 5"'])
    def test_a_stray_quote_does_not_swallow_rows(self, row, closing):
        header = row.format(text="text").replace("0.7", "p_yes").replace("0.3", "p_no")
        lines = [row.format(text=text) for text in ("fine", '"cut off', "fine", "fine", closing)]
        with pytest.raises(transcripts.FileError, match="line 3: a quote runs on over other rows, to line 6"):
            self.read(header + "".join(lines))

    def test_bad_rows_are_counted_and_can_be_skipped_with_their_later_rounds(self):
        text = self.CLEAN + "c,1,no,0.2,0.8\nc,2,no,,\nc,3,no,0.1,0.9\nc,4,no,0.1,0.9\nd,1,no,1,1\n"
        with pytest.raises(transcripts.FileError, match="2 of 8 rows are bad. The first is line 6.*skip_bad_rows=True"):
            self.read(text)
        transcript = self.read(text, skip_bad_rows=True)
        assert transcript.line.tolist() == [2, 3, 4, 5]
        assert transcript.bad_rows == 2
        assert transcript.later_rows == 2

        transcripts.rewrite("t.csv", "copy.csv", transcript, transcript.p[:, ::-1])
        copy = list(csv.DictReader(Path("copy.csv").read_text().splitlines()))
        assert [row["p_yes"] for row in copy] == ["0.3", "0.07", "0.5", "0.8"]
        assert [row["raw_p_yes"] for row in copy] == ["0.7", "0.93", "0.5", "0.2"]

    @pytest.mark.parametrize("broken", ['{"error": "timeout"}', '{"conversation": "c", "rou'])
    def test_a_broken_json_line_can_be_skipped_wherever_it_is(self, broken):
        transcript = self.read(f"{broken}\n{self.JSON_LINES}\n{broken}", skip_bad_rows=True)
        assert transcript.line.tolist() == [2, 3, 4]
        assert transcript.bad_rows == 2

    def test_both_copies_of_a_round_are_bad(self):
        assert self.read(self.CLEAN + "a,2,no,0,1\n", skip_bad_rows=True).line.tolist() == [2, 4]
        with pytest.raises(transcripts.FileError, match="no row is left"):
            self.read(self.CLEAN + "a,1,no,0,1\nb,1,no,0,1\n", skip_bad_rows=True)

    def test_groups(self):
        text = "conversation,round,p_yes,p_no,Question\na,1,1,0,q\na,2,1,0,\nb,1,1,0,\nc,1,1,0,q\nd,1,1,0,\n"
        assert self.read(text).group.tolist() == [0, 0, 1, 2, 3]
        assert self.read(text).group_column == ""
        assert self.read(text, group="question").group.tolist() == [0, 0, 1, 0, 2]
        assert self.read(text, group="question").group_column == "Question"
        assert self.read(text.replace("Question", "Group")).group.tolist() == [0, 0, 1, 0, 2]
        with pytest.raises(transcripts.FileError, match="no column 'person' .* conversation, round, p_yes, p_no, Que"):
            self.read(text, group="person")

    def test_a_conversation_has_one_group(self):
        text = "conversation,round,p_yes,p_no,group\na,1,1,0,alice\na,2,1,0,bob\nb,1,1,0,alice\n"
        with pytest.raises(transcripts.FileError, match="line 3, column group: it is not the same as in round 1"):
            self.read(text, group="group")
        assert self.read(text).group_column == ""

    @pytest.mark.parametrize("name", ["copy.jsonl", "copy.ndjson", "copy.JSON"])
    def test_a_copy_in_json_lines(self, name):
        transcript = self.read(self.JSON_LINES)
        transcripts.rewrite("t.csv", name, transcript, transcript.p[:, ::-1])
        first = json.loads(Path(name).read_text().splitlines()[0])
        assert (first["p_yes"], first["raw_p_yes"], first["view"]) == (0.3, "0.7", [1, None])

    def test_a_copy_keeps_earlier_raw_numbers_and_never_replaces_its_source(self):
        transcript = self.read("p_yes,p_no,raw_p_yes,raw_p_no\n0.7,0.3,1,0\n")
        transcripts.rewrite("t.csv", "copy.csv", transcript, np.array([[0.6, 0.4]]))
        header, row = Path("copy.csv").read_text().splitlines()
        assert header == "p_yes,p_no,raw_p_yes,raw_p_no,raw_raw_p_yes,raw_raw_p_no"
        assert row == "0.6,0.4,1,0,0.7,0.3"
        with pytest.raises(transcripts.FileError, match="never overwritten"):
            transcripts.rewrite("t.csv", "t.csv", transcript, transcript.p)

    def test_csv_holds_no_formula_and_no_python(self):
        transcripts.write("t.csv", ["=note", "number", "view"], [["@x", "-1.5", [True, None]]])
        assert Path("t.csv").read_text().splitlines() == ["'=note,number,view", '\'@x,-1.5,"[true, null]"']


# report.py


class TestReport:
    def test_results_come_back_with_null_for_what_is_not_finite(self):
        report.save(".", {"config": {"command": "maze"}, "rows": [{"x": math.inf}]})
        assert report.load(".")["rows"] == [{"x": None}]

    @pytest.mark.parametrize(
        "text, message",
        [
            ("{", "is damaged"),
            ("[]", "is damaged"),
            ('{"format": 2, "config": {"command": ""}, "rows": []}', "format 2"),
        ],
    )
    def test_bad_results_are_named(self, text, message):
        Path("results.json").write_text(text)
        with pytest.raises(report.InputError, match=message):
            report.load(".")

    def test_progress_shows_its_note_and_the_time_left(self, capsys, monkeypatch):
        monkeypatch.setattr(time, "monotonic", iter([0, 10]).__next__)
        report.Progress("round 1", total=100, later=100).update(50, "loss 0.25")
        monkeypatch.undo()
        assert capsys.readouterr().err == "round 1: 50 of 100, loss 0.25, about 30 s left\n"


# train.py

SMOKE = "maze --preset smoke --size 4 --rounds 2 --device cpu"  # a seed gives the same figures on the CPU alone


class TestCommandLine:
    def test_a_typed_flag_beats_the_preset_which_beats_the_default(self):
        assert train._parse(["maze"]).steps == 800
        assert train._parse(["maze", "--preset", "quick"]).steps == 220
        assert train._parse(["maze", "--steps", "7", "--preset", "quick"]).steps == 7
        assert train._parse(["maze", "--encoding", "text"]).size == 4
        assert train._parse(["maze", "--encoding", "text", "--preset", "faithful"]).size == 6

    def test_each_commands_calibrator(self):
        lines = ["maze", "sweep", "claims", "llm --model m", "calibrate log.csv"]
        assert [train._parse(line.split()).calibrator for line in lines] == ["paper"] * 3 + ["tuned"] * 2

    def test_the_paper_preset_is_the_papers(self, monkeypatch):
        monkeypatch.setattr(memory, "check_network", lambda *sizes: None)
        learner = maze_networks.learner(train._parse(["maze", "--preset", "paper", "--device", "cpu"]), seed=0)
        assert learner.plan == gpt.Plan(50_000, 1024, 1e-4, "adamw", warm_up=100, final_rate=1e-5)
        assert (learner.config.length, learner.config.heads, learner.favour_hard) == (36 + 4 * 4 + 1, 6, False)
        parameters = sum(p.numel() for p in gpt.CausalGPT(learner.config).parameters())
        assert parameters == pytest.approx(4 * 12 * 240**2, rel=0.01)

    @pytest.mark.parametrize(
        "line, message",
        [
            ("maze --rounds 0", "--rounds: 0 is out of range"),
            ("maze --confidence 0", "--confidence: 0 is out of range"),
            ("maze --anchoring nan", "--anchoring: nan is out of range"),
            ("maze --size 8", "from 3 to 7"),
            ("maze --model oracle", "--size 3 or 4"),
            ("maze --width 30", "multiple of 4"),
            ("maze --protocol action --calibrate conv", "add --protocol prob"),
            ("maze --protocol action --confidence 0.5", "no arm here can be biased"),
            ("maze --out file/folder", "cannot write to file/folder"),
            ("maze --test-mazes absent.txt", "absent.txt"),
            ("maze --batch 65536 --width 4096 --device cpu", "--batch 65536 need about"),
            ("maze --width 4096 --layers 64 --device cpu", "--layers 64 and --batch 64 need about"),
            ("maze --agents 64 --n-test 1000000", "--agents 64 and --rounds 4 need about"),
            (f"maze --device {'mps' if torch.cuda.is_available() else 'cuda'}", "is not present"),
            ("parity --alphas 0.2 0", "must be above 0"),
            ("parity --alphas 0.3 0.2", "must be below 1/2"),
            ("parity --rounds 30", "would not fit in memory"),
            ("warmup --epsilon 0.3", "< 0.25"),
            ("show --size 3", "show --help"),
            ("llm", "give one --model"),
            ("show", "run an experiment first"),
        ],
    )
    def test_bad_usage_gets_one_line(self, cli, monkeypatch, line, message):
        for module in memory, devices:
            monkeypatch.setattr(module, "host_memory", lambda: 24 * 2**30)
        Path("file").touch()
        error = cli(line, 2)
        assert message in error
        assert error.count("\n") == 1
        assert not list(Path().rglob("*.npz"))

    @pytest.mark.parametrize(
        "line, idle",
        [
            ("maze --digits 3 --steps 9 --splits=4", "--digits --splits"),
            ("maze --preset faithful --digits 3 --message-floor 0.1 --warm-up 5", "--message-floor --warm-up"),
            ("maze --model oracle --size 3 --no-favour-hard --n-test 9", "--no-favour-hard"),
            ("maze --calibrator tuned --n-calibrate 9", "--calibrator --n-calibrate"),
            ("maze --calibrator tuned --calibrate conv --optimizer adamw --warm-up 5", ""),
            ("sweep --n-calibrate 9 --test-mazes m.txt --n-test 9", "--n-test"),
            ("parity --seed 1 --steps 9 --bits 4", "--seed --steps"),
            ("llm --model m --samples 3 --digits 3", "--samples"),
            ("calibrate log.csv --apply c.json --folds 3", "--folds"),
        ],
    )
    def test_a_flag_that_does_nothing_gets_a_warning(self, line, idle):
        warnings = idle_flags.warnings(train._parse(line.split()), line.split())
        assert [warning.split()[1] for warning in warnings] == idle.split()

    def test_the_warning_stops_no_run(self, cli):
        cli("parity --width 8")
        assert "--width does nothing in this run. It needs a trained network" in cli.news

    def test_a_bug_gets_its_traceback(self, cli, monkeypatch):
        monkeypatch.setattr(collabgap, "converse", lambda speakers, views: np.ones(2) + np.ones(3))
        with pytest.raises(ValueError, match="broadcast"):
            cli("warmup")

    def test_help_imports_no_numpy_and_redirected_output_is_utf_8(self):
        code = "import sys, train; sys.modules['{}'] = None; sys.exit(train.main({}))"
        assert "800; quick 220" in " ".join(
            python(code.format("numpy", ["maze", "--help"]), PYTHONPATH=str(ROOT)).split()
        )
        assert "α = 0.245" in python(
            code.format("matplotlib", ["parity"]), PYTHONPATH=str(ROOT), PYTHONIOENCODING="cp1252"
        )

    def test_a_device_that_cannot_train_is_passed_over(self, capsys, monkeypatch):
        def no_kernels(device):
            raise RuntimeError("CUDA error: no kernel image is available\nmore advice")

        devices.try_training("cpu")
        monkeypatch.setattr(devices, "present", lambda: ["cuda", "cpu"])
        monkeypatch.setattr(devices, "try_training", no_kernels)
        choose = devices.choose.__wrapped__  # without its cache
        assert choose("auto").type == "cpu"
        assert "no kernel image is available), so the CPU is used" in capsys.readouterr().err
        with pytest.raises(report.InputError, match="use --device cpu"):
            choose("cuda")

    def test_mps_is_passed_over_under_torchrun_and_for_products_that_it_gets_wrong(self, capsys, monkeypatch):
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        assert "mps" in devices.present()
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert "mps" not in devices.present()
        monkeypatch.setattr(devices, "choose", lambda name: torch.device("mps"))
        chosen = [devices.choose_for(*call).type for call in [("auto", 32_766), ("auto", 32_767), ("mps", 32_767)]]
        assert chosen == ["mps", "cpu", "mps"]
        assert capsys.readouterr().err.count("can be wrong") == 2


def contents(folder):
    """Each file's bytes, by its name. The ledger is left out."""
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


class TestFolders:
    def test_a_users_files_are_kept(self, cli):
        Path("own").mkdir()
        for name in "results.json", "figure.png", "reliability.png":
            Path("own", name).write_text(f"my {name}")
        cli("warmup --out own", figures=True)
        cli("warmup --out own", figures=True)
        Path("own/figure.png").write_text("my edit")
        cli("plot --out own", figures=True)
        mine = {name: text.decode() for name, text in contents("own").items() if text.startswith(b"my ")}
        assert mine == {
            "results.1.json": "my results.json",
            "figure.1.png": "my figure.png",
            "reliability.png": "my reliability.png",
            "figure.2.png": "my edit",
        }
        assert len(contents("own")) == 6

    def test_another_experiment_sets_the_whole_run_aside_and_the_same_one_replaces_it(self, cli):
        first = f"{SMOKE} --calibrate conv --transcripts"
        cli(first, figures=True)
        cli("show", figures=True)
        names = set(contents("runs/maze"))
        cli(first.replace("--device cpu", "--out ./runs/maze/"), figures=True)
        cli("show --maze 2", figures=True)
        before = contents("runs/maze")
        assert set(before) == names

        cli(f"{SMOKE} --confidence 0.5 --transcripts", figures=True)
        assert cli.news.count("is kept as") == 1
        after = contents("runs/maze")
        assert {name: after["{}.1.{}".format(*name.rsplit(".", 1))] for name in before} == before
        assert not {"reliability.png", "conversation.png", "gpt-prob-c0.3-a0.5.csv"} & set(after)

    def test_a_setting_that_an_old_run_lacks_has_its_legacy_value(self):
        stored = {"command": "maze", "encoding": "fast"}
        assert configs.same_experiment(stored, stored | {"weight_decay": 0.0, "unheard_of": 1})
        assert not configs.same_experiment(stored, stored | {"weight_decay": 0.1})

    def test_show_finds_the_models_from_anywhere_and_never_trains(self, cli, monkeypatch):
        Path("mazes.txt").write_text("@...\n###.\n###.\n###*\n")
        cli(f"{SMOKE} --models nets --test-mazes mazes.txt --out {Path('run').absolute()}")
        shown = cli("show --out run --device cpu")
        monkeypatch.setattr(training, "TunedTrainer", None)
        monkeypatch.chdir("nets")
        assert cli("show --out ../run --device cpu") == shown
        assert len(train.load_agents("../run", device="cpu")) == 2
        next(Path().glob("round2-*")).unlink()
        assert "they are missing" in cli("show --out ../run --device cpu", 2)

    @pytest.mark.parametrize(
        "line, owner, method, name",
        [
            ("warmup", Path, "write_text", "results.json"),
            (SMOKE, np, "savez", "round1-"),
            (f"{SMOKE} --transcripts", csv, "writer", "gpt-prob.csv"),
            (f"calibrate {ROOT.as_posix()}/examples/conversations.csv --folds 2", Path, "write_text", "deploy.json"),
        ],
    )
    def test_a_full_disk_names_the_file_and_leaves_no_litter(self, cli, monkeypatch, line, owner, method, name):
        def full(file, *args, **options):
            if isinstance(file, Path):
                file.touch()
            raise OSError(28, "No space left on device")

        monkeypatch.setattr(owner, method, full)
        assert re.search(rf"error: \S*[/\\]{name}\S*: No space left", cli(line, 2))
        assert not [path for path in Path().rglob("*") if re.search("tmp|draft", path.name)]


# The maze experiment


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a finished run, whose agents are good at 4 × 4 mazes."""
    folder = tmp_path_factory.mktemp("maze")
    flags = "--size 4 --rounds 2 --steps 100 --layers 3 --n-test 1000 --n-calibrate 500 --calibrate conv --device cpu"
    assert train.main(["maze", *flags.split(), "--out", str(folder)]) == 0
    return folder


class TestMazeExperiment:
    TEST = MazeSource(4, 0.3, 2, seed=0).draw("test", 1000)

    def test_calibration_repairs_the_bias(self, trained):
        honest, biased, repaired = curve(trained, "success", round=2)
        assert biased < honest - 0.05
        assert repaired > honest - 0.02
        [won_back] = report.load(trained)["won_back"]
        assert won_back["share"] == pytest.approx((repaired - biased) / (honest - biased))
        assert won_back["share_ci"][0] < won_back["share"] < won_back["share_ci"][1]

    def test_sampled_success_is_what_sampling_gives(self, trained):
        forecast = collabgap.converse(train.load_agents(trained), self.TEST.views)[0].forecast
        draws = np.random.default_rng(0).random((100, len(forecast), 1))
        moves = (draws > forecast.cumsum(1)[:, :-1]).sum(2)
        simulated = self.TEST.success(np.eye(4)[moves]).mean()
        assert curve(trained, "success_sampled")[0] == pytest.approx(simulated, abs=0.005)
        assert simulated < curve(trained, "success")[0] - 0.05

    def test_loaded_agents_are_the_runs(self, trained):
        turns = collabgap.converse(train.load_agents(trained), self.TEST.views)
        success = [maze.success(turn.forecast, self.TEST.steps).mean() for turn in turns]
        assert success == pytest.approx(curve(trained, "success", confidence=1), abs=0.002)
        with pytest.raises(ValueError, match="no agents for 'action'"):
            train.load_agents(trained, "action")

    def test_an_agent_is_blind_to_hidden_cells(self, trained):
        speakers = train.load_agents(trained)
        test = self.TEST
        message = collabgap.converse(speakers, test.views)[0].message
        for agent, received in enumerate([None, message]):
            said = []
            for flipped in False, test.owner != agent, test.owner == agent:
                view = maze.views(test.walls ^ flipped, test.owner, test.steps)[agent]
                said.append(speakers[agent](view, received)[0])
            assert np.allclose(said[0], said[1])
            assert not np.allclose(said[0], said[2])

    def test_the_gain_comes_through_the_message(self, trained):
        speakers = train.load_agents(trained)
        steps = self.TEST.steps
        first, second = collabgap.converse(speakers, self.TEST.views)
        about_another_maze = figure3.without_leak(first.message, steps.cell, np.random.default_rng(0))
        misled, _ = speakers[1](self.TEST.views[1], about_another_maze)
        alone = maze.success(first.forecast, steps).mean()
        assert maze.success(second.forecast, steps).mean() > max(0.9, alone + 0.25)
        assert maze.success(misled, steps).mean() < alone

    def test_favouring_hard_examples_leaves_the_loss_unbiased(self):
        p, _, y = bayes_forecasts(5000)
        examples = gpt.Examples((torch.tensor(p),), torch.tensor(y), torch.ones(5000))
        (message,), target, weight = training.favouring_hard(
            examples, torch.tensor(p[np.arange(5000), y]), 50_000, 0.02
        )
        right = (message.argmax(1) == target).float()
        accuracy = (p.argmax(1) == y).mean()
        assert (right * weight).mean().item() == pytest.approx(accuracy, abs=0.003)
        assert right.mean() < accuracy - 0.05

    def test_the_papers_gpt_learns(self, cli):
        small = "--size 3 --layers 2 --rounds 2 --steps 200 --n-test 500 --n-calibrate 200"
        out = cli(f"maze --preset faithful --calibrate conv {small}")
        first, second = curve("runs/maze", "success", confidence=1)
        assert second > first + 0.15
        assert "the paper's causal GPT" in out
        assert "Calibrator: the paper's MLP" in out

    def test_training_calibration_and_scoring_use_other_mazes(self):
        source = MazeSource(6, 0.3, 2, seed=0)
        walls = [source.draw(purpose, 300).walls for purpose in ("train", "calibrate", "test")]
        assert len(np.unique(np.concatenate(walls), axis=0)) == 900

    def test_calibrators_never_see_the_scored_mazes(self, cli, monkeypatch):
        fitted_on = []
        fit = mazes.fit_calibrator
        monkeypatch.setattr(mazes, "fit_calibrator", lambda *args: fitted_on.append(args[3].tolist()) or fit(*args))
        cli(f"{SMOKE} --calibrate conv")
        source = MazeSource(4, 0.3, 2, seed=0)
        assert fitted_on == [source.draw("calibrate", 100).steps.move.tolist()] * 2
        assert fitted_on[0] != source.draw("test", 100).steps.move.tolist()

    @pytest.mark.parametrize("protocol", ["prob", "action"])
    def test_the_scored_calibration_loss_knows_the_previous_message(self, protocol):
        """Round 2 gives the base rate, which is calibrated alone, but not given round 1's perfect message."""
        correct = np.eye(4)[self.TEST.steps.move]
        base_rate = np.broadcast_to(correct.mean(0), correct.shape)
        _, second = rows.score({Arm("gpt", protocol): np.array([[correct], [base_rate]])}, self.TEST)
        assert second["calibration_loss"] == pytest.approx(np.linalg.norm(base_rate - correct, axis=1).mean())

    def test_several_seeds_are_the_single_runs_with_their_mean_and_range(self, cli):
        out = cli(f"{SMOKE} --seed 3 4 --calibrate conv --calibrator mlp", figures=True)
        cli(f"{SMOKE} --seed 4 --calibrate conv --calibrator tuned --out alone")
        assert curve("runs/maze", "log_loss", seed=4) == curve("alone", "log_loss")
        assert report.load("alone")["config"]["seed"] == 4
        success = curve("runs/maze", "success", confidence=1, round=2)
        assert report.estimate(np.mean(success), sorted(success)) in out
        assert "our grid network" in out
        assert "our tuned calibrator" in out
        assert "(correct)" in cli("show")

    @pytest.mark.parametrize(
        "text, message",
        [
            ("@..##.##", "line 3: a maze of 8 cells"),
            ("@..\n##\n##*", "line 4: a row of 2 cells"),
            ("@..\n#x.\n##*", "line 4: unknown character 'x'"),
            ("@..#####*", "line 3: the maze has no solution"),
            ("@...#...*", "line 3: the maze has 2 solutions"),
            ("@..##.##*=ddrr", "line 3: the solution is rrdd"),
            ("*..\n##.\n##@", "line 3: put the one @"),
            (".@.##.##*", "line 3: put the one @"),
        ],
    )
    def test_bad_mazes_are_refused_before_training(self, cli, text, message):
        Path("mazes.txt").write_text(f"@..##.##*\n\n{text}\n")
        assert message in cli("maze --size 3 --test-mazes mazes.txt", 2)
        assert not Path("runs/maze/models").exists()

    def test_the_maze_oracle(self, cli):
        cli("maze --model oracle --size 3 --protocol prob action --agents 3 --splits 30 --n-test 3000")
        prob = curve("runs/maze", "squared_loss", protocol="prob")
        action = curve("runs/maze", "squared_loss", protocol="action")
        assert prob[0] == action[0] > action[2] > prob[2]
        assert max(curve("runs/maze", "calibration_loss")) < 0.02
        cli("maze --model oracle --size 4 --agents 1 --n-test 500")
        assert curve("runs/maze", "success") == [1] * 4


class TestTraining:
    @pytest.fixture
    def two_cores(self):
        torch.set_num_threads(2)
        yield
        torch.set_num_threads(1)

    @pytest.mark.parametrize("architecture, config", [(gpt.CausalGPT, TEXT), (gpt.GridNet, GRID)])
    def test_threads_train_and_forecast_as_one_does(self, two_cores, architecture, config):
        models = [random_network(architecture, config) for _ in range(2)]
        examples = random_examples(config)
        plan = gpt.Plan(3, 15, 0.01)
        plain = gpt.Trainer(models[0], examples, plan)
        threaded = training.TunedTrainer(models[1], examples, plan, training.Tuning())
        with threaded.sharing_cores():
            torch.testing.assert_close(threaded.step(), plain.step())
            assert bool(threaded.on_threads) == (architecture is gpt.CausalGPT)
        torch.testing.assert_close(*[[p.grad for p in model.parameters()] for model in models])
        inputs = [torch.cat([x] * 40) for x in examples.inputs]
        torch.testing.assert_close(cores.forecast(models[1], inputs), models[0].forecast(*inputs), atol=1e-3, rtol=0)
        assert torch.get_num_threads() == 2

    def test_the_tuning_is_torchs_clipping_decay_and_rates(self):
        ours, theirs = (random_network(gpt.CausalGPT, TEXT) for _ in range(2))
        examples = random_examples(TEXT)
        plan = gpt.Plan(3, 64, 0.01, "adamw", final_rate=0.01)
        trainer = training.TunedTrainer(ours, examples, plan, training.Tuning(0.3, weight_decay=0.5, position_rate=3))
        matrices = [p for name, p in theirs.named_parameters() if re.search("query|key|value|out|up|down", name)]
        rest = [p for p in theirs.parameters() if not any(p is other for other in (*matrices, theirs.place))]
        groups = [{"params": matrices, "weight_decay": 0.51}, {"params": [theirs.place], "lr": 0.03}, {"params": rest}]
        optimizer = torch.optim.AdamW(groups, 0.01, betas=(0.9, 0.99))
        for _ in range(3):
            trainer.step()
            optimizer.zero_grad()
            F.cross_entropy(theirs(*examples.inputs), examples.target).backward()
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
            optimizer.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=3e-4, rtol=0)

    def test_the_printed_loss_leaves_the_padding_out(self, cli):
        cli(f"{SMOKE} --rounds 1 --rate 1e-9")  # so the forecasts stay close to uniform
        assert float(re.search(r"final loss (\S+)", cli.news)[1]) == pytest.approx(math.log(4), abs=0.15)

    def test_the_flags_of_version_1_1_select_its_models(self):
        flags = "--steps 4000 --expansion 2 --easy-chance 0.05 --max-gradient 0 --weight-decay 0 --position-rate 1"
        assert flags in (ROOT / "docs/files.md").read_text("utf-8")
        learner = maze_networks.learner(train._parse(f"maze --preset faithful --device cpu {flags}".split()), seed=0)
        assert learner._file("prob", 2).path.name == "round2-6a075cf517cf.npz"


class TestSavedModels:
    def test_each_round_says_its_loss_or_that_it_was_reused(self, cli, monkeypatch):
        cli(SMOKE)
        assert len(re.findall(r"round \d of 2: trained on cpu, final loss \d\.\d+", cli.news)) == 2
        monkeypatch.setattr(training, "TunedTrainer", None)  # nothing may be trained again
        cli(f"{SMOKE} --anchoring 0.2")
        assert len(re.findall(r"round \d of 2: reused", cli.news)) == 2

    @pytest.mark.parametrize("flags, activation", [("", "leaky_relu"), ("--encoding text", "gelu")])
    def test_a_model_of_changed_code_is_not_used(self, cli, monkeypatch, flags, activation):
        cli(f"{SMOKE} {flags}")
        monkeypatch.setattr(F, activation, torch.tanh)
        assert "the network's code has changed" in cli(f"{SMOKE} {flags}", 2)

    def test_a_new_setting_gets_a_new_file(self, cli):
        for flags in (
            "",
            "--message-floor 1e-6",
            "--no-favour-hard",
            "--encoding text",
            "--encoding text --walker coordinates",
        ):
            cli(f"{SMOKE} --rounds 1 {flags}")
            assert "reused" not in cli.news

    @pytest.mark.parametrize("flags", ["", "--encoding text --optimizer adamw --n-train 50"])
    def test_an_interrupted_run_ends_like_an_unbroken_one(self, cli, monkeypatch, flags):
        cli(f"{SMOKE} {flags} --out whole")
        step = gpt.Trainer.step
        taken = []

        def counted(trainer):
            taken.append(trainer.done)
            if len(taken) == 28:
                raise KeyboardInterrupt
            return step(trainer)

        monkeypatch.setattr(gpt.Trainer, "step", counted)
        monkeypatch.setattr(training, "CHECKPOINT_SECONDS", -1)
        cli(f"{SMOKE} {flags} --out broken", 130)
        cli(f"{SMOKE} {flags} --out broken")
        assert taken[28:] == list(range(7, 20))
        assert report.load("broken")["rows"] == report.load("whole")["rows"]

    @pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: b"", lambda b: b[:2000] + bytes(500) + b[2500:]])
    def test_a_damaged_model_is_named(self, cli, damage):
        cli(f"{SMOKE} --rounds 1")
        [path] = Path("runs/maze/models").iterdir()
        path.write_bytes(damage(path.read_bytes()))
        assert f"{path} is damaged" in cli(f"{SMOKE} --rounds 1", 2)

    def test_a_model_of_other_settings_or_a_newer_format_is_refused(self, cli, monkeypatch):
        cli(SMOKE)
        first, second = sorted(Path("runs/maze/models").iterdir())
        shutil.copy(first, second)
        assert "other settings" in cli(SMOKE, 2)
        monkeypatch.setattr(saved_models, "FORMAT", 0)
        assert "has format 1" in cli(SMOKE, 2)

    @posix_only
    def test_two_processes_train_like_one_even_if_saving_is_slow(self, cli):
        flags = f"{SMOKE} --steps 5 --batch 15 --protocol prob action"
        cli(f"{flags} --out one")
        Path("slow.py").write_text(
            "import sys, time, numpy, train\n"
            "savez = numpy.savez\n"
            "numpy.savez = lambda *args, **arrays: time.sleep(0.5) or savez(*args, **arrays)\n"
            "sys.exit(train.main())\n"
        )
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
        torchrun = [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", "2"]
        command = [*torchrun, "slow.py", *flags.split(), "--out", "two"]
        done = subprocess.run(command, capture_output=True, timeout=200, env=os.environ | {"PYTHONPATH": str(ROOT)})
        assert done.returncode == 0, done.stderr
        assert done.stdout.count(b"After round 2") == 1
        assert curve("two", "log_loss") == pytest.approx(curve("one", "log_loss"), abs=1e-3)


# The theorems, and Figure 3

weights = st.lists(st.integers(1, 1000), min_size=2, max_size=6).map(lambda w: tuple(x / 2.05 / sum(w) for x in w))
confidences = st.floats(0.05, 3)
anchorings = st.floats(-1, 2)
HONEST = Arm("oracle", "prob")


def oracle_curve(alphas, arm=HONEST, **options):
    return select(theorems.oracle_rows(np.array(alphas), [arm], len(alphas), **options), "excess_loss")


def tail_sums(alphas):
    return pytest.approx([sum(a * a for a in alphas[k:]) for k in range(1, len(alphas) + 1)], abs=1e-12)


class TestTheorems:
    @given(weights, st.integers(2, 3))
    def test_theorem_3_2(self, alphas, agents):
        assume(parity.distinct_sums(alphas) and agents <= len(alphas))
        assert oracle_curve(alphas, agents=agents) == tail_sums(alphas)

    @given(st.lists(st.sampled_from([0.03, 0.06, 0.09]), min_size=2, max_size=5))
    def test_the_history_restores_the_closed_form(self, alphas):
        assert oracle_curve(alphas, Arm("oracle", "history")) == tail_sums(alphas)

    @given(weights)
    def test_theorem_3_3_actions_repeat_the_first_bit(self, alphas):
        assume(alphas[0] > alphas[1])
        bits = parity.worlds(len(alphas))
        speaker = collabgap.sending_actions(collabgap.oracle(parity.posterior(bits, alphas)))
        for turn in collabgap.converse([speaker] * 6, parity.views(bits)):
            assert (turn.message[:, 1] == (bits[:, 0] > 0)).all()

    @given(weights, confidences, anchorings, st.booleans())
    def test_conversation_calibration_undoes_any_invertible_bias(self, alphas, c, anchoring, warp):
        assume(parity.distinct_sums(alphas))
        arm = Arm("oracle", "prob", c, anchoring, calibrate="conv")
        assert oracle_curve(alphas, arm, warp=warp) == tail_sums(alphas)

    @given(weights, confidences)
    def test_self_calibration_undoes_confidence(self, alphas, c):
        assume(parity.distinct_sums(alphas))
        assert oracle_curve(alphas, Arm("oracle", "prob", c, calibrate="self")) == tail_sums(alphas)

    @given(weights, confidences, anchorings, st.booleans())
    def test_the_snapping_receiver_fails_past_the_threshold(self, alphas, c, anchoring, balanced):
        if balanced:
            anchoring = 1 - c
        margin = abs(c + anchoring - 1) * alphas[0] - c * alphas[1]
        assume(abs(margin) > 1e-9 and c != 1 and parity.distinct_sums(alphas))
        added = np.subtract(oracle_curve(alphas, Arm("oracle", "prob", c, anchoring)), oracle_curve(alphas))
        assert added[:2] == pytest.approx([0, 2 * alphas[1] ** 2 * (margin > 0)], abs=1e-12)
        assert not balanced or np.abs(added).max() < 1e-12

    @pytest.mark.parametrize("repair, excess", [("self", (0.2 - 0.075) ** 2 / 2), ("conv", 0)])
    def test_a_learned_calibrator_approaches_the_conditional_mean(self, repair, excess):
        arm = Arm("oracle", "prob", 0.3, 0.5, calibrate=repair)
        exact = oracle_curve((0.075, 0.2), arm)
        assert exact[1] == pytest.approx(excess)
        assert oracle_curve((0.075, 0.2), arm, calibrator="tuned") == pytest.approx(exact, abs=5e-4)

    def test_the_commands(self, cli):
        cli("parity --alphas 0.2 0.15 0.1 --protocol action")
        assert curve("runs/parity", "bayes_disagreement") == [0.25] * 3
        assert "Assumption 3.1 fails" in cli("parity --alphas 0.05 0.05 0.1 0.05")
        assert curve("runs/parity", "excess_loss")[-1] == pytest.approx(0.000625)
        assert "oracle: probabilities: round 4" in cli("parity --epsilon 0.001")
        assert curve("runs/parity", "excess_loss") == pytest.approx([0.49**2 / 3 / 4**k for k in range(1, 6)])
        assert "bayes_disagreement" not in report.load("runs/parity")["rows"][0]
        cli("warmup --epsilon 0.1", figures=True)
        assert curve("runs/warmup", "accuracy", round=2) == pytest.approx([0.85, 1])


class TestFigure3:
    @pytest.mark.parametrize("labels", ["exact", "sampled"])
    def test_a_gpt_learns_parity_through_the_message(self, cli, labels):
        cli(f"parity --model gpt --alphas 0.25 0.2 --steps 120 --width 16 --n-test 64 --labels {labels} --device cpu")
        assert curve("runs/parity", "excess_loss") == pytest.approx([0.04, 0], abs=0.003)


# Chat models


class TestChatExperiment:
    def test_the_pipeline_recovers_success_and_replays_without_the_server(self, cli, server, monkeypatch):
        arms = "--protocol action prob sampled full solo --calibrate conv rare"
        command = f"{server.command} {arms} --n-test 20 --n-calibrate 30"
        most = int(re.search(r"At most ([\d,]+)", cli(f"{command} --dry-run"))[1].replace(",", ""))
        assert not server.seen
        assert not Path("runs").exists()

        out = cli(command, figures=True)
        results = report.load("runs/llm")
        [raw] = curve("runs/llm", "success", protocol="prob", calibrate="none", round=2)
        [repaired] = curve("runs/llm", "success", protocol="prob", calibrate="conv", round=2)
        assert repaired >= max(0.9, raw + 0.3)
        assert curve("runs/llm", "success", protocol="solo") == [1]
        assert "Paired, (probabilities + conv) − (probabilities + rare)" in out
        assert re.search(r"round 2: c = .*confident; λ = ", out)
        sent = sum(select(results["usage"], "sent"))
        assert len({body["seed"] for body in server.seen}) == len(server.seen) == sent
        assert sent < sum(select(results["usage"], "calls")) <= most
        assert "'=I see" in Path("runs/llm/full.csv").read_text()

        server.stop()
        with monkeypatch.context() as patch:
            patch.setattr(calibrate.Calibrator, "fit", None)  # the stored calibrators are reused
            cli(command)
            assert report.load("runs/llm")["rows"] == results["rows"]
            assert "(correct)" in cli("show --out runs/llm --case rescue", figures=True)
        for name in "action", "full", "prob-conv":
            out = cli(f"calibrate runs/llm/{name}.csv --folds 2")
            assert "Round 2" in out
            assert "the values of column group" in out

    def test_calibrators_never_see_the_scored_mazes(self, cli, server, monkeypatch):
        fitted_on = []
        fit = chat_models.fit_calibrator
        monkeypatch.setattr(
            chat_models, "fit_calibrator", lambda *args: fitted_on.append(args[3].tolist()) or fit(*args)
        )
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
        assert contents("runs/llm")["prob.1.csv"] == before["prob.csv"]
        assert json.loads(contents("runs/llm")["results.1.json"])["config"]["model"] == ["scripted"]

    def test_a_prompt_shows_the_speakers_view_alone(self, cli, server):
        cli(f"{server.command} --n-test 1 --protocol action --workers 1")
        grids = [re.findall(r"^[@.#?] [.#?] [.#?*]$", body["prompt"], re.MULTILINE) for body in server.seen[:2]]
        alice, bob = ["".join(grid).replace(" ", "") for grid in grids]
        hidden_from = [pair.count("?") for pair in zip(alice, bob, strict=True)]
        assert hidden_from == [0, 1, 1, 1, 1, 1, 1, 1, 0]

    def test_unreadable_and_rejected_replies_are_counted_and_lose_their_rollout(self, cli, server):
        unreadable = completion("Hm."), completion("Move: down", finish_reason="length"), completion("No.")
        server.first(*unreadable, TOO_LONG, *[TOO_LONG, None] * 5)  # the probes succeed
        out = cli(f"{server.command} --protocol solo --attempts 3 --workers 1 --n-test 4")
        [usage] = report.load("runs/llm")["usage"]
        assert [usage[name] for name in ("unreadable", "truncated", "rejected", "lost")] == [3, 1, 1, 2]
        assert curve("runs/llm", "success") == [0.5]
        assert "2 conversations ended" in out
        assert "over the context length" in out
        assert len(server.seen) == 3 + 11 + 2 * 4  # nothing is spent on the two lost mazes

    @pytest.mark.parametrize("fault", [failure(400), completion("Hello."), failure(500)])
    def test_a_run_in_which_every_call_fails_prints_no_success_rate(self, cli, server, fault):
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

    def test_an_error_names_the_flag_where_the_library_names_its_argument(self, cli, server):
        server.always(completion("I wonder", finish_reason="length"))
        assert "raise --max-tokens 2048" in cli(f"{server.command} --n-test 30", 2)

    def test_a_dry_run_counts_what_is_cached_and_bounds_what_remains(self, cli, server):
        command = f"{server.command} --protocol prob sampled full --calibrate conv rare --n-test 5 --rollouts 2"

        def dry_run():
            before = contents("runs/llm")
            out = cli(f"{command} --dry-run").replace(",", "")
            assert contents("runs/llm") == before
            cached, most = map(int, re.search(r"(\d+) calls are cached already. At most (\d+)", out).groups())
            assert f"up to {most * 2048} output tokens" in out
            return cached, most

        bounds = [(*dry_run(), 0)]
        for _ in range(3):
            cli(f"{command} --max-calls 90", 3)
            bounds.append((*dry_run(), len(server.seen)))
        cli(command)
        assert dry_run() == (sum(select(report.load("runs/llm")["usage"], "calls")), 0)
        assert all(cached >= sent and most >= len(server.seen) - sent for cached, most, sent in bounds)
        assert bounds[0][0] == 0
        assert bounds[0][1] > bounds[1][1] > bounds[2][1] > bounds[3][1]

    def test_two_models_take_turns_and_each_plays_solo(self, cli, server):
        cli(f"{server.command} --protocol solo")
        server.seen.clear()
        command = f"{server.command} --model scripted org/other --protocol action solo --rounds 3"
        assert "limit of 3 calls" in cli(f"{command} --max-calls 3", 3)
        assert [body["model"] for body in server.seen] == ["scripted", "scripted", "org/other"]
        out = cli(command, figures=True)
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
        folders.prepare("runs/llm")
        with chat_models.only_run_in("runs/llm"):
            assert "another run is using runs/llm" in cli(server.command, 2)
        assert not server.seen
        cli(server.command)

    @posix_only
    @pytest.mark.parametrize("how, repeated", [("SIGKILL", 1), ("SIGINT", 0)])
    def test_a_killed_run_repeats_only_the_call_in_flight(self, cli, server, how, repeated):
        def kill_on_the_sixth(body):
            if len(server.seen) == 6:
                process.send_signal(getattr(signal, how))
                time.sleep(0.3)

        server.fault = kill_on_the_sixth
        command = f"{server.command} --protocol action --workers 1"
        interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = subprocess.Popen([sys.executable, ROOT / "train.py", *command.split()], preexec_fn=interruptible)
        assert process.wait(60) in (130, -9)
        cli(command)
        assert len(server.seen) - len({body["seed"] for body in server.seen}) == repeated

    @pytest.mark.skipif("COLLABGAP_TEST_URL" not in os.environ, reason="opt in as docs/chat.md says")
    def test_every_protocol_against_a_real_server(self, cli):
        model = os.environ.get("COLLABGAP_TEST_MODEL", "smol")
        flags = "--preset smoke --protocol action prob sampled full solo --structured --max-tokens 200 --workers 8"
        cli(f"llm --model {model} --base-url {os.environ['COLLABGAP_TEST_URL']} {flags}")
        usage = report.load("runs/llm")["usage"]
        assert select(usage, "rejected") == [0] * 5
        assert min(select(usage, "tokens")) > 0
        assert len(curve("runs/llm", "success", protocol="action")) == 2


# Your own data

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


class TestOwnData:
    def test_calibrating_a_file_and_applying_the_result(self, cli):
        p, prev, y = bayes_forecasts(1500)
        biased = collabgap.bias(0.3, 0.5)(p, prev)
        write_log("log.ndjson", [prev, biased], y)
        out = cli("calibrate log.ndjson --folds 2", figures=True)
        assert re.search(r"conv − self: -.*better", out)
        assert re.search("underconfident; λ = .* follows the previous message more than it should", out)
        bias = report.load("runs/calibrate")["bias"][1]
        assert (bias["confidence"], bias["anchoring"]) == pytest.approx((0.3, 0.5), abs=0.05)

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

        cli(f"calibrate log.ndjson {apply}")
        assert "raw_p_a" in json.loads(Path("applied/calibrated.jsonl").read_text().splitlines()[0])

    def test_the_deployment_loop_ends_better_than_raw(self, cli):
        def final_loss(calibrators):
            sent, y = live_conversation(5000, 99, calibrators)
            return collabgap.scores(sent[-1], y)["log_loss"].mean()

        write_log("raw.csv", *live_conversation(800, 0))
        out = cli("calibrate raw.csv --folds 2")
        assert "do not deploy" in out
        from_one_log = calibrate.load("runs/calibrate/calibrators.json")
        for deployed in 1, 2:
            calibrators = calibrate.load("runs/calibrate/deploy.json")
            assert len(calibrators) == deployed
            write_log("NEW.csv", *live_conversation(800, deployed, calibrators))
            out = cli(re.search(r"python train.py (calibrate NEW.csv .*)", out)[1] + " --folds 2")
            assert "looks uncalibrated" not in out
        assert "nothing more to fit" in out
        looped = calibrate.load("runs/calibrate/deploy.json")
        assert len(looped) == 3
        assert final_loss(looped) < min(final_loss([]), final_loss(from_one_log)) - 0.1

    def test_extending_on_the_wrong_log_or_file_is_noticed(self, cli):
        write_log("raw.csv", *live_conversation(400, 0))
        cli("calibrate raw.csv --folds 2")
        write_log("again.csv", *live_conversation(400, 1))
        assert "has no round 4" in cli("calibrate again.csv --extend runs/calibrate/calibrators.json", 2)
        out = cli("calibrate again.csv --extend runs/calibrate/deploy.json --folds 2")
        assert "looks uncalibrated" in out
        assert "Safe to deploy" not in out
        assert len(calibrate.load("runs/calibrate/deploy.json")) == 1
        assert len(calibrate.load("runs/calibrate/doubtful.json")) == 2

    @pytest.mark.parametrize("seed", range(4))
    def test_no_sequence_of_commands_takes_a_deployment_backwards(self, capsys, monkeypatch, seed):
        monkeypatch.setattr(output, "can_draw", lambda: False)
        rng = random.Random(seed)
        deploy = Path("runs/calibrate/deploy.json")
        logs = []
        used = []  # the log behind each deployed round
        longest = 0
        for step in range(14):
            before = json.loads(deploy.read_text())["calibrators"] if step else []
            if not logs or rng.random() < 0.6:
                logs.append(live_conversation(25, 100 * seed + step, calibrate.load(deploy) if step else []))
            log = rng.choice([len(logs) - 1, len(logs) - 1, rng.randrange(len(logs))])
            write_log("log.csv", *logs[log], columns=rng.sample(range(4), 4))
            file = rng.choice([deploy, deploy, *sorted(deploy.parent.glob("deploy.*.json"))[-1:]])
            mode = rng.choice(["", "--extend", "--extend", "--apply"]) if step else ""
            saved = set(contents(deploy.parent).values()) - {contents(deploy.parent).get("results.json")}
            status = train.main(["calibrate", "log.csv", "--folds", "2", *([mode, str(file)] if mode else [])])
            out = capsys.readouterr().out

            after = json.loads(deploy.read_text())["calibrators"]
            assert saved <= set(contents(deploy.parent).values())
            assert len(before) <= len(after) <= len(before) + 1
            assert all(entry["actions"] == after[0]["actions"] for entry in after)
            if mode == "--extend" and file == deploy:
                assert (after == before) == (log in used or len(before) == 3)
                assert status == 0 or log not in used
            if len(before) > 1:
                assert after[: len(before)] == before
            if mode == "--apply" or (len(before) > 1 and not mode):
                assert after == before
                assert mode or "use another --out" in out
            elif not mode:
                used = [log]
            elif after != before:
                used = [*used, log] if after[:-1] == before else [None] * (len(after) - 1) + [log]
                assert len({entry["source"] for entry in after}) == len(after)
            longest = max(longest, len(after))
        assert longest > 1

    def test_a_log_in_another_order_extends_to_the_same_calibrator(self, cli):
        write_log("raw.csv", *live_conversation(100, 0))
        cli("calibrate raw.csv --folds 2")
        live = live_conversation(100, 1, calibrate.load("runs/calibrate/deploy.json"))
        forecasts = []
        for out, columns in ("same", [0, 1, 2, 3]), ("other", [2, 0, 3, 1]):
            write_log("live.csv", *live, columns)
            cli(f"calibrate live.csv --folds 2 --extend runs/calibrate/deploy.json --out {out}")
            forecasts.append(calibrate.load(f"{out}/deploy.json")[1].predict(live[0][1], live[0][0]))
        assert forecasts[1] == pytest.approx(forecasts[0], abs=1e-6)

    def test_a_log_that_is_exported_again_is_the_same_log(self, cli):
        write_log("log.csv", *live_conversation(25, 0))
        cli("calibrate log.csv --folds 2")
        before = contents("runs/calibrate")
        pd.read_csv("log.csv").iloc[::-1, ::-1].to_json("log.jsonl", orient="records", lines=True)
        assert "nothing is changed" in cli("calibrate log.jsonl --extend runs/calibrate/deploy.json")
        assert contents("runs/calibrate") == before

    @posix_only
    def test_a_log_can_come_through_a_pipe(self, cli):
        read, write = os.pipe()
        with open(write, "w") as pipe:
            pipe.write("label,p_a,p_b\n" + "a,0.7,0.3\nb,0.4,0.6\n" * 2)
        with open(read):
            assert "4 labelled rows" in cli(f"calibrate /dev/fd/{read}")

    def test_a_round_that_was_found_worse_passes_reports_on(self, cli):
        p, y = dirichlet_forecasts(300, 20)
        names = [f"x{i}" for i in range(20)]
        lines = [[i, k, names[y[i]], *p[i]] for i in range(300) for k in (1, 2)]
        transcripts.write("log.csv", HEADER[:3] + [f"p_{name}" for name in names], lines)
        out = cli("calibrate log.csv --calibrator paper --folds 2")
        assert "worse in rounds 1 to 2, so reports are passed on" in out
        assert "Safe to deploy" not in out
        p[0] = np.eye(20)[0]
        assert calibrate.load("runs/calibrate/deploy.json")[0].predict(p) == pytest.approx(p, abs=1e-9)
        assert calibrate.load("runs/calibrate/calibrators.json")[1].predict(p, p[::-1]) == pytest.approx(p, abs=1e-9)

    @pytest.mark.parametrize(
        "actions, header, status",
        [(None, "p_a,p_b,p_c", 0), (None, "p_a,p_b", 2), ([0, 1, 2], "p_0,p_1,p_2", 0), ([0, 1, 2], "p_a,p_b,p_c", 2)],
    )
    def test_a_calibrator_from_the_library_applies_or_is_refused(self, cli, actions, header, status):
        calibrator = calibrate.Calibrator(actions=actions).fit(*dirichlet_forecasts(20, 3))
        calibrator.save("c.json")
        Path("log.csv").write_text(f"{header}\n0.7,0.3{',0' * (header.count(',') - 1)}\n")
        out = cli("calibrate log.csv --apply c.json", status)
        if status:
            assert "c.json needs" in out
        else:
            assert transcripts.read("runs/calibrate/calibrated.csv").p[0] == pytest.approx(
                calibrator.predict([0.7, 0.3, 0])
            )

    @pytest.mark.parametrize("header", ["p_a,p_b", "p_b,p_a"])
    def test_a_tie_shares_its_credit(self, cli, header):
        Path("log.csv").write_text(f"label,{header}\n" + "".join(f"{label},0.5,0.5\n" for label in "abbb"))
        cli("calibrate log.csv")
        assert curve("runs/calibrate", "accuracy", calibrate="none") == [0.5]

    def test_the_rounds_with_too_few_rows_take_one_line(self, cli):
        lines = [[i, k, "ab"[i % 2], 0.6, 0.4] for i in range(40) for k in range(1, 7 if i < 3 else 3)]
        transcripts.write("log.csv", HEADER[:5], lines)
        out = cli("calibrate log.csv --folds 2")
        assert re.findall(r"^Round (\d+):", out, re.MULTILINE) == ["1", "2"]
        assert re.search("Too few rows .*: rounds 3 to 6", out)

    def test_copies_of_a_question_are_not_new_evidence(self, cli):
        p, _, y = bayes_forecasts(60)
        lines = [[f"q{i}", "abcd"[y[i]], *p[i]] for i in range(60) for _ in range(20)]
        transcripts.write("log.csv", ["Question", *HEADER[2:]], lines)
        assert "better" in cli("calibrate log.csv")  # it has memorised the questions
        out = cli("calibrate log.csv --group question")
        assert "1,200 labelled rows, in 60 independent groups" in out
        assert "better" not in out

    def test_bad_rows_are_counted_and_can_be_skipped(self, cli):
        good = "".join(f"{i},1,yes,0.7,0.3\n" for i in range(5))
        Path("log.csv").write_text(
            f"conversation,round,label,p_yes,p_no\n{good}x,1,no,,\nx,2,no,0.5,0.5\ny,1,no,0.2,0.2\n"
        )
        assert "--skip-bad-rows" in cli("calibrate log.csv", 2)
        out = cli("calibrate log.csv --skip-bad-rows")
        assert "Skipped 2 bad rows, and 1 later rounds" in out
        assert "too few rows to tell them apart" in out

    def test_a_round_with_too_few_labels_is_left_out(self, cli):
        Path("log.csv").write_text(
            "conversation,round,label,p_yes,p_no\na,1,yes,0.7,0.3\na,2,yes,0.9,0.1\nb,1,no,0.5,0.5\n"
        )
        assert "Round 2 has too few labelled rows" in cli("calibrate log.csv")

    def test_nothing_of_an_earlier_run_is_lost(self, cli):
        cli("warmup --out runs/calibrate")
        for name, seed in ("a.csv", 0), ("b.csv", 1), ("b.csv", 2):
            before = set(contents("runs/calibrate").values())
            write_log(name, *live_conversation(20, seed))
            cli(f"calibrate {name} --folds 2")
            assert before < set(contents("runs/calibrate").values())
            assert "is kept as" in cli.news

    @pytest.mark.parametrize(
        "c, anchoring, words",
        [
            (2, -0.8, "overconfident; λ = -0.80 [-0.90, -0.70]: uses the previous message less than it should"),
            (1, 0, "not clearly over- or underconfident; λ = 0.00 [-0.10, 0.10]: no clear anchoring"),
        ],
    )
    def test_the_bias_in_words(self, c, anchoring, words):
        bias = calibrate.Bias(c, (c - 0.1, c + 0.1), anchoring, (anchoring - 0.1, anchoring + 0.1), clipped=False)
        first, second = tables.bias_lines([asdict(bias) | {"identified": True}] * 2)
        assert first[0].endswith(words)
        assert ("heard biased messages" in second[-1]) == (c != 1)


# One conversation, and the figures


class TestOneConversation:
    def test_show_and_figures(self, cli):
        cli(f"{SMOKE} --protocol prob action --calibrate conv --transcripts", figures=True)
        cases = [("gap", "probabilities", "actions (only"), ("rescue", "c=0.3, λ=0.5 + conv", "c=0.3, λ=0.5\n")]
        for case, better, worse in cases:
            blocks = cli(f"show --case {case}").split("\n\n")
            last_marks = [block.strip()[-1] for arm in (better, worse) for block in blocks if block.startswith(arm)]
            assert last_marks == ["✓", "✗"]

        drawn = {path: path.read_bytes() for path in Path("runs/maze").glob("*.png")}
        assert len(drawn) == 2
        for path in drawn:
            path.unlink()
        cli("plot", figures=True)
        assert all(path.read_bytes() == image for path, image in drawn.items())

        Path("mine.txt").write_text("@...\n###.\n###.\n###*\n")
        shown = cli("show --test-mazes mine.txt --step 4", figures=True)
        assert "The correct move is down" in shown
        assert " @  .  . [.]" in shown
        assert Path("runs/maze/conversation.png").read_bytes().startswith(b"\x89PNG")

        written = transcripts.read("runs/maze/gpt-prob.csv")
        right = (written.p.argmax(1) == written.label)[written.round == 2].mean()
        assert right == pytest.approx(curve("runs/maze", "accuracy")[1])

    def test_points_stand_at_their_round_and_curves_differ_in_line_and_marker(self):
        arms = [arm for arm in maze_claims.ARMS if arm.anchoring == 0.5 or arm == arm.honest]
        axes = Figure().add_subplot()
        figures.draw_curves(axes, rows.curves(rows_of(dict.fromkeys(arms, [0.5] * 3), "success")), "success")
        assert [list(line.get_xdata()) for line in axes.lines] == [[1, 2, 3]] * 5
        assert len({line.get_marker() for line in axes.lines}) == 5
        assert len({figures.style(arm)["linestyle"] for arm in arms}) == 5
        assert axes.lines[-1].get_label() == "biased, then conversation-calibrated"


# Claims

THEORY = [0.02, 0.005, 0.00125, 0.0003, 0.00008]
AS_IN_THE_PAPER = {"none": [0.3, 0.5, 0.3, 0.1], "self": [0.3, 0.5, 0.5, 0.5], "conv": [0.3, 0.7, 0.8, 0.9]}


def maze_verdicts(changed):
    """The verdicts on 10,000 mazes, where each arm has the paper's shape unless its slug is in `changed`."""
    curves = {"prob": [0.3, 0.7, 0.8, 0.9], "action": [0.3, 0.6, 0.6, 0.6]} | changed
    difficulty = np.arange(10_000) / 10_000
    success = {
        arm: 1.0 * (difficulty < np.array(curves.get(arm.slug, AS_IN_THE_PAPER[arm.calibrate]))[:, None, None])
        for arm in maze_claims.ARMS
    }
    return list(maze_claims.claims(success))


def rows_of(curves, key):
    return [
        asdict(arm) | {"round": k + 1, key: value, f"{key}_ci": (value - 0.01, value + 0.01), "theory": THEORY[k]}
        for arm, values in curves.items()
        for k, value in enumerate(values)
    ]


def exact_verdicts():
    groups = claims.warm_up(), claims.chained_parity_theorems(), claims.repair_theorems(), claims.snapping_theorems()
    return [claim.holds for claim in itertools.chain(*groups)]


class TestClaims:
    def test_every_theorem_holds_and_fails_for_a_faulty_speaker(self, monkeypatch):
        assert exact_verdicts() == [True] * 12
        converse = collabgap.converse
        rng = np.random.default_rng(0)

        def with_random_forecasts(speakers, views):
            return [turn._replace(forecast=rng.dirichlet([1, 1], len(views[0]))) for turn in converse(speakers, views)]

        monkeypatch.setattr(collabgap, "converse", with_random_forecasts)
        assert exact_verdicts() == [False] * 12

    @pytest.mark.parametrize(
        "prob, action, verdicts",
        [
            (THEORY, [0.02, 0.005, 0.02, 0.005, 0.02], [True, True]),
            ([1e-9, 9e-10, 8e-10, 7e-10, 6e-10], [0.02, 0.05, 0.1, 0.2, 0.25], [False, False]),
            ([0.02, 0.019, 0.018, 0.017, 0.016], THEORY, [False, False]),
        ],
    )
    def test_figure_3(self, prob, action, verdicts):
        found = rows_of({Arm("gpt", "prob"): prob, Arm("gpt", "action"): action}, "excess_loss")
        assert [claim.holds for claim in claims.figure_3(found)] == verdicts

    @pytest.mark.parametrize(
        "slugs, success, failing",
        [
            (["prob"], [0.3, 0.7, 0.8, 0.9], []),
            (["prob"], [0.3, 0.7, 0.898, 0.9], []),  # far less than an unpaired interval
            (["prob"], [0.3, 0.7, 0.9, 0.9], [0]),
            (["action"], [0.3, 0.6, 0.61, 0.615], []),  # significant, but within the margin
            (["action"], [0.3, 0.6, 0.7, 0.8], [1]),
            (["action"], [0.3, 0.6, 0.3, 0.1], [1]),
            (["action"], [0.3, 0.7, 0.7, 0.7], [2]),
            (["prob-c0.3-a0", "prob-c0.7-a0"], [0.3, 0.1, 0.1, 0.1], [3]),
            (["prob-c0.3-a0-self", "prob-c0.7-a0-self"], [0.3, 0.7, 0.8, 0.9], [4]),
            (["prob-c0.3-a0.5", "prob-c0.7-a0.2"], [0.3, 0.4, 0.1, 0.2], [5]),
            (["prob-c0.3-a0.5-self", "prob-c0.7-a0.2-self"], [0.3, 0.2, 0.1, 0.1], [6]),
            (["prob-c0.3-a0.5-conv", "prob-c0.7-a0.2-conv"], [0.3, 0.7, 0.8, 0.8], [7]),
            (["prob-c0.3-a0.5", "prob-c0.7-a0.2"], [0.3, 0.7, 0.8, 0.9], [5, 6, 7]),
        ],
    )
    def test_each_maze_claim_fails_on_its_own(self, slugs, success, failing):
        verdicts = [claim.verdict for claim in maze_verdicts(dict.fromkeys(slugs, success))]
        assert verdicts == ["differs" if i in failing else "holds" for i in range(8)]
        for slug in slugs[1:]:  # at one size of the bias alone
            found = [claim.row() for claim in maze_verdicts({slug: success})]
            assert select(found, "holds") == [i not in failing for i in range(8)]
            assert select(found, "verdict", holds=False) == ["depends on c and λ"] * len(failing)

    def test_an_interval_counts_the_mazes_and_the_seeds(self):
        coin = np.arange(100) % 2 - 0.5
        assert effects.mean(coin[None]) == pytest.approx((0, -1.645 * 0.05, 1.645 * 0.05))
        assert effects.mean(np.array([coin] * 4)).high == pytest.approx(1.645 * 0.025)
        assert effects.mean(coin + [[0], [1], [2]]).high == pytest.approx(1 + 2.920 / math.sqrt(3))
        assert effects.share(0.9 * (coin[None] + 1), coin[None] + 1) == pytest.approx((0.9, 0.9, 0.9))

    def test_the_share_of_moves(self):
        assert claims.generator(np.array([0] * 97 + [2] * 3)).holds
        assert not claims.generator(np.array([0] * 90 + [2] * 10)).holds

    def test_the_groups_are_counted_apart_and_caveats_are_marked(self, cli):
        out = cli("claims --preset smoke")
        assert re.findall(r"^(.*): \d+ of (\d+) hold", out, re.MULTILINE) == [
            ("Exact theorems", "12"),
            ("Trained parity", "2"),
            ("Trained mazes", "9"),
        ]
        for caveat in "a formula that we rebuilt", "training on p* itself", "our grid network in place":
            assert caveat in out


# The examples, the docs, and the modules on their own

DOCS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = ["collabgap", "parity", "maze", "gpt", "calibrate", "llm", "transcripts", "report", "train"]
NEIGHBOURS = ["llm_client", "llm_replies"]  # of llm.py
MODULES += NEIGHBOURS


class TestExamples:
    @pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
    def test_each_is_short_uses_public_names_and_is_run_here(self, path):
        source = path.read_text("utf-8")
        assert source.count("\n") < 100
        assert not re.search(r"\._[a-z]|import experiments|from experiments", source)
        assert re.search(rf"""["/]{path.stem}(\.py)?\"""", Path(__file__).read_text("utf-8"))

    def test_the_walkthrough_shows_all_three_arms(self):
        success = example("walkthrough")["main"](updates=150, mazes=300)
        assert success["honest"][-1] > success["honest"][0] + 0.15
        assert success["calibrated"][-1] > success["biased"][-1] + 0.1

    def test_gpts_on_another_task(self):
        accuracy = example("own_task")["main"](steps=120)
        assert accuracy["probabilities"][1] > accuracy["actions"][1] + 0.05

    def test_forests_on_halves_of_digits_match_one_that_sees_all(self):
        accuracy = example("digits")["main"](trees=40)
        alone, *_, together = accuracy["probabilities"]
        assert together > max(alone + 0.06, accuracy["one forest, all pixels"][0] - 0.015)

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
        cli("maze --preset smoke --steps 40 --confidence 1 --anchoring 0")
        success = example("what_if")["main"](mazes=150, steps=5)
        assert len(success) == 11
        assert success["only Alice biased + conv"] > success["only Alice biased"]


class TestDocs:
    @pytest.mark.parametrize("page", DOCS, ids=lambda page: page.name)
    def test_the_commands_run(self, cli, server, page):
        """Commands run at the smoke preset, in the page's order, and chat commands against the stand-in."""
        shutil.copytree(ROOT / "examples", "examples")
        for name in "NEW.csv", "OTHER.csv":
            shutil.copy("examples/conversations.csv", name)
        text = page.read_text("utf-8").replace("\\\n", "")
        lines = re.findall(r"(?:^|`|\| )(?:[A-Z_]+=\S+ )?python train\.py ([^`#\n]+)", text, re.MULTILINE)
        for line in dict.fromkeys(line.strip() for line in lines):
            args = train._parse(shlex.split(line))  # valid as it is written
            if "preset" in args:
                line += " --preset smoke --seed 0"
            if args.command == "llm":
                line += f" --base-url {server.url} --size 3 --n-test 2 --rollouts 1"
            if args.command == "calibrate" and not Path(args.file).exists():
                continue
            assert cli(line, figures=args.command in ("plot", "sweep")) or args.command == "plot"
        for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(code, {})

    def test_the_names_and_links_exist(self):
        text = "".join(page.read_text("utf-8") for page in DOCS)
        names = re.findall(rf"`({'|'.join(MODULES)})\.(?!py`)(\w+)", text)
        assert len(names) > 25
        assert [(module, name) for module, name in names if not hasattr(importlib.import_module(module), name)] == []
        paths = [ROOT / path for path in re.findall(r"(?:experiments|examples|bench)/\w+\.py", text)]
        for page in DOCS:
            paths += [page.parent / link for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]
        assert [path for path in paths if not path.exists()] == []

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
            ("transcripts", "write('t.csv', ['p_a', 'p_b'], [[1, 0]]) or read('t.csv').actions == ['a', 'b']"),
            ("report", "table(['a', 'b'], [[10, 2]]) == 'a   b\\n10  2'"),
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

    def test_the_experiments_import_each_other_one_way(self):
        imports = {}
        for path in ROOT.glob("experiments/*.py"):
            nodes = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
            imports[path.stem] = {node.module.removeprefix("experiments.") for node in nodes}
            imports[path.stem] |= {name.name for node in nodes if node.module == "experiments" for name in node.names}
        order = list(graphlib.TopologicalSorter(imports).static_order())  # it raises on a cycle
        assert order.index("rows") < order.index("tables") < order.index("mazes")

    def test_the_root_and_the_package_hold_the_same_modules(self):
        listed = re.search(r"py-modules = \[(.*?)\]", (ROOT / "pyproject.toml").read_text("utf-8"), re.DOTALL)[1]
        assert set(re.findall(r"\w+", listed)) == set(MODULES)
        assert {path.stem for path in ROOT.glob("*.py")} == {*MODULES, "test_all"}


class TestStoredByVersion1:
    """test_data/ was written by version 1.0. These tests fail if a change would strand it."""

    FLAGS = (
        "maze --size 3 --rounds 2 --width 8 --layers 2 --heads 2 --steps 30 --batch 16 --n-test 50 --n-calibrate 50 "
        "--device cpu --message-floor 1e-6"
    )

    @pytest.fixture(autouse=True)
    def stored(self, scratch):
        shutil.copytree(ROOT / "test_data", ".", dirs_exist_ok=True)

    @pytest.mark.parametrize("folder", ["grid", "text"])
    def test_models_and_results(self, cli, monkeypatch, folder):
        monkeypatch.setattr(training, "TunedTrainer", None)  # nothing may be trained
        test = MazeSource(3, 0.3, 2, seed=0).draw("test", 50)
        turns = collabgap.converse(train.load_agents(folder), test.views)
        losses = [collabgap.scores(turn.forecast, test.steps.move)["log_loss"].mean() for turn in turns]
        assert losses == pytest.approx(curve(folder, "log_loss", confidence=1), abs=1e-3)
        assert "(correct)" in cli(f"show --out {folder}")
        assert "version 1.0 saved it" in cli.news
        cli(f"plot --out {folder}", figures=True)
        assert Path(folder, "figure.png").exists()

    def test_a_checkpoint_goes_on_to_the_unbroken_runs_result(self, cli, monkeypatch):
        step = gpt.Trainer.step
        taken = []
        monkeypatch.setattr(gpt.Trainer, "step", lambda trainer: taken.append(trainer.done) or step(trainer))
        cli(f"{self.FLAGS} --out checkpoint")
        assert taken[0] == 12
        assert curve("checkpoint", "log_loss") == pytest.approx(curve("grid", "log_loss"), abs=1e-3)

    def test_both_calibrators(self):
        tuned, plain = calibrate.load("calibrators.json")
        assert tuned.predict([0.3, 0.7], [0.6, 0.4])[0] == pytest.approx(0.5233784588, abs=1e-6)
        assert plain.predict([0.3, 0.7], [0.6, 0.4])[0] == pytest.approx(0.3868706959, abs=1e-6)

    def test_a_chat_run_replays_without_a_request(self, cli):
        stored = report.load("chat")
        url = stored["config"]["base_url"]
        cli(f"llm --model stand-in --base-url {url} --preset smoke --calibrate conv --max-calls 0 --out chat")
        assert curve("chat", "log_loss") == pytest.approx(select(stored["rows"], "log_loss"), abs=1e-6)
