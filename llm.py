"""A chat model as an agent (§5.2, App. E.3), in the maze or in a task of your own.

From the paper: the prompts (in our words), the speaker and the rare-action rule. Ours: the reading of replies, and
the client, which works with any server that has OpenAI's chat-completions route. Needs NumPy and requests alone.

    actions    the names of the possible answers. In the maze they are MOVES.
    view       what one agent knows of one world. In the maze it is a Situation.
    forecast   (n, actions): a distribution over the actions. A row is NaN where no reply was readable.
    protocol   what is sent on: action, prob (verbalized), sampled, full (the whole response), or solo (no partner)
    draw       any JSON value that tells apart independent replies to one prompt
    statement  a part of a reply that gives an answer: "Move: down", or "down: 0.7, right: 0.3"
"""

from __future__ import annotations

import email.utils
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
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from enum import Enum, auto
from functools import partial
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
    read = partial(_probabilities if protocol == "prob" else _move, names=_names(actions))
    schema = _schema(protocol, actions) if structured else None  # ours: the server holds its replies to JSON
    if protocol != "sampled":
        samples = 1

    def ask(job: tuple[str, list[Any]]) -> tuple[np.ndarray, str | None]:
        """One readable reply, as a forecast and as text."""
        text, draw = job
        reply, forecast = client._first_readable(text, draw, schema, attempts, read)
        if forecast is None:
            return np.full(len(actions), np.nan), None
        return np.array(forecast), answer(reply.text)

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


# ======================================================================================================================
# The paper ends here. Ours: the reading of replies, and then the HTTP client.
# ======================================================================================================================

# Reading replies. None means unreadable, and the model is asked again: there is never a guess.
#   1. Remove the reasoning, the markup and the quotations.
#   2. Find the statements of the kind that was asked for, and skip those that are someone else's or only supposed.
#   3. Read the last one. If it differs from an earlier one, it must clearly be a revision.
#   4. What follows it may hold no second thoughts, no other number, and no other action except to rule that out.


def answer(reply: str) -> str:
    """A reply without its inline reasoning, of which the opening or the closing mark may be missing."""
    after_reasoning = re.split(_REASONING_CLOSES, reply)[-1]
    return re.split(_REASONING_OPENS, after_reasoning)[0].strip()


def read_move(reply: str, actions: Sequence[str] = MOVES) -> np.ndarray | None:
    """The action that the reply settles on, one-hot: "Move: down", "Answer: B", or the same in other words."""
    p = _move(reply, True, _names(actions))
    return None if p is None else np.array(p)


def _move(reply: str, strict: bool, names: tuple[str, ...]) -> list[float] | None:
    text = re.sub(_ANSWER_BOX, " answer: ", answer(reply))
    if "a" in names:
        text = re.sub(_ARTICLE, "an ", text)
    text = _plain(text)
    statement = _final(_choices(text, names), text, strict)
    if statement is None or (strict and _disputes_choice(text, statement, names)):
        return None
    return [statement.p.get(name, 0.0) for name in names]


def read_probabilities(reply: str, actions: Sequence[str] = MOVES) -> np.ndarray | None:
    """The reply's last probabilities: by name, as in "down: 0.7, right: 0.3", or as a vector in the actions' order."""
    p = _probabilities(reply, True, _names(actions))
    return None if p is None else np.array(p)


def _probabilities(reply: str, strict: bool, names: tuple[str, ...]) -> list[float] | None:
    text = _plain(answer(reply))
    statement = _final(_lists(text, names) + _vectors(text, names), text, strict)
    if statement is None or (strict and _disputes_numbers(text, statement, names)):
        return None
    p = np.array([statement.p.get(name, 0.0) for name in names])
    total = sum(statement.p.values())
    error = min(abs(total - 1), abs(total / 100 - 1))  # percentages may lack their sign
    slack = 0.1 if len(statement.p) == len(names) else 0.011  # leave out an action only if nothing is left for it
    if round(error, 9) <= slack and p.min() >= 0:
        return (p / p.sum()).tolist()
    return None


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


# Rule 1: plain text. To keep reading linear in time, no pattern may scan the same long stretch from many starts.

