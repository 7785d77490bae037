"""Reading a chat model's replies."""

import json
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llm
from tests.chat_server import LETTERS

AWKWARD = ["yes", "no", "no, never", "not sure", "C", "C++", "N/A", "wait", "yes (partly)"]

NUMBERS = ["1", "2", "-1", "10"]

OWN = "down: 0.6, right: 0.3, up: 0.1, left: 0"

OTHER = "down: 0.1, right: 0.8, up: 0.05, left: 0.05"


def move_in(reply, actions=llm.MOVES):
    one_hot = llm.read_move(reply, actions)
    return None if one_hot is None else actions[one_hot.argmax()]


class TestReadingReplies:
    @pytest.mark.parametrize(
        "reply",
        [
            "Right is a wall.\n**Move:** Down.",
            "The cell below is open. Move: down",
            "Therefore, my move is down.",
            "Move: down<｜end▁of▁sentence｜>",
            "Final answer: The answer is (down)",
            "#### Move\n- down",
            "Move: down\nThe cell is open.\nMove: down",
            "**Down**.",
            "<think>Move: up</think>\nDOWN",
            "<|channel|>analysis<|message|>Move: up<|end|><|channel|>final<|message|>down<|return|>",
            "It is open.\n\\[\\boxed{\\text{down}}\\]",
            "<answer>down</answer>",
            "It is open.\n\n> **Move: down**",
            "Move: ~~right~~ down",
            "Ｍｏｖｅ：down。",
            '```json\n{"reasoning": "It fails.\\nMove: right", "move": "down"}\n```',
            '{"move": "down", "reasoning": "Right is a wall.", "confidence": 0.8}',
            "Partner's move: right. I see a wall there.\nMove: down",
            "My partner wrote:\n> It is open.\n> Move: right\nI see a wall.\nMove: down",
            "Move: right\nNo, that is a dead end.\nMove: down",
            "Next move: down",
            "So my answer is: Move: down",
            "Here's my move: down",
            "Partner’s move: right\nRight is not open so my next move: down",
        ],
    )
    def test_a_move_is_read(self, reply):
        assert move_in(reply) == "down"

    @pytest.mark.parametrize(
        "reply",
        [
            "",
            "All right, I give up.",
            "Open moves:\ndown\nright",
            "Partner's move: right",
            "I don't think the answer is up.",
            "Move: down or right",
            "Move: down?",
            "Move: down\nAfter that, the move is right.",
            "Move: down\nAlternatively, Move: right",
            "Move: down\nIt is open; Move: right",
            "Your partner proposes down. That move is right.",
            "Up and right are walls, so only one move is left.",
            "Answer: Up to you",
            "Move: right\nFinal decision: down",
            "Move: right. Wait, that is a wall.",
            "Move: right\nMove: south",
            "Move: right\nOnce there, my next move: down",
            "Move: right\n> Move: down",
            "My partner’s latest move: down",
            "Their move: down",
            "Walls to remove: down",
            '{"move": "right", "final_decision": "down"}',
        ],
    )
    def test_an_unclear_move_is_unreadable(self, reply):
        assert move_in(reply) is None

    @pytest.mark.parametrize(
        "reply, p",
        [
            ("**Down**: 70%, right: 29.5%, up: .5%, left: 0%", [0.7, 0.295, 0.005, 0]),
            ("LEFT = 0.1\nUp: 0.2\n- right: 0.3\n- down: 0.4.", [0.4, 0.3, 0.2, 0.1]),
            ("1. down: 0.4\n2. right: 0.6", [0.4, 0.6, 0, 0]),
            ("Probability of down: 0.6\nProbability of right: 0.4", [0.6, 0.4, 0, 0]),
            ('{"down": 60, "right": 40, "up": 0, "left": 0}', [0.6, 0.4, 0, 0]),
            ('{"probabilities": {"down": 0.6, "right": 0.4}}', [0.6, 0.4, 0, 0]),
            ("{'right': 1/4, 'down': 3/4}", [0.75, 0.25, 0, 0]),
            ("$P(\\text{down}) = \\frac{4}{5}$ and $P(\\text{up}) = 20\\%$", [0.8, 0, 0.2, 0]),
            ("| Move | P |\n|---|---|\n| down | 0.4 |\n| right | 0.6 |", [0.4, 0.6, 0, 0]),
            ("down: 0.5, right: 0.5, up: 0.1, left: 0", [5 / 11, 5 / 11, 1 / 11, 0]),
            (f"Final probabilities: {OWN}", [0.6, 0.3, 0.1, 0]),
            (f"Updated probabilities: {OWN}", [0.6, 0.3, 0.1, 0]),
            (f"My partner sent\n{OTHER}\nI see a wall.\n{OWN}", [0.6, 0.3, 0.1, 0]),
            (f"Partner's probabilities: {OTHER}. I see a wall there.\n{OWN}", [0.6, 0.3, 0.1, 0]),
            (f"Partner's probabilities: down: 0, right: 0.9, up: 0.1, left: 0\n{OWN}", [0.6, 0.3, 0.1, 0]),
            (f"Steps to the goal:\ndown: 7\nright: 9\n{OWN}", [0.6, 0.3, 0.1, 0]),
        ],
    )
    def test_probabilities_are_read(self, reply, p):
        assert llm.read_probabilities(reply) == pytest.approx(p)

    @pytest.mark.parametrize(
        "reply",
        [
            "",
            "[0.5, 0.5, 0, 0]",
            "0% down 90% right 10% up 0% left",
            "down: 0,7; right: 0,3; up: 0; left: 0",
            "down: 0.6-0.7, right: 0.4-0.3",
            "down: 1.2, right: -0.2, up: 0, left: 0",
            "down: 0, right: 0, up: 0, left: 0",
            "down: 0.6, right: 0.35",
            "down: 0.2, right: 0.4, down: 0.6",
            "down: 0.6, right: 0.3, up or left: 0.1",
            "| Move | Theirs | Mine |\n| down | 0.1 | 0.7 |\n| right | 0.9 | 0.3 |",
            "Chance of a wall down: 0.7\nChance of a wall right: 0.3",
            "My partner's probabilities: down: 0, right: 0.9, up: 0.1, left: 0",
            f"{OTHER}\nFinal: 60% down, 40% right",
            f"{OWN}\nA bolder version: {OTHER}",
            f"Partner's probabilities:\n{OTHER}",
            f"{OWN}\nIf the cell below is a wall, {OTHER}",
        ],
    )
    def test_unclear_probabilities_are_unreadable(self, reply):
        assert llm.read_probabilities(reply) is None

    @pytest.mark.parametrize(
        "reply",
        [
            '{"posterior": {"yes": 0.7, "no": 0.3}, "prior": {"yes": 0.2, "no": 0.8}}',
            "Probability of yes: 0.5 (90% interval [0.35, 0.65])",
        ],
    )
    def test_other_numbers_are_no_forecast(self, reply):
        assert llm.read_probabilities(reply, ["yes", "no"]) is None

    @pytest.mark.parametrize(
        "reply, actions, choice",
        [
            ("Answer: C. Vitamin D", LETTERS, "C"),
            ("The answer is (B) Vitamins A and D.", LETTERS, "B"),
            ("**Answer: B) E. coli**", LETTERS, "B"),
            ("The historian argues that the answer is A) the treaty.\nThe likelier answer is (C).", LETTERS, "C"),
            ("The answer is A) the treaty. It is C, though.", LETTERS, None),
            ("Answer: A. Final decision: C", LETTERS, None),
            ("The answer is (A) or (B).", LETTERS, None),
            ("The answer is \\boxed{A} and \\boxed{C}.", LETTERS, None),
            ("So we get \\boxed{A}, or else \\boxed{C}.", LETTERS, None),
            ("Answer: A. Iron or C. Zinc", LETTERS, None),
            ("Answer: A. Iron, B. Zinc", LETTERS, None),
            ("Answer: A (or C)", LETTERS, None),
            ("Answer: B. An acid or a base", LETTERS, "B"),
            ("Answer: A good choice is hard to find.", LETTERS, None),
            ("Answer: B\nA makes more sense.", LETTERS, None),
            ("So we choose \\boxed{C}", LETTERS, "C"),
            ("\\boxed{a + b}", LETTERS, None),
            ("Answer: no idea", AWKWARD, None),
            ("Answer: C#", AWKWARD, None),
            ("Answer: 1.5", NUMBERS, None),
            ("Answer: -2", NUMBERS, None),
        ],
    )
    def test_actions_are_told_from_words(self, reply, actions, choice):
        assert move_in(reply, actions) == choice

    @pytest.mark.parametrize(
        "opens, closes",
        [
            ("<mm:think>", "</mm:think>"),
            ('<think mode="deep">\n', "</think >"),
            ("<x-ai:Reasoning_Trace effort='high' hidden>", "</x-ai:Reasoning_Trace>"),
            ("[THINK level=2]", "[/THINK]"),
            ("◁a.thought▷", "◁/a.thought▷"),
            ("<|START_THINKING|>", "<|END_THINKING|>"),
            ("<|begin_of_thought|>", "<|end_of_thought|>"),
            ("<|channel|>analysis<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        ],
    )
    def test_a_reasoning_mark_may_have_any_prefix_and_attributes(self, opens, closes):
        assert move_in(f"{opens}Move: up") is None
        assert llm.read_probabilities(f"{opens}{OWN}") is None
        assert llm.answer(f"{opens}Move: up{closes}Move: down") == "Move: down"
        assert llm.answer(f"Move: up{closes}Move: down") == "Move: down"

    @pytest.mark.parametrize(
        "before", ["[I think so] ", "[thinking it over] ", "<think/>", "Since 1 < 2, I think > 0. "]
    )
    def test_what_only_looks_like_reasoning_hides_nothing(self, before):
        assert move_in(f"{before}\nMove: down") == "down"

    @pytest.mark.parametrize(
        "reply",
        [
            "Answer: B\nConfidence: 85%",
            "It fits.\nConfidence: 85%\nAnswer: B",
            "Answer: B (85% confident)",
            '{"answer": "B", "confidence": 0.85}',
            '{"confidence": "85%", "reason": "It fits.", "answer": "B"}',
            "**Answer:** B. Vitamin D\n**Confidence:** 85",
            "The answer is (B), with a confidence of .85.",
            "Answer: B with 85% confidence",
            "Partner's answer: A\nPartner's confidence: 60%\nAnswer: B\nConfidence: 85%",
        ],
    )
    def test_an_answer_with_a_confidence(self, reply):
        assert move_in(reply, LETTERS) == "B"
        assert llm.read_probabilities(reply, LETTERS) == pytest.approx([0.05, 0.85, 0.05, 0.05])

    @pytest.mark.parametrize(
        "reply",
        [
            "Answer: B\nConfidence: 8",
            "Answer: B. Paris, 99,5% confident",
            "Answer: B. Paris (80–90% confident)",
            "Answer: B\nConfidence: 150%",
            "Partner's confidence: 60%\nAnswer: B",
            "Answer: A\nConfidence: 60%\nAnswer: B",
            "Answer: B. The effect holds with 95% confidence",
            '{"answer": "B", "confidence": "high"}',
        ],
    )
    def test_an_unclear_confidence_leaves_the_answer_alone_readable(self, reply):
        assert move_in(reply, LETTERS) == "B"
        assert llm.read_probabilities(reply, LETTERS) is None

    @pytest.mark.parametrize("confidence", ["50%", "0.2", "0"])
    def test_an_answer_at_or_below_chance_stays_the_most_likely(self, confidence):
        p = llm.read_probabilities(f"Answer: no\nConfidence: {confidence}", ["yes", "no"])
        assert 0.5 < p[1] < 0.501

    @pytest.mark.parametrize("actions", [["vänster", "höger"], ["左", "右"], ['a "b"', "c/d\\e"], ["🙂", "🙁"]])
    @pytest.mark.parametrize("form", ["{}", "```json\n{}\n```", "<think>Hm.</think>My reply:\n{}"])
    def test_json_is_decoded(self, actions, form):
        def reply(data):
            return form.format(json.dumps(data).replace("/", "\\/"))

        assert move_in(reply({"move": actions[1]}), actions) == actions[1]
        forecast = llm.read_probabilities(reply({actions[1]: 0.75, actions[0]: 2.5e-1}), actions)
        assert forecast.tolist() == [0.25, 0.75]

    @pytest.mark.parametrize("apostrophe, hyphen", ["'-", "’\u2011", "ʼ–"])
    def test_a_name_may_come_back_in_a_printers_marks(self, apostrophe, hyphen):
        actions = ["don't know", "non-toxic"]
        unsure, safe = f"don{apostrophe}t know", f"non{hyphen}toxic"
        assert [move_in(f"Answer: {name}", actions) for name in (unsure, safe)] == actions
        assert llm.read_probabilities(f"{safe}: 0.75, {unsure}: 0.25", actions).tolist() == [0.25, 0.75]
        assert move_in("Answer: don't know", [unsure, safe]) == unsure

    @pytest.mark.parametrize("actions", [["a", "A"], ["A", "A*"], ["a"], "ab", [0, 1], ["a", ""]])
    def test_actions_that_cannot_be_told_apart_are_refused(self, actions):
        with pytest.raises(ValueError, match="the actions"):
            llm.read_move("a", actions)

    @pytest.mark.parametrize("actions", [llm.MOVES, LETTERS, AWKWARD, NUMBERS])
    def test_a_dressed_answer_is_never_misread(self, actions):
        """What comes before an answer leaves it readable. What comes after may make it unreadable, but never wrong."""
        before = ["", "<think>@</think>", "My partner wrote:\n> Hm.\n> @\n\n", "My partner had @.\n", "It is 70%. "]
        markup = ["@", "**@**", "`@`", '"@"', "```\n@\n```", "$\\boxed{\\text{@}}$", "<answer>@</answer>", "- @."]
        after = ["\n(My partner had @.)", "\nIf I am wrong then @", "\n> @", "\nEarlier: @", "\n<think>@", " ~~@~~"]
        rng = random.Random(0)

        def choice():
            i = rng.randrange(len(actions))
            return f"{rng.choice(['Move', 'Answer', 'Final answer'])}: {actions[i]}", np.eye(len(actions))[i]

        def probabilities():
            p = np.bincount(rng.choices(range(len(actions)), k=20), minlength=len(actions)) / 20
            form = rng.choice(["{}: {:.2f}", "{} = {:.0%}", "P({}) = {:.2f}", "'{}': {:g}"])
            pairs = [form.format(action, x) for action, x in zip(actions, p, strict=True)]
            rng.shuffle(pairs)
            return rng.choice([", ", "; ", "\n"]).join(pairs), p

        for read, draw in (llm.read_move, choice), (llm.read_probabilities, probabilities):
            for _ in range(60):
                statement, right = draw()
                reply = rng.choice(before).replace("@", draw()[0].replace("\n", ", "))
                reply += rng.choice(markup).replace("@", statement)
                assert read(reply, actions) == pytest.approx(right), reply
                reply += rng.choice(after).replace("@", draw()[0].replace("\n", ", "))
                reading = read(reply, actions)
                assert reading is None or reading == pytest.approx(right), reply


# A reply's form is some lines, with @ for each statement.
LINES = ["@", "- @", "> @", "(@)", "Updated @", "My partner sent @", "Partner's @", "Well, @", "@ I think", "A wall."]
forms = st.lists(st.sampled_from(LINES), min_size=1, max_size=3).map("\n".join)
moves = st.sampled_from(np.eye(4).tolist())
forecasts = st.lists(st.integers(0, 3), min_size=20, max_size=20).map(
    lambda votes: np.bincount(votes, minlength=4) / 20
)


def as_move(p):
    return f"Move: {llm.MOVES[np.argmax(p)]}"


def as_list(p):
    return ", ".join(f"{move}: {x:g}" for move, x in zip(llm.MOVES, p, strict=True))


@pytest.mark.parametrize(
    "read, write, answers", [(llm.read_move, as_move, moves), (llm.read_probabilities, as_list, forecasts)]
)
@settings(max_examples=150)
@given(form=forms, data=st.data())
def test_whether_a_reply_is_read_never_depends_on_its_numbers_or_its_move(read, write, answers, form, data):
    said = [data.draw(answers) for _ in range(form.count("@"))]
    reading = read(form.replace("@", "{}").format(*map(write, said)))
    all_agree = read(form.replace("@", write([1, 0, 0, 0])))
    assert (reading is None) == (all_agree is None)
    assert reading is None or reading == pytest.approx(said[-1])
