"""Where compiled classes are kept, and what is left if Numba renames its private names."""

import os
import subprocess
import sys
import time

import numba
import pytest
from helpers.processes import environment

from surefoot.envs.compiled import class_cache


@pytest.fixture
def shared(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def test_the_folder_is_closed_to_others_even_if_it_was_open(shared):
    class_cache.private_folder().chmod(0o777)
    assert class_cache.private_folder().stat().st_mode & 0o777 == 0o700


def test_a_link_in_the_folders_place_is_not_followed(shared):
    folder = class_cache.private_folder()
    folder.rename(shared / "elsewhere")
    folder.symlink_to(shared / "elsewhere")
    assert class_cache.private_folder() is None


def test_classes_go_when_they_are_long_unused_or_too_many(shared, monkeypatch):
    monkeypatch.setattr(class_cache, "MAX_BYTES", 250)
    folder = class_cache.private_folder()
    (folder / "package").mkdir()

    def left_after_using(used, **days_unused):
        for name, days in days_unused.items():
            (folder / "package" / name).write_bytes(bytes(100))
            os.utime(folder / "package" / name, (time.time() - days * 86_400,) * 2)
        class_cache.tidy(folder, used)
        return {file.name for file in (folder / "package").iterdir()}

    assert left_after_using("first", first=40, second=31) == {"first"}
    assert left_after_using("first", third=2, fourth=1) == {"first", "fourth"}


def test_the_readable_files_of_an_earlier_release_are_removed(shared):
    (shared / "compiled_12ab").mkdir()
    for name in ("entry._entry_1_2-98.py311.1.nbc", "epoch.run_3-10.py311.1.nbc"):
        (shared / "compiled_12ab" / name).touch()
    class_cache.remove_readable_classes()
    assert [file.name for file in shared.glob("*/*")] == ["epoch.run_3-10.py311.1.nbc"]


WITHOUT_PRIVATE_NAMES = """
import builtins

DOCUMENTED = {"numba.extending", "numba.core.cgutils", "numba.core.event"}
plain_import = builtins.__import__

def refusing_import(name, scope=None, local_scope=None, names=(), level=0):
    is_ours = (scope or {}).get("__name__", "").startswith("surefoot")
    if is_ours and name.startswith("numba.") and name not in DOCUMENTED:
        if not names or not {f"{name}.{one}" for one in names} <= DOCUMENTED:
            raise ImportError(f"{name} has moved")
    return plain_import(name, scope, local_scope, names, level)

builtins.__import__ = refusing_import
import surefoot as sf
from helpers.compiled_envs import Course

for env, compile_env in ((Course, False), (Course, True), ("CartPole-v1", True)):
    sf.train(env, sf.PPO(n_steps=32), steps=32, n_envs=1, eval_every=0, compile_env=compile_env)
    print("trained")
"""


def test_a_run_goes_on_in_python_if_numbas_private_names_have_moved():
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines().count("trained") == 3
    said = " ".join((done.stdout + done.stderr).split())
    assert said.count(f"runs in Python, because Numba {numba.__version__} lacks") == 2
