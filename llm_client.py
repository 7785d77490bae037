"""A caching client for any server with OpenAI's chat-completions API. It is our own addition, and needs only requests.

    call     one prompt with one draw. A call may take several requests, but its reply is paid for once.
    draw     any JSON value, such as a number. The same prompt with another draw gets an independent reply.
    reading  what was parsed from a reply: each action's probability, or None if the reply was unreadable
    probe    a tiny request with the same settings, which shows whether the server works
    trouble  an HTTP status of 408, 409, 429 or 5xx, or a lost connection. All workers wait for up to two minutes,
             and then the run stops.

When a call fails, its status does not say whether other calls would fail too, so the client sends a probe to find out.
Each call goes through two layers:

    Client        looks the call up in the cache, or requests a reply with up to six seeds. If every seed fails but a
                  probe succeeds, only this call is given up. If the probe fails too, the run stops.
    _Connection   sends the request for one seed, at a _Pace that all workers share, and waits out any trouble.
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
import urllib3  # installed together with requests

_log = logging.getLogger("llm")
_T = TypeVar("_T")
_Request = dict[str, Any]
_Read = Callable[[str], tuple[Any, str]]

_LONGEST_WAIT = 120  # seconds. This is long enough for a per-minute rate limit to lift.
_TICK = 0.2  # seconds. On Windows, Ctrl-C is only noticed between waits.
_POLL = 0.01  # seconds between a worker's checks for its turn
_DEFAULTS = {"temperature": 1.0, "reasoning_effort": "low"}  # a server that refuses these is not sent them
_MAY_REFUSE_A_SETTING = (400, 422, 500)
_PROBE = [{"role": "user", "content": "Say OK."}]
_NO_ACCESS = (403, 404)
_RATE_LIMIT = (402, 429)
_ALL_REJECTED = "the server rejects every prompt ({}). Correct that, and then run again to continue from here."
_BAD_PROMPT = r"(?i)content.?(filter|policy|management)|flagged|moderation|invalid.prompt|context|too long"


class ChatError(ValueError):
    """The input is bad, or the server fails. Every reply so far is in the cache."""


class CallLimit(ChatError):
    """The client has sent max_calls requests, and may send no more."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int = 0
    retries: int = 0
    truncated: bool = False  # whether the reply was cut off at max_tokens. Client.ask then returns an empty text.
    rejected: str = ""  # the server's reason, if it failed on this call while it answered others


