"""Reading a move or probabilities from a chat model's reply. It is ours. Needs NumPy alone.

A reply is read by its form. None means unreadable: that costs one more call, where a misreading is a wrong result.

    1. Remove the reasoning and the markup, and decode JSON.
    2. A statement has the form that the prompt asks for, "Move: down" or "down: 0.7, right: 0.3", and opens its line
       or its clause. So "Partner's move: right" is none.
    3. The answer is the statement that ends the reply. Only punctuation may follow it, or after a letter the option's
       text, as in "Answer: C. Vitamin D".
    4. If another statement disagrees, the reply is unreadable.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

MOVES = ("down", "right", "up", "left")

# The parts of a statement, in plain text. Repeats are bounded or possessive, which keeps reading linear in time.
_OPENS_CLAUSE = r"(?:^\d\d?\)|^|(?<=[.,;!?。]))[^\w\n]{0,8}?"  # a bullet or a bracket may come first
_LABEL = r"(?:(?:the|my|final|correct) ){0,3}(?:move|answer|probabilities)(?: is\b| ?[:=\n])[\s:]{0,3}"
_NUMBER = r"(?>(?:\d+(?:\.\d+)?|\.\d+)(?:e-?\d+)?(?: ?/ ?[1-9]\d*)?(?: ?%)?)"  # 0.7, .7, 7e-1, 7/10, 70%
_PUNCTUATION = r"[^\w?]*+"  # a question is no answer
_LONGEST_OPTION = 500  # characters


def read_move(reply: str, actions: Sequence[str] = MOVES) -> np.ndarray | None:
    """The action in "Move: down" or "The answer is (B)", one-hot. The whole reply may also be the action's name."""
    names = _names(actions)
    text = _plain(_decode_json(answer(reply), names))
    action = rf"(?:[-•] )?[(\[ ]{{0,3}}(?:option \(?)?({_any_of(names)})"  # down, (b), option b

    one_hot = dict(zip(names, np.eye(len(names)), strict=True))
    if name_alone := re.fullmatch(rf"(?:#+ )?{action}{_PUNCTUATION}", text):
        return one_hot[name_alone[1]]

    statements = []
    for found in re.finditer(rf"(?m){_OPENS_CLAUSE}(?:{_LABEL}){{1,3}}{action}", text):
        end = found.end()
        if re.fullmatch("[a-z]", found[1]):
            end += len(_option_text(text[end : end + _LONGEST_OPTION]))
        statements.append((one_hot[found[1]], end))
    return _final_answer(statements, text)


def read_probabilities(reply: str, actions: Sequence[str] = MOVES) -> np.ndarray | None:
    """The distribution in "down: 0.7, right: 0.3, up: 0, left: 0", on one line or with one action a line."""
    names = _names(actions)
    text = _plain(_decode_json(answer(reply), names))
    action = rf"(?:probability of |option |p ?[(\[] ?)?\(?({_any_of(names)}) ?[)\]]?"  # down, P(down)
    pair = rf"{action} ?(?:[:=≈|→–—]|- )[ ~≈]*({_NUMBER})"  # down: 0.7
    on_one_line = rf"{pair}(?:[,;| ]{{1,5}}(?:and )?{pair})+"
    next_line = r"[,;.| ]{0,3}\n(?:\d\d?[.)] |[^\w\n]{0,4}?)"  # with its number, its bullet or a table's bars
    one_a_line = rf"{pair}(?:{next_line}{pair}(?=[^\w\n]*+$))+"
    opening = rf"{_OPENS_CLAUSE}(?:{_LABEL}){{0,3}}[(\[ ]{{0,3}}"

    # A list that opens no clause is matched too, and skipped whole. Its tail would otherwise pass for a statement.
    statements = []
    for found in re.finditer(rf"(?m)(?P<opening>{opening})?(?P<list>{on_one_line}|{one_a_line})", text):
        p = _distribution(re.findall(pair, found["list"]), names)
        if found["opening"] is not None and p is not None:
            statements.append((p, found.end()))
    return _final_answer(statements, text)


def _final_answer(statements: list[tuple[np.ndarray, int]], text: str) -> np.ndarray | None:
    """Rules 3 and 4. Each statement is a forecast, with the place in the text where it ends."""
    if not statements:
        return None
    last, end = statements[-1]
    if not re.fullmatch(_PUNCTUATION, text[end:]):
        return None
    if any(np.abs(p - last).max() > 1e-9 for p, _ in statements):
        return None
    return last


def _option_text(rest: str) -> str:
    """What belongs to the option in the text after its letter: ". vitamin d". It is at most one sentence."""
    if not re.match(r" ?[.):\]]{1,2} | [-–—] | \(", rest):  # punctuation sets it off, unlike "Answer: A good question"
        return ""
    sentence_ends = r"\n|\?|(?<=\w\w)[.!] "  # but not after the initial in "E. coli"
    another_answer = r"(?<=\w): | \(?[a-z]\)|answer is"
    return re.split(f"{sentence_ends}|{another_answer}", rest)[0]


