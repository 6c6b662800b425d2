"""Reads ranges from S3 for less CPU time, which is what limits a host's speed.

Most of a call goes into working out the address and parsing the answer's headers. So the client's last request to a
bucket serves as the model for the next ones, which it only signs and sends. Any other answer than the range, such as a
redirect or a refusal, is left to a whole call.
"""

import contextvars
from typing import Any
from urllib.parse import quote

from jaxlm.base.errors import unless_transient

CREATED = "request-created.s3.GetObject"  # botocore's event, on which it signs

_created = contextvars.ContextVar[list[Any]]("created")  # the requests of this task's call


def note_request(request: Any, **_: Any) -> None:
    _created.get([]).append(request)


class S3Ranges:
    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self.models: dict[str, tuple[str, Any]] = {}  # by bucket: the address before the key, and a request

    def cat_file(self, url: str, start: int, end: int, timeout: float) -> bytes:
        from fsspec.asyn import sync

        return sync(self.fs.loop, self.read, url, start, end, timeout=timeout)

    async def read(self, url: str, start: int, end: int) -> bytes:
        bucket, key, _ = self.fs.split_path(url)
        key = quote(key)
        if bucket in self.models:
            with unless_transient(Exception):  # another version of the client may differ inside
                response = await self.send(bucket, key, f"bytes={start}-{end - 1}")
                content = await response.content
                if response.status_code == 206:
                    return content
        await self.fs.set_session()
        (await self.fs.get_s3(bucket)).meta.events.register(CREATED, note_request, unique_id=__name__)
        requests: list[Any] = []
        _created.set(requests)
        content = await self.fs._cat_file(url, start=start, end=end)
        if requests and requests[-1].url.endswith(f"/{key}"):
            self.models[bucket] = (requests[-1].url.removesuffix(key), requests[-1])
        return content

    async def send(self, bucket: str, key: str, span: str) -> Any:
        from botocore.awsrequest import AWSRequest

        address, model = self.models[bucket]
        given = ((name, value) for name, value in model.headers.items() if isinstance(value, str))  # each is also bytes
        headers = {name: value for name, value in given if not name.startswith("amz-sdk-")}  # which number the tries
        request = AWSRequest("GET", address + key, headers | {"Range": span})
        request.context = model.context | {"retries": None}
        client = await self.fs.get_s3(bucket)
        await client.meta.events.emit(CREATED, request=request, operation_name="GetObject")
        return await client._endpoint.http_session.send(request.prepare())  # with the user's proxies and certificates
