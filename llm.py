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
import logging
import os
import queue
import random
import re
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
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

_ANY = "|".join(MOVES)
_MOVE = rf"\b({_ANY})\b"
_NUMBER = r"(?>(-?(?:\d+(?:\.\d+)?|\.\d+)(?:e-?\d+)?) ?(%?))"
_LABELLED = re.compile(
    rf"""{_MOVE}
    (?: [ ]* (?:[:=|(≈] | -[ ] | is[ ]) [\s≈~]*  # down: 1, down (70%), down is 0.7
      | [ ] (?=\d*\.\d | \d+%) )                 # down 0.7, but not: down 1 cell
    {_NUMBER.replace(" ", "[ ]")}
    (?! [ ]* (?:{_ANY}) \b (?![ ]*[:=]) )  # nor the 90% of: 5% down 90% right""",
    re.VERBOSE,
)


def answer(reply: str) -> str:
    """A reply without its inline thinking, of which the opening or the closing tag may be missing."""
    return re.sub(r"(?is)<think>.*", "", re.sub(r"(?is)^.*</think>", "", reply)).strip()


def _plain(reply: str) -> str:
    return re.sub(r"[*_`\"]", "", answer(reply).lower())


def read_move(reply: str) -> np.ndarray | None:
    """One-hot: the last "Move: ..." that starts a sentence, or else a reply that plainly ends on its move."""
    text, label = _plain(reply), r"(?:(?:my|final|next|best|correct) )*(?:move|answer)"
    stated = re.findall(rf"(?:^|[\n.!{{,])\W*{label} *[:=]\W*{_MOVE}(?! *(?:or |, *|/)(?:{_ANY})\b)", text)
    ending = re.findall(rf"(?:^|\n *|(?:best|next|correct) move is |answer is |(?<!'s )move: ){_MOVE}\W*$", text)
    return np.eye(4)[MOVES.index((stated or ending)[-1])] if stated or ending else None


def read_probabilities(reply: str) -> np.ndarray | None:
    """The last probabilities in the reply: by their labels, or else as a bracketed vector in MOVES' order."""
    text, numbers, end = _plain(reply), dict[str, tuple[str, ...]](), -1
    for match in reversed(list(_LABELLED.finditer(text))):
        if match[1] in numbers:  # an earlier draft
            break
        numbers[match[1]], end = match.groups()[1:], max(end, match.end())
    vectors = list(re.finditer(r"[\[(]\s*" + r"\s*,\s*".join([_NUMBER] * 4) + r"\s*[\])]", text))
    if vectors and vectors[-1].end() > end:
        numbers = {move: vectors[-1].groups()[2 * i : 2 * i + 2] for i, move in enumerate(MOVES)}
    p = np.array([float(number) / (100 if sign else 1) for number, sign in (numbers.get(m, ("0", "")) for m in MOVES)])
    slack = 0.1 if len(numbers) == 4 else 0.011  # a move may be left out only if nothing is left for it
    sums_to_one = min(abs(p.sum() - 1), abs(p.sum() / 100 - 1)) <= slack
    return p / p.sum() if sums_to_one and len(numbers) > 1 and p.min() >= 0 else None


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
        going = [i for i, message in enumerate(heard) if received is None or not _is_lost(message)]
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