_REASONING = r"(?:seed:)?(?:think|thinking|thoughts?|reasoning|scratchpad)"
_REASONING_OPENS = rf"(?i)[<\[◁]{_REASONING}[>\]▷]|<\|begin_of_thought\|>|<\|channel\|?>(?:analysis|thought)"
_REASONING_CLOSES = (
    rf"(?i)[<\[◁]/{_REASONING}[>\]▷]|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>|<channel\|>|assistantfinal"
)
_ANSWER_BOX = r"(?i)\\boxed|<answer>|<move>|<\|begin_of_box\|>"
_ARTICLE = r"\ba (?!(?:is|or|and|because)\b)(?=\w)"  # as in "a good fit", where "a" is no action
_PUNCTUATION = str.maketrans("“”‘’。、−⁄", "\"\"''.,-/")
_MARKUP = [  # (pattern, replacement), applied in this order
    (r'",\s*"|\\\\|\\(?:begin|end)\{\w+\*?\}|<br ?/?>', "\n"),  # line breaks in JSON, LaTeX and HTML
    (r'\b(?:wrote|writes|said|says|message)[:,]?\s*(?:"[^"]*"|(?:> .*\n?)+)', "\n"),  # what someone else said
    (r"(?m)^> .*\n(?=\s*\S)|~~[^~]*~~", ""),  # quoted, unless it is the last line, or struck out
    (r"(?m)^#+ (.*)|^\*\*([a-z' ]+)\*\*$", r"\1\2:"),  # a heading introduces what follows, as a colon does
    (r"\\[dt]?frac\{([\d.]+)\}\{([\d.]+)\}", r"\1/\2"),
    (r"\\approx", "="),
    (r"\\[a-z]+|\\[()\[\],;!]|[{}_]|</?[a-z_]+>|<\|\w+\|>", " "),  # the rest of LaTeX, and tags
    (r"""[*`"$&\\]|(?<!\w)'|'(?!\w)""", ""),  # emphasis and quotation marks, but not apostrophes
]


def _plain(text: str) -> str:
    """Lower-case text with no markup, no quotations, single spaces and no empty lines."""
    text = unicodedata.normalize("NFKC", text)  # full-width marks become ordinary ones
    text = text.translate(_PUNCTUATION).lower()
    for pattern, replacement in _MARKUP:
        text = re.sub(pattern, replacement, text)
    return "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())


def _words(text: str) -> list[str]:
    return re.findall("[a-zA-Z]+", text)


def _names(actions: Sequence[str]) -> tuple[str, ...]:
    """The actions as they look in plain text."""
    if isinstance(actions, str) or len(actions) < 2 or not all(isinstance(action, str) for action in actions):
        raise ChatError(f"the actions are {actions!r:.60}: give a list of two or more strings")
    names = tuple(_plain(action) for action in actions)
    if "" in names or len(set(names)) < len(names):
        raise ChatError(f"the actions {list(actions)!r:.60} differ only in case or markup: give them clearer names")
    return names


def _action(names: tuple[str, ...]) -> str:
    """A pattern for any one action. The longest name wins, so that "no, never" is not read as "no"."""
    either = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True))
    word_starts = r"(?<![\w'])(?<!\d\.)(?<!-(?=\d))"  # "d" is not in "I'd", and "2" is not in "0.2" or "-2"
    word_ends = r"(?![\w+#]|['.-]\w|,\d\d\d)"  # "c" is not in "c++", and "1" is not in "1.5" or "1,000"
    return rf"{word_starts}(?P<action>(?>{either})){word_ends}"


# Rule 2: the statements

_NUMBER = r"(?>-?(?:\d+(?:\.\d+)?|\.\d+)(?:e-?\d+)?(?: ?/ ?[1-9]\d*)?(?: ?%)?)"  # 0.7, .7, 7e-1, 7/10, 70%


@dataclass(frozen=True)
class _Statement:
    p: dict[str, float]  # by the action's name. The choice of one action is {action: 1}.
    start: int  # where it stands in the text
    end: int


