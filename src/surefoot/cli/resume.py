"""`surefoot resume`."""

from typing import Annotated, Any

from cyclopts import Parameter

from surefoot.api import resume as api
from surefoot.cli.options import Count, Id, Json, Name, Switch, Text


def resume(
    folder: str,
    /,
    *,
    steps: Count = None,
    env: Id = None,
    env_kwargs: Json = None,
    wrappers: Text = None,
    workers: Count = None,
    device: Name = None,
    step_timeout: Count = None,
    worker_restarts: Count = None,
    replay: Annotated[bool | None, Parameter(negative="--no-replay")] = None,
    ray: Annotated[str | None, Parameter(metavar="ADDRESS")] = None,
    quiet: Switch = False,
) -> None:
    """Go on with a run from its latest checkpoint, or extend a finished one.

    Parameters
    ----------
    folder
        The run folder.
    steps
        A new budget for the whole run. [default: the run's own]
    env
        The Gymnasium id, if the run does not name it or it imports a package.
    env_kwargs
        Keyword arguments for the environment. [default: the run's own]
    wrappers
        The run's wrappers, if they import a package.
    workers
        Processes that step environments. It does not change the result.
    device
        Where the torch engine runs.
    step_timeout
        Seconds after which a worker's step counts as hung, or none.
    worker_restarts
        How many times a failed worker is replaced.
    replay
        Repeat each unfinished episode to restore it. Turn this off for a real robot.
    ray
        Step environments on this Ray cluster.
    quiet
        Print only warnings and errors.
    """
    typed: dict[str, Any] = {n: v for n, v in locals().items() if n not in ("folder", "quiet")}
    api.resume(folder, verbose=not quiet, **typed)
