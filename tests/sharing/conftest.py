import shutil
import socket
import time

import pytest
import tiny
from huggingface_hub import constants
from sharing.loopback import WRITER, Hub, PhotoSite

from apt_bench.benchmark.imageset import ImageSet, write_set
from apt_bench.benchmark.sharing import releases


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """The only Hub that these tests can reach, with WRITER logged in."""
    site = Hub()
    # The client read its environment at import, so its constants are replaced instead.
    monkeypatch.setattr(constants, "ENDPOINT", site.url)
    template = site.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", WRITER)
    monkeypatch.setenv("no_proxy", "*")
    for name in ("HUGGING_FACE_HUB_TOKEN", "APT_BENCH_PHOTOS_URL"):
        monkeypatch.delenv(name, raising=False)

    strays, resolve = [], socket.getaddrinfo

    def loopback_only(host, *args, **options):
        if host != "127.0.0.1":
            strays.append(host)
            raise RuntimeError(f"A test tried to reach {host}.")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield site
    site.close()
    assert not strays
    assert not site.faults, "a planned fault never happened"


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that retries would have slept."""
    seconds = []
    monkeypatch.setattr(time, "sleep", seconds.append)
    return seconds


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """Three different sets of the same photos."""
    folder = tmp_path_factory.mktemp("stock")
    return {name: tiny.image_set(folder / name, n, seed=seed) for seed, (name, n) in enumerate(SIZES.items())}


SIZES = {"first": 5, "second": 4, "third": 2}


@pytest.fixture
def first(stock, tmp_path):
    return ImageSet.open(shutil.copytree(stock["first"].folder, tmp_path / "first"))


@pytest.fixture
def second(stock):
    return stock["second"]


@pytest.fixture
def namesake(second, tmp_path):
    """Other rows under the name `first`."""
    return write_set(tmp_path / "other" / "first", "first", second.manifest.settings, second)


@pytest.fixture
def photos(first, tmp_path):
    folder = tmp_path / "photos"
    folder.mkdir()
    for row in first:
        (folder / f"{row.id}.png").write_bytes(row.original)
    return folder


@pytest.fixture
def site(photos):
    """Serves `photos`; `template` is their address."""
    site = PhotoSite()
    site.files = {path.name: path.read_bytes() for path in photos.iterdir()}
    site.template = site.url + "/{id}.png"
    yield site
    site.close()


@pytest.fixture
def release(cli, first, second, site, tmp_path, monkeypatch):
    """A tiny `v1`, made as the real one is."""
    folder = tmp_path / "benchmark" / "v1"
    options = ["--patches", "--photos-url", site.template, "--license", "cc-by-2.0", "--dry-run", folder]
    assert cli("publish", first.folder, second.folder, *options).status == 0
    monkeypatch.setattr(releases, "RELEASES", folder.parent)
    return folder


@pytest.fixture
def load_dataset(hub, tmp_path, monkeypatch):
    """The real function, pointed at the loopback Hub."""
    import datasets
    from huggingface_hub import HfFileSystem

    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(
        datasets.config, "HUB_DATASETS_URL", hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
    )
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)

    def load(path, *config):
        HfFileSystem.clear_instance_cache()
        return datasets.load_dataset(str(path), *config, split="test", cache_dir=str(tmp_path / "datasets"))

    yield load
    HfFileSystem.clear_instance_cache()
