"""What is saved is the whole run: its hooks, its environment's arguments and its best policies."""

import shlex
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers.envs import Constant
from helpers.runs import Interrupt, Recorder, train, weights

import surefoot as sf
from surefoot.cli import main
from surefoot.training import checkpoints

PPO = sf.PPO(n_steps=20, n_epochs=1)
JOB = {"n_envs": 2, "norm_obs": False, "steps": 400}
EVALUATED = JOB | {"steps": 80, "eval_every": 40, "eval_episodes": 1}
QUIET = {"verbose": False}


class Levels(Constant):
    level = 0.0

    def set_level(self, level):
        self.level = level

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.level * action + self.np_random.random(), *rest


class Curriculum(sf.Hook):
    """As the tutorial's."""

    level = 1.0

    def __init__(self, growth=1.5):
        self.growth = growth

    def on_start(self, event):
        event.call("set_level", self.level)

    def on_rollout(self, event):
        self.level *= self.growth
        event.call("set_level", self.level)


class BeginsInOnStart(sf.Hook):
    """It sets itself up in `on_start`, changes containers in place, and seldom calls."""

    def on_start(self, event):
        self.recent, self.counts = deque(maxlen=3), defaultdict(Counter)
        self.rng = np.random.default_rng(0)
        event.call("set_level", 1.0)

    def on_update(self, event):
        self.recent.append(self.rng.random())
        self.counts[len(self.recent)][event.steps] += 1
        if event.steps % 120 == 0:
            event.call("set_level", sum(self.recent) + self.counts[3].total())


@dataclass(slots=True)
class Slotted(Curriculum):
    level: float = 1.0
    growth: float = 1.5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("hook", [Curriculum, BeginsInOnStart, Slotted])
def test_a_curriculum_resumes_exactly(hook, tmp_path):
    whole = train(Levels, PPO, hooks=hook(), **JOB)
    with pytest.raises(KeyboardInterrupt):
        train(Levels, PPO, hooks=[hook(), Interrupt(200)], out=tmp_path, **JOB)
    with pytest.raises(KeyboardInterrupt):
        sf.resume(tmp_path, env=Levels, hooks=[Interrupt(320), hook()], **QUIET)
    resumed = sf.resume(tmp_path, env=Levels, hooks=hook(), **QUIET)
    np.testing.assert_array_equal(weights(resumed.policy), weights(whole.policy))


def test_a_hook_gets_back_what_had_changed_and_keeps_its_new_settings(tmp_path):
    train(Levels, PPO, hooks=Curriculum(2), out=tmp_path, **JOB | {"steps": 80})
    sf.resume(tmp_path, steps=120, env=Levels, hooks=(hook := Curriculum(10)), **QUIET)
    assert hook.level == 2 * 2 * 10


def test_a_hook_that_could_not_be_saved_whole_says_so(tmp_path):
    hook = Curriculum()
    hook.teacher = object()
    train(Levels, PPO, hooks=hook, out=tmp_path, **JOB | {"steps": 40})
    with pytest.warns(UserWarning, match="not plain data: teacher"):
        sf.resume(tmp_path, steps=80, env=Levels, hooks=hook, **QUIET)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_resume_without_a_hook_that_made_calls_is_refused(is_old, tmp_path):
    train(Levels, PPO, hooks=[Curriculum(2), Recorder()], out=tmp_path, **JOB | {"steps": 80})
    if is_old:
        state = checkpoints.read_checkpoint(tmp_path, None)
        checkpoints.write_checkpoint(tmp_path / "last.safetensors", state._replace(hooks=None))
    with pytest.raises(sf.SettingError, match=r"--hooks.*--drop-hooks"):
        sf.resume(tmp_path, steps=120, env=Levels)
    sf.resume(tmp_path, steps=120, env=Levels, drop_hooks=True, **QUIET)
    sf.resume(tmp_path, steps=160, env=Levels, hooks=(seen := Recorder()), **QUIET)
    assert int(seen.rollouts[0].rewards.max()) == 4


