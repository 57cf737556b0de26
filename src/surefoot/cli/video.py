"""`surefoot video`."""

from typing import Any

from surefoot.api import showing
from surefoot.api.policies import load
from surefoot.cli.options import Count, File, Id, Json, Text
from surefoot.report.text import episode_table, printable


def video(
    path: str,
    /,
    *,
    out: File = "video.mp4",
    episodes: Count = "1",
    seed: Count = "0",
    env: Id = None,
    env_kwargs: Json = None,
    wrappers: Text = None,
    max_steps: Count = None,
    width: Count = None,
) -> None:
    """Film a saved policy. No screen is needed.

    Parameters
    ----------
    path
        A policy file, or a run folder for its best policy.
    out
        An .mp4 or a .gif.
    episodes
        How many episodes to film.
    seed
        The first episode's seed.
    env
        A Gymnasium id. [default: the one it was trained on]
    env_kwargs
        Keyword arguments for the environment, over those it was trained with.
    wrappers
        Wrappers for the environment. [default: those it was trained with]
    max_steps
        Cut an episode here.
    width
        Scale the frames to this many pixels across.
    """
    typed: dict[str, Any] = {name: value for name, value in locals().items() if name != "path"}
    print(episode_table(showing.video(load(path), **typed)))
    print(printable(f"Wrote {out}"))
