"""The paper: its game, theorems, mazes, GPT, loss and MLP, and the main command. tests/ has all the rest."""

import itertools
import math
import re
import tracemalloc
from collections import Counter, defaultdict
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import calibrate
import collabgap
import gpt
import maze
import parity
import train
from experiments import arms, chained_parity, encoders, learner, maze_settings, mazes, printing, runs
from experiments.arms import Arm, Talk
from experiments.maze_sets import MazeSource
from tests.support import (
    GRID,
    SMOKE,
    TEXT,
    bayes_forecasts,
    curve,
    divergence,
    random_examples,
    random_network,
    saying,
    select,
)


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
            speaker = collabgap.PROTOCOLS[protocol](collabgap.oracle(labels, tenths / 10))
            exact = exact_conversation(views.tolist(), labels, [Fraction(int(t), 10) for t in tenths], protocol)
            for turn, forecasts in zip(collabgap.converse([speaker] * 5, views), exact, strict=True):
                assert turn.forecast == pytest.approx(np.array(forecasts, float), abs=1e-13)
                assert len(np.unique(turn.forecast, axis=0)) == len(set(forecasts))

    def test_the_oracle_keeps_near_messages_apart(self):
        assert collabgap.partition(np.array([0.3, 0.1 + 0.2, 0.3 + 1e-12])).tolist() == [0, 0, 1]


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

    def test_our_text_ends_its_cells_at_the_walker(self):
        [tokens] = maze.walker_last(maze.serialise(self.VIEW, np.array([[0.26, 0.7, 0.04, 0]]), 1), self.VIEW)
        assert "".join(maze.CHARACTERS[token] for token in tokens) == "?#?..*.?@3700="

    @pytest.mark.parametrize("number", [-0.1, 70, math.nan])
    def test_a_message_of_other_numbers_is_refused(self, number):
        with pytest.raises(ValueError, match="give probabilities"):
            maze.serialise(self.VIEW, np.array([[number, 0.5, 0.5, 0.1]]))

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

    def test_the_distances_add_a_score_to_the_causal_mask(self):
        model = random_network(gpt.CausalGPT, replace(TEXT, distances=True))
        tokens = torch.randint(5, (8, 7))
        x = model.embed(tokens) + model.place[:7]
        for block in (*model.blocks, model.last):
            score = torch.nn.init.normal_(block.mask.score, std=0.1)
            mask = torch.full((4, 7, 7), -math.inf)
            for key, query in itertools.combinations_with_replacement(range(7), 2):
                mask[:, query, key] = 4 * score[:, query - key]
            x = as_torch_layer(block)(x, mask.repeat(8, 1, 1))
        torch.testing.assert_close(model(tokens), model.head(model.norm(x[:, -1])), atol=1e-4, rtol=0)

    def test_the_window_reads_the_tokens_before_each_token_and_no_others(self):
        model = random_network(gpt.CausalGPT, replace(TEXT, window=3))
        tokens = torch.randint(5, (8, 7))
        x = model.embed(tokens) + model.place[:7]
        for position, back in itertools.product(range(7), (1, 2, 3)):
            if position >= back:
                x[:, position] += model.window.convolution.weight[:, tokens[:, position - back], 0, -back].T
        for block in (*model.blocks, model.last):
            x = as_torch_layer(block)(x, torch.nn.Transformer.generate_square_subsequent_mask(7))
        torch.testing.assert_close(model(tokens), model.head(model.norm(x[:, -1])), atol=1e-4, rtol=0)

    def test_the_gpt_is_torchs_causal_transformer(self):
        model = random_network(gpt.CausalGPT, TEXT)
        tokens = torch.randint(5, (8, 7))  # shorter than the longest
        x = model.embed(tokens) + model.place[:7]
        for block in (*model.blocks, model.last):
            x = as_torch_layer(block)(x, torch.nn.Transformer.generate_square_subsequent_mask(7))
        torch.testing.assert_close(model(tokens), model.head(model.norm(x[:, -1])), atol=1e-4, rtol=0)

    @pytest.mark.parametrize("optimizer", ["adamw", "muon"])
    def test_fit_learns(self, optimizer):
        tokens = np.random.default_rng(0).integers(4, size=(500, 9))
        labels = tokens[:, 2]
        plan = gpt.Plan(steps=100, batch=32, rate=0.01, optimizer=optimizer, seed=3)
        fitted = gpt.fit(TEXT, tokens, labels, plan)
        assert (fitted.forecast(tokens).argmax(1).numpy() == labels).mean() > 0.95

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
            (lambda: gpt.GridNet(TEXT), "give the square's side"),
            (lambda: gpt.fit(GRID, [[0] * 9], [0], gpt.Plan(1, 1, 0.01)), "grid=3 is for a GridNet"),
            (lambda: gpt.GridNet(GRID).forecast([[0] * 9], [[0]], [[[70.0, 30, 0, 0]]]), "holds 70"),
            (lambda: gpt.fit(TEXT, [[0]], ["cat"], gpt.Plan(1, 1, 0.01)), "not an array of numbers"),
            (lambda: gpt.fit(TEXT, [[0]], [0], gpt.Plan(1, 1, -0.01)), "rate -0.01"),
            (lambda: gpt.fit(TEXT, [[0]], [0], gpt.Plan(50, 16, 3e4)), "rate 30000"),
            (lambda: gpt.fit(TEXT, [[0]], [0], gpt.Plan(0, 1, 0.01)), "trains nothing"),
            (lambda: gpt.fit(replace(TEXT, embedding_scale=1e30), [[0]], [0], gpt.Plan(2, 1, 0.5)), "rate 0.5"),
            (lambda: gpt.Muon(torch.nn.Linear(4, 4).parameters()), "matrices alone"),
            (lambda: gpt.attention(*torch.ones(3, 1, 1, 2, 2), torch.eye(2).bool()), "-inf"),
            (lambda: gpt.attention(*torch.ones(3, 1, 1, 2, 2), torch.eye(2).long()), "-inf"),
            (
                lambda: gpt.Trainer(
                    gpt.CausalGPT(TEXT), random_examples(TEXT)._replace(weight=torch.ones(64, 1)), gpt.Plan(1, 8, 0.01)
                ).step(),
                "one for each forecast",
            ),
            (
                lambda: gpt.Trainer(
                    gpt.CausalGPT(TEXT), random_examples(TEXT)._replace(target=torch.ones(3)), gpt.Plan(1, 1, 0.01)
                ),
                "n of each",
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
        optimizers = gpt.Muon(iter(ours)), torch.optim.Muon(theirs, lr=0.02, weight_decay=0, momentum=0.85)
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

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    @pytest.mark.parametrize("architecture, config", [(gpt.CausalGPT, TEXT), (gpt.GridNet, GRID)])
    def test_a_gpu_forecasts_as_the_cpu_does(self, architecture, config):
        model = random_network(architecture, config)
        inputs = random_examples(config).inputs
        on_cpu = model.forecast(*inputs)
        torch.testing.assert_close(model.to("cuda").forecast(*inputs), on_cpu, atol=5e-3, rtol=0)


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


class TestMLP:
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


class TestMazeExperiment:
    TEST = MazeSource(4, 0.3, 2, seed=0).draw("test", 1000)

    def test_calibration_repairs_the_bias(self, trained_gpt):
        honest, biased, repaired = curve(trained_gpt, "success", protocol="prob", round=2)
        assert biased < honest - 0.12
        assert repaired > honest - 0.06
        [won_back] = runs.load(trained_gpt)["won_back"]
        assert won_back["share"] == pytest.approx((repaired - biased) / (honest - biased))
        assert won_back["share_ci"][0] < won_back["share"] < won_back["share_ci"][1]

    def test_sampled_success_is_what_sampling_gives(self):
        rng = np.random.default_rng(0)
        moves = self.TEST.steps.move
        forecast = 0.85 * np.eye(4)[moves] + 0.15 * rng.dirichlet([1] * 4, len(moves))
        sampled = (rng.random((100, len(moves), 1)) > forecast.cumsum(1)[:, :-1]).sum(2)
        talk = Talk(forecasts=forecast[None, None], messages=forecast[None, None])
        [row] = arms.score({Arm("gpt", "prob"): talk}, self.TEST)
        assert row["success_sampled"] == pytest.approx(self.TEST.success(np.eye(4)[sampled]).mean(), abs=0.006)
        assert row["success_sampled"] < 0.6 < row["success"] == 1

    def test_loaded_agents_are_the_runs(self, either_network):
        turns = collabgap.converse(train.load_agents(either_network), self.TEST.views)
        success = [maze.success(turn.forecast, self.TEST.steps).mean() for turn in turns]
        assert success == pytest.approx(curve(either_network, "success", protocol="prob", confidence=1), abs=0.002)
        with pytest.raises(ValueError, match="no agents for 'top2'"):
            train.load_agents(either_network, "top2")

    def test_an_agent_is_blind_to_hidden_cells(self, either_network):
        speakers = train.load_agents(either_network)
        test = self.TEST
        message = collabgap.converse(speakers, test.views)[0].message
        for agent, received in enumerate([None, message]):
            said = []
            for flipped in False, test.owner != agent, test.owner == agent:
                view = maze.views(test.walls ^ flipped, test.owner, test.steps)[agent]
                said.append(speakers[agent](view, received)[0])
            assert np.allclose(said[0], said[1])
            assert not np.allclose(said[0], said[2])

    def test_the_gain_comes_through_the_message(self, either_network):
        speakers = train.load_agents(either_network)
        steps = self.TEST.steps
        first, second = collabgap.converse(speakers, self.TEST.views)
        about_another_maze = chained_parity.without_leak(first.message, steps.cell, np.random.default_rng(0))
        misled, _ = speakers[1](self.TEST.views[1], about_another_maze)
        alone = maze.success(first.forecast, steps).mean()
        assert maze.success(second.forecast, steps).mean() > max(0.9, alone + 0.25)
        assert maze.success(misled, steps).mean() < alone

    def test_favouring_hard_examples_leaves_the_loss_unbiased(self):
        p, _, y = bayes_forecasts(5000)
        encoder = encoders.TextEncoder(TEXT, text=lambda view, received: received)
        settings = replace(maze_settings.FAITHFUL, steps=500, batch=100, easy_chance=0.02)
        oversample = learner.Learner(encoder, None, settings, seed=0).oversample_hard
        (message,), target, weight = oversample(encoder.examples(p, p, y), view=p, labels=y, partners_forecast=p)
        right = (message.argmax(1) == target).float()
        accuracy = (p.argmax(1) == y).mean()
        assert (right * weight).mean().item() == pytest.approx(accuracy, abs=0.003)
        assert right.mean() < accuracy - 0.05

    def test_writing_the_text_in_blocks_changes_nothing(self, monkeypatch):
        view = MazeSource(6, 0.3, 2, seed=0).draw("test", 10).views[0]
        message = np.random.default_rng(0).dirichlet(np.ones(4), len(view))
        encoder = mazes.text_encoder(maze_settings.FAITHFUL)
        monkeypatch.setattr(encoders, "BLOCK", 7)
        for received in None, message:
            assert np.array_equal(encoder.tokens(view, received), encoder.text(view, received))
        with pytest.raises(ValueError, match=f"each of the {len(view)} steps"):
            encoder.tokens(view, message[:-1])

    def test_the_default_is_a_gpt_with_the_papers_mlp(self, cli):
        out = cli("maze --protocol prob --calibrate conv --size 3 --rounds 1 --steps 2 --n-test 9 --n-calibrate 9")
        assert "Network: a causal GPT" in out
        assert "Calibrator: the paper's MLP" in out

    def test_training_calibration_and_scoring_use_other_mazes(self):
        source = MazeSource(6, 0.3, 2, seed=0)
        walls = [source.draw(purpose, 300).walls for purpose in ("train", "calibrate", "test")]
        assert len(np.unique(np.concatenate(walls), axis=0)) == 900

    def test_calibrators_never_see_the_scored_mazes(self, cli, monkeypatch):
        fitted_on = []
        fit = arms.fit_calibrator
        monkeypatch.setattr(arms, "fit_calibrator", lambda *args: fitted_on.append(args[3].tolist()) or fit(*args))
        cli(f"{SMOKE} --calibrate conv")
        source = MazeSource(4, 0.3, 2, seed=0)
        assert fitted_on == [source.draw("calibrate", 100).steps.move.tolist()] * 2
        assert fitted_on[0] != source.draw("test", 100).steps.move.tolist()

    def test_the_scored_calibration_loss_knows_the_message_that_was_sent(self):
        """Round 2 gives the base rate, which is calibrated alone, but not given round 1's perfect message."""
        correct = np.eye(4)[self.TEST.steps.move]
        base_rate = np.broadcast_to(correct.mean(0), correct.shape)
        talk = Talk(forecasts=np.array([[base_rate], [base_rate]]), messages=np.array([[correct], [base_rate]]))
        _, second = arms.score({Arm("gpt", "prob"): talk}, self.TEST)
        assert second["calibration_loss"] == pytest.approx(np.linalg.norm(base_rate - correct, axis=1).mean())

    def test_several_seeds_are_the_single_runs_with_their_mean_and_range(self, cli):
        out = cli(f"{SMOKE} --seed 3 4 --calibrate conv --calibrator tuned")
        cli(f"{SMOKE} --seed 4 --calibrate conv --calibrator tuned --out alone")
        assert curve("runs/maze", "log_loss", seed=4) == curve("alone", "log_loss")
        assert runs.load("alone")["config"]["seed"] == 4
        success = curve("runs/maze", "success", confidence=1, round=2)
        assert printing.estimate(np.mean(success), sorted(success)) in out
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
            ("*..\n##.\n##@", "line 3: the start or the goal"),
            (".@.##.##*", "line 3: the start or the goal"),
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


weights = st.lists(st.integers(1, 1000), min_size=2, max_size=6).map(lambda w: tuple(x / 2.05 / sum(w) for x in w))

confidences = st.floats(0.05, 3)

anchorings = st.floats(-1, 2)

HONEST = Arm("oracle", "prob")


def oracle_curve(alphas, arm=HONEST, **options):
    settings = replace(chained_parity.LAPTOP, alphas=tuple(alphas), rounds=len(alphas), **options)
    return select(chained_parity.oracle_results(settings, [arm])["rows"], "excess_loss")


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

    @given(weights, confidences, anchorings)
    def test_the_raw_report_follows_its_closed_form(self, alphas, c, anchoring):
        settings = replace(chained_parity.LAPTOP, alphas=alphas, rounds=len(alphas))
        rows = chained_parity.oracle_results(settings, [Arm("oracle", "prob", c, anchoring, raw=True)])["rows"]
        assert rows[0]["excess_loss"] == pytest.approx((1 - c) ** 2 * alphas[0] ** 2 + sum(a * a for a in alphas[1:]))
        assume(None not in select(rows, "theory"))  # hypothesis fails the test if this rules out most examples
        assert select(rows, "theory") == pytest.approx(select(rows, "excess_loss"))

    def test_the_raw_report_has_no_closed_form_once_two_prefixes_share_a_report(self):
        settings = replace(chained_parity.LAPTOP, alphas=(0.075, 0.2, 0.11), rounds=3)
        rows = chained_parity.oracle_results(settings, [Arm("oracle", "prob", 0.3, 0.5, raw=True)])["rows"]
        by_hand = [(0.7 * 0.075) ** 2 + 0.2**2 + 0.11**2, (0.55 * 0.075) ** 2 + (0.7 * 0.2) ** 2 + 0.11**2]
        assert select(rows, "theory")[:2] == pytest.approx(by_hand)
        settings = replace(settings, alphas=(0.1, 0.15, 0.11))  # round 2 weighs them by 0.45 and 0.3, so they tie
        rows = chained_parity.oracle_results(settings, [Arm("oracle", "prob", 0.3, 0.5, raw=True)])["rows"]
        assert [theory is None for theory in select(rows, "theory")] == [False, False, True]

    def test_section_4_shows_harm_and_its_repair(self, cli):
        cli("parity --alphas 0.075 0.2 --confidence 0.3 --calibrate self")
        harm = pytest.approx([0.7**2 * (0.075**2 + 0.2**2)])
        assert curve("runs/parity", "excess_loss", raw=True, round=2) == harm
        assert curve("runs/parity", "theory", raw=True, round=2) == harm
        assert curve("runs/parity", "excess_loss", calibrate="self", round=2) == pytest.approx([0])

    @pytest.mark.parametrize("repair, excess", [("self", (0.2 - 0.075) ** 2 / 2), ("conv", 0)])
    def test_a_learned_calibrator_approaches_the_conditional_mean(self, repair, excess):
        arm = Arm("oracle", "prob", 0.3, 0.5, calibrate=repair)
        exact = oracle_curve((0.075, 0.2), arm)
        assert exact[1] == pytest.approx(excess)
        assert oracle_curve((0.075, 0.2), arm, calibrator="tuned") == pytest.approx(exact, abs=5e-4)

    def test_the_commands(self, cli):
        cli("parity --alphas 0.2 0.15 0.1 --protocol action")
        assert curve("runs/parity", "bayes_disagreement") == [0.25] * 3
        for key in "theory", "excess_loss":
            assert curve("runs/parity", key) == pytest.approx([0.15**2 + 0.1**2, 0.1**2, 0.15**2 + 0.1**2])
        assert "Assumption 3.1 fails" in cli("parity --alphas 0.05 0.05 0.1 0.05")
        assert curve("runs/parity", "excess_loss")[-1] == pytest.approx(0.000625)
        assert "oracle: probabilities: round 4" in cli("parity --epsilon 0.001")
        assert curve("runs/parity", "excess_loss") == pytest.approx([0.49**2 / 3 / 4**k for k in range(1, 6)])
        assert "bayes_disagreement" not in runs.load("runs/parity")["rows"][0]
        cli("warmup --epsilon 0.1")
        assert curve("runs/warmup", "accuracy", round=2) == pytest.approx([0.85, 1])


def printed_tables(out):
    """Each arm's table of worlds, as its columns by name."""
    tables = {}
    for block in out.split("\n\n"):
        arm, *lines = block.splitlines()
        if lines and lines[0].startswith("world"):
            header, *rows = [re.split("  +", line) for line in lines if "  " in line]
            tables[arm] = dict(zip(header, zip(*rows, strict=True), strict=True))
    return tables


class TestTheMessages:
    def test_alices_action_hides_her_bit_and_her_probability_shows_it(self, cli):
        actions, probabilities = printed_tables(cli("warmup")).values()
        assert actions["Alice's bit"] == ("0", "0", "1", "1")
        assert actions["1 Alice sends"] == ("a1",) * 4
        assert probabilities["1 Alice sends"] == ("0.00", "0.00", "0.40", "0.40")  # 0.2 / (0.3 + 0.2)
        assert probabilities["2 Bob sends"] == probabilities["p*"]

    def test_actions_do_not_tell_apart_the_worlds_with_one_first_bit(self, cli):
        out = cli("parity --alphas 0.2 0.15 0.1 --protocol prob action")
        probabilities, actions = printed_tables(out).values()
        assert probabilities["3 Alice sends"] == probabilities["p*"]
        assert actions["2 Bob sends"] == actions["3 Alice sends"] == ("y=0",) * 4 + ("y=1",) * 4
        assert re.findall(r"Worlds ([\d, ]+) have", out) == ["1, 2, 3, 4", "5, 6, 7, 8"]
        assert "ε" not in out

    @pytest.mark.parametrize("alphas, heard", [("0.075 0.2", "0.425 and 0.575"), ("0.03 0.08", "0.47 and 0.53")])
    def test_two_worlds_send_one_report_after_different_messages(self, cli, alphas, heard):
        out = cli(f"parity --alphas {alphas} --confidence 0.3 --anchoring 0.5 --calibrate self conv")
        *_, by_self, by_conv = printed_tables(out).values()
        assert by_self["2 Bob reports"][::2] == by_self["2 Bob sends"][::2] == ("0.50", "0.50")
        assert by_conv["2 Bob sends"] == by_conv["p*"]
        assert len(re.findall(f"Worlds 1 and 3 .* 0.50 .* {heard}", out)) == 1
        assert re.search("(?m)^snapped: .*\nraw: ", out)
        assert "ε" not in out

    def test_no_such_pair_is_named_where_there_is_none(self, cli):
        assert "Worlds" not in cli("parity --alphas 0.075 0.21 --confidence 0.3 --anchoring 0.5 --calibrate self conv")

    def test_different_messages_are_printed_differently_and_stored_whole(self, cli):
        [table] = printed_tables(cli("parity --alphas 0.123456789 0.000001 --protocol history --seed 0 1")).values()
        assert len(set(table["2 Bob sends"])) == 4
        stored = runs.load("runs/parity")["conversations"][0]
        assert stored["messages"][0][-1] == pytest.approx(0.623456789, abs=1e-12)

    def test_more_bits_print_scores_alone(self, cli):
        assert not printed_tables(cli("parity --bits 4"))


class TestFigure3:
    @pytest.mark.parametrize("labels", ["exact", "sampled"])
    def test_a_gpt_learns_parity_through_the_message(self, cli, labels):
        out = cli(f"parity --model gpt --alphas 0.25 0.2 --steps 120 --width 16 --n-test 64 --labels {labels}")
        [table] = printed_tables(out).values()
        assert np.array(table["2 Bob sends"], float) == pytest.approx(np.array(table["p*"], float), abs=0.1)
        assert curve("runs/parity", "excess_loss") == pytest.approx([0.04, 0], abs=0.003)
