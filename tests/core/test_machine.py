"""A run keeps to the cores and the memory that its container allows."""

import os

import pytest
import torch
from helpers.runs import train

from surefoot.core import machine
from surefoot.engines.torch import devices


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Makes a host of 64 cores from the lines of /proc/self/cgroup, its mounts and its files."""

    def make(groups, mounts, limits):
        lines = [
            f"36 27 0:32 {root} {tmp_path / folder} rw shared:4 - {kind} cgroup rw"
            for root, folder, kind in mounts
        ]
        for name, text in (limits | {"cgroup": groups, "mountinfo": "\n".join(lines)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    return make


V2 = [("/", "v2", "cgroup2")]
QUOTA_OF_2 = {
    "a container": ("0::/", V2, {"v2/cpu.max": "200000 100000", "v2/memory.max": 5000}),
    "a limit on the job above our group": (
        "0::/job/step:0",
        V2,
        {
            "v2/job/cpu.max": "150000 100000",
            "v2/job/memory.max": 5000,
            "v2/job/step:0/cpu.max": "max 100000",
            "v2/job/step:0/memory.max": 9000,
            "v2/other/memory.max": 1,
        },
    ),
    "version 1, with part of the tree mounted": (
        "4:memory:/docker/a/inner\n3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/",
        [("/docker/a", "cpu", "cgroup"), ("/docker/a", "memory", "cgroup"), *V2],
        {
            "cpu/cpu.cfs_quota_us": 100000,
            "cpu/cpu.cfs_period_us": 50000,
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/inner/memory.limit_in_bytes": 5000,
        },
    ),
}


@pytest.mark.parametrize("name", QUOTA_OF_2)
def test_the_lowest_limit_of_our_control_group_and_those_above_it_applies(name, host):
    host(*QUOTA_OF_2[name])
    assert (machine.usable_cores(), machine.machine_memory()) == (2, 5000)


def test_without_a_quota_every_core_is_used(host):
    assert machine.usable_cores() == 64  # no /proc
    limits = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000, "v2/memory.max": "max"}
    host("1:cpu:/\n0::/", [("/", "cpu", "cgroup"), *V2], limits)
    assert machine.usable_cores() == 64
    assert machine.machine_memory() > 10**8


def test_workers_and_pytorchs_threads_keep_to_a_quota(host, monkeypatch, capsys):
    host("0::/", V2, {"v2/cpu.max": "50000 100000"})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with devices.one_thread():  # which puts the number back
        torch.set_num_threads(2)
        train("CartPole-v1", steps=16, n_envs=2, workers=None, engine="torch", verbose=True)
        assert torch.get_num_threads() == 1
    assert "1 worker," in capsys.readouterr().out
