"""A chat model as an agent in the maze (§5.2, App. E.3): prompts, reading replies, and the HTTP client.

Needs NumPy and requests alone, and works with any server that has OpenAI's chat-completions route.

    situation  what one agent knows at one step: its masked maze and the moves so far
    protocol   action, prob (verbalized), sampled, full (the whole response) or solo
    draw       any JSON value that tells apart independent replies to one prompt
"""

from __future__ import annotations

import email.utils
import hashlib
import json
import os
import random
import re
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import numpy as np
import requests

MOVES = ("down", "right", "up", "left")

# The prompts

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
    if received is None:
        heard = ""
    elif protocol == "full":
        heard = HEARD["full"].format("\n".join(f"> {line}" for line in received.splitlines()))
    elif protocol == "action":
        heard = HEARD["action"].format(MOVES[np.argmax(received)])
    else:
        heard = HEARD["prob"].format(", ".join(f"{m}: {p:.{digits}f}" for m, p in zip(MOVES, received, strict=True)))
    count = Counter(situation.moves)
    return PROMPT.format(
        company="" if protocol == "solo" else COMPANY,
        grid="\n".join(" ".join(row) for row in situation.grid),  # spaces keep each cell its own token
        moves=", ".join(situation.moves) or "none",
        row=1 + count["down"] - count["up"],
        column=1 + count["right"] - count["left"],
        heard=heard,
        task=TASK.get(protocol, TASK["action"]),
    )


def _schema(protocol: str) -> dict[str, Any]:
    fields: dict[str, Any] = {"reasoning": {"type": "string"}} if protocol == "full" else {}
    fields |= (
        dict.fromkeys(MOVES, {"type": "number"}) if protocol == "prob" else {"move": {"type": "string", "enum": MOVES}}
    )
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


# Reading replies. None means unreadable: there is never a default move.

_MOVE = rf"\b({'|'.join(MOVES)})\b"
_JOINT = r"(?! \d+ [a-z]+\b(?! *\.?\d))[\s*\"'`:=|()≈~]*(?:- )?"  # but "down 1 cell" is no probability
_NUMBER = r"(-?(?:\d+(?:\.\d+)?|\.\d+)(?:e-?\d+)?)\s*(%?)"


def answer(reply: str) -> str:
    """A reply without its inline thinking, of which the opening or the closing tag may be missing."""
    return re.sub(r"(?is)<think>.*", "", re.sub(r"(?is)^.*</think>", "", reply)).strip()


def read_move(reply: str) -> np.ndarray | None:
    """One-hot: the last move that is given as the answer, or a last line that is one move and no more."""
    text = answer(reply).lower().replace("_", " ")
    given = re.findall(rf"\b(?:move|answer)(?: is\b\W*|[^\w\n]*[:=]\W*){_MOVE}(?!\W*(?:or |, *|/){_MOVE})", text)
    alone = re.search(rf"(?:^|\n)\W*(?:(?:move|go) )?{_MOVE}\W*$", text)
    return np.eye(4)[MOVES.index(alone[1] if alone else given[-1][0])] if alone or given else None


def read_probabilities(reply: str) -> np.ndarray | None:
    """The last four probabilities in the reply: by their labels, or else as a bracketed vector in MOVES' order."""
    text = answer(reply).lower().replace("_", " ")
    labelled: dict[str, tuple[str, ...]] = {}
    matches = list(re.finditer(rf"{_MOVE}{_JOINT}{_NUMBER}", text))
    end = start = matches[-1].end() if matches else -1
    for match in reversed(matches):
        between = text[match.end() : start]
        # An earlier draft repeats a move. Words in between part it from an answer that is complete without it.
        if match[1] in labelled or (
            re.search("[a-z]{4}", between) and _normalised(list(labelled.values())) is not None
        ):
            break
        labelled[match[1]], start = match.groups()[1:], match.start()
    numbers = [labelled.get(move, ("0", "")) for move in MOVES]
    vectors = list(re.finditer(r"[\[(]\s*" + r"\s*,\s*".join([_NUMBER] * 4) + r"\s*[\])]", text))
    if vectors and vectors[-1].end() > end:
        numbers = list(zip(vectors[-1].groups()[::2], vectors[-1].groups()[1::2], strict=True))
    return _normalised(numbers)


def _normalised(numbers: Sequence[tuple[str, ...]]) -> np.ndarray | None:
    p = np.array([float(number) / (100 if percent else 1) for number, percent in numbers])
    sums_to_one = 0.9 <= p.sum() <= 1.1 or 90 <= p.sum() <= 110
    return p / p.sum() if sums_to_one and p.min() >= 0 else None


