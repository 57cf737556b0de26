"""A twin gives the data of Gymnasium's own task, and is used only where it is that task."""

import ast
import inspect
from functools import partial
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv, pendulum
from gymnasium.envs.mujoco import MujocoEnv, walker2d_v5
from helpers.envs import HAS_TWINS
from helpers.runs import Recorder, train, weights

import surefoot as sf
from surefoot.envs.compiled import selection
from surefoot.envs.compiled.comparison import Comparison
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.envs.compiled.twins import classic, lookup
from surefoot.envs.infos import numbers_in
from surefoot.spaces.actions import ActionLayout

pytestmark = pytest.mark.skipif(not HAS_TWINS, reason="the twins follow Gymnasium 1.4")

CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
LEGGED = ["Walker2d", "Hopper", "HalfCheetah", "Swimmer", "Ant", "Humanoid", "HumanoidStandup"]
ARMS_AND_POLES = ["InvertedPendulum", "InvertedDoublePendulum", "Reacher", "Pusher"]
TASKS = CLASSIC + [f"{name}-v5" for name in LEGGED + ARMS_AND_POLES]

# Ranges so narrow that each one decides some steps.
RANGES = {
    "healthy_z_range": {"Ant-v5": (0.4, 0.8), None: (1.1, 1.42)},
    "healthy_angle_range": {None: (-0.2, 0.002)},
    "healthy_state_range": {None: (-4.0, 3.0)},
    "contact_force_range": {None: (-3.0, 20.0)},
    "contact_cost_range": {None: (0.001, 0.02)},
    "impact_cost_range": {None: (0.01, 0.1)},
}


def random_arguments(task, rng, *, flip):
    """Another value for every keyword argument that is not about drawing or the model's file."""
    arguments = {}
    for name, parameter in inspect.signature(type(gym.make(task).unwrapped)).parameters.items():
        if name in ("xml_file", "default_camera_config", "render_mode", "kwargs"):
            continue
        if name in RANGES:
            arguments[name] = list(RANGES[name].get(task, RANGES[name][None]))
        elif isinstance(parameter.default, bool):
            arguments[name] = parameter.default != flip
        elif name in ("frame_skip", "main_body"):
            arguments[name] = int(rng.integers(2, 7))
        else:
            arguments[name] = (parameter.default or 0.01) * rng.uniform(0.5, 2)
    return arguments


def compare(env, steps, seed, act=None):
    """Step both with the same actions. Returns how many episodes terminated."""
    twin, terminations = EnvCopies([selection.source_of(env)]), 0
    env.action_space.seed(seed)
    twin.seed(0, seed)
    expected, observation = env.reset(seed=seed)[0], twin.reset(0)
    # Only the reset of Acrobot takes a sine in float32, which NumPy may round another way.
    tolerance = 1e-7 if env.spec.id == "Acrobot-v1" else 0
    for _ in range(steps):
        assert np.abs(observation - expected).max() <= tolerance
        action = act(expected) if act else env.action_space.sample()
        expected, expected_reward, *expected_ends, expected_info = env.step(action)
        observation, reward, *ends, info = twin.step_with_info(0, action)
        assert info == pytest.approx(numbers_in(expected_info, ("*",)), rel=1e-6, abs=1e-9)
        assert reward == pytest.approx(expected_reward, rel=1e-6, abs=1e-6)
        assert ends == expected_ends
        if any(ends):
            assert np.abs(observation - expected).max() <= tolerance
            terminations += ends[0]
            expected, observation = env.reset()[0], twin.reset(0)
    return terminations


def audit(env, steps):
    """Raises if the task, put into the twin's state, takes another step than the twin."""
    twin = EnvCopies([selection.source_of(env)])
    both_forms = Comparison(twin, ActionLayout(env.action_space, rescale=True), lambda _: 0.0)
    twin.seed(0, 0)
    both_forms.reset(0)
    for step in range(steps):
        action = env.action_space.sample()
        is_audited = step % 3 == 0  # In between, the task itself falls behind.
        has_ended = both_forms.step(0, action) if is_audited else any(twin.step(0, action)[2:])
        if has_ended:
            both_forms.reset(0)


@pytest.mark.parametrize("task", TASKS)
def test_a_twin_gives_the_same_episodes(task):
    compare(gym.make(task), 1100, seed=0)
    rng = np.random.default_rng(1)
    for seed, flip in enumerate([False, False, True], start=1):
        arguments = random_arguments(task, rng, flip=flip)
        compare(env := gym.make(task, max_episode_steps=70, **arguments), 230, seed)
        audit(env, 70)


