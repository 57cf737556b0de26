"""The code keeps the shape that docs/architecture.md describes."""

import ast
import inspect
import re
import sys
from collections import Counter
from pathlib import Path

import grimp
from helpers import ROOT
from helpers.runs import train

import surefoot as sf
from surefoot.config.run import RunSettings
from surefoot.core import jit
from surefoot.core.settings import declarations, passed

SOURCE = Path(sf.__file__).parent
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def test_one_ppo_update_passes_through_the_files_that_are_listed():
    files = set()

    def note(frame, event, _):
        path = Path(frame.f_code.co_filename)
        if event == "call" and path.is_relative_to(SOURCE):
            files.add(path.relative_to(SOURCE).as_posix())

    class Tracer(sf.Hook):
        def on_rollout(self, event):
            if event.steps == event.total_steps:  # The kernels are loaded by now.
                sys.setprofile(note)

        def on_update(self, event):
            sys.setprofile(None)

    try:
        train("Pendulum-v1", sf.PPO(n_steps=16), steps=500, hooks=Tracer())
    finally:
        sys.setprofile(None)
    section = PAGE.partition("## One PPO update")[2].partition("\n## ")[0]
    listed = set(re.findall(r"`(\w+/[\w/]+\.py)`", section.partition("\nThe settings")[0]))
    around = {"training/loop.py", "training/signals.py", "training/hooks.py", "policy/policy.py"}
    around |= {"training/hook_states.py"}
    around |= {"training/timing.py", "rollout/buffer.py", "maths/horizon.py"}  # choose γ and λ
    kernels = {f"engines/compiled/{name}.py" for name in ("forward", "epoch", "loss")}
    assert files - around - kernels - {"policy/acting.py"} == listed
    assert len(listed) <= 15


def test_the_pages_new_algorithm_learns():
    names = {}
    exec(PAGE.partition("### An algorithm")[2].split("```")[1].removeprefix("py"), names)
    policy = train("CartPole-v1", names["SelfImitation"](), steps=20_000).policy
    assert sf.evaluate(policy, episodes=5).mean > 100


def test_a_kernels_cache_key_covers_every_file_that_it_imports():
    graph = grimp.build_graph("surefoot", cache_dir=None)
    for path in SOURCE.rglob("*.py"):  # grimp parses whole files, and the key only their imports.
        imported = graph.find_upstream_modules(module_name(path)) | {module_name(path)}
        assert imported == set(map(module_name, jit.imported_files(path))), path


def test_no_two_classes_share_a_name():
    modules = (ast.parse(source(path)) for path in SOURCE.rglob("*.py"))
    nodes = (node for module in modules for node in module.body)
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert {name for name in counts if counts[name] > 1} == {"PPO", "TRPO"}  # ours, and SB3's


def test_train_and_resume_take_the_settings_that_are_declared_for_them():
    declared = declarations(RunSettings)
    resumable = {name for name in declared if declared[name].resume_help}
    resumable.add("opponents")  # They cannot change, but no file holds their code.
    for function, names in ((sf.train, set(declared)), (sf.resume, resumable)):
        parameters = inspect.signature(function).parameters
        assert names == declared.keys() & parameters.keys()
        defaults = {name: parameters[name].default for name in names}
        kept_by_a_resume = {"wrappers": None, "opponents": None}
        assert passed(RunSettings, defaults) in ({}, kept_by_a_resume)


def source(path):
    return path.read_text(encoding="utf-8")


def module_name(path):
    return ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
