"""Every kind of space, nested, with and without action masks."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from helpers.envs import Bandit, Constant, Sampled
from helpers.runs import NARROW, Recorder, shaken, train
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.policy.actor import Actor

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
leaves = st.one_of(
    st.builds(Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(
        lambda shape, n, start: MultiDiscrete(
            np.full(shape or 1, n), start=np.full(shape or 1, start)
        ),
        shapes,
        st.integers(1, 4),
        st.integers(-2, 2),
    ),
    st.builds(MultiBinary, st.integers(1, 4) | shapes.filter(len)),
    st.builds(
        Box,
        st.sampled_from([-np.inf, -2, 0.5]),
        st.sampled_from([1, 7, np.inf]),
        shapes,
        st.sampled_from([np.float16, np.float32, np.float64]),
    ),
    st.builds(Box, st.just(0), st.just(1), shapes, st.sampled_from([np.uint8, np.int64, np.bool_])),
)
spaces = st.recursive(
    leaves,
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(st.sampled_from(["b", "a", "é.1"]), parts, min_size=1).map(
            lambda named: Dict(list(named.items()))
        )
    ),
    max_leaves=5,
)


def batched(space, elements):
    return concatenate(space, elements, create_empty_array(space, len(elements)))


@given(spaces, spaces, st.sampled_from([sf.PPO(), sf.TRPO(cg_max_steps=3)]), st.booleans())
def test_any_nested_space_trains_saves_loads_and_predicts(
    tmp_path_factory, observations, actions, algorithm, vector
):
    def env():
        return Sampled(observations, actions)

    out, source = (
        tmp_path_factory.mktemp("run"),
        gym.vector.SyncVectorEnv([env] * 2) if vector else env,
    )
    run = train(
        source, algorithm, steps=60, out=out, network=sf.MLP(actor_layers=[5], log_std_init=0)
    )
    policy = sf.load(out)
    assert (policy.observation_space, policy.action_space) == (observations, actions)
    assert sf.evaluate(policy, source, episodes=1).lengths == [5]

    seen = [env().reset(seed=seed)[0] for seed in range(3)]
    together = policy.predict(batched(observations, seen))
    assert batch_space(actions, 3).contains(together) or isinstance(
        actions, Dict | Tuple | MultiDiscrete
    )
    for observation, action in zip(seen, iterate(batch_space(actions, 3), together), strict=True):
        alone = run.policy.predict(observation)
        assert actions.contains(alone)
        np.testing.assert_equal(alone, action)
        assert np.isfinite(policy.log_prob(observation, alone))


@settings(max_examples=100)
@given(spaces)
def test_the_network_reads_what_gymnasium_would_flatten_to(space):
    policy = train(lambda: Sampled(space, Discrete(2)), steps=1, norm_obs=False).policy
    observation, _ = Sampled(space, Discrete(2)).reset(seed=0)
    raw, _ = policy._state.observations.read(observation)
    expected = gym.spaces.flatten(space, observation).astype(np.float32)
    np.testing.assert_array_equal(Actor(policy._state).inputs(raw).numbers[0], expected)


def test_only_the_numbers_of_a_box_are_normalised():
    space = Tuple([Discrete(2, start=7), Box(100, 200, (1,)), MultiBinary(1)])
    state = train(lambda: Sampled(space, Discrete(2)), steps=3000).policy._state
    raw, _ = state.observations.read((8, [179.0], [1]))
    np.testing.assert_allclose(Actor(state).inputs(raw).numbers, [[0, 1, 1, 1]], atol=0.05)


@pytest.mark.parametrize(
    "algorithm", [sf.PPO(n_steps=64), sf.TRPO(n_steps=64)], ids=["ppo", "trpo"]
)
def test_every_part_of_a_dict_action_is_learnt(algorithm):
    observations = Dict(want=MultiDiscrete([3, 2], start=[-1, 0]), noise=Box(-1, 1, (2,)))
    actions = Dict(gear=Discrete(3, start=-1), lights=MultiBinary(2), pedal=Box(1000, np.inf, ()))

    def pay(observation, action):
        gear, light = observation["want"]
        lights = (action["lights"] == [light, 1 - light]).sum()
        return (action["gear"] == gear) + lights - abs(action["pedal"] - 1002 - gear)

    def draw(rng):
        return {"want": rng.integers([-1, 0], 2), "noise": rng.uniform(-1, 1, 2)}

    def env():
        return Bandit(observations, actions, draw, pay)

    assert (
        sf.evaluate(
            train(env, algorithm, network=NARROW, steps=20_000).policy, env, episodes=40
        ).mean
        > 2.8
    )


def test_bits_are_sampled_as_log_prob_says():
    policy = shaken(train(lambda: Constant(action_space=MultiBinary(2)), steps=12).policy)
    probabilities = np.exp(policy.log_prob(np.zeros((4, 1)), [[0, 0], [0, 1], [1, 0], [1, 1]]))
    samples = policy.predict(np.zeros((40_000, 1)), False, rng=np.random.default_rng(0))
    assert np.ptp(probabilities) > 0.05
    np.testing.assert_allclose(np.bincount(samples @ [2, 1]) / 40_000, probabilities, atol=0.008)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (
            Dict(pos=Discrete(2), goal=Text(5)),
            Discrete(2),
            r"observation space's 'goal' is a Text",
        ),
        (
            Discrete(2),
            Tuple([gym.spaces.Sequence(Discrete(2))]),
            r"action space\[0\] is a Sequence",
        ),
        (Discrete(2), Dict(), "action space has size 0"),
        (Discrete(10**9), Discrete(2), "limits are 1 to 100,000"),
    ],
)
def test_another_space_is_refused_by_name(observations, actions, message):
    with pytest.raises(sf.EnvError, match=message):
        train(lambda: Sampled(observations, actions))


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        ({"a": 0}, r"no array\['b'\]"),
        ({"a": 0, "b": [0.0]}, r"shape \(1,\)\['b'\]"),
        ({"a": 2, "b": [0.0, 0.0]}, r"observation\['a'\] is 2, which is not in Discrete\(2\)"),
        ({"a": 0, "b": [0.0, np.nan]}, r"observation\['b'\] has nan at index 1"),
    ],
)
def test_an_observation_outside_its_space_is_named(observation, message):
    space = Dict(a=Discrete(2), b=Box(-1, 1, (2,)))
    with pytest.raises(sf.EnvError, match=message):
        train(lambda: Bandit(space, Discrete(2), lambda _: observation, lambda *_: 0), steps=10)


class Masked(Constant):
    """A few choices are allowed, and they change at each step."""

    def __init__(self, by="method", action_space=None, stuck_at=None):
        super().__init__(terminates=True, action_space=action_space or Discrete(2000, start=5))
        self.by, self.stuck_at = by, stuck_at
        if by == "observation":
            flags = Box(0, 1, (2000,), np.int8)
            self.observation_space = Dict(action_mask=flags, observation=self.observation_space)
        if by == "method":
            self.action_masks = lambda: self.mask

    def draw(self):
        self.mask = np.zeros(2000, np.int8)
        self.mask[self.np_random.integers(2000, size=3)] = self.t not in (
            self.length,
            self.stuck_at,
        )
        return {"action_mask": self.mask} if self.by == "info" else {}

    def seen(self, observation):
        if self.by == "observation":
            return {"action_mask": self.mask, "observation": observation}
        return observation

    def reset(self, **options):
        observation, info = super().reset(**options)[0], self.draw()
        return self.seen(observation), info

    def step(self, action):
        assert self.mask[action - 5], "a masked action was taken"
        observation, *rest, _ = super().step(action)
        info = self.draw()
        return self.seen(observation), *rest, info


@pytest.mark.parametrize("by", ["method", "info", "observation"])
@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_no_masked_action_is_taken_in_training_or_evaluation(by, mode):
    def env():
        if mode:
            return gym.vector.SyncVectorEnv([lambda: Masked(by)] * 3, autoreset_mode=mode)
        return gym.Wrapper(Masked(by))

    seen, small = Recorder(), sf.MLP(actor_layers=[4])
    train(
        env,
        sf.PPO(n_steps=9, learning_rate=0),
        network=small,
        steps=300,
        eval_every=100,
        hooks=seen,
    )
    assert seen.of(sf.EvaluationEvent)
    # The update sees the masks too: each state has about three equally likely choices.
    assert seen.metric("entropy") == pytest.approx(np.log(3), abs=0.02)
    assert np.abs(seen.metric("kl")).max() < 1e-9


@pytest.mark.parametrize("engine", ["compiled", "torch"])
def test_predict_and_log_prob_keep_to_a_mask(engine, tmp_path):
    train(Masked, sf.TRPO(), steps=100, out=tmp_path, engine=engine)
    policy, masks = sf.load(tmp_path, engine=engine), np.eye(2000, dtype=bool)[[7, 1999]]
    assert policy.predict([[0], [0]], False, action_masks=masks).tolist() == [12, 2004]
    assert policy.predict([0], action_masks=masks[0].tolist()) == 12
    assert policy.log_prob([[0], [0]], [12, 12], action_masks=masks).tolist() == [0, -np.inf]
    with pytest.raises(sf.SettingError, match="trained with action masks"):
        policy.predict([0])
    for mask, message in ((masks[0] & False, "allows no action"), ([1, 0], "2 flags.*needs 2,000")):
        for ask in (policy.predict, lambda o, **mask: policy.log_prob(o, 5, **mask)):
            with pytest.raises(sf.SettingError, match=message):
                ask([0], action_masks=mask)
    with pytest.raises(sf.EnvError, match="gave no action mask"):
        sf.evaluate(policy, Masked(by="neither"))


def test_a_mask_may_be_flat_or_nested():
    space = Dict(a=MultiDiscrete([2, 3]), b=Box(-1, 1, (1,)), c=MultiBinary(2), d=Discrete(1))
    policy = train(lambda: Constant(action_space=space), steps=10).policy
    nested = {"a": ([0, 1], [1, 0, 0]), "c": [[0, 1], [1, 0]], "d": None}
    for mask in (nested, [0, 1, 1, 0, 0, 0, 1, 1, 0, 1]):
        for seed in range(10):
            action = policy.predict([0], False, action_masks=copy.deepcopy(mask), rng=seed)
            assert (action["a"].tolist(), action["c"].tolist()) == ([1, 0], [1, 0])


def test_a_mask_that_allows_nothing_is_a_named_error():
    with pytest.raises(
        sf.EnvError, match="Environment 0, step 3: the action mask allows no action"
    ):
        train(lambda: Masked(stuck_at=3), steps=1000)


@pytest.mark.parametrize("by", ["method", "observation"])
def test_masks_can_be_ignored(by):
    with pytest.raises(sf.EnvError, match="a masked action was taken"):
        train(lambda: Masked(by), steps=100, action_masks=False)


TINY = sf.MLP(actor_layers=[4], critic_layers=[4])


def test_a_saved_policy_reads_the_mask_from_the_observation(tmp_path):
    train(lambda: Masked("observation"), steps=20, network=TINY, out=tmp_path)
    policy, masks = sf.load(tmp_path), np.eye(2000)[[7, 1999]]
    batch = {"action_mask": masks, "observation": [[0], [0]]}
    assert policy.predict(batch, False).tolist() == policy.step(batch)[0].tolist() == [12, 2004]
    assert policy.log_prob(batch, [12, 12]).tolist() == [0, -np.inf]
    two = {"action_mask": masks.sum(axis=0), "observation": [0]}
    assert policy.predict(two, False, action_masks=np.arange(2000) > 7) == 2004  # Both apply.
    for flags, message in ((0 * masks, "allows no action"), (masks - 1, "mask holds -1")):
        with pytest.raises(sf.SettingError, match=message):
            policy.predict(batch | {"action_mask": flags})


def test_of_stacked_frames_the_latest_mask_counts():
    run = train(lambda: Masked("observation"), steps=40, network=TINY, frame_stack=2)
    stacked = {"action_mask": np.eye(2000)[[7, 1999]], "observation": [[0], [0]]}
    assert run.policy.predict(stacked, False) == 2004


def test_a_nested_mask_in_the_observation_goes_by_its_keys():
    actions = Dict([("b", Discrete(3)), ("c", Box(-1, 1, (1,))), ("a", Discrete(2))])
    space = Dict(action_mask=Dict([("a", MultiBinary(2)), ("b", MultiBinary(3))]))
    seen = {"action_mask": {"a": [1, 0], "b": [0, 0, 1]}}
    env = Bandit(space, actions, lambda _: seen, lambda _, took: (took["a"], took["b"]) == (0, 2))
    assert sf.evaluate(train(env, steps=10).policy, env, deterministic=False).mean == 1


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ({"action_space": Discrete(3)}, {}, "2,000 flags.*needs 3.*action_masks=False"),
        ({}, {"wrappers": "FlattenObservation"}, "flattens or drops.*action_masks=False"),
        ({}, {"network": sf.MLP(critic_only=["action_mask"])}, "Remove it from critic_only"),
    ],
)
def test_a_mask_in_the_observation_that_cannot_be_used_is_refused(env, settings, message):
    with pytest.raises(sf.SurefootError, match=message):
        train(lambda: Masked("observation", **env), steps=10, **settings)
