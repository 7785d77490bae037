"""The game (§2, §4): agents with private views talk in turns. This module needs only NumPy.

Everything works on a batch of n worlds at once. A heading with "Ours" marks what we added to the paper.

    world     one instance of the task, which fixes each agent's view and the correct action
    view      what one agent sees of each world. Only that agent's speaker reads the view.
    forecast  (n, actions): a distribution over the actions. The decision is its argmax.
    message   what the next speaker receives: the forecast, a one-hot action, a history or a text
    speaker   a function (view, received message) -> (forecast, message). Round 1 receives None.
    protocol  a function that wraps a speaker, and changes what the speaker sends
    report    a forecast as the speaker states it, which may be biased, rounded or calibrated
    retell    a function (forecast, received message) -> report, such as a bias. Its type is Retelling.
    repair    a Retelling that calibrates the reports
    label     the correct action, as the position of its column in the forecast
    missing   a row whose forecast is NaN, because a chat model's reply was unreadable
    u         the uniform forecast
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Speaker = Callable[[Any, Any], tuple[np.ndarray, Any]]
Retelling = Callable[[np.ndarray, Any], np.ndarray]


class Turn(NamedTuple):
    forecast: np.ndarray
    message: Any


# The conversation (§2)


def converse(speakers: Sequence[Speaker], views: Sequence[Any]) -> list[Turn]:
    """Run a conversation (§2). The agents take turns, and each speaker gets its view and the previous message."""
    turns = []
    received = None
    for k, speaker in enumerate(speakers):
        view = views[k % len(views)]
        turn = _turn(speaker, view, received)
        turns.append(turn)
        received = turn.message
    return turns


def _sending_probabilities(speaker: Speaker) -> Speaker:
    """Apply §2's probability protocol. This changes nothing, because a plain speaker already sends its forecast."""
    return speaker


def sending_actions(speaker: Speaker) -> Speaker:
    """Apply §2's action protocol: send only the decision, as a one-hot vector. A tie goes to the first action."""

    def speak(view: Any, received: Any) -> Turn:
        forecast, _ = _turn(speaker, view, received)
        p = _distributions(forecast)  # (n, actions)
        action = np.eye(p.shape[1])[p.argmax(1)]
        action[np.isnan(p).any(1)] = np.nan  # a missing row stays missing
        return Turn(p, action)

    return speak


def sending_history(speaker: Speaker) -> Speaker:
    """Make the speaker send a tuple of all the messages so far (App. C.1)."""

    def speak(view: Any, received: tuple[Any, ...] | None) -> Turn:
        forecast, message = _turn(speaker, view, received)
        history = received or ()
        return Turn(forecast, (*history, message))

    return speak


# Each key here is a value of train.py's --protocol flag.
PROTOCOLS: dict[str, Callable[[Speaker], Speaker]] = {
    "prob": _sending_probabilities,
    "action": sending_actions,
    "history": sending_history,
}


# Bias and its repair (§4)


def bias(confidence: float, anchoring: float = 0.0, clip: bool = True) -> Retelling:
    """Return §4's bias, raw = u + c (p − u) + λ (previous − u), where c is `confidence` and λ is `anchoring`.

    We reconstructed this formula from the paper's results. By default, negative values are clipped to 0 and the report
    is renormalised. The paper's theorems need clip=False.
    """
    if not 0 < confidence < np.inf or not np.isfinite(anchoring):
        raise ValueError(
            f"confidence {confidence} and anchoring {anchoring} do not define a valid bias. "
            "Use a finite confidence above 0 and a finite anchoring."
        )

    def biased(forecast: np.ndarray, received: Any) -> np.ndarray:
        p = _distributions(forecast)  # (n, actions)
        u = 1 / p.shape[1]
        raw = u + confidence * (p - u)
        if anchoring and received is not None:  # round 1 has no anchor
            # If the speaker received a history, the anchor is the latest message.
            previous = received[-1] if isinstance(received, tuple) else received
            raw += anchoring * (_shaped_like(p, previous, "the previous message") - u)
        if clip:
            raw = raw.clip(min=0)
            raw /= raw.sum(1, keepdims=True)
        return raw

    return biased


