"""What releases 1.0 to 1.2 stored, turned into today's form. No other file knows of them."""

from __future__ import annotations

import hashlib
import json
import math
import re
import sqlite3
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import llm
import maze
from llm_client import _number, _Read
from llm_replies import _NUMBER, _distribution, _plain

Config = dict[str, Any]


# Results and models


def results(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """An old results.json, with the settings that it lacks, its files, its models and the mazes that it was given."""
    config = dict(stored["config"])
    if "calibrator" in config:
        config["calibrator"] = {"plain": "paper", "mlp": "tuned"}.get(config["calibrator"], config["calibrator"])
    if isinstance(config.get("model"), str):
        config["model"] = [config["model"]]
    seeds = np.ravel(config.get("seed", 0)).tolist()
    today = stored | {"config": config, "files": files(folder), "given_mazes": "", "models": []}

    # Relative paths were meant from where the run was started. Before 1.2, only --out shows where that was.
    started_in = folder / stored.get("started_in", "../" * len(Path(config.get("out", "")).parts))
    if config.get("test_mazes"):
        today["given_mazes"] = None  # unless its file is still there
        for path in Path(config["test_mazes"]), started_in / config["test_mazes"]:
            with suppress(OSError, ValueError):
                today["given_mazes"] = maze.dumps(maze.loads(path.read_text("utf-8-sig"), config["size"]))

    if config["command"] in ("maze", "sweep"):
        config.update(implied_settings(config) | config)
        models = Path("models")
        if config.get("models"):
            places = [started_in / config["models"], Path(config["models"])]
            models = max(places, key=Path.exists).resolve()
        today["models"] = [
            {"protocol": protocol, "seed": seed, "file": str(models / model_name(config, seed, protocol, k))}
            for seed in seeds
            for protocol in config["protocol"]
            if "gpt" in config["model"]
            for k in range(1, config["rounds"] + 1)
        ]
        if config.pop("walker") == "coordinates":
            config["serialise"] = text_with_coordinates
    return today


def files(folder: Path) -> list[str]:
    """Version 1.2 kept a ledger of its figures and transcripts. The earlier ones kept no list."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads((folder / ".written.json").read_text("utf-8"))["files"])
    return []


def implied_settings(config: Config) -> Config:
    """The settings that some release had no flags for. A stored run that lacks one means this value."""
    return {
        "message_floor": 1e-6,
        "walker": "coordinates",
        "expansion": 4,
        "embedding_scale": 1.0,
        "favour_hard": config.get("encoding") == "fast",
        "warm_up": 0,
        "final_rate": 0.0,
        "max_gradient": 0.0,
        "weight_decay": 0.0,
        "position_rate": 1.0,
        "easy_chance": 0.05,
    }


def model_name(config: Config, seed: int, protocol: str, k: int) -> str:
    """An old model's name is a hash of the settings that shaped it, without those that have their implied value."""
    names = "n_train agents width layers heads steps batch rate optimizer size wall_density encoding favour_hard"
    names += " max_gradient weight_decay position_rate"
    if config["optimizer"] == "adamw":
        names += " warm_up final_rate"
    if config["favour_hard"]:
        names += " easy_chance"
    if config["encoding"] == "text":
        names += " digits walker expansion embedding_scale"
    else:
        names += " message_floor"
    implied = implied_settings(config)
    settings = {name: config[name] for name in names.split() if config[name] != implied.get(name)}
    settings |= {"task": "maze", "seed": seed, "round": k}
    settings["protocol"] = protocol if k > 1 else None
    return f"round{k}-{hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]}.npz"


def text_with_coordinates(view: np.ndarray, message: np.ndarray | None, digits: int) -> np.ndarray:
    """The text that version 1.0's GPT reads: `@.?#?.?.* 12 0.25 0.75 0.00 0.00`, with the walker in row 1, column 2."""
    alphabet = maze.SYMBOLS + "0123456789 "
    zero = alphabet.index("0")
    space, point = np.tile([[alphabet.index(" ")], [alphabet.index(".")]], len(view))
    row, column = np.divmod(view[:, -1], math.isqrt(view.shape[1]))
    text = [view[:, :-1], space, zero + row, zero + column]
    for p in np.full((4, len(view)), 0.25) if message is None else message.T.astype(np.float32):
        number = zero + maze._digits((p.astype(float) * 10**digits).round(), digits + 1)
        text += [space, number[:, 0], point, number[:, 1:]]
    return np.column_stack(text).astype(np.int8)


# Reply caches
#
# Releases 1.0 and 1.1 stored no readings. They asked again after every reply that they could not read, so a run went on
# from its last stored attempt. That one is read leniently, and the earlier ones count as unreadable.
# Up to 1.2, one unreadable sample lost a `sampled` conversation, and fewer marks of reasoning were removed.

FIRST_UPGRADE = "SELECT min(last_reply) FROM upgrades"  # the last reply from before 3.2


def has_old_replies(cache: Path) -> bool:
    """Whether a cache may hold replies from these releases, and so needs the Client below."""
    if not cache.is_file():
        return False
    with suppress(sqlite3.Error), closing(sqlite3.connect(cache, timeout=60)) as database:
        tables = [name for [name] in database.execute("SELECT name FROM sqlite_master")]
        if "released" in tables:
            return database.execute("SELECT * FROM released").fetchone() is not None
        return "upgrades" not in tables or database.execute(FIRST_UPGRADE).fetchone()[0] > 0
    return False  # llm.Client says what is wrong with the file


class Client(llm.Client):
    """llm.Client for the maze. Replies that are new since the upgrade are treated as llm.Client treats them."""

    def __init__(self, model: str, base_url: str | None = None, **options: Any) -> None:
        is_from_1_0 = _has_write_ahead_log(Path(options.get("cache", ":memory:")))  # later releases turn it off
        super().__init__(model, base_url, **options)
        with self._cache.using():
            # The first opening lists the replies that are there already.
            listing = f"SELECT key, {is_from_1_0} AS is_from_1_0 FROM replies WHERE rowid <= ({FIRST_UPGRADE})"
            self._cache.database.execute(f"CREATE TABLE IF NOT EXISTS released AS {listing}")
            self._cache.database.execute("PRAGMA journal_mode = DELETE")  # a network file system cannot keep a log
            self._is_from_1_0 = dict(self._cache.database.execute("SELECT * FROM released"))  # by each old reply's key

    def _cached(self, key: str) -> llm.Reply | None:
        reply = super()._cached(key)
        if reply is None:
            return None
        return replace(reply, tokens=_number(reply.tokens))  # 1.0 stored whatever JSON the server sent

    def _first_readable(
        self, prompt: str, draw: list[Any], schema: Any, attempts: int, read: _Read, reader: str
    ) -> tuple[Any, str | None]:
        keys = [self._call(prompt, [*draw, attempt], schema)[0] for attempt in range(attempts)]
        old_keys = [key for key in keys if key in self._is_from_1_0]
        if not old_keys:
            return super()._first_readable(prompt, draw, schema, attempts, read, reader)

        for key in old_keys[:-1]:
            self._add_missing_reading(key, None)
        last = self._cached(old_keys[-1])
        if last is None or last.rejected:  # it is asked for again
            return super()._first_readable(prompt, draw, schema, attempts, read, reader)

        heard = ""
        if not last.truncated:
            heard = _answer(last.text, self._is_from_1_0[old_keys[-1]])
        if "How likely" in prompt.splitlines()[-1]:
            self._add_missing_reading(old_keys[-1], _last_probabilities(_plain(heard)))
        else:
            self._add_missing_reading(old_keys[-1], _last_move(_plain(heard)))

        forecast, text = super()._first_readable(prompt, draw, schema, attempts, read, reader)
        if any(self._cached(key) for key in keys if key not in old_keys):  # the run has gone on since the upgrade
            return forecast, text
        if forecast is None:
            return [np.nan] * len(llm.MOVES), None  # the mean of the samples is then NaN, as it was
        return forecast, heard

    def _add_missing_reading(self, key: str, forecast: list[float] | None) -> None:
        """It gets a row number below those of all other readings, which marks it as an earlier release's."""
        row = "(SELECT ifnull(min(min(rowid), 1), 1) - 1 FROM readings)"  # 0, −1, −2 and so on
        statement = f"INSERT OR IGNORE INTO readings (rowid, key, reading) VALUES ({row}, ?, ?)"
        self._cache.write(statement, key, json.dumps(forecast))


def _has_write_ahead_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(19)[18:] == b"\2"  # SQLite's header says so


def _answer(reply: str, is_from_1_0: bool) -> str:
    """What the partner heard under `full`. It is part of the next prompt, and so of its key."""
    name = r"(?:seed:)?(?:think|thinking|thoughts?|reasoning|scratchpad)"
    opens = rf"(?i)[<\[◁]{name}[>\]▷]|<\|begin_of_thought\|>|<\|channel\|?>(?:analysis|thought)"
    closes = rf"(?i)[<\[◁]/{name}[>\]▷]|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>|<channel\|>|assistantfinal"
    if is_from_1_0:
        opens, closes = "(?i)<think>", "(?i)</think>"
    return re.split(opens, re.split(closes, reply)[-1])[0].strip()


# The lenient rule: the last statement counts, whatever surrounds it.

_MOVE = rf"\b({'|'.join(llm.MOVES)})\b"


def _last_move(text: str) -> list[float] | None:
    labelled = rf"(?<!'s )\b(?:move|answer) ?[:=]\W{{0,8}}{_MOVE}(?! or |/)"
    in_prose = rf"\b(?:move|answer) is\W{{1,8}}{_MOVE}(?! or |/)"
    on_the_last_line = rf"(?m)^{_MOVE}\W*\Z"
    for form in labelled, in_prose, on_the_last_line:
        if moves := re.findall(form, text):
            return [float(move == moves[-1]) for move in llm.MOVES]
    return None


def _last_probabilities(text: str) -> list[float] | None:
    equals = r"[ )]{0,3}(?:[:=|(≈]|- |is )[\s≈~]*| (?=\d*[.%])"  # "down 0.7" counts, and "down 2 rows" does not
    pairs: dict[str, str] = {}
    for move, number in reversed(re.findall(rf"{_MOVE}(?:{equals})({_NUMBER})", text)):
        if move in pairs:  # an earlier statement ends here
            break
        pairs[move] = number
    p = _distribution(list(pairs.items()), list(llm.MOVES))
    vectors = re.findall(r"[\[(]\s?" + r",\s?".join([f"({_NUMBER})"] * 4) + r"\s?[\])]", text)
    if p is None and vectors:
        p = _distribution(list(zip(llm.MOVES, vectors[-1], strict=True)), list(llm.MOVES))
    if p is None:
        return None
    return p.tolist()
