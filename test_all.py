"""All tests, in the order of the modules. Each compares with something independent of the code under test."""

import csv
import functools
import hashlib
import importlib
import itertools
import json
import math
import os
import re
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import replace
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import _agents
import _arms
import _run_claims
import _run_maze
import _run_parity
import _settings
import _store
import calibrate
import collabgap
import gpt
import llm
import maze
import parity
import report
import train
import transcripts

ROOT = Path(__file__).parent
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Every test runs in an empty folder, with no key or server of the developer's."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run a command line, check its exit status, and return what it printed. Figures only on request."""
    draw = train._draw

    def run(line, status=0, figures=False):
        monkeypatch.setattr(train, "_draw", draw if figures else lambda folder: None)
        got = train.main(shlex.split(line))
        out, err = capsys.readouterr()
        assert got == status, err
        return out if status == 0 else out + err

    return run


def curve(folder, key, **arm):
    return [r[key] for r in report.load(folder)["rows"] if all(r[name] == value for name, value in arm.items())]


def bayes_forecasts(n, seed=0):
    """Exact posteriors after one Gaussian signal (prev) and after two (p)."""
    rng = np.random.default_rng(seed)
    y = rng.integers(4, size=n)
    first, second = (np.eye(4)[y] + rng.normal(size=(n, 4)) for _ in range(2))
    p, prev = np.exp(first + second), np.exp(first)
    return p / p.sum(1, keepdims=True), prev / prev.sum(1, keepdims=True), y


def divergence(truth, q):
    return (truth * np.log(truth / q)).sum(1).mean()


# collabgap.py


def test_the_loop_passes_each_agent_its_view_and_the_last_message():
    speaker = lambda view, received: (np.zeros((1, 2)), f"{received or ''}{view}")  # noqa: E731
    turns = collabgap.converse([speaker] * 5, "abc")
    assert [turn.message for turn in turns] == ["a", "ab", "abc", "abca", "abcab"]
    assert collabgap.converse([None, None, speaker], "abc", turns[:2])[-1].message == "abc"


def test_an_action_is_the_first_mode_and_the_forecast_is_kept():
    p = np.array([[0.4, 0.4, 0.2], [0.1, 0.2, 0.7]])
    forecast, message = collabgap.sending_actions(lambda view, received: (p, p))(None, None)
    assert forecast is p and message.tolist() == [[1, 0, 0], [0, 0, 1]]


def test_bias_by_hand():
    p, previous = np.array([[0.9, 0.1]]), np.array([[0.2, 0.8]])
    assert collabgap.bias(0.5, 0.5)(p, previous)[0] == pytest.approx([0.55, 0.45])
    assert collabgap.bias(0.5, 0.5)(p, None)[0] == pytest.approx([0.7, 0.3])
    assert collabgap.bias(2, clip=False)(p, None)[0] == pytest.approx([1.3, -0.3])
    assert collabgap.bias(2)(p, None)[0] == pytest.approx([1, 0])


def test_scores_and_intervals():
    scores = collabgap.scores([[0.7, 0.2, 0.1]], np.array([1]))
    assert [values[0] for values in scores.values()] == pytest.approx([0, 0.49 + 0.64 + 0.01, -math.log(0.2)])
    margin = 1.645 * math.sqrt(0.3 * 0.7 / 1000)
    assert collabgap.interval(np.arange(1000) < 300) == pytest.approx((0.3 - margin, 0.3 + margin), abs=0.002)


def exact_conversation(views, labels, weights, protocol):
    heard = [()] * len(labels)
    for k in range(5):
        mass = defaultdict(lambda: [Fraction(0)] * 3)
        keys = list(zip(views[k % len(views)], heard, strict=True))
        for key, label, weight in zip(keys, labels, weights, strict=True):
            mass[key][label] += weight
        forecasts = [tuple(m / sum(mass[key]) for m in mass[key]) for key in keys]
        yield forecasts
        sent = {"prob": lambda p, h: p, "action": lambda p, h: p.index(max(p)), "history": lambda p, h: (h, p)}
        heard = list(map(sent[protocol], forecasts, heard))


@pytest.mark.parametrize("protocol", ["prob", "action", "history"])
def test_the_oracle_matches_brute_force_in_fractions(protocol):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        views, labels = rng.integers(5, size=(2 + seed % 2, 40)), rng.integers(3, size=40)
        tenths = rng.integers(1, 4, 40)  # 0.1 + 0.2 is not 0.3 in floats
        speaker = _arms.with_protocol(collabgap.oracle(labels, tenths / 10), protocol)
        exact = exact_conversation(views.tolist(), labels, [Fraction(int(t), 10) for t in tenths], protocol)
        for turn, forecasts in zip(collabgap.converse([speaker] * 5, views), exact, strict=True):
            assert turn.forecast == pytest.approx(np.array(forecasts, float), abs=1e-13)
            assert len(np.unique(turn.forecast, axis=0)) == len(set(forecasts))


def test_the_oracle_keeps_near_messages_apart_and_refuses_huge_tables():
    assert collabgap.partition(np.array([0.3, 0.1 + 0.2, 0.3 + 1e-12])).tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="too large"):
        collabgap.oracle(np.broadcast_to(0.5, (2**40, 2)))
    with pytest.raises(ValueError, match="memory"):
        parity.worlds(30)


# parity.py

weights = st.lists(st.integers(1, 1000), min_size=2, max_size=6).map(lambda w: tuple(x / 2.05 / sum(w) for x in w))
confidences, anchorings = st.floats(0.05, 3), st.floats(-1, 2)


def oracle_curve(alphas, key="excess_loss", where=None, **given):
    rows = _run_parity.run(_settings.settings("parity", alphas=alphas, **given))["rows"]
    return [row[key] for row in rows if all(row[name] == value for name, value in (where or {}).items())]


def tail_sums(alphas):
    return pytest.approx([sum(a * a for a in alphas[k:]) for k in range(1, len(alphas) + 1)], abs=1e-12)


@given(weights, st.integers(2, 3))
def test_theorem_3_2(alphas, agents):
    assume(parity.distinct_sums(alphas) and agents <= len(alphas))
    assert oracle_curve(alphas, agents=agents) == tail_sums(alphas)


@given(st.lists(st.sampled_from([0.03, 0.06, 0.09]), min_size=2, max_size=5).map(tuple))
def test_the_history_restores_the_closed_form(alphas):
    assert oracle_curve(alphas, protocol=("history",)) == tail_sums(alphas)


@given(weights)
def test_theorem_3_3_actions_repeat_the_first_bit(alphas):
    assume(alphas[0] > alphas[1])
    bits = parity.worlds(len(alphas))
    speaker = collabgap.sending_actions(collabgap.oracle(parity.posterior(bits, alphas)))
    for turn in collabgap.converse([speaker] * 6, parity.views(bits)):
        assert (turn.message[:, 1] == (bits[:, 0] > 0)).all()


@given(weights, confidences, anchorings, st.booleans())
def test_conversation_calibration_undoes_any_invertible_bias(alphas, c, anchoring, warp):
    assume(parity.distinct_sums(alphas))
    bias = dict(confidence=(c,), anchoring=(anchoring,), warp=warp and (c, anchoring) != (1, 0))
    assert oracle_curve(alphas, where={"calibrate": "conv"}, calibrate=("conv",), **bias) == tail_sums(alphas)


