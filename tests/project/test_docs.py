"""The manual matches the code."""

import csv
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import settings_page
from helpers import ROOT
from helpers.envs import TAXI

import surefoot as sf
from surefoot.algorithms import ALGORITHMS
from surefoot.cli import app_for, main

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def sections_of(page):
    titles = re.findall(r"^#+ (.*)", text(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_settings_page_is_current():
    assert text("docs/settings.md") == settings_page.page(), "Run docs/settings_page.py."


@pytest.mark.parametrize(("module", "page"), [(sf, "python"), (sf.theory, "trpo")])
def test_every_public_name_is_listed(module, page):
    listed = re.findall(r"`(?:surefoot\.)?(\w+)", text(f"docs/{page}.md"))
    assert set(module.__all__) <= set(listed)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_metric_is_explained(algo):
    page, title = ("ppo", "The policy gradient") if algo == "pg" else (algo, "Metrics")
    explained = text(f"docs/{page}.md").partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    assert set(ALGORITHMS[algo]._report._fields) <= set(re.findall(r"`(\w+)`", explained))


def test_the_functions_and_pages_that_are_named_exist():
    for page in PAGES:
        for function, path in re.findall(r"`(\w+)` in `([\w/]+\.py)`", text(page)):
            assert re.search(rf"(def|class) {function}\b", text(f"src/surefoot/{path}"))
        for link, section in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", text(page)):
            target = page.parent / link if link else page
            assert target.exists()
            assert not section or section in sections_of(target), f"{page.name}: {link}#{section}"


def test_every_command_parses_and_every_make_target_exists():
    manual = "\n".join(map(text, PAGES))
    commands = re.findall(r"^surefoot (.*)", manual, re.MULTILINE)
    assert len(commands) > 20
    for words in (shlex.split(command, comments=True) for command in commands):
        app_for(words).parse_args(words, exit_on_error=False)
    for target in re.findall(r"(?:^|`)make (\w+)", manual, re.MULTILINE):
        assert f"\n{target}:" in text("Makefile")


def test_the_architecture_page_names_real_files_and_has_the_layers_of_the_import_rules():
    page, source = text("docs/architecture.md"), ROOT / "src/surefoot"
    for path in re.findall(r"`([\w/]+\.py)`", page):
        assert (ROOT / path).exists() or any(source.rglob(path)), path
    rows = re.findall(r"^\| (`\w+/`.*?) \|", page, re.MULTILINE)
    layers = tomllib.loads(text("pyproject.toml"))["tool"]["importlinter"]["contracts"][0]["layers"]
    assert [" | ".join(re.findall(r"\w+", row)) for row in rows] == layers[1:]


@pytest.mark.usefixtures("_one_core")
def test_the_examples_run():
    names = {}
    pages = "../README environments compiled-environments mujoco networks memory sb3 python trpo"
    pages += " sets"
    for page in pages.split():
        for example in re.findall(r"```python\n(.*?)```", text(f"docs/{page}.md"), re.DOTALL):
            exec(example.replace("Taxi-v4", TAXI), names)
    assert names["run"].steps < 100_000  # the hook stopped it


@pytest.mark.usefixtures("_one_core")
def test_the_example_with_its_own_network_learns():
    score = runpy.run_path(ROOT / "examples/own_network.py", run_name="__main__")["score"]
    assert score.mean > 300


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.usefixtures("_one_core")
def test_the_tutorial_does_what_it_says(tmp_path, capsys):
    """Blocks that need no shell run in this process, which saves the start of each command."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
    printed = ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text("docs/tutorial.md"), re.DOTALL):
        lines = block.splitlines()
        if language != "sh":
            (tmp_path / block.split()[1]).write_text(block)
        elif all(line.startswith("surefoot ") for line in lines):
            for line in lines:
                assert main(shlex.split(line)[1:]) == 0
        elif block.startswith("python "):
            runpy.run_path(block.removeprefix("python ").strip(), run_name="__main__")
        else:
            printed += subprocess.check_output(["sh", "-ec", block], **options)
    printed += capsys.readouterr().out

    with (tmp_path / "runs/plain/metrics.csv").open() as file:
        *_, last = csv.DictReader(file)
    assert float(last["eval_success_rate"]) == 0
    rates = re.findall(r"^Success rate: ([\d.]+)", printed, re.MULTILINE)
    assert [float(rate) > 0.9 for rate in rates] == [True, True]
    percentages = re.findall(r"^success (\d+)%", printed, re.MULTILINE)
    assert [int(percentage) > 90 for percentage in percentages] == [False, True, True]
    cloned, improved = map(float, re.findall(r"Fuel: ([\d.]+)", printed))
    assert improved < cloned
    assert "The environment runs compiled" in printed
    assert "Docked after" in printed


def test_the_optuna_example_prunes_and_finds_a_working_rate():
    study = runpy.run_path(ROOT / "examples/tune_with_optuna.py")["study"]
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    assert study.best_value > 100