def _is_lost(message: Any) -> bool:
    return message is None or not isinstance(message, str) and bool(np.isnan(message[0]))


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
        self._key = (os.environ.get("OPENAI_API_KEY", "") if api_key is None else api_key).strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise ChatError("the API key holds a space or an unusual character: copy it into OPENAI_API_KEY again")
        self._settings = {"model": model, "temperature": float(temperature), "max_tokens": max_tokens}
        self._settings |= {"reasoning_effort": reasoning_effort} if reasoning_effort else {}
        self._workers, self._timeout, self._retries, self._max_calls = workers, timeout, retries, max_calls
        self._lock, self._stop = threading.RLock(), threading.Event()
        self._answered, self._rejections = False, list[str]()  # the reasons since the last answer
        # What a server takes depends on the other settings: reasoning rules out a temperature.
        self._cache, self._endpoint = _open_cache(cache), json.dumps([self.base_url, self._settings], sort_keys=True)
        self.dropped = {name for (name,) in self._sql("SELECT name FROM dropped WHERE endpoint = ?", self._endpoint)}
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
        except KeyboardInterrupt:
            logging.getLogger(__name__).warning("Waiting for the replies in flight, to keep them.")
            raise
        finally:
            self._stop.set()
            pool.shutdown(cancel_futures=True)
            self._stop.clear()
        self._check_rejections(20 if self._answered else 1)
        return results

    def ask(self, prompt: str, draw: Any = 0, schema: dict[str, Any] | None = None) -> Reply:
        body = self._settings | {"messages": [{"role": "user", "content": prompt}]}
        if schema:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "reply", "strict": True, "schema": schema},
            }
        key = hashlib.sha256(json.dumps([self.base_url, body, draw], sort_keys=True).encode()).hexdigest()
        rows = self._sql("SELECT reply FROM replies WHERE key = ?", key)
        reply = Reply(**json.loads(rows[0][0])) if rows else None
        if reply is None or reply.rejected:  # a rejection cost nothing, and its cause may have been mended
            try:
                reply = self._call(body | {"seed": int(key[:7], 16)}, self._retries if reply is None else 0)
            except ChatError:
                if reply is None:
                    raise
            self._sql("REPLACE INTO replies VALUES (?, ?)", key, json.dumps(asdict(reply)))
        with self._lock:
            self._answered |= not reply.rejected
            self._rejections = [*self._rejections, reply.rejected] if reply.rejected else []
            self.usage.update(calls=1, tokens=reply.tokens, retries=reply.retries)
            self.usage.update(truncated=int(reply.truncated), rejected=int(bool(reply.rejected)))
            self._check_rejections(20)
        return replace(reply, text="") if reply.truncated else reply

    def _check_rejections(self, limit: int) -> None:
        if len(self._rejections) >= limit:
            reason = self._rejections[-1]
            raise ChatError(f"the server rejects every prompt ({reason}): check the model's name and its settings")

    def _sql(self, statement: str, *values: str) -> list[Any]:
        try:
            with self._lock:
                return self._cache.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise ChatError(f"the reply cache fails ({error}): check its disk, and run again") from None

    def _call(self, body: dict[str, Any], patience: int) -> Reply:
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
            message = " ".join(re.findall(r"[!-~]+", message))[:200]  # one short line, with no control characters
            reason = f"HTTP {status}: {message}" if status else message
            self._check_fatal(status, error, reason)
            if status in (400, 422) and (setting := _unsupported(error, sent)):
                self.dropped |= {setting}
                self._sql("REPLACE INTO dropped VALUES (?, ?)", self._endpoint, setting)
                continue
            transient = status in (0, 200, 408, 409, 429) or status >= 500
            again = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), transient)
            if not again and not transient:
                return Reply("", retries=retries, rejected=reason)
            wait = _wait(headers, retries)
            # A server that has never answered is probably not there: say so in seconds.
            if not again or wait > 120 or retries >= (patience if status or self._answered else min(patience, 2)):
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
        outcome: queue.SimpleQueue[requests.Response | Exception] = queue.SimpleQueue()

        def post() -> None:
            url, timeout = f"{self.base_url}/chat/completions", (5, 2 * self._timeout)
            try:
                outcome.put(self._session.post(url, json=body, timeout=timeout, allow_redirects=False))
            except Exception as error:
                outcome.put(error)

        # requests times each read, so a server that trickles bytes never trips it. Waiting from outside does.
        threading.Thread(target=post, daemon=True).start()
        try:
            response = outcome.get(timeout=self._timeout)
        except queue.Empty:
            return 0, {}, {"error": f"no reply within {self._timeout:g} s"}
        if isinstance(response, Exception):
            return 0, {}, {"error": type(response).__name__}  # its text could quote a header
        try:
            return response.status_code, response.headers, {**response.json()}
        except (ValueError, TypeError):
            return response.status_code, response.headers, {"error": response.text.strip()}

    def _read(self, data: dict[str, Any], retries: int) -> Reply | None:
        try:
            choice, tokens = data["choices"][0], (data.get("usage") or {}).get("total_tokens") or 0
            content = choice["message"].get("content") or ""
            text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        except (KeyError, IndexError, TypeError, AttributeError):
            return None
        # A short key is a local server's placeholder, such as "1", and replacing it would garble the reply.
        text, ending = self._redact(text) if len(self._key) >= 8 else text, choice.get("finish_reason")
        return None if ending == "error" else Reply(text, tokens, retries, truncated=ending == "length")

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def _check_fatal(self, status: int, error: dict[str, Any], reason: str) -> None:
        """Raise for the failures that no retry and no other prompt would get past."""
        if status == 402 or re.search("insufficient_quota|billing", f"{error.get('type')} {error.get('code')}"):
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
    if not re.search(
        "unsupported|unknown|unrecogni[sz]ed|not (support|allowed|permitted)", message + str(error.get("code"))
    ):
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
            "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL);"
            "CREATE TABLE IF NOT EXISTS dropped (endpoint TEXT, name TEXT, PRIMARY KEY (endpoint, name))"
        )
    except sqlite3.Error as error:
        raise ChatError(f"the reply cache {path} is unreadable ({error}): restore it, or move it away") from None
    return cache