def _choices(text: str, names: tuple[str, ...]) -> list[_Statement]:
    """The statements of one action, in the first of three forms that the reply uses."""
    # The action must end its phrase: "Answer: Right now I cannot tell" only starts with an action's name.
    phrase_ends = r"(?! ?(?!because|since|as |into|toward|to \(|to row|one )[\w?/])"
    action = rf"\W{{0,8}}?(?:option |go )?{_action(names)}{phrase_ends}"
    labelled = rf"\b(?:move|answer) ?[:=]{action}"
    best = "the|my|best|correct|final|next|only|safest"
    in_prose = rf"\b(?:(?:{best}) (?:move|step|answer|choice|option) (?:is|would be|should be)|i choose){action}"
    alone = rf"(?m)^\(?{_action(names)}[^\w?\n]*$"
    for form in labelled, in_prose, alone:
        choices = [_Statement({found["action"]: 1.0}, *found.span()) for found in re.finditer(form, text)]
        if form == alone and choices and choices[-1].end < len(text):
            return []  # a lone action is the answer only on the last line
        if any(_is_own(choice, text) for choice in choices):
            return choices
    return []


def _pair(names: tuple[str, ...]) -> str:
    """A pattern for an action with its probability."""
    equals = r" ?(?:[)\]]|\([^()\n]{1,40}\))? ?(?:[:=|(≈→–—]|->|- |is )[\s≈~]*"  # down: 1, P(down) = 1, down (70%)
    space = rf" (?=\d*[.%])(?!{_NUMBER} (?!and )\w)"  # down 0.7, but not "down 1 cell" or "a 70% chance"
    runs_on = r"[^\w\n.,;(]*(?:to )?\.?\d|,\d++(?! ?:)"  # into another number: 0.6-0.7, 0.5 × 0.8, or 0,7
    return rf"(?:\bp ?\( ?)?{_action(names)}(?:{equals}|{space})(?P<number>{_NUMBER})(?!{runs_on})"


def _lists(text: str, names: tuple[str, ...]) -> list[_Statement]:
    """Statements such as "down: 0.7, right: 0.3". They are gathered from the end, so that the last one is whole."""
    # Between two pairs of a list there is punctuation, a remark in brackets, or any remark and then a new line.
    gap = r"(?s)(?: \([^()]*\))?\W*(?:and )?|.*(?<!:)\n(?:\d+\.)?[^\w\n]*"
    lists: list[_Statement] = []
    for found in reversed(list(re.finditer(_pair(names), text))):
        statement = _Statement({found["action"]: _value(found["number"])}, *found.span())
        if lists and found["action"] not in lists[-1].p and re.fullmatch(gap, text[found.end() : lists[-1].start]):
            later = lists.pop()
            statement = _Statement(statement.p | later.p, statement.start, later.end)
        lists.append(statement)
    return [statement for statement in lists if len(statement.p) > 1]


def _vectors(text: str, names: tuple[str, ...]) -> list[_Statement]:
    """Statements such as [0.7, 0.3, 0, 0], unless the reply lists the actions or their initials in another order."""
    our_order = r"\W+".join(re.escape(name) for name in names)
    listed = re.sub(rf"{_action(names)}|\b[a-z]\b", "ITEM", re.sub(our_order, "", text))
    if re.search(r"\W+(?:and |then )?".join(["ITEM"] * len(names)), listed):
        return []
    vectors = []
    for found in re.finditer(rf"[\[(]\s?({_NUMBER}(?: ?,\s?{_NUMBER}){{{len(names) - 1}}})\s?[\])]", text):
        values = [_value(number) for number in found[1].split(",")]
        vectors.append(_Statement(dict(zip(names, values, strict=True)), *found.span()))
    return vectors


def _value(number: str) -> float:
    numerator, _, denominator = number.rstrip("% ").partition("/")
    value = float(numerator) / float(denominator or 1)
    return value / 100 if "%" in number else value


# Rules 2 and 3: the words that lead in to a statement tell whose it is, and whether it is a revision.