def reporting(speaker: Speaker, retell: Retelling) -> Speaker:
    """Return a speaker that uses retell(forecast, received) as both its forecast and its message.

    Pass a bias or a repair as `retell`. Apply any protocol afterwards, as in sending_actions(reporting(…)).
    """

    def speak(view: Any, received: Any) -> Turn:
        forecast = _sent_forecast(speaker, view, received)
        report = _except_on_missing_rows(retell, forecast, received)
        return Turn(report, report)

    return speak


def calibrate_rounds(
    speakers: Sequence[Speaker],
    views: Sequence[Any],
    fit: Callable[[np.ndarray, Any], Retelling],
    protocol: Callable[[Speaker], Speaker] = _sending_probabilities,
) -> list[Speaker]:
    """Give each round a repair (§4), fitted on conversations whose earlier rounds are already repaired.

    You supply fit(reports, received), which must know the labels of these views and return the repair:

        def fit(reports, received):  # conversation calibration
            return MLP().fit(reports, labels, received).predict

        def fit(reports, received):  # self-calibration
            mlp = MLP().fit(reports, labels)
            return lambda p, previous: mlp.predict(p)

    Missing rows reach fit() as NaN, so that rows and labels still match. Our calibrators leave those rows out.
    The given speakers must send probabilities. To make the repaired ones send actions, pass protocol=sending_actions.
    """
    repaired: list[Speaker] = []
    received = None
    for k, speaker in enumerate(speakers):
        view = views[k % len(views)]
        raw = _sent_forecast(speaker, view, received)  # 1. The speaker hears the calibrated message and reports.
        repair = fit(raw, received)  # 2. A repair is fitted on those reports.
        calibrated = _except_on_missing_rows(repair, raw, received)  # 3. The repair's output replaces the reports.
        received = _message(protocol, calibrated, view, received)  # 4. The next round hears that output.
        repaired.append(protocol(reporting(speaker, repair)))
    return repaired


# Training (§5.1)


def train_rounds(fit: Callable[[Any, Any], Speaker], views: Sequence[Any], rounds: int) -> list[Speaker]:
    """Train a fresh speaker for each round, on the messages that the previous round sends (§5.1).

    You supply fit(view, received), which must know the labels of these views and return a speaker with a new model.

    Each speaker sends messages about the same rows that it was trained on. This is safe for a model that does not
    memorise its rows, such as a small GPT trained on many rows. A model that does memorise them, such as a random
    forest, sends messages that are too good, so the next round learns to trust them blindly. For such a model, use
    cross_fit_rounds.
    """
    speakers: list[Speaker] = []
    received = None
    for k in range(rounds):
        view = views[k % len(views)]
        speaker = fit(view, received)
        speakers.append(speaker)
        if k + 1 < rounds:
            _, received = _turn(speaker, view, received)
    return speakers


# The exact Bayes agent (§2)

RESOLUTION = 1e-13  # the oracle treats numbers closer than this as equal, to allow for rounding errors
MAX_TABLE = 2**23  # the limit on worlds × actions. At this size, a conversation of 22 rounds takes about 2 GB.


def oracle(labels: np.ndarray, weights: np.ndarray | None = None) -> Speaker:
    """Return the Bayes agent for a finite table of worlds. The agent forecasts P(label | view, received message).

    `labels` holds each world's correct action (worlds,), or a distribution over the actions (worlds, actions).
    `weights` holds each world's probability, and need not sum to 1. Always call the speaker on the whole table.
    """
    chances = _label_table(labels)  # (worlds, actions): P(action | world)
    prior = _world_weights(weights, len(chances))  # (worlds,): P(world)
    mass = chances * prior[:, None]  # P(world, action)

    def speak(view: np.ndarray, received: Any) -> Turn:
        _check_same_rows("the labels and the view", mass, view)
        group = partition(view, *_messages(received))  # worlds that the speaker cannot tell apart
        joint = _sum_by(group, mass)  # (groups, actions): P(group, action)
        posterior = joint / joint.sum(1, keepdims=True)  # Bayes' rule: P(action | group)
        posterior = _with_exact_ties(posterior)  # this changes nothing but rounding errors
        forecast = posterior[group]  # (worlds, actions)
        return Turn(forecast, forecast)

    return speak


