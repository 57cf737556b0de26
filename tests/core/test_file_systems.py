"""Working folders that change or vanish, files in use, and file systems with no locks."""

import errno
import os
import sys
from pathlib import Path

import pytest
from helpers.envs import Constant
from helpers.runs import train

import surefoot as sf
from surefoot.core import files
from surefoot.training import run_folder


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
