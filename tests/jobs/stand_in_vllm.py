"""Answers as `vllm serve` does, and notes its calls. Files in its folder tell it how to fail."""

import base64
import io
import itertools
import json
import os
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

import numpy as np

FOLDER = Path(os.environ["STAND_IN_FOLDER"])
waiting, all_busy, layer_numbers = Counter(), threading.Event(), itertools.count(1)
lock = threading.Lock()


def note(call, details=None):
    with (FOLDER / "calls").open("a") as file:
        print(json.dumps([call, details]), file=file)


def generate(tokens, sampling, replica):
    if tokens[0] == 511 and len(tokens) == 3:
        with lock:
            waiting[replica] += 1
            if len(waiting) == 8 and min(waiting.values()) >= 64:
                all_busy.set()
        assert all_busy.wait(60)
    asked = [
        {"token_id": token, "logprob": -1.0} for token in sampling.get("logprob_token_ids", [])
    ]
    choice = {"token_ids": tokens[-1:], "logprobs": {"content": [{"top_logprobs": asked}]}}
    np.save(table := io.BytesIO(), -np.ones((len(sampling.get("prompt_logprob_token_ids", [])), 1)))
    return {
        "choices": [choice],
        "usage": {"prompt_tokens_details": None},
        "prompt_token_id_logprobs": base64.b64encode(table.getvalue()).decode(),
    }


def update(path, tensors):
    if tensors[0]["name"] == "own":
        next_read, deadline = FOLDER / f"read-{next(layer_numbers)}", time.monotonic() + 20
        while not next_read.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        data = Path(path).read_bytes()
        note("values", sorted({byte for t in tensors for byte in data[t["start"] : t["end"]]}))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, b'cache_config_info{block_size="16",kv_cache_size_tokens="1000000"} 1')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "null")
        answer, name = {"success": True}, self.path[1:].partition("?")[0]
        if name.endswith("generate"):
            replica = self.headers["X-data-parallel-rank"]
            answer = generate(body["token_ids"], body["sampling_params"], replica)
        else:
            note(self.path)
        if name == "update_weights":
            update(**body["update_info"])
        if (FOLDER / f"hang-{name}").exists():
            time.sleep(60)
        if failing := (fault := FOLDER / f"fail-{name}").exists():
            fault.unlink()
        self.reply(500 if failing else 200, json.dumps(answer).encode())

    def reply(self, status, content):
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(content)


class Server(ThreadingUnixStreamServer):
    request_queue_size = 2048  # as vLLM's


note("start", sys.argv[1:])
Server(sys.argv[-1], Handler).serve_forever()
