"""A chat model as an agent (§5.2, App. E.3), in the maze or in a task of your own.

From the paper: the prompts, the speaker, the rare-action rule and the reading of replies. Ours: the client, which
works with any server that has OpenAI's chat-completions route. Needs NumPy and requests alone.

    actions    the names of the possible answers. In the maze they are MOVES.
    view       what one agent knows of one world. In the maze it is a Situation.
    forecast   (n, actions): a distribution over the actions. A row is NaN where no reply was readable.
    protocol   what is sent on: action, prob (verbalized), sampled, full (the whole response), or solo (nothing)
    draw       any JSON value that tells apart independent replies to one prompt
    statement  a part of a reply that gives an answer: "Move: down", or "down: 0.7, right: 0.3"
"""

from __future__ import annotations

import email.utils
import functools
import hashlib
import itertools
import json
import logging
import math
import os
import queue
import random
import re
import shutil
import sqlite3
import threading
import time
import unicodedata
import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np
import requests

MOVES = ("down", "right", "up", "left")
_PROTOCOLS = ("action", "prob", "sampled", "full", "solo")


class ChatError(ValueError):
    """Bad input, or a server that fails. Every reply so far is in the cache."""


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
    grid: Sequence[str]  # rows of @ * . # ?
    moves: Sequence[str]
    draw: Any = 0


def prompt(situation: Situation, protocol: str, received: Any = None, digits: int = 2) -> str:
    """The agent's masked maze, the moves so far, the partner's latest message, and the question."""
    _check_protocol(protocol)
    if not isinstance(situation, Situation):
        raise ChatError(f"the view {situation!r:.60} is no Situation: for a task of your own, give speaker() a prompt")
    moves = Counter(situation.moves)
    return PROMPT.format(
        company="" if protocol == "solo" else COMPANY,
        grid="\n".join(" ".join(row) for row in situation.grid),  # spaces keep each cell its own token
        moves=", ".join(situation.moves) or "none",
        row=1 + moves["down"] - moves["up"],
        column=1 + moves["right"] - moves["left"],
        heard=_message_in_words(protocol, received, digits),
        task=TASK.get(protocol, TASK["action"]),
    )


def _message_in_words(protocol: str, received: Any, digits: int) -> str:
    if received is None:
        return ""
    if protocol == "full":
        if not isinstance(received, str):
            raise ChatError(f"the message {received!r:.60} is no text: under 'full', pass the partner's reply")
        return HEARD["full"].format("\n".join(f"> {line}" for line in received.splitlines()))
    if protocol == "action" and isinstance(received, str) and received in MOVES:
        return HEARD["action"].format(received)
    p = np.asarray(received)
    if p.shape != (len(MOVES),) or p.dtype.kind not in "biuf" or np.isnan(p).any():
        raise ChatError(f"the message {received!r:.60} is no forecast: give a number for each of {', '.join(MOVES)}")
    if protocol == "action":
        return HEARD["action"].format(MOVES[p.argmax()])
    return HEARD["prob"].format(", ".join(f"{move}: {p[i]:.{digits}f}" for i, move in enumerate(MOVES)))


def _check_protocol(protocol: str) -> None:
    if protocol not in _PROTOCOLS:
        raise ChatError(f"{protocol!r} is no protocol: use one of {', '.join(_PROTOCOLS)}")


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

    For a task of your own, name its `actions` and give prompt(view, received), the text to send for one world.
    There, `received` is None in round 1, the partner's reply under "full", and otherwise a row of its forecast.
    """
    _check_speaker(protocol, samples, attempts, actions, prompt)
    write = prompt or _maze_prompt(protocol, digits)
    read = read_probabilities if protocol == "prob" else read_move
    schema = _schema(protocol, actions) if structured else None
    if protocol != "sampled":
        samples = 1

    def ask(job: tuple[str, list[Any]]) -> tuple[np.ndarray, str | None]:
        """One readable reply, as a forecast and as text."""
        text, draw = job
        for attempt in range(attempts):
            reply = client.ask(text, [*draw, attempt], schema)
            if reply.rejected:
                break
            forecast = read(reply.text, actions)
            if forecast is not None:
                return forecast, answer(reply.text)
            client.count("unreadable")
        return np.full(len(actions), np.nan), None

    def speak(views: Sequence[Any], received: Any) -> tuple[np.ndarray, Any]:
        prompts = _prompts(write, views, received)  # for each conversation that is still going
        jobs = [(text, [draw, round, sample]) for text, draw in prompts.values() for sample in range(samples)]
        replies = iter(client.map(ask, jobs))

        forecast = np.full((len(views), len(actions)), np.nan)
        responses: list[str | None] = [None] * len(views)
        for i in prompts:
            forecasts, texts = zip(*[next(replies) for _ in range(samples)], strict=True)
            forecast[i] = np.mean(forecasts, axis=0)  # sampled: the mean of one-hot actions is their frequency
            responses[i] = texts[0]
            client.count("lost", int(None in texts))
        if protocol == "full":
            return forecast, responses
        return forecast, forecast

    return speak


def rare_action_rule(p: np.ndarray, previous: Any = None) -> np.ndarray:
    """App. E.3's baseline: a forecast whose mode is up or left becomes (0.5, 0.5, 0, 0)."""
    is_rare = p.argmax(1) >= MOVES.index("up")
    return np.where(is_rare[:, None], [0.5, 0.5, 0, 0], p)


def _maze_prompt(protocol: str, digits: int) -> Callable[[Any, Any], str]:
    return lambda situation, received: prompt(situation, protocol, received, digits)


def _prompts(write: Callable[[Any, Any], str], views: Sequence[Any], received: Any) -> dict[int, tuple[str, Any]]:
    """Each conversation's prompt and draw, by its index. One whose last message was unreadable has ended."""
    if isinstance(views, str):
        raise ChatError(f"the views are the one string {views!r:.60}: give a list, with a view for each world")
    if received is not None and len(received) != len(views):
        raise ChatError(f"{len(views)} views came with {len(received)} messages: give one message for each view")
    prompts = {}
    repeats: Counter[str] = Counter()
    for i, view in enumerate(views):
        if received is None:
            text = write(view, None)
        elif _is_lost(received[i]):
            continue
        else:
            text = write(view, received[i])
        if not isinstance(text, str):
            raise ChatError(f"prompt() returned {text!r:.60}: return the text to send")
        # A Situation names its draw. Other views with equal prompts are numbered, so their replies are independent.
        draw = view.draw if isinstance(view, Situation) else repeats[text]
        repeats[text] += 1
        prompts[i] = (text, draw)
    return prompts


def _is_lost(message: Any) -> bool:
    """No text, or a forecast of NaN."""
    numbers = np.asarray(message)
    return message is None or (numbers.dtype.kind == "f" and bool(np.isnan(numbers).any()))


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


