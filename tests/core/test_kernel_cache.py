"""A damaged cache, a full disk or a disabled compiler is mended or named."""

import errno
import os
import subprocess
import sys

import numba
import pytest

from surefoot.core import jit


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