def partition(*tables: np.ndarray) -> np.ndarray:
    """Number the worlds from 0, so that two worlds share a number when their rows agree in every table."""
    tables = tuple(_array(table, "a table") for table in tables)
    _check_same_rows("the tables", *tables)
    worlds = len(tables[0])
    group = np.zeros(worlds, np.int64)
    for table in tables:
        for column in table.reshape(worlds, -1).T:
            rank, values = _ranks(column)
            group = group * len(values) + rank  # the column becomes one more digit of the number
            if group.max() > 2**62 // worlds:  # another digit could overflow
                group, _ = _ranks(group)
    group, _ = _ranks(group)
    return group


def _messages(received: Any) -> tuple[Any, ...]:
    """Return the received messages as a tuple, which is empty in round 1."""
    if received is None:
        return ()
    if isinstance(received, tuple):
        return received
    return (received,)


def _sum_by(group: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Sum the rows in each group. reduceat adds pairwise, so its error on a million rows stays within RESOLUTION."""
    sizes = np.bincount(group)
    starts = sizes.cumsum() - sizes
    return np.add.reduceat(rows[group.argsort(kind="stable")], starts)


def _with_exact_ties(x: np.ndarray) -> np.ndarray:
    """Make values identical if they differ only by rounding errors, so that those errors cannot break a tie."""
    rank, values = _ranks(x.ravel())
    return values[rank].reshape(x.shape)


def _ranks(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each entry's rank among the distinct values, counted from 0, and the distinct values in order."""
    if x.dtype == object:  # values of mixed types cannot be sorted, but their text can
        x = x.astype(str)
    values = np.unique(x)  # NaN comes last, as a value of its own
    if x.dtype.kind == "f":
        # We merge floats that are close together, because rounding them could separate two nearly equal values.
        is_repeat = np.diff(values, prepend=np.nan) <= RESOLUTION
        values = values[~is_repeat]
    return np.searchsorted(values, x, side="right") - 1, values


# Ours: cross-fitting


def cross_fit_rounds(
    fit: Callable[[Any, Any, Any], Speaker],
    views: Sequence[Any],
    labels: Any,
    rounds: int,
    folds: int = 5,
    *,
    groups: Any = None,
    rng: np.random.Generator | int | None = 0,
) -> list[Speaker]:
    """Train speakers as train_rounds does, for models that can memorise their training rows. This is our addition.

    fit(view, received, labels) must return a speaker, and is called up to folds + 1 times a round. Each round's speaker
    is fitted on all rows. But the next round trains on out-of-fold messages, which come from models that did not see
    those rows, so these messages are no better than messages about new rows.

    Each view must support view[rows], as arrays and tensors do, and each message must be a NumPy array.
    Rows that share an id in `groups`, such as the steps of one maze, stay in one fold.
    """
    labels = _array(labels, "the labels")
    fold = _folds(views, labels, folds, groups, rng)  # (n,): each row's fold
    few = np.arange(len(labels))[:100]
    speakers: list[Speaker] = []
    samples = []  # for each round: a few rows of its inputs, and its forecast for them
    received = None
    for k in range(rounds):
        view = views[k % len(views)]
        sent = None
        if k + 1 < rounds:
            sent = _out_of_fold_messages(fit, view, received, labels, fold)
        speakers.append(fit(view, received, labels))  # this fit comes last, in case fit() reuses one model
        inputs = view[few], _take(received, few)
        samples.append((inputs, _turn(speakers[k], *inputs).forecast))
        received = sent
    for speaker, (inputs, forecast) in zip(speakers, samples, strict=True):
        _check_unchanged(speaker, inputs, forecast)
    return speakers


def _check_unchanged(speaker: Speaker, inputs: tuple[Any, Any], forecast: np.ndarray) -> None:
    """Raise an error if a speaker's forecast has changed, as happens when fit() reuses one model for two rounds."""
    now, _ = _turn(speaker, *inputs)
    again, _ = _turn(speaker, *inputs)
    is_random = not np.allclose(now, again, equal_nan=True)
    if not is_random and not np.allclose(now, forecast, equal_nan=True):
        raise ValueError(
            "fitting a later round changed an earlier round's speaker. Have fit() make a new model each time."
        )


def _out_of_fold_messages(
    fit: Callable[[Any, Any, Any], Speaker], view: Any, received: Any, labels: np.ndarray, fold: np.ndarray
) -> np.ndarray:
    """Return each row's message, as sent by a speaker that was fitted on the other folds."""
    messages = []
    for number in range(fold.max() + 1):
        seen = np.flatnonzero(fold != number)
        unseen = np.flatnonzero(fold == number)
        speaker = fit(view[seen], _take(received, seen), labels[seen])
        forecast, message = _turn(speaker, view[unseen], _take(received, unseen))
        if not isinstance(message, np.ndarray):
            raise ValueError(
                f"the message is a {type(message).__name__}, which cross-fitting cannot split into rows. "
                "Make the speaker send a NumPy array with one row for each row of the view."
            )
        _check_every_action_has_a_column(forecast, labels)
        messages.append(message)
    rows_as_joined = fold.argsort(kind="stable")  # fold 0's rows, then fold 1's, and so on
    return np.concatenate(messages)[rows_as_joined.argsort()]  # back in the rows' own order


def _folds(views: Sequence[Any], labels: np.ndarray, folds: int, groups: Any, rng: Any) -> np.ndarray:
    """Return each row's fold. Whole groups are assigned at random, and by default each row is its own group."""
    for view in views:
        if hasattr(view, "columns") or not hasattr(view, "shape"):
            raise ValueError(
                f"a view is a {type(view).__name__}, so view[rows] cannot select its rows. "
                "Give np.array(view) or frame[columns].to_numpy()."
            )
    if groups is None:
        groups = np.arange(len(labels))
    _check_same_rows("the views, labels and groups", *views, labels, groups)
    group = _group_numbers(groups)
    count = group.max() + 1
    if folds not in range(2, count + 1):
        raise ValueError(
            f"folds={folds} is out of range for {count} groups of rows. "
            "Use at least 2 folds, and no more folds than there are groups."
        )
    return np.random.default_rng(rng).permutation(count)[group] % folds


def _take(message: np.ndarray | None, rows: np.ndarray) -> np.ndarray | None:
    return None if message is None else message[rows]


def _check_every_action_has_a_column(forecast: np.ndarray, labels: np.ndarray) -> None:
    """Catch a classifier that drops the column of an action it never saw, because the later columns would shift."""
    columns = np.shape(forecast)[-1]
    actions = len(np.unique(labels))
    if labels.ndim == 1 and columns < actions:
        raise ValueError(
            f"one fold's speaker forecasts only {columns} of the {actions} actions. "
            "Give every action a column, even if the action is absent from the training rows."
        )


# Ours: scores and intervals, and one more distortion


def scores(forecast: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Return each example's accuracy, squared loss (summed over the actions) and log loss (in nats).

    A missing row gets the worst scores: an accuracy of 0, a squared loss of 2 and a log loss of 27.6.
    The log loss is NaN for a row with negative numbers, which bias(clip=False) can produce.
    """
    p = _distributions(forecast)
    y = _positions(labels, p.shape[1])
    _check_same_rows("the forecast and the labels", p, y)
    p_correct = p[np.arange(len(p)), y]
    accuracy = (p.argmax(1) == y).astype(float)
    squared_loss = (p**2).sum(1) - 2 * p_correct + 1  # ‖p − onehot(y)‖²
    log_loss = -np.log(p_correct.clip(1e-12, 1))
    log_loss[(p < -1e-6).any(1)] = np.nan

    missing = np.isnan(p).any(1)
    accuracy[missing] = 0
    squared_loss[missing] = 2
    log_loss[missing] = -np.log(1e-12)
    return {"accuracy": accuracy, "squared_loss": squared_loss, "log_loss": log_loss}


def interval(
    values: np.ndarray, rng: np.random.Generator | int | None = 0, groups: np.ndarray | None = None
) -> tuple[float, float]:
    """Return a 90% bootstrap interval for the mean. Values that share an id in `groups` need not be independent."""
    values = _numbers(values, "the values")
    if values.ndim != 1 or not len(values):
        raise ValueError(f"the values have shape {values.shape}. Give one number for each row.")
    if np.asarray(rng).shape == values.shape:
        raise ValueError(
            "rng has an entry for each value. If these entries are group ids, pass them as groups= instead."
        )
    if groups is not None:
        _check_same_rows("the values and the groups", values, groups)
        # Each of the G groups becomes one value, mean + G / n · Σ (value − mean). The new values are independent.
        pull = np.bincount(_group_numbers(groups), values - values.mean())
        if len(pull) == 1:  # one group says nothing about the spread
            return -np.inf, np.inf
        values = values.mean() + pull * len(pull) / len(values)
    n = len(values)
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) > 2000:  # with so many values, the normal approximation agrees and is much cheaper
        margin = 1.645 * values.std() / n**0.5
        return float(values.mean() - margin), float(values.mean() + margin)
    resamples = np.random.default_rng(rng).multinomial(n, counts / n, 2000)  # how often each value is drawn
    low, high = np.quantile(resamples @ distinct / n, [0.05, 0.95])
    return float(low), float(high)


def rounding(decimals: int) -> Retelling:
    """Return a distortion that rounds forecasts, so it cannot be inverted. A row of all zeros becomes uniform."""

    def rounded(forecast: np.ndarray, received: Any) -> np.ndarray:
        p = _distributions(forecast).round(decimals)
        p[~p.any(1)] = 1
        return p / p.sum(1, keepdims=True)

    return rounded


# Helpers. Most of them check an argument, and raise an error that says what to give instead.


def _turn(speaker: Speaker, view: Any, received: Any) -> Turn:
    """Call the speaker and check that it returns a pair. A bare forecast of two rows would also unpack as a pair."""
    said: Any = speaker(view, received)
    is_pair = isinstance(said, tuple | list) and len(said) == 2
    if not is_pair or (isinstance(said, list) and np.ndim(said[0]) != 2):
        raise ValueError(
            f"a speaker returned a {type(said).__name__} that is not a (forecast, message) pair. "
            "To send the forecast p as the message, return (p, p)."
        )
    return Turn(*said)


def _message(protocol: Callable[[Speaker], Speaker], forecast: np.ndarray, view: Any, received: Any) -> Any:
    """Return the message that the protocol would send for this forecast, without running the speaker again."""
    speaker = protocol(lambda view, received: Turn(forecast, forecast))
    return _turn(speaker, view, received).message


def _array(x: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:  # such as a tensor that is on a GPU, or needs gradients
        raise ValueError(f"NumPy cannot read {name} ({error}). Give values that np.asarray() accepts.") from None


def _numbers(x: Any, name: str) -> np.ndarray:
    array = _array(x, name)
    try:
        return array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a value in {name} is not a number ({error}). Give only numbers.") from None


def _distributions(x: Any, name: str = "the forecast") -> np.ndarray:
    if hasattr(x, "keys") or hasattr(x, "columns"):  # we ignore names, so a wrong column order would go unnoticed
        raise ValueError(
            f"a {type(x).__name__} was given as {name}, but the names in it would be ignored. "
            "Give an array, such as frame[columns].to_numpy()."
        )
    p = _numbers(x, name)
    if p.ndim != 2 or p.shape[1] < 2:
        raise ValueError(f"{name} has shape {p.shape}. Give the shape (rows, actions), with two or more actions.")
    bad = np.abs(p.sum(1) - 1) > 0.1 + 1e-6  # this allows for rounded reports, and for missing rows
    if bad.any():
        raise ValueError(f"row {bad.argmax()} of {name} has sum {p[bad][0].sum():g}. Give probabilities that sum to 1.")
    return p


def _shaped_like(p: np.ndarray, x: Any, name: str) -> np.ndarray:
    """Return x as distributions with the shape of p. NumPy could broadcast another shape into a wrong result."""
    q = _distributions(x, name)
    if q.shape != p.shape:
        raise ValueError(f"{name} has shape {q.shape}. Give it the shape of the forecast, which is {p.shape}.")
    return q


def _sent_forecast(speaker: Speaker, view: Any, received: Any) -> np.ndarray:
    """Return the speaker's forecast, after checking that the speaker also sends the forecast as its message."""
    forecast, message = _turn(speaker, view, received)
    p = _distributions(forecast)
    is_uncertain = ((p > 0) & (p < 1)).any()  # a copy of a one-hot forecast could be the action protocol's message
    if message is forecast or (is_uncertain and np.array_equal(message, p, equal_nan=True)):
        return p
    raise ValueError(
        "the speaker's message is not its forecast. Make the speaker return (p, p), and apply any protocol afterwards, "
        "as in sending_actions(reporting(…)) or calibrate_rounds(…, protocol=sending_actions)."
    )


def _except_on_missing_rows(transform: Retelling, p: np.ndarray, received: Any) -> np.ndarray:
    """Return transform(p, received). The transform sees a missing row as uniform, and the row stays missing."""
    missing = np.isnan(p).any(1, keepdims=True)
    u = 1 / p.shape[1]
    if missing.any() and not isinstance(received, tuple) and np.shape(received) == p.shape:
        received = np.where(missing, u, received)
    report = transform(np.where(missing, u, p), received)
    return np.where(missing, np.nan, _shaped_like(p, report, "the report"))


def _positions(labels: Any, actions: int) -> np.ndarray:
    y = _array(labels, "the labels")
    if y.ndim != 1:
        raise ValueError(f"the labels have shape {y.shape}. Give one label for each row.")
    for label in dict.fromkeys(y.tolist()):
        if label not in range(actions):
            raise ValueError(
                f"label {label!r:.40} is not an action. "
                "A label is the position of a column, so number the actions 0, 1, 2 and so on."
            )
    return y.astype(int)


def _label_table(labels: Any) -> np.ndarray:
    """Return each world's distribution over the actions, with shape (worlds, actions)."""
    shape = _array(labels, "the labels").shape
    if len(shape) == 2:
        _check_table_size(*shape)
        table = _distributions(labels, "the table of labels")
        if not table.min() >= 0:
            raise ValueError(f"the labels hold {table.min()}. Give each world a distribution over the actions.")
        return table
    y = _positions(labels, MAX_TABLE)
    actions = max(2, y.max() + 1)
    _check_table_size(len(y), actions)
    return y[:, None] == np.arange(actions)


def _check_table_size(worlds: int, actions: int) -> None:
    if worlds * actions > MAX_TABLE:
        raise ValueError(
            f"a table of {worlds:,} worlds × {actions} actions is too large. Keep the product within {MAX_TABLE:,}."
        )


def _world_weights(weights: Any, worlds: int) -> np.ndarray:
    if weights is None:
        return np.ones(worlds)
    weights = _numbers(weights, "the weights")
    if weights.shape != (worlds,) or not (np.isfinite(weights) & (weights > 0)).all():
        raise ValueError(
            f"the weights are not one finite positive number for each of the {worlds} worlds. "
            "Give each world such a weight, and leave out impossible worlds."
        )
    return weights


def _group_numbers(groups: Any) -> np.ndarray:
    """Return each row's group, numbered from 0."""
    missing = np.isin(_array(groups, "the groups").astype(str), ["", "None", "nan", "NaT", "<NA>"])
    if missing.any():
        raise ValueError(
            f"row {missing.nonzero()[0][0]} has no id in `groups`. Give the row an id, such as an unused number."
        )
    return partition(groups)


def _check_same_rows(what: str, *tables: Any) -> None:
    shapes = [tuple(np.shape(table)) for table in tables]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(f"{what} have the shapes {shapes[:8]}. Give each of them the same rows.")