def _check_speaker(protocol: str, samples: int, attempts: int, actions: Sequence[str], prompt: Any) -> None:
    """Refuse bad arguments before any call is paid for."""
    _check_protocol(protocol)
    _names(actions)
    if min(samples, attempts) < 1:
        raise ChatError(f"samples={samples} and attempts={attempts} ask for no reply: make both 1 or more")
    if prompt is None and tuple(actions) != MOVES:
        raise ChatError(f"the maze prompt does not ask for {list(actions)!r:.60}: give a prompt(view, received) too")
    if prompt is not None and not callable(prompt):
        raise ChatError(f"the prompt {prompt!r:.60} is no function: give prompt(view, received), which returns text")


# Reading replies: remove the reasoning, remove the markup, and read the last statement of the kind that was asked for.
# If that is unclear, or something after it disagrees, the result is None and the model is asked again.


def answer(reply: str) -> str:
    """A reply without its inline reasoning, of which the opening or the closing mark may be missing."""
    after_reasoning = re.split(_REASONING_CLOSES, reply)[-1]
    return re.split(_REASONING_OPENS, after_reasoning)[0].strip()


def read_move(reply: str, actions: Sequence[str] = MOVES) -> np.ndarray | None:
    """The action that the reply settles on, one-hot: "Move: down", "Answer: B", or the same in other words."""
    names = _names(actions)
    text = re.sub(_ANSWER_BOX, ": answer: ", answer(reply))
    if "a" in names:
        text = re.sub(_ARTICLE, "an ", text)
    text = _plain(text)
    statement = _last_choice(text, names)
    if statement is None:
        return None
    choice = names.index(statement["action"])
    rest = _numbered(text[statement.start("action") :], names)
    if re.search(_SECOND_THOUGHTS, rest) or _favours_another(rest, choice):
        return None
    return np.eye(len(names))[choice]


def read_probabilities(reply: str, actions: Sequence[str] = MOVES) -> np.ndarray | None:
    """The reply's last probabilities: by name, as in "down: 0.7, right: 0.3", or as a vector in the actions' order."""
    names = _names(actions)
    text = _plain(answer(reply))
    statement = _last_probabilities(text, names)
    if len(statement.values) < 2 or _is_borrowed(text, statement.start, names):
        return None
    if _has_rival(text, statement, names) and not _is_announced(text, statement.start):
        return None
    rest = _numbered(text[statement.end :], names)
    if re.search(_SECOND_THOUGHTS, rest) or _holds_a_number(rest):
        return None

    p = np.array([statement.values.get(name, 0.0) for name in names])
    total = sum(statement.values.values())
    error = min(abs(total - 1), abs(total / 100 - 1))  # percentages may lack their sign
    slack = 0.1 if len(statement.values) == len(names) else 0.011  # leave out an action only if nothing is left for it
    if round(error, 9) <= slack and p.min() >= 0:
        return p / p.sum()
    return None


# ======================================================================================================================
# The paper ends here. Ours: how the readers find their way in loosely written text, and then the HTTP client.
# ======================================================================================================================

# Reasoning and markup. To keep reading linear in time, no pattern may scan the same long stretch from many starts.

_REASONING = r"(?:seed:)?(?:think|thinking|thoughts?|reasoning|scratchpad)"
_REASONING_OPENS = rf"(?i)[<\[◁]{_REASONING}[>\]▷]|<\|begin_of_thought\|>|<\|channel\|?>(?:analysis|thought)"
_REASONING_CLOSES = (
    rf"(?i)[<\[◁]/{_REASONING}[>\]▷]|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>|<channel\|>|assistantfinal"
)
_ANSWER_BOX = r"(?i)\\boxed|<answer>|<move>|<\|begin_of_box\|>"
_ARTICLE = r"\ba (?!(?:is|or|and|because)\b)(?=\w)"  # as in "a good fit", where "a" is no action

_PUNCTUATION = str.maketrans("“”‘’。、−⁄", "\"\"''.,-/")
_SPACING = [(r"[^\S\n]+", " "), (r" ?\n\s*", "\n")]  # single spaces, and no empty lines
_MARKUP = [  # (pattern, replacement), applied in this order
    *_SPACING,
    (r'", ?"', "\n"),  # each field of a JSON object gets its own line
    (r'\b(?:wrote|writes|said|says|message)[:,]?\s?(?:"[^"]*"|(?:> .*\n?)+)', "\n"),  # what someone else said
    (r"~~[^~]*~~", ""),  # struck out
    (r"(?m)^#+ (.*)|^\*\*([a-z' ]+)\*\*$", r"\1\2:"),  # a heading introduces what follows, as a colon does
    (r"\\[dt]?frac\{([\d.]+)\}\{([\d.]+)\}", r"\1/\2"),
    (r"\\approx", "="),
    (r"\\(?:begin|end)\{\w+\*?\}|\\\\|<br ?/?>", "\n"),
    (r"\\[a-z]+|\\[()\[\],;!]|[{}]", " "),  # the rest of LaTeX
    (r"</?[a-z_]+>|<\|\w+\|>|_", " "),  # tags
    (r"""[*`"$&\\]|(?<!\w)'|'(?!\w)""", ""),  # emphasis and quotation marks, but not apostrophes
    *_SPACING,
    (r":\n", ": "),  # what a colon introduces belongs to its sentence
    (r"(?m)^> .*\n(?=.)", ""),  # quoted lines, but for a last one: some models set off their own answer in that way
]


def _plain(text: str) -> str:
    """Lower-case text with no markup and no quotations."""
    text = unicodedata.normalize("NFKC", text)  # full-width marks become ordinary ones
    text = text.translate(_PUNCTUATION).lower()
    for pattern, replacement in _MARKUP:
        text = re.sub(pattern, replacement, text)
    return text.strip()


_plain_name = functools.lru_cache(4096)(_plain)  # every reply needs the same few


def _names(actions: Sequence[str]) -> tuple[str, ...]:
    """The actions as they look in plain text."""
    if isinstance(actions, str) or len(actions) < 2 or not all(isinstance(action, str) for action in actions):
        raise ChatError(f"the actions are {actions!r:.60}: give a list of two or more strings")
    names = tuple(_plain_name(action) for action in actions)
    if "" in names or len(set(names)) < len(names):
        raise ChatError(f"the actions {list(actions)!r:.60} differ only in case or markup: give them clearer names")
    return names


def _action(names: tuple[str, ...]) -> str:
    """A pattern for any one action. The longest name wins, so that "no, never" is not read as "no"."""
    longest_first = sorted(names, key=len, reverse=True)
    either = "|".join(re.escape(name) for name in longest_first)
    word_starts = r"(?<![\w'])(?<!\d\.)(?<!-(?=\d))"  # "d" is not in "I'd", and "2" is not in "0.2" or "-2"
    word_ends = r"(?![\w+#]|['.-]\w|,\d\d\d)"  # "c" is not in "c++", and "1" is not in "1.5" or "1,000"
    return rf"{word_starts}(?P<action>(?>{either})){word_ends}"


