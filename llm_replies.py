"""Read a move or probabilities from a chat model's reply. This module is our own addition, and needs only NumPy.

The readers return None for a reply that is unreadable. They are strict, because an unreadable reply only costs one more
call, while a misread reply gives a wrong result. They follow four rules:

    1. Remove the reasoning and the markup, and decode JSON.
    2. Find the statements. A statement has the form that the prompt asks for, such as "Move: down", "my move is down",
       "the answer is B" or "down: 0.7, right: 0.3". It does not count after a possessive or a negation, as in
       "Partner's move: right". "That move is right" does not count either, because "right" is also an ordinary word.
    3. The answer is the statement that ends the reply, whatever earlier statements say. Only punctuation may follow
       it, or the text of a lettered option, as in "Answer: C. Vitamin D", or a confidence.
    4. Words may lead into that statement, as in "Next move: down". But if an earlier statement began a line or a
       sentence, or stands in the same sentence, then the last one may be only a remark, and the reply is unreadable.

No rule checks whether two statements agree. A model may restate its partner's message and then disagree with it. If we
dropped those replies, the model would seem to anchor on its partner more than it does.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

MOVES = ("down", "right", "up", "left")

# These patterns match the parts of a statement. Repeats are bounded or possessive, so reading takes linear time.
_OPENS_SENTENCE = r"(?:^\d\d?\)|^(?!>)|(?<=[.!?。]))[^\w\n]{0,8}?"  # a bullet or a bracket may come first
_HEADING = r"(?:move|answer|probabilities) ?[:=\n]"
_PHRASE = r"(?:answer|my (?:final )?move) is\b"
_LABEL = rf"\b(?:(?:the|my|final|correct) ){{0,3}}(?:{_HEADING}|{_PHRASE})[\s:]{{0,3}}"
_NUMBER = r"(?>(?:\d+(?:\.\d+)?|\.\d+)(?:e-?\d+)?(?: ?/ ?[1-9]\d*)?(?: ?%)?)"  # 0.7, .7, 7e-1, 7/10, 70%
_PUNCTUATION = r"[^\w?]*+"  # not "?", because a question is not an answer
_POSSESSIVE = r"(?:\w's|\b(?:your|their|his|her))(?: (?!my |the )\w+){0,2}:? ?"  # partner's latest
_NEGATION = r"(?:n't|\bnot)(?: \w+)? "  # don't think
_CONFIDENCE = (  # confidence: 85%, or 85% confident
    rf"\b(?:with (?:a )?|my )?confidence(?: level| score)?(?: is| of)?[ :=≈~\n]{{1,4}}({_NUMBER})"
    rf"|(?<![\w.-])(?<!\d[,/–—])(?<!\d to )(?:with |i am |i'm )?({_NUMBER}) (?:confident|confidence|sure)"
)
_LONGEST_OPTION = 500  # characters
_ABOVE_CHANCE = 1e-4


def read_move(reply: str, actions: Sequence[str] = MOVES) -> np.ndarray | None:
    """Return the action in "Move: down" or "The answer is (B)", one-hot. A reply may also be just the action's name."""
    names = _names(actions)
    name, _ = _answer_and_confidence(_plain(_decode_json(answer(reply), names)), names)
    if name is None:
        return None
    return np.eye(len(names))[names.index(name)]


def read_probabilities(reply: str, actions: Sequence[str] = MOVES) -> np.ndarray | None:
    """Return the distribution in "down: 0.7, right: 0.3, up: 0, left: 0", or in an answer with a confidence.

    With four actions, "Answer: B" and "Confidence: 85%" give 0.05, 0.85, 0.05 and 0.05.
    """
    names = _names(actions)
    text = _plain(_decode_json(answer(reply), names))
    listed = _listed_probabilities(text, names)
    if listed is not None:
        return listed

    name, number = _answer_and_confidence(text, names)
    if name is None or number is None:
        return None
    confidence = _value(number)
    if "%" not in number and confidence > 10:  # a percentage may lack its sign
        confidence /= 100
    if confidence > 1:  # a bare 8 could be a percentage or a score out of 10
        return None
    return np.array(_spread(names.index(name), confidence, len(names)))


def _spread(chosen: int, confidence: float, actions: int) -> list[float]:
    """Give the chosen action the stated probability, and share the rest evenly. The calibrate command does this too.

    A confidence at or below chance counts as just above chance, so that the chosen action stays the most likely one.
    """
    if confidence < 1 / actions + 1e-9:
        confidence = 1 / actions + _ABOVE_CHANCE
    p = [(1 - confidence) / (actions - 1)] * actions
    p[chosen] = confidence
    return p