@given(weights, confidences)
def test_self_calibration_undoes_confidence(alphas, c):
    assume(parity.distinct_sums(alphas))
    assert oracle_curve(alphas, where={"calibrate": "self"}, calibrate=("self",), confidence=(c,)) == tail_sums(alphas)


@given(weights, confidences, anchorings, st.booleans())
def test_the_snapping_receiver_fails_past_the_threshold(alphas, c, anchoring, balanced):
    anchoring = 1 - c if balanced else anchoring
    margin = abs(c + anchoring - 1) * alphas[0] - c * alphas[1]
    assume(abs(margin) > 1e-9 and c != 1 and parity.distinct_sums(alphas))
    excess = oracle_curve(alphas, where={"confidence": c}, confidence=(c,), anchoring=(anchoring,))
    added = np.array(excess) - oracle_curve(alphas)
    assert added[:2] == pytest.approx([0, 2 * alphas[1] ** 2 * (margin > 0)], abs=1e-12)
    assert not balanced or np.abs(added).max() < 1e-12


def test_the_learned_calibrator_approaches_the_conditional_means():
    arms = dict(confidence=(0.3,), anchoring=(0.5,), calibrate=("self", "conv"))
    exact, learned = (oracle_curve((0.075, 0.2), **arms, calibrator=kind) for kind in ("exact", "mlp"))
    assert exact[-3] == pytest.approx((0.2 - 0.075) ** 2 / 2) and exact[-1] == pytest.approx(0)
    assert learned == pytest.approx(exact, abs=5e-4)


def test_parity_command(cli):
    cli("parity --alphas 0.2 0.15 0.1 --protocol action")
    assert curve("runs/parity", "bayes_disagreement") == [0.25] * 3
    assert "Assumption 3.1 fails" in cli("parity --alphas 0.05 0.05 0.1 0.05")
    assert curve("runs/parity", "excess_loss")[-1] == pytest.approx(0.000625)
    assert "oracle: probabilities: round 4" in cli("parity --epsilon 0.001")
    assert curve("runs/parity", "excess_loss") == pytest.approx([0.49**2 / 3 / 4**k for k in range(1, 6)])
    assert "bayes_disagreement" not in report.load("runs/parity")["rows"][0]
    cli("warmup --epsilon 0.1")
    assert curve("runs/warmup", "accuracy", round=2) == pytest.approx([0.85, 1])


@pytest.mark.parametrize("labels", ["exact", "sampled"])
def test_a_gpt_learns_parity_through_the_message(cli, labels):
    cli(f"parity --model gpt --alphas 0.25 0.2 --steps 120 --width 16 --n-test 64 --labels {labels}")
    assert curve("runs/parity", "excess_loss") == pytest.approx([0.04, 0], abs=0.003)


# maze.py


def induced_paths(walls):
    """Depth-first search, with no bit masks."""
    size = len(walls)

    def extend(path):
        if path[-1] == (size - 1, size - 1):
            yield path
            return
        for dy, dx in (1, 0), (0, 1), (-1, 0), (0, -1):
            y, x = path[-1][0] + dy, path[-1][1] + dx
            inside = 0 <= y < size and 0 <= x < size
            if inside and not walls[y, x] and all(abs(y - a) + abs(x - b) > 1 for a, b in path[:-1]):
                yield from extend([*path, (y, x)])

    return list(extend([(0, 0)]))


@pytest.mark.parametrize("size", range(3, 8))
def test_a_maze_has_one_solution_and_the_labels_follow_it(size):
    walls = maze.generate(100, size, rng=size)
    steps, names = maze.solve(walls), {(1, 0): "down", (0, 1): "right", (-1, 0): "up", (0, -1): "left"}
    for i, grid in enumerate(walls):
        [path] = induced_paths(grid)
        assert steps.cell[steps.maze == i].tolist() == [y * size + x for y, x in path[:-1]]
        moves = [names[b[0] - a[0], b[1] - a[1]] for a, b in itertools.pairwise(path)]
        assert [maze.MOVES[move] for move in steps.move[steps.maze == i]] == moves


def test_mazes_have_the_papers_statistics():
    walls = maze.generate(30_000, rng=0)
    moves = maze.solve(walls).move
    assert np.bincount(moves) / len(moves) == pytest.approx([0.489, 0.489, 0.011, 0.011], abs=0.001)
    assert len(moves) / len(walls) == pytest.approx(10.5, abs=0.07)
    assert walls.sum() / len(walls) / 34 == pytest.approx(0.390, abs=0.002)


def test_the_exact_prior_is_the_generators():
    walls, chance = maze.prior(3)
    counts = Counter(grid.tobytes() for grid in maze.generate(100_000, 3, rng=0))
    assert len(counts) == len(walls)
    assert [counts[grid.tobytes()] / 100_000 for grid in walls] == pytest.approx(chance, abs=0.003)


@pytest.mark.parametrize("agents", [1, 2, 3])
def test_views_are_disjoint_and_complete(agents):
    walls = maze.generate(50, rng=0)
    steps = maze.solve(walls)
    seen = np.array(maze.views(walls, maze.deal(walls, agents, 0), steps, agents))[:, :, 1:-2]
    assert ((seen != maze.SYMBOLS.index("?")).sum(0) == 1).all()
    assert (seen.min(0) == walls.reshape(50, 36)[steps.maze, 1:-1]).all()


def test_encodings():
    mazes = _arms.Mazes.drawn(_settings.settings("maze"), "test", 300)
    view = mazes.views[0]
    cells, rows = maze.grid_tokens(view)
    assert rows[rows >= 0].tolist() == list(range(len(view))) and 300 < len(cells) < 330
    assert (cells[np.nonzero(rows >= 0)[0]] == view[:, :-1]).all()
    [text] = maze.text_tokens(np.array([[3, 0, 2, 1, 2, 0, 2, 0, 4, 5]], np.int8), np.array([[1, 0.256, 0, 0]]), 2)
    assert "".join(maze.ALPHABET[token] for token in text) == "@.?#?.?.* 12 1.00 0.26 0.00 0.00"


@pytest.mark.parametrize(
    "text",
    [
        "@..##.##*=rrdd\n@##.##..*=ddrr",
        "@..##.##*\r\n\r\n@##.##..* = DDRR\r\n",
        "Mazes...\n\n@ . .\n# # .\n# # *\n\n\n@##\n.##\n..*\n=ddrr",
    ],
)
def test_maze_files(text):
    assert maze.dumps(maze.loads(text, 3)) == "@..##.##*=rrdd\n@##.##..*=ddrr\n"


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
def test_bad_mazes_are_refused_before_training(cli, text, message):
    Path("mazes.txt").write_text(f"@..##.##*\n\n{text}\n")
    assert message in cli("maze --size 3 --test-mazes mazes.txt", 2)
    assert not Path("runs/maze/models").exists()


