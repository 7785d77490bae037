"""The chat speaker, the HTTP client and its cache."""

import functools
import hashlib
import heapq
import itertools
import json
import math
import os
import random
import re
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent import futures
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import requests

import collabgap
import llm
import llm_client
from bench import chat as bench
from experiments import migrate
from tests.chat_server import LETTERS, TOO_LONG, completion, failure
from tests.support import ROOT


class Clock:
    """Stands in for the client's clock and its `stop` event. Time passes only when a worker waits, and at no cost."""

    def __init__(self):
        self.now = 1.0
        self._stop = threading.Event()
        self.set = self._stop.set
        self.clear = self._stop.clear
        self.is_set = self._stop.is_set

    def monotonic(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(llm_client, "time", clock)
    return clock


@pytest.fixture
def connect(server, clock):
    """connect(**options) gives a client of the stand-in, on the test's clock."""
    clients = []

    def connect(model="m", kind=llm.Client, **options):
        options.setdefault("workers", 4)
        options.setdefault("timeout", 86_400)  # one worker's waits move the clock for all
        client = kind(model, server.url, **options)
        client._connection.stop = clock
        clients.append(client)
        return client

    yield connect
    for client in clients:
        client.close()


SITUATION = llm.Situation(["@..", "##.", "##*"], [])

PROMPT = llm.prompt(SITUATION, "solo")

EMPTY = (200, {}, {"choices": [{"message": {"content": ""}, "finish_reason": None}], "usage": {"total_tokens": 0}})

ANSWERED = llm_client._Response(200, reply=llm.Reply("OK"))

TROUBLE = [
    *(failure(status, {}) for status in (408, 429, 500, 502, 503, 504, 529)),
    failure(402, {"Retry-After": "5"}),
    failure(200, {}, code=502),
    (None, {}, b""),
]


def released_cache(server, replies):
    """An open cache as release 1.0 wrote it. Draw i of the prompt "Hi" has replies[i]."""
    cache = sqlite3.connect("released.sqlite", isolation_level=None)
    cache.executescript("PRAGMA user_version = 1; PRAGMA journal_mode = WAL")
    cache.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL)")
    request = '{"max_tokens": 2048, "messages": [{"content": "Hi", "role": "user"}], "model": "m", '
    request += '"reasoning_effort": "low", "temperature": 1.0}'
    for i, fields in enumerate(replies):
        key = hashlib.sha256(f'["{server.url}", {request}, {i}]'.encode()).hexdigest()
        reply = {"text": "", "tokens": 0, "retries": 0, "truncated": False, "rejected": ""} | fields
        cache.execute("INSERT INTO replies VALUES (?, ?)", [key, json.dumps(reply)])
    return cache


class SharedClock(Clock):
    """Runs one thread at a time: of those that wait, the one that is due first."""

    def __init__(self, pace):
        super().__init__()
        self.now = 0.0
        self.pace = pace
        self.sleeping = []  # a heap of (when it is due, a tie-breaker, its semaphore)
        self.polling = []
        self.order = itertools.count()

    def schedule(self, seconds):
        semaphore = threading.Semaphore(0)
        if seconds == llm_client._POLL:
            self.polling.append(semaphore)
        else:
            heapq.heappush(self.sleeping, (self.now + seconds, next(self.order), semaphore))
        return semaphore

    def wake_next(self):
        # Polls that would find it too early are skipped. There would be half a million of them.
        poll_at = max(self.now, self.pace._next_at, self.pace._paused_until) + llm_client._POLL / 2
        if self.polling and (not self.sleeping or poll_at < self.sleeping[0][0]):
            self.now = poll_at
            self.polling.pop(0).release()
        elif self.sleeping:
            self.now, _, semaphore = heapq.heappop(self.sleeping)
            semaphore.release()

    def wait(self, seconds):
        semaphore = self.schedule(seconds)
        self.wake_next()
        semaphore.acquire()


def simulate(monkeypatch, respond, seconds):
    """The times of the requests that 16 workers send through the client's own loop, on a simulated clock and network.

    respond(now) gives the response to a request. A reply takes 2 s.
    """
    connection = llm_client._Connection("http://simulated", "", 16, 300, lambda name: None)
    clock = SharedClock(connection._pace)
    sent_at = []

    def network(request):
        if clock.now >= seconds:
            clock.set()
            return llm_client._Response(200)
        sent_at.append(clock.now)
        response = respond(clock.now)
        clock.wait(2 if response.reply else 0.003)
        return response

    def work(start):
        start.acquire()
        try:
            while not clock.is_set():
                connection.send({"model": "m"}, set())
        except llm.ChatError:
            clock.set()
        finally:
            clock.wake_next()

    connection.stop = clock
    monkeypatch.setattr(connection, "_within_timeout", network)
    monkeypatch.setattr(llm_client, "time", clock)
    monkeypatch.setattr(llm_client, "random", random.Random(0))
    with futures.ThreadPoolExecutor(16) as pool:
        workers = [pool.submit(work, clock.schedule(0)) for _ in range(16)]
        clock.wake_next()
    for worker in workers:
        worker.result()
    return sent_at


def ask_about(client, protocol, actions):
    speak = llm.speaker(client, protocol, attempts=1, actions=actions, prompt=lambda view, _: view)
    return speak(["Well?"], None)[0][0].tolist()


def store_without_names(client, reading):
    """Leave the cache's one reply with this reading, in the form of releases 1.2 to 3.0."""
    client._cache.write("DELETE FROM readings")
    client._cache.write("INSERT INTO readings SELECT key, ? FROM replies", json.dumps(reading))