@pytest.mark.parametrize(
    ("task", "act"),
    [
        ("MountainCar-v0", lambda seen: 2 * int(seen[1] > 0)),
        ("MountainCarContinuous-v0", lambda seen: np.float32([0.9 if seen[1] > 0 else -1])),
        ("Acrobot-v1", lambda seen: 2 * int(seen[5] > 0)),
    ],
)
def test_a_twin_reaches_the_goal_that_random_actions_miss(task, act):
    assert compare(gym.make(task), 1000, seed=0, act=act) >= 3


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("CartPole-v1", {"kinematics_integrator": "other", "length": 0.9, "x_threshold": 0.1}),
        ("Acrobot-v1", {"book_or_nips": "nips", "torque_noise_max": 0.5, "MAX_VEL_2": 2.0}),
        ("Pendulum-v1", {"m": 2.0, "l": 0.7, "max_speed": 3, "max_torque": 1.0}),
        ("MountainCar-v0", {"force": 0.02, "min_position": -0.7, "max_speed": 0.03}),
    ],
)
def test_a_twin_follows_attributes_that_were_changed(task, changes):
    env = gym.make(task)
    vars(env.unwrapped).update(changes)
    compare(env, 500, seed=0)
    audit(env, 100)


def test_a_twin_follows_a_changed_model():
    env = gym.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -3.0
    env.unwrapped.init_qpos[1] += 0.2
    assert compare(env, 300, seed=0) > 0


def form_of(env, capsys, **settings):
    """What the start-up line says."""
    train(env, sf.PPO(n_steps=8), steps=8, n_envs=1, verbose=True, **settings)
    output = " ".join("".join(capsys.readouterr()).split())
    return output.partition("The environment runs ")[2]


def with_a_replaced_step():
    env = gym.make("CartPole-v1")
    env.unwrapped.step = partial(CartPoleEnv.step, env.unwrapped)
    return env


class Longer(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.length = 0.9


class Masked(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.action_masks = self.allowed

    def allowed(self):
        return np.array([self.state[0] > -2, self.state[0] < 2])


class Watched(CartPoleEnv):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)


class Swelling(CartPoleEnv):
    gravity = property(lambda self: 9.8, lambda self, value: None)


@pytest.mark.parametrize(
    ("env", "settings", "form"),
    [
        ("CartPole-v1", {}, "as a compiled twin"),
        (lambda: gym.make("Walker2d-v5"), {}, "as a compiled twin"),
        ("CartPole-v1", {"compile_env": False}, "in Python, because compile_env is off"),
        (Longer, {}, "as a compiled twin"),
        (Masked, {}, "in Python, because its action_masks has been replaced"),
        (Watched, {}, "in Python, because it is a subclass of Gymnasium's with its own __setattr"),
        (Swelling, {}, "in Python, because it is a subclass of Gymnasium's with its own gravity"),
        (with_a_replaced_step, {}, "in Python, because its step has been replaced"),
        ("Pendulum-v1", {"wrappers": ["ClipReward(-1, 0)"]}, "in Python, because it is inside a"),
        (
            "Swimmer-v5",
            {"env_kwargs": {"reset_noise_scale": np.full(5, 0.1)}},
            "in Python, because its twin cannot take one of its values",
        ),
    ],
)
def test_the_start_up_line_says_which_form_runs(env, settings, form, capsys):
    assert form_of(env, capsys, **settings).startswith(form)


@pytest.mark.parametrize(
    ("task", "owner", "name"),
    [
        ("Walker2d-v5", walker2d_v5.Walker2dEnv, "is_healthy"),
        ("Walker2d-v5", MujocoEnv, "do_simulation"),
        ("Walker2d-v5", mujoco, "mj_step"),
        ("Pendulum-v1", pendulum, "angle_normalize"),
    ],
)
def test_patched_code_is_seen_even_where_a_trial_would_miss_it(
    task, owner, name, monkeypatch, capsys
):
    found = getattr(owner, name)
    function = getattr(found, "fget", found)

    def same(*arguments, **keywords):
        return function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, property(same) if isinstance(found, property) else same)
    assert f"{name} has been replaced" in form_of(task, capsys)


