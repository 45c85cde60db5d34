"""Waits for another process to get somewhere."""

import time

_PATIENCE_SECONDS = 180


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
