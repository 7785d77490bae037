"""A chat model as an agent (§5.2, App. E.3), in the maze or in a task of your own.

From the paper: the prompts (in our words), the speaker and the rare-action rule. Needs NumPy, requests and its two
neighbours, which are ours: llm_replies.py reads the replies, and llm_client.py asks the server.

    actions    the names of the possible answers. In the maze they are MOVES.
    view       what one agent knows of one world. In the maze it is a Situation.
    received   the partner's latest message: a forecast, or under full its reply. None in round 1.
    forecast   (n, actions): a distribution over the actions. A row is NaN where no reply was readable.
    draw       any JSON value that tells apart independent replies to one prompt

The protocol says what the model is asked for, and what its partner receives:

    action     one move                       that move
    prob       probabilities (verbalized)     those probabilities
    sampled    one move, `samples` times      each move's frequency
    full       its reasoning and one move     the whole response
    solo       one move, seeing every cell    (there is no partner)
"""

from __future__ import annotations

import json
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from llm_client import CallLimit, ChatError, Client, Reply, resolve_url  # noqa: F401 (llm offers them all)
from llm_replies import MOVES, _names, answer, read_move, read_probabilities

_PROTOCOLS = ("action", "prob", "sampled", "full", "solo")


# The maze prompts (App. E.3)

PROMPT = """\
Help a walker through a maze, from @ at the top left to * at the bottom right.
In the map, . is an open cell and # is a wall. There is one direct route, and one wrong move loses.
{company}
{grid}

Moves so far: {moves}
The walker is in row {row}, column {column}, counted from 1 at the top left.
{heard}
{task}"""
COMPANY = "Cells marked ? are hidden from you. A partner sees them, and you take turns to settle the next move.\n"
HEARD = {
    "action": "Your partner proposes: {}\n",
    "prob": "Your partner's probabilities: {}\n",
    "full": "Your partner wrote:\n{}\n",
}
TASK = {
    "action": 'Which move is next: down, right, up or left? End your reply with "Move:" and that one word.',
    "prob": "How likely is each move to be the right one? End your reply with four probabilities that sum to 1, "
    'in the form "down: p, right: p, up: p, left: p".',
    "full": "Write out your reasoning: your partner will read all of it. "
    'Then end your reply with "Move:" and one word: down, right, up or left.',
}


@dataclass(frozen=True)
class Situation:
    """One agent's view of one step in a maze."""

    grid: Sequence[str]  # rows of @ * . # ?
    moves: Sequence[str]  # so far
    draw: Any = None  # equal prompts with one draw share a reply. Without it, those of a batch are independent.

    def __post_init__(self) -> None:
        if isinstance(self.grid, str) or not set(self.moves) <= set(MOVES):
            raise ChatError(f"{self!r:.90} is no situation: give a list of rows, and moves among {', '.join(MOVES)}")


def prompt(situation: Situation, protocol: str, received: Any = None, digits: int = 2) -> str:
    """The agent's masked maze, the moves so far, the partner's latest message, and the question."""
    _check_protocol(protocol)
    if not isinstance(situation, Situation):
        raise ChatError(f"the view {situation!r:.60} is no Situation: for a task of your own, give speaker() a prompt")
    company = COMPANY
    if protocol == "solo":
        company = ""
    moves = Counter(situation.moves)
    return PROMPT.format(
        company=company,
        grid="\n".join(" ".join(row) for row in situation.grid),  # spaces keep each cell its own token
        moves=", ".join(situation.moves) or "none",
        row=1 + moves["down"] - moves["up"],
        column=1 + moves["right"] - moves["left"],
        heard=_message_in_words(protocol, received, digits),
        task=TASK.get(protocol, TASK["action"]),  # sampled and solo ask for one move too
    )


_maze_prompt = prompt  # speaker() has an argument of the same name


def _message_in_words(protocol: str, received: Any, digits: int) -> str:
    """The prompt's line about the partner's message."""
    if received is None:
        return ""
    if protocol == "full":
        if not isinstance(received, str):
            raise ChatError(f"the message {received!r:.60} is no text: under 'full', pass the partner's reply")
        quoted = [f"> {line}" for line in received.splitlines()]
        return HEARD["full"].format("\n".join(quoted))
    if protocol == "action" and isinstance(received, str) and received in MOVES:
        return HEARD["action"].format(received)
    p = _array(received, "the message")
    if p.shape != (len(MOVES),) or p.dtype.kind not in "biuf" or np.isnan(p).any():
        raise ChatError(f"the message {received!r:.60} is no forecast: give a number for each of {', '.join(MOVES)}")
    if protocol == "action":
        return HEARD["action"].format(MOVES[p.argmax()])
    pairs = [f"{move}: {p[i]:.{digits}f}" for i, move in enumerate(MOVES)]
    return HEARD["prob"].format(", ".join(pairs))


