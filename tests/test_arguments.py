"""docs/copying.md's promise: a public function takes whatever np.asarray reads, or raises a ValueError."""

import inspect
from dataclasses import astuple, is_dataclass

import numpy as np
import pytest
import torch

import calibrate
import collabgap
import gpt
import llm
import maze
import parity
from tests.support import GRID, TEXT, bayes_forecasts, random_network

WALLS = maze.generate(3, 4, rng=0)
STEPS = maze.solve(WALLS)
OWNER = maze.deal(WALLS, rng=0)
VIEW = maze.views(WALLS, OWNER, STEPS)[0]
P, PREV, Y = bayes_forecasts(len(VIEW))
GROUPS = np.arange(len(Y)) // 2
BITS = parity.worlds(3)
ALPHAS = np.array([0.25, 0.125, 0.0625])
TRUTH = parity.posterior(BITS, ALPHAS)
TOKENS = VIEW[:, :9].astype(int)
AT = TOKENS[:, :2]
QKV = np.random.default_rng(0).normal(size=(3, 3, 2, 5, 4)).astype(np.float32)
PLAN = gpt.Plan(2, 4, 0.01)


def echo(view, received):
    return view, view


def converse(speakers):
    return collabgap.converse(speakers, [P])


def step(tokens, target, weight):
    model = random_network(gpt.CausalGPT, TEXT)
    return gpt.Trainer(model, gpt.Examples((tokens,), target, weight), PLAN).step()


def cross_fit(view, labels, groups):
    def fit(view, received, labels):
        return lambda view, received: echo(np.tile(np.bincount(labels, minlength=4) / len(labels), (len(view), 1)), 0)

    return converse(collabgap.cross_fit_rounds(fit, [view], labels, 2, 2, groups=groups))


# Each function, with arguments that it takes. In a row with several arrays, their rows must match.
CALLS = {
    "maze.Steps": (maze.Steps, STEPS.maze, STEPS.cell, STEPS.move),
    "maze.solve": (maze.solve, WALLS),
    "maze.deal": (lambda walls: maze.deal(walls, rng=0), WALLS),
    "maze.views": (lambda walls, owner: maze.views(walls, owner, STEPS), WALLS, OWNER),
    "maze.serialise": (maze.serialise, VIEW, P),
    "maze.success": (lambda p, move: maze.success(p, maze.Steps(STEPS.maze, STEPS.cell, move)), P, STEPS.move),
    "maze.walker_last": (maze.walker_last, maze.serialise(VIEW, P), VIEW),
    "maze.grid_tokens": (maze.grid_tokens, VIEW),
    "maze.draw": (maze.draw, VIEW[0]),
    "maze.dumps": (maze.dumps, WALLS),
    "parity.check": (parity.check, ALPHAS),
    "parity.views": (parity.views, BITS),
    "parity.posterior": (lambda bits: parity.posterior(bits, ALPHAS), BITS),
    "parity.posterior, weights": (lambda alphas: parity.posterior(BITS, alphas), ALPHAS),
    "parity.distinct_sums": (parity.distinct_sums, ALPHAS),
    "parity.excess_loss": (lambda alphas: parity.excess_loss(alphas, 1), ALPHAS),
    "parity.trusting": (parity.trusting(ALPHAS, 2), BITS, TRUTH),
    "parity.trusting, weights": (lambda alphas: parity.trusting(alphas, 2)(BITS, TRUTH), ALPHAS),
    "parity.snapping": (parity.snapping(0.1), TRUTH, TRUTH[::-1].copy()),
    "parity.snapping_penalty": (lambda alphas: parity.snapping_penalty(alphas, 0.3, 0.1), ALPHAS),
    "parity.tokens": (parity.tokens, BITS, TRUTH),
    "collabgap.sending_actions": (lambda p: collabgap.sending_actions(echo)(p, None), P),
    "collabgap.bias": (collabgap.bias(0.5, 0.5), P, PREV),
    "collabgap.rounding": (lambda p: collabgap.rounding(1)(p, None), P),
    "collabgap.reporting": (lambda p, report: collabgap.reporting(echo, lambda *_: report)(p, None), P, PREV),
    "collabgap.calibrate_rounds": (
        lambda p, y: converse(collabgap.calibrate_rounds([echo], [p], lambda p, _: calibrate.MLP().fit(p, y).predict)),
        P,
        Y,
    ),
    "collabgap.oracle": (lambda y, weights, *heard: collabgap.oracle(y, weights)(*heard), Y, P[:, 0], GROUPS, Y % 2),
    "collabgap.partition": (collabgap.partition, GROUPS, Y),
    "collabgap.cross_fit_rounds": (lambda labels, groups: cross_fit(P, labels, groups), Y, GROUPS),
    "collabgap.scores": (lambda p, y: list(collabgap.scores(p, y).values()), P, Y),
    "collabgap.interval": (lambda values, groups: collabgap.interval(values, groups=groups), P[:, 0], GROUPS),
    "calibrate.calibration_loss": (calibrate.calibration_loss, P, Y, PREV),
    "calibrate.calibration_floor": (calibrate.calibration_floor, P, PREV),
    "calibrate.estimate_bias": (lambda *x: calibrate.estimate_bias(*x[:3], groups=x[3]), P, Y, PREV, GROUPS),
    "calibrate.MLP": (lambda p, y, prev: calibrate.MLP().fit(p, y, prev).predict(p, prev), P, Y, PREV),
    "calibrate.Calibrator": (lambda p, y, ids: calibrate.Calibrator().fit(p, y, groups=ids).predict(p), P, Y, GROUPS),
    "gpt.attention": (lambda k, v: gpt.attention(QKV[0], k, v, np.zeros((5, 5))), QKV[1], QKV[2]),
    "gpt.CausalGPT": (lambda tokens: random_network(gpt.CausalGPT, TEXT).forecast(tokens), TOKENS),
    "gpt.GridNet": (lambda *x: random_network(gpt.GridNet, GRID).forecast(*x), TOKENS, AT, np.stack([P, PREV], 1)),
    "gpt.fit": (lambda tokens, y: gpt.fit(TEXT, tokens, y, PLAN).forecast(tokens), TOKENS, Y),
    "gpt.Trainer": (step, TOKENS, Y, P[:, 0]),
    "llm.rare_action_rule": (llm.rare_action_rule, P),
    "llm.prompt": (lambda p: llm.prompt(llm.Situation(["@.", ".*"], []), "prob", p), P[0]),
}
TAKE_NO_ARRAY = """
    maze.generate maze.prior maze.loads maze.FileError parity.warm_up parity.worlds parity.sample parity.halving
    calibrate.Bias calibrate.FileError calibrate.save calibrate.load gpt.Config gpt.Plan gpt.Muon llm.Situation
"""
ONLY_PASS_THEM_ON = "collabgap.Turn collabgap.converse collabgap.sending_history collabgap.train_rounds gpt.Examples"
ONLY_PASS_THEM_ON += " llm.speaker"


