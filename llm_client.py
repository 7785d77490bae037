"""A cached client for any server with OpenAI's chat-completions route. It is ours. Needs requests alone.

    call     one prompt with one draw. It may take several requests, and its reply is paid for once.
    draw     any JSON value that tells apart independent replies to one prompt
    probe    a tiny request with the same settings, which shows whether the server works
    trouble  a 408, 409, 429 or 5xx, or a lost connection. All workers wait, and after two minutes the run stops.

A status does not say whether other calls would fail too, so a probe finds that out. A call goes through two layers:

    Client        looks it up in the cache, or fetches it with up to six seeds. If they all fail while a probe
                  succeeds, only this call is given up. If the probe fails too, the run stops.
    _Connection   sends one seed's request, at a _Pace that all workers share, and waits while the server is in trouble
"""

from __future__ import annotations

import hashlib
import itertools
import json
import logging
import math
import os
import queue
import random
import re
import sqlite3
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import requests
import urllib3  # it comes with requests

_log = logging.getLogger("llm")
_T = TypeVar("_T")
_Request = dict[str, Any]
_Read = Callable[[str], tuple[Any, str]]

_LONGEST_WAIT = 120  # seconds, which outlasts any limit per minute
_TICK = 0.2  # seconds. On Windows, Ctrl-C is only noticed between waits.
_POLL = 0.01  # seconds between a worker's checks for its turn
_DEFAULTS = {"temperature": 1.0, "reasoning_effort": "low"}  # the user did not choose these, so they may be left out
_MAY_REFUSE_A_SETTING = (400, 422, 500)
_PROBE = [{"role": "user", "content": "Say OK."}]
_NO_ACCESS = (403, 404)
_RATE_LIMIT = (402, 429)
_ALL_REJECTED = "the server rejects every prompt ({}): put that right, and run again to go on from here"
_BAD_PROMPT = r"(?i)content.?(filter|policy|management)|flagged|moderation|invalid.prompt|context|too long"


class ChatError(ValueError):
    """Bad input, or a server that fails. Every reply so far is in the cache."""


