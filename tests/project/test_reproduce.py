"""The scoring of the PPO paper's comparison, and the script that runs it."""

import shutil

import numpy as np
import pytest
import reproduce
from hypothesis import given
from hypothesis import strategies as st
from paper import records, report, scores

from surefoot.compare.grid import make_jobs
from surefoot.config.file import read_config
from surefoot.training.metrics_log import read_metrics


def runs_of(finals):
    return [
        records.Run(env, variant, seed, 10, 1.0, 0.01, [1e9, final])
        for (env, variant), own in finals.items()
        for seed, final in enumerate(own)
    ]


FINALS = {
    ("A", "clip 0.2"): [110, 60],
    ("A", "unclipped"): [-90, 10],
    ("A", "TRPO"): [210, 210],
    ("B", "clip 0.2"): [-20, -20],
    ("B", "unclipped"): [-10, -10],
    ("B", "TRPO"): [-30, -30],
}
RANDOM = {"A": 10, "B": -50}


@pytest.mark.parametrize(
    ("variant", "expected"),
    [("clip 0.2", (0.75, 0.625, 0.875)), ("unclipped", (0.25, 0, 0.5)), ("TRPO", (1.25,) * 3)],
)
def test_scores_worked_out_by_hand(variant, expected):
    assert scores.score(runs_of(FINALS), variant, RANDOM) == pytest.approx(expected)


@given(st.floats(0.01, 100), st.floats(-1000, 1000))
def test_a_tasks_units_do_not_matter(factor, shift):
    moved = {key: factor * np.array(x) + shift for key, x in FINALS.items() if key[0] == "A"}
    random = RANDOM | {"A": factor * RANDOM["A"] + shift}
    expected = scores.score(runs_of(FINALS), "clip 0.2", RANDOM)
    assert scores.score(runs_of(FINALS | moved), "clip 0.2", random) == pytest.approx(expected)


def test_there_is_no_score_without_every_task_and_a_run_that_beats_chance():
    assert scores.score(runs_of(FINALS | {("B", "TRPO"): []}), "TRPO", RANDOM) is None
    assert scores.score(runs_of(FINALS), "TRPO", RANDOM | {"B": 0}) is None


def test_a_random_policy_never_climbs_the_mountain():
    assert records.random_return("MountainCar-v0") == -200


def test_the_file_has_the_papers_grid():
    jobs = make_jobs(read_config(reproduce.TABLE))
    assert len(jobs) == 13 * 7 * 3
    assert {job.label for job in jobs} == {*scores.PUBLISHED, "TRPO", "policy gradient"}
    for job in (job for job in jobs if job.label[-1].isdigit()):
        assert float(job.label.split()[-1]) in [v for k, v in job.table.items() if k != "workers"]


def test_every_seven_runs_complete_a_row_and_the_main_variants_come_first():
    jobs = reproduce.in_order(make_jobs(read_config(reproduce.TABLE)))
    rows = [{(job.label, job.seed) for job in jobs[i : i + 7]} for i in range(0, len(jobs), 7)]
    assert all(len(row) == 1 for row in rows)
    assert set().union(*rows[:18]) == {(name, seed) for name in report.MAIN for seed in range(3)}


def test_the_manual_has_the_tables_of_the_committed_runs():
    jobs, folder = make_jobs(read_config(reproduce.TABLE)), reproduce.TABLE.parent
    envs, variants = reproduce.tasks_and_variants(jobs)
    runs, random = records.read_runs(folder), records.baselines(folder, envs)
    page = (folder.parents[1] / "docs/paper.md").read_text(encoding="utf-8")
    assert sorted(run[:3] for run in runs) == sorted(job[:3] for job in jobs)
    assert f"All {len(jobs)} runs" in page
    assert f"{sum(run.seconds for run in runs) / 3600:.1f} core-hours" in page
    for table in (report.scores_table, report.returns_table):
        assert table(runs, variants, random) in page


def test_results_are_kept_and_not_run_again(tmp_path, capsys):
    config, out, results = (tmp_path / name for name in ("grid.toml", "out", "results"))
    config.write_text('envs = ["CartPole-v1"]\nseeds = 1\nsteps = "8k"\n[variants."clip 0.2"]')
    arguments = [f"--config={config}", f"--out={out}", f"--results={results}"]
    reproduce.main(arguments)
    (run,), (metrics,) = records.read_runs(results), out.glob("*/*/*/metrics.csv")
    assert run.curve[-1] == pytest.approx(read_metrics(metrics)[-1]["mean_return"], rel=1e-4)
    assert "| clip 0.2 | 0.82 | 1.00 |" in " ".join(capsys.readouterr().out.split())

    shutil.rmtree(out)
    reproduce.main(arguments)
    assert not list(out.glob("*/*/*/metrics.csv"))
    assert records.read_runs(results) == [run]