class TestChatSpeaker:
    def test_the_rare_action_rule(self):
        p = np.array([[0.1, 0.2, 0.6, 0.1], [0.4, 0.3, 0.3, 0]])
        assert llm.rare_action_rule(p).tolist() == [[0.5, 0.5, 0, 0], [0.4, 0.3, 0.3, 0]]
        assert np.isnan(llm.rare_action_rule(np.full((1, 4), np.nan))).all()

    def test_a_message_is_read_as_meant(self):
        assert "proposes: left\n" in llm.prompt(SITUATION, "action", "left")
        assert "proposes: left\n" in llm.prompt(SITUATION, "action", [0, 0, 0, 1])

    @pytest.mark.parametrize(
        "protocol, received",
        [("action", 3), ("action", "west"), ("prob", "left"), ("prob", [np.nan] * 4), ("full", [1]), ("probs", None)],
    )
    def test_a_message_of_the_wrong_kind_is_refused(self, protocol, received):
        with pytest.raises(llm.ChatError):
            llm.prompt(SITUATION, protocol, received)

    def test_a_task_of_ones_own_needs_its_prompt(self, connect):
        with pytest.raises(llm.ChatError, match="give a prompt"):
            llm.speaker(connect(), "action", actions=LETTERS)
        with pytest.raises(llm.ChatError, match="not a Situation"):
            llm.speaker(connect(), "action")(["a document"], None)

    def test_equal_views_get_independent_replies_that_replay(self, server, connect):
        server.fault = lambda body: completion(f"Answer: {LETTERS[body['seed'] % 4]}")
        speak = llm.speaker(connect(), "sampled", samples=5, actions=LETTERS, prompt=lambda view, received: view)
        forecast, _ = speak(["Which?"] * 3, None)
        assert len({body["seed"] for body in server.seen}) == 15
        counts = np.bincount([body["seed"] % 4 for body in server.seen], minlength=4)
        assert 5 * forecast.sum(0) == pytest.approx(counts)
        assert np.array_equal(speak(["Which?"] * 3, None)[0], forecast)
        assert len(server.seen) == 15

    def test_an_unreadable_reply_ends_its_conversation_alone(self, server, connect):
        replies = {"easy": "<thinking>Answer: A</thinking>It fits.\nAnswer: B", "hard": "Hello."}
        server.fault = lambda body: completion(replies[body["prompt"][:4]])
        client = connect()
        options = {"attempts": 2, "actions": LETTERS, "prompt": lambda view, received: f"{view}: {received}"}
        speakers = [llm.speaker(client, "full", k, **options) for k in (1, 2)]
        forecast = collabgap.converse(speakers, [["easy", "hard"]])[-1].forecast
        assert forecast[0].tolist() == [0, 1, 0, 0]
        assert np.isnan(forecast[1]).all()
        assert [client.usage[name] for name in ("calls", "unreadable", "lost")] == [4, 2, 1]
        assert server.seen[-1]["prompt"] == "easy: It fits.\nAnswer: B"  # without the hidden reasoning

    @pytest.mark.parametrize("later_reading", [None, np.eye(4)[0]])
    def test_a_run_replays_whatever_becomes_of_the_reader(self, server, connect, monkeypatch, later_reading):
        server.first(completion("Hm."), completion("Move: left"), completion("Hm."), completion("Hm."))
        client = connect(workers=1)
        first, _ = llm.speaker(client, "action", attempts=2, prompt=lambda view, _: view)(["a", "b"], None)
        monkeypatch.setattr(llm, "read_move", lambda *args: later_reading)
        again, _ = llm.speaker(client, "action", attempts=2, prompt=lambda view, _: view)(["a", "b"], None)
        assert np.array_equal(again, [[0, 0, 0, 1], [math.nan] * 4], equal_nan=True)
        assert np.array_equal(again, first, equal_nan=True)
        assert len(server.seen) == 4

    @pytest.mark.parametrize("is_from_3_0", [False, True])
    @pytest.mark.parametrize("protocol, reply, yes", [("prob", "yes: 0.8, no: 0.2", 0.8), ("action", "Answer: yes", 1)])
    def test_stored_readings_follow_the_actions_names(self, server, connect, protocol, reply, yes, is_from_3_0):
        server.always(completion(f"My partner's answer: no.\n{reply}"))
        client = connect()
        assert ask_about(client, protocol, ["yes", "no"]) == pytest.approx([yes, 1 - yes])
        if is_from_3_0:
            store_without_names(client, [yes, 1 - yes])
        assert ask_about(client, protocol, ["no", "yes"]) == pytest.approx([1 - yes, yes])
        assert ask_about(client, protocol, ["no", "maybe", "yes"]) == pytest.approx([1 - yes, 0, yes])
        assert ask_about(client, protocol, ["yes", "no"]) == pytest.approx([yes, 1 - yes])
        assert len(server.seen) == 1

    def test_a_reply_is_read_anew_for_other_actions_or_another_protocol(self, server, connect):
        server.always(completion("yes: 0.8, no: 0.2"))
        client = connect()
        assert np.isnan(ask_about(client, "prob", ["yse", "no"])).all()
        assert np.isnan(ask_about(client, "action", ["yes", "no"])).all()
        assert ask_about(client, "prob", ["yes", "no"]) == [0.8, 0.2]

    @pytest.mark.parametrize(
        "reply",
        [
            "Answer: yes\nMy partner said:\nAnswer: no",
            "Answer: yes, I think.\nThe answer is no",
            "Answer: yes\nI am sure.",
        ],
    )
    def test_an_earlier_releases_reading_holds_whatever_todays_rules_say(self, server, connect, reply):
        server.always(completion(reply))
        client = connect()
        ask_about(client, "action", ["yes", "no"])
        store_without_names(client, [1, 0])
        assert ask_about(client, "action", ["yes", "no"]) == [1, 0]
        store_without_names(client, None)
        assert np.isnan(ask_about(client, "action", ["yes", "no"])).all()

    @pytest.mark.parametrize("bad, forecast, lost", [(1, [1, 0, 0, 0], 0), (3, [math.nan] * 4, 1)])
    def test_a_sampled_conversation_needs_one_readable_sample(self, server, connect, bad, forecast, lost):
        server.first(*[completion("Not sure.")] * bad, *[completion("Move: down")] * (3 - bad))
        for _ in range(2):
            client = connect(cache="replies.sqlite")
            said, _ = llm.speaker(client, "sampled", samples=3, attempts=1)([SITUATION], None)
            assert np.array_equal(said, [forecast], equal_nan=True)
            assert [client.usage["unreadable"], client.usage["lost"], len(server.seen)] == [bad, lost, 3]

    @pytest.mark.parametrize("prompts, most_requests", [(1, 10), (300, 70)])
    def test_a_server_that_ignores_the_seed_stops_a_sampled_run(self, server, connect, prompts, most_requests):
        server.always(completion("The cell below is open. " * 6 + "Move: down"))
        for _ in range(2):  # the cached replies are no better
            with pytest.raises(llm.ChatError, match="ignores the seed"):
                llm.speaker(connect(cache="replies.sqlite"), "sampled")([SITUATION] * prompts, None)
        assert len(server.seen) <= most_requests

    @pytest.mark.parametrize("reply", ["Move: down", "The cell below is open. " * 6 + "({seed}). Move: down"])
    def test_samples_may_agree_if_they_are_short_or_differ_in_their_words(self, server, connect, reply):
        server.fault = lambda body: completion(reply.format(**body))
        assert llm.speaker(connect(), "sampled")([SITUATION] * 8, None)[0].tolist() == [[1, 0, 0, 0]] * 8

    def test_a_prompts_samples_are_asked_together(self, server, connect):
        server.fault = lambda body: completion(f"Move: {body['prompt']}")
        speak = llm.speaker(connect(workers=1), "sampled", samples=3, prompt=lambda view, _: view)
        assert speak(["up", "down"], None)[0].argmax(1).tolist() == [2, 0]
        assert [body["prompt"] for body in server.seen] == ["up"] * 3 + ["down"] * 3

    def test_the_partner_hears_no_reasoning(self, server, connect):
        server.always(completion("<mm:think>secret</mm:think>Move: down"))
        assert llm.speaker(connect(), "full")([SITUATION], None)[1] == ["Move: down"]

    def test_json_in_the_reasoning_field_is_read_only_if_json_was_asked_for(self, server, connect):
        message = {"content": "", "reasoning_content": '{"move": "down"}'}
        server.always(completion("", {"completion_tokens": 6}, message=message))
        assert llm.speaker(connect(), "action", structured=True)([SITUATION], None)[0].tolist() == [[1, 0, 0, 0]]
        assert np.isnan(llm.speaker(connect(), "action")([SITUATION], None)[0]).all()

    @pytest.mark.parametrize("protocol", ["prob", "action"])
    @pytest.mark.parametrize("ending", ["abort", "length", "content_filter", "a_reason_of_its_own"])
    def test_an_interrupted_reply_is_never_read(self, server, connect, protocol, ending):
        interrupted, whole = {
            "prob": ("down: 0.6, right: 0.3, up: 0.01, left: 0.0", "down: 0, right: 0, up: 0, left: 1"),
            "action": ("Move: up", "Move: left"),
        }[protocol]
        server.first(completion(interrupted, finish_reason=ending), completion(whole, finish_reason="stop"))
        assert llm.speaker(connect(workers=1), protocol)([SITUATION], None)[0].tolist() == [[0, 0, 0, 1]]

    @pytest.mark.parametrize("fails_probes", [True, False])
    @pytest.mark.parametrize(
        "fault, cause",
        [
            (completion("Move: up", finish_reason="abort"), "abort"),
            (completion("Move: up", {"completion_tokens": 624}, finish_reason="length"), "server's context"),
        ],
    )
    def test_a_rerun_on_a_mended_server_loses_nothing(self, server, connect, fault, cause, fails_probes):
        def speak():
            client = connect(cache="replies.sqlite", workers=1)
            return llm.speaker(client, "action", prompt=lambda view, _: f"question {view}")(range(2), None)[0]

        server.fault = lambda body: fault if fails_probes or "question" in body["prompt"] else None
        with pytest.raises(llm.ChatError, match=cause) as caught:
            speak()
        assert "--max-tokens" not in str(caught.value)
        server.always(completion("Move: down"))
        assert speak().tolist() == [[1, 0, 0, 0]] * 2

    def test_a_schema_holds_the_users_actions(self, server, connect):
        server.always(completion('{"N/A": 0.25, "no, never": 0.75}'))
        options = {"structured": True, "actions": ["no, never", "N/A"], "prompt": lambda view, received: view}
        forecast, _ = llm.speaker(connect(), "prob", **options)(["Well?"], None)
        assert forecast.tolist() == [[0.75, 0.25]]
        assert server.seen[0]["response_format"]["json_schema"]["schema"]["required"] == ["no, never", "N/A"]