# The speaker (§5.2)


def speaker(
    client: Client,
    protocol: str,
    round: int = 1,
    *,
    samples: int = 10,
    attempts: int = 5,
    digits: int = 2,
    structured: bool = False,
    actions: Sequence[str] = MOVES,
    prompt: Callable[[Any, Any], str] | None = None,
) -> Callable[[Sequence[Any], Any], tuple[np.ndarray, Any]]:
    """One round's speaker for collabgap.converse. With no readable reply the forecast is NaN and the conversation ends.

    Give each round its number: it is part of the cache's key, so that two rounds with one prompt get two replies.
    `digits` are the decimals of a probability in the maze prompt.

    For a task of your own, name its `actions` and give prompt(view, received), the text to send for one world.
    There, `received` is None in round 1, the partner's reply under "full", and otherwise a row of its forecast,
    which is one-hot under "action".
    """
    _check_speaker(protocol, samples, attempts, actions, prompt)
    read_forecast = read_move
    if protocol == "prob":
        read_forecast = read_probabilities
    if protocol != "sampled":
        samples = 1
    reader = json.dumps([protocol == "prob", sorted(actions)])  # the cache keeps each reader's readings apart
    schema = None
    if structured:  # ours: the server holds its replies to JSON
        schema = _schema(protocol, actions)
    repeats = _Repeats(client)

    def default_prompt(situation: Situation, received: Any) -> str:
        return _maze_prompt(situation, protocol, received, digits)

    def read(reply: str) -> tuple[dict[str, float] | None, str]:
        """The reply's probability for each action's name, and the text that a partner may hear."""
        forecast = read_forecast(reply, actions)
        if forecast is None:
            return None, answer(reply)
        return dict(zip(actions, forecast.tolist(), strict=True)), answer(reply)

    def ask(call: _Call) -> tuple[list[float] | None, str | None]:
        """Ask until a reply is readable, up to `attempts` times."""
        draw = [call.draw, round, call.sample]
        reading, text = client._first_readable(call.prompt, draw, schema, attempts, read, reader)
        if reading is None:
            return None, None
        repeats.add(call, text or "")
        if isinstance(reading, dict):
            return [reading[action] for action in actions], text
        if prompt is None:  # a list, as releases up to 3.0 stored it. The maze's moves have only one order.
            return reading, text
        return _unnamed_reading(reading, text or "", read_forecast, actions), text

    def speak(views: Sequence[Any], received: Any) -> tuple[np.ndarray, Any]:
        calls = _calls(prompt or default_prompt, views, received, samples)
        replies = client.map(ask, calls)
        repeats.check(limit=9)  # that is ten equal samples of one prompt

        readable: dict[int, list[Any]] = {call.world: [] for call in calls}
        responses: list[str | None] = [None] * len(views)
        for call, (p, text) in zip(calls, replies, strict=True):
            if p is not None:
                readable[call.world].append(p)
                responses[call.world] = text

        forecast = np.full((len(views), len(actions)), np.nan)
        for world, forecasts in readable.items():
            if forecasts:
                forecast[world] = np.mean(forecasts, axis=0)  # sampled: the mean of one-hot moves is their frequency
            if np.isnan(forecast[world]).any():
                client.count("lost")

        if protocol == "full":
            return forecast, responses
        return forecast, forecast

    return speak


def rare_action_rule(p: np.ndarray, previous: Any = None) -> np.ndarray:
    """App. E.3's baseline: a forecast whose mode is up or left becomes (0.5, 0.5, 0, 0)."""
    p = _array(p, "the forecast")
    if p.ndim > 2 or p.shape[-1:] != (len(MOVES),) or p.dtype.kind not in "biuf":
        raise ChatError(f"the forecast has shape {p.shape}. Give rows with a number for each of {', '.join(MOVES)}.")
    mode = np.argmax(p, axis=-1)
    is_rare = (mode == MOVES.index("up")) | (mode == MOVES.index("left"))
    return np.where(is_rare[..., None], [0.5, 0.5, 0, 0], p)


# Ours: the calls of one round, and the checks


class _Call(NamedTuple):
    world: int  # its index among the views
    prompt: str
    draw: Any
    sample: int