class CallLimit(ChatError):
    """max_calls requests have been sent."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int = 0
    retries: int = 0
    truncated: bool = False  # it was cut off at max_tokens. Client.ask then gives an empty text.
    rejected: str = ""  # the server's reason, if it failed on this call while it answered others


class Client:
    """Asks one model on one server: concurrently, with retries, and never twice for the same prompt and draw.

    `system` is a system message to send before every prompt. max_calls=0 replays the cache, and writes nothing.
    `usage` counts calls (cached or not), their tokens and retries, and the truncated and rejected ones, whose reasons
    are in `rejections`. Its `sent` and `sent_tokens` are the requests that this client sent, and what they cost.
    Its `earlier_readings` were stored by an earlier release, and its `changed_readings` would be read differently now.
    `dropped` names the settings that the server does not take. If max_tokens is one, max_completion_tokens is sent.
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
        self.usage: Counter[str] = Counter()
        self.rejections: Counter[str] = Counter()
        self._workers = workers
        self._retries = max(retries, 1)
        self._max_calls = max_calls
        self._system = [{"role": "system", "content": system}] if system else []
        self._settings = {"model": model, "temperature": float(temperature), "max_tokens": max_tokens}
        if reasoning_effort:
            self._settings["reasoning_effort"] = reasoning_effort

        self._connection = _Connection(self.base_url, api_key, workers, timeout, self.count)
        self._connection.try_other_settings = self._drop_refused_settings
        self._cache = _Cache(cache, read_only=max_calls == 0)
        # What a server takes depends on the other settings: reasoning rules out a temperature.
        self._endpoint = json.dumps([self.base_url, self._settings], sort_keys=True)
        self.dropped = set(self._cache.read("SELECT name FROM dropped WHERE endpoint = ?", self._endpoint))

        self._batch = _Batch()
        self._thread = threading.local()
        self._lock = threading.Lock()
        self._probing = threading.RLock()
        self._tried_settings: set[int] = set()  # the statuses for which other settings have been tried
        self._retrying = threading.Lock()
        self._call_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def close(self) -> None:
        self._connection.session.close()
        with self._cache.using():
            self._cache.database.close()

    def count(self, name: str, n: int = 1) -> None:
        """Add to `usage`. A request is counted before it is sent, so this is where max_calls stops it."""
        with self._lock:
            if name == "sent" and self._max_calls is not None and self.usage["sent"] >= self._max_calls:
                raise CallLimit(f"stopped at the limit of {self._max_calls} calls: run again to go on from here")
            self.usage[name] += n

    def map(self, work: Callable[[Any], _T], jobs: Sequence[Any]) -> list[_T]:
        """work(job) on the workers. After an error or one Ctrl-C, the replies in flight are awaited and cached."""
        self._batch = _Batch()
        stop = self._connection.stop
        stop.clear()  # a second Ctrl-C leaves it set
        errors: list[BaseException] = []  # only the first is raised: the others come from stopping the workers

        def run(job: Any) -> Any:
            self._thread.is_worker = True
            try:
                return None if errors else work(job)
            except BaseException as error:
                errors.append(error)
                stop.set()

        with ThreadPool(self._workers) as pool:  # its threads are daemons, so a second Ctrl-C can exit
            results = pool.map_async(run, jobs, chunksize=1)
            while not results.ready():
                try:
                    results.wait(_TICK)
                except KeyboardInterrupt as interrupt:
                    if stop.is_set():
                        raise
                    errors.append(interrupt)
                    stop.set()
                    _log.warning("Waiting for the replies in flight, to keep them. Ctrl-C again leaves at once.")
        stop.clear()
        if errors:
            raise errors[0]
        if self.rejections and self.usage["rejected"] == self.usage["calls"]:
            raise ChatError(_ALL_REJECTED.format(min(self.rejections)))
        return results.get(_TICK)

    def ask(self, prompt: str, draw: Any = 0, schema: dict[str, Any] | None = None) -> Reply:
        """The reply to one prompt: from the cache, or else from the server.

        Inside map(), a call that fails while others succeed comes back as `rejected`. On its own it raises ChatError,
        unless the server says that the prompt is too long or filtered.
        """
        key, body = self._call(prompt, draw, schema)
        with self._lock:
            call_lock = self._call_locks[key]
        with call_lock:  # of two workers with the same call, the second finds it in the cache
            cached = self._cached(key)
            reply = cached or self._fetch(key, body)
            if cached and cached.rejected:  # its cause may have been mended, so it gets one more seed
                with suppress(CallLimit):
                    reply = self._connection.send(body | {"seed": random.getrandbits(28)}, self.dropped).reply or cached
            if reply is not cached:
                self._cache.write("REPLACE INTO replies VALUES (?, ?)", key, json.dumps(asdict(reply)))
        with self._lock:
            self.usage.update(calls=1, tokens=reply.tokens, retries=reply.retries)
            self.usage.update(truncated=int(reply.truncated), rejected=int(bool(reply.rejected)))
            if reply.rejected:
                self.rejections[reply.rejected] += 1
        if not reply.rejected:
            self._batch.has_reply = True
        elif not hasattr(self._thread, "is_worker") and not re.search(_BAD_PROMPT, reply.rejected):
            raise ChatError(f"{self.base_url} fails on this prompt, though not on others ({reply.rejected})")
        elif not cached and not self._batch.has_reply:
            self._batch.add_waste(prompt, reply.retries + 1, _ALL_REJECTED.format(reply.rejected))
        return replace(reply, text="") if reply.truncated else reply

    def _first_readable(
        self, prompt: str, draw: list[Any], schema: Any, attempts: int, read: _Read, reader: str
    ) -> tuple[Any, str | None]:
        """Ask until a reply is readable. read(text) gives a reading (None if unreadable) and the text to pass on.

        Each reading is stored, so a run replays the same even after the code of read() has been changed.
        `reader` says what read() looks for. A reply has a reading for each reader.
        """
        for attempt in range(attempts):
            reply = self.ask(prompt, [*draw, attempt], schema)
            if reply.rejected:
                break
            key, _ = self._call(prompt, [*draw, attempt], schema)
            reading, text = read(reply.text)
            stored = self._cache.reading(key + reader) or self._cache.reading(key)  # 3.0 named no reader
            if stored:
                self.count("earlier_readings", stored.is_from_earlier_release)
                self.count("changed_readings", not _is_same_reading(stored.reading, reading))
                reading = stored.reading
            else:
                self._cache.write("REPLACE INTO readings VALUES (?, ?)", key + reader, json.dumps(reading))
            if reading is not None:
                self._batch.has_reading = True
                return reading, text
            self.count("unreadable")
            if not stored and not self._batch.has_reading:  # stored replies do not count, so a rerun can go on
                advice = "Ask the model to end its reply with the answer, or use structured=True (--structured)"
                if schema:
                    advice = "Try without structured=True (--structured), or another model"
                if reply.truncated:
                    advice = f"It was cut off: raise max_tokens (--max-tokens) above {self._settings['max_tokens']}"
                end = (self._cached(key) or reply).text[-120:]
                self._batch.add_waste(prompt, 1, f"no reply can be read. The last one ends with {end!r}. {advice}")
        return None, None

    def _call(self, prompt: str, draw: Any, schema: dict[str, Any] | None) -> tuple[str, _Request]:
        """A call's key in the cache, and its request. If the key's fields change, no stored reply is found."""
        body = self._settings | {"messages": [*self._system, {"role": "user", "content": prompt}]}
        if schema:
            json_schema = {"name": "reply", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        try:
            return hashlib.sha256(json.dumps([self.base_url, body, draw], sort_keys=True).encode()).hexdigest(), body
        except TypeError as error:
            raise ChatError(f"the call with draw {draw!r:.60} is not JSON ({error}): use strings and numbers") from None

    def _cached(self, key: str) -> Reply | None:
        with self._cache.using():  # which also reports a damaged row
            stored = self._cache.read("SELECT reply FROM replies WHERE key = ?", key)
            return Reply(**json.loads(stored[0])) if stored else None

    # Retries

    def _fetch(self, key: str, body: _Request) -> Reply:
        """The reply, or the reason why this call alone fails. Raises ChatError if the server fails on all calls."""
        for retry in range(self._retries + 1):
            tries = 10 if retry == 0 else 3  # another seed gives another reply, so the first is not dropped by chance
            # Calls may fail only because they are sent together, so after two failures they go one at a time.
            with self._retrying if retry >= 2 else nullcontext():
                response = self._connection.send(body | {"seed": int(key[:7], 16) + retry}, self.dropped, tries)
            if response.reply:
                return replace(response.reply, retries=retry)
            if retry < self._retries:
                self._connection.stop.wait(response.wait or _back_off(0))
            # Probe before the last try. If nothing has worked yet, do so sooner: the settings may be wrong.
            is_suspect = retry > 0 or response.status in _NO_ACCESS
            if retry == self._retries - 1 or (is_suspect and not self._connection.answered_at):
                self._probe(body)
        return Reply("", retries=self._retries, rejected=response.reason)

    def _probe(self, body: _Request) -> None:
        """Stop the run unless the server answers a tiny prompt, in three tries."""
        failed_at = time.monotonic()
        with self._probing:
            if self._connection.answered_at > failed_at:  # another worker's probe has just succeeded
                return
            for retry in range(3):
                response = self._connection.send(_as_probe(body), self.dropped)
                if response.reply:
                    return
                if response.status in _NO_ACCESS or retry == 2:
                    raise self._connection.error(response, body)
                self._connection.stop.wait(response.wait or _back_off(retry))

    def _drop_refused_settings(self, probe: _Request, status: int) -> None:
        """Servers word their refusals freely, so find by trial the fewest optional settings that must be left out."""
        probe = probe | {"max_tokens": 16}  # so that a cap that is too large is not taken for a refused name
        defaults = [name for name in _DEFAULTS if probe.get(name) == _DEFAULTS[name]]
        optional = ["seed", *defaults, "max_tokens"]
        subsets = (set(names) for n in range(len(optional)) for names in itertools.combinations(optional, n + 1))

        def status_without(names: set[str]) -> int:
            return self._connection.send(probe, names, expected=status).status

        with self._probing:
            if status in self._tried_settings:
                return
            self._tried_settings.add(status)
            refused = next((names for names in subsets if status_without(names) == 200), None)
            # The full probe must still fail, and more than once, or its failure had nothing to do with the settings.
            if refused and all(status_without(set()) == status for _ in range(4)):
                for name in sorted(refused - self.dropped):
                    remedy = "Sending it as max_completion_tokens" if name == "max_tokens" else "Going on without it"
                    _log.warning("The server does not take %s. %s.", name, remedy)
                    self._cache.write("REPLACE INTO dropped VALUES (?, ?)", self._endpoint, name)
                    self.dropped.add(name)


def _as_probe(body: _Request) -> _Request:
    return body | {"messages": _PROBE, "seed": random.getrandbits(28)}


def _is_same_reading(stored: Any, today: dict[str, float] | None) -> bool:
    """A reading is None, or each action's probability. Releases up to 3.0 stored those without the actions' names."""
    if stored is None or today is None:
        return stored is today
    named = stored if isinstance(stored, dict) else dict(zip(today, stored, strict=False))
    return all(abs(named.get(action, 0) - p) < 1e-9 for action, p in today.items())


class _Batch:
    """Stops one Client.map whose first 60 requests are all rejected, or all unreadable."""

    def __init__(self) -> None:
        self.has_reply = False
        self.has_reading = False
        self._wasted: Counter[str] = Counter()  # requests, by prompt

    def add_waste(self, prompt: str, requests: int, error: str) -> None:
        # Each prompt's count is capped, so that one hard prompt with many samples cannot stop the run.
        self._wasted[prompt] = min(self._wasted[prompt] + requests, 15)
        if self._wasted.total() >= 60:
            raise ChatError(error)


def resolve_url(base_url: str | None = None) -> str:
    """The given base URL, or else OPENAI_BASE_URL, or else OpenAI's."""
    url = (base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1").strip().rstrip("/")
    if re.search("[@?#]", url):
        raise ChatError("the base URL holds a login or a query: leave it out, and put the key in OPENAI_API_KEY")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.removesuffix("/chat/completions")
    raise ChatError(f"{url!r} is not a base URL: write it like http://localhost:8080/v1")


# One request

_NO_RESPONSE = 0  # these four stand in for an HTTP status
_TIMED_OUT = 1
_UNTRUSTED = 2
_PROMPT_CUT = 3
_FATAL = (_TIMED_OUT, _UNTRUSTED, _PROMPT_CUT, 401)  # sending the request again would not help
_ADVICE = {
    (_TIMED_OUT,): "Lower workers (--workers) or raise timeout (--timeout)",
    (_UNTRUSTED,): "If you trust this server, set REQUESTS_CA_BUNDLE to the file with its authority's certificate",
    (_PROMPT_CUT,): "Raise the server's context length (in Ollama, with OLLAMA_CONTEXT_LENGTH)",
    (200, 400, 413, 422): "Put that right, or check that the server takes {settings} and any JSON schema",
    (500,): "Read the server's log, and check that it takes {settings}",
    (401, 403): "Check that OPENAI_API_KEY is set, and that this key may use the model",
    (402, 429): "Check the account's quota, credit and limits",
    (301, 302, 307, 308, 404, 405): "The server has no model {model!r} at that address. Check the name, and the /v1",
}


class _Response(NamedTuple):
    status: int
    reason: str = ""  # what the server says about a failure
    reply: Reply | None = None
    wait: float = 0  # the seconds that the server asks to wait
    is_out_of_quota: bool = False  # OpenAI says this of an empty account, and DashScope of its limit per minute


class _Connection:
    """Sends the requests of all workers. urllib3.Retry will not do: max_calls and Ctrl-C could not stop its retries."""

    def __init__(self, url: str, key: str | None, workers: int, timeout: float, count: Callable[..., None]) -> None:
        self.url = url
        self._timeout = timeout
        self._read_timeout = (workers + 1) * timeout  # only ends threads that _within_timeout has given up on
        self._count = count
        self._key = (os.environ.get("OPENAI_API_KEY", "") if key is None else key).strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ChatError("the API key holds a space or an unusual character: copy it into OPENAI_API_KEY again")
        self.session = requests.Session()
        self.session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=workers))
        self.session.auth = lambda request: request  # or else requests would send a login from ~/.netrc
        if self._key:
            self.session.headers["Authorization"] = f"Bearer {self._key}"
        for header, variable in ("OpenAI-Organization", "OPENAI_ORG_ID"), ("OpenAI-Project", "OPENAI_PROJECT_ID"):
            if value := os.environ.get(variable, "").strip():
                self.session.headers[header] = value
        self.stop = threading.Event()  # ends every wait
        self.answered_at = 0.0  # when the latest reply came
        self._has_responded = False  # with any status, so the address is right
        self._trouble_since = math.inf
        self._pace = _Pace()
        self.try_other_settings: Callable[[_Request, int], None] = lambda probe, status: None

    def send(self, body: _Request, without: set[str], tries: int = 3, expected: int | None = None) -> _Response:
        """One request, sent again while the server is in trouble. The seed stays, so an outage changes no reply.

        A failure is the request's own, and is returned, if it comes after `tries` tries and after a probe's success.
        A failure with the `expected` status is returned at once.
        """
        failures = 0
        probe_succeeded = False
        while True:
            response = self._send_once(body, without, expected)
            if response.status == expected or not self._is_trouble(response):
                return response
            if response.status in _RATE_LIMIT:  # a limit lets some requests through, so a probe would show nothing
                probe_succeeded = False
                continue
            failures += 1
            if failures >= tries and probe_succeeded:
                self._trouble_since = math.inf
                return response
            if failures > 1:
                probe_succeeded = self._send_once(_as_probe(body), without).reply is not None

    def _send_once(self, body: _Request, without: set[str], expected: int | None = None) -> _Response:
        """One request in its turn. Only a timeout repeats it, once. After trouble, this waits before it returns."""
        request = {name: value for name, value in body.items() if name not in without} | {"stream": False}
        if "max_tokens" in without:  # never dropped: OpenAI's reasoning models take it under another name
            request["max_completion_tokens"] = body["max_tokens"]
        for _ in range(2):  # a late reply is paid for, though it is not kept
            turn = self._pace.wait_for_turn(self.stop)
            self._count("sent")
            sent_at = time.monotonic()
            response = self._within_timeout(request)
            if response.status != _TIMED_OUT:
                break
        is_empty_account = response.is_out_of_quota and not self.answered_at
        if response.status in _FATAL or is_empty_account or response.wait > _LONGEST_WAIT:
            raise self.error(response, body)
        if response.reply:
            self.answered_at = time.monotonic()
            self._pace.answered()
        elif body.get("messages") == _PROBE and response.status in _MAY_REFUSE_A_SETTING and not self.answered_at:
            self.try_other_settings(body, response.status)  # this may add names to `without`
        if response.status == expected or not self._is_trouble(response):
            self._trouble_since = math.inf
            return response

        self._trouble_since = min(self._trouble_since, time.monotonic())
        if sent_at + response.wait > self._trouble_since + _LONGEST_WAIT:  # a gateway can take minutes to give its 504
            self._trouble_since = math.inf  # if the client is used again, it waits again
            raise self.error(response, body)
        self._pace.refused(turn, response)
        self.stop.wait(response.wait or _back_off(0))
        return response

    def _is_trouble(self, response: _Response) -> bool:
        """Whether the failure may be the server's, and pass. An address that has never responded is likely wrong."""
        if response.status == _NO_RESPONSE:
            return self._has_responded
        if response.status == 402:  # OpenRouter asks for a wait while calls in flight hold too much credit
            return response.wait > 0
        return response.status in (408, 409, 429) or response.status >= 500

    def error(self, response: _Response, body: _Request) -> ChatError:
        """The error that stops the run: the server's reason, and what to do."""
        settings = ", ".join(f"{name}={body[name]}" for name in ("model", "max_tokens", *_DEFAULTS) if name in body)
        advice = "Check the address, and check that the server is running"
        for statuses, template in _ADVICE.items():
            if response.status in statuses:
                advice = template.format(settings=settings, model=body["model"])
        if response.wait > _LONGEST_WAIT:
            advice = f"The server asks you to wait {response.wait:.0f} s"
        return ChatError(f"{self.url} fails ({response.reason}). {advice}. Then run again to continue from here.")

    def _within_timeout(self, request: _Request) -> _Response:
        """Post from another thread. requests only times each read, so a server that trickles bytes never trips it."""
        sent_at = time.monotonic()
        responses: queue.SimpleQueue[_Response] = queue.SimpleQueue()
        threading.Thread(target=lambda: responses.put(self._post(request)), daemon=True).start()
        # A server may queue requests, so the timeout starts again whenever another one is answered.
        while time.monotonic() < max(sent_at, self.answered_at) + self._timeout:
            with suppress(queue.Empty):
                return responses.get(timeout=_TICK)
        return _Response(_TIMED_OUT, f"no reply within {self._timeout:g} s")

    def _post(self, request: _Request) -> _Response:
        url = f"{self.url}/chat/completions"
        try:
            raw = self.session.post(url, json=request, timeout=(5, self._read_timeout), allow_redirects=False)
            self._has_responded = True
            response, tokens = _parse(raw, request, self._key)
        except Exception as error:  # its text is never shown, because it could quote the key
            if "certificate" in str(error).lower():
                return _Response(_UNTRUSTED, "its certificate could not be verified")
            return _Response(_NO_RESPONSE, type(error).__name__)
        self._count("sent_tokens", tokens)
        return response


