"""`start_from` with a change in the entries that only the critic sees."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector.utils import batch_space
from helpers.envs import Bandit
from helpers.runs import Interrupt, Recorder, shaken, train, weights
from torch import nn

import surefoot as sf

ACTION, IMAGE = Box(-9, 9, (2,)), Box(0, 255, (16, 16, 1), np.uint8)
SEEN = {"b": Box(10, 12, (2,)), "d": Discrete(2)}
OLD = SEEN | {"c_wind": Box(5, 6, (3,))}
SMALL = {"actor_layers": [5], "critic_layers": [5]}
CHANGES = {
    "added": (OLD | {"a_mass": Box(500, 600, (2,)), "e": Discrete(3)}, ["a_mass", "c_wind", "e"]),
    "removed": (SEEN, None),
    "resized": (OLD | {"c_wind": Box(0, 1, (4,))}, None),
    "renamed": (SEEN | {"a_wind": OLD["c_wind"]}, ["a_wind"]),
    "reordered": ([("d", SEEN["d"]), ("a", ACTION), ("b", SEEN["b"])], ["a"]),
}


def sample(entries, seed, rows=8):
    (space := batch_space(Dict(entries), rows)).seed(seed)
    return space.sample()


def task(entries):
    def draw(rng):
        return {key: batch[0] for key, batch in sample(entries, int(rng.integers(999)), 1).items()}

    return partial(Bandit, Dict(entries), ACTION, draw, lambda _, action: action[0])


def started(entries, policy, network=None):
    """The policy that a run begins with, and the one that it ends with."""
    seen = Recorder()
    run = train(task(entries), start_from=policy, network=network, steps=40, hooks=seen)
    return seen.events[0].policy, run.policy


@pytest.fixture(scope="module", params=[None, "gru"])
def trained(request):
    network = sf.MLP(**SMALL, cell=request.param, critic_only="c_wind")
    return shaken(train(task(OLD), network=network, steps=40).policy)


@pytest.mark.parametrize(("entries", "hidden"), CHANGES.values(), ids=CHANGES)
def test_the_actor_is_kept_exactly(trained, entries, hidden):
    trained.save("old")
    first, last = started(entries, "old", hidden and sf.MLP(critic_only=hidden))
    seen = sample(SEEN, 0)
    np.testing.assert_array_equal(first.step(seen)[0], trained.step(seen)[0])
    last.save("new")
    assert np.isfinite(sf.load("new").value(sample(entries, 0), critic_state=None)[0]).all()


def test_the_critic_keeps_its_values_and_a_removed_entry_counts_as_its_mean(trained):
    def values(policy, seen):
        return policy.value(seen, critic_state=None)[0]

    entries, hidden = CHANGES["added"]
    added, seen = started(entries, trained, sf.MLP(critic_only=hidden))[0], sample(entries, 0)
    np.testing.assert_allclose(values(added, seen), values(trained, seen), atol=1e-5)
    mean_wind = np.tile(trained._state.normaliser.moments.mean[2:5], (8, 1))
    wanted = values(trained, seen | {"c_wind": mean_wind})
    np.testing.assert_allclose(values(started(SEEN, trained)[0], seen), wanted, atol=1e-5)


def test_new_entries_get_statistics_of_their_own_and_a_resume_is_exact():
    old = train(task(SEEN), network=sf.MLP(**SMALL), steps=400).policy
    env, seen = task(SEEN | {"a_mass": Box(500, 600, (1,))}), Recorder()
    job = {"start_from": old, "network": sf.MLP(critic_only="a_mass"), "steps": 120}
    whole = train(env, sf.PPO(n_steps=5), hooks=seen, **job).policy
    masses = np.concatenate([rollout.observations[:, 0] for rollout in seen.rollouts])
    _, mean, variance = whole._state.normaliser.moments
    assert (mean[0], variance[0]) == pytest.approx((masses.mean(), masses.var()), rel=0.05)

    with pytest.raises(KeyboardInterrupt):
        train(env, sf.PPO(n_steps=5), hooks=Interrupt(80), out="run", **job)
    resumed = sf.resume("run", env=env, drop_hooks=True, verbose=False).policy
    np.testing.assert_array_equal(weights(resumed), weights(whole))
    with pytest.raises(sf.EnvError, match="observation space"):
        sf.resume("run", env=task(SEEN | {"a_mass": ACTION}), steps=200, drop_hooks=True)


@pytest.mark.parametrize("declared", [False, True])
def test_a_symmetric_policy_gets_the_map_of_a_new_entry_and_stays_symmetric(declared):
    swap = {"order": [1, 0]}
    maps = {"observation": {"b": swap, "d": 2}, "action": swap}
    old = train(task(SEEN), network=sf.MLP(**SMALL, symmetry=maps), steps=40).policy
    maps["observation"]["a"], entries = {"signs": [1, -1]}, SEEN | {"a": ACTION}

    def env():
        made = task(entries)()
        made.symmetry = maps if declared else None
        return made

    network = sf.MLP(critic_only="a") if declared else sf.MLP(critic_only="a", symmetry=maps)
    events, seen = Recorder(), sample(entries, 0)
    new = train(env, start_from=old, network=network, steps=40, hooks=events).policy
    np.testing.assert_array_equal(events.events[0].policy.predict(seen), old.predict(seen))
    mirrored = seen | {"a": seen["a"] * [1, -1], "b": seen["b"][:, ::-1]}
    np.testing.assert_allclose(new.value(mirrored), new.value(seen), atol=1e-5)
    with pytest.raises(sf.SettingError, match="another symmetry"):
        started(SEEN, old, sf.MLP(symmetry=maps | {"action": 2}))


@pytest.mark.parametrize("kind", ["cnn", "modules"])
def test_a_pytorch_actor_is_kept_too(kind):
    seen, asked = SEEN | {"picture": IMAGE}, sf.CNN(critic_only="a_mass")
    network = sf.CNN(cnn_features=4, share_trunk=False)
    if kind == "modules":
        seen = SEEN
        network = sf.Modules(critic=Joined(4), **SMALL)
        asked = sf.Modules(critic=Joined(6), critic_only="a_mass")
    old = shaken(train(task(seen), network=network, steps=40).policy)
    first, _ = started(seen | {"a_mass": ACTION}, old, asked)
    np.testing.assert_array_equal(first.predict(sample(seen, 0)), old.predict(sample(seen, 0)))


class Joined(nn.Linear):
    def __init__(self, inputs):
        super().__init__(inputs, 1)

    def forward(self, observation):
        return super().forward(torch.cat(list(observation.values()), dim=1))


@pytest.mark.parametrize(
    ("entries", "hidden", "error", "message"),
    [
        (OLD | {"e": ACTION}, None, sf.SettingError, r"would read \['b', 'd', 'e'\].*critic_only"),
        (OLD, (), sf.SettingError, "would read .*c_wind"),
        (OLD, "c_wind,d", sf.SettingError, r"would read \['b'\].*imitate"),
        (OLD, "c_wnid", sf.SettingError, "'c_wnid', which the observation lacks"),
        (SEEN | {"b": Box(0, 1, (3,))}, None, sf.EnvError, "observation space"),
    ],
)
def test_a_change_in_what_the_actor_sees_is_refused(trained, entries, hidden, error, message):
    with pytest.raises(error, match=message):
        started(entries, trained, None if hidden is None else sf.MLP(critic_only=hidden))


def test_a_shared_trunk_cannot_get_entries_for_the_critic():
    old = train(task(SEEN), network=sf.MLP(shared_layers=[4]), steps=40).policy
    with pytest.raises(sf.SettingError, match=r"shares a trunk.*imitate"):
        started(OLD, old, sf.MLP(critic_only="c_wind"))


def test_the_first_updates_keep_the_actors_skill_when_the_critic_loses_what_it_relied_on():
    def env(hidden):
        def draw(rng):
            return {key: np.float32(rng.uniform(-1, 1, 1)) for key in ("goal", hidden)}

        def pay(seen, action):
            return 10 * seen[hidden][0] + (abs(action[0] - seen["goal"][0]) < 0.2)

        number = Box(-1, 1, (1,))
        return partial(Bandit, Dict({"goal": number, hidden: number}), number, draw, pay)

    network = sf.MLP(actor_layers=[16], critic_layers=[16], critic_only="luck")
    job = {"steps": 2_000, "network": network, "verbose": False}
    old, seen = sf.imitate(env("luck"), lambda seen: seen["goal"], **job), Recorder()
    job = {"start_from": old, "network": sf.MLP(critic_only="wind"), "steps": 8_192}
    train(env("wind"), hooks=seen, **job)
    goals = np.linspace(-1, 1, 21)[:, None]
    for event in seen.of(sf.UpdateEvent):
        assert np.abs(event.policy.predict({"goal": goals}) - goals).max() < 0.2
    first, *_, last = seen.metric("explained_variance")
    assert (first < 0.1, last > 0.95) == (True, True)
