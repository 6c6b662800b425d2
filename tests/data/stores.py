"""Corpora, and a web server on the loopback that can lose its ranges, refuse, or go away."""

import contextlib
import functools
import http.server
import re
import threading
from pathlib import Path

import numpy as np

from jaxlm.config.load import parse_config
from jaxlm.data.sampling.batches import TrainingBatches
from jaxlm.data.sampling.sources import Sources
from jaxlm.main import run_command
from tests.helpers import sentences, tiny, write_jsonl


def raw_corpus(folder, files=5, records=40):
    folder.mkdir(exist_ok=True)
    for number in range(files):
        write_jsonl(folder / f"part {number}.jsonl", sentences(records + 7 * number, seed=number))
    return folder


def prepare(raw, out, *flags):
    workers = ["--workers=1"] if any("--shard" in flag for flag in flags) else []
    return run_command(["prepare", str(raw), "--tokenizer=bytes", f"--out={out}", *workers, *flags])


def open_batches(path, **data):
    data = dict(train=str(path), tokenizer="bytes", isolate_documents=True, split="9,1") | data
    return TrainingBatches(Sources(parse_config(tiny(data=data))))


def some_batches(path, **data):
    batches = open_batches(path, **data)
    return np.array([list(batches.batch(step).values()) for step in (0, 1, 2, 500)])


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_head(self):
        if self.server.status:
            return self.send_error(self.server.status)
        return super().send_head()

    def do_GET(self):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        file = Path(self.translate_path(self.path))
        if self.server.status or not (wanted and self.server.has_ranges and file.is_file()):
            return super().do_GET()
        part = file.read_bytes()[int(wanted[1]) : int(wanted[2]) + 1]
        self.server.served.append((file.suffix, len(part)))
        self.send_response(206)
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        self.wfile.write(part)


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256
    has_ranges = True
    status = None  # with which it answers every request


@contextlib.contextmanager
def web_server(folder):
    with Server(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.served = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