def rare_action_rule(p: np.ndarray, previous: Any = None) -> np.ndarray:
    """App. E.3's baseline: a forecast whose mode is up or left becomes (0.5, 0.5, 0, 0)."""
    return np.where((p.argmax(1) >= 2)[:, None], [0.5, 0.5, 0, 0], p)


def speaker(
    client: Client,
    protocol: str,
    round: int = 1,
    *,
    samples: int = 10,
    attempts: int = 5,
    digits: int = 2,
    structured: bool = False,
) -> Callable[[Sequence[Situation], Any], tuple[np.ndarray, Any]]:
    """A speaker for collabgap.converse. With no readable reply, the forecast is NaN and that conversation ends."""
    read, draws = read_probabilities if protocol == "prob" else read_move, samples if protocol == "sampled" else 1

    def ask(job: tuple[str, list[Any]]) -> tuple[np.ndarray, str | None]:
        for attempt in range(attempts):
            reply = client.ask(job[0], [*job[1], attempt], _schema(protocol) if structured else None)
            if reply.rejected:
                break
            if (forecast := read(reply.text)) is not None:
                return forecast, answer(reply.text)
            client.count("unreadable")
        return np.full(4, np.nan), None

    def speak(situations: Sequence[Situation], received: Any) -> tuple[np.ndarray, Any]:
        heard: Any = [None] * len(situations) if received is None else received
        going = [i for i, m in enumerate(heard) if received is None or (m if protocol == "full" else m[0] >= 0)]
        texts = {i: prompt(situations[i], protocol, heard[i], digits) for i in going}
        replies = client.map(ask, [(texts[i], [situations[i].draw, round, m]) for i in going for m in range(draws)])
        forecast = np.full((len(situations), 4), np.nan)
        forecast[going] = np.reshape([p for p, _ in replies], (len(going), draws, 4)).mean(1)
        client.count("lost", int(np.isnan(forecast[going, 0]).sum()))
        if protocol != "full":
            return forecast, forecast
        written = dict(zip(going, replies, strict=True))
        return forecast, [written[i][1] if i in written else None for i in range(len(situations))]

    return speak


# The client

_FORMAT = 1  # of the cache
_T = TypeVar("_T")


class ChatError(ValueError):
    """The run cannot go on. Every reply so far is in the cache."""


