"""What we added to the library, and how it reads its arguments."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB, MultinomialNB

import calibrate
import collabgap
from tests.support import bayes_forecasts, dirichlet_forecasts, divergence, saying

pytestmark = pytest.mark.filterwarnings("error")  # a call is right or refused, and never warns


class TestScoresAndArguments:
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

    def test_a_missing_row_is_never_the_first_action(self):
        speaker = saying([[0.9, 0.1], [math.nan, math.nan]])
        to_first_action = collabgap.reporting(speaker, lambda p, previous: np.eye(2)[p.argmax(1)])
        for wrapped in collabgap.sending_actions(speaker), to_first_action:
            forecast, message = wrapped(None, None)
            assert message[0].tolist() == [1, 0]
            assert np.isnan(message[1]).all()
            scores = collabgap.scores(forecast, [0, 0])
            assert scores["accuracy"].tolist() == [1, 0]
            assert scores["squared_loss"][1] == 2

    def test_calibration_leaves_missing_rows_out(self):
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
            (lambda: collabgap.bias(0.5, math.nan), "valid bias"),
            (lambda: collabgap.rounding(1)(np.array([[70, 30]]), None), "has sum 100"),
            (lambda: collabgap.sending_actions(saying([[0.9], [0.1]]))(None, None), "two or more actions"),
            (lambda: collabgap.interval([0, 1, 1], [5, 5, 6]), "pass them as groups="),
            (lambda: collabgap.interval(np.eye(3)), "one number for each row"),
            (lambda: collabgap.oracle(pd.Series(["cat", "dog"])), "number the actions"),
            (lambda: collabgap.partition([1, 2], [1]), "the same rows"),
        ],
    )
    def test_what_would_give_a_wrong_number_is_refused(self, call, message):
        with pytest.raises(ValueError, match=message):
            call()

    def test_an_unclipped_report_has_a_squared_loss_but_no_log_loss(self):
        scores = collabgap.scores([[1.25, -0.25], [1, 0]], [0, 0])
        assert scores["accuracy"].tolist() == [1, 1]
        assert scores["squared_loss"].tolist() == [0.125, 0]
        assert scores["log_loss"] == pytest.approx([math.nan, 0], nan_ok=True)

    def test_missing_values_and_images_are_views_too(self):
        assert collabgap.partition([-math.inf, 1, math.nan, 2, math.nan]).tolist() == [0, 1, 3, 2, 3]
        assert collabgap.partition(pd.DataFrame({"a": ["x", None, "x"], "b": [1, 1, 1]})).tolist() == [1, 0, 1]
        assert collabgap.partition(np.array([np.eye(2), np.ones((2, 2)), np.eye(2)])).tolist() == [0, 1, 0]


TWO_ROWS = np.array([[0.9, 0.1], [0.2, 0.8]])


def echo(view, received):
    """A speaker whose forecast is its view."""
    return view, view


@pytest.mark.parametrize(
    "call",
    [
        lambda p: collabgap.scores(p, [0, 1])["log_loss"],
        lambda p: collabgap.bias(0.5, 0.5)(p, TWO_ROWS),
        lambda p: collabgap.bias(0.5, 0.5)(TWO_ROWS, p),
        lambda p: collabgap.sending_actions(echo)(p, None).message,
        lambda p: collabgap.reporting(echo, lambda p, previous: p)(p, None).message,
        lambda p: collabgap.reporting(echo, lambda *_: p)(TWO_ROWS, None).message,
        lambda p: calibrate.calibration_floor(TWO_ROWS, p),
        lambda p: calibrate.calibration_loss(p, [0, 1]),
        lambda p: calibrate.MLP(actions=["cat", "dog"]).fit(TWO_ROWS, ["cat", "dog"]).predict(p),
    ],
)
def test_whatever_numpy_reads_gives_an_array_and_named_columns_are_refused(call):
    expected = call(TWO_ROWS)
    for p in TWO_ROWS.tolist(), torch.tensor(TWO_ROWS):
        assert type(call(p)) is type(expected)
        assert np.array_equal(call(p), expected)
    frame = pd.DataFrame(TWO_ROWS, columns=["dog", "cat"])
    for p in frame, frame.iloc[0], dict(frame):
        with pytest.raises(ValueError, match="to_numpy"):
            call(p)


@pytest.mark.parametrize("said", [TWO_ROWS, TWO_ROWS.tolist(), np.eye(3), None])
@pytest.mark.parametrize(
    "use",
    [
        lambda speaker: collabgap.converse([speaker], [None]),
        lambda speaker: collabgap.sending_actions(speaker)(None, None),
        lambda speaker: collabgap.sending_history(speaker)(None, None),
        lambda speaker: collabgap.reporting(speaker, collabgap.bias(0.5))(None, None),
        lambda speaker: collabgap.calibrate_rounds([speaker], [None], None),
        lambda speaker: collabgap.train_rounds(lambda *_: speaker, [None], 2),
        lambda speaker: collabgap.cross_fit_rounds(lambda *_: speaker, [np.arange(2)], [0, 1], 2, folds=2),
    ],
)
def test_a_speaker_that_returns_no_pair_is_told_what_to_return(use, said):
    with pytest.raises(ValueError, match=r"\(forecast, message\)"):
        use(lambda view, received: said)


class TestLabelsAndGroups:
    @pytest.mark.parametrize(
        "labels", [[0, 1], [False, True], [0.0, 1.0], torch.tensor([0, 1]), pd.Series([0, 1], [1, 0])]
    )
    def test_labels_are_positions(self, labels):
        assert collabgap.scores(TWO_ROWS, labels)["accuracy"].tolist() == [1, 1]
        assert calibrate.calibration_loss(TWO_ROWS, labels) == pytest.approx(0.15 * math.sqrt(2))

    @pytest.mark.parametrize("labels", [[0, -1], [0, 2], [0, 0.5], [0, math.nan], ["0", "1"], [0, 1, 1], [[0], [1]]])
    def test_other_labels_are_refused(self, labels):
        for read in collabgap.scores, calibrate.calibration_loss, calibrate.estimate_bias, calibrate.MLP().fit:
            with pytest.raises(ValueError, match="label|position"):
                read(TWO_ROWS, labels)

    @pytest.mark.parametrize(
        "actions, labels", [(["yes", "no"], ["yes", "no"]), (["yes", "no"], [0, 1]), (np.array([1, 0]), ["1", "0"])]
    )
    def test_a_calibrator_takes_its_actions_names(self, actions, labels):
        calibrate.save("c.json", [calibrate.MLP(actions=actions).fit(TWO_ROWS, labels)])
        expected = calibrate.MLP().fit(TWO_ROWS, [0, 1]).predict(TWO_ROWS)
        assert np.array_equal(calibrate.load("c.json")[0].predict(TWO_ROWS), expected)

    @pytest.mark.parametrize(
        "actions, labels",
        [
            (["yes", "no"], [True, False]),
            (["yes", "no"], ["Yes", "No"]),
            ([1, 2], [1, 1]),
            ([1.0, 2.0], [1, 1]),
            (list("abc"), [0, 1]),
        ],
    )
    def test_labels_that_could_invert_a_calibrator_are_refused(self, actions, labels):
        with pytest.raises(ValueError, match="names|actions="):
            calibrate.MLP(actions=actions).fit(TWO_ROWS, labels)

    @pytest.mark.parametrize("kind", [int, float])
    @pytest.mark.parametrize("actions", [[-1, 1], [1, -1], range(1, 11), [-2.0, 3.0]])
    def test_numbers_for_names_are_refused_with_the_line_that_converts_them(self, actions, kind):
        p = np.eye(len(actions))
        given = {"np": np, "y": [kind(action) for action in actions]}
        with pytest.raises(ValueError, match="y = ") as error:
            calibrate.Calibrator(actions=actions).fit(p, given["y"])
        exec(str(error.value).partition(" with ")[2], given)
        expected = calibrate.MLP().fit(p, range(len(p))).predict(p)
        assert np.array_equal(calibrate.MLP(actions=actions).fit(p, given["y"]).predict(p), expected)

    @pytest.mark.parametrize("groups", [[1, math.nan], ["q", None], ["q", math.nan], ["q", ""], pd.Series([1, pd.NA])])
    def test_a_row_without_a_group_is_refused(self, groups):
        with pytest.raises(ValueError, match="row 1 has no id"):
            collabgap.interval([0, 1], groups=groups)
        with pytest.raises(ValueError, match="row 1 has no id"):
            calibrate.estimate_bias(TWO_ROWS, [0, 1], groups=groups)


def by_reporting(speaker, transform, protocol):
    return [protocol(collabgap.reporting(speaker, transform))] * 2


def by_calibrate_rounds(speaker, transform, protocol):
    return collabgap.calibrate_rounds([speaker] * 2, [TWO_ROWS], lambda reports, received: transform, protocol)


@pytest.mark.parametrize("wrap", [by_reporting, by_calibrate_rounds])
class TestReports:
    @pytest.mark.parametrize(
        "protocol, sent", [("prob", [0.275, 0.725]), ("action", [0, 1]), ("history", [0.35, 0.65, 0.275, 0.725])]
    )
    def test_the_protocol_goes_around_the_report(self, wrap, protocol, sent):
        speakers = wrap(echo, collabgap.bias(0.5, 0.5), collabgap.PROTOCOLS[protocol])
        assert np.ravel(collabgap.converse(speakers, [np.array([[0.2, 0.8]])])[-1].message) == pytest.approx(sent)

    def test_a_copy_of_the_forecast_is_a_message(self, wrap):
        speakers = wrap(lambda view, received: (view, view.copy()), lambda p, _: 1 - p, collabgap.PROTOCOLS["prob"])
        assert speakers[0](TWO_ROWS, None).message == pytest.approx(1 - TWO_ROWS)

    @pytest.mark.parametrize(
        "speaker",
        [
            collabgap.sending_actions(echo),
            collabgap.sending_actions(saying([[0, 1], [1, 0]])),
            collabgap.sending_history(echo),
            lambda view, received: (view, ["Move: up", "Move: down"]),
            lambda view, received: (view, None),
        ],
    )
    def test_a_speaker_that_sends_something_else_is_refused(self, wrap, speaker):
        with pytest.raises(ValueError, match="protocol="):
            collabgap.converse(wrap(speaker, collabgap.bias(0.5), collabgap.PROTOCOLS["prob"]), [TWO_ROWS])


def test_each_repair_is_fitted_on_what_the_protocol_sent_of_the_repair_before():
    heard = []

    def fit(reports, received):
        heard.append(received)
        return lambda p, previous: 1 - p

    collabgap.calibrate_rounds([echo] * 2, [TWO_ROWS], fit, protocol=collabgap.sending_actions)
    assert heard[0] is None
    assert heard[1].tolist() == [[0, 1], [1, 0]]


def nearest_row(model):
    """fit() for a speaker that remembers its rows in `model`, and forecasts the nearest one's label."""

    def fit(view, received, labels):
        model.update(view=view, labels=labels)

        def speak(view, received):
            nearest = np.abs(view[:, None] - model["view"]).argmin(1)
            return echo(np.eye(2)[model["labels"][nearest]], None)

        return speak

    return fit


