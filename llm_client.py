"""A cached client for any server with OpenAI's chat-completions route. It is ours. Needs requests alone.

    call     one prompt with one draw. It may take several requests, and its reply is paid for once.
    draw     any JSON value that tells apart independent replies to one prompt
    probe    a tiny request with the same settings, which shows whether the server works
    job      one piece of work in Client.map

A failure is judged by its reach, not by its wording. It belongs to one call if a request that was sent after it
succeeds. That call is tried again with other seeds, and in the end is lost alone. Otherwise the failure belongs to the
run, which stops with the server's reason. It also stops if job after job ends with nothing to show.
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
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests

_log = logging.getLogger("llm")
_T = TypeVar("_T")
_Request = dict[str, Any]

_ROUTE = "/chat/completions"
_DEFAULTS = {"reasoning_effort": "low", "temperature": 1.0}
_PROBE = [{"role": "user", "content": "Reply with the word OK."}]
_LONGEST_WAIT = 120  # seconds. A limit for each minute has lifted by then.
_MOST_WASTED = 60  # requests of jobs in a row that gave nothing. One prompt counts for at most a quarter of them.
_TICK = 0.2  # seconds. On Windows, Ctrl-C is only noticed between waits.


class ChatError(ValueError):
    """Bad input, or a server that fails. Every reply so far is in the cache."""


class CallLimit(ChatError):
    """max_calls requests have been sent."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int = 0
    retries: int = 0
    truncated: bool = False  # it was cut off, so its text is no answer, and is read as empty
    rejected: str = ""  # the server's reason, if it failed on this call while it answered others

    @property
    def _ran(self) -> bool:  # version 1.0 also stored the empty answers of an outage
        return bool(self.text.strip() or self.tokens or self.truncated)


