"""MuJoCo in a `CompiledEnv`: the same data as in Python, each copy's own model, an exact resume."""

import copy
import gc
import pickle
import sys
from contextlib import ExitStack
from functools import partial

import mujoco
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Dict
from helpers import robots
from helpers.compiled_envs import copies_of
from helpers.robots import SHARED_MODEL, Pogo
from helpers.runs import NARROW, Recorder, train, weights

import surefoot as sf
from surefoot.envs.compiled import selection
from surefoot.envs.compiled.comparison import Comparison
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.envs.factory import make_factory
from surefoot.rollout import audit
from surefoot.spaces.actions import ActionLayout

HOME = np.array([0.1])
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (200, 1)).astype(np.float32)
run = partial(train, Pogo, sf.PPO(n_steps=30, n_epochs=1), network=NARROW, n_envs=3, steps=600)


class Stop(sf.Hook):
    def on_update(self, event):
        if 300 <= event.steps < 390:
            event.stop()


class Stiffen(sf.Hook):
    def on_update(self, event):
        if event.steps < 200:
            event.call("set_damping", 0.01 * event.steps, evaluation=True)


def test_compiled_code_gives_the_bits_of_the_python_form():
    env, copies = Pogo(), copies_of(Pogo())
    copies.seed(0, 0)
    np.testing.assert_array_equal(copies.reset(0), env.reset(seed=0)[0])
    contacts = 0
    for action in ACTIONS:
        compiled, expected = copies.step(0, action), env.step(action)[:4]
        np.testing.assert_equal(compiled, expected)
        contacts += env.d.ncon
        if any(expected[2:]):
            np.testing.assert_array_equal(copies.reset(0), env.reset()[0])
    assert contacts > 100


def test_a_saved_copy_goes_on_with_its_model_its_sensors_and_its_contacts():
    first, second = copies_of(Pogo()), copies_of(Pogo())
    first.seed(0, 0)
    first.reset(0)
    for action in ACTIONS[:5]:
        first.step(0, action)
    assert first.envs[0].d.ncon
    assert second.load(0, first.save().of(0))
    for action in ACTIONS[5:20]:
        np.testing.assert_equal(second.step(0, action), first.step(0, action))


def test_a_state_is_not_loaded_into_another_model_or_if_it_is_damaged():
    other, saved = Pogo(), copies_of(Pogo()).state_of(0)
    other.m.dof_armature[6] *= 2
    assert not copies_of(other).load(0, saved)
    assert not copies_of(Pogo()).load(0, saved[:-9] + b"\x07" + saved[-8:])


def test_a_run_is_the_same_in_python_with_a_shared_model_and_after_a_resume(tmp_path):
    def results(**settings):
        recorder, kwargs = Recorder(), {"counts_steps": False} | settings.pop("env_kwargs", {})
        done = run(
            eval_every=300,
            eval_episodes=3,
            hooks=[recorder, Stiffen()],
            env_kwargs=kwargs,
            **settings,
        )
        returns = [event.evaluation.returns for event in recorder.of(sf.EvaluationEvent)]
        dampings = recorder.rollouts[-1].observations[:, -1]
        assert dampings.min() == dampings.max() > 1
        return weights(done.policy).tobytes(), returns

    expected, masses = results(), SHARED_MODEL.body_mass.copy()
    assert results(compile_env=False, env_kwargs={"shared": True}) == expected
    assert results(workers=2, env_kwargs={"shared": True}) == expected
    np.testing.assert_array_equal(SHARED_MODEL.body_mass, masses)

    kwargs = {"counts_steps": False}
    assert run(out=tmp_path, hooks=[Stiffen(), Stop()], env_kwargs=kwargs).steps < 600
    resumed = sf.resume(tmp_path, env=Pogo, hooks=[Stiffen(), Stop()], verbose=False)
    assert weights(resumed.policy).tobytes() == expected[0]


def test_a_seeded_episode_starts_from_the_first_model_and_data():
    copies = copies_of(Pogo(counts_steps=False))
    copies.seed(0, 0)
    first = copies.fingerprint(0)
    copies.reset(0)
    started = copies.fingerprint(0)
    copies.step(0, [1.0])
    copies.seed_generator(0, 0)
    copies.reset(0)
    assert copies.fingerprint(0) == started != first  # So evaluation plays them side by side.
    copies.seed(0, 0)
    assert copies.fingerprint(0) == first


def test_each_copy_has_the_model_that_it_made_and_changes_no_other():
    def make(stretch):
        env = Pogo()
        env.m.mesh_vert[5] *= stretch
        return env

    with ExitStack() as stack:
        first, second = (make_factory(make, {"stretch": x}).open(stack) for x in (2, 1))
    first.reset(seed=0)
    first.m.bvh_aabb[:] = 0
    np.testing.assert_array_equal(first.m.mesh_vert[5], 2 * SHARED_MODEL.mesh_vert[5])
    assert pickle.dumps(copy.copy(second.m)) == pickle.dumps(SHARED_MODEL)

    vertices = second.m.mesh_vert[1:]
    del first, second, stack
    gc.collect()
    np.testing.assert_array_equal(vertices, SHARED_MODEL.mesh_vert[1:])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's list of mappings")
def test_copies_take_no_memory_for_their_meshes():
    spec = mujoco.MjSpec.from_string(robots.XML)
    spec.add_mesh(name="moon").make_supersphere(resolution=100, e=1, n=1)
    model = spec.compile()

    def make():
        env = Pogo()
        env.m, env.d = model, mujoco.MjData(model)
        return env

    def mapping_of(array):
        for mapping in psutil.Process().memory_maps(grouped=False):
            start, end = (int(address, 16) for address in mapping.addr.split("-"))
            if start <= array.ctypes.data < end:
                return mapping

    with ExitStack() as stack:
        first, second = (make_factory(make, {}).open(stack) for _ in range(2))
    first.reset(seed=0)  # which calls mj_setConst
    boxes, vertices = mapping_of(first.m.bvh_aabb), mapping_of(second.m.mesh_vert)
    assert boxes.path == vertices.path
    assert boxes.size > 0.95 * model.nbuffer
    assert 0 < boxes.anonymous < 0.05 * model.nbuffer  # the pages of its own