class _Pace:
    """When the next request may go, for all workers together. Times are in seconds.

    One refusal may be chance, so the next request goes at once. If that is refused too, all workers pause.
    A rate limit also widens the gap between requests. Each reply narrows it a little, so it settles near the limit.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gap = 0.0
        self._next_at = -math.inf
        self._paused_until = -math.inf
        self._turns = 0  # the requests so far
        self._turns_at_pause = 0
        self._refused_turns: set[int] = set()
        self._pauses = 0  # since the latest reply

    def wait_for_turn(self, stop: threading.Event) -> int:
        """Wait until a request may go, and return its number, counting from 1."""
        while not stop.is_set():
            with self._lock:
                if time.monotonic() >= max(self._next_at, self._paused_until):
                    self._next_at = time.monotonic() + self._gap
                    self._turns += 1
                    return self._turns
            stop.wait(_POLL)
        raise ChatError("stopped")

    def answered(self) -> None:
        with self._lock:
            self._gap *= 0.995
            self._pauses = 0

    def refused(self, turn: int, response: _Response) -> None:
        is_rate_limit = response.status in _RATE_LIMIT
        with self._lock:
            self._refused_turns.add(turn)
            if self._refused_turns.isdisjoint([turn - 1, turn + 1]):
                self._next_at = time.monotonic()
                if is_rate_limit:
                    self._gap *= 1.03  # six replies undo this, so rare refusals leave the pace as it is
            elif turn > self._turns_at_pause:  # it was sent after the last pause began
                if not self._turns_at_pause:
                    _log.warning("The server is busy or down (%s). Waiting for up to two minutes.", response.reason)
                if is_rate_limit and self._pauses < 2:  # later pauses only wait for the limit to lift
                    self._gap = min(max(1.15 * self._gap, 0.01), 2)
                self._paused_until = time.monotonic() + max(response.wait, _back_off(self._pauses))
                self._turns_at_pause = self._turns
                self._pauses += 1


def _back_off(failures: int) -> float:
    """0.5 s, 1 s, ... up to 8 s. The jitter keeps workers from coming back together."""
    return 0.5 * 2 ** min(failures, 4) * random.uniform(0.75, 1)


# Reading a response

_ORDINARY_ENDING = r"(stop|eos|eot|end|complete)(?![a-z])"  # a finish reason's first word: stop_sequence, end_turn


def _parse(raw: requests.Response, request: _Request, key: str) -> tuple[_Response, int]:
    """A reply, or else the server's reason on one line, and the tokens used. Neither holds any part of the key."""
    data: Any = raw.content.decode("utf-8-sig", errors="replace")  # JSON is UTF-8, whatever the headers say
    with suppress(ValueError):
        data = json.loads(data)
    tokens = _number(_field(data, "usage", "total_tokens"))
    error = _field(data, "error") or _field(data, "choices", 0, "error")
    if raw.status_code == 200 and not error and _field(data, "choices", 0):
        read = _number(_field(data, "usage", "prompt_tokens"))
        words = sum(len(message["content"].split()) for message in request["messages"])
        if words > 500 and 0 < read < 0.9 * words:  # a long prompt has at least about one token for each word
            return _Response(_PROMPT_CUT, f"the server cut a prompt of {words:,} words to {read:,} tokens"), tokens
        reply = _completion(data, request)
        if not reply.rejected:
            return _Response(200, reply=replace(reply, text=_hide_key(reply.text, key), tokens=tokens)), tokens
        error = reply.rejected

    status = raw.status_code
    if status == 200 and 400 <= _number(_field(error, "code")) < 600:  # OpenRouter reports errors under a 200
        status = _number(error["code"])
    message = _hide_key_in_error("; ".join(_strings(error or data)), key)
    line = "".join(filter(str.isprintable, " ".join(message.split())))
    if status == 400 and re.search(r"(?i)(higher|increase|increasing)\W+(the )?max_|output limit was reached", line):
        return _Response(200, reply=Reply("", truncated=True)), tokens  # gpt-5 reports its token cap as an error
    reason = f"HTTP {status}: {line[:300] or 'no reason given'}"
    return _Response(status, reason, wait=_demanded_wait(raw), is_out_of_quota="insufficient_quota" in line), tokens