class Client:
    """Asks one model on one server: concurrently, with retries, and never twice for the same prompt and draw.

    `system` is a system message to send before every prompt. With max_calls=0 the client only replays the cache, and
    writes nothing. `rejections` counts the server's reasons for rejecting calls. `dropped` names the settings that the
    server does not accept. If max_tokens is among them, the client sends max_completion_tokens instead.

    `usage` holds these counts:

        calls, tokens, retries   all calls, cached or not, and their tokens and retries
        truncated, rejected      the calls that were cut off at max_tokens, and those that the server rejected
        sent, sent_tokens        the requests that this client sent, and the tokens that they used
        earlier_readings         the readings that an earlier release stored
        changed_readings         the stored readings that differ from what the current code would read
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
            raise ChatError(f"workers={workers} and timeout={timeout} would allow no call. Make both positive.")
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
        # Whether a server accepts a setting depends on the other settings: reasoning can rule out a temperature.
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
        """Add to `usage`. Each request is counted before it is sent, so max_calls is enforced here."""
        with self._lock:
            if name == "sent" and self._max_calls is not None and self.usage["sent"] >= self._max_calls:
                raise CallLimit(f"The run stopped at the limit of {self._max_calls} calls. Run again to continue.")
            self.usage[name] += n

    def map(self, work: Callable[[Any], _T], jobs: Sequence[Any]) -> list[_T]:
        """Run work(job) for each job in parallel. After an error or one Ctrl-C, replies in flight are still cached."""
        self._batch = _Batch()
        stop = self._connection.stop
        stop.clear()  # a second Ctrl-C during an earlier map() leaves the event set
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
                    _log.warning("Waiting to save the replies in flight. Press Ctrl-C again to leave at once.")
        stop.clear()
        if errors:
            raise errors[0]
        if self.rejections and self.usage["rejected"] == self.usage["calls"]:
            raise ChatError(_ALL_REJECTED.format(min(self.rejections)))
        return results.get(_TICK)

    def ask(self, prompt: str, draw: Any = 0, schema: dict[str, Any] | None = None) -> Reply:
        """Return the reply to one prompt, from the cache if it is there, and otherwise from the server.

        Inside map(), a call that fails while others succeed returns a Reply with the reason in `rejected`. Outside
        map(), such a call raises ChatError, unless the server says that the prompt is too long or was filtered.
        """
        key, body = self._call(prompt, draw, schema)
        with self._lock:
            call_lock = self._call_locks[key]
        with call_lock:  # if two workers make the same call, the second finds the reply in the cache
            cached = self._cached(key)
            reply = cached or self._fetch(key, body)
            if cached and cached.rejected:  # the cause may have been fixed since, so try one more seed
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
            raise ChatError(
                f"{self.base_url} fails on this prompt, though not on others ({reply.rejected}). "
                "Change the prompt, or try again later."
            )
        elif not cached and not self._batch.has_reply:
            self._batch.add_waste(prompt, reply.retries + 1, _ALL_REJECTED.format(reply.rejected))
        return replace(reply, text="") if reply.truncated else reply

    def _first_readable(
        self, prompt: str, draw: list[Any], schema: Any, attempts: int, read: _Read, reader: str
    ) -> tuple[Any, str | None]:
        """Ask until a reply is readable. read(text) returns a reading (None if unreadable) and the text to pass on.

        Each reading is stored, so that a run replays in the same way even after the code of read() has changed.
        `reader` names what read() looks for, and the cache keeps a separate reading of a reply for each reader.
        """
        for attempt in range(attempts):
            reply = self.ask(prompt, [*draw, attempt], schema)
            if reply.rejected:
                break
            key, _ = self._call(prompt, [*draw, attempt], schema)
            reading, text = read(reply.text)
            stored = self._cache.reading(key + reader) or self._cache.reading(key)  # 3.0's keys had no reader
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
                    advice = f"It was cut off, so raise max_tokens (--max-tokens) above {self._settings['max_tokens']}"
                end = (self._cached(key) or reply).text[-120:]
                self._batch.add_waste(prompt, 1, f"no reply can be read. The last reply ends with {end!r}. {advice}.")
        return None, None

    def _call(self, prompt: str, draw: Any, schema: dict[str, Any] | None) -> tuple[str, _Request]:
        """Return a call's cache key and its request. Changing the key's fields would hide every stored reply."""
        body = self._settings | {"messages": [*self._system, {"role": "user", "content": prompt}]}
        if schema:
            json_schema = {"name": "reply", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        try:
            return hashlib.sha256(json.dumps([self.base_url, body, draw], sort_keys=True).encode()).hexdigest(), body
        except TypeError as error:
            raise ChatError(
                f"the call with the draw {draw!r:.60} cannot be written as JSON ({error}). Use strings and numbers."
            ) from None

    def _cached(self, key: str) -> Reply | None:
        with self._cache.using():  # this also turns a damaged row into a ChatError
            stored = self._cache.read("SELECT reply FROM replies WHERE key = ?", key)
            return Reply(**json.loads(stored[0])) if stored else None

    # Retries

    def _fetch(self, key: str, body: _Request) -> Reply:
        """Return the reply, or the reason why only this call fails. Raise ChatError if the server fails every call."""
        for retry in range(self._retries + 1):
            # Another seed would give another reply, so the first seed gets more tries before we give it up.
            tries = 10 if retry == 0 else 3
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
        """Stop the run unless the server answers a tiny prompt within three tries."""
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
        """Find by trial the fewest optional settings to leave out, because servers word their refusals differently."""
        probe = probe | {"max_tokens": 16}  # a value that is too large would look like a refusal of the setting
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
            # The settings are at fault only if the probe keeps failing when it has all of them.
            if refused and all(status_without(set()) == status for _ in range(4)):
                for name in sorted(refused - self.dropped):
                    remedy = "Sending it as max_completion_tokens" if name == "max_tokens" else "Continuing without it"
                    _log.warning("The server does not accept %s. %s.", name, remedy)
                    self._cache.write("REPLACE INTO dropped VALUES (?, ?)", self._endpoint, name)
                    self.dropped.add(name)


def _as_probe(body: _Request) -> _Request:
    return body | {"messages": _PROBE, "seed": random.getrandbits(28)}


def _is_same_reading(stored: Any, today: dict[str, float] | None) -> bool:
    """Return whether two readings agree. Releases up to 3.0 stored a list of probabilities without the action names."""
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
    """Return the given base URL, or else OPENAI_BASE_URL, or else OpenAI's URL."""
    url = (base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1").strip().rstrip("/")
    if re.search("[@?#]", url):
        raise ChatError("the base URL holds a login or a query. Remove that part, and put the key in OPENAI_API_KEY.")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.removesuffix("/chat/completions")
    raise ChatError(f"{url!r} is not a base URL. Write it like 'http://localhost:8080/v1'.")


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
    (200, 400, 413, 422): "Correct that, or check that the server accepts {settings} and any JSON schema",
    (500,): "Read the server's log, and check that the server accepts {settings}",
    (401, 403): "Check that OPENAI_API_KEY is set, and that this key may use the model",
    (402, 429): "Check the account's quota, credit and limits",
    (301, 302, 307, 308, 404, 405): "The server has no model {model!r} at that address. Check the name, and the /v1",
}


