"""The pathwise update: its targets, its bins, what it learns, and the features that it joins."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from helpers.compiled_envs import Cart
from helpers.envs import Bandit, Constant, Regulator, Throttles
from helpers.exports import compiled
from helpers.games import Pilots
from helpers.processes import environment
from helpers.runs import NARROW, Recorder, pathwise, train, weights
from helpers.set_envs import Shelf, small
from helpers.simulators import TensorVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import surefoot as sf
from surefoot import sb3
from surefoot.algorithms import pathwise as algorithm
from surefoot.algorithms.base import AlgorithmState
from surefoot.config.run import resolve
from surefoot.engines.architecture import ACTOR, CRITIC, SECOND_CRITIC
from surefoot.maths.bins import POSITIONS, TARGET_STD, USABLE, Bins, logits_for_new_bins
from surefoot.report import notices

pytestmark = pytest.mark.usefixtures("_one_core")
STATES = np.linspace(-0.9, 0.9, 7)[:, None]


def optimal_regulator(gamma):
    """P in V(s) = -P s² + a constant, and K in a = -K s, by iterating Riccati's equation."""
    a, b, r, p = Regulator.A, Regulator.B, Regulator.R, 0.0
    for _ in range(200):
        k = gamma * p * a * b / (r + gamma * p * b * b)
        p = 1 + r * k * k + gamma * p * (a - b * k) ** 2
    return p, k


def learnt_q(policy, states, actions):
    state, critic = policy._state, policy._critic
    inputs, samples = critic.inputs(state.observations.read(states)[0]), actions / 2
    each = [critic.engine.action_values(one, inputs, samples) for one in (CRITIC, SECOND_CRITIC)]
    return state.bins[CRITIC].returns_at(np.mean(each, axis=0))


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e7, 2e8)])
def test_q_and_the_policy_are_those_of_a_linear_quadratic_problem(scale, shift):
    gamma, std = 0.8, 0.4  # of the action, whose samples are half of it
    settings = sf.Pathwise(gamma=gamma, gae_lambda=0.3, max_std_ratio=1, min_std_ratio=1)
    network = replace(NARROW, critic_layers=(32, 32), log_std_init=np.log(std / 2))
    make = partial(Regulator, scale, shift)
    policy = train(make, replace(settings, replay_ratio=32), steps=16_000, network=network).policy

    p, k = optimal_regulator(gamma)
    np.testing.assert_allclose(policy.predict(STATES), -k * STATES, atol=0.1)
    s = np.tile(STATES, (3, 1))
    a = -k * s + np.repeat([[-std], [0], [std]], len(STATES), axis=0)
    of_noise = (Regulator.R + gamma * p * Regulator.B**2) * std**2 / (1 - gamma)
    later = p * (Regulator.A * s + Regulator.B * a) ** 2 + of_noise
    exact = -(s**2 + Regulator.R * a**2 + gamma * later)[:, 0]
    found = (learnt_q(policy, s, a) - shift / (1 - gamma)) / scale
    np.testing.assert_allclose(found, exact, atol=0.03, rtol=0.08)
    np.testing.assert_allclose(policy.value(s), learnt_q(policy, s, policy.predict(s)), rtol=1e-4)


@pytest.mark.parametrize(("terminates", "value"), [(False, 10), (True, 1)])
def test_a_time_limit_keeps_the_value_after_it_and_a_termination_does_not(terminates, value):
    make = partial(Constant, 1 if terminates else 5, terminates, action_space=Box(-1, 1, (1,)))
    policy = train(make, pathwise(gamma=0.9), steps=8000, network=NARROW).policy
    assert policy.value([0.0]) == pytest.approx(value, rel=0.02)


def test_a_value_lies_between_the_critics_mean_and_their_minimum():
    each_q = np.array([[1.0, 8.0], [3.0, 4.0]])
    found = [algorithm.state_values(each_q, pessimism).tolist() for pessimism in (0, 0.5, 1)]
    assert found == [[2, 6], [1.5, 5], [1, 4]]


