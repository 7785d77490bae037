"""The chat client's rate against stand-ins on loopback: with no limit, with 98 calls a minute, or refusing at random.

python -m bench.chat               about five minutes, nearly all of it spent waiting
python -m bench.chat --minutes 0   the stand-in with no limit alone
"""

from __future__ import annotations

import argparse
import json
import logging
import math
import random
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import llm

ALLOWED = 98  # calls a minute: 200,000 tokens a minute, at 2,048 a call
UNLIMITED = 16 * 60 // 2  # calls a minute: 16 workers, at 2 s a reply
COMPLETION = {"choices": [{"message": {"content": "The cell below is open. " * 10 + "Move: down"}}]}

Limit = Callable[[float], float]  # seconds since the start -> 0 if a call is allowed, or else the seconds until one is


def no_limit(now: float) -> float:
    return 0


def at_random() -> Limit:
    """One request in ten is refused, whatever the pace."""
    rng = random.Random(0)
    return lambda now: float(rng.random() < 0.1)


def fixed_window() -> Limit:
    """ALLOWED calls in each minute of the clock."""
    calls: dict[float, int] = {}

    def wait(now: float) -> float:
        minute = now // 60
        calls[minute] = calls.get(minute, 0) + 1
        return 0 if calls[minute] <= ALLOWED else 60 - now % 60

    return wait


def token_bucket(capacity: int) -> Limit:
    """A call takes a token, and the bucket refills steadily. It starts empty, so that no burst flatters the rate."""
    refill = 60 / ALLOWED  # seconds a token
    empty_at = 0.0

    def wait(now: float) -> float:
        nonlocal empty_at
        empty_at = max(empty_at, now - capacity * refill)
        if now < empty_at + refill:
            return empty_at + refill - now
        empty_at += refill
        return 0

    return wait


class StandIn(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, limit: Limit, latency: float, retry_after: bool = False) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.limit = limit
        self.latency = latency
        self.retry_after = retry_after
        self.start = time.monotonic()
        self.lock = threading.Lock()
        self.allowed_at: list[float] = []
        self.refused = 0
        self.closes_at = math.inf
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: StandIn

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        now = time.monotonic() - self.server.start
        if now >= self.server.closes_at:
            return self.respond(402, {"error": "the measurement is over"})
        with self.server.lock:
            wait = self.server.limit(now)
            if wait:
                self.server.refused += 1
            else:
                self.server.allowed_at.append(now)
        if wait:
            return self.respond(429, {"error": "rate limit reached"}, wait)
        time.sleep(self.server.latency)
        self.respond(200, COMPLETION)

    def respond(self, status: int, data: object, wait: float = 0) -> None:
        content = json.dumps(data).encode()
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(content)))
        if wait and self.server.retry_after:
            self.send_header("Retry-After", str(math.ceil(wait)))  # the header holds whole seconds
        self.end_headers()
        self.wfile.write(content)


def run(server: StandIn, calls: int, workers: int) -> float:
    """Ask for so many moves, with a cache on disk, and return the seconds that it took."""
    url = f"http://127.0.0.1:{server.server_port}/v1"
    situations = [llm.Situation(["@..", "??.", "?#*"], [], draw) for draw in range(calls)]
    with server, tempfile.TemporaryDirectory() as folder:
        client = llm.Client("stand-in", url, api_key="", cache=f"{folder}/replies.sqlite", workers=workers)
        start = time.perf_counter()
        try:
            with closing(client):
                llm.speaker(client, "action")(situations, None)
            return time.perf_counter() - start
        finally:
            server.shutdown()


def share_of_limit(limit: Limit, possible: int, retry_after: bool, minutes: int) -> str:
    """The calls that were answered in so many minutes, as a share of those `possible` a minute. A reply takes 2 s."""
    server = StandIn(limit, latency=2, retry_after=retry_after)
    server.closes_at = 60 * minutes
    with suppress(llm.ChatError):  # a run that stops early shows as a low share
        run(server, calls=2 * possible * minutes, workers=16)
    answered = len(server.allowed_at)
    return f"{answered / (possible * minutes):.0%} of the possible rate, {answered} answered, {server.refused} refused"


def main(minutes: int) -> None:
    for workers in 1, 16:
        calls = 40 * workers
        seconds = run(StandIn(no_limit, latency=0.1), calls, workers)
        print(f"no limit, 100 ms a reply, workers {workers}: {calls / seconds:.1f} replies/s", flush=True)
    if not minutes:
        return

    logging.getLogger("llm").setLevel(logging.ERROR)  # the client would report each limit
    with ThreadPoolExecutor(8) as pool:  # they only wait, so they can run side by side
        shares = {}
        for retry_after in True, False:
            limits = {"fixed window": fixed_window(), "bucket of 98": token_bucket(98), "bucket of 1": token_bucket(1)}
            for name, limit in limits.items():
                shares[name, retry_after] = pool.submit(share_of_limit, limit, ALLOWED, retry_after, minutes)
            shares["one in ten", retry_after] = pool.submit(
                share_of_limit, at_random(), UNLIMITED, retry_after, minutes
            )
    for (name, retry_after), share in shares.items():
        print(f"{name}, {'with' if retry_after else 'without'} Retry-After: {share.result()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=int, default=5, help="how long each rate-limited stand-in runs")
    main(parser.parse_args().minutes)
