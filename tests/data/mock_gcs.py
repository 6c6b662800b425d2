"""As much of Google Cloud Storage's JSON interface as gcsfs asks for, with one bucket."""

import hashlib
import http.server
import json
import re
from urllib.parse import parse_qsl, unquote, urlsplit


class Bucket(http.server.BaseHTTPRequestHandler):
    """Its server has the `objects` by name, and may have a `status` with which it answers every request."""

    def log_message(self, *args):
        pass

    def answer(self, body, status=200):
        body = {"error": {"code": status, "message": "Refused"}} if status >= 400 else body
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def about(self, name):
        content = self.server.objects[name]
        etag = hashlib.sha1(content).hexdigest()
        return dict(bucket="bucket", name=name, size=str(len(content)), etag=etag, updated="2025-01-01T00:00:00.000Z")

    def listing(self, prefix):
        names = sorted(name for name in list(self.server.objects) if name.startswith(prefix))
        rests = {name: name.removeprefix(prefix).partition("/") for name in names}
        folders = sorted({prefix + first + "/" for first, slash, _ in rests.values() if slash})
        return dict(kind="storage#objects", prefixes=folders, items=[self.about(n) for n in names if not rests[n][1]])

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        route = re.fullmatch(r"(?:/download)?/storage/v1/b/bucket(/o)?(?:/(.*))?", url.path)
        name = unquote(route[2] or "") if route else None
        if self.server.status or route is None or (name and name not in self.server.objects):
            return self.answer({}, self.server.status or 404)
        if not name:
            return self.answer(self.listing(query.get("prefix", "")) if route[1] else dict(name="bucket"))
        if query.get("alt") != "media":
            return self.answer(self.about(name))
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{2**40}")))
        self.answer(self.server.objects[name][first : last + 1], 206 if self.headers["Range"] else 200)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        boundary = body.partition(b"\n")[0]
        about, content = (part.partition(b"\n\n")[2] for part in body.split(b"\n" + boundary)[:2])
        name = json.loads(about)["name"]
        self.server.objects[name] = content
        self.answer(self.about(name))

    def do_DELETE(self):
        name = unquote(urlsplit(self.path).path.rpartition("/o/")[2])
        self.answer(b"", 404 if self.server.objects.pop(name, None) is None else 204)
