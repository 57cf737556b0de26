"""The episodes that monitors wrote, as curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.files import PathLike
from surefoot.core.validators import choice
from surefoot.sb3.common.monitor import load_results

__all__ = ["X_EPISODES", "X_TIMESTEPS", "X_WALLTIME", "load_results", "plot_results", "ts2xy"]

X_TIMESTEPS, X_EPISODES, X_WALLTIME = "timesteps", "episodes", "walltime_hrs"
_WINDOW = 100


def ts2xy(data_frame: Any, x_axis: str) -> tuple[Array, Array]:
    """Where each episode of `load_results` ended on this axis, and its return."""
    axes = {
        X_TIMESTEPS: data_frame["l"].to_numpy().cumsum(),
        X_EPISODES: np.arange(len(data_frame)),
        X_WALLTIME: data_frame["t"].to_numpy() / 3600,
    }
    return axes[choice(*axes).read("x_axis", x_axis)], data_frame["r"].to_numpy()


def plot_results(
    dirs: Sequence[PathLike],
    num_timesteps: int | None,
    x_axis: str,
    task_name: str,
    figsize: tuple[float, float] = (8, 2),
) -> None:
    """Draw each folder's returns and their moving mean, on a figure for `pyplot.show`."""
    from matplotlib import pyplot

    axes = pyplot.figure(task_name, figsize=figsize, layout="constrained").gca()
    for folder in dirs:
        episodes = load_results(folder)
        if num_timesteps is not None:
            episodes = episodes[episodes["l"].cumsum() <= num_timesteps]
        x, returns = ts2xy(episodes, x_axis)
        (dots,) = axes.plot(x, returns, ".", markersize=2, alpha=0.4)
        axes.plot(x, episodes["r"].rolling(_WINDOW).mean(), color=dots.get_color())
    axes.set_title(task_name, parse_math=False)
    axes.set(xlabel=x_axis, ylabel="Return")