@pytest.mark.parametrize(
    ("before", "kl", "after"),
    [
        ((0.5, 1.0), 0.144, (0.6, 1.0)),
        ((0.5, 1.0), 0.0, (0.35, 1.0)),
        ((0.001, 1.0), 0.0, (0.001, 1.0)),
        ((0.9, 1.0), np.nan, (1.0, 1 / 1.5)),
        ((1.0, 0.5), 0.144, (1.0, 0.5 / 1.2)),
        ((1.0, 0.5), 0.0, (1.0, 0.55)),
        ((1.0, 0.95), 0.0, (1.0, 1.0)),
    ],
)
def test_the_kl_steers_beta_and_then_the_rate(before, kl, after):
    assert algorithm.steer(*before, kl, 0.1) == pytest.approx(after)


class LastLayers:
    """An engine's part in `cover_targets`."""

    def __init__(self):
        self.architecture = train(
            Regulator, pathwise(), steps=1, network=NARROW
        ).policy._state.architecture
        self.named = {CRITIC: np.ones(1000), SECOND_CRITIC: np.ones(1000)}
        self.parameters, self.set_parameters = self.named.get, self.named.__setitem__


def test_the_bins_have_room_for_every_target_and_forget_an_old_one_slowly():
    rng, engine = np.random.default_rng(0), LastLayers()
    state = AlgorithmState(rng, bins={CRITIC: Bins()})
    for _ in range(200):
        targets = rng.normal(rng.normal(), rng.random(), 9) * 10.0 ** rng.integers(-9, 9)
        algorithm.cover_targets(engine, CRITIC, targets, state)
        assert np.abs(state.bins[CRITIC].positions_of(targets)).max() <= USABLE * (1 + 1e-9)
    radii = []
    for _ in range(2000):
        algorithm.cover_targets(engine, CRITIC, np.array([-7.0, -5.0]), state)
        radii.append(state.bins[CRITIC].radius)
    assert radii[1] > 0.9 * radii[0]
    assert state.bins[CRITIC] == pytest.approx((-6, 1 / USABLE), rel=1e-3)


def mean_return(bins, logits):
    return float(bins.returns_at(np.exp(logits) @ POSITIONS / np.exp(logits).sum()))


@given(st.floats(-0.7, 0.7), st.floats(1.5, 300), st.sampled_from([-1, 1]))
def test_an_estimate_stays_when_the_bins_grow_by_much(position, growth, side):
    old = Bins(5.0, 2.0)
    new = Bins(old.centre + side * USABLE * (growth - 1) * old.radius, growth * old.radius)
    logits = np.maximum(-0.5 * ((POSITIONS - position) / TARGET_STD) ** 2, -12)
    matrix, shift = logits_for_new_bins(old, new)
    error = mean_return(new, matrix @ logits + shift) - mean_return(old, logits)
    assert abs(error) < 0.05 * new.radius


def test_a_first_reward_leaves_the_estimates_at_0():
    new = Bins.covering(0.0, 7.0)
    matrix, shift = logits_for_new_bins(Bins(), new)
    assert abs(mean_return(new, matrix @ -(POSITIONS**2) + shift)) < 0.01 * 7


def test_a_sudden_penalty_does_not_spoil_the_values_of_other_states():
    class Pit(Regulator):
        steps = 0

        def step(self, action):
            self.steps += 1
            observation, reward, *rest = super().step(action)
            return observation, -1000.0 if self.steps == 1500 else reward, *rest

    recorder = Recorder()
    train(Pit, pathwise(gamma=0.8, replay_ratio=32), steps=6400, network=NARROW, hooks=[recorder])
    first = np.flatnonzero(recorder.metric("lowest_bin") < -1000)[0]
    assert np.abs(recorder.of(sf.UpdateEvent)[first].policy.value(STATES)).max() < 50


IMAGE = Dict(image=Box(0, 255, (16, 16, 1), np.uint8), x=Box(-1, 1, (1,)))
PARTS = Tuple([Box(0, 2000, (1,)), Box(-3, -1, (1, 2))])


def following():
    """It pays for an action that follows the entry x."""

    def draw(rng):
        return {"image": np.zeros((16, 16, 1), np.uint8), "x": np.float32([rng.uniform(-1, 1)])}

    return Bandit(IMAGE, Box(-1, 1, (1,)), draw, lambda seen, a: -abs(a[0] - 0.8 * seen["x"][0]))