class TestChatClient:
    def test_requests_overlap_and_draws_stay_apart(self, server, connect):
        together = threading.Barrier(10, timeout=60)

        def answer_together(body):
            together.wait()
            return completion(str(body["seed"]))

        server.fault = answer_together
        for _ in range(2):
            client = connect(cache="replies.sqlite", workers=10)
            replies = client.map(functools.partial(client.ask, PROMPT), range(10))
            assert len(set(replies)) == len(server.seen) == 10

    def test_one_call_from_many_workers_is_paid_once(self, server, connect):
        client = connect()
        client.map(client.ask, [PROMPT] * 16)
        assert len(server.seen) == 1

    def test_a_system_message_is_sent_and_makes_a_new_call(self, server, connect):
        connect(cache="replies.sqlite").ask(PROMPT)
        connect(cache="replies.sqlite", system="Be brief.").ask(PROMPT)
        assert server.seen[1]["messages"] == [{"role": "system", "content": "Be brief."}, *server.seen[0]["messages"]]

    # Rate limits

    def test_a_rate_limit_is_no_failure_and_is_reported_once(self, server, connect, caplog):
        server.first(*[failure(429, message="too fast")] * 12)
        assert connect().ask(PROMPT).retries == 0
        assert caplog.text.count("too fast") == 1

    @pytest.mark.parametrize("retry_after", [True, False])
    @pytest.mark.parametrize(
        "limit, possible, most_refused",
        [
            (bench.fixed_window, bench.ALLOWED, 150),
            (functools.partial(bench.token_bucket, 98), bench.ALLOWED, 150),
            (functools.partial(bench.token_bucket, 1), bench.ALLOWED, 150),
            (bench.at_random, bench.UNLIMITED, 300),
        ],
    )
    def test_the_pace_settles_near_the_limit(self, monkeypatch, limit, possible, most_refused, retry_after):
        seconds_until_allowed = limit()
        refusals = []

        def respond(now):
            wait = seconds_until_allowed(now)
            if not wait:
                return ANSWERED
            refusals.append(now)
            return llm_client._Response(429, wait=math.ceil(wait) if retry_after else 0)

        sent_at = simulate(monkeypatch, respond, seconds=300)
        assert len(sent_at) - len(refusals) >= 0.85 * 5 * possible
        assert len(refusals) <= most_refused

    @pytest.mark.parametrize("status", [429, 503])
    def test_two_refusals_in_a_row_hold_back_all_workers(self, monkeypatch, status):
        refusals = [llm_client._Response(status, wait=30)] * 2
        sent_at = simulate(monkeypatch, lambda now: refusals.pop() if refusals else ANSWERED, seconds=35)
        assert not [now for now in sent_at if 1 < now < 30]
        assert max(sent_at) > 30

    def test_all_workers_stop_after_two_minutes_of_trouble(self, monkeypatch):
        sent_at = simulate(monkeypatch, lambda now: llm_client._Response(503), seconds=300)
        assert 120 < max(sent_at) < 130

    def test_single_refusals_slow_nobody_down(self, server, connect, caplog):
        server.fault = lambda body: failure(429) if len(server.seen) % 5 == 0 else None
        client = connect(workers=1)
        assert all(reply.text for reply in client.map(functools.partial(client.ask, PROMPT), range(12)))
        assert len(server.seen) == 14
        assert not caplog.text

    # A server in trouble

    @pytest.mark.parametrize("fault", TROUBLE)
    def test_trouble_that_passes_changes_no_reply(self, server, connect, clock, fault):
        def echo_the_seed(body):
            return completion(str(body["seed"]))

        server.fault = echo_the_seed
        healthy = connect().ask(PROMPT, 1)
        client = connect()
        client.ask(PROMPT, 0)
        server.fault = lambda body: fault if clock.now < 20 else echo_the_seed(body)
        assert client.ask(PROMPT, 1) == healthy

    @pytest.mark.parametrize("fault", [failure(502, {}), (None, {}, b"")])
    def test_trouble_that_lasts_stops_the_run_and_loses_no_call(self, server, connect, clock, fault):
        server.fault = lambda body: None if body["prompt"] == "lucky" else fault
        client = connect(workers=1)
        with pytest.raises(llm.ChatError, match="run again"):
            client.map(client.ask, ["lucky", "unlucky"])
        assert 119 < clock.now < 130
        assert not client.rejections
        server.first(fault)
        assert client.ask("unlucky").text == "OK"

    @pytest.mark.parametrize("fault, seconds", [(failure(504, {}), 150), (failure(503, {}), 0), ((None, {}, b""), 0)])
    def test_trouble_with_one_prompt_loses_that_call_alone(self, server, connect, clock, fault, seconds):
        def fail_on_one(body):
            if body["prompt"] == "unlucky":
                clock.now += seconds
                return fault

        server.fault = fail_on_one
        for _ in range(2):  # a rerun ends too
            client = connect(cache="replies.sqlite", workers=1)
            replies = client.map(client.ask, ["lucky", "unlucky", "late"])
            assert [reply.text for reply in replies] == ["OK", "", "OK"]
        assert len({body["seed"] for body in server.seen if body["prompt"] == "unlucky"}) == 6 + 1

    def test_random_trouble_loses_nothing_and_leaves_the_pace(self, server, connect, clock):
        rng = random.Random(0)
        server.fault = lambda body: failure(503, {}) if rng.random() < 0.4 else None
        client = connect(workers=1)
        assert set(client.map(client.ask, [str(i) for i in range(30)])) == {llm.Reply("OK", 7)}
        assert len({body["seed"] for body in server.seen if body["prompt"].isdigit()}) == 30
        server.first()
        clock.now += 8
        recovered_at = clock.now
        client.map(client.ask, ["a", "b", "c"])
        assert clock.now == recovered_at

    @pytest.mark.parametrize(
        "header",
        [
            {"Retry-After": "30"},
            {"Retry-After": "29.5"},
            {"retry-after-ms": "30000"},
            {"Retry-After": "Thu, 01 Jan 1970 00:00:30 GMT"},
        ],
    )
    def test_a_demanded_wait_is_honoured(self, server, connect, clock, monkeypatch, header):
        monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(time=lambda: 0))
        server.first(failure(503, header))
        start = clock.now
        connect().ask(PROMPT)
        assert clock.now - start == pytest.approx(30)

    def test_an_address_where_nothing_listens_is_an_error_soon(self, server, connect, clock):
        server.stop()
        with pytest.raises(llm.ChatError, match="the address"):
            connect().ask(PROMPT)
        assert clock.now < 5

    @pytest.mark.parametrize("workers", [1, 4])
    @pytest.mark.parametrize("fault", [failure(401), failure(429, code="insufficient_quota")])
    def test_a_wrong_key_or_an_empty_account_costs_one_request_a_worker(self, server, connect, fault, workers):
        server.always(fault)
        client = connect(workers=workers)
        with pytest.raises(llm.ChatError, match="OPENAI_API_KEY|quota"):
            client.map(client.ask, list("abcdefgh"))
        assert len(server.seen) <= workers

    @pytest.mark.parametrize("status", [403, 404])
    def test_a_model_that_is_out_of_reach_costs_one_probe(self, server, connect, status):
        server.always(failure(status))
        with pytest.raises(llm.ChatError, match="model"):
            connect().ask(PROMPT)
        assert len(server.seen) == 2

    def test_a_quota_that_runs_out_in_mid_run_is_waited_out(self, server, connect, clock):
        client = connect()
        client.ask(PROMPT, 0)
        server.fault = lambda body: failure(429, {}, code="insufficient_quota") if clock.now < 20 else None
        assert client.ask(PROMPT, 1).text.endswith("Move: right")

    def test_an_untrusted_certificate_is_named(self, connect, monkeypatch):
        client = connect()
        untrusted = requests.exceptions.SSLError("[SSL: CERTIFICATE_VERIFY_FAILED] self-signed certificate")
        monkeypatch.setattr(client._connection.session, "post", Mock(side_effect=untrusted))
        with pytest.raises(llm.ChatError, match="certificate.*REQUESTS_CA_BUNDLE"):
            client.ask(PROMPT)
        assert client.usage["sent"] == 1

    def test_a_reply_to_a_prompt_that_was_cut_is_neither_used_nor_stored(self, server, connect):
        server.first(completion("Cut", {"prompt_tokens": 2050}), completion("Whole", {"prompt_tokens": 7100}))
        client = connect()
        with pytest.raises(llm.ChatError, match="cut a prompt of 7,000 words.*context length"):
            client.map(client.ask, ["word " * 7000])
        assert client.ask("word " * 7000).text == "Whole"

    def test_a_reply_that_ends_a_little_below_the_cap_is_truncated(self, server, connect):
        server.first(completion("I wonder", {"completion_tokens": 2033, "total_tokens": 2133}, finish_reason="length"))
        assert connect().ask(PROMPT) == llm.Reply("", tokens=2133, truncated=True)

    # Outages

    @pytest.mark.parametrize(
        "fault",
        [
            *(failure(status) for status in (408, 409, 429, 500, 503)),
            failure(200),
            failure(200, code=502),
            failure(429, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}),
            failure(429, {"Retry-After": "soon"}),
            (200, {}, b"\n\n"),
            (502, {}, b"<html>"),
            (None, {}, b""),
            EMPTY,
        ],
    )
    def test_a_transient_fault_is_retried(self, server, connect, fault):
        server.first(fault)
        assert connect().ask(PROMPT).text.endswith("Move: right")
        assert len(server.seen) == 2

    @pytest.mark.parametrize("late", [1, 2])
    def test_a_late_reply_is_asked_again_once(self, server, connect, clock, monkeypatch, late):
        """No read is slow enough to trip the timeout of requests, as with a server that trickles bytes."""
        monkeypatch.setattr(llm_client, "_TICK", 0.005)
        test_is_over = threading.Event()

        def hold(body):
            if len(server.seen) <= late:
                clock.now += 61
                test_is_over.wait()

        server.fault = hold
        try:
            if late == 1:
                assert connect(timeout=60).ask(PROMPT).text
            else:
                with pytest.raises(llm.ChatError, match="--timeout"):
                    connect(timeout=60).ask(PROMPT)
        finally:
            test_is_over.set()
        assert len(server.seen) == 2

    @pytest.mark.parametrize(
        "fault, message",
        [
            (EMPTY, "no completion"),
            (failure(400, message="Your credit balance is too low"), "credit balance is too low"),
            (failure(429, {}, code="insufficient_quota"), "quota"),
            (failure(429, {"Retry-After": "500"}), "wait 500 s"),
            (failure(404), "no model 'm'"),
            (failure(503), "server is running"),
            ((400, {}, {"message": {"detail": "account closed"}}), "account closed"),
            ((400, {}, [{"error": {"message": "account closed"}}]), "account closed"),
            ((500, {}, {"detail": "账户已关闭"}), "账户已关闭"),
            ((200, {}, {"msg": "account closed"}), "account closed"),
            ((200, {}, b"account\nclosed"), "account closed"),
        ],
    )
    def test_an_outage_stops_with_the_servers_reason_and_is_not_kept(self, server, connect, fault, message):
        client = connect()
        client.ask(PROMPT, 0)
        server.always(fault)
        with pytest.raises(llm.ChatError, match=message):
            client.ask(PROMPT, 1)
        server.first()
        assert client.ask(PROMPT, 1).text.endswith("Move: right")
        assert not client.dropped

    def test_a_token_limit_reported_as_an_error_is_a_truncated_reply(self, server, connect):
        server.first(failure(400, message="Could not finish. Please try again with higher max_tokens."))
        client = connect()
        assert client.ask(PROMPT).truncated
        assert not client.dropped

    # The reach of a failure

    @pytest.mark.parametrize(
        "fault", [failure(500), EMPTY, failure(403), failure(404), failure(400, message="its reasoning was: ...")]
    )
    def test_a_failure_of_one_seed_loses_nothing(self, server, connect, fault):
        server.fault = lambda body: fault if body["seed"] == server.seen[0]["seed"] else None
        client = connect()
        assert all(reply.text for reply in client.map(functools.partial(client.ask, PROMPT), range(3)))
        assert not client.dropped

    @pytest.mark.parametrize(
        "fault, workers",
        [
            (failure(500), 16),
            (failure(403, message="flagged"), 1),
            (failure(400, message="its reasoning was: ...", param="reasoning_effort"), 16),
            (completion(None, finish_reason="content_filter: PROHIBITED_CONTENT"), 1),
        ],
    )
    def test_a_failure_of_some_prompts_loses_those_alone_and_replays(self, server, connect, fault, workers):
        prompts = [f"{'bad' if i % 3 == 0 else 'good'} {i}" for i in range(4)]
        server.fault = lambda body: fault if "bad" in body["prompt"] else None
        for options, seeds in [({}, 6), ({"max_calls": 0}, 0), ({}, 1)]:  # a live rerun asks once more
            server.seen.clear()
            client = connect(cache="replies.sqlite", workers=workers, **options)
            replies = client.map(client.ask, prompts)
            assert [bool(reply.rejected) for reply in replies] == ["bad" in prompt for prompt in prompts]
            assert not client.dropped
            assert len({body["seed"] for body in server.seen if body["prompt"] == "bad 0"}) == seeds
        server.first()
        assert client.ask("bad 0").text == "OK"

    def test_a_lone_call_raises_unless_its_prompt_is_too_long(self, server, connect):
        server.fault = lambda body: {"bad": failure(500), "long": TOO_LONG}.get(body["prompt"])
        client = connect()
        with pytest.raises(llm.ChatError, match="HTTP 500"):
            client.ask("bad")
        assert "context length" in client.ask("long").rejected

    @pytest.mark.parametrize("fault", [failure(400, message="Context size has been exceeded"), failure(402)])
    def test_calls_that_fail_together_and_then_succeed_lose_nothing(self, server, connect, fault):
        server.first(*[fault] * 4)
        client = connect(workers=4)
        assert all(reply.text for reply in client.map(functools.partial(client.ask, PROMPT), range(8)))
        assert not client.dropped

    @pytest.mark.parametrize(
        "fault, structured, message",
        [
            (completion("I wonder", finish_reason="length"), False, "I wonder.*--max-tokens"),
            (completion("Hard to say."), True, "Hard to say.*without structured"),
            (completion("Move: up\nI hope that helps."), False, "helps.*end its reply with the answer"),
            (TOO_LONG, False, "context length"),
        ],
    )
    def test_a_run_that_gets_nothing_stops_early(self, server, connect, fault, structured, message):
        server.fault = lambda body: fault if "question" in body["prompt"] else None
        options = {"structured": structured, "prompt": lambda view, received: f"question {view}"}
        with pytest.raises(llm.ChatError, match=message):
            llm.speaker(connect(workers=2), "action", **options)(range(300), None)
        assert len(server.seen) < 100  # of 1,500 or more

    def test_one_unreadable_prompt_stops_no_run_however_often_it_is_asked(self, server, connect):
        server.always(completion("Hm."))
        speak = llm.speaker(connect(workers=1), "sampled", samples=13, prompt=lambda view, received: view)
        assert np.isnan(speak(["hard"], None)[0]).all()

    def test_a_server_that_queues_is_paid_once_for_each_reply(self, server, connect, clock, monkeypatch):
        """A reply takes 40 s on the test's clock, so the last of four waits far longer than the timeout."""
        monkeypatch.setattr(llm_client, "_TICK", 0.005)
        together = threading.Barrier(4, timeout=60)
        is_free = threading.Semaphore()

        def serve(body):
            together.wait()
            is_free.acquire(timeout=60)
            clock.now += 40

        def ask(draw):
            client.ask(PROMPT, draw)
            is_free.release()

        server.fault = serve
        client = connect(workers=4, timeout=60)
        client.map(ask, range(4))
        assert len(server.seen) == 4

    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
    @pytest.mark.parametrize("content_type", ["text/plain", "application/json; charset=iso-8859-1"])
    def test_a_response_is_utf_8_whatever_its_label(self, server, connect, content_type, encoding):
        headers = {"Content-Type": content_type}
        reply = json.dumps(completion("Zürich")[2], ensure_ascii=False)
        server.first((200, headers, reply.encode(encoding)), (401, headers, "ungültig".encode(encoding) + b"\xff"))
        client = connect()
        assert client.ask(PROMPT, 0).text == "Zürich"
        with pytest.raises(llm.ChatError, match="ungültig"):
            client.ask(PROMPT, 1)

    def test_a_gateway_is_told_not_to_stream(self, server, connect):
        server.fault = lambda body: None if body.get("stream") is False else (200, {}, b"data: {}")
        assert connect().ask(PROMPT).text

    def test_the_usage_tells_an_outage_and_a_cut_from_a_reply(self, server, connect):
        nothing_written = completion("", finish_reason="length")[2] | {
            "usage": {"prompt_tokens": 90, "total_tokens": 90}
        }
        at_the_cap = completion("left: 0.1", finish_reason="stop")[2] | {"usage": {"completion_tokens": 50}}
        server.first((200, {}, nothing_written), (200, {}, at_the_cap))
        client = connect(max_tokens=50)
        assert client.ask(PROMPT) == llm.Reply("", retries=1, truncated=True)
        assert client.usage["sent_tokens"] == 90

    @pytest.mark.parametrize(
        "ending", ["stop", "STOP", "stop_sequence", "eos", "eos_token", "end_turn", "COMPLETE", None]
    )
    def test_a_reply_that_ended_normally_is_an_answer(self, server, connect, ending):
        server.first(completion("Hello", finish_reason=ending))
        assert connect().ask(PROMPT) == llm.Reply("Hello", 7)

    def test_reasoning_that_only_the_total_counts_can_reach_the_cap(self, server, connect):
        usage = {"prompt_tokens": 90, "completion_tokens": 3, "total_tokens": 90 + 2047}
        server.first(completion("Move: up", usage, finish_reason="length"))
        assert connect().ask(PROMPT).truncated

    def test_no_wait_is_beyond_ctrl_c_on_windows(self, server, connect, monkeypatch):
        wait = threading.Event.wait

        def interruptible(event, timeout=None):
            is_starting_a_thread = sys._getframe(1).f_code.co_name == "start"
            assert timeout or is_starting_a_thread or threading.current_thread() is not threading.main_thread()
            return wait(event, timeout)

        client = connect()
        with monkeypatch.context() as patch:
            patch.setattr(threading.Event, "wait", interruptible)
            assert client.map(client.ask, [PROMPT])[0].text

    @pytest.mark.parametrize("tokens, counted", [("12", 12), (12.0, 12), (None, 0), ("many", 0), ([12], 0)])
    def test_an_odd_token_count_spoils_no_reply(self, server, connect, tokens, counted):
        server.first((200, {}, completion("Hello")[2] | {"usage": {"total_tokens": tokens}}))
        assert connect().ask(PROMPT) == llm.Reply("Hello", counted)

    @pytest.mark.parametrize("status", [400, 401, 403, 500])
    def test_no_part_of_the_key_is_shown(self, server, connect, status):
        server.always(failure(status, message="the key sk-Zq81xW7... (ending in ***Jv5K)\x1b[2J may not"))
        with pytest.raises(llm.ChatError, match="may not") as caught:
            connect(api_key="sk-Zq81xW7pLm3Jv5K").ask(PROMPT)
        assert not re.search("Zq8|v5K|\x1b", str(caught.value))

    @pytest.mark.parametrize(
        "key, message, shown",
        [
            ("ollama", "model llama3.2 not found", None),
            ("test", "model llama3:latest not found", None),
            ("sk-no-key-required", "a field is required", None),
            ("sk-proj-Zq81xW7pLm3Jv5K", "Your project has reached its limit", None),
            ("sk-or-v1-9f3a77c2e01b", "mistral-v1-large is unknown", None),
            ("sk-proj-Zq81xW7pLm3Jv5K", "the key ending in Jv5K is wrong", "the key ending in [key] is wrong"),
            ("sk-proj-abcdefghijklwxyz", "wrong key ****wxyz given", "[key] given"),
            ("secret", "wrong key 'secret'", "wrong key '[key]'"),
        ],
    )
    def test_an_error_loses_the_key_and_nothing_else(self, server, connect, key, message, shown):
        server.always(failure(401, message=message))
        with pytest.raises(llm.ChatError, match=re.escape(shown or message)):
            connect(api_key=key).ask(PROMPT)

    def test_a_key_in_a_reply_is_not_stored(self, server, connect):
        server.always(completion("You sent sk-Zq81xW7pLm3Jv5K to ollama"))
        assert (
            connect(api_key="sk-Zq81xW7pLm3Jv5K", cache="replies.sqlite").ask(PROMPT).text == "You sent [key] to ollama"
        )
        assert b"Zq81" not in Path("replies.sqlite").read_bytes()
        assert connect(api_key="ollama").ask(PROMPT).text.endswith("to ollama")

    @pytest.mark.parametrize("key", ["anything", "Placeholder", "dummy-authentication", "WHATEVER"])
    def test_a_dummy_key_changes_no_ordinary_word(self, server, connect, key):
        text = "Placeholder or not, I cannot see anything below, WHATEVER the authentication."
        server.always(completion(text))
        assert connect(api_key=key).ask(PROMPT).text == text

    def test_a_key_of_many_letters_is_still_hidden(self, server, connect):
        server.always(completion("You sent correcthorsebatterystaple"))
        assert connect(api_key="correcthorsebatterystaple").ask(PROMPT).text == "You sent [key]"

    # Refused settings

    @pytest.mark.parametrize("requests_that_fail", range(3, 12))
    def test_an_outage_at_the_start_drops_no_setting(self, server, connect, requests_that_fail):
        server.first(*[failure(500, {})] * requests_that_fail)
        client = connect()
        assert client.ask(PROMPT).retries == 0
        assert not client.dropped

    @pytest.mark.parametrize(
        "setting, refusal",
        [
            ("reasoning_effort", failure(400, message='"m" does not support thinking')),
            ("reasoning_effort", failure(400, message='think value "low" is not supported')),
            ("reasoning_effort", (400, {}, {"error": "This model takes no reasoningEffort."})),
            ("reasoning_effort", failure(400, message="must be one of none or default")),
            ("reasoning_effort", failure(500, {}, message="Jinja Exception: unexpected value")),
            ("seed", (422, {}, {"message": {"detail": [{"loc": ["body", "seed"], "msg": "Extra input"}]}})),
            ("temperature", failure(400, message="With reasoning_effort, this is fixed.", param="temperature")),
            ("temperature", (400, {}, b"Bad Request")),
        ],
    )
    def test_a_refused_default_is_dropped_whatever_the_wording(self, server, connect, caplog, setting, refusal):
        server.refuse(**{setting: refusal})
        connect(cache="replies.sqlite").ask(PROMPT, 0)
        assert caplog.text.count(setting) == 1
        server.seen.clear()
        client = connect(cache="replies.sqlite")
        client.ask(PROMPT, 1)
        [request] = server.seen
        assert {"seed", "temperature", "reasoning_effort", "max_tokens"} - set(request) == client.dropped == {setting}

    @pytest.mark.parametrize("status", [400, 500])
    def test_many_workers_blame_no_other_setting(self, server, connect, status):
        server.refuse(reasoning_effort=failure(status))
        client = connect()
        client.map(functools.partial(client.ask, PROMPT), range(10))
        assert client.dropped == {"reasoning_effort"}

    def test_the_token_cap_is_renamed(self, server, connect):
        server.refuse(
            max_tokens=failure(400, param="max_tokens", message="Unsupported. Use 'max_completion_tokens'."),
            temperature=failure(400, param="temperature", code="unsupported_value"),
        )
        client = connect(max_tokens=99)
        assert all(client.ask(PROMPT, draw).text for draw in range(3))
        assert server.seen[-1]["max_completion_tokens"] == 99
        assert client.dropped == {"max_tokens", "temperature"}
        assert len({body["port"] for body in server.seen}) == 1  # one connection served them all

    def test_a_cap_that_is_too_large_is_not_hidden_under_another_name(self, server, connect):
        server.fault = lambda body: failure(400) if body.get("max_tokens", 0) > 100 else None
        with pytest.raises(llm.ChatError, match="max_tokens=2048"):
            connect().ask(PROMPT)

    @pytest.mark.parametrize("message", ["max_tokens is too large", "max_tokens and max_completion_tokens are unknown"])
    def test_the_token_cap_is_never_dropped(self, server, connect, message):
        server.always(failure(400, message=message))
        with pytest.raises(llm.ChatError, match="max_tokens=2048"):
            connect().ask(PROMPT)
        assert all("max_tokens" in body or "max_completion_tokens" in body for body in server.seen)

    @pytest.mark.parametrize("is_named", [True, False])
    @pytest.mark.parametrize(
        "setting, value",
        [("temperature", 0), ("reasoning_effort", "none")],
    )
    def test_a_refused_choice_stops_the_run_and_is_named(self, server, connect, setting, value, is_named):
        server.refuse(**{setting: failure(400, param=setting if is_named else None)})
        with pytest.raises(llm.ChatError, match=f"{setting}={value}"):
            connect(**{setting: value}).ask(PROMPT)
        assert all(setting in body for body in server.seen)  # so every request was refused, and nothing was spent

    # The cache

    def test_a_replay_sends_and_writes_nothing(self, server, connect):
        connect(cache="replies.sqlite").ask(PROMPT, [0, 1, 0, 0])
        before = Path("replies.sqlite").read_bytes()
        speak = llm.speaker(connect(cache="replies.sqlite", max_calls=0), "solo")
        assert speak([SITUATION], None)[0].tolist() == [[0, 1, 0, 0]]
        with pytest.raises(llm.CallLimit):
            connect(cache="absent.sqlite", max_calls=0).ask(PROMPT)
        assert [path.read_bytes() for path in Path().iterdir()] == [before]
        assert len(server.seen) == 1

    def test_a_full_disk_is_named(self, server, connect):
        server.always(completion("long " * 9999))
        client = connect(cache="replies.sqlite")
        client._cache.database.execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on a full disk
        with pytest.raises(llm.ChatError, match="replies.sqlite cannot be used .*disk is full"):
            client.ask(PROMPT)

    def test_only_a_damaged_cache_is_called_unreadable(self, connect):
        Path("replies.sqlite").write_bytes(b"junk" * 100)
        with pytest.raises(llm.ChatError, match="replies.sqlite is unreadable"):
            connect(cache="replies.sqlite")
        with pytest.raises(llm.ChatError, match="folder"):
            connect(cache="absent/replies.sqlite")

    @pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
    def test_a_second_ctrl_c_leaves_without_the_reply(self, server):
        in_flight = threading.Event()
        test_is_over = threading.Event()

        def hang(body):
            in_flight.set()
            test_is_over.wait()

        server.fault = hang
        code = "import signal, llm_client; signal.signal(signal.SIGINT, signal.default_int_handler); "
        code += f"client = llm_client.Client('m', '{server.url}'); client.map(client.ask, ['a', 'b'])"
        with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert in_flight.wait(60)
                process.send_signal(signal.SIGINT)
                assert "Ctrl-C" in process.stderr.readline()
                process.send_signal(signal.SIGINT)
                assert process.wait(60) == -signal.SIGINT
            finally:
                test_is_over.set()
                process.kill()


