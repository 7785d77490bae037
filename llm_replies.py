"""Reading a move or probabilities from a chat model's reply."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# Reading replies. None means unreadable, and the model is asked again: there is never a guess.
#   1. Remove the reasoning, the markup and the quotations.
#   2. Find the statements of the kind that was asked for, and skip those that are someone else's or only supposed.
#   3. Read the last one. If it differs from an earlier one, it must clearly be a revision.
#   4. What follows it may hold no second thoughts, no other number, and no other action except to rule that out.


def answer(reply: str) -> str:
    """A reply without its inline reasoning, of which the opening or the closing mark may be missing."""
    after_reasoning = re.split(_REASONING_CLOSES, reply)[-1]
    return re.split(_REASONING_OPENS, after_reasoning)[0].strip()


def _move(reply: str, strict: bool, names: tuple[str, ...]) -> list[float] | None:
    text = re.sub(_ANSWER_BOX, " answer: ", answer(reply))
    if "a" in names:
        text = re.sub(_ARTICLE, "an ", text)
    text = _plain(text)
    statement = _final(_choices(text, names), text, strict)
    if statement is None or (strict and _disputes_choice(text, statement, names)):
        return None
    return [statement.p.get(name, 0.0) for name in names]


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
        raise ValueError(f"the actions are {actions!r:.60}: give a list of two or more strings")
    names = tuple(_plain(action) for action in actions)
    if "" in names or len(set(names)) < len(names):
        raise ValueError(f"the actions {list(actions)!r:.60} differ only in case or markup: give them clearer names")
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