def _demanded_wait(raw: requests.Response) -> float:
    """The seconds that the server asks to wait, or 0. Retry-After holds seconds or a date."""
    retry_after = raw.headers.get("retry-after", "0")
    seconds = _number(raw.headers.get("retry-after-ms")) / 1000 or _number(retry_after)
    with suppress(urllib3.exceptions.InvalidHeader, ValueError):
        return seconds or urllib3.Retry().parse_retry_after(retry_after)
    return 0


def _completion(data: Any, request: _Request) -> Reply:
    """The model's reply. It is `truncated` if max_tokens ended it, and `rejected` if the server did."""
    message = _field(data, "choices", 0, "message")
    text = _field(message, "content") or ""
    if isinstance(text, list):  # a list of parts
        text = "".join(str(_field(part, "text") or "") for part in text)
    text = str(text)
    reasoning = str(_field(message, "reasoning_content") or _field(message, "reasoning"))
    if "response_format" in request and not text.strip() and re.fullmatch(r"(?s)\s*\{.*\}\s*", reasoning):
        text = reasoning  # LM Studio can put the JSON that was asked for there

    cap = request.get("max_completion_tokens") or request["max_tokens"]
    usage = _field(data, "usage")
    read = _number(_field(usage, "prompt_tokens"))
    written = _number(_field(usage, "completion_tokens"))
    if read:  # some servers count the reasoning only in the total
        written = max(written, _number(_field(usage, "total_tokens")) - read)
    ending = str(_field(data, "choices", 0, "finish_reason") or "stop").lower()
    is_counted = read or _field(usage, "completion_tokens") is not None
    if ending == "length" and is_counted and written < max(cap - 100, cap / 2):  # Gemini stops a little below the cap
        return Reply("", rejected=f"the server's context is full after {written} of {cap} tokens: enlarge it")
    if ending == "length" or written == cap:
        return Reply(text, truncated=True)
    if not re.match(_ORDINARY_ENDING, ending):
        return Reply("", rejected=f"the reply was interrupted, with the finish reason {ending}")
    if not text.strip() and not written:
        return Reply("", rejected="the reply holds no completion")
    return Reply(text)


