"""What users' environments really return and do. Each gives the right result or a named error."""

import itertools
import os
import signal
import sys
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit
from gymnasium.wrappers.vector import DictInfoToList
from helpers.envs import Bandit, Constant, Counter, Sampled
from helpers.runs import Recorder, train, weights

import surefoot as sf
from surefoot.policy.normaliser import Normaliser, ObservationEncoder, RunningMoments
from surefoot.spaces.observations import ObservationLayout
from surefoot.training.checkpoints import read_checkpoint

THREE = Box(-1, 1, (3,))
RAW = {"norm_obs": False, "norm_reward": False}  # so that no first rollout only takes statistics


class Edited(gym.Wrapper):
    """Five steps an episode, with `edit` applied to what one of them returns."""

    def __init__(self, at, edit, space=THREE, terminates=False):
        super().__init__(Sampled(space, Discrete(2)))
        self.env.terminates, self.at, self.edit = terminates, at, edit

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.env.t == self.at:
            observation, reward = self.edit(observation, reward)
        return observation, reward, *rest


def observing(value):
    return lambda _, reward: (value, reward)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (THREE, 0.5, r"has shape \(\), but observation_space has shape \(3,\)"),
        (THREE, np.zeros(1), r"has shape \(1,\)"),
        (THREE, np.zeros((3, 1)), r"has shape \(3, 1\)"),
        (THREE, None, "is None"),
        (THREE, ["a", "b", "c"], "must be numbers"),
        (Box(-1, 1, (2, 3)), np.zeros(3), r"has shape \(3,\)"),
        (Dict(a=THREE), {"a": 0.0}, r"\['a'\] has shape \(\)"),
        (Dict(a=THREE), {"b": np.zeros(3)}, r"no entry\['a'\]"),
    ],
)
def test_a_wrong_observation_is_named_at_any_step(space, value, message):
    policy = train(lambda: Edited(0, None, space), steps=20).policy
    with pytest.raises(sf.EnvError, match=f"step 3: the observation.*{message}"):
        train(lambda: Edited(3, observing(value), space), steps=400)
    with pytest.raises(sf.EnvError, match=f"step 3: the observation.*{message}"):
        sf.evaluate(policy, Edited(3, observing(value), space))
    with pytest.raises(sf.EnvError, match=f"step 5: the observation.*{message}"):  # a time limit
        train(lambda: Edited(5, observing(value), space), steps=400)


def test_float_pixels_are_named_at_any_step():
    layout = ObservationLayout(Box(0, 255, (4, 4), np.uint8), images=True)
    with pytest.raises(ValueError, match="float64 pixels"):
        layout.copied(np.full((4, 4), 0.5))


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [(0, np.zeros(3), r"observation has shape \(3,\)"), (1, 1.0, r"reward has shape \(\)")],
)
def test_a_vector_environment_cannot_give_one_value_for_all(part, value, message):
    class Broadcasting(SyncVectorEnv):
        def step(self, actions):
            result = list(super().step(actions))
            result[part] = value
            return result

    with pytest.raises(sf.EnvError, match=message):
        train(Broadcasting([lambda: Edited(0, None)] * 2), steps=100)


@pytest.mark.parametrize("value", [None, np.full(3, np.nan), np.full(3, 1e300), 0.0])
def test_a_terminal_observation_may_be_anything(value):
    clean = train(lambda: Edited(0, None, terminates=True), steps=200)
    odd = train(lambda: Edited(5, observing(value), terminates=True), steps=200, eval_every=200)
    assert np.array_equal(weights(odd.policy), weights(clean.policy))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environments_terminal_observation_may_be_nan(mode):
    def trained(at, terminates=True):
        one = lambda: Edited(at, observing(np.full(3, np.nan)), terminates=terminates)  # noqa: E731
        make = lambda: SyncVectorEnv([one] * 2, autoreset_mode=mode)  # noqa: E731
        return weights(train(make, steps=200, eval_every=200).policy)

    assert np.array_equal(trained(5), trained(0))
    with pytest.raises(sf.EnvError, match="observation has nan"):
        trained(5, terminates=False)


def test_a_reward_may_be_an_array_of_one_number(tmp_path):
    def make(edit=lambda observation, reward: (observation, np.array([reward]))):
        return Edited(1, edit)

    run = train(make, steps=56, eval_every=56, out=tmp_path)
    assert np.array_equal(
        weights(run.policy),
        weights(train(Edited, env_kwargs={"at": 0, "edit": None}, steps=56).policy),
    )
    assert sf.evaluate(run.policy, make, episodes=1).returns == [5.0]
    with pytest.raises(sf.EnvError, match=r"step 1: the reward has shape \(2,\)"):
        train(lambda: make(lambda observation, _: (observation, np.ones(2))), steps=50)