def test_a_copy_that_keeps_a_part_of_its_model_keeps_that_model_and_may_not_share_it():
    def make():
        env = Pogo(shared=True)
        env.parts = [{"masses": env.m.body_mass[1:]}]
        return env

    with ExitStack() as stack:
        envs = [make_factory(make, {}).open(stack) for _ in range(2)]
    with pytest.raises(sf.EnvError, match=r"share self\.m, .* Make a new one"):
        copies_of(*envs)
    with pytest.raises(sf.EnvError, match=r"share self\.m, .* Make a new one"):
        train(make, compile_env=False)


class Slider(sf.CompiledEnv):
    """It has its model only through its data, and its spaces and observations are nested."""

    observation_space = Dict(sensed=Box(-9, 9, (1,)), hidden=Box(-9, 9, (1,)))
    action_space = Box(-1, 1, (1,))

    def __init__(self):
        super().__init__()
        self.data = mujoco.MjData(SHARED_MODEL)

    def start(self, rng):
        self.data.model.body_mass[1] = rng.uniform(4.5, 7.5)
        mujoco.mj_setConst(self.data.model, self.data)
        mujoco.mj_resetData(self.data.model, self.data)

    def advance(self, action, rng):
        self.data.ctrl[:] = HOME + 0.5 * action
        mujoco.mj_step(self.data.model, self.data, 4)
        return self.data.sensor("speed").data[0], self.data.qpos[2] < 0.15

    def observe(self):
        return {"sensed": self.data.qpos[7:], "hidden": self.data.model.body_mass[1]}


def test_a_model_that_only_a_data_holds_is_each_copys_own_and_is_saved():
    with ExitStack() as stack:
        envs = [make_factory(Slider, {}).open(stack) for _ in range(2)]
    copies = copies_of(*envs)
    both_forms = Comparison(copies, ActionLayout(Slider.action_space, rescale=True), lambda _: 0.0)
    both_forms.reset(0)
    both_forms.step(0, ACTIONS[0])
    mass = envs[0].data.model.body_mass[1]
    assert mass > envs[1].data.model.body_mass[1] == SHARED_MODEL.body_mass[1]
    assert copies.load(1, copies.state_of(0))
    assert envs[1].data.model.body_mass[1] == mass
    assert copies.simulators[0].original("data.model.body_mass")[1] == SHARED_MODEL.body_mass[1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (robots.BAD_ID, r"(?s)mj_jacSite\(m, d, jacobian.*site of mj_jacSite is not the id"),
        (robots.BAD_NAME, r"(?s)failed at step 50.*KeyError.*sped"),
        (robots.BAD_SIZE, r"(?s)failed at step 50.*mj_jacSite\(m, d, jacobian.*TypeError"),
        (robots.FATAL_ERROR, r"(?s)failed at step 50.*mj_step\(m, d.*FatalError.*integrator"),
    ],
)
def test_a_fault_is_an_error_with_its_line_in_the_trial_and_in_the_run(fault, message, monkeypatch):
    with pytest.raises(sf.EnvError, match=message):
        run(env_kwargs={"fault": fault})
    monkeypatch.setattr(selection, "TRIAL_STEPS", 60)
    with pytest.raises(sf.EnvError, match=message.replace("failed at step 50", "in a trial")):
        run(env_kwargs={"fault": fault})


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda env: env.d.qfrc_applied.fill(1.0), r"self\.d\.qfrc_applied\[0\] is 0\.0"),
        (lambda env: env.m.jnt_margin.fill(1.0), r"self\.m\.jnt_margin\[0\] is 0\.0"),
        (lambda env: setattr(env.m.opt, "iterations", 7), r"self\.m\.opt\.iterations is 100"),
    ],
)
def test_the_audit_sees_a_difference_that_is_only_in_mujoco(change, name, monkeypatch):
    advance = Pogo.advance

    def changed_advance(env, action, rng):
        result = advance(env, action, rng)
        change(env)
        return result

    class Edit(sf.Hook):
        def on_update(self, event):
            monkeypatch.setattr(Pogo, "advance", changed_advance)

    monkeypatch.setattr(audit, "HEAD_START", 1e9)
    with pytest.raises(sf.EnvError, match=f"after advance, {name} when compiled"):
        run(hooks=Edit())


def test_the_audit_sees_a_difference_late_in_a_rollout(monkeypatch):
    advance = Pogo.advance

    def pushed_late(env, action, rng):
        if 10 <= env.lifetime % 30 < 29:  # Each copy takes 30 steps in a rollout.
            env.d.qfrc_applied[0] = 1.0
        return advance(env, action, rng)

    class Edit(sf.Hook):
        def on_update(self, event):
            monkeypatch.setattr(Pogo, "advance", pushed_late)

    monkeypatch.setattr(audit, "HEAD_START", 1e9)
    with pytest.raises(audit.AuditError, match="after advance"):
        run(hooks=Edit(), norm_obs=False)


def test_a_callback_makes_it_run_in_python():
    env = Pogo()
    mujoco.set_mjcb_control(lambda model, data: None)
    try:
        with pytest.raises(selection.NotCompiled, match="mjcb_control is set"):
            EnvCopies([selection.source_of(env)])
    finally:
        mujoco.set_mjcb_control(None)