def _numbered(text: str, names: tuple[str, ...]) -> str:
    """Plain text with $0, $1, ... for the actions, so that an action called "wait" is not taken for the word."""
    text = re.sub(r"\b(?:top|bottom)[ -](?:left|right)\b|\bthe right (?=move|way|choice|answer)", "", text)  # no moves
    return re.sub(_action(names), lambda found: f"${names.index(found['action'])}", text)


def _last(pattern: str, text: str) -> re.Match[str] | None:
    matches = list(re.finditer(pattern, text))
    return matches[-1] if matches else None


# Does the model stand by a statement? The words before it and after it tell.

_PARTNER = r"(?:partner|teammate|colleague|other agent|their)"
_UNLESS_OWN_VIEW = r"(?!.*\b(?:my (?!partner)|mine\b|(?:i|we)\b[^,]*$))"
_BORROWED = [  # ways to lead in to a statement that is not the model's answer
    rf"^\W*(?:according to )?(?:my |the |your )?{_PARTNER}{_UNLESS_OWN_VIEW}",  # "My partner's view:"
    rf"{_PARTNER}{_UNLESS_OWN_VIEW}[^,:]*$",  # "unlike my partner's"
    r"\b(?:said|says|wrote|had|gave|proposed|suggested|was|were|not)\W*$",
    r"^\W*(?:if(?! we trust)|unless|otherwise|suppose|alternatively|for example|after that|from there|once there)\b",
    r"^\W*(?:my )?(?:previous|earlier|initial|original|prior)|\bwhether\b",
]
_ANNOUNCED = (  # ways to lead in to a statement that replaces an earlier one
    r"^[^a-z>]*$|\b(?:so|thus|therefore|hence|no|wait|actually|reflection|mine|my (?!partner)|answer|estimate)\b"
    r"|\b(?:final|updat|revis|correct|combin|averag|blend|balanc|adjust|normali|overall|assign|given|based|consider)"
    r"|(?<!'s )\b(?:probabilities|distribution)(?: are| is)?\W*$"
)
_SECOND_THOUGHTS = (  # after a statement
    r"\b(?:wait|actually|sorry|oops|nope|hmm+|correction|mistake|meant|scratch|ignore|disregard|reconsider|retract|swap"
    r"|reflection|second thoughts?|take that back|never mind|instead(?! of)|(?:cannot|can't) tell|let me (?!know)\w+"
    r"|(?:that|this)(?: cell| one)?(?:'s| is| was) (?:a wall|blocked|wrong|incorrect|not))\b|\bno[,.!]"
    r"|\b(?:move|answer|final) ?:(?!\W{0,8}\$)"  # a later answer that is no action
    rf"|^(?:\$\d+)?[ ,(]*(?:(?:if|unless|or|is what)\b|{_PARTNER}\))"  # the statement's own sentence qualifies it
)


def _lead_in(text: str, start: int) -> str:
    """The part of its sentence that stands before a statement."""
    before = text[max(0, start - 300) : start]
    return re.split(r"\n|[.!?]\)? ", before)[-1]


def _is_borrowed(text: str, start: int, names: tuple[str, ...]) -> bool:
    """Is the statement that starts here someone else's, an example, a supposition or an earlier thought?"""
    lead_in = _numbered(_lead_in(text, start), names)
    lead_in = re.split(r"\b(?:(?<!if )so|therefore|thus|hence|but)\b", lead_in)[-1]  # these start a new thought
    return any(re.search(pattern, lead_in) for pattern in _BORROWED)


def _is_announced(text: str, start: int) -> bool:
    """A draft gives way to a bare statement or to "Final: ...", but not to "For comparison: ..."."""
    return bool(re.search(_ANNOUNCED, _lead_in(text, start)))


# Statements of one action

_LABEL = (  # "Move:" or "Final answer:" at the start of a clause
    r"(?:^|(?<=[\n.!?,;:(]))[^\w\n.!?,;:(>]*"
    r"(?P<label>(?:(?:so|my|the|final|best|correct|corrected|revised|updated) ){0,4}(?:move|answer) ?[:=])"
)
_IN_PROSE = (  # "the best move is", "next move:", "I choose"
    r"(?P<label>(?:\b(?:and|my|the|final|best|correct|next|safe|safest|only)|>) (?:move|step|answer|choice|option)"
    r" ?(?:[:=]|is\b|(?:would|should|must) be\b)|\bi (?:choose|pick)\b)"
)
# The action must end its phrase: "Right now I cannot tell" only starts with an action's name.
_PHRASE_ENDS = r"(?! ?(?!because|since|as |into|toward|to \(|to row|one (?:cell|step))[\w?/])"
_CLAUSE_ENDS = r"[\n.!?,;]|\b(?:so|but|because|since|while|whereas|therefore)\b"

_NEGATION = r"(?:\b(?:not|cannot|never|avoids?|than|instead of)|n't)\b"
_OBSTACLE = r"\b(?:walls?|blocked|hidden|unknown|off|outside|dead|wrong|incorrect|false|worse|worst|less|unlikely)\b"
_NO_CHOICE = (  # what may not stand before a label
    r"(?:n't|\bnot) (?:think|believe|sure|say|know) (?:that )?(?:the )?\Z"  # "I don't think the best move is up"
    r"|- move: \w+\n- \Z"  # the item before, in a list of options
)
_REASONS_START = r"\b(?:explanation|reason|reasoning|rationale|justification) ?:"
_CHOOSING = r"\b(?:go|choose|pick|take|prefer|best|better|correct|should|must|answer|move)\b"


def _last_choice(text: str, names: tuple[str, ...]) -> re.Match[str] | None:
    """The action after the last "Move:". Failing that, one stated in prose, or one that is alone on the last line."""
    action = re.compile(rf"\W{{0,8}}?(?:option |go )?{_action(names)}{_PHRASE_ENDS}")
    for pattern in _LABEL, _IN_PROSE:
        labels = list(re.finditer(pattern, text))
        statements = [action.match(text, label.end()) for label in labels]
        if not labels or statements[-1] is None:
            continue
        start = labels[-1].start("label")
        has_rival = len({statement["action"] for statement in statements if statement}) > 1
        if _is_borrowed(text, start, names) or (has_rival and not _is_announced(text, start)):
            continue
        if not re.search(_NO_CHOICE, text[max(0, start - 100) : start]):
            return statements[-1]

    alone = re.search(rf"(?m)^[(\[]?{_action(names)}[^\w?]{{0,8}}\Z", text)
    if alone and re.search(rf"(?:^|\n|: ){_action(names)}\n\Z", text[: alone.start()]):
        return None  # it only ends a list of actions
    return alone