_SENTENCE_ENDS = r"(?<!:)\n|[.!?]\)? "  # after a colon, a sentence goes on in the next line
_NOT_OWN_FIRST = _words(  # "My partner's view: ...", "Earlier: ...", "If it is open, ..."
    "partner teammate colleague other their they previous earlier initial original prior last "
    "if unless otherwise suppose alternative alternatively example compare worst wrong blocked"
)
_NOT_OWN_LAST = _words("said says wrote had gave proposed suggested was were")  # "Bob said ..."
_NOT_OWN = r"partner's(?: \w+:?)?[ (]*\Z|(?:\bnot|n't|\bwhether)\b[^,:]*\Z"  # "I don't think ..."
_REVISION = (
    r"\b(?:so|thus|therefore|hence|no|wait|actually|reflection|overall|mine|my estimate|i get|i would)\b"
    r"|\b(?:final|updat|revis|correct|combin|averag|adjust|normali)"
    r"|(?:^\W*|\bmy |\bthe )(?:answer|probabilities|distribution)(?: are| is)?\W*\Z"
)


def _lead_in(statement: _Statement, text: str) -> str:
    """The part of its sentence that stands before a statement."""
    before = text[max(0, statement.start - 300) : statement.start]
    return re.split(_SENTENCE_ENDS, before)[-1]


def _is_own(statement: _Statement, text: str) -> bool:
    thought = re.split(r"\b(?:(?<!if )so|therefore|thus|but)\b", _lead_in(statement, text))[-1]
    words = [word for word in _words(thought) if word not in ("according", "to", "for", "the", "my", "your")]
    if words and (words[0] in _NOT_OWN_FIRST or words[-1] in _NOT_OWN_LAST):
        return False
    return not re.search(_NOT_OWN, thought)


def _final(statements: list[_Statement], text: str, strict: bool) -> _Statement | None:
    """The model's last statement of its own, unless it is unclear that this replaces an earlier one."""
    own = [statement for statement in statements if _is_own(statement, text)]
    if not strict:
        return max(own or statements, key=lambda statement: statement.start, default=None)
    if not own:
        return None
    *drafts, last = sorted(own, key=lambda statement: statement.start)
    if drafts and last.p.items() < drafts[-1].p.items():  # a remark that repeats a part of the answer
        last = drafts.pop()
    rivals = [draft for draft in drafts if not draft.p.items() <= last.p.items()]
    if not rivals:
        return last
    between = re.split(_SENTENCE_ENDS, text[rivals[-1].end : last.start], maxsplit=1)[-1]
    lead_in = _lead_in(last, text)
    if not re.search("[a-z]", between) or ">" in lead_in or lead_in.endswith("next "):
        return None  # a list of options, a quotation, or the step after this one
    if re.search("[a-z]", lead_in) and not re.search(_REVISION, lead_in):
        return None  # a revision opens its sentence or says what it is, unlike "For comparison: ..."
    return last


# Rule 4: what follows the statement. Its actions are first replaced by CHOICE and OTHER,
# so that an action called "wait" is not taken for the word.

_SECOND_THOUGHTS = (
    r"\b(?:wait|actually|sorry|oops|nope|hmm+|correction|mistake|meant|scratch|ignore|disregard|reconsider|retract|swap"
    r"|reflection|second thoughts?|take that back|never mind|instead(?! of)|why not|cannot tell|let me (?!know)\w+)\b"
    r"|\bno[,.!]|\b(?:move|answer|final) ?:(?!\W{0,8}(?:CHOICE|OTHER))"  # or a later answer that is no action
    r"|^(?:CHOICE)?[ ,(]*(?:if|unless|or|is what|partner)\b"  # or a condition in the statement's own sentence
)
_NOT = r"\b(?:(?:not|cannot|\w+n't|than|instead of|worst)(?: go| move)?|(?<!no )wall (?:to|on) the)\b|\bblocked:\s?"
_OBJECTIONS = _words("not wall walls blocked dead off outside hidden unknown nowhere wrong incorrect false bad worse")
_PRAISE = _words("go choose pick take prefer should must only best better more safer correct answer way")
_FILLERS = _words("a an the cell is are s would be hit hits lead leads goes to into")  # s is what remains of "it's"
_CLAUSE_ENDS = r"(?<!:)\n|[.,;!?]|\((?!\w+\))|\b(?:and|but|so|because|since)\b"  # but "right (wall)" is one