@pytest.mark.filterwarnings("ignore:The episodes of")
def test_a_call_that_cannot_be_repeated_stops_a_resume(tmp_path):
    train(Levels, PPO, hooks=Curriculum(), out=tmp_path, **JOB | {"steps": 40})
    with pytest.raises(sf.EnvError, match="set_level in this run, and that cannot be repeated"):
        sf.resume(tmp_path, steps=80, env=Constant, hooks=Curriculum(), **QUIET)
    assert sf.resume(tmp_path, steps=80, env=Constant, drop_hooks=True, **QUIET).steps == 80


def test_the_printed_command_goes_on_with_the_hooks(caplog):
    Path("my hooks.py").write_text("from test_whole_run import Curriculum, Interrupt")
    command = shlex.split(
        "train test_whole_run:Levels --steps 400 --n-steps 10 --workers 1 --quiet"
    )
    hooks = "my hooks.py:Curriculum(growth=2)"
    assert main([*command, "--hooks", hooks, "--out", "whole"]) == 0
    assert (
        main([*command, "--hooks", f"{hooks}, helpers.runs:Interrupt(300)", "--out", "cut"]) == 130
    )
    printed = caplog.text.partition("Go on with: surefoot")[2].replace("(300)", "(999)")
    assert main(shlex.split(printed)) == 0
    np.testing.assert_array_equal(weights(sf.load("cut")), weights(sf.load("whole")))


def test_a_script_that_is_named_for_its_hook_cannot_overwrite_the_run(tmp_path):
    train(Levels, PPO, hooks=Curriculum(), out=tmp_path, **JOB | {"steps": 40})
    saved, script = (tmp_path / "last.safetensors").read_bytes(), tmp_path / "script.py"
    script.write_text(
        "from test_whole_run import Curriculum, Levels, train\n"
        f"train(Levels, steps=10, out={str(tmp_path)!r}, overwrite=True)"
    )
    with pytest.raises(sf.SurefootError, match=r"script\.py raised FileError"):
        sf.resume(tmp_path, steps=80, env=Levels, hooks=f"{script}:Curriculum")
    assert (tmp_path / "last.safetensors").read_bytes() == saved


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Curriculum", "file.py:Curriculum"),
        ("helpers.runs:Interupt", "Did you mean 'Interrupt'"),
        ("helpers.runs:Interrupt", "missing 1 required"),
        ("helpers.envs:Constant", "instance of a surefoot.Hook"),
        ("no_such_module:Hook", "Cannot import"),
        ("absent.py:Hook", "Cannot read"),
    ],
)
def test_a_hook_that_cannot_be_made_says_why(text, message):
    with pytest.raises(sf.SurefootError, match=message):
        train(Constant, hooks=text)


def constant(length=5):
    return Constant(length)


@pytest.mark.parametrize("env", [Constant, constant, lambda length=5: Constant(length)])
def test_a_class_or_a_function_gets_the_training_kwargs_again(env, tmp_path):
    seen, job = Recorder(), EVALUATED | {"env_kwargs": {"length": 9}, "out": tmp_path}
    train(env, PPO, eval_env=env, hooks=seen, **job)
    sf.resume(tmp_path, steps=120, env=env, eval_env=env, hooks=seen, **QUIET)
    assert [event.evaluation.mean for event in seen.of(sf.EvaluationEvent)] == [9] * 3
    assert set(seen.rollouts[-1].episode_lengths) == {9}
    score = partial(sf.evaluate, sf.load(tmp_path), episodes=1)
    assert score(env).mean == 9
    assert score(env, env_kwargs={"length": 3}).mean == score(partial(env, length=3)).mean == 3
    assert score(lambda: Constant(4)).mean == 4
    assert score(Levels).lengths == [5]
    assert not list(tmp_path.glob("best-*"))