def numbers_in(result):
    """All that a call returned, as one flat list."""
    if is_dataclass(result):
        return numbers_in(astuple(result))
    if isinstance(result, list | tuple):
        return [number for part in result for number in numbers_in(part)]
    return np.asarray(result).ravel().tolist()


def with_each_argument_changed(arguments, change):
    return [[*arguments[:i], change(argument), *arguments[i + 1 :]] for i, argument in enumerate(arguments)]


def test_no_public_function_is_left_out():
    public = set()
    for module in maze, parity, collabgap, calibrate, gpt, llm:
        for name, value in vars(module).items():
            if not name.startswith("_") and callable(value) and inspect.getmodule(value) is module:
                public.add(f"{module.__name__}.{name}")
    assert public == {name.partition(",")[0] for name in CALLS} | {*TAKE_NO_ARRAY.split(), *ONLY_PASS_THEM_ON.split()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CALLS)
def test_lists_and_tensors_give_the_result_of_arrays_and_wrong_shapes_are_refused(name):
    function, *arguments = CALLS[name]
    expected = function(*arguments)
    for convert in np.ndarray.tolist, torch.tensor:
        for changed in with_each_argument_changed(arguments, convert):
            result = function(*changed)
            assert type(result) is type(expected)
            assert numbers_in(result) == pytest.approx(numbers_in(expected), abs=1e-5, nan_ok=True)

    wrong_forms = [lambda x: x[None], lambda x: x.flat[0], lambda x: [x.tolist(), [0]]]
    if len(arguments) > 1:
        wrong_forms.append(lambda x: x[:1])  # NumPy would broadcast a single row
    if not name.startswith("gpt"):  # NumPy cannot read this one
        wrong_forms.append(lambda x: torch.tensor(x, dtype=torch.float64, requires_grad=True))
    for wrong_form in wrong_forms:
        for changed in with_each_argument_changed(arguments, wrong_form):
            with pytest.raises(ValueError):
                function(*changed)


def test_the_success_of_a_tensor_by_hand():
    steps = maze.Steps(maze=[0, 0, 1], cell=[0, 1, 0], move=[1, 0, 0])
    assert maze.success(torch.eye(4)[[1, 0, 1]], steps).tolist() == [True, False]