@pytest.mark.parametrize(
    ("network", "engine"),
    [
        (replace(NARROW, critic_only=["image"]), "compiled"),
        (sf.MLP(shared_layers=(16,), critic_layers=(16,)), "compiled"),
        (NARROW, "torch"),
        (sf.CNN(cnn_features=16, critic_layers=(16,)), "torch"),
    ],
    ids=["critic_only", "shared", "torch", "cnn"],
)
def test_each_network_learns_and_is_loaded_as_it_was(network, engine):
    settings = pathwise(replay_ratio=12, learning_rate=4e-3, optimizer="adam")
    run = train(following, settings, steps=1000, network=network, engine=engine, out="run")
    seen = {"image": np.zeros((7, 16, 16, 1), np.uint8), "x": STATES}
    assert np.corrcoef(run.policy.predict(seen)[:, 0], STATES[:, 0])[0, 1] > 0.8
    np.testing.assert_allclose(sf.load("run").value(seen), run.policy.value(seen), rtol=1e-4)


def test_own_modules_sets_vector_environments_and_nested_actions_train():
    own = sf.Modules(trunk=nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.1)), actor=nn.Linear(8, 1))
    apart = sf.Modules(trunk=nn.Linear(1, 8), share_trunk=False, critic_layers=(8,))
    nested = partial(Constant, action_space=PARTS)
    jobs = [
        (Regulator, own),
        (partial(Shelf, "box"), small()),
        (partial(Shelf, "pooled"), small(act_on_rows=False)),
    ]
    for env, network in [*jobs, (nested, apart), (TensorVectorEnv(), sf.MLP(actor_layers=(8,)))]:
        recorder = Recorder()
        run = train(env, pathwise(), steps=300, network=network, hooks=[recorder])
        assert not recorder.metric("skipped_steps").any()
        assert np.isfinite(recorder.metric("value_loss")).all()
        assert not np.array_equal(weights(run.policy), weights(recorder.events[0].policy))
    assert np.isfinite(run.policy.torch_module().critic[0].weight.detach().numpy()).all()


def test_the_recipe_deepens_an_mlps_critics_for_many_actions_and_leaves_other_networks_alone():
    def layers(actions, **options):
        env = partial(Constant, action_space=Box(-1, 1, (actions,)))
        return train(env, pathwise(), steps=64, **options).settings["critic_layers"]

    assert (layers(8), layers(9)) == ((128, 128), (96, 96, 96))
    assert layers(9, network=sf.MLP(critic_layers=(7,))) == (7,)
    assert resolve({}, sf.Pathwise(), sf.Entities()).network.critic_layers == (64,)


def test_a_symmetric_policy_stays_symmetric():
    network = replace(NARROW, symmetry={"observation": {"signs": [-1]}, "action": {"signs": [-1]}})
    policy = train(Regulator, pathwise(replay_ratio=16), steps=3000, network=network).policy
    assert policy.predict([0.5])[0] < -0.1
    np.testing.assert_allclose(policy.predict(STATES), -policy.predict(-STATES), atol=1e-6)
    np.testing.assert_allclose(policy.value(STATES), policy.value(-STATES), rtol=1e-4)


def test_the_number_of_workers_changes_nothing():
    runs = [train(Cart, pathwise(), steps=500, network=NARROW, workers=count) for count in (1, 3)]
    np.testing.assert_array_equal(*(weights(run.policy) for run in runs))