def _hide_key(text: str, key: str) -> str:
    """Hide each word that holds 12 characters of the key, or all of a shorter key.

    A dummy key, such as "ollama" or "anything", is an ordinary word, and so it stays. No word has 20 letters.
    """
    length = min(max(len(key), 8), 12)
    pieces = [key[i : i + size] for size in (length, 20) for i in range(len(key) - size + 1)]
    return _hide_words(text, [piece for piece in pieces if not re.fullmatch("[A-Za-z][a-z]{,18}|[A-Z]{,19}", piece)])


def _hide_key_in_error(text: str, key: str) -> str:
    """An error may also quote a short key, or the ends of a long one, as in sk-Zq81...Jv5K."""
    if len(key) >= 4:  # the key as a word of its own, or its end after a mask
        text = re.sub(rf"(?<![\w-]){re.escape(key)}(?![\w-])|[*.…]{re.escape(key[-4:])}\b", "[key]", text)
    pieces = [key[i : i + 4] for i in range(len(key) - 3)]
    # "proj" is also in "project", so a piece counts only if it mixes cases or holds a digit, as "Jv5K" does.
    unusual = [piece for piece in pieces if piece.isalnum() and not re.fullmatch("[a-z]+|[A-Z]+", piece)]
    return _hide_words(_hide_key(text, key), unusual)


