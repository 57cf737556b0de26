"""A twin gives its task's infos and takes a hook's calls, as the real task does."""

from functools import partial

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from helpers.compiled_envs import copies_of
from helpers.envs import HAS_TWINS
from helpers.runs import Interrupt, Recorder, train

import surefoot as sf
from surefoot.envs.calls import call_env, make_call
from surefoot.envs.compiled import selection
from surefoot.envs.compiled.comparison import Comparison, Difference
from surefoot.envs.compiled.twins import mujoco_tasks
from surefoot.envs.infos import numbers_in
from surefoot.spaces.actions import ActionLayout

pytestmark = pytest.mark.skipif(not HAS_TWINS, reason="the twins follow Gymnasium 1.4")

SET, GET = "set_wrapper_attr", "get_wrapper_attr"


class Tunable(gym.Wrapper):
    def load(self, kilograms, gravity):
        model = self.unwrapped.model
        model.body_mass[-1] += kilograms
        model.opt.gravity[2] = gravity
        mujoco.mj_setConst(model, mujoco.MjData(model))

    def shove(self):
        task = self.unwrapped
        shift = self.np_random.uniform(0, 0.02, task.model.nq)
        task.set_state(task.data.qpos + shift, task.data.qvel + 0.1)
        return task.state_vector()

    def draw_load(self):
        self.unwrapped.model.body_mass[1] += self.np_random.uniform(0, 1)

    def set_timestep(self, seconds):
        self.unwrapped.model.opt.timestep = seconds

    def restart(self):
        self.reset()

    def pay_double(self):
        self.unwrapped._get_rew = lambda *_: (2.0, {})


def tunable(task):
    return Tunable(gym.make(task))


ON_A_BODY = [("load", 3.0, -5.0), ("shove",), ("set_timestep", 0.001), ("get_body_com", "torso")]
CALLS = {
    "CartPole-v1": [(SET, "gravity", 3.0), (SET, "state", np.full(4, 0.01)), (GET, "state")],
    "Pendulum-v1": [(SET, "g", 2.0), (SET, "_max_episode_steps", 13), (GET, "_elapsed_steps")],
    "Acrobot-v1": [(SET, "torque_noise_max", 0.5), (GET, "state")],
    "MountainCarContinuous-v0": [(SET, "power", 0.01), (GET, "state")],
    "Hopper-v5": [(SET, "_ctrl_cost_weight", 0.5), (SET, "frame_skip", 2), *ON_A_BODY],
    "Ant-v5": [(SET, "_healthy_reward", 3.0), *ON_A_BODY],
    "Humanoid-v5": ON_A_BODY,
}


@pytest.mark.parametrize("task", CALLS)
def test_a_twin_goes_on_after_a_call_as_the_real_task_does(task):
    real, twin = tunable(task), copies_of(tunable(task))
    real.action_space.seed(0)
    real.reset(seed=0)
    twin.seed(0, 0)
    twin.reset(0)
    for name, *arguments in [*CALLS[task], (GET, "render_mode")]:
        for _ in range(6):
            action = real.action_space.sample()
            expected, reward, *ends, info = real.step(action)
            found = twin.step_with_info(0, action)
            np.testing.assert_allclose(found[0], expected, rtol=1e-6, atol=1e-7)
            assert found[1:4] == (pytest.approx(reward, rel=1e-6, abs=1e-6), *ends)
            assert found[4] == pytest.approx(numbers_in(info, ("*",)), rel=1e-6, abs=1e-9)
            if any(ends):
                real.reset()
                twin.reset(0)
        call = make_call(name, arguments, {}, evaluation=False)
        assert twin.call(call)[0] == pytest.approx(call_env(real, call))


@pytest.mark.parametrize(
    ("task", "call", "reason"),
    [
        ("Hopper-v5", ("pay_double",), "its _get_rew has been replaced"),
        ("Hopper-v5", ("restart",), "stepped or reset"),
        ("Hopper-v5", (SET, "_reset_noise_scale", np.ones(6)), "cannot take one of its values"),
        ("CartPole-v1", (SET, "state", [0.0]), "cannot take its state"),
    ],
)
def test_a_call_that_the_twin_cannot_follow_is_refused(task, call, reason):
    twin = copies_of(env := tunable(task))
    twin.seed(0, 0)
    twin.reset(0)
    twin.step(0, env.action_space.sample())
    with pytest.raises(sf.EnvError, match=f"{reason}.*compile_env=False"):
        twin.call(make_call(call[0], call[1:], {}, evaluation=False))


def test_a_call_that_changes_the_observations_size_stops_the_next_step():
    twin = copies_of(env := tunable("Hopper-v5"))
    twin.call(make_call(SET, ["_exclude_current_positions_from_observation", False], {}, False))
    with pytest.raises(Exception, match="observation"):
        twin.step(0, env.action_space.sample())


def test_a_calls_result_is_a_copy():
    twin = copies_of(env := tunable("Hopper-v5"))
    twin.call(make_call(GET, ["init_qpos"], {}, evaluation=False))[0][:] = 9
    assert env.unwrapped.init_qpos.max() < 2


