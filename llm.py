"""A chat model as an agent (§5.2, App. E.3), in the maze or in a task of your own.

The prompts (in our words), the speaker and the rare-action rule come from the paper. This module needs NumPy, requests
and two modules that are our own additions: llm_replies.py reads the replies, and llm_client.py calls the server.

    actions    the names of the possible answers. In the maze they are MOVES.
    view       what one agent knows of one world. In the maze it is a Situation.
    received   the partner's latest message: a forecast, or a whole reply under the protocol full. None in round 1.
    forecast   (n, actions): a distribution over the actions. A row is NaN where no reply was readable.
    draw       any JSON value, such as a number. The same prompt with another draw gets an independent reply.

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

from llm_client import CallLimit, ChatError, Client, Reply, resolve_url  # noqa: F401 (users import these from llm)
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
    moves: Sequence[str]  # the moves so far
    # Equal prompts with the same draw share a reply. Without a draw, equal prompts in a batch get independent replies.
    draw: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.grid, str) or not set(self.moves) <= set(MOVES):
            raise ChatError(
                f"{self!r:.90} is not a valid situation. Give the grid as a list of rows, "
                f"and the moves as a list of the words {', '.join(MOVES)}."
            )


def prompt(situation: Situation, protocol: str, received: Any = None, digits: int = 2) -> str:
    """Return the prompt: the agent's masked maze, the moves so far, the partner's latest message, and the question."""
    _check_protocol(protocol)
    if not isinstance(situation, Situation):
        raise ChatError(
            f"the view {situation!r:.60} is not a Situation. For a task of your own, give speaker() a prompt."
        )
    company = COMPANY
    if protocol == "solo":
        company = ""
    moves = Counter(situation.moves)
    return PROMPT.format(
        company=company,
        grid="\n".join(" ".join(row) for row in situation.grid),  # spaces make each cell a separate token
        moves=", ".join(situation.moves) or "none",
        row=1 + moves["down"] - moves["up"],
        column=1 + moves["right"] - moves["left"],
        heard=_message_in_words(protocol, received, digits),
        task=TASK.get(protocol, TASK["action"]),  # sampled and solo ask for one move too
    )


_maze_prompt = prompt  # speaker() has an argument of the same name


def _message_in_words(protocol: str, received: Any, digits: int) -> str:
    """Return the prompt's line about the partner's message."""
    if received is None:
        return ""
    if protocol == "full":
        if not isinstance(received, str):
            raise ChatError(f"the message {received!r:.60} is not a string. Under 'full', pass the partner's reply.")
        quoted = [f"> {line}" for line in received.splitlines()]
        return HEARD["full"].format("\n".join(quoted))
    if protocol == "action" and isinstance(received, str) and received in MOVES:
        return HEARD["action"].format(received)
    p = _array(received, "the message")
    if p.shape != (len(MOVES),) or p.dtype.kind not in "biuf" or np.isnan(p).any():
        raise ChatError(
            f"the message {received!r:.60} is not a forecast. Give a number for each of {', '.join(MOVES)}."
        )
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
    """Return one round's speaker for collabgap.converse.

    Give each round its number. The number is part of the cache key, so two rounds with the same prompt get independent
    replies. `digits` is the number of decimals of each probability in the maze prompt. If no reply is readable, the
    forecast is NaN and the conversation ends.

    For a task of your own, name its `actions` and give prompt(view, received), which returns the text to send for one
    world. `received` is None in round 1. Later it is a row of the partner's forecast, which is one-hot under "action",
    or it is the partner's reply under "full".
    """
    _check_speaker(protocol, samples, attempts, actions, prompt)
    read_forecast = read_move
    if protocol == "prob":
        read_forecast = read_probabilities
    if protocol != "sampled":
        samples = 1
    reader = json.dumps([protocol == "prob", sorted(actions)])  # part of the cache key of each parsed reply
    schema = None
    if structured:  # our addition: the server makes each reply follow a JSON schema
        schema = _schema(protocol, actions)
    repeats = _Repeats(client)

    def default_prompt(situation: Situation, received: Any) -> str:
        return _maze_prompt(situation, protocol, received, digits)

    def read(reply: str) -> tuple[dict[str, float] | None, str]:
        """Return the reply's probability for each action, by name, and the text that a partner may receive."""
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
        if prompt is None:  # Releases up to 3.0 stored a list. That is safe here: the maze's moves have one order.
            return reading, text
        return _unnamed_reading(reading, text or "", read_forecast, actions), text

    def speak(views: Sequence[Any], received: Any) -> tuple[np.ndarray, Any]:
        calls = _calls(prompt or default_prompt, views, received, samples)
        replies = client.map(ask, calls)
        repeats.check(limit=9)  # ten identical samples of one prompt make nine repeats

        readable: dict[int, list[Any]] = {call.world: [] for call in calls}
        responses: list[str | None] = [None] * len(views)
        for call, (p, text) in zip(calls, replies, strict=True):
            if p is not None:
                readable[call.world].append(p)
                responses[call.world] = text

        forecast = np.full((len(views), len(actions)), np.nan)
        for world, forecasts in readable.items():
            if forecasts:
                forecast[world] = np.mean(forecasts, axis=0)  # the mean of sampled one-hot moves is their frequency
            if np.isnan(forecast[world]).any():
                client.count("lost")

        if protocol == "full":
            return forecast, responses
        return forecast, forecast

    return speak