def _hide_words(text: str, pieces: list[str]) -> str:
    for piece in pieces:
        if piece in text:
            text = re.sub(rf"(?<!\S)\S*{re.escape(piece)}\S*", "[key]", text)
    return text


def _field(data: Any, *path: str | int) -> Any:
    """data[path[0]][path[1]]..., or None where the JSON has another shape."""
    with suppress(LookupError, TypeError):
        return _field(data[path[0]], *path[1:]) if path else data


def _strings(data: Any) -> list[str]:
    """Every string in a JSON value, since servers put their reason in many different places."""
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, list):
        return [string for item in data for string in _strings(item)]
    return [data] if isinstance(data, str) and data else []


def _number(value: Any) -> int:
    """A count that the server sent, rounded up, or 0 if it sent something else."""
    with suppress(TypeError, ValueError, OverflowError):
        return max(math.ceil(float(value)), 0)
    return 0


# The cache

_FORMAT = 1
_RELEASE = "3.2"
_SCHEMA = """
CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS readings (key TEXT PRIMARY KEY, reading TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS dropped (endpoint TEXT, name TEXT, PRIMARY KEY (endpoint, name));
CREATE TABLE IF NOT EXISTS upgrades (release TEXT PRIMARY KEY, last_reply INTEGER, last_reading INTEGER);
PRAGMA synchronous = NORMAL;
"""
# The first time that a release opens a cache, it notes which rows were there already.
_UPGRADE = """
INSERT OR IGNORE INTO upgrades
VALUES (?, (SELECT ifnull(max(rowid), 0) FROM replies), (SELECT ifnull(max(rowid), 0) FROM readings))
"""