@pytest.mark.parametrize("first", ["S..##.##G", "S0011011E=rrdd", "S00\n110\n11E\n"])
def test_a_bad_first_maze_is_not_taken_for_a_title(first):
    with pytest.raises(ValueError, match="line 1: unknown character 's'"):
        maze.loads(f"{first}\n@..##.##*", 3)


# calibrate.py


@pytest.mark.parametrize(
    "p, y, bins, loss",
    [
        ([0.95, 1.0], [1, 0], 10, 0.475),
        ([1, 1, 1, 1, 0], [0, 0, 1, 1, 1], 2, 0.6),
        ([0.9, 0.8, 0.2], [1, 1, 0], 3, 1 / 6),
    ],
)
def test_the_binned_loss_by_hand(p, y, bins, loss):
    assert calibrate.calibration_loss([[1 - x, x] for x in p], y, bins=bins) == pytest.approx(loss * math.sqrt(2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("edge", [0.3, 0.6, 0.7])
def test_a_value_on_an_edge_starts_its_bin(edge, dtype):
    p = np.array([[edge, 0.15, 0.85 - edge], [edge + 0.01, 0.14, 0.85 - edge]], dtype)
    one_cell = np.linalg.norm(p.mean(0) - [0.5, 0.5, 0])
    assert calibrate.calibration_loss(p, [0, 1]) == pytest.approx(one_cell, abs=1e-6)


def test_the_previous_message_splits_cells_and_many_actions_work():
    assert calibrate.calibration_loss([[0.5, 0.5]] * 2, [0, 1]) == 0
    assert calibrate.calibration_loss([[0.5, 0.5]] * 2, [0, 1], [[1, 0], [0, 1]]) == pytest.approx(0.5**0.5)
    y = np.arange(20)
    assert calibrate.calibration_loss(np.eye(20), np.roll(y, 1), np.eye(20)) == pytest.approx(2**0.5)


def test_the_floor_is_the_loss_of_a_calibrated_forecaster():
    p, prev, y = bayes_forecasts(2000)
    assert calibrate.calibration_floor(p, prev) == pytest.approx(calibrate.calibration_loss(p, y, prev), rel=0.05)
    assert calibrate.calibration_floor(p, prev) > calibrate.calibration_floor(p) > 0.1


@pytest.mark.parametrize("plain", [False, True])
def test_the_calibrator_on_tiny_and_degenerate_data(plain):
    p = calibrate.Calibrator(plain=plain).fit([[0.9, 0.1]] * 4, [0, 0, 0, 1]).predict([0.9, 0.1])
    assert 0.74 < p[0] < 0.89 and 0.56 < -(3 * math.log(p[0]) + math.log(p[1])) / 4 < 0.64
    onehot = torch.eye(3, requires_grad=True)[[0, 1, 0, 1]]
    p = calibrate.Calibrator(plain=plain).fit(onehot, torch.tensor([0, 1, 1, 1]), onehot).predict(onehot, onehot)
    assert p.shape == (4, 3) and (p > 0).all() and p.sum(1) == pytest.approx(1)


@pytest.mark.parametrize("row", [[0, 0], [math.nan, 1], [-0.1, 1.1], [2, 3]])
def test_a_bad_forecast_is_refused_with_its_row(row):
    with pytest.raises(ValueError, match="row 1 of p"):
        calibrate.Calibrator().fit([[0.5, 0.5], row], [0, 1])


def test_calibration_is_safe_on_a_hundred_rows_and_undoes_anchoring():
    truth, heard, _ = bayes_forecasts(2000, seed=99)
    samples = [bayes_forecasts(100, seed) for seed in range(6)]
    harm = [divergence(truth, calibrate.Calibrator().fit(p, y, prev).predict(truth, heard)) for p, prev, y in samples]
    assert np.mean(harm) < 0.01
    (p, prev, y), bias = bayes_forecasts(2000), collabgap.bias(0.3, 0.5)
    conv = calibrate.Calibrator().fit(bias(p, prev), y, prev).predict(bias(truth, heard), heard)
    alone = calibrate.Calibrator().fit(bias(p, prev), y).predict(bias(truth, heard))
    assert divergence(truth, conv) < 0.005 < 0.05 < divergence(truth, alone)


def test_the_mlp_learns_what_the_small_map_cannot():
    p, _, y = bayes_forecasts(5000)
    swapped = p[:, [1, 0, 2, 3]]
    assert divergence(p, calibrate.Calibrator().fit(swapped, y).predict(swapped)) < 0.03 < 0.3 < divergence(p, swapped)


def test_a_calibrator_saves_and_loads():
    p, prev, y = bayes_forecasts(50)
    fitted = calibrate.Calibrator().fit(p, y, prev)
    fitted.save("c.json")
    assert (calibrate.Calibrator.load("c.json").predict(p, prev) == fitted.predict(p, prev)).all()
    with pytest.raises(ValueError, match="fitted with prev"):
        fitted.predict(p)
    for old, new, message in ('"format": 1', '"format": 2', "newer"), ('"w1"', '"w0"', "c.json is not a readable"):
        fitted.save("c.json")
        Path("c.json").write_text(Path("c.json").read_text().replace(old, new))
        with pytest.raises(ValueError, match=message):
            calibrate.load("c.json")


def test_estimate_bias():
    covered = []
    for seed in range(200):
        p, prev, y = bayes_forecasts(1000, seed)
        bias = calibrate.estimate_bias(collabgap.bias(0.4, 0.3)(p, prev), y, prev)
        assert bias.identified and not bias.clipped
        covered.append([low < x < high for x, (low, high) in ((0.4, bias.confidence_ci), (0.3, bias.anchoring_ci))])
    assert np.mean(covered, 0) == pytest.approx([0.9, 0.9], abs=0.05)
    assert not calibrate.estimate_bias(prev, y, prev).identified
    assert calibrate.estimate_bias(collabgap.bias(2)(p, None), y).clipped
    assert calibrate.estimate_bias(p, y).anchoring is None


# gpt.py


def random_model(grid):
    torch.manual_seed(0)
    model = gpt.GPT(gpt.Config(vocabulary=5, length=9, actions=4, width=16, layers=2, grid=grid))
    torch.nn.init.normal_(model.head.weight)
    inputs = torch.randint(5, (64, 9)), torch.randint(9, (64, 3)), torch.rand(64, 3, 4).softmax(2)
    return model, gpt.Examples(inputs if grid else inputs[:2], torch.randint(4, (64, 3)), torch.ones(64, 3))


def test_attention_matches_torchs():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 4, 9, 8)
    fused, bias = torch.nn.functional.scaled_dot_product_attention, torch.randn(4, 9, 9)
    torch.testing.assert_close(gpt.attention(q, k, v, bias), fused(q, k, v, bias))
    torch.testing.assert_close(gpt.attention(q, k, v, gpt._CausalBias(9)()), fused(q, k, v, is_causal=True))


def test_attention_by_bias_alone_is_attention_with_zero_queries():
    config, x = random_model(3)[0].config, torch.randn(2, 9, 16)
    fast, full = gpt.Block(config, 4, by_content=False), gpt.Block(config, 4, by_content=True)
    full.load_state_dict(fast.state_dict(), strict=False)
    torch.nn.init.zeros_(full.query.weight)
    torch.testing.assert_close(fast(x), full(x))


def test_text_is_causal_and_grid_forecasts_do_not_see_each_other():
    model, ((tokens, _), *_) = random_model(0)
    at, later = torch.arange(9).expand(64, 9), torch.cat([tokens[:, :5], 4 - tokens[:, 5:]], 1)
    torch.testing.assert_close(model(tokens, at)[:, :5], model(later, at)[:, :5])
    assert not torch.allclose(model(tokens, at)[:, 5:], model(later, at)[:, 5:])
    model, ((tokens, at, message), *_) = random_model(3)
    torch.testing.assert_close(model(tokens, at, message)[:, :1], model(tokens, at[:, :1], message[:, :1]))


def test_muon_matches_torchs():
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(shape) for shape in ((8, 16), (16, 8), (8, 16))] for _ in range(2))
    optimizers = gpt.Muon(ours), torch.optim.Muon(theirs, lr=0.02, weight_decay=0, momentum=0.85)
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        [optimizer.step() for optimizer in optimizers]
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)  # torch's works in bfloat16


