"""The depot's tutorial and its example."""

import re
import runpy
import shlex
import shutil

import pytest
from helpers import ROOT

from surefoot.cli import main

EXAMPLE = ROOT / "examples/depot"
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/depot.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore:No policy of this run")
@pytest.mark.usefixtures("_one_core")
def test_the_tutorial_quotes_the_example_and_its_commands_work_on_a_short_run(tmp_path, capsys):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    for language, block in BLOCKS:
        if language == "py":
            assert block in (EXAMPLE / "depot.py").read_text("utf-8")
        for program, *words in map(shlex.split, block.splitlines()) if language == "sh" else ():
            if program == "surefoot":
                assert main(words + ["--steps", "300"] * (words[0] == "train")) == 0
                continue
            runpy.run_path(words[0])
            for days in (tmp_path / "validation.csv", tmp_path / "test.csv"):
                days.write_text("".join(days.read_text().splitlines(keepends=True)[:7]))
    assert "The environment runs compiled" in capsys.readouterr().out
    page = (tmp_path / "depot.html").read_text("utf-8")
    assert all(text in page for text in ("2025-01-01", "unmet", "fleet", "rule.py:charge"))
