"""A scripted chat server on loopback."""

import functools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import llm
import maze


@functools.cache
def posterior_of(grid, cell):
    walls, chance = maze.prior(3)
    steps = maze.solve(walls)
    seen = np.array(list(grid))
    fits = (walls.reshape(-1, 9) == (seen == "#"))[:, seen != "?"].all(1)
    return np.bincount(steps.move, (chance * fits)[steps.maze] * (steps.cell == cell), 4) + 1e-9


def player(prompt):
    """A script, not a language model: it combines its view of a 3 × 3 maze with the message, and favours "up"."""
    grid = "".join(re.findall(r"^[@.#?] [.#?] [.#?*]$", prompt, re.MULTILINE)).replace(" ", "")
    if not grid:  # the client's probe
        return "OK"
    row, column = map(int, re.search(r"row (\d), column (\d)", prompt).groups())
    p = posterior_of(grid, 3 * row + column - 4)
    if heard := re.search("probabilities: (.*)", prompt):
        p = p * (np.array(re.findall(r"\d\.\d+", heard[1]), float) + 0.01)
    if "How likely" not in prompt:
        return f"=I see {grid}\nMove: {llm.MOVES[p.argmax()]}"
    report = 0.45 * p / p.sum() + [0, 0, 0.55, 0]
    return ", ".join(f"{move}: {x:.2f}" for move, x in zip(llm.MOVES, report, strict=True))


def completion(text, usage=None, **choice):
    return 200, {}, {"choices": [{"message": {"content": text}, **choice}], "usage": usage or {"total_tokens": 7}}


def failure(status, headers=None, **error):
    if headers is None:
        headers = {"retry-after-ms": "1"}
    return status, headers, {"error": {"message": "no", **error}}


class Server(ThreadingHTTPServer):
    """A stand-in on loopback. fault(body) may return a response; otherwise the player answers."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.command = f"llm --model scripted --base-url {self.url} --preset smoke"
        self.fault = lambda body: None
        self.seen = []
        threading.Thread(target=self.serve_forever, args=[0.002], daemon=True).start()

    def first(self, *responses):
        queue = list(responses)
        self.fault = lambda body: queue.pop(0) if queue else None

    def always(self, response):
        self.fault = lambda body: response

    def refuse(self, **responses):
        """Give a setting's response to every request that holds that setting."""
        self.fault = lambda body: next((responses[name] for name in responses if name in body), None)

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # a client that hangs up is part of the tests


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body |= {"prompt": body["messages"][-1]["content"], "headers": self.headers, "port": self.client_address[1]}
        self.server.seen.append(body)
        status, headers, data = self.server.fault(body) or completion(player(body["prompt"]))
        if status is None:
            self.close_connection = True
            return
        content = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    server = Server()
    yield server
    server.stop()


LETTERS = ["A", "B", "C", "D"]

TOO_LONG = failure(400, message="over the context length")