def _favours_another(rest: str, choice: int) -> bool:
    """After its choice, a reply may name other actions only to rule them out, or to describe them among its reasons."""
    among_reasons = False
    for i, clause in enumerate(re.split(_CLAUSE_ENDS, rest)):
        if re.search(_REASONS_START, clause):
            among_reasons = True
        named = {int(index) for index in re.findall(r"\$(\d+)", clause)}
        if _rules_out(clause):
            is_about_another = i == 0 and len(named) > 1  # "Move: down (right is a wall)"
            if choice in named and not is_about_another:
                return True
        elif named - {choice} and (not among_reasons or re.search(_CHOOSING, clause)):
            return True
    return False


def _rules_out(clause: str) -> bool:
    """True of "is blocked" and of "is not open", but false of "is not blocked"."""
    clause = re.sub(rf"{_NEGATION} (?:\w+ ){{0,2}}{_OBSTACLE}", "", clause)
    return bool(re.search(f"{_NEGATION}|{_OBSTACLE}", clause))


# Statements of probabilities

_NUMBER = r"(?>-?(?:\d+(?:\.\d+)?|\.\d+)(?:e-?\d+)?(?: ?/ ?[1-9]\d*)?(?: ?%)?)"  # 0.7, .7, 7e-1, 7/10, 70%
_EQUALS = r" ?(?:[)\]]|\([^()\n]{1,40}\))? ?(?:[:=|(≈→–—]|->|- |is )[ ≈~]*"  # down: 1, P(down) = 1, down (70%)
_NOT_SHARED = r"(?<![a-z]/)(?<![a-z] or )(?<![a-z] and )"  # "up or left: 0.1" is not the probability of left
_SPACE_ALONE = r" (?=(?>\d*\.\d+%?|\d+%)(?! (?!and )\w))"  # down 0.7, but not "down 1 cell" or "a 70% chance"
_RUNS_ON = r"[^\w\n.,;(]*(?:to )?\.?\d|,\d++(?! ?:)"  # into another number: 0.6-0.7, 0.5 × 0.8, or 0,7
_NO_ESTIMATE = (  # numbers that may follow a statement without disagreeing with it
    r"\$\d+"  # an action
    r"|(?<![\d.%])(?:[\d.%]+ ?\+ ?)+[\d.%]+|(?:to|=|sum:|total:) ?1(?:\.0+|00%)?"  # a check of the sum
    r"|(?:row|column|col) \d+|\(\d, ?\d\)"  # a place in the maze
    r"|^ ?\([\d.]+%\)|< ?0\.0\d+"  # the last value again as a percentage, or next to nothing
)


@dataclass(frozen=True)
class _Probabilities:
    values: dict[str, float]  # by the action's name
    start: int = -1  # where the statement stands in the text
    end: int = -1


def _last_probabilities(text: str, names: tuple[str, ...]) -> _Probabilities:
    return max(_last_named(text, names), _last_vector(text, names), key=lambda statement: statement.end)


def _has_rival(text: str, statement: _Probabilities, names: tuple[str, ...]) -> bool:
    """Did the model give other probabilities of its own before?"""
    earlier = _last_probabilities(text[: statement.start], names)
    differs = len(earlier.values) > 1 and not earlier.values.items() <= statement.values.items()
    return differs and not _is_borrowed(text, earlier.start, names)


def _last_named(text: str, names: tuple[str, ...]) -> _Probabilities:
    """The last list of named probabilities. Earlier lists complete it, while they are its own and agree with it."""
    lists = _named_lists(text, names)
    if not lists:
        return _Probabilities({})
    statement = lists[0]
    for earlier in lists[1 : 2 * len(names)]:
        if len(statement.values) == len(names) or _is_borrowed(text, statement.start, names):
            break
        if any(statement.values.get(name, value) != value for name, value in earlier.values.items()):
            break
        statement = _Probabilities(earlier.values | statement.values, earlier.start, statement.end)
    return statement


def _named_lists(text: str, names: tuple[str, ...]) -> list[_Probabilities]:
    """The lists such as "down: 0.7, right: 0.3", the last one first. A word or a repeated action ends a list."""
    pair = (
        rf"{_NOT_SHARED}(?:\bp ?\( ?)?{_action(names)}(?:{_EQUALS}|{_SPACE_ALONE})(?P<number>{_NUMBER})(?!{_RUNS_ON})"
    )
    lists: list[_Probabilities] = []
    for found in reversed(list(re.finditer(pair, text))):
        values = {found["action"]: _value(found["number"])}
        is_adjacent = lists and re.fullmatch(r"\W*+(?:and )?", text[found.end() : lists[-1].start])
        if is_adjacent and found["action"] not in lists[-1].values:
            lists[-1] = _Probabilities(values | lists[-1].values, found.start(), lists[-1].end)
        else:
            lists.append(_Probabilities(values, found.start(), found.end()))
    return lists


def _last_vector(text: str, names: tuple[str, ...]) -> _Probabilities:
    """The last vector such as [0.7, 0.3, 0, 0]. It has no values if the reply may mean another order."""
    found = _last(rf"[\[(]\s?({_NUMBER}(?: ?,\s?{_NUMBER}){{{len(names) - 1}}})\s?[\])]", text)
    if found is None:
        return _Probabilities({})
    if _gives_another_order(_numbered(text, names), len(names)):
        return _Probabilities({}, found.start(), found.end())
    values = [_value(number) for number in found[1].split(",")]
    return _Probabilities(dict(zip(names, values, strict=True)), found.start(), found.end())


def _gives_another_order(numbered: str, n: int) -> bool:
    """Does the text list all n actions in an order of its own, or n other words in brackets, as in (U, D, L, R)?"""
    for listed in re.findall(r"\$\d+(?:(?:[^\w$\n.]|\b(?:and|then|p)\b){1,8}\$\d+)+", numbered):
        order = [int(index) for index in re.findall(r"\d+", listed)]
        if len(set(order)) == len(order) == n and order != sorted(order):
            return True
    return bool(re.search(rf"[\[(][a-z]+(?:[,/] ?[a-z]+){{{n - 1}}}[\])]", numbered))


def _value(number: str) -> float:
    numerator, _, denominator = number.rstrip("% ").partition("/")
    value = float(numerator) / float(denominator or 1)
    return value / 100 if "%" in number else value


def _holds_a_number(rest: str) -> bool:
    """A number after the last statement may be a later answer, in a form that was not recognised."""
    return bool(re.search(r"\d", re.sub(_NO_ESTIMATE, "", rest)))


# ======================================================================================================================
# Ours: the HTTP client. Three rules decide what it does when a call fails.
#   1. A rate limit is a pace: all workers slow down together, and go on.
#   2. Only a real completion is kept. An outage is retried, and then stops the run with the server's own reason.
#   3. A refused setting is left out if it has its default value, and stops the run if the user chose it.
# ======================================================================================================================

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_DEFAULTS = {"temperature": 1.0, "reasoning_effort": "low"}
_LONGEST_WAIT = 120  # seconds. A limit for each minute has lifted by then.
_MOST_REJECTIONS = 20  # in a row. So many are not the fault of single prompts.
_GO_ON = "and run again to go on from here"