class TestReleasedCaches:
    """What the llm and show commands do with the caches of earlier releases."""

    @pytest.fixture
    def reopen(self, connect):
        return functools.partial(connect, kind=migrate.Client, cache="released.sqlite")

    def test_a_new_reply_that_was_never_read_is_not_taken_for_an_old_one(self, server, reopen):
        server.first(completion("Move: right\nWait, that is a wall."), completion("Move: down"))
        reopen().ask(PROMPT, [0, 1, 0, 0])
        assert llm.speaker(reopen(), "solo")([SITUATION], None)[0].tolist() == [[1, 0, 0, 0]]

    @pytest.mark.parametrize("max_calls, journal", [(0, "wal"), (None, "delete")])
    def test_a_write_ahead_log_opens_whole(self, server, reopen, max_calls, journal):
        with closing(released_cache(server, [{"text": "Hello", "tokens": "12"}, {"truncated": True}])):
            for suffix in "", "-wal":  # as a killed run leaves it: the replies are in the log alone
                Path(f"replies.sqlite{suffix}").write_bytes(Path(f"released.sqlite{suffix}").read_bytes())
        client = reopen(cache="replies.sqlite", max_calls=max_calls)
        assert client.ask("Hi", 0) == llm.Reply("Hello", 12)
        assert client.ask("Hi", 1).truncated
        with closing(sqlite3.connect("replies.sqlite")) as cache:
            assert cache.execute("PRAGMA journal_mode").fetchone() == (journal,)

    def test_a_stored_outage_is_asked_again(self, server, reopen):
        released_cache(server, [{"rejected": "HTTP 503: no reason given"}]).close()
        server.always(completion("Hello"))
        assert reopen().ask("Hi").text == "Hello"