def _disputes_choice(text: str, statement: _Statement, names: tuple[str, ...]) -> bool:
    """Does the rest of the reply doubt the chosen action, rule it out, or speak for another?"""
    rest = text[statement.end :]
    rest = re.sub(r"\b(?:top|bottom)[ -](?:left|right)\b|\bthe right (?=move|choice|answer)", "", rest)  # not moves
    rest = "CHOICE" + re.sub(_action(names), lambda found: "CHOICE" if found[0] in statement.p else "OTHER", rest)
    if re.search(_SECOND_THOUGHTS, rest):
        return True
    rest = re.sub(r"OTHER (?:and|or) OTHER", "OTHER", rest)
    rest = re.sub(_NOT, " not ", rest)  # "can't go right" and "a wall to the right" both become "not right"
    is_explaining = False
    for clause in re.split(_CLAUSE_ENDS, rest):
        is_explaining |= bool(re.search(r"\b(?:explanation|reason|reasoning|rationale):", clause))
        words = [word for word in _words(clause) if word not in _FILLERS]
        if "OTHER" in words and "CHOICE" not in words and any(word in _PRAISE for word in words):
            return True
        for i, word in enumerate(words):
            if word in ("CHOICE", "this", "that", "it") and _is_ruled_out(words, i):
                return True
            is_described = is_explaining and i + 1 < len(words)  # "Explanation: A is about rain"
            if word == "OTHER" and not _is_ruled_out(words, i) and not is_described:
                return True
    return False


def _is_ruled_out(words: list[str], i: int) -> bool:
    """True of "not right" and "right is a wall". False of "right is not a wall" and "a wall forces us right"."""
    if i > 0 and words[i - 1] == "not":
        return True
    objections = [word in _OBJECTIONS for word in words[i + 1 : i + 3]]
    return objections in ([True], [True, False])  # two in a row cancel