@pytest.mark.parametrize("grid", [0, 3])
def test_a_step_reads_nothing_back_from_the_device(grid):
    model, examples = random_model(grid)
    loss = gpt.Trainer(model.to("meta"), examples, gpt.Plan(2, 8, 0.01)).step()  # meta tensors have no values to read
    assert loss.is_meta and all(p.grad.dtype == torch.float32 for p in model.parameters())


# The maze experiment

SMOKE = "maze --preset smoke --size 4 --rounds 2"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    s = _settings.settings("maze", size=4, rounds=2, steps=100, layers=3, out=str(tmp_path_factory.mktemp("maze")))
    return s, _agents.train(_run_maze.task(s), "prob", s), _arms.Mazes.drawn(s, "test", 1000)


def test_an_agent_is_blind_to_hidden_cells(trained):
    _, speakers, mazes = trained
    message = collabgap.converse(speakers, mazes.views)[0].message
    for agent, received in enumerate([None, message]):
        said = [
            speakers[agent](maze.views(walls, mazes.owner, mazes.steps)[agent], received)[0]
            for walls in (mazes.walls, mazes.walls ^ (mazes.owner != agent), mazes.walls ^ (mazes.owner == agent))
        ]
        assert (said[0] == said[1]).all() and not np.allclose(said[0], said[2])


def test_the_gain_comes_through_the_message(trained):
    _, speakers, mazes = trained
    first, second = collabgap.converse(speakers, mazes.views)
    shuffled = _run_parity._without_leak(first.message, mazes.steps.cell, np.random.default_rng(0))  # same position
    deaf = speakers[1](mazes.views[1], shuffled)[0]
    alone, together, shuffled = (maze.success(p, mazes.steps).mean() for p in (first.forecast, second.forecast, deaf))
    assert together > 0.9 and together > alone + 0.25 and shuffled < alone


def test_calibration_repairs_bias_over_kept_agents(trained, monkeypatch):
    s, _, _ = trained
    monkeypatch.setattr(gpt, "Trainer", None)  # nothing may be trained again
    rows = _run_maze.run(replace(s, calibrate=("conv",), n_calibrate=500, n_test=1000))["rows"]
    honest, biased, repaired = (row["success"] for row in rows if row["round"] == 2)
    assert biased < honest - 0.05 and repaired > honest - 0.02


def test_drawing_hard_mazes_leaves_the_loss_unbiased():
    p, _, y = bayes_forecasts(5000)
    examples = gpt.Examples((torch.tensor(p).float()[:, None],), torch.tensor(y)[:, None], torch.ones(5000, 1))
    (message,), target, weight = _agents._favour_hard(examples, 50_000)
    right = (message.argmax(2) == target).float()
    assert (right * weight).mean().item() == pytest.approx((p.argmax(1) == y).mean(), abs=0.003)
    assert right.mean() < (p.argmax(1) == y).mean() - 0.05


def test_the_text_encoding_learns(cli):
    cli("maze --encoding text --size 3 --rounds 2 --steps 250 --batch 64 --rate 0.02 --n-test 500")
    first, second = curve("runs/maze", "success", confidence=1)
    assert second > first + 0.15


def test_training_calibration_and_scoring_use_other_mazes():
    s = _settings.settings("maze")
    parts = [{m.tobytes() for m in _arms.Mazes.drawn(s, part, 300).walls} for part in ("train", "calibrate", "test")]
    assert len(set.union(*parts)) == 900


@pytest.mark.parametrize("flags", ["", "--encoding text --optimizer adamw --n-train 50"])
def test_an_interrupted_run_ends_like_an_unbroken_one(cli, monkeypatch, flags):
    cli(f"{SMOKE} {flags} --out whole")
    step, taken = gpt.Trainer.step, []

    def counted(trainer):
        taken.append(trainer.done)
        if len(taken) == 28:
            raise KeyboardInterrupt
        return step(trainer)

    monkeypatch.setattr(gpt.Trainer, "step", counted)
    monkeypatch.setattr(_agents, "CHECKPOINT_SECONDS", 0)
    cli(f"{SMOKE} {flags} --out broken", 130)
    cli(f"{SMOKE} {flags} --out broken")
    assert taken[28:] == list(range(7, 20))
    assert report.load("broken")["rows"] == report.load("whole")["rows"]


@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: b"", lambda b: b[:2000] + bytes(500) + b[2500:]])
def test_a_damaged_model_is_named(cli, damage):
    cli(f"{SMOKE} --rounds 1")
    [path] = Path("runs/maze/models").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert f"{path} is damaged" in cli(f"{SMOKE} --rounds 1", 2)


def test_two_processes_train_like_one(cli):
    flags = f"{SMOKE} --steps 5 --batch 15 --device cpu"
    cli(f"{flags} --out one")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node", "2"]
    done = subprocess.run(
        [*torchrun, ROOT / "train.py", *flags.split(), "--out", "two"], capture_output=True, timeout=200
    )
    assert done.returncode == 0 and done.stdout.count(b"After round 2") == 1, done.stderr
    assert curve("two", "log_loss") == pytest.approx(curve("one", "log_loss"), abs=1e-4)


def test_the_maze_oracle(cli):
    cli("maze --model oracle --size 3 --protocol prob action --agents 3 --splits 30 --n-test 3000")
    prob, action = (curve("runs/maze", "squared_loss", protocol=protocol) for protocol in ("prob", "action"))
    assert prob[0] == action[0] > action[2] > prob[2]
    assert max(curve("runs/maze", "calibration_loss")) < 0.02
    cli("maze --model oracle --size 4 --agents 1 --n-test 500")
    assert curve("runs/maze", "success") == [1] * 4