def _answer_and_confidence(text: str, names: list[str]) -> tuple[str | None, str | None]:
    """Return the action that ends the reply, and the number in any confidence right before or after that action."""
    text, confidence = _without_final_confidence(text)
    action = rf"(?:[-•] )?[(\[ ]{{0,3}}(?:option \(?)?(?P<action>{_any_of(names)})"  # down, (b), option b
    if name_alone := re.fullmatch(rf"(?:#+ )?{action}{_PUNCTUATION}", text):
        return name_alone["action"], confidence

    statement = rf"(?:{_LABEL}){{1,3}}{action}"
    found = _last_statement(statement, text)
    if found is None:
        return None, None
    name = found["action"]
    rest = text[found.end() :]
    option = _option_text(rest[:_LONGEST_OPTION], names) if re.fullmatch("[a-z]", name) else ""
    if not re.fullmatch(_PUNCTUATION, rest.removeprefix(option)):
        return None, None
    if re.search(r"\w \Z", rest):  # the confidence is part of the option, as in "C. It holds with 95% confidence"
        return name, None
    if confidence is None:
        earlier, confidence = _without_final_confidence(text[: found.start()])
        is_in_a_sentence = re.search(r"\w \Z", earlier)
        follows_another_answer = re.search(rf"{statement}[^\n]*+\W*+\Z", earlier[-_LONGEST_OPTION:])
        if is_in_a_sentence or follows_another_answer:
            confidence = None
    return name, confidence


def _without_final_confidence(text: str) -> tuple[str, str | None]:
    """Split a final confidence off the text. Return the remaining text, and the confidence's number or None."""
    found = re.compile(rf"(?:{_CONFIDENCE}){_PUNCTUATION}\Z").search(text, max(len(text) - 200, 0))
    if found is None or _is_disowned(found):
        return text, None
    return text[: found.start()], found[1] or found[2]


def _listed_probabilities(text: str, names: list[str]) -> np.ndarray | None:
    """Return the probabilities that end the reply. They may stand on one line, or on one line for each action."""
    text, _ = _without_final_confidence(text)
    action = rf"(?:probability of |option |p ?[(\[] ?)?\(?({_any_of(names)}) ?[)\]]?"  # down, P(down)
    pair = rf"{action} ?(?:[:=≈|→–—]|- )[ ~≈]*({_NUMBER})"  # down: 0.7
    on_one_line = rf"{pair}(?:[,;| ]{{1,5}}(?:and )?{pair})+"
    next_line = r"[,;.| ]{0,3}\n(?:\d\d?[.)] |[^\w\n]{0,4}?)"  # with its number, its bullet or a table's bars
    one_a_line = rf"{pair}(?:{next_line}{pair}(?=[^\w\n]*+$))+"

    found = _last_statement(rf"(?:{_LABEL}){{0,3}}[(\[ ]{{0,3}}(?P<list>{on_one_line}|{one_a_line})", text)
    if found is None or not re.fullmatch(_PUNCTUATION, text[found.end() :]):
        return None
    return _distribution(re.findall(pair, found["list"]), names)


def _last_statement(form: str, text: str) -> re.Match[str] | None:
    """Return the last statement of this form, or None if it is missing or may be only a remark (rules 2 and 4)."""
    statements = []
    for found in re.finditer(rf"(?m)(?P<opening>{_OPENS_SENTENCE})?{form}", text):
        if _opens_sentence(found) or not _is_disowned(found):
            statements.append(found)
    if not statements:
        return None
    *earlier, last = statements
    if _opens_sentence(last) or not earlier:
        return last
    shares_its_sentence = not re.search(r"[.!?。\n]", text[earlier[-1].end() : last.start()])
    if shares_its_sentence or any(map(_opens_sentence, earlier)):
        return None
    return last


def _opens_sentence(statement: re.Match[str]) -> bool:
    return statement["opening"] is not None


def _is_disowned(statement: re.Match[str]) -> bool:
    """Return whether the statement follows a possessive or a negation. The 's in "here's my move" does not count."""
    words_before = statement.string[max(statement.start() - 80, 0) : statement.start()]
    if re.search(rf"{_POSSESSIVE}\Z", words_before):
        return not statement[0].startswith(("my ", "the "))
    return re.search(rf"{_NEGATION}\Z", words_before) is not None


