"""The manual matches the code."""

import re
import runpy
from pathlib import Path

import pytest
import settings_page

import surefoot as sf
from surefoot.algorithms import ALGORITHMS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_the_settings_page_is_current():
    assert text("docs/settings.md") == settings_page.page(), "Run docs/settings_page.py."


@pytest.mark.parametrize(("module", "page"), [(sf, "python"), (sf.theory, "bound")])
def test_every_public_name_is_listed(module, page):
    listed = re.findall(r"`(?:surefoot\.)?(\w+)", text(f"docs/{page}.md"))
    assert set(module.__all__) <= set(listed)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_metric_is_explained(algo):
    explained = text(f"docs/{'policy-gradient' if algo == 'pg' else algo}.md").split("## Metrics")[
        1
    ]
    assert set(ALGORITHMS[algo]._report._fields) <= set(re.findall(r"`(\w+)`", explained))


def test_the_functions_and_pages_that_are_named_exist():
    for page in PAGES:
        for function, path in re.findall(r"`(\w+)` in `([\w/]+\.py)`", text(page)):
            assert f"def {function}(" in text(f"src/surefoot/{path}")
        for link in re.findall(r"\]\((?!https)([^)#]+)", text(page)):
            assert (page.parent / link).exists()


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for page in ("environments", "networks", "sb3", "python", "bound"):
        for example in re.findall(r"```python\n(.*?)```", text(f"docs/{page}.md"), re.DOTALL):
            exec(example, names)
    assert names["run"].steps < 100_000  # the hook stopped it


@pytest.mark.parametrize("name", ["own_environment", "own_network"])
def test_an_example_learns_its_task(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    score = runpy.run_path(ROOT / f"examples/{name}.py", run_name="__main__")["score"]
    assert score.mean > {"own_environment": -6, "own_network": 300}[name]


def test_the_optuna_example_prunes_and_finds_a_working_rate():
    study = runpy.run_path(ROOT / "examples/tune_with_optuna.py")["study"]
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    assert study.best_value > 100