def test_the_paper_preset_is_the_papers():
    s = _settings.settings("maze", preset="paper", batch=8)
    assert (s.layers, s.heads, s.width, s.steps, s.rate, s.digits, s.batch) == (4, 6, 240, 50_000, 1e-4, 4, 8)
    model = gpt.GPT(_run_maze.task(s).config)
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(4 * 12 * 240**2, rel=0.01)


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
        ("maze --out file/folder", "cannot write to file/folder"),
        ("maze --test-mazes absent.txt", "absent.txt"),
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
def test_bad_usage_gets_one_line(cli, line, message):
    Path("file").touch()
    error = cli(line, 2)
    assert message in error and error.count("\n") == 1
    assert not list(Path().rglob("*.npz"))


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, env=os.environ | environment, timeout=200)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_help_imports_no_numpy_and_a_poor_console_ends_no_run():
    code = "import sys, train; sys.modules['{}'] = None; sys.exit(train.main({}))"
    assert "--calibrate" in python(code.format("numpy", ["maze", "--help"]), PYTHONPATH=str(ROOT))
    assert "? = 0.245" in python(code.format("matplotlib", ["parity"]), PYTHONPATH=str(ROOT), PYTHONIOENCODING="ascii")


def test_show_and_figures(cli):
    Path("mine.txt").write_text("@...\n###.\n###.\n###*\n")
    cli(f"{SMOKE} --protocol prob action --calibrate conv --transcripts", figures=True)
    for case, good, bad in (
        ("gap", "probabilities", "actions (only"),
        ("rescue", "c=0.3, λ=0.5 + conv", "c=0.3, λ=0.5\n"),
    ):
        blocks = cli(f"show --case {case}").split("\n\n")
        assert [next(b.strip()[-1] for b in blocks if b.startswith(arm)) for arm in (good, bad)] == ["✓", "✗"]
    shown = cli("show --test-mazes mine.txt --step 4")
    assert "The correct move is down" in shown and " @  .  . [.]" in shown and "down (correct)" in shown
    drawn = {path: path.read_bytes() for path in Path("runs/maze").glob("*.png")}
    [path.unlink() for path in drawn]
    cli("plot", figures=True)
    assert len(drawn) == 2 and all(path.read_bytes() == image for path, image in drawn.items())
    written = transcripts.read("runs/maze/gpt-prob.csv")
    right = (written.p.argmax(1) == written.label)[written.round == 2].mean()
    assert right == pytest.approx(curve("runs/maze", "accuracy")[1])


def test_claims_are_computed_and_can_fail():
    exact = [*_run_claims.theorems(), *_run_claims.bias_theorems()]
    assert len(exact) > 10 and all(claim.holds for claim in exact)
    rows = _run_parity.run(_settings.settings("parity", protocol=("prob", "action")))["rows"]
    assert [claim.holds for claim in _run_claims.figure_3(rows)] == [True, True]
    assert not any(claim.holds for claim in _run_claims.figure_3([row | {"excess_loss": 0.1} for row in rows]))


# llm.py


@pytest.mark.parametrize(
    "reply, p",
    [
        ("**Down**: 70%, right: 29.5%, up: .5%, left: 0%", [0.7, 0.295, 0.005, 0]),
        ("LEFT = 0.1\nUp: 0.2\n- right: 0.3\n- down: 0.4.", [0.4, 0.3, 0.2, 0.1]),
        ("<think>maybe up … [0, 0, 1, 0]</think>[0.5, 0.5, 0, 0]", [0.5, 0.5, 0, 0]),
        ("First [1, 0, 0, 0]. On reflection [0, 1, 0, 0]", [0, 1, 0, 0]),
        ("down: 1, right: 0, up: 0, left: 0. No: (0.2, 0.8, 0, 0)", [0.2, 0.8, 0, 0]),
        ("down: 0.5, right: 0.3, up: 0.1, left: 0.1. Final: right: 0.9, down: 0.1", None),
        ("down: 0.08 (a wall?)\nright: 0.9 (open)\nup: 0.01 (wall)\nleft: 0.01", [0.08, 0.9, 0.01, 0.01]),
        ("down: 0.92, right: 0.06, up: 0.01, left: 0.01\nI favour down (0.92).", [0.92, 0.06, 0.01, 0.01]),
        ("Not down: 1, right: 0, up: 0, left: 0. So down is 0, right is 1, up is 0, left is 0", [0, 1, 0, 0]),
        ("down 0.7, right 0.3", [0.7, 0.3, 0, 0]),
        ("5% down\n90% right\n5% up\n0% left", None),
        ("0% down 90% right 10% up 0% left", None),
        ("Go up 2 rows.\ndown: 0.9, right: 0.1", [0.9, 0.1, 0, 0]),
        ("(0.33, 0.33, 0.33, 0)", [1 / 3, 1 / 3, 1 / 3, 0]),
        ('{"down": 60, "right": 40, "up": 0, "left": 0}', [0.6, 0.4, 0, 0]),
        ("down: 0,7; right: 0,3; up: 0; left: 0", None),
        ("I would go down 1 cell.", None),
        ("", None),
        ("I cannot help with that.", None),
        ("[0, 0, 0, 0]", None),
        ("[0.05, 0.05, 0.05, 0.05]", None),
        ("[1.2, -0.2, 0, 0]", None),
        ("<think>so [1, 0, 0, 0]", None),
    ],
)
def test_reading_probabilities(reply, p):
    got = llm.read_probabilities(reply)
    assert got is None if p is None else got == pytest.approx(p)


@pytest.mark.parametrize(
    "reply, move",
    [
        ("Down is a wall.\n**Move:** Right.", "right"),
        ("Move: up. Wait. Move: left", "left"),
        ('{"move": "up"}', "up"),
        ("<think>Move: up</think>\nDOWN", "down"),
        ("The best move is down.", "down"),
        ("Move: down, right, up or left", None),
        ("Move: down\n\nNote: the worst move is up.", "down"),
        ("Move: right\nBlocked:\n- down", "right"),
        ("It is open, so Move: left", "left"),
        ("Partner's move: down is blocked. I am unsure.", None),
        ("Move: down or right", None),
        ("All right, I give up.", None),
        ("", None),
    ],
)
def test_reading_moves(reply, move):
    got = llm.read_move(reply)
    assert (got if got is None else llm.MOVES[got.argmax()]) == move


def test_the_rare_action_rule():
    p = np.array([[0.1, 0.2, 0.6, 0.1], [0.4, 0.3, 0.3, 0]])
    assert llm.rare_action_rule(p).tolist() == [[0.5, 0.5, 0, 0], [0.4, 0.3, 0.3, 0]]


@functools.cache
def posterior_of(grid, cell):
    walls, chance = maze.prior(3)
    steps, seen = maze.solve(walls), np.array(list(grid))
    fits = (walls.reshape(-1, 9) == (seen == "#"))[:, seen != "?"].all(1)
    return np.bincount(steps.move, (chance * fits)[steps.maze] * (steps.cell == cell), 4) + 1e-9


def player(prompt):
    """A script, not a language model: it combines its view of a 3 × 3 maze with the message, and favours "up"."""
    grid = "".join(re.findall(r"^[@.#?] [.#?] [.#?*]$", prompt, re.MULTILINE)).replace(" ", "")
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
    return status, {"retry-after-ms": "1"} if headers is None else headers, {"error": {"message": "no", **error}}