class Client:
    """Asks one model on one server: concurrently, with retries, and never twice for the same prompt and draw.

    `system` is a system message to send before every prompt.
    `usage` counts calls (cached or not), their tokens and retries, and the truncated and rejected ones, whose reasons
    are in `rejections`. Its `sent` and `sent_tokens` are the requests that this client sent, and what they cost.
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
        self._key = (os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key).strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ChatError("the API key holds a space or an unusual character: copy it into OPENAI_API_KEY again")
        self._system = [{"role": "system", "content": system}] if system else []
        self._workers, self._timeout, self._retries, self._max_calls = workers, timeout, retries, max_calls
        self._settings = {"model": model, "temperature": float(temperature), "max_tokens": max_tokens}
        if reasoning_effort:
            self._settings["reasoning_effort"] = reasoning_effort

        self._cache = _Cache(cache)
        # What a server takes depends on the other settings: reasoning rules out a temperature.
        self._endpoint = json.dumps([self.base_url, self._settings], sort_keys=True)
        self.dropped = set(self._cache.values("dropped", self._endpoint))
        self.usage: Counter[str] = Counter()
        self.rejections: Counter[str] = Counter()

        self._worked_at = self._recovered_at = -math.inf  # the latest success was sent; the latest outage ended
        self._job = threading.local()  # inside map(): the number of this thread's job, and whether it is lost
        self._job_numbers = itertools.count(1)
        self._last_useful_job = 0
        self._wasted: list[tuple[int, str]] = []  # (job, prompt) for each request of the jobs after that one

        self._lock = threading.RLock()
        self._probing = threading.Lock()
        self._retrying = threading.Lock()
        self._slow_warning = threading.Lock()  # taken for good when it is given
        self._call_locks: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._stop = threading.Event()
        self._pace = _Pace(self._stop)
        self._session = requests.Session()
        self._session.mount(self.base_url, requests.adapters.HTTPAdapter(pool_maxsize=2 * workers))
        self._session.auth = self._authorise

    def close(self) -> None:
        self._session.close()
        self._cache.close()

    def count(self, name: str, n: int = 1) -> None:
        with self._lock:
            self.usage[name] += n

    def map(self, work: Callable[[Any], _T], jobs: Sequence[Any]) -> list[_T]:
        """work(job) on the workers. After an error or one Ctrl-C, the replies in flight are awaited and cached."""
        waiting = enumerate(list(jobs))  # shared, so each job goes to one worker
        results: dict[int, _T] = {}
        errors: list[BaseException] = []  # the first is the cause, and the others are its effects
        running: list[threading.Event] = []

        def run(finished: threading.Event) -> None:
            try:
                for i, job in itertools.takewhile(lambda _: not errors, waiting):
                    self._job.number = next(self._job_numbers)  # in the order in which jobs start
                    self._job.is_lost = False
                    results[i] = work(job)
                    if not self._job.is_lost:
                        self._last_useful_job = max(self._last_useful_job, self._job.number)
            except BaseException as error:
                errors.append(error)
                self._stop.set()
            finished.set()

        try:
            for _ in range(min(self._workers, len(jobs))):
                finished = threading.Event()
                threading.Thread(target=run, args=[finished], daemon=True).start()  # so a second Ctrl-C can leave
                running.append(finished)
            while not all(finished.wait(_TICK) for finished in running):
                pass
        except KeyboardInterrupt:
            errors.append(KeyboardInterrupt())
            self._stop.set()
            _log.warning("Waiting for the replies in flight, to keep them. Ctrl-C again leaves at once.")
            while not all(finished.wait(_TICK) for finished in running):
                pass
            raise
        finally:
            self._stop.clear()
        if errors:
            raise errors[0]
        if self.rejections and self.usage["rejected"] == self.usage["calls"]:
            raise ChatError(f"the server rejects every prompt ({min(self.rejections)}): check the model's settings")
        return [results[i] for i in range(len(results))]

    def ask(self, prompt: str, draw: Any = 0, schema: dict[str, Any] | None = None) -> Reply:
        """The reply to one prompt: from the cache, or else from the server.

        Inside map(), a call that fails while others succeed comes back as `rejected`. On its own it raises ChatError,
        unless the server says that the prompt is too long or filtered.
        """
        body = self._body(prompt, schema)
        key = _cache_key(self.base_url, body, draw)
        with self._lock:
            call_lock = self._call_locks.setdefault(key, threading.Lock())
        with call_lock:  # of two workers with the same call, the second finds it in the cache
            reply = self._fetch(_Call(key, body))
        self._record(reply)
        if reply.rejected and not hasattr(self._job, "number") and not re.search(_ABOUT_THE_PROMPT, reply.rejected):
            raise ChatError(f"{self.base_url} fails on this prompt, though not on others ({reply.rejected})")
        return replace(reply, text="") if reply.truncated else reply

    def _first_readable(
        self, prompt: str, draw: list[Any], schema: Any, attempts: int, read: Callable[[str, bool], Any]
    ) -> tuple[str, Any]:
        """Ask until read(text, strict) gives something other than None. Returns that text and that reading.

        Each reading is stored, so a run replays whatever becomes of its reader. Versions 1.0 and 1.1 stored none.
        They asked again after every reply that they could not read, so they took the last one that is stored, unless
        it was their last attempt. If we doubt a reply that they took, it is read with strict=False.
        """
        keys = [_cache_key(self.base_url, self._body(prompt, schema), [*draw, i]) for i in range(attempts)]
        stored = {i: reply for i, key in enumerate(keys) if (reply := self._cache.get(key))}
        for attempt, key in enumerate(keys):
            notes = self._cache.values("readings", key)  # none, or its reading, or "" while it is being asked for
            is_legacy = not notes and attempt in stored
            if is_legacy and attempt + 1 in stored:
                self._record(stored[attempt])
                self.count("unreadable")
                continue
            is_new = self._max_calls != 0 and not (attempt in stored and stored[attempt]._ran)
            if is_new:
                self._cache.put("readings", key, "")
            reply = self.ask(prompt, [*draw, attempt], schema)
            if reply.rejected:
                break
            reading = json.loads(notes[0]) if any(notes) and not is_new else read(reply.text, True)
            if reading is None and is_legacy and not is_new and attempt + 1 < attempts:
                reading = read(reply.text, False)
            if self._max_calls != 0 and (is_new or not any(notes)):  # a replay writes nothing
                self._cache.put("readings", key, json.dumps(reading))
            if reading is not None:
                return reply.text, reading
            self.count("unreadable")
            if is_new:
                cut_off = f"It was cut off: raise max_tokens={self._settings['max_tokens']}"
                advice = cut_off if reply.truncated else "Try structured=True, or another model"
                end = (self._cache.get(key) or reply).text[-120:]
                self._waste(prompt, 1, f"no reply can be read. The last one ends with {end!r}. {advice}")
        self._job.is_lost = True
        return "", None

    def _fetch(self, call: _Call) -> Reply:
        cached = self._cache.get(call.key)
        if cached and (cached._ran or self._max_calls == 0):
            return cached
        if cached and cached.rejected:  # its cause may have been mended, so it gets one more request
            with suppress(CallLimit):
                return self._send(call, self.dropped, seed=random.getrandbits(20)).reply or cached
            return cached

        failures = 0  # of its own
        while failures <= max(self._retries, 1):
            # Calls may fail only because they are sent together, so stubborn ones take turns.
            with self._retrying if failures >= 2 else nullcontext():
                response = self._send(call, self.dropped, seed=call.sent)
            if response.reply:
                return response.reply
            failed_at = time.monotonic()
            self._stop.wait(0 if response.is_final else response.demanded_wait or _back_off(0))
            if failures or response.is_final or self._retries < 2:  # most faults pass with the first retry
                self._check_reach(call, failed_at)
            failures = 0 if self._recovered_at > failed_at else failures + 1
            if failures > min(self._retries, 2):  # by now it is stubborn, and each try also costs a probe
                self._waste(str(call.body), 2, f"the server rejects every prompt {self._explained(response)}")

        lost = Reply("", retries=call.sent - 1, rejected=response.reason)
        if call.first_reply.acquire(blocking=False):  # or else a late reply has just arrived
            self._cache.put("replies", call.key, json.dumps(asdict(lost)))
            call.first_reply.release()  # one that is later still takes the loss's place
        return self._cache.get(call.key) or lost

    def _check_reach(self, call: _Call, failed_at: float) -> None:
        """Return once a request that was sent after the failure has succeeded. If none does, stop the run."""
        probe = call.body | {"messages": _PROBE}
        with self._probing:  # one probe serves all the workers
            for failures in itertools.count():
                if self._worked_at > failed_at:
                    return
                response = self._send(_Call("", probe, call.started), self.dropped, seed=random.getrandbits(28))
                has_worked = self._worked_at > -math.inf  # then the settings are not the cause
                if response.reply or (response.status in (400, 422) and not has_worked and self._adapt(probe)):
                    if failures or not response.reply:
                        self._recovered_at = time.monotonic()
                    return
                if response.is_final or failures >= (self._retries if has_worked else min(self._retries, 3)):
                    raise ChatError(f"{self.base_url} fails {self._explained(response)}")
                self._stop.wait(response.demanded_wait or _back_off(failures))

    def _waste(self, prompt: str, requests: int, reason: str) -> None:
        """Note requests that gave nothing. Stop the run if that is all that the latest jobs have got."""
        with self._lock:
            self._wasted += [(getattr(self._job, "number", 0), prompt)] * requests
            self._wasted = [entry for entry in self._wasted if entry[0] > self._last_useful_job]
            by_prompt = Counter(prompt for _, prompt in self._wasted)
            most = _MOST_WASTED * (1.5 if self._last_useful_job else 1)  # a run that has worked gets more patience
            if sum(min(count, _MOST_WASTED / 4) for count in by_prompt.values()) >= most:
                self._wasted = []  # a later map() starts afresh
                raise ChatError(reason)

    def _adapt(self, probe: _Request) -> bool:
        """Find by trial which settings the server refuses, of those that we can do without. True if that helps."""

        def works(without: set[str], **changes: int) -> bool:
            statuses = (self._send(_Call("", probe | changes), without).status for _ in range(2))
            return any(status not in (400, 422) for status in statuses)  # one refusal could be chance

        optional = {"seed", *(name for name, default in _DEFAULTS.items() if probe.get(name) == default)}
        refused = next((names for names in (optional, optional | {"max_tokens"}) if works(names)), None)
        if refused is None:
            return False
        for name in "max_tokens", *_DEFAULTS, "seed":  # put each back, the one that matters most first
            if name in refused and works(refused - {name}):
                refused = refused - {name}
        if "max_tokens" in refused and works(refused - {"max_tokens"}, max_tokens=16):
            self._worked_at = -math.inf  # so its value is too large, and under another name it might be ignored
            return False
        for name in sorted(refused - self.dropped):
            remedy = "Sending it as max_completion_tokens" if name == "max_tokens" else "Going on without it"
            _log.warning("The server does not take %s. %s.", name, remedy)
            self._cache.put("dropped", self._endpoint, name)
        self.dropped = self.dropped | refused
        return True

    def _explained(self, response: _Response) -> str:
        """The server's reason, and what the user can do."""
        settings = ", ".join(f"{name}={value}" for name, value in self._settings.items())
        doubt = "" if self._worked_at > -math.inf else f", or check that it takes {settings} and any structured=True"
        by_status = {
            (_TIMED_OUT,): f"lower workers={self._workers} or raise timeout={self._timeout:g}",
            (400, 413, 422): f"put that right{doubt}",
            (401, 403): "check that OPENAI_API_KEY is set, and may use this model",
            (402, 429): "check the account's quota, credit and limits",
            (301, 302, 307, 308, 404, 405): f"no model {self._settings['model']!r} there: check it, and the /v1",
        }
        advice = next((by_status[codes] for codes in by_status if response.status in codes), "check that it is running")
        if response.demanded_wait > _LONGEST_WAIT:
            advice = f"wait {response.demanded_wait:.0f} s"
        return f"({response.reason}): {advice}, and run again to go on from here"

    def _record(self, reply: Reply) -> None:
        with self._lock:
            self.usage.update(calls=1, tokens=reply.tokens, retries=reply.retries)
            self.usage.update(truncated=int(reply.truncated), rejected=int(bool(reply.rejected)))
            if reply.rejected:
                self.rejections[reply.rejected] += 1
                self._job.is_lost = True

    def _body(self, prompt: str, schema: dict[str, Any] | None) -> _Request:
        """All of a request that goes into its cache key."""
        body = self._settings | {"messages": [*self._system, {"role": "user", "content": prompt}]}
        if schema:
            json_schema = {"name": "reply", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return body

    def _send(self, call: _Call, without: set[str], seed: int = 0) -> _Response:
        """One request, sent again for as long as the server only limits the rate."""
        request = call.body | {"seed": int(call.key[:7] or "0", 16) + seed, "stream": False}
        if "max_tokens" in without:  # never dropped: OpenAI's reasoning models take it under another name
            request["max_completion_tokens"] = request["max_tokens"]
        request = {name: value for name, value in request.items() if name not in without}
        while not call.first_reply.locked():  # or else a request that had timed out was answered after all
            turn = self._pace.wait_for_turn()
            with self._lock:
                if self._max_calls is not None and self.usage["sent"] >= self._max_calls:
                    raise CallLimit(f"stopped at the limit of {self._max_calls} calls: run again to go on from here")
                self.usage["sent"] += 1
            call.awaited = call.sent = call.sent + 1
            threading.Thread(target=self._post, args=[call, request, call.sent], daemon=True).start()
            response = self._wait_for_response(call)
            last_progress = max([call.started, *self._pace.completions[-1:]])
            is_limit = response.status == 429 or (response.status == 402 and response.demanded_wait > 0)
            if not is_limit or response.is_final or time.monotonic() - last_progress > _LONGEST_WAIT:
                return response
            self._pace.refused(turn, response.demanded_wait)
        return self._wait_for_response(call)

    def _post(self, call: _Call, request: _Request, number: int) -> None:
        """On a thread of its own, so that a reply is cached whenever it arrives, even if nobody waits any more."""
        sent_at = time.monotonic()
        try:
            patience = (5, (self._workers + 2) * self._timeout)  # to connect, and for each read
            raw = self._session.post(self.base_url + _ROUTE, json=request, timeout=patience, allow_redirects=False)
            response = _parse(raw, call.body["max_tokens"], self._key)
        except Exception as error:
            response = _Response(_NO_RESPONSE, reason=type(error).__name__)  # its text could quote the key
        self.count("sent_tokens", response.tokens)
        if not response.reply:
            if number == call.awaited:
                call.responses.put(response)
            return
        with self._lock:
            self._worked_at = max(self._worked_at, sent_at)
        self._pace.completed()
        if call.first_reply.acquire(timeout=1):  # the first reply is the call's
            reply = replace(response.reply, retries=number - 1)
            try:
                if call.key:
                    self._cache.put("replies", call.key, json.dumps(asdict(reply)))
                call.responses.put(replace(response, reply=reply))
            except ChatError as error:
                call.responses.put(error)

    def _wait_for_response(self, call: _Call) -> _Response:
        """A server may queue requests, so the timeout starts again as each one that may be ahead is answered."""
        sent_at = time.monotonic()
        answered = len(self._pace.completions)
        while True:
            ahead = self._pace.completions[answered : answered + self._workers]
            left = max([sent_at, *ahead]) + self._timeout - time.monotonic()
            if time.monotonic() > sent_at + self._timeout and self._slow_warning.acquire(blocking=False):
                _log.warning(f"Replies take longer than timeout={self._timeout:g}: try fewer workers={self._workers}.")
            if left <= 0 and not call.first_reply.locked():
                call.awaited = 0
                return _Response(_TIMED_OUT, reason=f"no reply within {self._timeout:g} s")
            with suppress(queue.Empty):
                response = call.responses.get(timeout=min(abs(left), _TICK))
                if isinstance(response, ChatError):
                    raise response
                return response

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        for header, variable in ("OpenAI-Organization", "OPENAI_ORG_ID"), ("OpenAI-Project", "OPENAI_PROJECT_ID"):
            if value := os.environ.get(variable, "").strip():
                request.headers[header] = value
        request.headers.update({"Authorization": f"Bearer {self._key}"} if self._key else {})
        return request


@dataclass
class _Call:
    key: str  # in the cache, or "" for a probe
    body: _Request
    started: float = field(default_factory=time.monotonic)
    sent: int = 0  # requests so far
    awaited: int = 0  # the one whose failure is of interest
    responses: queue.SimpleQueue[_Response | ChatError] = field(default_factory=queue.SimpleQueue)
    first_reply: threading.Lock = field(default_factory=threading.Lock)  # which takes this lock for good


def resolve_url(base_url: str | None = None) -> str:
    """The given base URL, or else OPENAI_BASE_URL, or else OpenAI's."""
    url = (base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1").strip().rstrip("/")
    if re.search("[@?#]", url):
        raise ChatError("the base URL holds a login or a query: leave it out, and put the key in OPENAI_API_KEY")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.removesuffix(_ROUTE)
    raise ChatError(f"{url!r} is not a base URL: write it like http://localhost:8080/v1")


def _redact(text: str, key: str, piece: int) -> str:
    """Hide each word that shares `piece` characters in a row with the key: servers quote keys in part."""
    pieces = {key[i : i + piece] for i in range(len(key) - piece + 1) if key[i : i + piece] in text}
    return re.sub(r"\S+", lambda word: "[key]" if any(part in word[0] for part in pieces) else word[0], text)


# Responses

_NO_RESPONSE = 0  # in place of an HTTP status
_TIMED_OUT = 1
_OUT_OF_TOKENS = r"(?i)(?:higher|increase|increasing)\W+(?:the )?max_|output limit was reached"
_ABOUT_THE_PROMPT = (  # what a lone ask() has always returned as `rejected`
    r"(?i)content.?(?:filter|policy|management)|flagged|moderation|invalid.prompt"
    r"|context.?(?:length|size|window)|(?:prompt|input) is too long"
)


@dataclass(frozen=True)
class _Response:
    status: int
    headers: Mapping[str, str] = field(default_factory=dict)
    reason: str = ""  # what the server says about a failure
    reply: Reply | None = None  # only if a model ran
    tokens: int = 0

    @property
    def demanded_wait(self) -> float:
        """The seconds that the server asks to wait, or 0."""
        for header, unit in ("retry-after-ms", 0.001), ("retry-after", 1):
            if re.fullmatch(r"\d+(\.\d+)?", self.headers.get(header, "")):
                return float(self.headers[header]) * unit
        with suppress(ValueError, OverflowError):
            return max(0, parsedate_to_datetime(self.headers.get("retry-after", "")).timestamp() - time.time())
        return 0

    @property
    def is_final(self) -> bool:
        """Waiting is of no use."""
        is_forbidden = self.headers.get("x-should-retry") == "false" or self.demanded_wait > _LONGEST_WAIT
        return is_forbidden or self.status in (401, 404) or "insufficient_quota" in self.reason


def _parse(raw: requests.Response, max_tokens: int, key: str) -> _Response:
    """A reply, or else the server's reason on one line. Neither holds any part of the key."""
    try:
        data = raw.json()
    except ValueError:
        data = raw.text
    choice = _field(data, "choices", 0)
    error = _field(data, "error") or _field(choice, "error")
    ending = str(_field(choice, "finish_reason"))
    text = _field(choice, "message", "content") or ""
    if isinstance(text, list):  # a list of parts
        text = "".join(str(_field(part, "text") or "") for part in text)
    tokens, read, written = (_integer(_field(data, "usage", f"{n}_tokens")) for n in ("total", "prompt", "completion"))
    written = written or (read and tokens - read)

    is_filtered = ending.startswith("content_filter")
    is_cut_off = ending == "length" or written == max_tokens or is_filtered
    is_counted = read or _field(data, "usage", "completion_tokens") is not None
    has_run = str(text).strip() or (not is_filtered and (written > 0 if is_counted else is_cut_off))
    if raw.status_code == 200 and not error and ending != "error" and has_run:
        # Only a long piece counts here: a local server's placeholder key, such as "1", must not garble the reply.
        text = _redact(str(text), key, piece=min(max(len(key), 8), 12))
        return _Response(200, raw.headers, tokens=tokens, reply=Reply(text, tokens, truncated=is_cut_off))

    inner_status = _integer(_field(error, "code"))  # OpenRouter reports errors under a 200
    status = inner_status if raw.status_code == 200 and 400 <= inner_status < 600 else raw.status_code
    said = _strings(error or (f"the reply holds no completion, and its finish reason is {ending}" if choice else data))
    line = " ".join(_redact("; ".join(said), key, piece=4).split())
    reason = f"HTTP {status}: {''.join(filter(str.isprintable, line))[:300] or 'no reason given'}"
    is_cut_off = status == 400 and bool(re.search(_OUT_OF_TOKENS, line))  # gpt-5 reports that as an error
    return _Response(status, raw.headers, reason, Reply("", truncated=True) if is_cut_off else None, tokens)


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
    if isinstance(data, dict | list):
        return [string for item in (data.values() if isinstance(data, dict) else data) for string in _strings(item)]
    return [data] if isinstance(data, str) and data else []


def _integer(value: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        return int(float(value))
    return 0


def _back_off(failures: int) -> float:
    """0.5 s, 1 s, ... up to 8 s. The jitter keeps workers from coming back together."""
    return 0.5 * 2 ** min(failures, 4) * random.uniform(0.75, 1)


class _Pace:
    """When the next request may go, for all workers together.

    A refusal, too, is judged by its reach. After a single one only its call waits, and the next request goes at once.
    If that is refused as well, the limit is real: all workers pause, and the gap between requests widens by 15%.
    A completion narrows it by 0.5%, so the gap settles near the server's limit, whatever that is.
    """

    def __init__(self, stop: threading.Event) -> None:
        self.completions: list[float] = []  # their times
        self._stop = stop
        self._lock = threading.Lock()
        self._gap = 0.0  # seconds
        self._turns = self._turns_at_pause = 0  # requests so far, which are numbered from 1
        self._refused: set[int] = set()
        self._pauses = 0  # since the last completion
        self._next_turn = self._paused_until = self._warned_at = -math.inf

    def wait_for_turn(self) -> int:
        while not self._stop.is_set():
            with self._lock:
                now = time.monotonic()
                wait = max(self._next_turn, self._paused_until) - now
                if wait <= 0:
                    self._next_turn = now + self._gap
                    self._turns += 1
                    return self._turns
            self._stop.wait(min(wait, 0.01))  # a refusal may free the turn
        raise ChatError("stopped")

    def completed(self) -> None:
        with self._lock:
            self._gap *= 0.995
            self._pauses = 0
            self.completions.append(time.monotonic())

    def refused(self, turn: int, demanded_wait: float) -> None:
        """Returns when the refused call may ask for another turn."""
        with self._lock:
            now = time.monotonic()
            self._refused.add(turn)
            if not self._refused & {turn - 1, turn + 1}:
                self._next_turn = now
                self._gap *= 1.03  # completions outweigh this while under one request in seven is refused
            elif turn > self._turns_at_pause:  # it was not already on its way at the last pause
                self._paused_until = now + max(demanded_wait, _back_off(self._pauses))
                if self._pauses < 2:  # further pauses wait out a window, which says nothing about the pace
                    self._gap = min(max(1.15 * self._gap, 0.01), 2)
                self._turns_at_pause = self._turns
                self._pauses += 1
                if now - self._warned_at >= 30:
                    self._warned_at = now
                    answered = sum(at >= now - 60 for at in self.completions)
                    _log.warning("The server limits the rate: %d calls were answered in the last minute.", answered)
        self._stop.wait(demanded_wait or _back_off(0))


# The cache

_FORMAT = 1
_TABLES = {  # each has a key and a value
    "replies": "key TEXT PRIMARY KEY, reply TEXT NOT NULL",
    "readings": "key TEXT PRIMARY KEY, reading TEXT NOT NULL",
    "dropped": "endpoint TEXT, name TEXT, PRIMARY KEY (endpoint, name)",
}


def _cache_key(base_url: str, body: _Request, draw: Any) -> str:
    try:
        return hashlib.sha256(json.dumps([base_url, body, draw], sort_keys=True).encode()).hexdigest()
    except TypeError as error:
        raise ChatError(f"the call with draw {draw!r:.60} is not JSON ({error}): use strings and numbers") from None


class _Cache:
    """Replies in an SQLite file. Each is committed as it arrives, so a killed run loses only the calls in flight."""

    def __init__(self, path: str | Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._unsaved: dict[str, list[tuple[str, str]]] = {table: [] for table in _TABLES}
        with self._using(), ExitStack() as on_failure:
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=60)
            on_failure.callback(self.close)
            # A network file system lacks the shared memory that a write-ahead log needs, so we use a plain journal.
            # An older cache may have such a log. With an exclusive lock it is folded in without that memory.
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE").fetchall()
            [version] = self._database.execute("PRAGMA user_version").fetchone()
            if version > _FORMAT:
                raise ChatError(f"{path} has format {version}: upgrade collabgap to read it")
            script = "PRAGMA journal_mode = DELETE; PRAGMA locking_mode = NORMAL; PRAGMA synchronous = NORMAL;"
            script += "".join(f"CREATE TABLE IF NOT EXISTS {name} ({columns});" for name, columns in _TABLES.items())
            self._database.executescript(script + f"PRAGMA user_version = {_FORMAT}" * (version < _FORMAT))
            if (verdict := self._database.execute("PRAGMA quick_check(1)").fetchall()[0][0]) != "ok":
                raise sqlite3.DatabaseError(verdict.splitlines()[-1])
            on_failure.pop_all()

    def get(self, key: str) -> Reply | None:
        with self._using():
            replies = [Reply(**json.loads(text)) for text in self.values("replies", key)]
        return replace(replies[0], tokens=_integer(replies[0].tokens)) if replies else None  # 1.0 stored any JSON

    def values(self, table: str, key: str) -> list[str]:
        with self._using():
            query = f"SELECT * FROM {table} WHERE {_TABLES[table].split()[0]} = ?"
            return [value for _, value in self._database.execute(query, [key])]

    def put(self, table: str, key: str, value: str) -> None:
        # A commit waits about 10 ms for the disk, so it takes along the rows of all the workers in the queue.
        self._unsaved[table].append((key, value))
        with self._using():
            if rows := self._unsaved[table][:]:
                places = ", ".join(["(?, ?)"] * len(rows))
                self._database.execute(f"REPLACE INTO {table} VALUES {places}", [*itertools.chain(*rows)])
                del self._unsaved[table][: len(rows)]

    def close(self) -> None:
        with self._lock:
            self._database.close()

    @contextmanager
    def _using(self) -> Iterator[None]:
        """One thread at a time, with errors in the user's words."""
        try:
            with self._lock:
                yield
        except (sqlite3.OperationalError, sqlite3.ProgrammingError) as error:
            advice = "check that its folder exists, may be written and has room, and that no other run holds it"
            raise ChatError(f"the reply cache {self._path} cannot be used ({error}): {advice}") from None
        except (sqlite3.DatabaseError, json.JSONDecodeError, TypeError) as error:
            raise ChatError(f"the reply cache {self._path} is unreadable ({error}): restore it, or move it") from None