class _Response(NamedTuple):
    status: int
    reason: str = ""  # what the server says about a failure
    reply: Reply | None = None
    wait: float = 0  # the seconds that the server asks to wait
    is_out_of_quota: bool = False  # OpenAI reports this for an empty account, and DashScope for its per-minute limit


class _Connection:
    """Sends the requests of all workers. We avoid urllib3.Retry, because max_calls and Ctrl-C could not stop it."""

    def __init__(self, url: str, key: str | None, workers: int, timeout: float, count: Callable[..., None]) -> None:
        self.url = url
        self._timeout = timeout
        self._read_timeout = (workers + 1) * timeout  # this only ends threads that _within_timeout has given up on
        self._count = count
        self._key = (os.environ.get("OPENAI_API_KEY", "") if key is None else key).strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ChatError("the API key holds a space or an unusual character. Copy it into OPENAI_API_KEY again.")
        self.session = requests.Session()
        self.session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=workers))
        self.session.auth = lambda request: request  # or else requests would send a login from ~/.netrc
        if self._key:
            self.session.headers["Authorization"] = f"Bearer {self._key}"
        for header, variable in ("OpenAI-Organization", "OPENAI_ORG_ID"), ("OpenAI-Project", "OPENAI_PROJECT_ID"):
            if value := os.environ.get(variable, "").strip():
                self.session.headers[header] = value
        self.stop = threading.Event()  # setting this event ends every wait
        self.answered_at = 0.0  # when the latest reply came
        self._has_responded = False  # any response, even an error, shows that the address is right
        self._trouble_since = math.inf
        self._pace = _Pace()
        self.try_other_settings: Callable[[_Request, int], None] = lambda probe, status: None

    def send(self, body: _Request, without: set[str], tries: int = 3, expected: int | None = None) -> _Response:
        """Send a request, and repeat it while the server is in trouble. The seed stays, so an outage changes no reply.

        If the request has failed `tries` times although a probe succeeded, the request itself is at fault, and its
        failure is returned. A failure with the `expected` status is returned at once.
        """
        failures = 0
        probe_succeeded = False
        while True:
            response = self._send_once(body, without, expected)
            if response.status == expected or not self._is_trouble(response):
                return response
            if response.status in _RATE_LIMIT:  # a rate limit lets some requests through, so a probe would show nothing
                probe_succeeded = False
                continue
            failures += 1
            if failures >= tries and probe_succeeded:
                self._trouble_since = math.inf
                return response
            if failures > 1:
                probe_succeeded = self._send_once(_as_probe(body), without).reply is not None

    def _send_once(self, body: _Request, without: set[str], expected: int | None = None) -> _Response:
        """Send a request when its turn comes, and once more if it times out. After trouble, wait before returning."""
        request = {name: value for name, value in body.items() if name not in without} | {"stream": False}
        if "max_tokens" in without:  # the cap is always sent: OpenAI's reasoning models know it by another name
            request["max_completion_tokens"] = body["max_tokens"]
        for _ in range(2):  # only twice, because a late reply is paid for even though it is not kept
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
        """Return whether the failure may be temporary. An address that has never responded is probably wrong."""
        if response.status == _NO_RESPONSE:
            return self._has_responded
        if response.status == 402:  # OpenRouter asks for a wait while calls in flight hold too much credit
            return response.wait > 0
        return response.status in (408, 409, 429) or response.status >= 500

    def error(self, response: _Response, body: _Request) -> ChatError:
        """Return the error that stops the run. It gives the server's reason, and says what to do."""
        settings = ", ".join(f"{name}={body[name]}" for name in ("model", "max_tokens", *_DEFAULTS) if name in body)
        advice = "Check the address, and check that the server is running"
        for statuses, template in _ADVICE.items():
            if response.status in statuses:
                advice = template.format(settings=settings, model=body["model"])
        if response.wait > _LONGEST_WAIT:
            advice = f"The server asks you to wait {response.wait:.0f} s"
        return ChatError(f"{self.url} fails ({response.reason}). {advice}. Then run again to continue from here.")

    def _within_timeout(self, request: _Request) -> _Response:
        """Post from another thread, to limit the total time. The requests library only times each single read."""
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
        except Exception as error:  # the error's text is never shown, because it could quote the API key
            if "certificate" in str(error).lower():
                return _Response(_UNTRUSTED, "its certificate could not be verified")
            return _Response(_NO_RESPONSE, type(error).__name__)
        self._count("sent_tokens", tokens)
        return response