class Server(ThreadingHTTPServer):
    """A stand-in on loopback. fault(body) may return a response; otherwise the player answers."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.fault, self.seen = f"http://127.0.0.1:{self.server_port}/v1", lambda body: None, []
        self.command = f"llm --model scripted --base-url {self.url} --preset smoke"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def first(self, *responses):
        queue = list(responses)
        self.fault = lambda body: queue.pop(0) if queue else None

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that hangs up is part of the tests


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body |= {"prompt": body["messages"][0]["content"], "headers": self.headers, "port": self.client_address[1]}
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
        for part in [content[i : i + 1] for i in range(len(content))] if "Trickle" in headers else [content]:
            self.wfile.write(part)
            time.sleep(headers.get("Trickle", 0))

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    server = Server()
    yield server
    server.stop()


PROMPT = llm.prompt(llm.Situation(["@..", "##.", "##*"], []), "solo")


@pytest.mark.parametrize(
    "fault",
    [
        *(failure(status) for status in (408, 409, 429, 500, 503)),
        failure(200),
        failure(200, code=502),
        failure(400, {"x-should-retry": "true", "Retry-After": "0"}),
        failure(429, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
        (200, {"retry-after-ms": "1"}, b"\n\n"),
        (502, {"retry-after-ms": "1"}, b"<html>"),
        (None, {}, b""),
        (200, {"Trickle": 0.05}, json.dumps(completion("too late")[2]).encode()),
    ],
)
def test_a_transient_fault_is_retried(server, fault):
    server.first(fault)
    with closing(llm.Client("m", server.url, timeout=1)) as client:
        reply = client.ask(PROMPT)
    assert reply.text.endswith("Move: right") and reply.retries == 1 and len(server.seen) == 2


@pytest.mark.parametrize(
    "fault, message",
    [
        (failure(401, message="Incorrect key sk-secr***"), "refused the API key"),
        (failure(402), "quota"),
        (failure(429, code="insufficient_quota"), "quota"),
        (failure(403, message="sk-secret-key\x1b[2J may not"), "denies access"),
        (failure(404), "no model 'scripted'"),
        (failure(429, {"Retry-After": "500"}), "wait 500 s"),
        (failure(503, {"x-should-retry": "false"}), "check that it is running"),
    ],
)
def test_a_fatal_fault_stops_at_once_and_keeps_what_was_paid_for(cli, server, monkeypatch, fault, message):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-key")
    server.first(completion("sk-secret-key [1, 0, 0, 0]"), fault)
    error = cli(f"{server.command} --workers 1", 2)
    assert message in error and error.count("\n") == 1 and "sk-secr" not in error and "\x1b" not in error
    assert len(server.seen) == 2 and server.seen[0]["headers"]["Authorization"] == "Bearer sk-secret-key"
    cli(server.command)
    assert [body["seed"] for body in server.seen].count(server.seen[0]["seed"]) == 1
    assert not any(b"sk-secret" in path.read_bytes() for path in Path().rglob("*.*"))


def test_a_missing_key_a_mangled_key_and_a_server_that_is_down(cli, server, monkeypatch):
    server.fault = lambda body: failure(401)
    assert "needs an API key" in cli(server.command, 2) and "Authorization" not in server.seen[0]["headers"]
    server.stop()
    assert "check that it is running" in cli(server.command, 2)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\nkey")
    assert "sk-secret" not in cli(server.command, 2)


@pytest.mark.parametrize(
    "refusals, kept",
    [
        ({}, {"max_tokens", "temperature", "reasoning_effort"}),
        (
            {
                "max_tokens": dict(param="max_tokens", message="Unsupported parameter. Use 'max_completion_tokens'."),
                "temperature": dict(param="temperature", code="unsupported_value"),
            },
            {"max_completion_tokens", "reasoning_effort"},
        ),
        ({"reasoning_effort": dict(message='"m" does not support thinking')}, {"max_tokens", "temperature"}),
    ],
)
def test_the_client_learns_what_a_server_takes(server, refusals, kept):
    server.fault = lambda body: next((failure(400, **error) for name, error in refusals.items() if name in body), None)
    with closing(llm.Client("m", server.url)) as client:
        assert all(client.ask(PROMPT, draw).text for draw in range(3))
    assert set(server.seen[-1]) & {"max_tokens", "max_completion_tokens", "temperature", "reasoning_effort"} == kept
    assert len(server.seen) == 3 + len(refusals) and len({body["port"] for body in server.seen}) == 1


def test_requests_overlap_and_draws_stay_apart(server):
    together = threading.Barrier(10, timeout=20)
    server.fault = lambda body: (together.wait(), completion(str(body["seed"])))[1]
    for _ in range(2):
        with closing(llm.Client("m", server.url, cache="replies.sqlite")) as client:
            replies = client.map(lambda draw, client=client: client.ask(PROMPT, draw).text, range(10))
        assert len(set(replies)) == len(server.seen) == 10


def test_unreadable_and_rejected_replies_are_counted_and_lose_their_rollout(cli, server):
    server.first(completion(None), completion("Move: down", finish_reason="length"), completion("No."), failure(400))
    out = cli(f"{server.command} --protocol solo --attempts 3 --workers 1 --n-test 4")
    [usage] = report.load("runs/llm")["usage"]
    assert [usage[name] for name in ("unreadable", "truncated", "rejected", "lost")] == [3, 1, 1, 2]
    assert curve("runs/llm", "success") == [0.5] and "2 conversations ended" in out
    assert len(server.seen) == 4 + 2 * 4  # nothing is spent on the two lost mazes


@pytest.mark.parametrize("fault", [failure(400), completion("Hello."), failure(500)])
def test_a_run_in_which_every_call_fails_prints_no_success_rate(cli, server, fault):
    server.fault = lambda body: fault
    assert "success" not in cli(server.command, 2) and not Path("runs/llm/results.json").exists()
    if fault[0] != 200:  # a fault of the set-up is not cached
        server.first()
        assert "success" in cli(server.command)


def test_a_server_that_starts_rejecting_everything_stops_the_run_and_poisons_nothing(cli, server):
    command = f"{server.command} --protocol solo --n-test 30 --workers 1"
    server.fault = lambda body: failure(400) if len(server.seen) > 2 else None
    assert "rejects every prompt" in cli(command, 2)
    server.first()
    cli(command)
    assert curve("runs/llm", "success") == [1]


def test_a_run_with_a_rejected_prompt_and_a_dropped_setting_replays(cli, server):
    server.first(failure(400, param="temperature", code="unsupported_value"), failure(400, message="max_tokens is big"))
    command = f"{server.command} --protocol solo --workers 1"
    cli(command)
    assert "max_tokens" in server.seen[-1]
    server.stop()
    assert "not sent: temperature" in cli(command) and curve("runs/llm", "success") == [0.5]


def test_the_pipeline_recovers_success_and_replays_without_the_server(cli, server, monkeypatch):
    command = (
        f"{server.command} --protocol action prob sampled full solo --calibrate conv rare --n-test 20 --n-calibrate 30"
    )
    most = int(re.search(r"At most ([\d,]+)", cli(f"{command} --dry-run"))[1].replace(",", ""))
    assert not server.seen and not Path("runs").exists()
    out, results = cli(command, figures=True), report.load("runs/llm")
    raw, repaired = (curve("runs/llm", "success", protocol="prob", calibrate=name)[-1] for name in ("none", "conv"))
    assert repaired >= 0.9 and repaired > raw + 0.3 and curve("runs/llm", "success", protocol="solo") == [1]
    assert "Paired, (probabilities + conv) − (probabilities + rare)" in out and "λ" in out
    calls, sent = (sum(row[name] for row in results["usage"]) for name in ("calls", "sent"))
    assert len({body["seed"] for body in server.seen}) == len(server.seen) == sent < calls <= most
    assert "'=I see" in Path("runs/llm/full.csv").read_text()

    server.stop()
    with monkeypatch.context() as patch:
        patch.setattr(calibrate.Calibrator, "fit", None)  # the stored calibrators are reused
        cli(command)
        assert report.load("runs/llm")["rows"] == results["rows"] and "(correct)" in cli(
            "show --out runs/llm --case rescue"
        )
    for name in "action", "full", "prob-conv":
        assert "Round 2" in cli(f"calibrate runs/llm/{name}.csv --folds 2")


def test_a_prompt_shows_the_speakers_view_alone(cli, server):
    cli(f"{server.command} --n-test 1 --protocol action --workers 1")
    alice, bob = (re.findall(r"^[@.#?] [.#?] [.#?*]$", body["prompt"], re.MULTILINE) for body in server.seen[:2])
    cells = list(zip("".join(alice).replace(" ", ""), "".join(bob).replace(" ", ""), strict=True))
    assert len(cells) == 9 and all(pair.count("?") == 1 for pair in cells[1:-1])


def test_max_calls_stops_cleanly(cli, server):
    assert "limit of 5 calls" in cli(f"{server.command} --protocol action --max-calls 5", 3) and len(server.seen) == 5
    cli(f"{server.command} --protocol action")
    assert len({body["seed"] for body in server.seen}) == len(server.seen)


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize("how, repeated", [("SIGKILL", 1), ("SIGINT", 0)])
def test_a_killed_run_repeats_only_the_call_in_flight(cli, server, how, repeated):
    def kill_on_the_sixth(body):
        if len(server.seen) == 6:
            process.send_signal(getattr(signal, how))
            time.sleep(0.3)

    server.fault, command = kill_on_the_sixth, f"{server.command} --protocol action --workers 1"
    interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen([sys.executable, ROOT / "train.py", *command.split()], preexec_fn=interruptible)
    assert process.wait(60) in (130, -9)
    cli(command)
    assert len(server.seen) - len({body["seed"] for body in server.seen}) == repeated


def test_a_damaged_or_newer_cache_is_named(cli, server):
    Path("runs/llm").mkdir(parents=True)
    with closing(sqlite3.connect("runs/llm/replies.sqlite")) as cache:
        cache.execute("PRAGMA user_version = 2")
    assert "has format 2" in cli(server.command, 2)
    Path("runs/llm/replies.sqlite").write_bytes(b"junk" * 100)
    assert "replies.sqlite is unreadable" in cli(server.command, 2) and not server.seen


@pytest.mark.skipif("COLLABGAP_TEST_URL" not in os.environ, reason="opt in with COLLABGAP_TEST_URL: see docs/chat.md")
def test_every_protocol_against_a_real_server(cli):
    cli(
        f"llm --model {os.environ.get('COLLABGAP_TEST_MODEL', 'smol')} --base-url {os.environ['COLLABGAP_TEST_URL']} "
        "--preset smoke --protocol action prob sampled full solo --structured --max-tokens 200 --workers 8"
    )
    usage = report.load("runs/llm")["usage"]
    assert len(usage) == 5 and all(row["tokens"] > 0 and row["rejected"] == 0 for row in usage)
    assert len(curve("runs/llm", "success", protocol="action")) == 2


# transcripts.py

CLEAN = "conversation,round,label,p_yes,p_no\na,1,yes,0.7,0.3\na,2,yes,0.93,0.07\nb,1,no,0.5,0.5\n"


def read(text):
    Path("t.csv").write_text(text, "utf-8", newline="")
    return transcripts.read("t.csv")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=\t\n" + CLEAN.replace(",", "\t"),
        CLEAN.upper().replace(",", " , "),
        "My runs, March\n\n" + CLEAN.replace("\nb", "\n\n,,,,\nb"),
        "conversation,round,label,p_yes,p_no\nb,1,no,50,50\na,2,yes,93%,7 %\na,1.0,yes,0.693,0.297\n",
        "\n".join(json.dumps(row | {"view": [1, 0, 0, 1]}) for row in csv.DictReader(CLEAN.splitlines())),
    ],
)
def test_files_as_people_save_them(text):
    t = read(text)
    assert (t.actions, t.label.tolist(), t.round.tolist()) == (["yes", "no"], [0, 0, 1], [1, 2, 1])
    assert t.p == pytest.approx(np.array([[0.7, 0.3], [0.93, 0.07], [0.5, 0.5]]), abs=1e-14)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("2,yes", "2,maybe", "line 3, column label: 'maybe'"),
        ("0.93,0.07", "1.07,-0.07", "line 3, column p_no: '-0.07'"),
        ("0.93,", ",", "line 3, column p_yes: an empty cell"),
        ("0.93", "nan", "line 3, column p_yes: 'nan'"),
        ("0.93", "0.5", "line 3, columns p_yes to p_no: the sum is 0.57"),
        ("a,2", "a,1", "line 3, column round: conversation 'a' has round 1 twice"),
        ("a,2", "a,3", "line 3, column round: conversation 'a' has no round 2"),
        ("a,1", "a,0", "line 2, column round: '0'"),
        ("0.93,0.07", "0,93,0,07", "line 3: 7 cells under 5 columns"),
        ("0.07", '"0.07', "line 3: a quote is never closed"),
        ("p_no", "P_yes", "column p_yes appears twice"),
        ("round", "turn", "column round is missing"),
        ("p_no", "no", "two or more p_<action> columns"),
    ],
)
def test_a_bad_transcript_is_refused_with_its_place(old, new, message):
    with pytest.raises(ValueError, match=message):
        read(CLEAN.replace(old, new))


def test_calibrating_a_file_and_applying_the_result(cli):
    (p, prev, y), header = bayes_forecasts(1500), ["conversation", "round", "label", "p_a", "p_b", "p_c", "p_d"]
    reports = [prev, collabgap.bias(0.3, 0.5)(p, prev)]
    rows = [[i, k + 1, "abcd"[y[i]], *reports[k][i]] for k in range(2) for i in range(1500)]
    transcripts.write("log.jsonl", header, rows)
    assert re.search(r"conv − self: -.*better", cli("calibrate log.jsonl --folds 2"))
    bias = report.load("runs/calibrate")["bias"][1]
    assert (bias["confidence"], bias["anchoring"]) == pytest.approx((0.3, 0.5), abs=0.05)

    new = f"=note,conversation,round,p_d,p_c,p_b,p_a\n@x,7,2,{','.join(map(str, reports[1][0, ::-1]))}\n"
    Path("new.csv").write_text(new + f"-1.5,7,1,{','.join(map(str, prev[0, ::-1]))}\n")
    apply = "--apply runs/calibrate/calibrators.json --out applied"
    cli(f"calibrate new.csv {apply}")
    second, first = csv.DictReader(Path("applied/calibrated.csv").read_text().splitlines())
    live = calibrate.load("runs/calibrate/calibrators.json")[1].predict(reports[1][0], prev[0])
    assert [float(second[f"p_{a}"]) for a in "abcd"] == pytest.approx(live) and live == pytest.approx(p[0], abs=0.05)
    assert (second["'=note"], first["'=note"], float(first["raw_p_a"])) == ("'@x", "-1.5", prev[0, 0])
    assert "would be overwritten" in cli(f"calibrate applied/calibrated.csv {apply}", 2)


def test_few_rows_are_called_few(cli):
    read("label,p_yes,p_no\nyes,0.9,0.1\nno,0.8,0.2\nyes,0.6,0.4\n")
    assert "too few rows to tell them apart" in cli("calibrate t.csv")
    read(CLEAN)
    assert "Round 2 has too few labelled rows" in cli("calibrate t.csv")


# The docs, and the modules on their own

DOCS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in DOCS if "train.py" in page.read_text("utf-8")], ids=lambda p: p.name)
def test_the_docs_commands_and_examples_run(cli, server, capsys, monkeypatch, page):
    """Commands run at the smoke preset, in the page's order, and chat commands against the stand-in."""
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setattr(calibrate, "_STEPS", 20)
    text = page.read_text("utf-8").replace("\\\n", "")
    lines = re.findall(r"(?:^|`|\| )(?:[A-Z_]+=\S+ )?python train\.py ([^`#\n]+)", text, re.MULTILINE)
    for line in dict.fromkeys(line.strip() for line in lines):
        _settings.parse(shlex.split(line), "", dict.fromkeys(train._COMMANDS, "a command"))  # valid as it is written
        line = re.sub(r"--preset \w+", "", line)
        line += " --preset smoke" * ("preset" in _settings.FLAGS[line.split()[0]])
        line += f" --base-url {server.url} --size 3 --n-test 2 --rollouts 1" * line.startswith("llm")
        assert cli(line, figures=line.startswith(("plot", "sweep"))) or line.startswith("plot")
    for example in blocks(page, "python"):
        exec(example.replace("http://localhost:8080/v1", server.url), {})
        assert capsys.readouterr().out


