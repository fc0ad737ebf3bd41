"""Every download, through huggingface_hub's HTTP client, so its proxy and offline settings cover them all.

    download(url, stream, remedy="Pass a copy as --weights.")    a plain URL, into a file or a BytesIO
    cached_download(url, remedy=...)                             the same, once, into the user's cache
    hub_file("OWNER/NAME", "model.safetensors")                  a file of a Hub repository

Each raises `InputError` where the address is at fault and `EnvironmentFailure` where the network is.
Put any other Hub call inside `hub_errors`.
"""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import platformdirs
from huggingface_hub import HfApi
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    http_stream_backoff,
    httpx,
    parse_ratelimit_headers,
)

from apt_bench.runtime.console import note, progress_bar
from apt_bench.runtime.errors import EnvironmentFailure, InputError
from apt_bench.runtime.files import atomic_writer, public_name, slug
from apt_bench.runtime.hub_errors import RepoType, causes, hub_errors, status_of

ATTEMPTS = 5
LONGEST_WAIT_S = 300
"""The Hub counts requests in windows of five minutes."""
TIMEOUT = httpx.Timeout(20, connect=5)
BUSY = (408, 429, 500, 502, 503, 504)
BROKEN_CONNECTION = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)
# Uncompressed, a body is as large as it is counted.
HEADERS = {"Accept-Encoding": "identity", "User-Agent": "apt-bench"}


class DownloadError(Exception):
    def __init__(self, url: str, reason: str, remedy: str, host_is_down: bool = False) -> None:
        super().__init__(f"Could not download {public_name(url)}: {reason}. {remedy}".strip())
        self.reason, self.host_is_down = reason, host_is_down


class BadAddress(DownloadError, InputError):
    """Trying again would not help."""


class NetworkFailure(DownloadError, EnvironmentFailure):
    """It may pass."""


def download(
    url: str,
    into: BinaryIO,
    *,
    remedy: str = "",
    max_bytes: int | None = None,
    attempts: int = ATTEMPTS,
    progress: bool = False,
) -> None:
    """Replaces the content of `into` with the file at `url`. The Hub token is never sent.

    `remedy` ends the message of a failure. Give `attempts=1` for a file that the run can do without.
    """

    def attempt() -> None:
        into.seek(0)
        into.truncate()
        # The client waits out a busy server. Broken connections are left to `with_retries`: the client
        # would not repeat a reply that is cut, and would close the session that other threads are using.
        request = http_stream_backoff(
            "GET", url, headers=HEADERS, timeout=TIMEOUT, max_retries=attempts - 1, retry_on_exceptions=()
        )
        with request as response, progress_bar(shown=progress) as bar:
            response.raise_for_status()
            megabytes = int(response.headers.get("Content-Length", 0)) >> 20
            task = bar.add_task(response.url.path.rpartition("/")[2], total=megabytes or None, detail="MB")
            for chunk in response.iter_raw():
                into.write(chunk)
                bar.update(task, completed=into.tell() >> 20)
                if max_bytes is not None and into.tell() > max_bytes:
                    raise BadAddress(url, f"larger than the limit of {max_bytes >> 20} MB", remedy)

    try:
        with_retries(attempt, when=lambda error: isinstance(error, BROKEN_CONNECTION), attempts=attempts)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OfflineModeIsEnabled) as error:
        raise _explained(error, url, remedy) from error


def _explained(error: Exception, url: str, remedy: str) -> DownloadError:
    if isinstance(error, httpx.InvalidURL | httpx.UnsupportedProtocol | UnicodeError):
        return BadAddress(url, "the address is not a valid http or https one", remedy)
    if isinstance(error, OfflineModeIsEnabled):
        return NetworkFailure(url, "HF_HUB_OFFLINE forbids downloads", remedy, host_is_down=True)
    host, status = httpx.URL(url).netloc.decode(), status_of(error)
    if isinstance(error, httpx.TooManyRedirects):
        return BadAddress(url, f"{host} redirects without end", remedy)
    if status is not None and status not in BUSY:
        return BadAddress(url, f"{host} answered {status}", remedy)
    reason = f"{host} answered {status}" if status else f"the connection to {host} failed"
    is_down = status in (429, 503) or isinstance(error, httpx.ConnectError | httpx.TimeoutException)
    return NetworkFailure(url, reason, f"Check the network and try again. {remedy}", is_down)