def _calls(prompt: Callable[[Any, Any], str], views: Sequence[Any], received: Any, samples: int) -> list[_Call]:
    """`samples` calls for each conversation that is still going. One whose last message is missing has ended."""
    if isinstance(views, str):
        raise ChatError(f"the views are the one string {views!r:.60}: give a list, with a view for each world")
    if received is not None and len(received) != len(views):
        raise ChatError(f"{len(views)} views came with {len(received)} messages: give one message for each view")
    calls = []
    repeats: Counter[str] = Counter()
    for world, view in enumerate(views):
        if received is None:  # round 1
            text = prompt(view, None)
        elif _is_missing(received[world]):
            continue
        else:
            text = prompt(view, received[world])
        if not isinstance(text, str):
            raise ChatError(f"prompt() returned {text!r:.60}: return the text to send")

        draw: Any = repeats[text]  # equal prompts are numbered, so that their replies are independent
        repeats[text] += 1
        if isinstance(view, Situation) and view.draw is not None:
            draw = view.draw
        # A prompt's samples go out together, so that a local server finds the prompt in its cache.
        calls += [_Call(world, text, draw, sample) for sample in range(samples)]
    return calls


class _Repeats:
    """Stops a run under "sampled" if the samples are not independent: the server repeats every long reply exactly."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._first: dict[str, tuple[int, str]] = {}  # the number and the text of each conversation's first sample
        self._long_repeats = 0
        self._some_differ = False
        self._lock = threading.Lock()

    def add(self, call: _Call, reply: str) -> None:
        conversation = json.dumps([call.prompt, call.draw])
        with self._lock:
            first_sample, first_reply = self._first.setdefault(conversation, (call.sample, reply))
            self._some_differ |= reply != first_reply
            self._long_repeats += call.sample != first_sample and len(reply) >= 100  # short replies often agree
        self.check(limit=50)

    def check(self, limit: int) -> None:
        is_stored_run = self._client.usage["earlier_readings"] > 0  # it must replay as its release played it
        if self._long_repeats >= limit and not self._some_differ and not is_stored_run:
            raise ChatError(
                "all samples of each prompt are identical, word for word, so their frequencies mean nothing. The "
                "server ignores the seed, or samples at a temperature of 0. Correct that, and then use another cache "
                "(--out), because this one holds the identical replies."
            )


def _is_missing(message: Any) -> bool:
    """No text, or a forecast of NaN."""
    if message is None:
        return True
    p = _array(message, "a message")
    return p.dtype.kind == "f" and bool(np.isnan(p).any())


def _array(x: Any, name: str) -> np.ndarray:
    if hasattr(x, "keys") or hasattr(x, "columns"):  # nothing here reads names, so their order would decide silently
        raise ChatError(f"{name} is a {type(x).__name__}. Give an array, with the actions in their order.")
    try:
        return np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:  # such as a tensor that is on a GPU, or needs gradients
        raise ChatError(f"NumPy cannot read {name}: {error}") from None


def _unnamed_reading(
    stored: list[float], reply: str, read: Callable[..., np.ndarray | None], actions: Sequence[str]
) -> list[float] | None:
    """Releases up to 3.0 stored a reading without its actions' names. It holds, unless those actions were others."""
    today = read(reply, actions)
    if today is None:
        return stored if len(stored) == len(actions) else None
    if len(stored) != len(actions):
        return today.tolist()
    is_reordered = np.allclose(np.sort(today), np.sort(stored)) and not np.allclose(today, stored)
    if not is_reordered:
        return stored
    # Either the actions had another order, or that release took an earlier statement of the reply.
    for word in re.finditer(r"[\w.%]+", reply):
        said = read(reply[max(word.end() - 500, 0) : word.end()], actions)  # as if the reply ended here
        if said is not None and np.allclose(said, stored):
            return stored
    return today.tolist()


def _check_protocol(protocol: str) -> None:
    if protocol not in _PROTOCOLS:
        raise ChatError(f"{protocol!r} is no protocol: use one of {', '.join(_PROTOCOLS)}")


def _check_speaker(protocol: str, samples: int, attempts: int, actions: Sequence[str], prompt: Any) -> None:
    """Refuse bad arguments before any call is paid for."""
    _check_protocol(protocol)
    _names(actions)  # raises if they cannot be told apart
    if min(samples, attempts) < 1:
        raise ChatError(f"samples={samples} and attempts={attempts} ask for no reply: make both 1 or more")
    if prompt is None and tuple(actions) != MOVES:
        raise ChatError(f"the maze prompt does not ask for {list(actions)!r:.60}: give a prompt(view, received) too")
    if prompt is not None and not callable(prompt):
        raise ChatError(f"the prompt {prompt!r:.60} is no function: give prompt(view, received), which returns text")


def _schema(protocol: str, actions: Sequence[str]) -> dict[str, Any]:
    """The JSON schema that holds a server to a readable reply."""
    fields: dict[str, Any] = {}
    if protocol == "full":
        fields["reasoning"] = {"type": "string"}
    if protocol == "prob":
        fields |= {action: {"type": "number"} for action in actions}
    else:
        fields["move"] = {"type": "string", "enum": list(actions)}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
