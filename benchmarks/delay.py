"""A proxy on loopback that holds back each request, in a process of its own. Without it, its port refuses."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import Any


class End(asyncio.Protocol):
    """One of a connection's two ends. What it receives goes out at the other, `seconds` later."""

    transport: Any
    other: "End"

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        asyncio.get_running_loop().call_later(self.seconds, self.other.transport.write, data)

    def connection_lost(self, error: Exception | None) -> None:
        asyncio.get_running_loop().call_later(self.seconds, self.other.transport.close)


async def serve(port: int, server_port: int, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    with socket.create_server(("127.0.0.1", port), backlog=1024) as listener:
        listener.setblocking(False)
        print("listening", flush=True)
        while True:
            connection, _ = await loop.sock_accept(listener)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client, server = End(seconds), End(0)
            client.other = server
            server.other = client
            await loop.create_connection(lambda: server, "127.0.0.1", server_port)  # noqa: B023
            await loop.connect_accepted_socket(lambda: client, connection)  # noqa: B023


@contextlib.contextmanager
def delaying(port: int, server_port: int, seconds: float) -> Iterator[None]:
    command = [sys.executable, __file__, str(port), str(server_port), str(seconds)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as proxy:
        try:
            if not (proxy.stdout and proxy.stdout.readline()):
                raise RuntimeError(f"The proxy cannot listen on port {port}.")
            yield
        finally:
            proxy.kill()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