def test_another_gymnasium_or_mujoco_or_a_callback_gets_the_real_task(monkeypatch, capsys):
    monkeypatch.setitem(lookup._DIGESTS, "classic_control.cartpole", "other")
    assert "its code is not that of Gymnasium" in form_of("CartPole-v1", capsys)
    env = gym.make("Hopper-v5")
    mujoco.set_mjcb_passive(lambda model, data: None)
    try:
        with pytest.raises(selection.NotCompiled, match="mjcb_passive is set"):
            EnvCopies([selection.source_of(env)])
    finally:
        mujoco.set_mjcb_passive(None)
    monkeypatch.delattr(mujoco.MjData, "_address")
    assert "in Python, because" in form_of("Hopper-v5", capsys)


def test_a_digest_ignores_docstrings_and_no_other_text():
    def digest(text):
        return lookup._digest_without_docstrings(text, ast.parse(text))

    code = 'def step():\n    """One step.\n\n    Or two."""\n    return """left"""\n'
    assert digest(code) == digest(code.replace("\n\n    Or two.", ""))
    assert digest(code) != digest(code.replace("left", "right"))


def test_the_trial_catches_a_twin_that_is_wrong(monkeypatch, capsys):
    make = classic.Pendulum.__init__

    def make_lighter(self, real):
        make(self, real)
        self.gravity_gain *= 0.999

    monkeypatch.setattr(classic.Pendulum, "__init__", make_lighter)
    assert "the compiled form gave another" in form_of("Pendulum-v1", capsys)


@pytest.mark.parametrize("task", ["CartPole-v1", "Walker2d-v5"])
def test_a_run_is_the_same_on_the_twin_with_any_workers_and_on_the_real_task(task):
    results = []
    for settings in ({"compile_env": False}, {}, {"workers": 2}):
        recorder = Recorder()
        run = train(
            task,
            sf.PPO(n_steps=64),
            steps=768,
            n_envs=3,
            eval_every=400,
            hooks=recorder,
            **settings,
        )
        returns = [list(event.evaluation.returns) for event in recorder.of(sf.EvaluationEvent)]
        results.append((weights(run.policy).tobytes(), returns))
    assert len(results[0][1]) >= 2
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("task", ["Acrobot-v1", "Ant-v5", "Humanoid-v5"])
def test_a_resume_is_exact(task, tmp_path):
    class Stop(sf.Hook):
        def on_update(self, event):
            if event.steps > 300:
                event.stop()

    run = partial(train, task, sf.PPO(n_steps=15), steps=500, n_envs=2)
    assert run(out=tmp_path, hooks=Stop()).steps < 500
    resumed = sf.resume(tmp_path, verbose=False)
    assert weights(resumed.policy).tobytes() == weights(run().policy).tobytes()


def test_a_saved_simulator_goes_on_with_the_same_bits():
    env = gym.make("Ant-v5")
    first, second = (EnvCopies([selection.source_of(env)]) for _ in range(2))
    actions = np.random.default_rng(0).uniform(-1, 1, (60, 8))
    first.seed(0, 0)
    first.reset(0)
    for action in actions[:30]:
        first.step(0, action)
    assert second.load(0, first.save().of(0))
    for action in actions[30:]:
        np.testing.assert_equal(second.step(0, action), first.step(0, action))


def hopper_with(tmp_path, old, new):
    text = Path(gym.make("Hopper-v5").unwrapped.fullpath).read_text()
    assert old in text
    (path := tmp_path / "hopper.xml").write_text(text.replace(old, new, 1))
    return {"xml_file": str(path), "terminate_when_unhealthy": False}


def test_a_fatal_error_of_mujoco_is_an_error_and_the_run_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "TRIAL_STEPS", 0)
    arguments = hopper_with(tmp_path, "<worldbody>", '<size memory="5000"/><worldbody>')
    with pytest.raises(
        sf.EnvError, match=r"(?s)Environment \d.*FatalError.*stack overflow"
    ) as caught:
        train("Hopper-v5", steps=5000, env_kwargs=arguments, workers=2, out="run")
    assert caught.value.__cause__.__traceback__.tb_frame.f_code.co_name == "_run_kernel"
    assert (tmp_path / "run/last.safetensors").exists()


@pytest.mark.filterwarnings("ignore:MuJoCo's simulation became unstable")
def test_a_warning_of_mujoco_is_shown(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(selection, "TRIAL_STEPS", 0)
    arguments = hopper_with(tmp_path, 'gear="200.0"', 'gear="1e8"')
    train("Hopper-v5", sf.PPO(n_steps=50), steps=200, n_envs=1, env_kwargs=arguments, verbose=True)
    output = "".join(capfd.readouterr())
    assert "as a compiled twin" in output
    assert "The simulation is unstable" in output
