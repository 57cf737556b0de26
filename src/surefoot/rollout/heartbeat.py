"""A count that rises whenever an environment in this process is made, stepped or closed.

A worker's heartbeat reports it, which tells a slow rollout from one that hangs.
"""

SECONDS = 0.25  # between two reports

steps = 0
is_closing = False  # A worker sets this once the trainer has no more use for it.


class Closing(BaseException):
    """Ends a worker's rollout or evaluation between two steps, so that it can close."""


def count() -> None:
    """Count an environment that has been made or closed."""
    global steps
    steps += 1


def beat() -> None:
    """Count a step, and leave if the worker is closing."""
    global steps
    steps += 1
    if is_closing:
        raise Closing