def _disputes_numbers(text: str, statement: _Statement, names: tuple[str, ...]) -> bool:
    """Does the rest of the reply doubt the probabilities, or hold a number that could be a later answer?"""
    rest = text[statement.end :]
    for found in re.finditer(_pair(names), rest):
        if statement.p.get(found["action"]) != _value(found["number"]):
            return True
    rest = re.sub(_pair(names), "", rest)
    rest = re.sub(r"(?<![\d.%])(?:[\d.%]+ ?\+ ?)+[\d.%]+|(?:to|=|sum:|total:) ?1(?:\.0+|00%)?", "", rest)  # their sum
    rest = re.sub(r"^ ?\([\d.]+%\)|(?:row|column) \d+|\(\d, ?\d\)", "", rest)  # the last one in percent, or a place
    rest = re.sub(_action(names), "OTHER", rest)
    return bool(re.search(_SECOND_THOUGHTS, rest) or re.search(r"\d", rest))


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

    def _first_readable(
        self, prompt: str, draw: list[Any], schema: Any, attempts: int, read: Callable[[str, bool], Any]
    ) -> tuple[Reply, Any]:
        """Ask until read(text, strict) gives something other than None. Returns the last reply, and that reading.

        Each reading is stored, so a run replays whatever becomes of its reader. Versions 1.0 and 1.1 stored none.
        They asked again after every reply that they could not read, so they took the last one that is stored, unless
        it was their last attempt. If we doubt a reply that they took, it is read with strict=False.
        """
        keys = [_cache_key(self.base_url, self._body(prompt, schema), [*draw, i]) for i in range(attempts)]
        stored = {i: reply for i, key in enumerate(keys) if (reply := self._cache.get(key))}
        for attempt, key in enumerate(keys):
            if attempt < max(stored, default=0) and attempt in stored and not self._cache.readings(key):
                self._record(stored[attempt])
                self.count("unreadable")
                continue
            reply = self.ask(prompt, [*draw, attempt], schema)
            if reply.rejected:
                break
            if not (readings := self._cache.readings(key)):
                readings = [read(reply.text, True)]
                if readings == [None] and reply == stored.get(attempt) and attempt + 1 < attempts:
                    readings = [read(reply.text, False)]
                self._cache.put_reading(key, readings[0])
            if readings[0] is not None:
                return reply, readings[0]
            self.count("unreadable")
        return reply, None

    def _fetch(self, key: str, body: dict[str, Any]) -> Reply:
        cached = self._cache.get(key)
        if cached and _is_completion(cached):
            return cached
        if cached and cached.rejected and self._max_calls == 0:  # a replay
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
            request = _adapted(body, self.dropped | suspects)
            response = self._post(request)
            if response.reply is not None:
                self._pace.speed_up()
                self._note_accepted(request, refused)
                return replace(response.reply, retries=retries)

            self._stop_if_fatal(response)
            failure = _sort(response)
            if failure is _Failure.OUT_OF_TOKENS:
                return Reply("", retries=retries, truncated=True)
            if failure is _Failure.BAD_PROMPT:
                return Reply("", retries=retries, rejected=response.reason)
            if failure is _Failure.BAD_REQUEST:
                refused = request
                suspects |= self._find_refused_setting(request, response)
                continue

            is_absent = response.status == _NO_RESPONSE and not self._accepted and outages >= 2  # never reached
            if failure is _Failure.RATE_LIMIT and self._pace.limited_for() < _LONGEST_WAIT:
                self._pace.slow_down(sent_at, _demanded_wait(response))
            elif failure is _Failure.OUTAGE and outages < patience and not is_absent:
                self._stop.wait(_demanded_wait(response) or _back_off(outages))
                outages += 1
            else:
                raise ChatError(f"{self.base_url} fails ({response.reason}): {_advice(response)}, {_GO_ON}")
            retries += 1

    def _stop_if_fatal(self, response: _Response) -> None:
        """Raise for the failures that no retry and no other prompt would get past."""
        url = self.base_url
        reason = response.reason
        if response.status == 402 or re.search("insufficient_quota|billing_|credit balance", response.text):
            raise ChatError(f"the account's quota is used up ({reason}): add credit, {_GO_ON}")
        if response.status == 401:
            problem = "refused the API key" if self._key else "needs an API key"
            raise ChatError(f"{url} {problem} ({reason}): set OPENAI_API_KEY")
        if response.status == 403:
            raise ChatError(f"{url} denies access ({reason}): check what OPENAI_API_KEY is allowed to use")
        if response.status in (404, 405) or 300 <= response.status < 400 or "model_not_found" in response.phrases:
            model = self._settings["model"]
            raise ChatError(f"no model {model!r} at {url} ({reason}): check its name, and the URL's /v1")

    # Refused settings

    def _find_refused_setting(self, request: dict[str, Any], response: _Response) -> set[str]:
        """Drop the setting that a refusal names. If it names none, return the next one to leave out on trial."""
        setting = _named_setting(request, response)
        reason = response.reason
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

    # Counting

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
                responses.put(_without_key(_parse(raw), self._key))
            except Exception as error:
                responses.put(_Response(_NO_RESPONSE, {}, reason=type(error).__name__))  # its text could quote the key

        # requests times each read, so a server that trickles bytes never trips it. Waiting from outside does.
        threading.Thread(target=post, daemon=True).start()
        try:
            return responses.get(timeout=self._timeout)
        except queue.Empty:
            return _Response(_NO_RESPONSE, {}, reason=f"no reply within {self._timeout:g} s")


# The address and the key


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


def _without_key(response: _Response, key: str) -> _Response:
    """The response as the user may see it: its reply or its reason, with no part of the key."""
    if response.reply is not None:
        # Only a long piece counts here: a local server's placeholder key, such as "1", must not garble the reply.
        piece = min(max(len(key), 8), 12)
        text = _redact(response.reply.text, key, piece)
        return replace(response, reply=replace(response.reply, text=text))
    words = _redact(response.text, key, piece=4).split()
    line = "".join(filter(str.isprintable, " ".join(words)))[:300] or "no reason given"
    return replace(response, reason=f"HTTP {response.status}: {line}")


def _redact(text: str, key: str, piece: int) -> str:
    """Hide each word that shares `piece` characters in a row with the key: servers quote keys in part."""
    pieces = {key[i : i + piece] for i in range(len(key) - piece + 1)}
    if not any(part in text for part in pieces):
        return text
    return re.sub(r"\S+", lambda word: "[key]" if any(part in word[0] for part in pieces) else word[0], text)