def _distribution(pairs: list[tuple[str, str]], names: list[str]) -> np.ndarray | None:
    """The (action, number) pairs, normalised. None if an action is repeated, or the sum is far from 1 and from 100."""
    said = {name: _value(number) for name, number in pairs}
    tolerance = 0.1
    if len(said) < len(names):
        tolerance = 0.011  # an action may be left out only if nothing is left for it
    total = sum(said.values())
    error = min(abs(total - 1), abs(total / 100 - 1))  # percentages may lack their sign
    if len(said) == len(pairs) and round(error, 9) <= tolerance:
        return np.array([said.get(name, 0.0) for name in names]) / total
    return None


def _value(number: str) -> float:
    numerator, _, denominator = number.rstrip("% ").partition("/")
    value = float(numerator) / float(denominator or 1)
    if number.endswith("%"):
        return value / 100
    return value


def _names(actions: Sequence[str]) -> list[str]:
    """The actions as they look in plain text."""
    if isinstance(actions, str) or len(actions) < 2 or not all(isinstance(action, str) for action in actions):
        raise ValueError(f"the actions are {actions!r:.60}: give a list of two or more strings")
    names = [_plain(action) for action in actions]
    if "" in names or len(set(names)) < len(names):
        raise ValueError(f"the actions {list(actions)!r:.60} differ only in case or markup: give them clearer names")
    return names


def _any_of(names: list[str]) -> str:
    """A pattern for one whole name: "c" is not in "cat" or "c++". The longest wins, so "no, never" is not "no"."""
    either = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True))
    return rf"(?<!\w)(?>{either})(?![\w+#])"


# Rule 1: plain text

# A reasoning mark is a tag whose name holds one of these words, with any prefix and attributes: <mm:think mode="deep">.
_NAME = r"[\w:.-]{0,30}?(?:think|thought|reasoning|scratchpad)[\w:.-]{0,30}"
_TAG = rf"\|?/?{_NAME}(?:\s(?:[^<>]{{0,300}}(?=>)|[\w:-]+=[^\]▷]{{0,300}})|/)?\|?[>\]▷]"
_IS_CLOSING = r"(?=\|?/|[\w:.|-]{0,60}?(?<![a-z])end(?![a-z])|[^<>\n]{0,300}/>)"  # </think>, <|think_end|>, <think/>
_REASONING_OPENS = rf"(?i)[<\[◁]{_TAG}|<\|channel\|?>(?:analysis|thought)"
_REASONING_CLOSES = (
    rf"(?i)[<\[◁]{_IS_CLOSING}{_TAG}|<\|channel\|>final.{{0,40}}?<\|message\|>|<channel\|>|assistantfinal"
)
_JSON_OBJECT = r'\{\s*(?=")(?:[^{}"\\]|"(?:[^"\\]|\\.)*+")*+\}'  # one that holds no other object
_MARKUP = [  # (pattern, replacement), applied in this order
    (r"\\\\|\\(?:begin|end)\{\w+\*?\}|<br ?/?>", "\n"),  # line breaks in LaTeX and HTML
    (r"(?m)^> .*\n(?=\s*\S)|~~[^~]*~~", ""),  # quoted, unless it is the last line, or struck out
    (r"\\boxed|<answer>|<move>|<\|begin_of_box\|>", " answer: "),  # a box is a label
    (r"\\[dt]?frac\{([\d.]+)\}\{([\d.]+)\}", r"\1/\2"),
    (r"\\approx", "="),
    (r"\\[a-z]+|\\[()\[\],;!]|[{}_]|</?[a-z_]+>|<\|\w+\|>", " "),  # the rest of LaTeX, and tags
    (r"""[*`"“”$&\\]|(?<!\w)['‘’]|['’](?!\w)""", ""),  # emphasis and quotation marks, but not apostrophes
]


def answer(reply: str) -> str:
    """A reply without its inline reasoning, of which the opening or the closing mark may be missing."""
    after_reasoning = re.split(_REASONING_CLOSES, reply)[-1]
    return re.split(_REASONING_OPENS, after_reasoning)[0].strip()


def _decode_json(text: str, names: list[str]) -> str:
    """Write each JSON object as "field: value, field: value", keeping the fields that give an answer or an action."""

    def decode(found: re.Match[str]) -> str:
        try:
            fields = json.loads(found[0], object_pairs_hook=list, strict=False)
        except (ValueError, RecursionError):
            return found[0]
        kept = []
        for field, value in fields:
            if _plain(field) in ("move", "answer", *names) or _plain(str(value)) in names:
                kept.append(f"{field}: {value}")
        return ", ".join(kept) or found[0]

    return re.sub(_JSON_OBJECT, decode, text)


def _plain(text: str) -> str:
    """Lower-case text with no markup, single spaces and no empty lines."""
    text = unicodedata.normalize("NFKC", text).lower()  # full-width marks become ordinary
    for pattern, replacement in _MARKUP:
        text = re.sub(pattern, replacement, text)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    return "\n".join(line for line in lines if line)