def _option_text(rest: str, names: list[str]) -> str:
    """Return the option's text that follows its letter, such as ". vitamin d". This is at most one sentence."""
    if not re.match(r" ?[.):\]]{1,2} | [-–—] | \(", rest):  # "Answer: A good question" does not name option A
        return ""
    sentence_ends = r"\n|\?|(?<=\w\w)[.!] "  # but not after the initial in "E. coli"
    letter = rf"\(?{_any_of(names)}"
    another_option = rf"\w[,;/ (]{{1,3}}{letter}[.:] \w|\bor (?:option )?{letter}(?! \w)"  # iron or c. zinc
    another_answer = rf"(?<=\w): | \(?[a-z]\)|answer is|{another_option}"
    return re.split(f"{sentence_ends}|{another_answer}", rest)[0]


def _distribution(pairs: list[tuple[str, str]], names: list[str]) -> np.ndarray | None:
    """Normalise the (action, number) pairs. Return None if an action repeats, or the sum is far from both 1 and 100."""
    said = {name: _value(number) for name, number in pairs}
    tolerance = 0.1
    if len(said) < len(names):
        tolerance = 0.011  # an action may be left out only if the other actions take all the probability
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
    """Return the names of the actions in lower case and without markup, as _plain() writes a reply."""
    if isinstance(actions, str) or len(actions) < 2 or not all(isinstance(action, str) for action in actions):
        raise ValueError(f"the actions are {actions!r:.60}. Give a list of two or more strings.")
    names = [_plain(action) for action in actions]
    if "" in names or len(set(names)) < len(names):
        raise ValueError(
            f"the actions {list(actions)!r:.60} include an empty or repeated name, once case and markup are ignored. "
            "Give each action a distinct name."
        )
    return names


def _any_of(names: list[str]) -> str:
    """Return a pattern that matches any one whole name, so "c" does not match in "cat" or "c++".

    The longest name wins, so the action "no, never" is not read as the action "no".
    """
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
_JSON_OBJECT = r'\{\s*(?=")(?:[^{}"\\]|"(?:[^"\\]|\\.)*+")*+\}'  # an object with no other object inside it
_MARKUP = [  # (pattern, replacement), applied in this order
    (r"\\\\|\\(?:begin|end)\{\w+\*?\}|<br ?/?>", "\n"),  # line breaks in LaTeX and HTML
    (r"(?m)^> .*\n(?=\s*\S)|~~[^~]*~~", ""),  # quoted lines, except a final line, and struck-out text
    (r"\\boxed|<answer>|<move>|<\|begin_of_box\|>", " answer: "),  # a boxed answer counts as "answer: ..."
    (r"\\[dt]?frac\{([\d.]+)\}\{([\d.]+)\}", r"\1/\2"),
    (r"\\approx", "="),
    (r"\\[a-z]+|\\[()\[\],;!]|[{}_]|</?[a-z_]+>|<\|?[\w▁]+\|>", " "),  # other LaTeX, tags and end tokens
    (r"[‘’ʼ′]", "'"),  # a model may write an action's name with typographic apostrophes and hyphens
    (r"[\u2010\u2012\u2212]|(?<=[^\W\d])[–—](?=[^\W\d])", "-"),
    (r"[\u00ad\u200b\u2060]", ""),  # invisible marks for line breaking
    (r"""[*`"“”$&\\]|(?<!\w)'|'(?!\w)""", ""),  # emphasis and quotation marks, but not apostrophes
]


def answer(reply: str) -> str:
    """Return the reply without its inline reasoning, even if the reasoning lacks its opening or its closing mark."""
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
        if not kept:
            return found[0]
        for field, value in fields:
            if _plain(field) == "confidence" and re.fullmatch(_NUMBER, _plain(str(value))):
                kept.append(f"{field}: {value}")
        # More fields follow. Start a new line, so that rule 4 does not take a later field for the answer.
        if text.startswith(",", found.end()):
            return "\n" + ", ".join(kept)
        return ", ".join(kept)

    return re.sub(_JSON_OBJECT, decode, text)


def _plain(text: str) -> str:
    """Return the text in lower case, without markup, repeated spaces or empty lines."""
    text = unicodedata.normalize("NFKC", text).lower()  # full-width marks become ordinary
    for pattern, replacement in _MARKUP:
        text = re.sub(pattern, replacement, text)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    return "\n".join(line for line in lines if line)