def test_tiny_observations_are_learnt_as_large_ones_are():
    def trained(size):
        draw = lambda rng: np.array([size * rng.choice([-1, 1]), 0.1])  # noqa: E731
        pay = lambda observation, action: action == (observation[0] > 0)  # noqa: E731
        space = Box(-1, 1, (2,), np.float64)
        return train(lambda: Bandit(space, Discrete(2), draw, pay), steps=3000).policy

    tiny = trained(2.0**-20)
    np.testing.assert_allclose(weights(tiny), weights(trained(1.0)), atol=1e-4)
    assert [tiny.predict([sign * 1e-6, 0.1]) for sign in (-1, 1)] == [0, 1]


@pytest.mark.parametrize("types", [(np.float64, np.float32), (np.float32, np.float64)])
@pytest.mark.parametrize("numbers", [[0.1, 0.0, -7.3], [101325.3, -6.02e23, 1_700_000_001.0]])
def test_a_constant_column_stays_near_zero_in_another_precision(numbers, types):
    layout, normaliser = ObservationLayout(THREE), Normaliser(RunningMoments.empty(3))
    constant, later = (np.array(numbers, dtype) for dtype in types)
    for rows in (257, 1000, 3):
        normaliser = normaliser.merged(np.tile(constant, (rows, 1)))
    inputs, _ = ObservationEncoder(layout, normaliser).encode(layout.copied(later))
    assert np.abs(inputs.numbers).max() < 0.01


@pytest.mark.parametrize(
    ("low", "high", "refused"),
    [(-1e10, 1e10, True), (-9999, 9999, True), (0, 1e6, True), (-1e10, np.inf, True),
     (0, 2000, False), (0, np.inf, False), (-np.inf, np.inf, False),
     (-3e38, 3e38, False), (1e7, 1e7 + 64, False)],
)  # fmt: skip
def test_bounds_that_look_like_placeholders_are_refused(low, high, refused, tmp_path):
    make = lambda: Constant(action_space=Box(low, high, (1,)))  # noqa: E731
    train(make, steps=8, rescale_actions=False)
    train(make, steps=8, rescale_actions=True, out=tmp_path)
    assert sf.resume(tmp_path, env=make, steps=16, verbose=False).steps == 16
    refusal = pytest.raises(sf.SettingError, match="set rescale_actions=False")
    with refusal if refused else nullcontext():
        train(make, steps=8)


class Holder(Constant):
    def __init__(self):
        super().__init__()
        self.parts = [NormalizeObservation(Constant())]


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda: TimeLimit(NormalizeObservation(Constant()), 3), "norm_obs"),
        (lambda: NormalizeReward(Constant()), "norm_reward"),
        (lambda: SyncVectorEnv([lambda: NormalizeObservation(Constant())] * 2), "norm_obs"),
        (lambda: gym.wrappers.vector.NormalizeReward(SyncVectorEnv([Constant])), "norm_reward"),
        (Holder, "norm_obs"),
    ],
)
def test_a_normalising_wrapper_is_refused_at_any_depth(make, setting):
    with pytest.raises(sf.EnvError, match=f"not be saved with the policy.*{setting}"):
        train(make, steps=16)
    with pytest.raises(sf.EnvError, match=setting):
        train(Constant, steps=16, eval_every=8, eval_env=make)


def frozen():
    env = NormalizeObservation(Constant())
    env.update_running_mean = False
    return env


def test_frozen_statistics_are_a_fixed_transform_which_is_allowed():
    assert train(frozen, steps=16).steps == 16
    assert train(lambda: AsyncVectorEnv([frozen]), steps=16).steps == 16
    with pytest.raises(sf.EnvError, match="norm_obs"):
        train(lambda: AsyncVectorEnv([lambda: NormalizeObservation(Constant())]), steps=16)


class Succeeding(Counter):
    """Succeeds in each episode, burns 2 fuel a step, and allows only action 1."""

    def reset(self, **options):
        return super().reset(**options)[0].copy(), {"action_mask": np.array([0, 1])}

    def step(self, action):
        assert action == 1
        observation, *rest, _ = super().step(action)
        info = {"action_mask": np.array([0, 1]), "fuel": 2.0, "is_success": self.t == self.length}
        return observation.copy(), *rest, info


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_list_of_infos_gives_success_numbers_masks_and_final_observations(mode):
    def make():
        return DictInfoToList(SyncVectorEnv([Succeeding] * 2, autoreset_mode=mode))

    seen = Recorder()
    run = train(make, sf.PPO(n_steps=20), steps=40, info_keys="fuel", hooks=seen, **RAW)
    assert set(seen.rollouts[0].final_observations[:, 0]) == {5}
    event = seen.of(sf.RolloutEvent)[-1]
    assert (event.success_rate, event.info["fuel_sum"]) == (1, 10)
    result = sf.evaluate(run.policy, make, episodes=2, info_keys="fuel")
    assert (result.success_rate, result.info["fuel_sum"]) == (1, 10)