class TestCrossFitting:
    def test_one_model_for_two_rounds_is_refused(self):
        views = [np.arange(10), np.arange(10)[::-1]]
        with pytest.raises(ValueError, match="make a new model"):
            collabgap.cross_fit_rounds(nearest_row({}), views, [0, 1] * 5, rounds=2)

    def test_the_folds_of_a_round_may_refit_its_model(self):
        first, second = nearest_row({}), nearest_row({})
        fits = iter([first] * 6 + [second])
        speakers = collabgap.cross_fit_rounds(lambda *rows: next(fits)(*rows), [np.arange(10)], [0, 1] * 5, rounds=2)
        assert speakers[0](np.arange(10), None)[0].argmax(1).tolist() == [0, 1] * 5

    def test_a_random_speaker_is_not_taken_for_a_refitted_one(self):
        rng = np.random.default_rng(0)

        def speak(view, received):
            return echo(rng.dirichlet([1, 1], len(view)), None)

        assert collabgap.cross_fit_rounds(lambda *rows: speak, [np.arange(10)], [0, 1] * 5, 2) == [speak] * 2

    @pytest.mark.parametrize("kind", [np.array, torch.tensor])
    def test_a_message_is_about_its_own_row_from_a_fit_that_saw_none_of_its_group(self, kind):
        fits = []

        def fit(view, received, labels):
            rows = view.tolist()
            assert labels.tolist() == [row % 2 for row in rows]
            assert received is None or received.tolist() == [[row, False] for row in rows]
            fits.append(len(rows))
            seen = {row // 3 for row in rows}
            return lambda view, received: (TWO_ROWS, np.array([[row, row // 3 in seen] for row in view.tolist()]))

        groups = [f"g{row // 3}" for row in range(24)]
        collabgap.cross_fit_rounds(fit, [kind(range(24))], [0, 1] * 12, rounds=3, folds=4, groups=groups)
        assert fits == [18, 18, 18, 18, 24] * 2 + [24]

    @pytest.mark.parametrize(
        "view, labels, folds, protocol, message",
        [
            (np.arange(3), [0, 1], 2, "prob", "the same rows"),
            (np.arange(3), [0, 1, 1], 4, "prob", "folds=4"),
            (np.arange(3), [0, 1, 2], 3, "prob", "2 of the 3"),
            (np.arange(3), [0, 1, 1], 3, "history", "send a NumPy array"),
            (pd.DataFrame(np.eye(3)), [0, 1, 1], 3, "prob", "to_numpy"),
            ([7, 8, 9], [0, 1, 1], 3, "prob", "np.array"),
        ],
    )
    def test_what_cannot_be_cross_fitted_is_refused(self, view, labels, folds, protocol, message):
        speaker = collabgap.PROTOCOLS[protocol](saying([[0.5, 0.5]]))
        with pytest.raises(ValueError, match=message):
            collabgap.cross_fit_rounds(lambda *rows: speaker, [view], labels, 2, folds)


both_calibrators = pytest.mark.parametrize("kind", [calibrate.MLP, calibrate.Calibrator])


class TestArgumentsOfTheLoss:
    def test_missing_rows_are_left_out(self):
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
            (np.full((2, 100_000), 0.3), [0, 1], "row 0 of p"),
            ([[0.5, 0.5]], ["yes" * 1000], "y holds .* actions="),
            ([[0.5, 0.5]], [-1], "y holds -1"),
            ([[0.5, 0.5]], [[1]], "y has shape"),
        ],
    )
    def test_a_wrong_shape_or_label_is_refused_in_one_short_line(self, p, y, message):
        with pytest.raises(ValueError, match=message) as error:
            calibrate.calibration_loss(p, y)
        assert len(str(error.value)) < 200


class TestBothCalibrators:
    @both_calibrators
    def test_four_rows_move_the_forecast_toward_their_frequency(self, kind):
        p = kind().fit([[0.9, 0.1]] * 4, [0, 0, 0, 1]).predict([0.9, 0.1])
        assert 0.74 < p[0] < 0.89

    @both_calibrators
    def test_tensors_of_certain_forecasts_give_positive_probabilities(self, kind):
        onehot = torch.eye(3)[[0, 1, 0, 1]]
        p = kind().fit(onehot, torch.tensor([0, 1, 1, 1]), onehot).predict(onehot, onehot)
        assert p.shape == (4, 3)
        assert (p > 0).all()
        assert p.sum(1) == pytest.approx(1)

    @both_calibrators
    def test_a_missing_row_is_not_fitted_and_stays_missing(self, kind):
        p, prev, y = bayes_forecasts(50)
        p[0] = np.nan
        prev[1] = np.nan
        forecast = kind().fit(p, y, prev).predict(p, prev)
        assert np.isnan(forecast[:2]).all()
        assert forecast[2:] == pytest.approx(kind().fit(p[2:], y[2:], prev[2:]).predict(p[2:], prev[2:]))

    def test_the_error_shows_how_to_self_calibrate(self):
        speakers = [saying([[0.9, 0.1]] * 4)] * 2
        with pytest.raises(ValueError, match=r"lambda p, prev: calibrator.predict\(p\)"):
            collabgap.calibrate_rounds(speakers, [None], lambda p, prev: calibrate.MLP().fit(p, [0, 0, 0, 1]).predict)

    @both_calibrators
    def test_it_saves_and_loads(self, kind):
        p, prev, y = bayes_forecasts(50)
        fitted = kind(actions=list("abcd")).fit(p, y, prev)
        calibrate.save("c.json", [fitted])
        [loaded] = calibrate.load("c.json")
        assert isinstance(loaded, kind)
        assert loaded.uses_prev and loaded.actions == list("abcd")
        assert (loaded.predict(p, prev) == fitted.predict(p, prev)).all()
        with pytest.raises(ValueError, match="fitted with prev"):
            loaded.predict(p)

    @pytest.mark.parametrize(
        "old, new, message",
        [
            ('"format": 2', '"format": 3', "newer"),
            ('"shares"', '"parts"', "c.json is not a readable"),
            ('"mixture": [', '"mixture": [0, 1, 0], "unused": [', "c.json is not a readable"),
            ("}]}", "", "c.json is not a readable"),
        ],
    )
    def test_a_damaged_or_newer_file_is_named(self, old, new, message):
        calibrate.save("c.json", [calibrate.Calibrator().fit([[0.9, 0.1]], [0])])
        Path("c.json").write_text(Path("c.json").read_text().replace(old, new))
        with pytest.raises(calibrate.FileError, match=message):
            calibrate.load("c.json")

    def test_a_format_1_mlp_opens(self):
        weights = dict(centre=0, scale=1, w1=[[40], [0]], b1=[0], w2=[[math.log(3) / 20, 0]], b2=[0, 0])
        entry = dict(plain=True, seed=0, actions=None, uses_prev=False, weights=weights)
        Path("c.json").write_text(json.dumps({"format": 1, "calibrators": [entry]}))
        assert calibrate.load("c.json")[0].predict([0.5, 0.5]) == pytest.approx([0.75, 0.25])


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
        left = []
        for seed in range(5):
            p, _, y = bayes_forecasts(400, seed)
            favouring = p * [4, 1, 1, 1]
            favouring /= favouring.sum(1, keepdims=True)
            assert divergence(p, favouring) > 0.1
            left.append(divergence(p, calibrate.Calibrator().fit(favouring, y).predict(favouring)))
        assert np.mean(left) < 0.015

    def test_the_intercepts_undo_a_large_shift(self):
        rng = np.random.default_rng(0)
        z = rng.normal(0.5, 1.5, 5500)
        truth, report = (1 / (1 + np.exp(np.outer(logit, [1, -1]))) for logit in (z, 0.3 * z + 3))
        fitted = calibrate.Calibrator().fit(report[:500], rng.random(500) < truth[:500, 1])
        assert divergence(truth[500:], fitted.predict(report[500:])) < 0.005

    def test_the_other_forecasters_learn_what_the_map_cannot(self):
        p, _, y = bayes_forecasts(5000)
        swapped = p[:, [1, 0, 2, 3]]
        assert divergence(p, swapped) > 0.3
        assert divergence(p, calibrate.Calibrator().fit(swapped, y).predict(swapped)) < 0.03

    def test_a_mixture_of_all_three_saves_and_loads(self, monkeypatch):
        monkeypatch.setattr(calibrate, "_choose_mixture", lambda *arguments: np.array([0.2, 0.3, 0.5]))
        p, prev, y = bayes_forecasts(200)
        fitted = calibrate.Calibrator().fit(p, y, prev)
        calibrate.save("c.json", [fitted])
        assert calibrate.load("c.json")[0].predict(p, prev) == pytest.approx(fitted.predict(p, prev), abs=1e-12)

    def test_the_linear_model_finds_a_weighted_product_of_the_two_messages(self):
        both, first, y = bayes_forecasts(4000)
        second = both / first / (both / first).sum(1, keepdims=True)  # so the truth is the product of the two
        weights = calibrate._fit_linear(calibrate._Rows(second, y, first, np.arange(4000)), np.random.default_rng(0))
        assert (
            divergence(both, calibrate._linear_forecast(weights, second, first)) < 0.02 < divergence(both, second) / 5
        )

    def test_copies_of_a_question_are_not_mistaken_for_evidence(self):
        p, prev, y = bayes_forecasts(100)
        truth, new_prev, _ = bayes_forecasts(2000, seed=99)
        question = np.arange(100).repeat(20)
        copies = p[question], y[question], prev[question]
        grouped = calibrate.Calibrator().fit(*copies, groups=[f"q{number}" for number in question])
        ungrouped = calibrate.Calibrator().fit(*copies)
        assert divergence(truth, grouped.predict(truth, new_prev)) < 0.01
        assert divergence(truth, ungrouped.predict(truth, new_prev)) > 0.1
        with pytest.raises(ValueError, match="each of the 2000 rows"):
            calibrate.Calibrator().fit(*copies, groups=[1, 2])

    @pytest.mark.parametrize("model", [MultinomialNB, GaussianNB])
    def test_naive_bayes_is_calibrated_as_well_as_by_one_temperature(self, model):
        pixels, digits = load_digits(return_X_y=True)
        p = model().fit(pixels[::3], digits[::3]).predict_proba(pixels)

        def log_loss(forecast, rows):
            return collabgap.scores(forecast[rows] / forecast[rows].sum(1, keepdims=True), digits[rows])[
                "log_loss"
            ].mean()

        tempered = [p.clip(5e-324) ** power for power in np.geomspace(0.001, 1, 100)]
        best = min(tempered, key=lambda forecast: log_loss(forecast, np.s_[1::3]))
        calibrate.save("c.json", [calibrate.Calibrator().fit(p[1::3], digits[1::3])])
        calibrated = calibrate.load("c.json")[0].predict(p)
        assert log_loss(calibrated, np.s_[2::3]) < log_loss(best, np.s_[2::3]) + 0.005

    def test_reports_that_are_all_extreme_are_still_told_apart(self):
        p, _, y = bayes_forecasts(1000)
        extreme = np.exp(100 * np.log(p / p.max(1, keepdims=True)))
        extreme /= extreme.sum(1, keepdims=True)
        assert divergence(p, calibrate.Calibrator().fit(extreme, y).predict(extreme)) < 0.01

    def test_a_stored_calibrator_keeps_its_floor_of_1e_12(self):
        weights = dict(knobs=[[0, 0, math.log(1 / 12), 0, 0, 0, 0, 0]], shares=[1], centre=[0] * 6, scale=[1] * 6)
        weights |= dict(w1=[[0]] * 6, b1=[0], w2=[[0, 0]], b2=[0, 0])
        entry = dict(plain=False, seed=0, actions=None, uses_prev=False, weights=weights)
        Path("c.json").write_text(json.dumps({"format": 1, "calibrators": [entry]}))
        calibrate.save("again.json", calibrate.load("c.json"))
        assert calibrate.load("again.json")[0].predict([1, 1e-60]) == pytest.approx([10 / 11, 1 / 11])

    def test_a_format_1_calibrator_opens(self):
        weights = dict(knobs=[[0, 0, math.log(2), 0, 0, 0, 0, 0]], shares=[1], centre=[0] * 6, scale=[1] * 6)
        weights |= dict(w1=[[0]] * 6, b1=[0], w2=[[0, 0]], b2=[0, math.log(3)])
        entry = dict(plain=False, seed=0, actions=["a", "b"], uses_prev=False, weights=weights)
        Path("c.json").write_text(json.dumps({"format": 1, "calibrators": [entry]}))
        assert calibrate.load("c.json")[0].predict([0.75, 0.25]) == pytest.approx([9 / 12, 3 / 12])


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
