"""The chat client's rate against a stand-in on loopback that takes 100 ms a reply.

python -m bench.chat
"""

from __future__ import annotations

import json
import tempfile
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import llm

REPLY = json.dumps({"choices": [{"message": {"content": "The cell below is open. " * 10 + "Move: down"}}]}).encode()


class StandIn(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(0.1)
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(REPLY)))
        self.end_headers()
        self.wfile.write(REPLY)


def rate(url: str, workers: int) -> float:
    situations = [llm.Situation(["@..", "??.", "?#*"], [], draw) for draw in range(40 * workers)]
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(llm.Client("stand-in", url, api_key="", cache=f"{folder}/replies.sqlite", workers=workers)) as client,
    ):
        start = time.perf_counter()
        llm.speaker(client, "action")(situations, None)
        return len(situations) / (time.perf_counter() - start)


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        one, many = (rate(f"http://127.0.0.1:{server.server_port}/v1", workers) for workers in (1, 16))
        server.shutdown()
    print(f"1 worker: {one:.1f} replies/s. 16 workers: {many:.1f} replies/s, {many / one:.1f} times as many.")
