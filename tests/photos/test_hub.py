"""The real clients against a loopback Hub, in a child process because they read HF_ENDPOINT at import."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import httpx2
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

from apt_bench.benchmark.errors import EnvironmentFailure
from apt_bench.benchmark.hub_errors import hub_errors

COMMITS = {"main": "a" * 40, "old": "b" * 40}
SHARD = "data/validation-00000-of-00001.parquet"
ROWS, PADDING = 40, 100_000
CLIENT = """
import json, os, sys
from apt_bench.benchmark.photos import PhotoOptions, UnreadablePhoto, open_photos

def shade(photo):
    try:
        return int(photo.read().max())
    except UnreadablePhoto:
        return None

answers = {}
for case, (source, token, options) in json.loads(sys.argv[1]).items():
    os.environ["HF_TOKEN"] = token
    try:
        photos = open_photos(source, ("cat", "dog"), PhotoOptions(**options))
        answers[case] = [[photo.id, photo.label, shade(photo)] for photo in photos]
    except Exception as error:
        answers[case] = f"{type(error).__name__}: {error}"
print(json.dumps(answers))
"""
CASES = {
    "main": ("o/open", "", {"limit": 2}),
    "old": ("o/open@old", "", {"limit": 2}),
    "sampled": ("o/sampled", "", {"per_class": 1}),
    "accepted": ("hf://datasets/o/gated", "member", {"limit": 2}),
    "local path": ("o/paths", "", {}),
    "no login": ("o/gated", "", {}),
    "terms": ("o/gated", "stranger", {}),
    "missing": ("o/missing", "stranger", {}),
    "private or missing": ("o/missing", "", {}),
    "expired": ("o/open", "expired", {}),
    "revision": ("o/open@nope", "", {}),
    "outage": ("o/down", "", {}),
}


def shard(images, names):
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": names}}
    table = pa.table(
        {"image": images, "label": [n % 2 for n in range(len(images))]},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    sink = io.BytesIO()
    pq.write_table(table, sink, row_group_size=2, compression="none")
    return sink.getvalue()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, token = unquote(urlsplit(self.path).path), self.headers.get("Authorization", "")[7:]
        route = re.fullmatch(r"(?:/api)?/datasets/o/(\w+)(?:/([\w-]+)/(\w+)/?(.*))?", path)
        name, action, revision, file = route.groups() if route else ("missing", None, None, None)
        commit = COMMITS.get(revision or "main", revision)
        if token == "expired":
            return self.reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        if name == "down":
            return self.reply(503)
        if name == "missing":
            return self.reply(404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        if commit not in COMMITS.values():
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        content = self.server.shards["old" if commit == COMMITS["old"] else name]
        if action in (None, "revision"):
            return self.reply(200, body=json.dumps({"id": f"o/{name}", "sha": commit}).encode())
        if action == "tree":
            folder = [] if file else [{"type": "directory", "path": "data", "oid": "0"}]
            leaf = [{"type": "file", "path": SHARD, "size": len(content), "oid": "1"}]
            entries = folder + leaf * bool(file or "recursive=true" in self.path.lower())
            return self.reply(200, body=json.dumps(entries).encode())
        if file != SHARD:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if name == "gated" and token != "member":
            return self.reply(403 if token else 401, {"X-Error-Code": "GatedRepo"})
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        self.server.sent[name] += last + 1 - first
        return self.reply(206, {"ETag": hashlib.sha256(content).hexdigest()}, content[first : last + 1])

    do_HEAD = do_GET

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for header in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    home, images = tmp_path_factory.mktemp("hub"), []
    for n in range(ROWS):
        Image.new("L", (2, 2), n).save(home / "private.png")
        images.append({"bytes": (home / "private.png").read_bytes() + bytes(PADDING), "path": f"p{n}.png"})
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.shards = dict.fromkeys(("open", "gated", "sampled"), shard(images, ["dog", "cat"]))
        server.shards["old"] = shard(images, ["cat", "dog"])
        outside = pa.array(
            [{"bytes": None, "path": str(home / "private.png")}],
            pa.struct({"bytes": pa.binary(), "path": pa.string()}),
        )
        server.shards["paths"] = shard(outside, ["cat", "dog"])
        server.sent = dict.fromkeys(server.shards, 0)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(home),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", CLIENT, json.dumps(CASES)]
        try:
            output = subprocess.check_output(command, env=environment, cwd=home, timeout=300)
        finally:
            server.shutdown()
    return json.loads(output) | {"sent": server.sent}


def test_a_repository_is_read_at_its_revision(answers):
    assert answers["main"] == answers["accepted"] == [["p0", 1, 0], ["p1", 0, 1]]
    assert answers["old"] == [["p0", 0, 0], ["p1", 1, 1]]


def test_a_sample_fetches_little_more_than_its_own_photos(answers):
    assert sorted(label for _, label, _ in answers["sampled"]) == [0, 1]
    assert all(id_ == f"p{shade}" for id_, _, shade in answers["sampled"])
    assert answers["sent"]["sampled"] < ROWS * PADDING / 4


def test_a_repository_cannot_name_a_local_file(answers):
    assert answers["local path"] == [["private", 0, None]]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("no login", "InputError.*gated, and you are not logged in.*hf auth login"),
        ("terms", "InputError.*not accepted its terms"),
        ("missing", "InputError: There is no folder o/missing.*no such repository"),
        ("private or missing", "InputError.*not logged in.*private or does not exist"),
        ("expired", "InputError.*rejected your token"),
        ("revision", "InputError.*no revision 'nope'"),
        ("outage", "EnvironmentFailure.*503"),
    ],
)
def test_refusals_are_told_apart(case, message, answers):
    assert re.match(message, answers[case])


def test_a_network_failure_is_the_environments_and_other_errors_pass():
    for failure in (httpx2.ConnectError("refused"), LocalEntryNotFoundError("offline")):
        with pytest.raises(EnvironmentFailure, match="Could not reach the Hub"), hub_errors("o/n"):
            raise failure
    with pytest.raises(KeyError), hub_errors("o/n"):
        raise KeyError
