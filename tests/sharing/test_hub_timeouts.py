import os
import subprocess
import sys
from contextlib import closing

import pytest
from sharing.loopback import FixedSite, refusal

from apt_bench.runtime.hub_timeouts import VARIABLES, cap_hub_timeouts

ASK = """
from huggingface_hub import errors, hf_hub_download
try:
    hf_hub_download("some/model", "config.json")
except errors.RepositoryNotFoundError:
    print("answered")
"""


@pytest.mark.parametrize("imports", ["apt_bench", "huggingface_hub.file_download, apt_bench"])
def test_a_timeout_of_decades_still_reaches_the_hub(imports, tmp_path):
    with closing(FixedSite(refusal(404, "RepoNotFound"))) as hub:
        settings = dict.fromkeys(VARIABLES, "1500000000") | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path)}
        settings |= {"no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", f"import {imports}{ASK}"]
        run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert run.stdout == "answered\n", run.stderr


def test_a_usual_timeout_is_kept(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "300")
    cap_hub_timeouts()
    assert os.environ["HF_HUB_ETAG_TIMEOUT"] == "300" and "HF_HUB_DOWNLOAD_TIMEOUT" not in os.environ
