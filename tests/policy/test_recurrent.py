"""Training, resuming and using a policy with memory."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers.compiled_envs import Cart
from helpers.envs import Constant, Counter, Cue, Sampled
from helpers.exports import named
from helpers.runs import Interrupt, Recorder, shaken, train, weights
from safetensors.torch import load_file
from torch import nn
from torch.distributions import Normal

import surefoot as sf
from surefoot.cli import main

SMALL = {"hidden_size": 6, "sequence_length": 4, "actor_layers": [5], "critic_layers": [5]}
IMAGE = Box(0, 255, (16, 16, 1), np.uint8)
NO_LIMITS = {"max_std_ratio": None, "min_std_ratio": None}


def small(cell="gru", **settings):
    kind = sf.MLP if "shared_layers" in settings else sf.Recurrent
    return kind(cell=cell, **SMALL | settings)


@pytest.fixture
def experiences(monkeypatch):
    """What each update of PPO is given."""
    seen, update = [], sf.PPO._update

    def note(self, engine, experience, *rest):
        seen.append(experience)
        return update(self, engine, experience, *rest)

    monkeypatch.setattr(sf.PPO, "_update", note)
    return seen


def vector(mode):
    return SyncVectorEnv([Cart] * 3, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "settings", "network"),
    [
        (Cart, {}, {}),
        (Cart, {"workers": 2}, {"cell": "lstm"}),
        (Cart, {"compile_env": False}, {"cell": "lstm"}),
        (Cart, {}, {"shared_layers": [7, 3]}),
        (Cart, {"compile_env": False}, {"shared_layers": [3], "cell": "lstm"}),
        (Cart, {"compile_env": False, "workers": 2}, {}),
        (Cart, {"compile_env": False, "engine": "torch"}, {}),
        (Cart, {}, {"trunk": nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))}),
        *((partial(vector, mode), {}, {}) for mode in AutoresetMode),
    ],
)
def test_the_collector_and_the_learner_have_the_memory_that_step_has(
    env, settings, network, experiences
):
    """With almost no noise, an action shows the state that it was chosen from."""
    settings = {"n_envs": 3, "rescale_actions": False} | settings
    network, seen = small(log_std_init=-14, **network), Recorder()
    ppo = sf.PPO(n_steps=7, n_epochs=1, learning_rate=1e-9, **NO_LIMITS)
    start = shaken(train(env, ppo, network=network, steps=60, **settings).policy)
    experiences.clear()
    train(env, ppo, start_from=start, steps=200, hooks=seen, **settings)

    states, carried = {}, 0
    for event, (batch, *_) in zip(seen.of(sf.RolloutEvent), experiences, strict=True):
        rollout, row = event.rollout, 0
        np.testing.assert_allclose(batch.old.outputs, rollout.actions, atol=1e-4)
        segments = rollout.segment_envs, rollout.segment_ends, rollout.segment_is_first
        for index, end, is_first in zip(*segments, strict=True):
            state, carried = None if is_first else states[index], carried + (not is_first)
            for observation, taken in zip(
                rollout.observations[row:end], rollout.actions[row:end], strict=True
            ):
                action, state = event.policy.step(observation, state)
                np.testing.assert_allclose(action, taken.clip(-2, 2), atol=1e-4)
            states[index], row = state, end
    assert carried > 5


def test_a_rate_of_zero_leaves_the_ratio_at_one():
    start, seen = shaken(train(Cart, network=small(), steps=100).policy), Recorder()
    ppo = sf.PPO(n_steps=9, learning_rate=0, clip_range=1e-6, batch_size=16, **NO_LIMITS)
    train(Cart, ppo, start_from=start, steps=400, hooks=seen)
    assert seen.metric("clip_fraction").max() == 0
    assert seen.metric("kl").max() < 1e-9


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_a_time_limit_bootstraps_from_the_state_that_has_seen_the_whole_episode(
    engine, experiences
):
    """The critic's state also goes on from one rollout to the next."""
    env, settings = partial(Counter, length=5), {"n_envs": 1, "norm_obs": False, "engine": engine}
    start = shaken(train(env, network=small("lstm"), steps=1, **settings).policy)
    ppo = sf.PPO(n_steps=3, gamma=0.9, gae_lambda=0, learning_rate=0, critic_learning_rate=0)
    experiences.clear()
    train(env, ppo, start_from=start, steps=12, norm_reward=False, **settings)

    counts, first = torch.arange(6.0)[:, None], torch.arange(6) == 0
    values = start.torch_module().critic(counts, torch.zeros(6, 12), first)[0].detach().ravel()
    expected = (1 / start._state.value_scale + 0.9 * values[1:] - values[:-1]).tolist()
    advantages = np.concatenate([one.channels["reward"].advantages for one in experiences])
    np.testing.assert_allclose(advantages, (expected * 3)[:12], atol=1e-5)