def test_the_names_and_links_in_the_docs_exist():
    modules = "|".join(path.stem for path in ROOT.glob("*.py"))
    names = re.findall(rf"`({modules})\.(?!py`)(\w+)`", "".join(page.read_text("utf-8") for page in DOCS))
    assert len(names) > 25
    assert [name for name in names if not hasattr(importlib.import_module(name[0]), name[1])] == []
    links = [
        page.parent / link for page in DOCS for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    ]
    assert [link for link in links if not link.exists()] == []


@pytest.mark.parametrize(
    "module, check",
    [
        ("collabgap", "oracle([0, 1])([0, 1], None)[0].tolist() == [[1, 0], [0, 1]]"),
        ("parity", "excess_loss([0.25, 0.125], 1) == 0.125**2"),
        ("maze", "generate(2, rng=0).shape == (2, 6, 6)"),
        ("calibrate", "Calibrator().fit([[0.9, 0.1]] * 4, [0, 0, 1, 1]).predict([0.9, 0.1])[0] < 0.9"),
        ("gpt", "GPT(Config(3, 2, 4))(torch.zeros(1, 2), torch.ones(1, 1)).shape == (1, 1, 4)"),
        ("llm", "read_move('Move: up').argmax() == 2"),
        ("transcripts", "write('t.csv', ['p_a', 'p_b'], [[1, 0]]) or read('t.csv').actions == ['a', 'b']"),
        ("report", "table(['a', 'b'], [[10, 2]]) == 'a   b\\n10  2'"),
    ],
)
def test_a_module_works_alone_in_an_empty_folder(module, check):
    shutil.copy(ROOT / f"{module}.py", ".")
    others = [path.stem for path in ROOT.glob("*.py") if path.stem != module] + ["torch"] * (module != "gpt")
    code = f"import sys; sys.modules |= dict.fromkeys({others}); from {module} import *; print({check})"
    assert python(code).strip() == "True"