@pytest.mark.parametrize(("own", "other"), list(itertools.permutations(AutoresetMode, 2)))
def test_a_vector_environment_keeps_its_mode_when_another_overwrites_the_metadata(own, other):
    env, seen = SyncVectorEnv([Succeeding], autoreset_mode=own), Recorder()
    env.metadata = env.metadata | {"autoreset_mode": other}  # as Gymnasium did up to 1.3
    train(gym.vector.VectorWrapper(env), sf.PPO(n_steps=10), steps=10, hooks=seen, **RAW)
    assert seen.rollouts[0].observations[:, 0].tolist() == [0, 1, 2, 3, 4] * 2
    assert seen.rollouts[0].rewards.tolist() == [1] * 10


def test_final_observations_that_a_reset_overwrites_are_refused():
    def same_step(env):
        return SyncVectorEnv([env] * 2, autoreset_mode=AutoresetMode.SAME_STEP)

    for harmless in (Constant, Succeeding, lambda: Counter(terminates=True)):
        train(same_step(harmless), steps=200)
    with pytest.raises(sf.EnvError, match="reuses one array"):
        train(same_step(Counter), steps=200)


def test_the_state_of_compiled_environments_counts_as_memory(monkeypatch):
    class Large(sf.CompiledEnv):
        observation_space, action_space = THREE, Discrete(2)
        grid: np.ndarray = np.zeros(10**6)

    monkeypatch.setattr("surefoot.config.memory.machine_memory", lambda: 8 * 10**9)
    with pytest.raises(sf.SettingError, match=r"\d\d\.\d GB for the environments' state"):
        train(Large, n_envs=500, action_masks=False)


class Exiting(Constant):
    def __init__(self, where):
        super().__init__(length=50)
        self.where = where
        self.leave("__init__")

    def leave(self, here):
        if here == self.where:
            sys.exit(0)

    def reset(self, **options):
        self.leave("reset" if self.total_steps else "first reset")
        return super().reset(**options)

    def step(self, action):
        self.leave("step" if self.total_steps == 60 else "")
        return super().step(action)

    def close(self):
        self.leave("close")


@pytest.mark.parametrize("where", ["__init__", "first reset", "reset", "step"])
def test_an_environments_exit_is_an_error(where, tmp_path):
    with pytest.raises(sf.EnvError, match="SystemExit: 0"):
        train(Exiting, sf.PPO(n_steps=16), env_kwargs={"where": where}, n_envs=1, out=tmp_path)
    if where == "step":
        assert read_checkpoint(tmp_path, None).progress.steps == 48


def test_an_exit_in_close_does_not_end_the_program():
    assert train(lambda: Exiting("close"), steps=16).steps == 16


def test_the_exit_of_a_programs_own_signal_handler_passes_through():
    def send(observation, reward):
        signal.raise_signal(signal.SIGTERM)

    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    try:
        with pytest.raises(SystemExit, match="7"):
            train(lambda: Edited(2, send), steps=50)
    finally:
        signal.signal(signal.SIGTERM, usual)


@pytest.mark.parametrize("error", [KeyError("mass"), TypeError("mass")])
def test_a_failing_constructor_shows_its_type_file_and_line(error, monkeypatch):
    def constructor():
        raise error

    monkeypatch.setitem(
        gym.registry, "Broken-v0", gym.envs.registration.EnvSpec("Broken-v0", constructor)
    )
    line = constructor.__code__.co_firstlineno + 1
    with pytest.raises(
        sf.EnvError, match=rf'(?s){type(error).__name__}: .?mass.*unusual_envs.py", line {line}'
    ):
        train("Broken-v0")


@pytest.mark.parametrize(
    ("choose", "shown"),
    [(lambda seed: range(100)[seed], r"\d{4,}"), (lambda seed: seed % 100, "None")],
)
def test_a_failed_reset_shows_its_seed(choose, shown):
    class Scenarios(Constant):
        def reset(self, *, seed=None, options=None):
            self.scenario = choose(seed)
            return super().reset(seed=seed)

    with pytest.raises(sf.EnvError, match=rf"failed in reset\(seed={shown}\)"):
        train(Scenarios, steps=400)


def test_the_advice_for_a_text_entry_works():
    make = lambda: Sampled(Dict(image=THREE, mission=Text(5)), Discrete(2))  # noqa: E731
    with pytest.raises(sf.EnvError, match="'mission' is a Text") as refusal:
        train(make, steps=16)
    assert train(make, steps=16, wrappers=str(refusal.value).split('"')[1]).steps == 16


def test_several_agents_need_one_of_pettingzoos_classes():
    class Parallel:
        possible_agents = ("a", "b")

    with pytest.raises(sf.EnvError, match=r"several agents.*ParallelEnv"):
        train(Parallel())


def test_a_run_stays_in_one_folder_when_the_environment_changes_directory(tmp_path):
    def wander(observation, reward):
        os.chdir(tmp_path / "elsewhere")
        return observation, reward

    (tmp_path / "elsewhere").mkdir()
    recorder = Recorder()
    train(lambda: Edited(1, wander), steps=100, eval_every=50, out="run", hooks=recorder)
    assert not list((tmp_path / "elsewhere").iterdir())
    assert np.array_equal(weights(sf.load(tmp_path / "run")), weights(recorder.events[-1].policy))