def user_cache() -> Path:
    """For files that every workspace shares."""
    return platformdirs.user_cache_path("apt-bench")


def cached_download(url: str, *, remedy: str = "") -> Path:
    """The file at `url`, which enters the user's cache only once it is complete."""
    key = hashlib.md5(url.encode(), usedforsecurity=False).hexdigest()
    path = user_cache() / f"{key}-{slug(url.partition('?')[0].rpartition('/')[2])}"
    if not path.is_file():
        try:
            with atomic_writer(path) as stream:
                download(url, stream, remedy=remedy, progress=True)
        except OSError as error:
            raise EnvironmentFailure(
                f"Could not store {public_name(url)} in {path.parent} ({error}). "
                "Make that folder writable, with room for the file."
            ) from error
    return path


def hub_file(
    repository: str,
    filename: str,
    *,
    repo_type: RepoType = "model",
    revision: str | None = None,
    refresh: bool = False,
) -> Path:
    """A cached copy costs no request, unless `refresh` asks for a new one."""

    get = partial(HfApi().hf_hub_download, repository, filename, repo_type=repo_type, revision=revision)

    with hub_errors(f"{repository}@{revision}" if revision else repository, repo_type):
        if not refresh:
            with suppress(LocalEntryNotFoundError):
                return Path(str(get(local_files_only=True)))
        # The client resumes a cut connection and waits out a 429, but gives up at a server error.
        return with_retries(
            lambda: Path(str(get(force_download=refresh))),
            when=lambda error: (
                not isinstance(error, LocalEntryNotFoundError) and (status_of(error) or 0) >= 500
            ),
            subject=f"The download of {filename}",
        )


def model_file(repository: str, filename: str) -> Path:
    """A file of a local folder or of a Hub repository."""
    if Path(repository).is_dir():
        if not (Path(repository) / filename).is_file():
            raise InputError(f"{repository} has no {filename}.")
        return Path(repository) / filename
    try:
        return hub_file(repository, filename)
    except InputError as error:
        raise InputError(
            f"{repository} is not a folder or a Hub repository with {filename}. {error}"
        ) from None


def is_transient(error: BaseException) -> bool:
    if (status := status_of(error)) is not None:
        return status in BUSY
    # Xet reports a broken connection as Python's own error.
    return any(
        isinstance(cause, (*BROKEN_CONNECTION, ConnectionError))
        and not isinstance(cause, OfflineModeIsEnabled)
        for cause in causes(error)
    )


def with_retries[T](
    action: Callable[[], T],
    *,
    when: Callable[[BaseException], bool] = is_transient,
    attempts: int = ATTEMPTS,
    subject: str = "",
) -> T:
    """For what the client does not repeat itself, such as a commit. With a `subject`, waits get a note."""
    for attempt in range(attempts - 1):
        try:
            return action()
        except Exception as error:
            if not when(error):
                raise
            wait = min(max(2**attempt, _requested_wait(error)), LONGEST_WAIT_S)
        if subject:
            note(f"{subject} did not go through. Trying again in {wait} s.")
        time.sleep(wait)
    return action()


def _requested_wait(error: Exception) -> int:
    headers = getattr(getattr(error, "response", None), "headers", {})
    limit, seconds = parse_ratelimit_headers(headers), headers.get("Retry-After", "")
    reset = limit.reset_in_seconds if limit and limit.remaining == 0 else 0
    return max(reset, int(seconds) if seconds.isdecimal() else 0)