class CallLimit(ChatError):
    """max_calls requests have been sent."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int = 0
    retries: int = 0
    truncated: bool = False  # it ran out of tokens, so its text is no answer, and is read as empty
    rejected: str = ""  # the server's reason, if it will not take this one prompt: too long, or filtered


class Client:
    """Asks one model on one server: concurrently, with retries, and never twice for the same prompt and draw.

    `system` is a system message to send before every prompt.
    `usage` counts calls (cached or not), sent requests, tokens, retries, and truncated and rejected calls.
    `rejections` counts the server's reasons for the rejected ones.
    `dropped` names the settings that the server does not take. There, max_tokens means that it was renamed.
    """

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        *,
        api_key: str | None = None,
        cache: str | Path = ":memory:",
        temperature: float = 1.0,
        reasoning_effort: str | None = "low",
        max_tokens: int = 2048,
        workers: int = 16,
        timeout: float = 300,
        retries: int = 5,
        max_calls: int | None = None,
        system: str | None = None,
    ) -> None:
        if workers < 1 or not timeout > 0:
            raise ChatError(f"workers={workers} and timeout={timeout} allow no call: make both positive")
        self.base_url = resolve_url(base_url)
        self._key = _resolve_key(api_key)
        self._system = system
        self._workers = workers
        self._timeout = timeout
        self._retries = retries
        self._max_calls = max_calls
        self._settings = {"model": model, "temperature": float(temperature), "max_tokens": max_tokens}
        if reasoning_effort:
            self._settings["reasoning_effort"] = reasoning_effort

        self._cache = _Cache(cache)
        # What a server takes depends on the other settings: reasoning rules out a temperature.
        self._endpoint = json.dumps([self.base_url, self._settings], sort_keys=True)
        self.dropped = self._cache.dropped(self._endpoint)
        self.usage: Counter[str] = Counter()
        self.rejections: Counter[str] = Counter()
        self._latest_rejections: list[str] = []  # the reasons since the last completion
        self._accepted: set[str] = set()  # the fields of the requests that the server has answered

        self._lock = threading.RLock()
        self._call_locks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._stop = threading.Event()
        self._pace = _Pace(self._stop)
        self._session = requests.Session()
        self._session.mount(self.base_url, requests.adapters.HTTPAdapter(pool_maxsize=workers))
        self._session.auth = self._authorise

    def close(self) -> None:
        self._session.close()
        self._cache.close()

    def count(self, name: str, n: int = 1) -> None:
        with self._lock:
            self.usage[name] += n

    def map(self, work: Callable[[Any], _T], jobs: Sequence[Any]) -> list[_T]:
        """work(job) on the workers. After an error or one Ctrl-C, the replies in flight are awaited and kept."""
        results = _in_parallel(work, jobs, self._workers, self._stop)
        if self.usage["rejected"] == self.usage["calls"]:
            self._check_rejections(limit=1)
        return results

    def ask(self, prompt: str, draw: Any = 0, schema: dict[str, Any] | None = None) -> Reply:
        """The reply to one prompt: from the cache, or else from the server."""
        body = self._body(prompt, schema)
        key = _cache_key(self.base_url, body, draw)
        body["seed"] = int(key[:7], 16)
        with self._lock:
            call_lock = self._call_locks.setdefault(key, threading.Lock())
        with call_lock:  # of two workers with the same call, the second finds it in the cache
            reply = self._fetch(key, body)
        self._record(reply)
        if reply.truncated:
            return replace(reply, text="")
        return reply

    def _fetch(self, key: str, body: dict[str, Any]) -> Reply:
        cached = self._cache.get(key)
        if cached and (_is_completion(cached) or (cached.rejected and self._max_calls == 0)):
            return cached
        if cached and re.search(_ABOUT_THE_PROMPT, cached.rejected):
            # A rejection cost nothing, and its cause may have been mended. It stands if the server cannot be asked.
            try:
                reply = self._call(body, patience=0)
            except ChatError:
                return cached
        else:
            reply = self._call(body, self._retries)
        self._cache.put(key, reply)
        return reply

    def _call(self, body: dict[str, Any], patience: int) -> Reply:
        """The retry loop: send until there is a reply. `patience` is the number of outages to sit through."""
        retries = 0
        outages = 0
        refused: dict[str, Any] = {}  # the last request that was refused
        suspects: set[str] = set()  # settings left out on trial, after refusals that named none
        while True:
            sent_at = self._pace.wait_for_turn()
            request = _without(body, self.dropped | suspects)
            response = self._post(request)
            outcome = _sort(response)

            if outcome is _Outcome.COMPLETION:
                self._pace.speed_up()
                self._note_accepted(request, refused)
                return self._reply(response, retries)
            if outcome is _Outcome.OUT_OF_TOKENS:
                return Reply("", retries=retries, truncated=True)
            if outcome is _Outcome.BAD_PROMPT:
                return Reply("", retries=retries, rejected=self._reason(response))
            if outcome is _Outcome.BAD_REQUEST:
                refused = request
                suspects |= self._find_refused_setting(request, response)
                continue

            if outcome is _Outcome.RATE_LIMIT and self._pace.limited_for() < _LONGEST_WAIT:
                self._pace.slow_down(sent_at, _demanded_wait(response))
            elif outcome is _Outcome.OUTAGE and outages < self._patience(response, patience):
                self._stop.wait(_demanded_wait(response) or _back_off(outages))
                outages += 1
            else:
                raise self._error(response)
            retries += 1

    def _patience(self, response: _Response, patience: int) -> int:
        """A server that has never been reached is probably not there: say so within seconds."""
        if response.status == _NO_RESPONSE and not self._accepted:
            return min(patience, 2)
        return patience

    def _find_refused_setting(self, request: dict[str, Any], response: _Response) -> set[str]:
        """Drop the setting that a refusal names. If it names none, return the next one to leave out on trial."""
        setting = _named_setting(request, response)
        reason = self._reason(response)
        optional = _optional(request)
        can_rename = setting == "max_tokens" and not re.search(_TOO_LARGE, response.text)
        if setting is not None:
            if setting not in optional and not can_rename:
                raise ChatError(f"{self.base_url} refuses {_flag(setting, request)} ({reason}): change that setting")
            self._drop(setting, reason)
            return set()
        # A setting that the server has accepted is not the cause. Trying the others is free while it refuses.
        untried = [name for name in optional if name not in self._accepted]
        if untried:
            return {untried[0]}
        chosen = [_flag(name, request) for name in (*_DEFAULTS, "response_format") if name in request.keys() - optional]
        advice = " or change ".join(["put that right", *chosen])
        raise ChatError(f"{self.base_url} refuses the request ({reason}): {advice}, {_GO_ON}")

    def _note_accepted(self, request: dict[str, Any], refused: dict[str, Any]) -> None:
        """If this request lacks just one setting of a refused one, that setting was the cause."""
        left_out = refused.keys() - request.keys()
        if len(left_out) == 1 and not left_out & self._accepted:
            self._drop(left_out.pop(), "it answers only without it")
        self._accepted = self._accepted | request.keys()

    def _drop(self, setting: str, reason: str) -> None:
        with self._lock:
            if setting in self.dropped:
                return
            self.dropped = self.dropped | {setting}  # a new set, since other workers are reading the old one
        self._cache.drop(self._endpoint, setting)
        remedy = "Sending it as max_completion_tokens" if setting == "max_tokens" else "Going on without it"
        _log.warning("The server does not take %s (%s). %s.", setting, reason, remedy)

    def _record(self, reply: Reply) -> None:
        with self._lock:
            self.usage.update(calls=1, tokens=reply.tokens, retries=reply.retries)
            self.usage.update(truncated=int(reply.truncated), rejected=int(bool(reply.rejected)))
            if reply.rejected:
                self.rejections[reply.rejected] += 1
                self._latest_rejections.append(reply.rejected)
            else:
                self._latest_rejections.clear()
            self._check_rejections(_MOST_REJECTIONS)

    def _check_rejections(self, limit: int) -> None:
        if len(self._latest_rejections) >= limit:
            reason = self._latest_rejections[-1]
            raise ChatError(f"the server rejects every prompt ({reason}): check the model and its settings")

    # One request

    def _body(self, prompt: str, schema: dict[str, Any] | None) -> dict[str, Any]:
        messages = [{"role": "user", "content": prompt}]
        if self._system:
            messages.insert(0, {"role": "system", "content": self._system})
        body = self._settings | {"messages": messages}
        if schema:
            json_schema = {"name": "reply", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return body

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        headers = {
            "Authorization": self._key and f"Bearer {self._key}",
            "OpenAI-Organization": os.environ.get("OPENAI_ORG_ID", "").strip(),
            "OpenAI-Project": os.environ.get("OPENAI_PROJECT_ID", "").strip(),
        }
        request.headers.update({name: value for name, value in headers.items() if value})
        return request

    def _post(self, request: dict[str, Any]) -> _Response:
        with self._lock:
            if self._max_calls is not None and self.usage["sent"] >= self._max_calls:
                raise CallLimit(f"stopped at the limit of {self._max_calls} calls: run again to go on from here")
            self.usage["sent"] += 1
        responses: queue.SimpleQueue[_Response] = queue.SimpleQueue()

        def post() -> None:
            url = f"{self.base_url}/chat/completions"
            try:
                raw = self._session.post(url, json=request, timeout=(5, 2 * self._timeout), allow_redirects=False)
                responses.put(_parse(raw))
            except Exception as error:
                responses.put(_Response(_NO_RESPONSE, {}, [type(error).__name__]))  # its text could quote a header

        # requests times each read, so a server that trickles bytes never trips it. Waiting from outside does.
        threading.Thread(target=post, daemon=True).start()
        try:
            return responses.get(timeout=self._timeout)
        except queue.Empty:
            return _Response(_NO_RESPONSE, {}, [f"no reply within {self._timeout:g} s"])

    # What the user is shown

    def _reply(self, response: _Response, retries: int) -> Reply:
        assert response.reply is not None
        # Only a long piece counts here: a local server's placeholder key, such as "1", must not garble the reply.
        piece = 12 if len(self._key) >= 12 else max(len(self._key), 8)
        return replace(response.reply, text=_redact(response.reply.text, self._key, piece), retries=retries)

    def _reason(self, response: _Response) -> str:
        """The server's own words, on one short line and with no part of the key."""
        words = _redact(response.text, self._key, piece=4).split()
        line = "".join(filter(str.isprintable, " ".join(words)))[:300] or "no reason given"
        if response.status == _NO_RESPONSE:
            return line
        return f"HTTP {response.status}: {line}"

    def _error(self, response: _Response) -> ChatError:
        """What stopped the run, and the way out."""
        url = self.base_url
        reason = self._reason(response)
        if _is_out_of_credit(response):
            return ChatError(f"the account's quota is used up ({reason}): add credit, {_GO_ON}")
        if response.status == 401:
            problem = "refused the API key" if self._key else "needs an API key"
            return ChatError(f"{url} {problem} ({reason}): set OPENAI_API_KEY")
        if response.status == 403:
            return ChatError(f"{url} denies access ({reason}): check what OPENAI_API_KEY is allowed to use")
        if _is_wrong_address(response):
            model = self._settings["model"]
            return ChatError(f"no model {model!r} at {url} ({reason}): check its name, and the URL's /v1")
        if _demanded_wait(response) > _LONGEST_WAIT:
            return ChatError(f"{url} fails ({reason}): wait {_demanded_wait(response):.0f} s, {_GO_ON}")
        if response.status == 429:
            return ChatError(f"{url} keeps refusing calls ({reason}): check the account's limits, {_GO_ON}")
        return ChatError(f"{url} fails ({reason}): check that it is running, {_GO_ON}")


