"""Unusual machines: containers, damaged caches, odd consoles and file systems."""

import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest
import torch
from helpers.envs import Constant
from helpers.runs import train

import surefoot as sf
from surefoot.core import files, jit, machine
from surefoot.engines.torch import devices
from surefoot.training import run_folder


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


@pytest.fixture
def fresh_kernel(tmp_path, monkeypatch):
    """Gives a kernel as a new process would have it, with a cache of its own."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "_source_digest", lambda _: "test")

    def make():
        def double(x):
            return 2 * x

        return jit.kernel(double)

    return make


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept_bytes", [0, 40])
def test_a_damaged_cache_file_is_compiled_again_once(suffix, kept_bytes, fresh_kernel, tmp_path):
    fresh_kernel()(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, kept_bytes)
    second, third = fresh_kernel(), fresh_kernel()
    assert (second(2), third(3)) == (4, 6)
    assert [len(kernel.stats.cache_hits) for kernel in (second, third)] == [0, 1]


def test_a_full_cache_disk_costs_a_warning_and_leaves_no_index_to_older_code(
    fresh_kernel, tmp_path, monkeypatch, caplog
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    fresh_kernel()(1)
    next(tmp_path.rglob("*.nbi")).unlink()  # The code for an integer stays, as after an upgrade.
    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._save_data", full)
    assert [fresh_kernel()(1.25) for _ in range(2)] == [2.5, 2.5]
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


def test_a_disabled_compiler_is_named(tmp_path):
    command = [sys.executable, "-m", "surefoot", "train", "CartPole-v1", "--workers", "1"]
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert line.startswith("Error: NUMBA_DISABLE_JIT is set")
    assert not list(tmp_path.iterdir())


class FullDisk(io.StringIO):
    def write(self, text):
        raise OSError(errno.ENOSPC, "No space left")


class ClosedPipe(io.StringIO):
    def flush(self):
        raise BrokenPipeError


def closed():
    with io.StringIO() as stream:
        return stream


@pytest.fixture(params=["lines", "progress bar"])
def _console(request, monkeypatch):
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.setenv(name, str(int(request.param == "progress bar")))


@pytest.mark.usefixtures("_console")
def test_a_console_shows_what_its_encoding_has_and_spells_out_the_rest(monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1251"))
    train(Constant, steps=20, eval_every=10, out="опыт 步", verbose=True)
    shown = console.buffer.getvalue().decode("cp1251")
    assert all(part in shown for part in (" x ", r"опыт \u6b65", "±", "Finished"))


@pytest.mark.usefixtures("_console")
@pytest.mark.parametrize("stream", [FullDisk, ClosedPipe, closed, lambda: None])
def test_a_console_that_takes_nothing_ends_no_run(stream, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream())
    assert train(Constant, steps=20, eval_every=10, verbose=True).steps == 20


def test_a_run_stays_in_its_folder_when_the_environment_changes_the_working_one(tmp_path):
    class Wanderer(Constant):
        def step(self, action):
            os.chdir(tmp_path / "elsewhere")
            return super().step(action)

    (tmp_path / "elsewhere").mkdir()
    assert train(Wanderer, steps=20, out="run").out == tmp_path / "run"
    assert not list((tmp_path / "elsewhere").iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="removes the working folder")
def test_a_working_folder_that_is_gone_is_named(tmp_path):
    tmp_path.rmdir()
    with pytest.raises(sf.FileError, match="working folder is gone"):
        sf.load("run")


def test_a_file_is_replaced_once_its_reader_has_closed_it(tmp_path, monkeypatch):
    def as_on_windows(source, target):
        if sum(waits) < reader_seconds:
            raise PermissionError(errno.EACCES, "Access is denied")
        os.replace(source, target)  # noqa: PTH105

    path, waits, reader_seconds = tmp_path / "file", [], 2
    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr(files.time, "sleep", waits.append)
    files.write_atomically(path, b"first")
    reader_seconds = 100
    with pytest.raises(sf.FileError, match="Close any program"):
        files.write_atomically(path, b"second")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"first"]


@pytest.mark.skipif(sys.platform == "win32", reason="has no flock")
@pytest.mark.parametrize("name", ["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def test_a_file_system_with_no_locks_gets_a_warning(name, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(getattr(errno, name), name)

    (tmp_path / run_folder.LOCK).write_text("1\nanother-node\n")  # left by a job that was killed
    monkeypatch.setattr("fcntl.flock", refuse)
    with pytest.warns(UserWarning, match="has no locks"):
        assert train(Constant, steps=20, out=tmp_path).steps == 20
