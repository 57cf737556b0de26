"""`surefoot compare`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from surefoot.cli.flags import COMMON, setting_parameters, with_flags
from surefoot.compare import grid, results, schedule
from surefoot.compare.job import run_here, run_on_ray
from surefoot.config.file import read_config
from surefoot.core.errors import EnvError
from surefoot.core.files import as_path
from surefoot.core.machine import usable_cores
from surefoot.core.settings import without_none
from surefoot.core.validators import whole
from surefoot.report.output import say
from surefoot.training import run_folder
from surefoot.training.signals import SignalHandler
from surefoot.workers import cluster

Value = Annotated[str | None, Parameter(group=COMMON, metavar="VALUE")]


@with_flags([flag for flag in setting_parameters() if flag.name != "seed"])
def compare(
    *envs: Annotated[str, Parameter(show=True)],
    algo: Value = None,
    vary: Annotated[list[str] | None, Parameter(group=COMMON, metavar="NAME=A,B")] = None,
    seeds: Value = None,
    episodes: Value = None,
    config: Value = None,
    out: Value = "runs/compare",
    jobs: Value = None,
    ray: Value = None,
    network: Value = None,
    **flags: Any,
) -> None:
    """Run a grid of algorithms or settings over several seeds, and give a table and a plot.

    Repeat the command to go on: it skips finished runs and resumes broken ones.

    Each run has one worker and no evaluation, unless you say otherwise.

    Args:
        envs: Gymnasium ids, or classes in files, as in arm.py:Arm.
        algo: The algorithms, such as ppo,trpo. [default: ppo]
        vary: A setting and its values, such as gamma=0.9,0.99. Repeat it for a larger grid.
        seeds: A count, a list such as 3,5,8, or a range such as 10-14. [default: 3]
        episodes: Fresh episodes on which each final policy is scored. [default: 20]
        config: A TOML file with envs, seeds, settings, a [grid] and [variants.NAME].
        out: The folder for the runs and the results.
        jobs: How many runs go at once. [default: one for each core]
        ray: Spread the runs over the Ray cluster at this address.
        network: mlp, cnn, recurrent or auto. [default: auto]
    """
    table = {} if config is None else read_config(as_path("--config", config))
    typed = without_none(envs=list(envs) or None, seeds=seeds, episodes=episodes, network=network)
    typed |= without_none(**flags)
    texts = [] if algo is None else [f"algo={algo}"]
    axes = dict(map(grid.varied, texts + (vary or [])))
    if isinstance(in_file := table.get("grid", {}), dict):
        kept = {k: v for k, v in in_file.items() if k.replace("-", "_") not in typed}
        typed["grid"] = kept | axes
    everything, folder = grid.make_jobs(table | typed), as_path("--out", out)
    at_once = None if jobs is None else whole(1, 10_000).read("jobs", jobs)

    with SignalHandler().handled(), ExitStack() as stack:
        runner: schedule.Runner = run_here
        cores = usable_cores()
        if ray is not None:
            module = stack.enter_context(cluster.connected(ray))
            runner, cores = partial(run_on_ray, module), max(1, cluster.cores_of(module))
        stack.enter_context(run_folder.locked(folder))
        schedule.check_same(everything, folder)
        left = [job for job in everything if schedule.score_of(job, folder) is None]
        say(f"{len(everything):,} runs in {folder}, of which {len(left):,} are still to do")
        try:
            schedule.run_all(left, folder, runner, at_once or cores, say)
        except (KeyboardInterrupt, SystemExit):
            say("The runs are saved. Repeat the command to go on.")
            raise
        _report(everything, folder)


def _report(jobs: list[grid.Job], folder: Path) -> None:
    say(f"\n{results.write_results(jobs, folder)}")
    say(f"{results.MARKDOWN}, {results.CSV} and {results.PLOT} are in {folder}")
    if failed := sum(schedule.score_of(job, folder) is None for job in jobs):
        raise EnvError(
            f"{failed} of {len(jobs)} runs failed, and each has its {schedule.ERROR}. Repeat the "
            "command to try them again."
        )
