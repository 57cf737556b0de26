"""Consoles that lack a character, or take no output at all."""

import errno
import io
import sys

import pytest
from helpers.envs import Constant
from helpers.runs import train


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
