"""Waiting on conditions."""

import time


def eventually(check, what="", timeout=60, interval=0.05):
    """Returns the first true value of `check()`. A failed assert in it means "not yet", and is shown on a timeout."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if value := check():
                return value
            last = None
        except AssertionError as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"not within {timeout} s: {what or check}") from last
        time.sleep(interval)