def test_both_exports_act_as_the_policy(tmp_path):
    policy = train(Regulator, pathwise(), steps=600, network=NARROW).policy
    sf.export(policy, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    (actions,) = session.run(None, {session.get_inputs()[0].name: np.float32(STATES)})
    np.testing.assert_allclose(actions, policy.predict(STATES), atol=1e-5)
    action = np.zeros(1, np.float32)
    compiled(policy, tmp_path)(np.float32([0.7]), action)
    np.testing.assert_allclose(action, policy.predict([0.7]), atol=1e-5)


def test_the_deployed_policy_is_near_the_optimum_within_two_limits():
    """Without limits it would return 20. Within these, the most is √9 + √36."""
    make, limits = partial(Throttles, unit=1e6), {"heat": 0.9e6, "wear": 3.6}
    settings = sf.Pathwise(replay_ratio=16)
    run = train(make, settings, steps=10_000, eval_every=400, limits=limits, network=NARROW)
    result = sf.evaluate(run.policy, make)
    assert [check.status for check in result.limits.values()] == ["within", "within"]
    assert 7.5 < result.mean <= 9


def test_a_run_starts_from_a_policy_with_the_other_kind_of_critic_and_keeps_its_skill():
    _, k = optimal_regulator(0.97)
    policy = sf.imitate(Regulator, lambda s: -k * s, steps=2000, network=NARROW, verbose=False)
    for settings in (pathwise(replay_ratio=16), pathwise(), sf.PPO(n_steps=50)):
        recorder, before = Recorder(), policy._state
        policy = train(Regulator, settings, steps=1500, start_from=policy, hooks=[recorder]).policy
        first, actor = recorder.events[0].policy._state, before.architecture.spans[ACTOR]
        np.testing.assert_array_equal(first.parameters[actor], before.parameters[actor])
        assert first.bins == (before.bins if settings._has_action_critics else {})
        unit = 1 if settings._has_action_critics else before.bins[CRITIC].radius
        assert first.value_scale == unit
        for event in recorder.of(sf.UpdateEvent):
            np.testing.assert_allclose(event.policy.predict(STATES), -k * STATES, atol=0.3)


@pytest.mark.parametrize("before", [pathwise(), sf.PPO(n_steps=20)], ids=["pathwise", "ppo"])
def test_other_entries_for_the_critic_give_new_critics_of_actions(before):
    trained = train(following, before, steps=200, network=replace(NARROW, critic_only=["image"]))
    space = Dict(x=IMAGE["x"])
    make = partial(
        Bandit, space, Box(-1, 1, (1,)), lambda _: {"x": np.float32([0.5])}, lambda *_: 1
    )
    recorder = Recorder()
    train(make, pathwise(), steps=200, start_from=trained.policy, hooks=[recorder])
    first = recorder.events[0].policy
    assert first.predict({"x": [0.5]}) == trained.policy.predict({"x": [0.5]})
    assert first.value({"x": [0.5]}) == 0
    assert first._state.value_scale == 1  # so the bins are in the environment's rewards


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "discrete part"),
        (partial(Constant, action_space=Tuple([Box(-1, 1), Discrete(2)])), {}, "discrete part"),
        (partial(Constant, action_space=Box(0, np.inf)), {}, "needs bounded actions"),
        (Pilots, {}, "several agents"),
        (Regulator, {"network": sf.Recurrent()}, "recurrent cell"),
        (Regulator, {"network": sf.Modules(critic=nn.Linear(1, 1))}, "reads only the observation"),
        (Regulator, {"preset": "paper"}, "paper has no replay_ratio for pathwise"),
    ],
)
def test_what_it_cannot_train_is_refused_with_the_reason(env, settings, message):
    with pytest.raises(sf.SettingError, match=message):
        train(env, sf.Pathwise(), **settings)


def test_the_replay_counts_in_the_memory_check():
    with pytest.raises(sf.SettingError, match=r"GB for the replay \(buffer_size\)"):
        train(following, sf.Pathwise(buffer_size=10**9), steps=10**9)


def test_the_sb3_adapter_refuses_its_policy():
    train(Regulator, pathwise(), steps=100, network=NARROW).policy.save("policy.safetensors")
    with pytest.raises(sf.SettingError, match="trained by Pathwise"):
        sb3.PPO.load("policy.safetensors")


def test_the_command_needs_no_pytorch():
    words = "train Pendulum-v1 --algo pathwise --steps 200 --eval-every 0 --workers 1 --quiet"
    code = f"import sys, surefoot.cli as c; assert not c.main({words.split()}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True)
    assert "torch" not in modules.split()


@pytest.mark.parametrize(
    ("env", "settings", "share", "times"),
    [
        (Regulator, sf.PPO(n_steps=20), 0.0, 1),
        (Regulator, sf.PPO(n_steps=20), 0.9999, 0),
        (Constant, sf.PPO(n_steps=20), 0.0, 0),
        (Regulator, pathwise(), 0.0, 0),
    ],
)
def test_ppo_says_once_that_dear_steps_have_another_algorithm(
    env, settings, share, times, monkeypatch, capsys
):
    monkeypatch.setattr(notices, "DEAR_SECONDS", 0.0)
    monkeypatch.setattr(notices, "DEAR_SHARE", share)
    train(env, settings, steps=500, network=NARROW, verbose=True, out="run")
    sf.resume("run", env=env, steps=1000)
    assert capsys.readouterr().out.count("--algo pathwise") == times
