"""A user's file imports its own siblings and its own package, whatever else has been loaded."""

import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.runs import Interrupt, Recorder, train, weights

import surefoot as sf

pytestmark = pytest.mark.filterwarnings("ignore:.*Overriding environment")

ENV = """
import gymnasium as gym
from helpers.envs import Constant
{at_the_top}

class Task(Constant):
    def __init__(self):
        {on_making}
        super().__init__(length=1, reward=PAY)

gym.register("ByName-v0", "env:Task")
gym.register("ByClass-v0", Task)
"""
JOB = {"algorithm": sf.PPO(n_steps=10), "n_envs": 2, "steps": 20, "norm_obs": False}


@pytest.fixture(autouse=True)
def working_folder(monkeypatch):
    """What a test imports from it is forgotten afterwards."""
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    for name in list(sys.modules):
        if name.partition(".")[0] in ("env", "params", "pkg", "lib", "rates"):
            del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def source(at_the_top="", on_making=""):
    return ENV.format(at_the_top=at_the_top, on_making=on_making)


def pay_in(env, **settings):
    train(env, **JOB | settings, hooks=(recorder := Recorder()))
    (pay,) = set(recorder.rollouts[0].rewards)
    return pay


@pytest.mark.parametrize(
    ("text", "params", "name"),
    [
        (source("from params import PAY"), "params.py", "Task"),
        (source("from params import PAY"), "params.py", "ByName-v0"),
        (source("from params import PAY"), "params.py", "ByClass-v0"),
        (source(on_making="from params import PAY"), "params.py", "Task"),
        (source("from lib.params import PAY"), "lib/params.py", "Task"),
    ],
    ids=["at the top", "id of a name", "id of a class", "on making", "in a folder"],
)
def test_two_projects_each_get_their_own_module_of_one_name(text, params, name):
    write({"a/env.py": text, f"a/{params}": "PAY = 1", "b/env.py": text, f"b/{params}": "PAY = 2"})
    assert [pay_in(f"{project}/env.py:{name}") for project in "aba"] == [1, 2, 1]


def test_one_worker_trains_on_one_project_and_evaluates_on_another():
    text = source("from params import PAY", on_making="import params; assert params.PAY == PAY")
    write({"a/env.py": text, "a/params.py": "PAY = 1", "b/env.py": text, "b/params.py": "PAY = 2"})
    judged = {"eval_env": "b/env.py:Task", "eval_every": 20, "worker_restarts": 1}
    run = train("a/env.py:Task", **JOB | judged, hooks=(recorder := Recorder()))
    assert set(recorder.rollouts[0].rewards) == {1}
    assert recorder.of(sf.EvaluationEvent)[0].evaluation.mean == 2
    assert [sf.evaluate(run.policy, f"{name}/env.py:Task").mean for name in "ba"] == [2, 1]


def test_the_scripts_own_module_is_left_to_it():
    write({"params.py": "PAY = 1", "b/env.py": source("from params import PAY")})
    write({"b/params.py": "PAY = 2"})
    sys.path.insert(0, str(Path.cwd()))
    own = __import__("params")
    assert pay_in("b/env.py:Task") == 2
    assert __import__("params") is own


@pytest.mark.parametrize(
    ("file", "imports", "others"),
    [
        ("pkg/env.py", "from pkg.params import PAY", {"pkg/__init__.py": ""}),
        ("pkg/env.py", "from pkg.params import PAY", {}),
        ("pkg/env.py", "from .params import PAY", {"pkg/__init__.py": "from pkg.env import Task"}),
        ("pkg/tasks/env.py", "from ..params import PAY", {}),
        ("pkg/env.py", "from rates import PAY", {"pkg/rates.py": "from pkg.params import PAY"}),
    ],
)
@pytest.mark.parametrize("root", ["", "far/away/"])
def test_a_file_imports_from_its_package(file, imports, others, root):
    files = {file: source(imports), "pkg/params.py": "PAY = 3", **others}
    if root and "pkg/rates.py" in files:  # From afar, only this shows where the package begins.
        files["pkg/__init__.py"] = ""
    write({root + name: text for name, text in files.items()})
    assert pay_in(f"{root}{file}:Task") == 3


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_repository_with_the_name_of_its_package_is_not_taken_for_it(is_installed, monkeypatch):
    root = "pkg/src" if is_installed else "pkg"
    write(
        {f"{root}/pkg/__init__.py": "PAY = 3", "pkg/trials/env.py": source("from pkg import PAY")}
    )
    if is_installed:  # as by `pip install -e`
        sys.path.append(str(Path(root).resolve()))
    monkeypatch.chdir("pkg")
    assert pay_in("trials/env.py:Task") == 3


def test_a_file_in_a_package_resumes_in_a_worker():
    write({"src/pkg/__init__.py": "", "src/pkg/params.py": "PAY = 3"})
    write({"src/pkg/env.py": source("from . import params\nfrom pkg.params import PAY")})
    env, job = "src/pkg/env.py:Task", JOB | {"steps": 60}
    with pytest.raises(KeyboardInterrupt):
        train(env, **job, out="run", hooks=Interrupt(20))
    resumed = sf.resume("run", env=env, worker_restarts=1, verbose=False)
    np.testing.assert_array_equal(weights(resumed.policy), weights(train(env, **job).policy))


def test_a_package_with_the_name_of_a_library_is_refused():
    write({"json/env.py": source("from .params import PAY"), "json/params.py": "PAY = 3"})
    with pytest.raises(sf.EnvError, match=r"name of the library json\. Rename that folder"):
        pay_in("json/env.py:Task")