def resolve_url(base_url: str | None = None) -> str:
    """The given base URL, or else OPENAI_BASE_URL, or else OpenAI's."""
    url = base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1"
    url = url.strip().rstrip("/")
    if re.search("[@?#]", url):
        raise ChatError("the base URL holds a login or a query: leave it out, and put the key in OPENAI_API_KEY")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ChatError(f"{url!r} is not a base URL: write it like http://localhost:8080/v1")
    return url.removesuffix("/chat/completions")


def _resolve_key(api_key: str | None) -> str:
    if api_key is None:
        api_key = os.environ.get("OPENAI_API_KEY", "")
    if not re.fullmatch(r"[!-~]*", api_key.strip()):
        raise ChatError("the API key holds a space or an unusual character: copy it into OPENAI_API_KEY again")
    return api_key.strip()


def _redact(text: str, key: str, piece: int) -> str:
    """Hide each word that shares `piece` characters in a row with the key: servers quote keys in part."""
    pieces = {key[i : i + piece] for i in range(len(key) - piece + 1)}
    if not any(part in text for part in pieces):
        return text
    return re.sub(r"\S+", lambda word: "[key]" if any(part in word[0] for part in pieces) else word[0], text)


def _in_parallel(work: Callable[[Any], _T], jobs: Sequence[Any], workers: int, stop: threading.Event) -> list[_T]:
    """work(job) for each job, in order. The threads are daemons, so that a second Ctrl-C can leave without them."""
    waiting = deque(enumerate(jobs))
    results: dict[int, _T] = {}
    errors: list[BaseException] = []  # the first is the cause, and the others are its effects

    def run(finished: threading.Event) -> None:
        while not errors:
            try:
                i, job = waiting.popleft()
            except IndexError:
                break
            try:
                results[i] = work(job)
            except BaseException as error:
                errors.append(error)
                stop.set()
        finished.set()

    running = []
    try:
        for _ in range(min(workers, len(waiting))):
            finished = threading.Event()
            threading.Thread(target=run, args=[finished], daemon=True).start()
            running.append(finished)
        for finished in running:
            finished.wait()
    except KeyboardInterrupt as interrupt:
        errors.insert(0, interrupt)
        stop.set()
        _log.warning("Waiting for the replies in flight, to keep them. Ctrl-C again leaves at once.")
        for finished in running:
            finished.wait()
    finally:
        stop.clear()
    if errors:
        raise errors[0]
    return [results[i] for i in range(len(results))]