def rare_action_rule(p: np.ndarray, previous: Any = None) -> np.ndarray:
    """Apply App. E.3's baseline: a forecast whose mode is up or left becomes (0.5, 0.5, 0, 0)."""
    p = _array(p, "the forecast")
    if p.ndim > 2 or p.shape[-1:] != (len(MOVES),) or p.dtype.kind not in "biuf":
        raise ChatError(f"the forecast has shape {p.shape} and type {p.dtype}. Give rows with a number for each move.")
    mode = np.argmax(p, axis=-1)
    is_rare = (mode == MOVES.index("up")) | (mode == MOVES.index("left"))
    return np.where(is_rare[..., None], [0.5, 0.5, 0, 0], p)


# Our additions: the calls of one round, and the checks


class _Call(NamedTuple):
    world: int  # an index into the views
    prompt: str
    draw: Any
    sample: int


def _calls(prompt: Callable[[Any, Any], str], views: Sequence[Any], received: Any, samples: int) -> list[_Call]:
    """Return `samples` calls for each conversation, except those that have ended because a message is missing."""
    if isinstance(views, str):
        raise ChatError(f"the views are a single string, {views!r:.60}. Give a list with one view for each world.")
    if received is not None and len(received) != len(views):
        raise ChatError(f"{len(views)} views came with {len(received)} messages. Give one message for each view.")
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
            raise ChatError(f"prompt() returned {text!r:.60}, which is not a string. Make it return the text to send.")

        draw: Any = repeats[text]  # equal prompts are numbered, so that their replies are independent
        repeats[text] += 1
        if isinstance(view, Situation) and view.draw is not None:
            draw = view.draw
        # A prompt's samples go out together, so that a local server finds the prompt in its cache.
        calls += [_Call(world, text, draw, sample) for sample in range(samples)]
    return calls


class _Repeats:
    """Stops a run under "sampled" if the server repeats its long replies exactly, so samples are not independent."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._earlier_readings = client.usage["earlier_readings"]  # those of other speakers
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
        # A run that an earlier release finished must still replay.
        is_stored_run = self._client.usage["earlier_readings"] > self._earlier_readings
        if self._long_repeats >= limit and not self._some_differ and not is_stored_run:
            raise ChatError(
                "all samples of each prompt are identical, word for word, so their frequencies mean nothing. The "
                "server ignores the seed, or samples at a temperature of 0. Correct that, and then use another cache "
                "(--out), because this one holds the identical replies."
            )


def _is_missing(message: Any) -> bool:
    """Return whether the message is None, or is a forecast that holds a NaN."""
    if message is None:
        return True
    p = _array(message, "a message")
    return p.dtype.kind == "f" and bool(np.isnan(p).any())


def _array(x: Any, name: str) -> np.ndarray:
    if hasattr(x, "keys") or hasattr(x, "columns"):  # names would be ignored, so a wrong order would go unnoticed
        raise ChatError(f"{name} is a {type(x).__name__}. Give an array, with the actions in their order.")
    try:
        return np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:  # such as a tensor that is on a GPU, or needs gradients
        raise ChatError(f"NumPy cannot read {name} ({error}). Give a NumPy array or a list of numbers.") from None


def _unnamed_reading(
    stored: list[float], reply: str, read: Callable[..., np.ndarray | None], actions: Sequence[str]
) -> list[float] | None:
    """Return the forecast of a reply that a release up to 3.0 stored as a list, without the names of the actions.

    The stored list is kept, unless it seems to belong to other actions, or to the same actions in another order.
    """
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
        raise ChatError(f"{protocol!r} is not a protocol. Use one of {', '.join(_PROTOCOLS)}.")


def _check_speaker(protocol: str, samples: int, attempts: int, actions: Sequence[str], prompt: Any) -> None:
    """Refuse bad arguments before any call is paid for."""
    _check_protocol(protocol)
    _names(actions)  # this raises an error if two actions cannot be told apart
    if min(samples, attempts) < 1:
        raise ChatError(f"samples={samples} and attempts={attempts} would ask for no reply. Make both 1 or more.")
    if prompt is None and tuple(actions) != MOVES:
        raise ChatError(
            f"the maze prompt does not ask for the actions {list(actions)!r:.60}. "
            "For a task of your own, also give a prompt(view, received)."
        )
    if prompt is not None and not callable(prompt):
        raise ChatError(
            f"the prompt {prompt!r:.60} is not a function. Give prompt(view, received), which returns text."
        )


def _schema(protocol: str, actions: Sequence[str]) -> dict[str, Any]:
    """Return the JSON schema that makes a server give a readable reply."""
    fields: dict[str, Any] = {}
    if protocol == "full":
        fields["reasoning"] = {"type": "string"}
    if protocol == "prob":
        fields |= {action: {"type": "number"} for action in actions}
    else:
        fields["move"] = {"type": "string", "enum": list(actions)}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
