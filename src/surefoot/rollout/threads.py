"""Running a rollout's kernel on threads, while the calling thread stays free for Ctrl-C."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from surefoot.core.arrays import Array
from surefoot.rollout import heartbeat


class ThreadSettings(NamedTuple):
    """How many threads step the environments, and the setting `step_timeout`."""

    size: int
    timeout: float | None


ONE_THREAD = ThreadSettings(1, None)


class Hung(Exception):
    """No environment took a step within the timeout."""


def run_on_threads(
    task: Callable[[Callable[[BaseException], None]], None],
    count: int,
    stop: Array,
    steps_taken: Callable[[], int],
    timeout: float | None,
) -> None:
    """Run `task` on `count` threads, and raise what any of them raised. `stop` asks them to end.

    They are daemons, since compiled code that never returns cannot be interrupted. A task that
    cannot return from an error passes it to the function that it is given.
    """
    errors: list[BaseException] = []

    def fail(error: BaseException) -> None:
        errors.append(error)
        stop[0] = 1

    def run() -> None:
        try:
            task(fail)
        except BaseException as error:
            fail(error)

    threads = [threading.Thread(target=run, daemon=True) for _ in range(count)]
    seen, silence = 0, 0.0
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(heartbeat.SECONDS)
            while thread.is_alive() and not errors:
                began, now = time.monotonic(), steps_taken()
                if now != seen:
                    seen, silence = now, 0.0
                    heartbeat.beat()
                if timeout and silence > timeout:
                    raise Hung
                thread.join(heartbeat.SECONDS)
                silence += min(time.monotonic() - began, 1.0)  # If longer, we were suspended.
    finally:
        stop[0], deadline = 1, time.monotonic() + 1.0
        for thread in threads:
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0.0))
    heartbeat.beat()
    if errors:
        raise errors[0]