class _Stored(NamedTuple):
    reading: Any
    is_from_earlier_release: bool


class _Cache:
    """Replies in an SQLite file. Each is committed as it arrives, so a killed run loses only the calls in flight."""

    def __init__(self, path: str | Path, read_only: bool) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._pending: list[tuple[str, tuple[str, ...]]] = []
        with self.using():
            # For the name "", SQLite makes a temporary file. A replay works on a copy there.
            self.database = sqlite3.connect("" if read_only else path, check_same_thread=False, timeout=60)
            if read_only and os.path.exists(path):
                with closing(sqlite3.connect(path, timeout=60)) as original:
                    original.backup(self.database)
            [version] = self.database.execute("PRAGMA user_version").fetchone()
            if version > _FORMAT:
                raise ChatError(f"{path} has format {version}: upgrade collabgap to read it")
            self.database.executescript(_SCHEMA)
            if version < _FORMAT:
                self.database.execute(f"PRAGMA user_version = {_FORMAT}")
        self.write(_UPGRADE, _RELEASE)
        [self._last_earlier_reading] = self.read("SELECT last_reading FROM upgrades WHERE release = ?", _RELEASE)

    def reading(self, key: str) -> _Stored | None:
        with self.using():
            for row, reading in self.database.execute("SELECT rowid, reading FROM readings WHERE key = ?", [key]):
                return _Stored(json.loads(reading), row <= self._last_earlier_reading)
        return None

    def read(self, query: str, key: str) -> list[Any]:
        with self.using():
            return [value for [value] in self.database.execute(query, [key])]

    def write(self, statement: str, *values: str) -> None:
        # A commit waits about 10 ms for the disk. So whichever worker gets the lock commits the rows of all that wait.
        self._pending.append((statement, values))
        with self.using(), self.database:
            while self._pending:
                self.database.execute(*self._pending.pop(0))

    @contextmanager
    def using(self) -> Iterator[None]:
        """Lets one thread at a time use the database, and turns its errors into ChatError."""
        try:
            with self._lock:
                yield
        except (sqlite3.OperationalError, sqlite3.ProgrammingError) as error:
            advice = "check that its folder exists, may be written and has room, and that no other run holds it"
            raise ChatError(f"the reply cache {self._path} cannot be used ({error}): {advice}") from None
        except (sqlite3.DatabaseError, json.JSONDecodeError, TypeError) as error:
            raise ChatError(f"the reply cache {self._path} is unreadable ({error}): restore it, or move it") from None