@pytest.mark.parametrize(
    ("env", "algorithm", "settings"),
    [
        (Cart, sf.PPO(n_steps=20), {}),
        ("Pendulum-v1", sf.PPO(n_steps=20), {"compile_env": False}),
        (Cue, sf.PolicyGradient(n_steps=20), {"engine": "torch"}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(env, algorithm, settings, tmp_path):
    settings = {"network": small("lstm"), "steps": 900, "n_envs": 4} | settings
    whole = train(env, algorithm, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(env, algorithm, out=tmp_path, hooks=Interrupt(500), **settings)
    resumed = sf.resume(tmp_path, env=env, verbose=False)
    np.testing.assert_array_equal(weights(resumed.policy), weights(whole.policy))


def test_the_number_of_workers_changes_no_weight():
    runs = [train(Cue, sf.PPO(n_steps=15), network=small(), steps=600, workers=n) for n in (1, 2)]
    np.testing.assert_array_equal(*(weights(run.policy) for run in runs))


def by_hand(policy, env, seed):
    (observation, _), state, total, over = env.reset(seed=seed), None, 0.0, False
    while not over:
        action, state = policy.step(observation, state)
        observation, reward, *flags, _ = env.step(action)
        total, over = total + reward, any(flags)
    return total


def test_each_evaluation_episode_starts_without_memory():
    class Lasting(Cart):  # Its return depends only on the seed and the actions.
        winds = np.zeros(7)

        def observe(self):
            return self.x, self.speeds, 0

    policy = shaken(train(Lasting, network=small(), steps=100, compile_env=False).policy)
    expected = [by_hand(policy, Lasting(), seed) for seed in range(3)]
    assert sf.evaluate(policy, Lasting, episodes=3).returns == expected
    together = sf.evaluate(policy, SyncVectorEnv([Lasting] * 2), episodes=3)
    np.testing.assert_allclose(together.returns, expected)


def test_a_compiled_evaluation_keeps_its_memory_between_calls(monkeypatch):
    monkeypatch.setattr("surefoot.rollout.collector.STEPS_AT_ONCE", 2)
    start, returns = shaken(train(Cart, network=small(), steps=100).policy), []
    for compile_env in (True, False):
        seen, frozen = Recorder(), sf.PPO(learning_rate=0)
        settings = {"eval_every": 8, "eval_episodes": 1, "compile_env": compile_env}
        train(Cart, frozen, start_from=start, steps=8, hooks=seen, **settings)
        returns.append(seen.of(sf.EvaluationEvent)[0].evaluation)
    assert returns[0].lengths[0] > 2
    assert returns[0].returns == pytest.approx(returns[1].returns)


def test_a_cue_is_remembered_where_an_mlp_guesses():
    env = partial(Cue, delay=8)
    scores = [
        sf.evaluate(train(env, network=network, steps=12_000).policy, env, episodes=100).mean
        for network in (sf.Recurrent(hidden_size=16), sf.MLP(actor_layers=[8], critic_layers=[8]))
    ]
    assert scores[0] >= 0.95
    assert scores[1] < 0.7


@pytest.mark.parametrize("network", [small("lstm"), sf.MLP()], ids=["recurrent", "mlp"])
def test_step_takes_a_batch_and_leaves_the_given_state_alone(network):
    policy = shaken(train(Cart, network=network, steps=100).policy)
    first, second = np.random.default_rng(0).normal(size=(2, 5, 4))
    _, state = policy.step(first)
    state[3], kept = 0, state.copy()
    actions, following = policy.step(second, state)
    np.testing.assert_array_equal(np.delete(state, 3, axis=0), np.delete(kept, 3, axis=0))
    for i in range(5):
        action, own = policy.step(second[i], None if i == 3 else policy.step(first[i])[1])
        np.testing.assert_array_equal(action, actions[i])
        np.testing.assert_array_equal(own, following[i])
    if isinstance(network, sf.MLP):
        np.testing.assert_array_equal(actions, policy.predict(second))
        assert following.shape == (5, 0)
    drawn = [policy.step(first, deterministic=False, rng=seed)[0] for seed in (0, 0, 1)]
    assert (drawn[0] == drawn[1]).all()
    assert (drawn[0] != drawn[2]).any()


@pytest.mark.parametrize(
    "network", [small(), small("lstm", shared_layers=[3]), small(trunk=nn.Linear(4, 3))]
)
def test_value_and_log_prob_are_those_that_the_learner_computes(network, experiences):
    settings = {"n_envs": 2, "rescale_actions": False, "norm_reward": False, "compile_env": False}
    ppo, seen = sf.PPO(n_steps=7, n_epochs=1, **NO_LIMITS), Recorder()
    start = shaken(train(Cart, ppo, network=network, steps=60, **settings).policy)
    experiences.clear()
    train(Cart, ppo, start_from=start, steps=70, hooks=seen, **settings)

    carried = {}
    for event, experience in zip(seen.of(sf.RolloutEvent), experiences, strict=True):
        rollout, policy, values, log_probs = event.rollout, event.policy, [], []
        rows = np.split(np.arange(len(rollout)), rollout.segment_ends[:-1])
        for env, own, is_first in zip(
            rollout.segment_envs, rows, rollout.segment_is_first, strict=True
        ):
            state, critic_state = (None, None) if is_first else carried[env]
            for observation, action in zip(
                rollout.observations[own], rollout.actions[own], strict=True
            ):
                log_prob, state = policy.log_prob(observation, action, state)
                value, critic_state = policy.value(observation, critic_state=critic_state)
                log_probs.append(log_prob)
                values.append(value)
            carried[env] = state, critic_state
        means, log_std = map(torch.tensor, experience.batch.old)
        expected = Normal(means, log_std.exp()).log_prob(torch.tensor(rollout.actions)).sum(dim=1)
        np.testing.assert_allclose(log_probs, expected, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(values, experience.channels["reward"].old_values, atol=1e-4)
    assert not all(rollout.segment_is_first.all() for rollout in seen.rollouts[1:])


@pytest.mark.parametrize("engine", ["compiled", "torch"])
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_value_and_log_prob_of_a_batch_follow_pytorchs_own_cell(cell, engine, tmp_path):
    network = small(cell, actor_layers=[], critic_layers=[])
    settings = {"norm_obs": False, "rescale_actions": False, "compile_env": False}
    shaken(train(Cart, network=network, steps=100, **settings).policy).save(tmp_path / "policy")
    policy, tensors = sf.load(tmp_path / "policy", engine=engine), load_file(tmp_path / "policy")
    rng = torch.Generator().manual_seed(0)
    observations, actions = torch.randn(5, 3, 4, generator=rng), torch.rand(5, 3, 2, generator=rng)

    def outputs_of(part):
        own = getattr(nn, cell.upper())(4, 6)
        own.load_state_dict(
            {
                f"{kind}_{theirs}_l0": tensors[f"{part}.cell.{ours}.{kind}"]
                for kind in ("weight", "bias")
                for theirs, ours in (("ih", "input"), ("hh", "hidden"))
            }
        )
        hidden = own(observations)[0].detach()
        return hidden @ tensors[f"{part}.head.0.weight"].T + tensors[f"{part}.head.0.bias"]

    values = outputs_of("critic")[..., 0] * policy._state.value_scale
    log_probs = Normal(outputs_of("actor"), tensors["log_std"].exp()).log_prob(actions).sum(dim=2)
    state = critic_state = None
    for t, (observation, action) in enumerate(
        zip(observations.numpy(), actions.numpy(), strict=True)
    ):
        after_step = policy.step(observation, state)[1]
        log_prob, state = policy.log_prob(observation, action, state)
        value, critic_state = policy.value(observation, critic_state=critic_state)
        np.testing.assert_allclose(log_prob, log_probs[t], rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(value, values[t], rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(state, after_step, atol=1e-5)


def test_an_mlp_takes_a_state_too_and_has_none_to_return():
    policy, observation = train(Cart, steps=10, compile_env=False).policy, np.ones(4)
    value, critic_state = policy.value(observation, critic_state=None)
    log_prob, state = policy.log_prob(observation, [0, 1], None)
    assert (value, log_prob) == (policy.value(observation), policy.log_prob(observation, [0, 1]))
    assert critic_state.shape == state.shape == (0,)


def test_it_never_answers_without_its_memory():
    policy, observation = train(Cart, network=small(), steps=10).policy, np.zeros(4)
    log_prob = partial(policy.log_prob, action=[0, 0])
    for call, name in ((policy.predict, "step"), (policy.value, "value"), (log_prob, "log_prob")):
        with pytest.raises(sf.SettingError, match=rf"recurrent.*policy\.{name}\("):
            call(observation)
    for state in (np.zeros(5), np.zeros((1, 6)), np.full(6, np.nan), True, "start", ({}, 1)):
        for call, name in (
            (policy.step, "state"),
            (log_prob, "state"),
            (policy.value, "critic_state"),
        ):
            with pytest.raises(sf.SettingError, match=r"state must be .* shape \(6,\)"):
                call(observation, **{name: state})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: train(Cart, sf.TRPO(), network=sf.Recurrent()), "TRPO cannot train a recurrent"),
        (lambda: sf.MLP(hidden_size=64), "hidden_size has no effect without a recurrent cell"),
        (lambda: sf.Recurrent(cell="rnn"), "cell must be one of gru, lstm"),
        (lambda: sf.Recurrent(cell=None), "cell must be one of gru, lstm"),
        (lambda: sf.Recurrent(sequence_length=0), "sequence_length must be"),
        (lambda: train(Cart, network=sf.Recurrent(hidden_size=60_000)), "parameters and the limit"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, message):
    with pytest.raises(sf.SettingError, match=message):
        make()


def test_a_default_rollout_has_room_for_a_sequence():
    found = [train(Constant, network=small(sequence_length=n), steps=1).settings for n in (4, 300)]
    assert [settings["n_steps"] for settings in found] == [128, 300]


def test_flags_toml_and_python_give_the_same_run(tmp_path):
    settings = {"steps": 600, "compile_env": False}
    expected = train("Pendulum-v1", network=sf.Recurrent(hidden_size=5), **settings).policy
    common = [
        "--steps",
        "600",
        "--no-compile-env",
        "--workers",
        "1",
        "--eval-every",
        "0",
        "--quiet",
    ]
    (tmp_path / "c.toml").write_text('env = "Pendulum-v1"\ncell = "gru"\nhidden_size = 5')
    ways = {
        "flags": ["Pendulum-v1", "--network", "recurrent", "--hidden-size", "5"],
        "toml": ["--config", str(tmp_path / "c.toml")],
        "again": ["--config", str(tmp_path / "flags/config.toml")],
    }
    for name, words in ways.items():
        assert main(["train", *words, *common, "--out", str(tmp_path / name)]) == 0
        np.testing.assert_array_equal(weights(sf.load(tmp_path / name)), weights(expected))
    assert main(["eval", str(tmp_path / "flags"), "--episodes", "1"]) == 0


MIXED = Tuple([Discrete(3, start=-1), Box(2, 5, (2,)), MultiBinary(2), MultiDiscrete([2, 3])])


@pytest.mark.parametrize(
    ("env", "network"),
    [
        (Cue, small()),
        (Cue, small(shared_layers=[7])),
        (partial(Sampled, Dict(a=MIXED, b=Box(-1, 1, (2,))), MIXED), small("lstm")),
        (partial(Sampled, IMAGE, Box(-9, 9, (2,))), sf.CNN(cell="lstm", cnn_features=8, **SMALL)),
    ],
    ids=["masks", "shared layers", "every space", "image"],
)
def test_a_saved_policy_and_its_export_step_as_it_does(env, network, tmp_path):
    policy = shaken(train(env, sf.PPO(n_steps=4), network=network, steps=100).policy, 0.1)
    policy.save(tmp_path / "policy")
    sf.export(policy, tmp_path / "policy.onnx")
    loaded, session = (
        sf.load(tmp_path / "policy"),
        onnxruntime.InferenceSession(tmp_path / "policy.onnx"),
    )
    (space := gym.vector.utils.batch_space(policy.observation_space, 3)).seed(0)
    masks = {"action_masks": np.array([[1, 0, 1, 0]] * 3, bool)} if env is Cue else {}
    state, exported = None, np.zeros((3, policy._state.architecture.state_size), np.float32)
    for _ in range(4):
        batch = space.sample()
        np.testing.assert_equal(
            loaded.step(batch, state, **masks), policy.step(batch, state, **masks)
        )
        actions, state = policy.step(batch, state, **masks)
        feed = named("observation", policy.observation_space, batch) | masks | {"state": exported}
        expected = named("action", policy.action_space, actions)
        *found, exported = session.run([*expected, "next_state"], feed)
        for one, wanted in zip([*found, exported], [*expected.values(), state], strict=True):
            np.testing.assert_allclose(one, wanted, atol=1e-5)
    assert np.abs(state).max() > 0.05


def test_images_get_the_cnn_before_the_cell():
    run = train(partial(Sampled, IMAGE, Discrete(2)), network=small(), steps=20)
    assert (run.settings["network"], run.settings["cell"]) == ("cnn", "gru")


def test_a_users_actor_and_critic_read_the_cell():
    ends = {"actor": nn.Linear(6, 2), "critic": nn.LazyLinear(1), "share_trunk": False}
    network = sf.Modules(
        trunk=nn.Sequential(nn.Linear(4, 3), nn.Dropout()), cell="gru", hidden_size=6, **ends
    )
    seen = Recorder()
    train(
        Cart,
        sf.PPO(n_steps=8, learning_rate=0, clip_range=1e-5),
        network=network,
        steps=200,
        hooks=seen,
    )
    assert seen.metric("clip_fraction").max() == 0
