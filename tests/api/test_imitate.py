"""`imitate` copies an expert, and training goes on from there."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers.envs import Bandit, Constant
from helpers.runs import Recorder, train

import surefoot as sf
from surefoot.training import cloning

QUICK = {"steps": 2_000, "network": sf.MLP(actor_layers=(32,), critic_layers=(32,))}
QUICK |= {"verbose": False}
SEEN = Box(100, 300, (2,))
MIXED = Dict(gear=Discrete(3, start=-1), pedal=Box(20, 50, (1,)), lights=MultiBinary(2))


def draw(rng):
    return rng.uniform(100, 300, 2).astype(np.float32)


def driver(observation):
    x, y = observation
    return {"gear": int(x > 150) + int(x > 250) - 1, "pedal": [y / 5], "lights": observation > 200}


def pay(observation, action):
    wanted = driver(observation)
    miss = abs(action["pedal"][0] - min(wanted["pedal"][0], 50)) / 30
    return (action["gear"] == wanted["gear"]) + np.mean(action["lights"] == wanted["lights"]) - miss


def driving():
    return Bandit(SEEN, MIXED, draw, pay)


@pytest.mark.parametrize("recorded", [False, True])
def test_every_kind_of_action_is_copied(recorded):
    observations = [draw(np.random.default_rng(seed)) for seed in range(500)]
    expert = (observations, list(map(driver, observations))) if recorded else driver
    policy = sf.imitate(driving, expert, **QUICK)
    assert sf.evaluate(policy, driving, episodes=200).mean > 1.93  # of 2


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_an_expert_is_copied_in_a_vector_environment_and_asked_only_about_real_steps(mode):
    class Ends(Bandit):
        def step(self, action):
            return np.zeros(2, np.float32), *super().step(action)[1:]

    def expert(observation):
        assert observation in SEEN  # The last observation of an episode is not.
        return driver(observation)

    env = gym.vector.SyncVectorEnv([lambda: Ends(SEEN, MIXED, draw, pay)] * 3, autoreset_mode=mode)
    policy = sf.imitate(env, expert, **QUICK)
    assert sf.evaluate(policy, driving, episodes=200).mean > 1.93


def test_the_critic_has_the_known_value_and_the_seed_decides_the_policy():
    def made(seed):
        job = QUICK | {"steps": 10_000, "gamma": 0.8, "env_kwargs": {"reward": 30.0}}
        return sf.imitate(Constant, lambda _: 1, seed=seed, **job)

    policy = made(0)
    assert policy.value([0.0]) == pytest.approx(30 / (1 - 0.8), rel=0.05)
    assert np.array_equal(policy._state.parameters, made(0)._state.parameters)


@pytest.mark.parametrize("network", [QUICK["network"], sf.MLP(shared_layers=[8])])
def test_fitting_the_critic_moves_neither_the_actor_nor_the_normaliser(network, monkeypatch):
    given, fit = [], cloning.fit_critic
    monkeypatch.setattr(cloning, "fit_critic", lambda *a: given.append(a[0]) or fit(*a))
    state = sf.imitate(driving, driver, **QUICK | {"network": network})._state
    size = state.architecture.spans["actor"].stop
    assert np.array_equal(state.parameters[:size], given[0].parameters[:size])
    assert not np.array_equal(state.parameters[size:], given[0].parameters[size:])
    assert state.normaliser is given[0].normaliser


def test_a_cnn_copies_an_expert_that_reads_an_image_and_trains_on(monkeypatch):
    def picture(rng):
        image = rng.integers(0, 60, (16, 16, 1), np.uint8)
        image[rng.choice([3, 12])] = 255
        return image

    def is_high(image):
        return int(image[3].min() == 255)

    def env():
        space = Box(0, 255, (16, 16, 1), np.uint8)
        return Bandit(space, Discrete(2), picture, lambda image, action: action == is_high(image))

    monkeypatch.setattr("surefoot.algorithms.cloning.ACTOR_STEPS", 1)
    clone = sf.imitate(env, is_high, steps=100, network=sf.CNN(cnn_features=32), verbose=False)
    trained = train(env, steps=64, start_from=clone).policy
    assert [sf.evaluate(policy, env, episodes=20).mean for policy in (clone, trained)] == [1, 1]


class Recall(gym.Env):
    """The first of four observations shows a cue, and every later action should repeat it."""

    observation_space = Dict(shown=Box(-1, 1, (1,)), cue=Discrete(2))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return {"shown": np.float32([2 * self.cue - 1]), "cue": self.cue}, {}

    def step(self, action):
        self.t += 1
        seen = {"shown": np.float32([0]), "cue": self.cue}
        return seen, float(action == self.cue), self.t == 4, False, {}


@pytest.mark.parametrize("recorded", [False, True])
def test_a_cell_learns_to_remember_what_the_expert_can_see(recorded):
    cues, starts = np.repeat([0, 1, 1, 0, 1], 4), np.arange(20) % 4 == 0
    recording = {"shown": (starts * (2 * cues - 1.0))[:, None], "cue": cues}, cues, starts
    network = sf.Recurrent(hidden_size=8, actor_layers=[], critic_layers=[], critic_only=["cue"])
    expert = recording if recorded else lambda seen: seen["cue"]
    policy = sf.imitate(Recall, expert, steps=400, network=network, verbose=False)
    assert sf.evaluate(policy, Recall, episodes=20).mean == 4


def test_the_noise_suits_the_task_and_training_keeps_the_score():
    def narrow():
        def hits(seen, action):
            return float(abs(action[0] - (seen[0] - 200) / 200) < 0.15)

        return Bandit(SEEN, Box(-1, 1, (1,)), draw, hits)

    clone, seen = sf.imitate(narrow, lambda seen: (seen[:1] - 200) / 200, **QUICK), Recorder()
    assert 0.03 < np.exp(clone._state.architecture.network.log_std_init) < 0.15
    train(narrow, steps=10_000, start_from=clone, hooks=seen)
    assert seen.metric("kl").max() < 0.1
    assert seen.metric("learning_rate")[0] == pytest.approx(0.03 * 1e-3)
    for event in seen.of(sf.UpdateEvent):
        assert sf.evaluate(event.policy, narrow, episodes=50).mean == 1


class OneForbidden(Bandit):
    def __init__(self):
        super().__init__(SEEN, Discrete(3), draw, lambda _, action: -float(action))

    def action_masks(self):
        return [self.observation[0] > 200, True, True]


def test_an_expert_can_see_the_mask_and_must_obey_it():
    policy = sf.imitate(OneForbidden, lambda _, action_masks: action_masks.argmax(), **QUICK)
    assert policy.predict([250, 200], action_masks=[1, 1, 1]) == 0
    assert policy.predict([150, 200], action_masks=[0, 1, 1]) == 1
    with pytest.raises(sf.SettingError, match="mask forbids"):
        sf.imitate(OneForbidden, lambda _: 0, **QUICK)


def test_an_expert_that_knows_more_than_the_observation_is_pointed_out():
    class Secret(Bandit):
        def __init__(self):
            super().__init__(Discrete(1), Discrete(5), self.hide, lambda _, a: a == self.secret)

        def hide(self, rng):
            self.secret = rng.integers(5)
            return 0

    env = Secret()
    with pytest.warns(UserWarning, match="nothing but the observation"):
        sf.imitate(env, lambda _: env.secret, **QUICK)


@pytest.mark.parametrize(
    ("expert", "settings", "message"),
    [
        (3, {}, "function from an observation"),
        ((np.zeros((5, 3)), np.zeros((4, 1))), {}, "5 observations and 4 actions"),
        ((np.full((1, 3), np.nan), np.zeros((1, 1))), {}, "row 0 of the recording"),
        (lambda _: [np.nan], {}, "finite"),
        (lambda _: (np.zeros(1), None), {}, "The expert returned"),
        (lambda _: np.zeros((2, 1)), {}, "one action"),
        ((np.zeros((2, 3)), np.zeros((2, 1))), {"network": sf.Recurrent()}, "where each episode"),
        *(
            ((np.zeros((2, 3)), np.zeros((2, 1)), starts), {}, "episode_starts must be 2 flags")
            for starts in ([False, True], [True], [1, 2], "ab", [[1], [0, 1]], None)
        ),
        (lambda _: 1 / 0, {}, "(?s)The expert failed.*ZeroDivisionError"),
    ],
)
def test_bad_input_is_named(expert, settings, message):
    with pytest.raises(sf.SettingError, match=message):
        sf.imitate(**{"env": "Pendulum-v1", "expert": expert} | QUICK | settings)


def following(space, middle, size):
    """The right action is `middle` ± `size`. A step earns 1 less its miss, in units of `size`."""

    def expert(seen):
        return np.array([middle + size * (float(seen[0]) - 200) / 100])

    def pay(seen, action):
        return 1 - abs(action[0] - expert(seen)[0]) / size

    return (lambda: Bandit(SEEN, space, draw, pay)), expert


@pytest.mark.parametrize(
    ("low", "high", "middle", "size", "rescale"),
    [
        (-np.inf, np.inf, 2000, 500, None),
        (-np.inf, np.inf, 0, 1e-3, None),
        (0, np.inf, 1e9, 50, None),
        (-1000, 1000, 3, 1, None),
        (-1e5, 1e5, 40, 20, False),
    ],
)
def test_actions_of_any_scale_are_copied_saved_and_trained_on(
    low, high, middle, size, rescale, tmp_path
):
    env, expert = following(Box(low, high, (1,), np.float64), middle, size)
    sf.imitate(env, expert, rescale_actions=rescale, **QUICK).save(tmp_path / "clone")
    assert sf.evaluate(sf.load(tmp_path / "clone"), env, episodes=50).mean > 0.98
    trained = train(env, steps=2_000, start_from=tmp_path / "clone").policy
    assert sf.evaluate(trained, env, episodes=50).mean > 0.95


def test_placeholder_bounds_are_refused_here_too():
    with pytest.raises(sf.SettingError, match="rescale_actions=False"):
        sf.imitate(*following(Box(-1e5, 1e5, (1,)), 0, 1), **QUICK)


def test_a_mask_in_the_observation_binds_the_expert_the_recording_and_the_clone():
    space, masks = Dict(action_mask=MultiBinary(3)), np.array([[0, 1, 1], [1, 1, 0]])

    def env():
        def pay(seen, action):
            assert seen["action_mask"][action]
            return -action

        return Bandit(space, Discrete(3), lambda rng: {"action_mask": rng.choice(masks)}, pay)

    for expert in (lambda _, action_masks: action_masks.argmax(), ({"action_mask": masks}, [1, 0])):
        policy = sf.imitate(env, expert, **QUICK | {"steps": 100})
        assert policy.predict({"action_mask": [*masks, [0, 0, 1]]}).tolist() == [1, 0, 2]
    with pytest.raises(sf.SettingError, match=r"row 1 of the recording.*forbids"):
        sf.imitate(env, ({"action_mask": masks}, [1, 2]), **QUICK)


class Alternating(Constant):
    """Pays for each change between the actions 0 and 1, and does not show the last action."""

    def __init__(self):
        super().__init__(20, action_space=Discrete(4))
        self.last = 0

    def step(self, action):
        changed, self.last = {action, self.last} == {0, 1}, action
        observation, _, *rest = super().step(action)
        return observation, float(changed), *rest


def test_the_clone_of_an_expert_that_must_be_random_samples_its_actions(recwarn):
    rng = np.random.default_rng(0)
    policy = sf.imitate(Alternating, lambda _: rng.integers(2), **QUICK)
    assert not policy.deterministic
    assert sf.evaluate(policy, Alternating).mean > 7
    assert not recwarn
