"""A wrapper that reports each episode."""

import csv
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from surefoot.core.errors import EnvError, FileError, require
from surefoot.core.files import PathLike, as_path, writing
from surefoot.sb3.logger import as_cell
from surefoot.sb3.shapes import scalar_reward

__all__ = ["Monitor", "load_results"]

_ENDING = "monitor.csv"


class EpisodeReporter:
    """Makes each finished episode's `info["episode"]`, and adds it to any CSV file."""

    def __init__(
        self,
        filename: PathLike | None,
        env_id: str | None,
        info_keywords: Sequence[str],
        *,
        replace: bool = True,
    ) -> None:
        self._began, self._keywords = time.time(), info_keywords
        self._path = None if filename is None else _file_for(as_path("filename", filename))
        if self._path and not replace and self._path.exists():
            self._began = _start_time(self._path)
        elif self._path:
            about = {"t_start": self._began, "env_id": str(env_id)}
            with writing(self._path):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(f"#{json.dumps(about)}\n", encoding="utf-8")
            self._log(["r", "l", "t", *info_keywords])

    def report(self, total: float, length: int, info: Mapping[str, Any]) -> dict[str, Any]:
        """`info` is that of the episode's last step."""
        if missing := [key for key in self._keywords if key not in info]:
            raise EnvError(
                f"The info of an episode's last step has no {missing[0]!r}. Add it there, or "
                "remove it from Monitor's info_keywords."
            )
        episode = {"r": total, "l": length, "t": time.time() - self._began}
        episode |= {key: info[key] for key in self._keywords}
        self._log(list(episode.values()))
        return episode

    def _log(self, row: list[Any]) -> None:
        if self._path:
            with writing(self._path), self._path.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file).writerow(map(as_cell, row))


class Monitor(gym.Wrapper[Any, Any, Any, Any]):
    """Puts a finished episode's return, length and time in `info["episode"]`, and in a CSV file.

    `allow_early_resets` is accepted, and they are always allowed.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        filename: PathLike | None = None,
        allow_early_resets: bool = True,
        *,
        info_keywords: Sequence[str] = (),
        override_existing: bool = True,
    ) -> None:
        super().__init__(env)
        env_id = env.spec.id if env.spec else None
        self._reporter = EpisodeReporter(filename, env_id, info_keywords, replace=override_existing)
        self._return, self._length = 0.0, 0
        self._episodes: list[dict[str, Any]] = []

    def reset(self, **options: Any) -> Any:
        self._return, self._length = 0.0, 0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._return += float(scalar_reward(reward))
        self._length += 1
        if terminated or truncated:
            self._episodes.append(self._reporter.report(self._return, self._length, info))
            info = info | {"episode": self._episodes[-1]}
        return observation, reward, terminated, truncated, info

    def get_episode_rewards(self) -> list[float]:
        """The return of each finished episode."""
        return [episode["r"] for episode in self._episodes]

    def get_episode_lengths(self) -> list[int]:
        """The length of each finished episode."""
        return [episode["l"] for episode in self._episodes]


def load_results(path: PathLike) -> Any:
    """The episodes of all monitor files in a folder, in the order of time, as a pandas table."""
    pandas = require("pandas", extra="pandas", purpose="load_results")
    folder, tables = as_path("path", path), []
    starts = {file: _start_time(file) for file in sorted(folder.glob(f"*{_ENDING}"))}
    if not starts:
        raise FileError(f"{folder} has no *{_ENDING}. Give the folder that a Monitor wrote to.")
    for file, start in starts.items():
        table = pandas.read_csv(file, skiprows=1).map(_from_cell).rename(columns=_from_cell)
        tables.append(table.assign(t=table["t"] + (start - min(starts.values()))))
    filled = [table for table in tables if len(table)] or tables
    return pandas.concat(filled).sort_values("t", kind="stable").reset_index()


def _from_cell(value: Any) -> Any:
    """The reverse of `as_cell`."""
    is_guarded = isinstance(value, str) and as_cell(value[1:]) == value
    return value[1:] if is_guarded else value


def _start_time(path: Path) -> float:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return float(json.loads(file.readline().removeprefix("#"))["t_start"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise FileError(
            f'{path} does not begin with a Monitor\'s line #{{"t_start": ...}}. Move it away.'
        ) from error


def reported_episode(info: Mapping[str, Any]) -> Any:
    """A `Monitor`'s report in a step's info, or None. An environment may use the key otherwise."""
    episode = info.get("episode")
    if isinstance(episode, Mapping) and "r" in episode and "l" in episode:
        return episode
    return None


def wrapped_by(env: Any, wrapper: type) -> bool:
    """Whether an environment has such a wrapper. Either library's `Monitor` counts as the other."""
    while isinstance(env, gym.Wrapper):
        names = (cls.__name__ for cls in type(env).__mro__)
        if isinstance(env, wrapper) or (wrapper.__name__ == "Monitor" and "Monitor" in names):
            return True
        env = env.env
    return False


def _file_for(path: Path) -> Path:
    if path.is_dir():
        return path / _ENDING
    return path if path.name.endswith(_ENDING) else Path(f"{path}.{_ENDING}")