class CallLimit(ChatError):
    """max_calls requests have been sent."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int = 0
    retries: int = 0
    truncated: bool = False  # it ran out of tokens, so its text is no answer, and is read as empty
    rejected: str = ""  # the server's reason, if it will not take this prompt


class Client:
    """Asks one model on one server: concurrently, with retries, and never twice for the same prompt and draw.

    `usage` counts calls (cached or not), sent requests, tokens, retries, and truncated and rejected calls.
    `dropped` names the settings that the server turned out not to take.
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
    ) -> None:
        self.base_url = resolve_url(base_url)
        self.usage: Counter[str] = Counter()
        self.dropped: set[str] = set()
        self._key = (os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key).strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ChatError("the API key holds a space or an unusual character: copy it into OPENAI_API_KEY again")
        self._settings = {"model": model, "temperature": float(temperature), "max_tokens": max_tokens}
        self._settings |= {"reasoning_effort": reasoning_effort} if reasoning_effort else {}
        self._workers, self._timeout, self._retries, self._max_calls = workers, timeout, retries, max_calls
        self._lock, self._stop = threading.RLock(), threading.Event()
        self._answered, self._unsaved = False, dict[str, Reply]()
        self._cache = _open_cache(cache)
        self._session = requests.Session()
        self._session.mount(self.base_url, requests.adapters.HTTPAdapter(pool_maxsize=workers))
        self._session.auth = self._authorise

    def _authorise(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        headers = {
            "Authorization": self._key and f"Bearer {self._key}",
            "OpenAI-Organization": os.environ.get("OPENAI_ORG_ID", "").strip(),
            "OpenAI-Project": os.environ.get("OPENAI_PROJECT_ID", "").strip(),
        }
        request.headers.update({name: value for name, value in headers.items() if value})
        return request

    def close(self) -> None:
        self._session.close()
        self._cache.close()

    def count(self, name: str, n: int = 1) -> None:
        with self._lock:
            self.usage[name] += n

    def map(self, work: Callable[[Any], _T], jobs: Sequence[Any]) -> list[_T]:
        """work(job) on the workers. After an error or Ctrl-C, replies in flight are awaited and kept."""
        errors: list[Exception] = []

        def guarded(job: Any) -> Any:
            try:
                return work(job)
            except Exception as error:
                errors.append(error)  # the first is the cause, and the others its effects
                self._stop.set()
                raise

        pool = ThreadPoolExecutor(self._workers)
        try:
            results = list(pool.map(guarded, jobs))
        except ChatError:
            raise errors[0] from None
        finally:
            self._stop.set()
            pool.shutdown(cancel_futures=True)
            self._stop.clear()
        self._check_rejections(1)
        return results

    def ask(self, prompt: str, draw: Any = 0, schema: dict[str, Any] | None = None) -> Reply:
        body = self._settings | {"messages": [{"role": "user", "content": prompt}]}
        if schema:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "strict": True, "schema": schema},
            }
        key = hashlib.sha256(json.dumps([self.base_url, body, draw], sort_keys=True).encode()).hexdigest()
        with self._lock:
            cached = self._cache.execute("SELECT reply FROM replies WHERE key = ?", [key]).fetchone()
        reply = Reply(**json.loads(cached[0])) if cached else self._call(body | {"seed": int(key[:7], 16)})
        with self._lock:
            # A rejection is kept only once some prompt has been answered. Until then it may be the set-up's fault.
            self._answered |= bool(cached) or not reply.rejected
            self._unsaved |= {} if cached else {key: reply}
            while self._answered and self._unsaved:
                key, fresh = self._unsaved.popitem()
                self._cache.execute("REPLACE INTO replies VALUES (?, ?)", [key, json.dumps(asdict(fresh))])
            self.usage.update(calls=1, tokens=reply.tokens, retries=reply.retries)
            self.usage.update(truncated=int(reply.truncated), rejected=int(bool(reply.rejected)))
            self._check_rejections(20)
        return Reply("", reply.tokens, reply.retries, truncated=True) if reply.truncated else reply

    def _check_rejections(self, limit: int) -> None:
        if len(self._unsaved) >= limit:
            reason = self._unsaved.popitem()[1].rejected
            raise ChatError(f"the server rejected every prompt ({reason}): check the model's name and its settings")

    def _call(self, body: dict[str, Any]) -> Reply:
        retries = 0
        while True:
            sent = {name: value for name, value in body.items() if name not in self.dropped}
            if "max_tokens" not in sent and "max_completion_tokens" not in self.dropped:
                sent["max_completion_tokens"] = body["max_tokens"]  # OpenAI's reasoning models want this name
            status, headers, data = self._post(sent)
            if status == 200 and not data.get("error") and (reply := self._read(data, retries)):
                return reply
            error: dict[str, Any] = (
                data["error"] if isinstance(data.get("error"), dict) else {"message": data.get("error")}
            )
            if status == 200 and isinstance(error.get("code"), int):  # OpenRouter puts the real status here
                status = error["code"]
            message = self._redact(str(error.get("message") or "the reply holds no completion"))
            reason = f"HTTP {status}: " * bool(status) + " ".join(re.findall(r"[!-~]+", message))[:200]
            self._check_fatal(status, error, reason)
            if status in (400, 422) and (setting := _unsupported(error, sent)):
                self.dropped.add(setting)
                continue
            transient = status in (0, 200, 408, 409, 429) or status >= 500
            again = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), transient)
            if not again and not transient:
                return Reply("", retries=retries, rejected=reason)
            wait = _wait(headers, retries)
            # A server that has never answered is probably not there: say so in seconds.
            if (
                not again
                or wait > 120
                or retries >= (self._retries if status or self._answered else min(self._retries, 2))
            ):
                advice = f"wait {wait:.0f} s" if wait > 120 else "check that it is running"
                raise ChatError(f"{self.base_url} fails ({reason}): {advice}, and run again to go on from here")
            self._stop.wait(wait)
            retries += 1

    def _post(self, body: dict[str, Any]) -> tuple[int, Any, dict[str, Any]]:
        """One request: its status (0 if there was no whole answer), headers and JSON object."""
        with self._lock:
            if self._max_calls is not None and self.usage["sent"] >= self._max_calls:
                raise CallLimit(f"stopped at the limit of {self._max_calls} calls: run again to go on from here")
            if self._stop.is_set():
                raise ChatError("stopped")
            self.usage["sent"] += 1
        url, deadline, content = f"{self.base_url}/chat/completions", time.monotonic() + self._timeout, bytearray()
        timeout = (min(5, self._timeout), self._timeout)
        try:
            with self._session.post(url, json=body, stream=True, timeout=timeout, allow_redirects=False) as response:
                for byte in response.iter_content(1):  # the timeout is per read, so a trickle would never trip it
                    content += byte
                    if time.monotonic() > deadline:
                        raise requests.ReadTimeout
        except requests.RequestException as error:
            late = isinstance(error, requests.ReadTimeout) or time.monotonic() > deadline
            return 0, {}, {"error": f"no reply within {self._timeout:g} s" if late else type(error).__name__}
        try:
            return response.status_code, response.headers, {**json.loads(content)}
        except (ValueError, TypeError):
            return response.status_code, response.headers, {"error": content.decode(errors="replace").strip()}

    def _read(self, data: dict[str, Any], retries: int) -> Reply | None:
        try:
            choice, tokens = data["choices"][0], (data.get("usage") or {}).get("total_tokens") or 0
            text = (choice["message"].get("content") or "").strip()
        except (KeyError, IndexError, TypeError, AttributeError):
            return None
        # A short key is a local server's placeholder, such as "1", and replacing it would garble the reply.
        text, ending = self._redact(text) if len(self._key) >= 8 else text, choice.get("finish_reason")
        return None if ending == "error" else Reply(text, tokens, retries, truncated=ending == "length")

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def _check_fatal(self, status: int, error: dict[str, Any], reason: str) -> None:
        """Raise for the failures that no retry and no other prompt would get past."""
        if status == 402 or "insufficient_quota" in (error.get("type"), error.get("code")):
            raise ChatError("the account's quota is used up: add credit, and run again to go on from here")
        if status == 401:  # its message may quote a part of the key
            raise ChatError(f"{self.base_url} {'refused the' if self._key else 'needs an'} API key: set OPENAI_API_KEY")
        if status == 403:
            raise ChatError(f"{self.base_url} denies access ({reason}): check what OPENAI_API_KEY is allowed to use")
        if status in (404, 405) or 300 <= status < 400 or error.get("code") == "model_not_found":
            model = self._settings["model"]
            raise ChatError(f"no model {model!r} at {self.base_url} ({reason}): check its name, and the URL's /v1")


