"""One run of a comparison, here or on Ray. It has its own process, so a crash ends no other."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from surefoot.compare.grid import Job
from surefoot.config.file import FILE_KEYS, parse_table
from surefoot.config.run import RunSettings
from surefoot.core.errors import SurefootError
from surefoot.core.files import as_path, write_atomically
from surefoot.core.machine import ONE_THREAD
from surefoot.core.settings import without_none
from surefoot.envs.factory import named_modules
from surefoot.envs.user_code import find_code, folders_on_this_node
from surefoot.rollout.matches import won_and_lost
from surefoot.training.run_folder import BEST, CONFIG, EVENTS, LAST, METRICS, find_policy_file

SCORE = "score.json"
FIRST_SCORING_SEED = 1_000

_BOOTSTRAP = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from surefoot.compare.job import main
main(*pickle.load(sys.stdin.buffer))
"""


class JobFailed(Exception):
    """A run has failed. The message is the end of its output."""


@contextmanager
def started(job: Job, folder: Path, cwd: str | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """The job's process. It saves and ends when its input closes, also if this process dies."""
    command, variables = [sys.executable, "-P", "-c", _BOOTSTRAP], ONE_THREAD | dict(os.environ)
    with tempfile.TemporaryFile() as output:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
        with subprocess.Popen(command, env=variables, cwd=cwd, **pipes) as process:
            assert process.stdin is not None
            with suppress(OSError):
                process.stdin.write(pickle.dumps(sys.path) + pickle.dumps((job, folder)))
                process.stdin.flush()
            yield process
        if process.returncode:
            output.seek(max(0, output.seek(0, os.SEEK_END) - 4_000))
            text = output.read().decode(errors="replace").strip()
            raise JobFailed(
                f"{text}\nThe process ended with exit code {process.returncode}.".strip()
            )


def has_ended(process: subprocess.Popen[bytes], within: float) -> bool:
    """Wait a while for a process."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(within)
    return process.returncode is not None


def run_here(job: Job, folder: Path, stop: threading.Event) -> None:
    """Carry out a job on this machine, unless `stop` is set first."""
    with started(job, folder) as process:
        while not (stop.is_set() or has_ended(process, within=0.1)):
            pass


def main(job: Job, folder: Path) -> None:
    """Train or resume, then score the final policy on episodes that the run has not seen."""
    import surefoot as sf

    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    algorithm, network, given = parse_table(job.table)
    try:
        if (folder / LAST).exists():
            again = {
                name: given[name]
                for name in given.keys() & {"wrappers", "workers", "device", "opponents"}
            }
            run = sf.resume(folder, env=job.env, verbose=False, **again)
        else:
            given |= {"network": network} | {name: job.table.get(name) for name in FILE_KEYS}
            run = sf.train(job.env, algorithm, out=folder, verbose=False, **given)
        asked = run.settings["deterministic"]
        deterministic = run.policy.deterministic if asked == "auto" else asked
        score = sf.evaluate(
            run.policy,
            job.env,
            episodes=job.episodes,
            seed=FIRST_SCORING_SEED,
            wrappers=run.settings["wrappers"],
            max_steps=run.settings["eval_max_steps"],
            deterministic=deterministic,
            info_keys=run.settings["info_keys"],
        )
        stored = {"mean": score.mean, "returns": score.returns, "lengths": score.lengths}
        stored |= without_none(success_rate=score.success_rate, info=score.info or None)
        if any(score.cut):
            stored["cut"] = score.cut
        team = {f"groups/{name}": mean for name, mean in score.groups.items()}
        for by_side in score.outcomes.values():  # against the random player
            team["won"], team["lost"] = won_and_lost(by_side)
        if len(team) > 1:
            stored["team"] = team
        if score.limits:
            stored["over_limits"] = any(check.is_over for check in score.limits.values())
        if not deterministic:
            stored["sampled"] = True
        write_atomically(folder / SCORE, json.dumps(stored).encode())
    except SurefootError as error:
        sys.exit(f"Error: {error}")


def _stop_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    signal.raise_signal(signal.SIGTERM)


SECONDS_BETWEEN_COPIES = 30.0
ATTEMPTS = 4

_START = "start.safetensors"
_IMPORTING = threading.Lock()  # Each job has a thread.

Files = dict[str, bytes]


def run_on_ray(ray: Any, job: Job, folder: Path, stop: threading.Event) -> None:
    """Carry out a job on any node. Its files travel as values, so a lost node loses little."""
    sources = _users_sources(job)
    for _ in range(ATTEMPTS):
        files = _read(folder)
        if start := job.table.get("start_from"):
            files[_START] = find_policy_file(as_path("start_from", start)).read_bytes()
        copies = ray.remote(max_retries=0, num_cpus=1)(_task).remote(
            job, files, str(Path.cwd()), sources
        )
        try:
            while not stop.is_set():
                if ray.wait([copies], timeout=0.2)[0]:
                    _write(folder, ray.get(next(copies)))
            ray.cancel(copies)
            return
        except StopIteration:
            return
        except ray.exceptions.RayTaskError as error:
            raise JobFailed(str(error.cause)) from None
        except ray.exceptions.RayError as error:
            lost = error
    raise JobFailed(f"Ray lost the run {ATTEMPTS} times. {lost}")


def _users_sources(job: Job) -> Files:
    """The files that the job names, and the modules that those import from beside them."""
    with _IMPORTING:
        try:
            modules = named_modules(job.env, RunSettings(**parse_table(job.table)[2]).wrapping)
            code = find_code(modules)
            for name in modules if code.folders else ():
                code.module(name)
        except Exception as error:
            raise JobFailed(f"Error: {error}") from error
        return code.with_imports()


def _task(job: Job, files: Files, cwd: str, sources: Files) -> Iterator[Files]:
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        own_cwd = folders_on_this_node([cwd], sources, stack)[0] if sources else None
        _write(folder, files)
        if _START in files:
            job = job._replace(table=job.table | {"start_from": str(folder / _START)})
        with started(job, folder, own_cwd) as process:
            while not has_ended(process, within=SECONDS_BETWEEN_COPIES):
                yield _read(folder)
            yield _read(folder)


def _read(folder: Path) -> Files:
    """Newest first, so that the metrics are never behind the checkpoint."""
    files = {}
    for path in (*(folder / n for n in (SCORE, LAST, BEST, CONFIG, METRICS)), *folder.glob(EVENTS)):
        with suppress(FileNotFoundError):
            files[path.name] = path.read_bytes()
    return files


def _write(folder: Path, files: Files) -> None:
    for name, content in reversed(files.items()):
        write_atomically(folder / Path(name).name, content)