# Sorting responses

_NO_RESPONSE = 0  # in place of an HTTP status
_ABOUT_THE_PROMPT = (
    r"(?i)content.?(?:filter|policy|management)|flagged|moderation|invalid.prompt"
    r"|context.?(?:length|size|window)|(?:prompt|input) is too long"
)
_OUT_OF_TOKENS = r"(?i)(?:higher|increase|increasing)\W+(?:the )?max_|output limit was reached"
_TOO_LARGE = r"(?i)\b(?:large|big|high|at most|less than|maximum|exceeds?|range|must be)\b|<"


class _Outcome(Enum):
    COMPLETION = auto()
    OUT_OF_TOKENS = auto()  # a truncated reply, which some servers report as an error
    BAD_PROMPT = auto()  # other prompts may still be taken
    BAD_REQUEST = auto()  # perhaps a setting is refused
    RATE_LIMIT = auto()
    OUTAGE = auto()  # it may pass
    FATAL = auto()


@dataclass(frozen=True)
class _Response:
    status: int
    headers: Mapping[str, str]
    phrases: list[str]  # what the server says about a failure
    reply: Reply | None = None

    @property
    def text(self) -> str:
        return "; ".join(self.phrases)


def _sort(response: _Response) -> _Outcome:
    if response.reply is not None:
        return _Outcome.COMPLETION
    if _is_out_of_credit(response) or _is_wrong_address(response) or response.status in (401, 403):
        return _Outcome.FATAL
    should_retry = response.headers.get("x-should-retry")
    if response.status in (_NO_RESPONSE, 200, 408, 409, 429) or response.status >= 500 or should_retry == "true":
        if should_retry == "false" or _demanded_wait(response) > _LONGEST_WAIT:
            return _Outcome.FATAL
        return _Outcome.RATE_LIMIT if response.status == 429 else _Outcome.OUTAGE
    if re.search(_OUT_OF_TOKENS, response.text):
        return _Outcome.OUT_OF_TOKENS
    if re.search(_ABOUT_THE_PROMPT, response.text):
        return _Outcome.BAD_PROMPT
    return _Outcome.BAD_REQUEST


def _is_out_of_credit(response: _Response) -> bool:
    return response.status == 402 or bool(re.search("insufficient_quota|billing_|credit balance", response.text))


def _is_wrong_address(response: _Response) -> bool:
    return response.status in (404, 405) or 300 <= response.status < 400 or "model_not_found" in response.phrases


def _is_completion(reply: Reply) -> bool:
    """Did a model run? In an outage some servers answer 200, with no text and no tokens."""
    return bool(reply.text.strip() or reply.tokens or reply.truncated)


def _parse(raw: requests.Response) -> _Response:
    try:
        data = raw.json()
    except ValueError:
        return _Response(raw.status_code, raw.headers, [raw.text])
    error = _field(data, "error") or _field(data, "choices", 0, "error")
    if raw.status_code != 200:
        return _Response(raw.status_code, raw.headers, _strings(data))
    if error:  # OpenRouter reports errors under a 200, with the real status inside
        status = _whole_number(_field(error, "code"))
        return _Response(status if 400 <= status < 600 else 200, raw.headers, _strings(error))
    if not _field(data, "choices"):
        return _Response(200, raw.headers, ["the reply holds no completion", *_strings(data)])

    text = _field(data, "choices", 0, "message", "content") or ""
    if isinstance(text, list):  # a list of parts
        text = "".join(str(_field(part, "text") or "") for part in text)
    ending = _field(data, "choices", 0, "finish_reason")
    reply = Reply(str(text), _whole_number(_field(data, "usage", "total_tokens")), truncated=ending == "length")
    wrote_nothing = not text and not reply.truncated and _field(data, "usage", "completion_tokens") == 0
    if _is_completion(reply) and ending != "error" and not wrote_nothing:
        return _Response(200, raw.headers, [], reply)
    status = 400 if ending == "content_filter" else 200
    return _Response(status, raw.headers, [f"the reply holds no completion, and its finish reason is {ending}"])


def _field(data: Any, *path: str | int) -> Any:
    """data[path[0]][path[1]]..., or None where the JSON has another shape."""
    try:
        for step in path:
            data = data[step]
    except (LookupError, TypeError):
        return None
    return data


def _strings(data: Any) -> list[str]:
    """Every string in a JSON value. Servers put their reason in many places, so no one place is looked up."""
    if isinstance(data, dict):
        return _strings(list(data.values()))
    if isinstance(data, list):
        return [string for item in data for string in _strings(item)]
    return [data] if isinstance(data, str) and data else []


def _whole_number(value: Any) -> int:
    try:
        return int(float(value))
    except (TypeError, ValueError, OverflowError):
        return 0


# Settings that a server may refuse

_SPELLINGS = {
    "temperature": "temperature",
    "reasoning_effort": r"reasoning.?effort|\bthink|\breasoning\b(?! model)",
    "seed": r"(?:\b|_)seed\b",
    "max_tokens": r"max.?tokens",
    "max_completion_tokens": r"max.?(?:completion.?|output.?)?tokens",
    "response_format": r"response.?format|json.?schema",
}


def _optional(request: dict[str, Any]) -> list[str]:
    """The settings that the user did not choose, the one whose loss matters least first."""
    unchosen = {"seed": request.get("seed"), **_DEFAULTS}
    return [name for name, default in unchosen.items() if name in request and request[name] == default]