# The workers


def _in_parallel(work: Callable[[Any], _T], jobs: Sequence[Any], workers: int, stop: threading.Event) -> list[_T]:
    """work(job) for each job, in order. The threads are daemons, so that a second Ctrl-C can leave without them."""
    waiting = enumerate(list(jobs))  # shared, so each job goes to one worker
    results: dict[int, _T] = {}
    errors: list[BaseException] = []  # the first is the cause, and the others are its effects

    def run(finished: threading.Event) -> None:
        for i, job in waiting:
            if errors:
                break
            try:
                results[i] = work(job)
            except BaseException as error:
                errors.append(error)
                stop.set()
        finished.set()

    running = []
    try:
        for _ in range(min(workers, len(jobs))):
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


# Sorting failures

_NO_RESPONSE = 0  # in place of an HTTP status
_ABOUT_THE_PROMPT = (
    r"(?i)content.?(?:filter|policy|management)|flagged|moderation|invalid.prompt"
    r"|context.?(?:length|size|window)|(?:prompt|input) is too long"
)
_OUT_OF_TOKENS = r"(?i)(?:higher|increase|increasing)\W+(?:the )?max_|output limit was reached"


class _Failure(Enum):
    OUT_OF_TOKENS = auto()  # a truncated reply, which some servers report as an error
    BAD_PROMPT = auto()  # other prompts may still be taken
    BAD_REQUEST = auto()  # perhaps a setting is refused
    RATE_LIMIT = auto()
    OUTAGE = auto()  # it may pass
    NO_RETRY = auto()  # the server forbids a retry, or demands too long a wait


@dataclass(frozen=True)
class _Response:
    status: int
    headers: Mapping[str, str]
    phrases: Sequence[str] = ()  # what the server says about a failure
    reply: Reply | None = None  # only if there is a real completion
    reason: str = ""  # the failure on one short line, for the user

    @property
    def text(self) -> str:
        return "; ".join(self.phrases)


def _sort(response: _Response) -> _Failure:
    should_retry = response.headers.get("x-should-retry")
    if response.status in (_NO_RESPONSE, 200, 408, 409, 429) or response.status >= 500 or should_retry == "true":
        if should_retry == "false" or _demanded_wait(response) > _LONGEST_WAIT:
            return _Failure.NO_RETRY
        if response.status == 429:
            return _Failure.RATE_LIMIT
        return _Failure.OUTAGE
    if re.search(_OUT_OF_TOKENS, response.text):
        return _Failure.OUT_OF_TOKENS
    if re.search(_ABOUT_THE_PROMPT, response.text):
        return _Failure.BAD_PROMPT
    return _Failure.BAD_REQUEST


def _advice(response: _Response) -> str:
    """What the user can do, once the client has given up."""
    if _demanded_wait(response) > _LONGEST_WAIT:
        return f"wait {_demanded_wait(response):.0f} s"
    if response.status == 429:
        return "check the account's limits"
    return "check that it is running"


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
        return _Response(200, raw.headers, reply=reply)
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

_TOO_LARGE = r"(?i)\b(?:large|big|high|at most|less than|maximum|exceeds?|range|must be)\b|<"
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


def _adapted(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    """The request as this server takes it."""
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


_SLOWING_DOWN = "The server limits the rate, so the run slows down: %d calls were answered in the last minute."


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
        self._completions: list[float] = []  # their times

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
                answered = sum(at >= now - 60 for at in self._completions)
                _log.warning(_SLOWING_DOWN, answered)

    def limited_for(self) -> float:
        """For how many seconds the server has refused every request."""
        with self._lock:
            if not self._refusals:
                return 0
            return self._slowed_at - self._refusals[0]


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
        self._sql("CREATE TABLE IF NOT EXISTS readings (key TEXT PRIMARY KEY, reading TEXT NOT NULL)")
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

    def readings(self, key: str) -> list[Any]:
        return [json.loads(text) for (text,) in self._sql("SELECT reading FROM readings WHERE key = ?", key)]

    def put_reading(self, key: str, reading: Any) -> None:
        self._sql("REPLACE INTO readings VALUES (?, ?)", key, json.dumps(reading))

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