def resolve_url(base_url: str | None = None) -> str:
    """The given base URL, or else OPENAI_BASE_URL, or else OpenAI's."""
    url = (base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1").strip().rstrip("/")
    if re.search("[@?#]", url):
        raise ChatError("the base URL holds a login or a query: leave it out, and put the key in OPENAI_API_KEY")
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise ChatError(f"{url!r} is not a base URL: write it like http://localhost:8080/v1")
    return url.removesuffix("/chat/completions")


def _unsupported(error: dict[str, Any], sent: dict[str, Any]) -> str | None:
    """The optional setting that a 400 complains of, if any."""
    message = str(error.get("message")).lower().replace("thinking", "reasoning_effort")  # Ollama's word for it
    if not re.search("support|unknown|unrecogni[sz]ed|not (allowed|permitted)", message + str(error.get("code"))):
        return None  # a value that is too large, say, is no reason to drop the limit
    optional = [
        name
        for name in ("max_tokens", "max_completion_tokens", "temperature", "reasoning_effort", "seed")
        if name in sent
    ]
    return error["param"] if error.get("param") in optional else next((n for n in optional if n in message), None)


def _wait(headers: Any, retries: int) -> float:
    """Seconds until a retry: what the server demands, or else an exponential back-off with jitter."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", headers.get(name, "")):
            return float(headers[name]) * unit
    if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
        return max(0, email.utils.mktime_tz(date) - time.time())
    return min(0.5 * 2**retries, 8) * random.uniform(0.75, 1)


def _open_cache(path: str | Path) -> sqlite3.Connection:
    """Each reply is committed as it arrives, so a killed run loses only the calls in flight."""
    try:
        cache = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=60)
        if (version := cache.execute("PRAGMA user_version").fetchone()[0]) > _FORMAT:
            raise ChatError(f"{path} has format {version}: upgrade collabgap to read it")
        if (verdict := cache.execute("PRAGMA quick_check").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict.splitlines()[-1])
        cache.executescript(
            f"PRAGMA user_version = {_FORMAT}; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL)"
        )
    except sqlite3.Error as error:
        raise ChatError(f"the reply cache {path} is unreadable ({error}): restore it, or move it away") from None
    return cache
