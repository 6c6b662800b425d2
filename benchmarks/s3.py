"""A real S3 server on loopback, and a slow line to it, for trials and tests."""

import contextlib
import json
import re
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.processes import free_port

KEYS = {"AWS_ACCESS_KEY_ID": "jaxlm-test-id", "AWS_SECRET_ACCESS_KEY": "jaxlm-test-secret"}
STRANGERS_KEYS = {"AWS_ACCESS_KEY_ID": "stranger-id", "AWS_SECRET_ACCESS_KEY": "stranger-secret"}  # for another bucket


def environment_for(port: int) -> dict[str, str]:
    """With these a client asks nothing but that port."""
    address = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_DEFAULT_REGION": "us-east-1"}
    return KEYS | address | {"AWS_EC2_METADATA_DISABLED": "true"}


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def identity(name: str, keys: dict[str, str], actions: list[str]) -> dict[str, object]:
    credentials = dict(zip(("accessKey", "secretKey"), keys.values(), strict=True))
    return dict(name=name, credentials=[credentials], actions=actions)


@contextlib.contextmanager
def s3_server(folder: Path) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """SeaweedFS, and its port. Its `weed` must be on the path."""
    identities = [
        identity("test", KEYS, ["Admin", "Read", "Write", "List"]),
        identity("stranger", STRANGERS_KEYS, ["Read:another", "List:another"]),
    ]
    folder.mkdir()
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    command = ["weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=32", *(f"-{key}={port}" for key, port in ports.items())]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        deadline = time.monotonic() + 90
        while not is_listening(ports["s3.port"]):
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError((folder / "log").read_text()[-2000:])
            time.sleep(0.2)
        yield server, ports["s3.port"]
    finally:
        server.kill()
        server.wait()


class Line:
    """One host's line to the server. It limits the rate of uploads, and notes each request's method and path."""

    def __init__(self, server_port: int) -> None:
        self.server_port = server_port
        self.bytes_per_second = float("inf")
        self.requests: list[tuple[str, str]] = []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        while True:
            client, _ = self.listener.accept()
            server = socket.create_connection(("127.0.0.1", self.server_port))
            threading.Thread(target=self.carry, args=(client, server, True), daemon=True).start()
            threading.Thread(target=self.carry, args=(server, client, False), daemon=True).start()

    def carry(self, source: socket.socket, sink: socket.socket, is_upward: bool) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(2**14):
                if is_upward:
                    self.note(chunk)
                    time.sleep(len(chunk) / self.bytes_per_second)
                sink.sendall(chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        source.close()

    def note(self, chunk: bytes) -> None:
        request = re.match(rb"(PUT|GET) /(\S+) HTTP/", chunk)
        if request:
            self.requests.append((request[1].decode(), request[2].decode()))
