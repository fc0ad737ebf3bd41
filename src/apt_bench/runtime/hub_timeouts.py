"""Keeps the Hub's timeouts within what a connection can wait for."""

import os
import sys

VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")
LONGEST_S = 24 * 60 * 60


def cap_hub_timeouts() -> None:
    """A huge timeout means "never give up", but from 2**31 ms, or 25 days, every new connection overflows."""
    loaded = sys.modules.get("huggingface_hub.constants")  # which reads the variables once
    for name in VARIABLES:
        value = os.environ.get(name, "").strip()
        if value.isdecimal() and int(value) > LONGEST_S:
            os.environ[name] = str(LONGEST_S)
        if getattr(loaded, name, 0) > LONGEST_S:
            setattr(loaded, name, LONGEST_S)