def _without(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    request = dict(body)
    for name in refused.intersection(_optional(body)):
        del request[name]
    if "max_tokens" in refused:  # never dropped: OpenAI's reasoning models take it under another name
        request["max_completion_tokens"] = request.pop("max_tokens")
    return request


def _named_setting(request: dict[str, Any], response: _Response) -> str | None:
    """The setting that a refusal has in a field of its own, or else the first one that its text mentions."""
    sent = [name for name in _SPELLINGS if name in request]
    for name in sent:
        if name in response.phrases:
            return name
    model = re.escape(request["model"])
    text = re.sub(rf"(?<!\w){model}(?!\w)", "", response.text).lower()  # a model may be called "seed-thinking"
    positions = {name: found.start() for name in sent if (found := re.search(_SPELLINGS[name], text))}
    return min(positions, key=lambda name: positions[name], default=None)


def _flag(setting: str, request: dict[str, Any]) -> str:
    """A setting as the user gave it on the command line."""
    if setting == "response_format":
        return "--structured"
    name = setting.replace("_completion", "").replace("_", "-")
    return f"--{name} {request[setting]}"


# Waiting


def _demanded_wait(response: _Response) -> float:
    """The seconds that the server asks to wait, or 0."""
    for header, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
        value = response.headers.get(header, "")
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return float(value) * unit
    try:
        date = email.utils.parsedate_to_datetime(response.headers.get("retry-after", ""))
    except (ValueError, OverflowError):
        return 0
    return max(0, date.timestamp() - time.time())


def _back_off(failures: int) -> float:
    """0.5 s, 1 s, ... up to 8 s. The jitter keeps workers from coming back together."""
    return 0.5 * 2 ** min(failures, 4) * random.uniform(0.75, 1)


class _Pace:
    """When the next request may go, for all workers together.

    A 429 pauses them all and widens the gap between requests by 15%. A completion narrows it by 0.5%.
    So the gap settles near the server's limit, whatever that is, and about one request in thirty is refused.
    """

    def __init__(self, stop: threading.Event) -> None:
        self._stop = stop
        self._lock = threading.Lock()
        self._gap = 0.0  # seconds
        self._next_turn = -math.inf
        self._slowed_at = -math.inf
        self._refusals: list[float] = []  # the times of the slow-downs since the last completion
        self._warned_at = -math.inf
        self._completions: deque[float] = deque()  # their times, over the last minute

    def wait_for_turn(self) -> float:
        """Returns the time at which the request goes."""
        while not self._stop.is_set():
            with self._lock:
                now = time.monotonic()
                wait = self._next_turn - now
                if wait <= 0:
                    self._next_turn = now + self._gap
                    return now
            self._stop.wait(wait)
        raise ChatError("stopped")

    def speed_up(self) -> None:
        with self._lock:
            self._gap *= 0.995
            self._refusals.clear()
            self._completions.append(time.monotonic())
            self._forget_old_completions()

    def slow_down(self, sent_at: float, demanded_wait: float) -> None:
        with self._lock:
            now = time.monotonic()
            self._next_turn = max(self._next_turn, now + demanded_wait)
            if sent_at < self._slowed_at:  # it was already on its way at the last slow-down
                return
            if not demanded_wait:
                self._next_turn = max(self._next_turn, now + _back_off(len(self._refusals)))
            self._gap = min(max(1.15 * self._gap, 0.01), 2)
            self._slowed_at = now
            self._refusals.append(now)
            if now - self._warned_at >= 30:
                self._warned_at = now
                self._forget_old_completions()
                message = (
                    "The server limits the rate, so the run slows down: %d calls were answered in the last minute."
                )
                _log.warning(message, len(self._completions))

    def limited_for(self) -> float:
        """For how many seconds the server has refused every request."""
        with self._lock:
            if not self._refusals:
                return 0
            return self._slowed_at - self._refusals[0]

    def _forget_old_completions(self) -> None:
        while self._completions and self._completions[0] < time.monotonic() - 60:
            self._completions.popleft()


# The cache

_FORMAT = 1


def _cache_key(base_url: str, body: dict[str, Any], draw: Any) -> str:
    try:
        call = json.dumps([base_url, body, draw], sort_keys=True)
    except TypeError as error:
        raise ChatError(f"the call with draw {draw!r:.60} is not JSON ({error}): use strings and numbers") from None
    return hashlib.sha256(call.encode()).hexdigest()


class _Cache:
    """Replies in an SQLite file. Each is committed as it arrives, so a killed run loses only the calls in flight."""

    def __init__(self, path: str | Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._unsaved: list[tuple[str, str]] = []
        try:
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=60)
        except sqlite3.Error as error:
            raise self._error(error) from None
        try:
            self._prepare()
        except ChatError:
            self.close()
            raise

    def _prepare(self) -> None:
        # A network file system lacks the shared memory that SQLite's write-ahead log needs, so we use a plain journal.
        # An older cache may still have such a log. With an exclusive lock it is read and folded in without that memory.
        self._sql("PRAGMA locking_mode = EXCLUSIVE")
        [(version,)] = self._sql("PRAGMA user_version")
        if version > _FORMAT:
            raise ChatError(f"{self._path} has format {version}: upgrade collabgap to read it")
        self._sql("PRAGMA journal_mode = DELETE")
        self._sql("PRAGMA locking_mode = NORMAL")
        self._sql("PRAGMA synchronous = NORMAL")
        [(verdict,)] = self._sql("PRAGMA quick_check(1)")
        if verdict != "ok":
            raise self._damaged(verdict.splitlines()[-1])
        self._sql("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL)")
        self._sql("CREATE TABLE IF NOT EXISTS dropped (endpoint TEXT, name TEXT, PRIMARY KEY (endpoint, name))")
        if version < _FORMAT:
            self._sql(f"PRAGMA user_version = {_FORMAT}")

    def get(self, key: str) -> Reply | None:
        rows = self._sql("SELECT reply FROM replies WHERE key = ?", key)
        if not rows:
            return None
        try:
            reply = Reply(**json.loads(rows[0][0]))
        except (ValueError, TypeError) as error:
            raise self._damaged(error) from None
        return replace(reply, tokens=_whole_number(reply.tokens))  # older caches hold whatever the server sent

    def put(self, key: str, reply: Reply) -> None:
        # A commit waits about 10 ms for the disk, so it takes along the replies of all the workers in the queue.
        self._unsaved.append((key, json.dumps(asdict(reply))))
        with self._lock:
            rows = self._unsaved[:]
            if rows:
                self._sql("REPLACE INTO replies VALUES " + ", ".join(["(?, ?)"] * len(rows)), *itertools.chain(*rows))
                del self._unsaved[: len(rows)]

    def dropped(self, endpoint: str) -> set[str]:
        return {name for (name,) in self._sql("SELECT name FROM dropped WHERE endpoint = ?", endpoint)}

    def drop(self, endpoint: str, setting: str) -> None:
        self._sql("REPLACE INTO dropped VALUES (?, ?)", endpoint, setting)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _sql(self, statement: str, *values: str) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise self._error(error) from None

    def _error(self, error: sqlite3.Error) -> ChatError:
        code = getattr(error, "sqlite_errorname", "")
        folder = Path(self._path).parent
        if code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return self._damaged(error)
        if code == "SQLITE_FULL" or (folder.is_dir() and shutil.disk_usage(folder).free == 0):
            return ChatError(f"the disk is full, so {self._path} cannot be written: make room, {_GO_ON}")
        advice = "check that its folder exists, may be written and has room, and that no other run holds it"
        return ChatError(f"the reply cache {self._path} cannot be used ({error}): {advice}")

    def _damaged(self, cause: object) -> ChatError:
        return ChatError(f"the reply cache {self._path} is unreadable ({cause}): restore it, or move it away")
