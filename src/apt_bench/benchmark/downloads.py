"""Files from model repositories on the Hub."""

from pathlib import Path

import httpx2
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from apt_bench.benchmark.errors import EnvironmentFailure, InputError


def model_file(repository: str, filename: str) -> Path:
    """A file of a local folder or of a Hub repository. A cached copy costs no request."""
    if Path(repository).is_dir():
        if not (Path(repository) / filename).is_file():
            raise InputError(f"{repository} has no {filename}.")
        return Path(repository) / filename
    try:
        try:
            return Path(hf_hub_download(repository, filename, local_files_only=True))
        except LocalEntryNotFoundError:
            return Path(hf_hub_download(repository, filename))
    except (HFValidationError, RepositoryNotFoundError, RemoteEntryNotFoundError):
        raise InputError(f"{repository} is not a folder or a Hub repository with {filename}.") from None
    except (LocalEntryNotFoundError, httpx2.HTTPError) as error:
        raise EnvironmentFailure(
            f"Could not download {filename} of {repository} from the Hub. Check the connection and try again."
        ) from error