class Curriculum(sf.Hook):
    def on_update(self, event):
        if event.steps == 60:
            event.call("load", 1.0, -7.0, evaluation=True)
        if event.steps == 120:
            event.call(SET, "_forward_reward_weight", 3.0)


def figures_of(seen):
    return seen.of(sf.RolloutEvent)[-1].info, seen.of(sf.EvaluationEvent)[-1].evaluation.info


@pytest.mark.filterwarnings("error:The episodes of")
@pytest.mark.parametrize("task", ["Hopper-v5", "Ant-v5"])
def test_a_run_with_infos_and_calls_is_the_real_tasks_and_resumes_exactly(task, tmp_path, capsys):
    def env():
        return Tunable(gym.make(task, max_episode_steps=40))

    job = {"steps": 240, "n_envs": 2, "norm_obs": False, "eval_every": 120, "eval_episodes": 2}
    # Ant's rewards differ in their last bits, which learning would blow up.
    run = partial(train, env, sf.PPO(n_steps=30, n_epochs=1, learning_rate=0), info_keys="*", **job)
    twin, real, resumed = Recorder(), Recorder(), Recorder()
    run(hooks=[Curriculum(), twin], verbose=True)
    assert "runs as a compiled twin" in capsys.readouterr().out
    run(hooks=[Curriculum(), real], compile_env=False)
    for own, expected in zip(figures_of(twin), figures_of(real), strict=True):
        assert own == pytest.approx(expected, rel=1e-6, abs=1e-6)
    last = twin.rollouts[-1].infos
    np.testing.assert_array_equal(last["reward_forward"], 3 * last["x_velocity"])

    with pytest.raises(KeyboardInterrupt):
        run(hooks=[Curriculum(), Interrupt(240)], out=tmp_path)
    sf.resume(tmp_path, env=env, hooks=[Curriculum(), resumed], workers=2, verbose=False)
    np.testing.assert_array_equal(resumed.rollouts[-1].observations, twin.rollouts[-1].observations)
    assert figures_of(resumed) == figures_of(twin)


class DrawLoads(sf.Hook):
    def on_update(self, event):
        event.call("draw_load")
        MASSES[event.steps] = [model.body_mass[1] for model in event.call(GET, "model")]


MASSES = {}


def test_a_call_draws_the_same_numbers_when_a_resume_repeats_it(tmp_path):
    env = partial(tunable, "Hopper-v5")
    run = partial(train, env, sf.PPO(n_steps=30, n_epochs=1), steps=240, n_envs=2, norm_obs=False)
    run(hooks=[DrawLoads()])
    expected = MASSES.pop(240)
    gains = np.diff([MASSES[60], MASSES[120], MASSES[180]], axis=0)
    assert len(np.unique(gains.round(9))) == 4

    with pytest.raises(KeyboardInterrupt):
        run(hooks=[Interrupt(180), DrawLoads()], out=tmp_path)
    sf.resume(tmp_path, env=env, hooks=[DrawLoads()], verbose=False)
    assert MASSES[240] == expected


KEPT = []


class Kept(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        KEPT.append(self)


def test_a_wrapper_that_keeps_its_environment_makes_it_run_in_python(capsys):
    wrappers = [f"{__name__}:Kept"]
    train("Hopper-v5", sf.PPO(n_steps=8), steps=8, n_envs=1, wrappers=wrappers, verbose=True)
    assert "in Python, because its factory keeps" in capsys.readouterr().out


def test_a_state_from_before_the_bodies_places_were_saved_gives_the_same_steps():
    env = gym.make("Ant-v5")
    first, second = copies_of(env), copies_of(gym.make("Ant-v5"))
    first.seed(0, 0)
    first.reset(0)
    for _ in range(20):
        first.step(0, env.action_space.sample())
    assert second.load(0, first.state_of(0)[: -2 * env.unwrapped.data.xpos.nbytes])
    both_forms = Comparison(second, ActionLayout(env.action_space, rescale=True), lambda _: 0.0)
    saved, action = second.state_of(0), env.action_space.sample()
    both_forms.step(0, action)
    second.load(0, saved)
    np.testing.assert_equal(second.step(0, action), first.step(0, action))


def test_the_trial_and_the_audit_catch_a_wrong_info(monkeypatch, capsys):
    real_class = type(gym.make("Hopper-v5").unwrapped)
    step = real_class.step

    def with_another_info(self, action):
        *result, info = step(self, action)
        return *result, info | {"x_velocity": 9.0}

    monkeypatch.setattr(selection, "twin_of", mujoco_tasks.Hopper)  # which does not check the code
    monkeypatch.setattr(real_class, "step", with_another_info)
    train("Hopper-v5", sf.PPO(n_steps=8), steps=8, n_envs=1, info_keys="x_*", verbose=True)
    assert "gave another info['x_velocity']" in capsys.readouterr().out

    twin = copies_of(env := gym.make("Hopper-v5"))
    both_forms = Comparison(twin, ActionLayout(env.action_space, rescale=True), lambda _: 0.0)
    both_forms.reset(0)
    with pytest.raises(Difference, match=r"info\['x_velocity'\] is .* and 9.0 in Python"):
        both_forms.step(0, env.action_space.sample())