class _Pace:
    """Decides when the next request may be sent, for all workers together. Times are in seconds.

    One refusal may be chance, so the next request goes at once. If that request is refused too, all workers pause.
    A rate limit also widens the gap between requests. Each reply narrows the gap a little, so the rate of requests
    settles near the server's limit.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gap = 0.0
        self._next_at = -math.inf
        self._paused_until = -math.inf
        self._turns = 0  # the number of requests so far
        self._turns_at_pause = 0
        self._refused_turns: set[int] = set()
        self._pauses = 0  # the number of pauses since the latest reply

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
            elif turn > self._turns_at_pause:  # this request was sent after the last pause began
                if not self._turns_at_pause:
                    _log.warning("The server is busy or down (%s). Waiting for up to two minutes.", response.reason)
                if is_rate_limit and self._pauses < 2:  # later pauses only wait for the limit to lift
                    self._gap = min(max(1.15 * self._gap, 0.01), 2)
                self._paused_until = time.monotonic() + max(response.wait, _back_off(self._pauses))
                self._turns_at_pause = self._turns
                self._pauses += 1


def _back_off(failures: int) -> float:
    """Return a wait of about 0.5 s, 1 s, ... up to 8 s. The jitter keeps the workers from all retrying at once."""
    return 0.5 * 2 ** min(failures, 4) * random.uniform(0.75, 1)


# Reading a response

_ORDINARY_ENDING = r"(stop|eos|eot|end|complete)(?![a-z])"  # a finish reason's first word: stop_sequence, end_turn


def _parse(raw: requests.Response, request: _Request, key: str) -> tuple[_Response, int]:
    """Return the reply, or else the server's reason on one line, and the tokens used. The API key is hidden in both."""
    data: Any = raw.content.decode("utf-8-sig", errors="replace")  # JSON is UTF-8, whatever the headers say
    with suppress(ValueError):
        data = json.loads(data)
    tokens = _number(_field(data, "usage", "total_tokens"))
    error = _field(data, "error") or _field(data, "choices", 0, "error")
    if raw.status_code == 200 and not error and _field(data, "choices", 0):
        read = _number(_field(data, "usage", "prompt_tokens"))
        words = sum(len(message["content"].split()) for message in request["messages"])
        if words > 500 and 100 < read < 0.9 * words:  # a long prompt has at least about one token for each word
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
    """Return the seconds that the server asks us to wait, or 0. Retry-After holds seconds or a date."""
    retry_after = raw.headers.get("retry-after", "0")
    seconds = _number(raw.headers.get("retry-after-ms")) / 1000 or _number(retry_after)
    with suppress(urllib3.exceptions.InvalidHeader, ValueError):
        return seconds or urllib3.Retry().parse_retry_after(retry_after)
    return 0


