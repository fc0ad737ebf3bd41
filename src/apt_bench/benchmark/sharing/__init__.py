"""Publishing and downloading sets. Importing this loads neither torch nor an HTTP client."""

from apt_bench.benchmark.sharing.downloading import download, fetch_sets
from apt_bench.benchmark.sharing.publishing import publish
from apt_bench.benchmark.sharing.releases import ReleasedRows, released_rows

__all__ = ["ReleasedRows", "download", "fetch_sets", "publish", "released_rows"]
