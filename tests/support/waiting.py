"""Waiting for a condition, with a deadline."""

import asyncio
import inspect
import time


def wait_for(condition, what, timeout=20.0, interval=0.02):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what}; last saw {value!r}")
        time.sleep(interval)
    return value


async def eventually(condition, what, timeout=20.0, interval=0.01):
    """As `wait_for`, on the event loop. `condition` may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := (await value if inspect.isawaitable(value) else value):
            return value
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what}; last saw {value!r}")
        await asyncio.sleep(interval)
