"""Paths, URLs and short names."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pooch
import pytest

from apt_bench.benchmark.errors import EnvironmentFailure, InputError
from apt_bench.generate.stylegan import PUBLISHED_URLS, load_checkpoint


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path in ("/404", "/503"):
            self.send_error(int(self.path[1:]))
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.body) + 100 * (self.path == "/interrupted")))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(pooch, "os_cache", lambda project: tmp_path / project)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.body, server.url = [], b"<html>", f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_short_name_and_its_url_share_one_download(server, small_reference, tmp_path, monkeypatch):
    server.body = small_reference.content
    url = f"{server.url}/imagenet256.pkl"
    monkeypatch.setitem(PUBLISHED_URLS, "imagenet256", url)
    digests = {load_checkpoint(source).digest for source in ("imagenet256", url)}
    assert digests == {hashlib.sha256(server.body).hexdigest()}
    assert server.requests == ["/imagenet256.pkl"]
    assert len(list((tmp_path / "apt-bench").iterdir())) == 1


def test_the_digest_of_a_gzipped_file_is_that_of_the_file(small_reference):
    assert small_reference.checkpoint.digest == hashlib.sha256(small_reference.path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("/404", InputError, "answered 404"),
        ("/503", EnvironmentFailure, "try again"),
        ("/interrupted", EnvironmentFailure, "try again"),
    ],
)
def test_a_failed_download_is_explained_and_not_cached(server, tmp_path, path, error, message):
    with pytest.raises(error, match=message):
        load_checkpoint(server.url + path)
    assert list((tmp_path / "apt-bench").iterdir()) == []


def test_a_foreign_download_names_the_cached_file_to_delete(server):
    with pytest.raises(InputError, match=r"apt-bench.*page\.pkl.*neither a pickle.*delete it"):
        load_checkpoint(f"{server.url}/page.pkl")


def test_a_missing_file_lists_the_short_names(tmp_path):
    with pytest.raises(InputError, match=r"no checkpoint file.*imagenet256"):
        load_checkpoint(tmp_path / "absent.pkl")
