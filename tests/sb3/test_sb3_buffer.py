"""`model.rollout_buffer` and the tensors in a callback's locals, beside SB3's."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers.beside_sb3 import PENDULUM, SMALL, Events, train_both, weights
from helpers.envs import Sampled

import surefoot as sf
from surefoot.sb3 import PPO, MaskablePPO, RecurrentPPO
from surefoot.sb3.common.env_util import make_vec_env
from surefoot.sb3.common.wrappers import ActionMasker

ARRAYS = ("observations", "actions", "rewards", "episode_starts", "values", "log_probs")
CARTPOLE = partial(gym.make, "CartPole-v1", max_episode_steps=11)


def assert_same_records(records):
    ours, theirs = records[: len(records) // 2], records[len(records) // 2 :]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("env", "classes", "policy", "settings"),
    [
        (PENDULUM, (PPO, sb3.PPO), "MlpPolicy", {}),
        (
            lambda: ActionMasker(CARTPOLE(), lambda env: [env.unwrapped.state[2] < 0.03, True]),
            (MaskablePPO, sb3_contrib.MaskablePPO),
            "MlpPolicy",
            {},
        ),
        (
            CARTPOLE,
            (RecurrentPPO, sb3_contrib.RecurrentPPO),
            "MlpLstmPolicy",
            {"learning_rate": 0.0, "policy_kwargs": {"lstm_hidden_size": 8}},
        ),
    ],
)
def test_the_buffer_and_the_locals_hold_what_sb3s_hold(env, classes, policy, settings):
    records = []

    def look(self, names=ARRAYS):
        buffer = self.locals["rollout_buffer"]
        assert buffer is self.model.rollout_buffer
        masks = ["action_masks"] * hasattr(buffer, "action_masks")
        found = {name: getattr(buffer, name) for name in (*names, *masks, "pos", "full")}
        found |= {name: self.locals.get(name) for name in ("log_probs", "obs_tensor", "dones")}
        if not buffer.full or classes[0] is PPO:  # sb3-contrib leaves the last step's there.
            found["values in locals"] = self.locals["values"]
        records.append(copy.deepcopy(found))

    end = partial(look, names=(*ARRAYS, "advantages", "returns"))
    train_both(env, 48, classes, policy, settings, step=look, end=end)
    assert len(records) == 2 * (24 + 2)
    assert_same_records(records)


def reward_and_recompute(self):
    buffer = self.model.rollout_buffer
    buffer.rewards += 9 * buffer.observations[..., 0]
    buffer.compute_returns_and_advantage(self.locals["values"], dones=self.locals["dones"])


def reward_an_earlier_step(self):
    buffer = self.model.rollout_buffer
    if buffer.pos >= 3:
        buffer.rewards[buffer.pos - 3] += 20 * self.locals["new_obs"][:, 1]


def change_advantages_and_returns(self):
    buffer = self.model.rollout_buffer
    buffer.advantages = -buffer.advantages
    buffer.returns[::2] += 80


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "events",
    [
        {"end": reward_and_recompute},
        {"step": reward_an_earlier_step},
        {"end": change_advantages_and_returns},
    ],
)
def test_an_edit_is_trained_on_as_in_sb3(events):
    model, theirs = train_both(PENDULUM, **events)
    np.testing.assert_allclose(weights(model), weights(theirs), atol=2e-5)
    assert np.abs(weights(model) - weights(train_both(PENDULUM)[0])).max() > 1e-2


def test_rewards_edited_too_late_change_nothing_as_in_sb3_and_are_named():
    def edit(self):
        self.model.rollout_buffer.rewards[3] += 50

    with pytest.warns(UserWarning, match="not trained on.*compute_returns_and_advantage"):
        model, theirs = train_both(PENDULUM, end=edit)
    np.testing.assert_allclose(weights(model), weights(theirs), atol=2e-5)


def test_reading_the_buffer_changes_no_weight():
    def trained(callback):
        space = Dict(a=Box(0, 255, (2, 3), np.uint8), b=Discrete(3))
        env = make_vec_env(lambda: Sampled(space, Discrete(2)), 2)
        env.observation_space.seed(0)
        return PPO("MultiInputPolicy", env, **SMALL).learn(48, callback)

    quiet = trained(None)
    watched = trained(Events(step=lambda self: self.model.rollout_buffer.rewards))
    np.testing.assert_array_equal(weights(quiet), weights(watched))
    np.testing.assert_array_equal(quiet.rollout_buffer.returns, watched.rollout_buffer.returns)
    assert quiet.rollout_buffer.observations["a"].shape == (12, 2, 2, 3)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ({"end": lambda self: self.model.rollout_buffer.actions.fill(0)}, "rollout_buffer.actions"),
        ({"end": lambda self: self.model.rollout_buffer.observations.fill(0)}, "observations"),
        ({"end": lambda self: self.model.rollout_buffer.returns.fill(np.nan)}, "stay finite"),
        ({"end": lambda self: self.model.rollout_buffer.get()}, "rollout_buffer.get"),
        ({"step": lambda self: self.locals["actions"].fill(7)}, r'locals\["actions"\]'),
    ],
)
def test_an_edit_that_would_not_be_trained_on_is_refused(events, message):
    with pytest.raises(sf.SettingError, match=message):
        PPO("MlpPolicy", PENDULUM(), **SMALL).learn(12, Events(**events))
