import gc
import os

import pytest
import torch
from hypothesis import settings

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Long tests go first, so that no process is left to finish one alone."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


def pytest_collection_finish():
    """Numba makes many objects, and each search for garbage would go through every module."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test's working folder is its `tmp_path`."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _one_core(monkeypatch):
    """A run then has one worker by default, and updates on one thread. That changes no result.

    Two threads wait for each other by spinning, on cores that other tests are using.
    """
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
