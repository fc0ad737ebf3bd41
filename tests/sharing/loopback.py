"""Loopback servers that stand in for the Hub and for a site with photos."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

WRITER, STRANGER = "hf_writer", "hf_stranger"


@dataclass
class Reply:
    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        site, url = self.server.site, urlsplit(self.path)
        self.route, self.query = unquote(url.path), parse_qs(url.query)
        line = f"{self.command} {self.route}"
        with site.lock:
            site.requests.append(line)
            site.tokens.add(self.headers.get("Authorization"))
            fault = site.take_fault(line)
        if fault == "cut upload":
            self.rfile.read(int(self.headers["Content-Length"]) // 2)
            return
        self.body = self.read_body()
        if callable(fault):
            fault()
        with site.lock:
            reply = fault if isinstance(fault, Reply) else site.answer(self)
        body = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(body), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == "cut reply" else body)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass


class Site:
    def __init__(self):
        self.requests, self.tokens, self.faults, self.lock = [], set(), [], threading.Lock()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.server.request_queue_size = 64
        self.server.server_bind()
        self.server.server_activate()
        self.server.site = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def fail(self, pattern, fault, times=1):
        """`fault` is a Reply, "cut upload", "cut reply", or a function to run before the usual answer."""
        self.faults += [(pattern, fault)] * times

    def take_fault(self, line):
        for index, (pattern, _) in enumerate(self.faults):
            if re.search(pattern, line):
                return self.faults.pop(index)[1]
        return None

    def count(self, pattern):
        return sum(bool(re.search(pattern, line)) for line in self.requests)


class PhotoSite(Site):
    def __init__(self):
        self.files = {}
        super().__init__()

    def answer(self, request):
        content = self.files.get(request.route[1:])
        return Reply(404) if content is None else Reply(body=content)


class FixedSite(Site):
    """Answers every request with `reply`."""

    def __init__(self, reply):
        self.reply = reply
        super().__init__()

    def answer(self, request):
        return self.reply


@dataclass
class Repo:
    private: bool = True
    gated: object = False
    commits: dict = field(default_factory=dict)
    access_at_commit: list = field(default_factory=list)

    def __post_init__(self):
        self.commit({".gitattributes": b"*.parquet filter=lfs\n"})

    @property
    def head(self):
        return list(self.commits)[-1]

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[hashlib.sha1(repr((len(self.commits), sorted(files))).encode()).hexdigest()] = files


def refusal(status, code):
    return Reply(status, {"error": code}, {"X-Error-Code": code})


def object_id(path, content):
    if path.endswith(".parquet"):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Hub(Site):
    """Parquet takes the large-file route. WRITER owns every repository; STRANGER has accepted no terms."""

    def __init__(self):
        self.repos, self.blobs, self.xet_bytes = {}, {}, 0
        super().__init__()

    def answer(self, request):
        route = request.route
        if route == "/api/validate-yaml":
            bad = "license: nonsense" in json.loads(request.body)["content"]
            return Reply(400, {"errors": [{"message": "license is not allowed"}]}) if bad else Reply(body={})
        if route == "/api/repos/create":
            return self.create(json.loads(request.body))
        if route.startswith("/blobs/"):
            self.blobs[hashlib.sha256(request.body).hexdigest()] = request.body
            return Reply()
        if route.startswith("/xet/"):
            return self.xet(request)
        match = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+?)(?:\.git)?(?:/([^/]+)(?:/([^/]+)/?(.*))?)?", route
        )
        if not match:
            return Reply(404, {})
        name, action, revision, path = match.groups()
        repo, token = self.repos.get(name), request.headers.get("Authorization", "").removeprefix("Bearer ")
        if repo is None or (repo.private and token != WRITER):
            return refusal(404 if token else 401, "RepoNotFound")
        if action == "resolve" and repo.gated and token != WRITER:
            return refusal(403 if token else 401, "GatedRepo")
        if action in ("settings", "preupload", "commit", "info", "xet-write-token"):
            if token != WRITER:
                return Reply(403, {"error": "Forbidden"})
            return getattr(self, action.replace("-", "_"))(name, repo, request)
        sha = repo.head if revision in (None, "main") else revision
        if sha not in repo.commits:
            return refusal(404, "RevisionNotFound")
        if action == "commits":
            details = {"authors": [], "date": "2025-01-01T00:00:00.000Z", "title": "", "message": ""}
            return Reply(body=[{"id": each, **details} for each in reversed(repo.commits)])
        files = repo.commits[sha]
        if action == "resolve":
            return self.resolve(files, sha, path, request)
        if action in ("tree", "paths-info"):
            return self.tree(files, action, path, request)
        siblings = [{"rfilename": path} for path in files]
        return Reply(
            body={"id": name, "sha": sha, "private": repo.private, "gated": repo.gated, "siblings": siblings}
        )

    def create(self, body):
        name = f"{body['organization']}/{body['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(private=body.get("visibility") == "private"))
        return Reply(status, {"url": f"{self.url}/datasets/{name}"})

    def settings(self, name, repo, request):
        body = json.loads(request.body)
        repo.gated = body.get("gated", repo.gated)
        repo.private = body["visibility"] == "private" if "visibility" in body else repo.private
        return Reply(body={})

    def preupload(self, name, repo, request):
        files = [
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith(".parquet") else "regular",
                "shouldIgnore": False,
                "oid": object_id(path, repo.files[path]) if path in repo.files else None,
            }
            for path in (file["path"] for file in json.loads(request.body)["files"])
        ]
        return Reply(body={"files": files})

    def info(self, name, repo, request):
        objects = json.loads(request.body)["objects"]
        for each in objects:
            if each["oid"] not in self.blobs:
                each["actions"] = {"upload": {"href": f"{self.url}/blobs/{each['oid']}"}}
        return Reply(body={"transfer": "basic", "objects": objects})

    def xet_write_token(self, name, repo, request):
        body = {"casUrl": f"{self.url}/xet", "accessToken": "xet", "exp": 2**33}
        names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
        return Reply(body=body, headers=dict(zip(names, body.values(), strict=True)))

    def xet(self, request):
        """Counts the chunks and does not put them together again."""
        if "/xorbs/" in request.route:
            self.xet_bytes += len(request.body)
            return Reply(body={"was_inserted": True})
        return Reply(body={"result": 1}) if re.search("/xet(/v1)?/shards", request.route) else Reply(404, {})

    def commit(self, name, repo, request):
        files = dict(repo.files)
        for line in map(json.loads, request.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "header" and value.get("parentCommit", repo.head) != repo.head:
                return Reply(412, {"error": "A commit has happened since."})
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = value["oid"].encode() if self.xet_bytes else self.blobs[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        repo.commit(files)
        repo.access_at_commit.append((repo.private, repo.gated))
        return Reply(
            body={"commitUrl": f"{self.url}/datasets/{name}/commit/{repo.head}", "commitOid": repo.head}
        )

    def resolve(self, files, sha, path, request):
        if path not in files:
            return refusal(404, "EntryNotFound")
        content, headers = files[path], {"X-Repo-Commit": sha, "ETag": f'"{object_id(path, files[path])}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
            start, last = int(span[1]), min(int(span[2] or len(content)), len(content) - 1)
            headers["Content-Range"] = f"bytes {start}-{last}/{len(content)}"
            return Reply(206, content[start : last + 1], headers)
        return Reply(200, content, headers)

    def tree(self, files, action, folder, request):
        entries = {
            path: {"type": "file", "path": path, "size": len(content), "oid": object_id(path, content)}
            for path, content in files.items()
        }
        for path in files:
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "oid": "0" * 40}
        if action == "paths-info":
            return Reply(
                body=[entries[path] for path in parse_qs(request.body.decode())["paths"] if path in entries]
            )
        recursive = request.query.get("recursive", [""])[0].lower() == "true"
        prefix = f"{folder}/" if folder else ""
        below = [path for path in entries if path.startswith(prefix)]
        return Reply(body=[entries[path] for path in below if recursive or "/" not in path[len(prefix) :]])
