"""A cached HTTP client for chat models. It needs requests alone."""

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
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import requests


class ChatError(ValueError):
    """Bad input, or a server that fails. Every reply so far is in the cache."""


# Ours: the HTTP client. Three rules decide what it does when a call fails.
#   1. A rate limit is a pace: all workers slow down together, and go on.
#   2. Only a real completion is kept. An outage is retried, and then stops the run with the server's own reason.
#   3. A refused setting is left out if it has its default value, and stops the run if the user chose it.

_log = logging.getLogger("llm")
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
