"""Carrying out the runs that are not finished."""

import json
import statistics
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any

from surefoot.algorithms import ALGORITHMS
from surefoot.compare.grid import Job
from surefoot.compare.job import SCORE, JobFailed
from surefoot.config.file import parse_table, read_config
from surefoot.config.presets import REMOVED_PRESETS
from surefoot.config.run import resolve
from surefoot.core.errors import FileError, SettingError
from surefoot.core.files import write_atomically, writing
from surefoot.core.settings import declarations
from surefoot.engines.networks import network_declarations
from surefoot.report.text import number
from surefoot.training.run_folder import CONFIG, LAST

IDENTITY, ERROR = "job.json", "error.txt"

# The settings whose defaults may change from one release to the next.
_RECIPE = {"preset", "deterministic", "n_envs"}.union(
    network_declarations(), *map(declarations, ALGORITHMS.values())
)

# The settings whose values in a preset changed with version 5 of config.toml, and what they go by.
_CHANGED_IN_PRESETS = {
    *("gamma", "gae_lambda", "finite_horizon"),
    *("count_forced_steps", "max_rollout_steps", "max_kl_ratio"),
}
_DECIDING = ("algo", "preset", "env_kwargs", "wrappers")

# The settings that follow the budget, which they did not always do, and what else they go by.
_BY_BUDGET = {
    *("n_envs", "n_steps", "max_rollout_steps"),
    *("batch_size", "n_epochs", "n_critic_updates", "sub_sampling_factor"),
}
_DECIDING_SIZE = (
    *("steps", "n_envs", "n_steps", "n_episodes", "max_rollout_steps"),
    *("frame_stack", "network", "cell", "sequence_length"),
)

Runner = Callable[[Job, Path, threading.Event], None]


def score_of(job: Job, out: Path) -> float | None:
    """A finished run's score."""
    path = job.folder(out) / SCORE
    if (stored := _read_json(path)) is None:
        return None
    if not isinstance(mean := stored.get("mean"), int | float):
        raise FileError(f"{path} holds no mean score. Remove it, or restore it.")
    return float(mean)


def task_figures_of(job: Job, out: Path) -> dict[str, float]:
    """A finished run's figures besides its return, as far as it has them.

    `cut` and `sampled` are the shares of its episodes that were cut, and played by sampling.
    `over_limits` is 1 if the mean of a cost in them was over its limit.
    """
    stored = _read_json(job.folder(out) / SCORE) or {}
    figures = {"success_rate": stored["success_rate"]} if "success_rate" in stored else {}
    figures |= {f"info/{name}": mean for name, mean in stored.get("info", {}).items()}
    figures |= stored.get("team", {})
    if "cut" in stored:
        figures["cut"] = statistics.fmean(stored["cut"])
    return figures | {
        name: float(stored[name]) for name in ("sampled", "over_limits") if name in stored
    }


def check_same(jobs: Sequence[Job], out: Path) -> None:
    """Refuse to mix in runs that had other settings, or a removed preset that no run here has."""
    for job in jobs:
        folder, wanted = job.folder(out), job.identity()
        if _is_saved(folder):
            stored = _read_json(folder / IDENTITY) or {}
            for name in wanted | stored:
                if wanted.get(name) != stored.get(name):
                    raise SettingError(
                        f"{folder} holds a run whose {name} is {stored.get(name, 'not given')}, "
                        f"and now it is {wanted.get(name, 'not given')}. Choose another --out."
                    )
        elif wanted.get("preset") in REMOVED_PRESETS:
            algorithm, network, run = parse_table(_with_earlier_defaults(job, folder))
            resolve(run, algorithm, network)


def run_all(
    jobs: Sequence[Job], out: Path, runner: Runner, at_once: int, say: Callable[[str], None]
) -> None:
    """Run these jobs. One that fails leaves its message in its folder."""
    stop = threading.Event()

    def attempt(job: Job) -> str:
        folder = job.folder(out)
        write_atomically(folder / IDENTITY, json.dumps(job.identity()).encode())
        with writing(folder):
            (folder / ERROR).unlink(missing_ok=True)
        job = job._replace(table=_with_earlier_defaults(job, folder))
        try:
            runner(job, folder, stop)
        except JobFailed as failure:
            if not stop.is_set():
                write_atomically(folder / ERROR, f"{failure}\n".encode())
            lines = str(failure).splitlines()
            cause = next((line for line in lines if line.startswith("Error: ")), lines[-1])
            return f"FAILED. {cause} (see {folder / ERROR})"
        return number(score_of(job, out) or 0.0)

    threads = ThreadPoolExecutor(at_once)
    try:
        futures = {threads.submit(attempt, job): job for job in jobs}
        for count, future in enumerate(as_completed(futures), 1):
            job = futures[future]
            say(f"[{count}/{len(jobs)}] {job.env}, {job.label}, seed {job.seed}: {future.result()}")
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)


def _with_earlier_defaults(job: Job, folder: Path) -> dict[str, Any]:
    """The job's settings, with the defaults that the runs already on its environment got.

    An earlier release may have begun the comparison, and new runs must match those. Another seed
    of the same settings shows every default. Other runs show those that are known to have changed.
    """
    own = job.identity()
    defaults: dict[str, Any] = {}
    for path in _other_configs(folder):
        with suppress(FileError, OSError):
            asked, stored = _read_json(path.with_name(IDENTITY)) or {}, read_config(path)
            if asked | {"seed": own["seed"]} == own:
                return job.table | {name: stored[name] for name in stored.keys() & _RECIPE}
            changed = {"preset", "deterministic"}
            is_alike = all(asked.get(name) == own.get(name) for name in _DECIDING)
            if is_alike:
                changed |= {"target_kl", "cg_damping"}
            if is_alike and all(asked.get(name) == own.get(name) for name in _DECIDING_SIZE):
                changed |= _BY_BUDGET
            if is_alike and path.read_bytes().startswith(b"format_version = 4"):
                changed |= _CHANGED_IN_PRESETS
            names = (stored.keys() & changed) - asked.keys()
            defaults = {name: stored[name] for name in names} | defaults
    return {"deterministic": "auto"} | defaults | job.table


def _other_configs(folder: Path) -> list[Path]:
    """Those of the saved runs on this one's environment, its variant's first."""
    variant, env = folder.parent, folder.parent.parent
    runs = [*variant.glob("seed-*"), *sorted(env.glob("*/seed-*"))]
    return [run / CONFIG for run in runs if _is_saved(run)]


def _is_saved(folder: Path) -> bool:
    return (folder / LAST).exists() or (folder / SCORE).exists()


def _read_json(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise FileError(f"Cannot read {path} ({error}). Remove it, or restore it.") from error