def _completion(data: Any, request: _Request) -> Reply:
    """Return the model's reply. It is `truncated` if max_tokens ended it, and `rejected` if the server did."""
    message = _field(data, "choices", 0, "message")
    text = _field(message, "content") or ""
    if isinstance(text, list):  # a list of parts
        text = "".join(str(_field(part, "text") or "") for part in text)
    text = str(text)
    reasoning = str(_field(message, "reasoning_content") or _field(message, "reasoning"))
    if "response_format" in request and not text.strip() and re.fullmatch(r"(?s)\s*\{.*\}\s*", reasoning):
        text = reasoning  # LM Studio can put the requested JSON in the reasoning field

    cap = request.get("max_completion_tokens") or request["max_tokens"]
    usage = _field(data, "usage")
    read = _number(_field(usage, "prompt_tokens"))
    written = _number(_field(usage, "completion_tokens"))
    if read:  # some servers count the reasoning only in the total
        written = max(written, _number(_field(usage, "total_tokens")) - read)
    ending = str(_field(data, "choices", 0, "finish_reason") or "stop").lower()
    is_counted = read or _field(usage, "completion_tokens") is not None
    if ending == "length" and is_counted and written < max(cap - 100, cap / 2):  # Gemini stops a little below the cap
        return Reply("", rejected=f"the server's context is full after {written} of {cap} tokens, so enlarge it")
    if ending == "length" or written == cap:
        return Reply(text, truncated=True)
    if not re.match(_ORDINARY_ENDING, ending):
        return Reply("", rejected=f"the reply was interrupted, with the finish reason {ending}")
    if not text.strip() and not written:
        return Reply("", rejected="the reply holds no completion")
    return Reply(text)


def _hide_key(text: str, key: str) -> str:
    """Hide each word that holds 12 consecutive characters of the API key, or the whole of a key with 8 to 12.

    A dummy key, such as "ollama" or "anything", looks like an ordinary word, so it is not hidden. A run of 20 or more
    letters never counts as an ordinary word.
    """
    length = min(max(len(key), 8), 12)
    pieces = [key[i : i + size] for size in (length, 20) for i in range(len(key) - size + 1)]
    return _hide_words(text, [piece for piece in pieces if not re.fullmatch("[A-Za-z][a-z]{,18}|[A-Z]{,19}", piece)])


def _hide_key_in_error(text: str, key: str) -> str:
    """Hide the API key in an error, which may also quote a short key, or the ends of a long key: sk-Zq81...Jv5K."""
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
    """Return data[path[0]][path[1]]..., or None where the JSON has another shape."""
    with suppress(LookupError, TypeError):
        return _field(data[path[0]], *path[1:]) if path else data


def _strings(data: Any) -> list[str]:
    """Return every string in a JSON value, because servers put their reason in many different places."""
    if isinstance(data, dict):
        data = list(data.values())
    if isinstance(data, list):
        return [string for item in data for string in _strings(item)]
    return [data] if isinstance(data, str) and data else []


def _number(value: Any) -> int:
    """Return a count that the server sent, rounded up, or 0 if the value is not a count."""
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
    """Keeps replies in an SQLite file. Each is committed on arrival, so a killed run loses only the calls in flight."""

    def __init__(self, path: str | Path, read_only: bool) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._pending: list[tuple[str, tuple[str, ...]]] = []
        with self.using():
            # For the name "", SQLite makes a temporary file. A replay copies the cache into that file.
            self.database = sqlite3.connect("" if read_only else path, check_same_thread=False, timeout=60)
            if read_only and os.path.exists(path):
                with closing(sqlite3.connect(path, timeout=60)) as original:
                    original.backup(self.database)
            [version] = self.database.execute("PRAGMA user_version").fetchone()
            if version > _FORMAT:
                raise ChatError(f"the reply cache {path} has the newer format {version}. Upgrade collabgap to read it.")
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
        # A commit waits about 10 ms for the disk, so the worker that gets the lock commits every waiting worker's rows.
        self._pending.append((statement, values))
        with self.using(), self.database:
            while self._pending:
                self.database.execute(*self._pending.pop(0))

    @contextmanager
    def using(self) -> Iterator[None]:
        """Let one thread at a time use the database, and turn the database's errors into ChatError."""
        try:
            with self._lock:
                yield
        except (sqlite3.OperationalError, sqlite3.ProgrammingError) as error:
            advice = "Check that its folder exists, is writable and has room, and that no other run is using the cache."
            raise ChatError(f"the reply cache {self._path} cannot be used ({error}). {advice}") from None
        except (sqlite3.DatabaseError, json.JSONDecodeError, TypeError) as error:
            raise ChatError(
                f"the reply cache {self._path} is unreadable ({error}). Restore it from a backup, or move it away."
            ) from None
