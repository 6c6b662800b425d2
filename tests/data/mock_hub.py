"""As much of the Hugging Face hub as its client asks for data sets: revisions, pages of listings, ranges and gates."""

import hashlib
import http.server
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 3  # entries of a listing
ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve|refs))?(?:/([^/]+))?(?:/(.*))?")


class DataSet:
    def __init__(self, token=None, is_private=False):
        self.token = token  # which opens its files, and if it is private, all of it
        self.is_private = is_private
        self.commits = {}
        self.branches = {}

    def push(self, folder, branch="main"):
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit] = files
        self.branches[branch] = commit
        return commit


def entries_of(files, folder):
    prefix = f"{folder}/" if folder else ""
    paths = sorted({prefix + name.removeprefix(prefix).split("/")[0] for name in files if name.startswith(prefix)})
    return [
        dict(type="file", path=path, size=len(files[path]), oid=hashlib.sha1(files[path]).hexdigest())
        if path in files
        else dict(type="directory", path=path, size=0, oid="0" * 40)
        for path in paths
    ]


class Hub(http.server.BaseHTTPRequestHandler):
    """Its server has `data_sets` by name, and keeps the folders that were `listed` and the bytes `served`."""

    def log_message(self, *args):
        pass

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def refuse(self, status, code):
        """It quotes the token, as a careless proxy might."""
        self.answer({"error": f"No, {self.headers['Authorization']}"}, status, X_Error_Code=code)

    def do_GET(self):
        url = urlsplit(self.path)
        route = ROUTE.fullmatch(url.path)
        if route is None:
            return self.answer({}, 404)
        name, kind, revision, path = (unquote(part or "") for part in route.groups())
        data_set = self.server.data_sets.get(name)
        is_let_in = data_set and (not data_set.token or self.headers["Authorization"] == f"Bearer {data_set.token}")
        if data_set is None or (data_set.is_private and not is_let_in):
            return self.refuse(404 if self.headers["Authorization"] else 401, "RepoNotFound")
        if kind == "refs":
            branches = [dict(name=b, ref=f"refs/heads/{b}", targetCommit=c) for b, c in data_set.branches.items()]
            return self.answer(dict(branches=branches, tags=[], converts=[]))
        commit = data_set.branches.get(revision or "main", revision)
        if commit not in data_set.commits:
            return self.refuse(404, "RevisionNotFound")
        if kind == "tree":
            return self.list_folder(data_set.commits[commit], path, url)
        if kind != "resolve":
            return self.answer(dict(id=name, sha=commit))
        if not is_let_in and path != "README.md":
            return self.refuse(403 if self.headers["Authorization"] else 401, "GatedRepo")
        part = data_set.commits[commit][path]
        if self.headers["Range"]:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            part = part[first : last + 1]
        self.server.served.append((path, len(part)))
        self.answer(part, 206 if self.headers["Range"] else 200)

    def list_folder(self, files, folder, url):
        self.server.listed.add(folder)
        entries = entries_of(files, folder)
        if not entries:
            return self.refuse(404, "EntryNotFound")
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        link = f'<http://{self.headers["Host"]}{url.path}?cursor={start + PAGE}>; rel="next"'
        self.answer(entries[start : start + PAGE], **({"Link": link} if start + PAGE < len(entries) else {}))