def test_the_package_holds_every_module():
    listed = re.search(r"py-modules = \[(.*?)\]", (ROOT / "pyproject.toml").read_text("utf-8"), re.DOTALL)[1]
    assert set(re.findall(r"\w+", listed)) == {path.stem for path in ROOT.glob("*.py")} - {"test_all"}


def test_a_stored_model_of_other_settings_or_a_newer_format_is_refused(monkeypatch):
    _store.save(Path("m.npz"), {"seed": 0}, {"x": np.arange(3)})
    assert _store.load(Path("m.npz"), {"seed": 0})["x"].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="other settings"):
        _store.load(Path("m.npz"), {"seed": 1})
    monkeypatch.setattr(_store, "FORMAT", 0)
    with pytest.raises(ValueError, match="has format 1"):
        _store.load(Path("m.npz"), {"seed": 0})


# What format 1 stored must keep opening. These fail if a change would strand it.


def test_format_1_models_keep_their_names_and_weights(cli):
    cli("maze --preset smoke --rounds 1 --confidence 1 --anchoring 0")
    [path] = Path("runs/maze/models").iterdir()
    assert path.name == "round1-b6e1677da663.npz"
    assert _store.name({name: list(array.shape) for name, array in np.load(path).items()}) == "a8fa8eadb583"


def test_a_format_1_calibrator_opens():
    weights = dict(knobs=[[0, 0, math.log(2), 0, 0, 0, 0, 0]], shares=[1], centre=[0] * 6, scale=[1] * 6)
    weights |= dict(w1=[[0]] * 6, b1=[0], w2=[[0, 0]], b2=[0, math.log(3)])
    entry = dict(plain=False, seed=0, actions=["a", "b"], uses_prev=False, weights=weights)
    Path("c.json").write_text(json.dumps({"format": 1, "calibrators": [entry]}))
    assert calibrate.Calibrator.load("c.json").predict([0.75, 0.25]) == pytest.approx([9 / 12, 3 / 12])


def test_a_format_1_reply_is_found(server):
    request = '{"max_tokens": 2048, "messages": [{"content": "Hi", "role": "user"}], "model": "m", '
    request += '"reasoning_effort": "low", "temperature": 1.0}'
    key = hashlib.sha256(f'["{server.url}", {request}, 0]'.encode()).hexdigest()
    reply = '{"text": "Hello", "tokens": 3, "retries": 0, "truncated": false, "rejected": ""}'
    with closing(sqlite3.connect("replies.sqlite")) as cache, cache:
        cache.executescript("PRAGMA user_version = 1; CREATE TABLE replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL)")
        cache.execute("INSERT INTO replies VALUES (?, ?)", [key, reply])
    with closing(llm.Client("m", server.url, cache="replies.sqlite")) as client:
        assert client.ask("Hi").text == "Hello" and not server.seen
