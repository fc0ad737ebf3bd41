"""The Hub's refusals, each as one message with its own remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal
from urllib.error import URLError

from huggingface_hub import errors, get_token
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from apt_bench.runtime.errors import EnvironmentFailure, InputError

LOG_IN = "Run `hf auth login` or set HF_TOKEN"
ABSENT = (
    errors.HFValidationError,
    errors.RepositoryNotFoundError,
    errors.RevisionNotFoundError,
    errors.RemoteEntryNotFoundError,
)
UNREACHABLE = (
    errors.LocalEntryNotFoundError,
    errors.XetDownloadError,
    httpx.HTTPError,
    URLError,
    ConnectionError,
    TimeoutError,
)
"""Test for `ABSENT` first: the Hub's refusals are HTTP errors too."""
XET_STATUS = re.compile(r"HTTP status (?:client|server) error \((\d{3})\b")
"""Xet's native client raises plain exceptions, with the status only in their text."""

RepoType = Literal["dataset", "model"]


class NoSuchFile(InputError):
    """The repository is there, but the file is not."""


def causes(error: BaseException) -> list[BaseException]:
    """`error` and what it wraps. The libraries wrap a refusal in "not found" or "check your connection"."""
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind a failure, if a server answered at all."""
    for cause in reversed(causes(error)):
        if isinstance(cause, errors.HfHubHTTPError | httpx.HTTPStatusError):
            return int(cause.response.status_code)
        if match := XET_STATUS.search(str(cause)):
            return int(match[1])
    return None


@contextmanager
def hub_errors(repository: str, repo_type: RepoType = "dataset") -> Iterator[None]:
    """Turns the failures of Hub calls about `OWNER/NAME[@REVISION]` into expected ones.

    Any other exception passes through.
    """
    try:
        yield
    except InputError, EnvironmentFailure:
        raise
    except Exception as error:
        for cause in reversed(causes(error)):
            if isinstance(cause, errors.HfHubHTTPError):
                raise _refusal(cause, repository, repo_type) from error
        if (status := status_of(error)) is not None:
            raise _by_status(status, None, repository.partition("@")[0]) from error
        if isinstance(error, errors.HFValidationError):
            raise InputError(f"{repository!r} is not a valid Hub repository. Write OWNER/NAME.") from error
        if any(isinstance(cause, UNREACHABLE) for cause in causes(error)):
            raise EnvironmentFailure(
                f"Could not reach the Hub for {repository} ({type(error).__name__}). Check the connection, "
                "HF_ENDPOINT and HF_HUB_OFFLINE, and run the same command again."
            ) from error
        raise


def _refusal(error: errors.HfHubHTTPError, repository: str, repo_type: RepoType) -> Exception:
    name, _, revision = repository.partition("@")
    status, logged_in = error.response.status_code, get_token() is not None
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{name} has no revision {revision or 'main'!r}. Name a branch, a tag or a commit.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        file = error.response.url.path.rpartition("/")[2]
        return NoSuchFile(f"{repository} has no file {file}. Check the repository and the revision.")
    if isinstance(error, errors.DisabledRepoError):
        return InputError(f"The Hub has disabled {name}. Use another copy of it.")
    if isinstance(error, errors.GatedRepoError):
        if status == 403:
            page = f"datasets/{name}" if repo_type == "dataset" else name
            return InputError(
                f"{name} is gated, and your account has not accepted its terms or awaits approval. "
                f"Accept the terms at https://huggingface.co/{page} and run the same command again."
            )
        if not logged_in:
            return InputError(f"{name} is gated, and you are not logged in. {LOG_IN}.")
    elif isinstance(error, errors.RepositoryNotFoundError):
        if status != 401:
            return InputError(
                f"There is no such repository as {name} among the Hub {repo_type}s that you can see. "
                "Check the spelling, or ask its owner for access."
            )
        if not logged_in:
            # The Hub gives strangers one answer for private and for missing repositories.
            return InputError(
                f"You are not logged in, and {name} is private or does not exist. "
                f"{LOG_IN}, or check the spelling."
            )
    return _by_status(status, error.server_message, name)


def _by_status(status: int, message: str | None, name: str) -> Exception:
    if status == 401:
        reason = "the Hub rejected your token" if get_token() else "you are not logged in"
        return InputError(f"Cannot use {name}: {reason}. {LOG_IN}.")
    said = f"{status} ({message})" if message else str(status)
    if status == 403:
        return InputError(f"The Hub answered {said} for {name}. Check the permissions of your token.")
    return EnvironmentFailure(f"The Hub answered {said} for {name}. Run the same command again later.")