def test_the_config_of_a_run_on_a_class_repeats_its_kwargs(tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    train(Constant, PPO, env_kwargs={"length": 9}, out=first, **EVALUATED)
    command = ["train", "helpers.envs:Constant", "--config", str(first / "config.toml"), "--quiet"]
    assert main([*command, "--out", str(again)]) == 0
    assert checkpoints.read_best(again, None).score.mean_return == 9


def test_a_class_and_its_name_in_a_file_are_one_environment():
    for trained_on, played in (
        (Constant, "helpers.envs:Constant"),
        ("helpers.envs:Constant", Constant),
    ):
        policy = train(trained_on, steps=10, env_kwargs={"length": 9}).policy
        assert sf.evaluate(policy, played, episodes=1).mean == 9


class Goal(Constant):
    def __init__(self, goal=(0, 0), prices=None, pay=lambda: 0):
        total = 0 if prices is None else prices.sum()
        super().__init__(1, reward=(goal == (1, 2)) + total + pay())


@pytest.mark.parametrize("env", [Goal, "test_whole_run:Goal"])
@pytest.mark.parametrize(
    ("kwargs", "reward"), [({"goal": (1, 2)}, 1), ({"goal": (1, 2), "prices": np.ones(3)}, 4)]
)
def test_kwargs_keep_their_types(env, kwargs, reward, tmp_path):
    train(env, PPO, env_kwargs=kwargs, out=tmp_path, **EVALUATED)
    sf.resume(tmp_path, steps=120, env=env, hooks=(seen := Recorder()), **QUIET)
    assert set(seen.rollouts[0].rewards) == {reward}
    assert sf.evaluate(sf.load(tmp_path), env, episodes=1).mean == reward
    assert not list(tmp_path.glob("best-*"))


@pytest.mark.parametrize("env", [Goal, "test_whole_run:Goal"])
def test_kwargs_that_no_file_can_hold_are_asked_for(env, tmp_path):
    pay = {"pay": lambda: 7}
    run = train(env, PPO, env_kwargs=pay | {"goal": (1, 2)}, out=tmp_path, **EVALUATED)
    with pytest.raises(sf.SettingError, match=r"env_kwargs=\{'pay': \.\.\.\}"):
        sf.evaluate(run.policy, env)
    with pytest.raises(sf.SettingError, match="env_kwargs="):
        sf.resume(tmp_path, steps=120, env=env)
    assert sf.evaluate(sf.load(tmp_path), env, env_kwargs=pay, episodes=1).mean == 8
    sf.resume(tmp_path, steps=120, env=env, env_kwargs=pay, hooks=(seen := Recorder()), **QUIET)
    assert set(seen.rollouts[0].rewards) == {8}


def test_a_resume_with_another_class_keeps_the_kwargs(tmp_path):
    train(Constant, PPO, env_kwargs={"length": 4}, out=tmp_path, **JOB | {"steps": 40})
    sf.resume(tmp_path, steps=80, env=Levels, hooks=(seen := Recorder()), **QUIET)
    assert set(seen.rollouts[0].episode_lengths) == {4}


def test_a_run_with_a_long_list_in_its_kwargs_resumes(tmp_path):
    def market(prices):
        return Constant(reward=prices[-1])

    prices = np.linspace(0, 2, 70_000).tolist()
    train(market, PPO, env_kwargs={"prices": prices}, out=tmp_path, **JOB | {"steps": 40})
    sf.resume(tmp_path, steps=80, env=market, hooks=(seen := Recorder()), **QUIET)
    assert set(seen.rollouts[0].rewards) == {2}


@pytest.mark.filterwarnings("ignore:The episodes of")
@pytest.mark.parametrize(
    "change",
    [
        {"env_kwargs": {"reward": 0.5}},
        {"wrappers": "ClipReward(0, 0.5)"},
        {"env": Levels},
        {"eval_env": "test_whole_run:Levels"},
        {},
    ],
)
def test_a_resume_on_another_task_keeps_the_old_best_policy(change, tmp_path, caplog):
    train(Constant, PPO, out=tmp_path, **EVALUATED)
    if not change:
        config = tmp_path / "config.toml"
        config.write_text(config.read_text().replace('max_steps = "none"', "max_steps = 2"))
    old = (tmp_path / "best.safetensors").read_bytes()
    run = sf.resume(tmp_path, steps=120, **{"env": Constant} | change | QUIET)
    assert (tmp_path / "best-until-80.safetensors").read_bytes() == old
    assert "best-until-80.safetensors" in caplog.text
    np.testing.assert_array_equal(weights(sf.load(tmp_path)), weights(run.policy))
