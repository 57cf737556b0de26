"""The adapter's MaskablePPO, beside sb3-contrib's and together with its helpers."""

import copy
import inspect
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers.beside_sb3 import named, weights
from stable_baselines3.common import env_util, vec_env

import surefoot as sf
from surefoot.cli import main
from surefoot.policy.policy import state_of
from surefoot.sb3 import PPO, MaskablePPO
from surefoot.sb3.common.env_util import make_vec_env
from surefoot.sb3.common.maskable.callbacks import MaskableEvalCallback
from surefoot.sb3.common.maskable.evaluation import evaluate_policy
from surefoot.sb3.common.maskable.policies import MaskableActorCriticPolicy
from surefoot.sb3.common.maskable.utils import get_action_masks, is_masking_supported
from surefoot.sb3.common.wrappers import ActionMasker

SMALL = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, "learning_rate": 1e-2, "seed": 0}
SPACES = [Discrete(5), MultiDiscrete([3, 4]), MultiBinary(3)]
LIBRARIES = ["surefoot.sb3", "sb3_contrib"]


class Rules(gym.Env):
    """Allows other actions at each step, and counts the forbidden ones that are taken."""

    observation_space = Box(-1, 1, (3,))

    def __init__(self, action_space=SPACES[0]):
        self.action_space, self.forbidden, self.steps = copy.deepcopy(action_space), 0, 0
        if isinstance(action_space, MultiBinary):
            self.widths = [2] * action_space.n
        else:
            self.widths = [action_space.n] if action_space.shape == () else action_space.nvec

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def step(self, action):
        choices = np.ravel(action).astype(int)
        self.forbidden += not all(part[i] for part, i in zip(self.allowed, choices, strict=True))
        self.time, self.steps = self.time + 1, self.steps + 1
        return self.draw(), float(choices.sum()), False, self.time == 7, {}

    def draw(self):
        rng = self.np_random
        self.allowed = [rng.permutation(n) < rng.integers(1, n + 1) for n in self.widths]
        return rng.uniform(-1, 1, 3).astype(np.float32)

    def flags(self):
        return np.concatenate(self.allowed)


class Masked(Rules):
    def action_masks(self):
        return self.flags()


def is_marked(path):
    return state_of(sf.load(path)).actions.masked


@pytest.mark.parametrize(
    "path",
    [
        "MaskablePPO",
        "ppo_mask.MaskablePPO",
        "common.maskable.evaluation.evaluate_policy",
        "common.maskable.callbacks.MaskableEvalCallback",
        "common.maskable.utils.get_action_masks",
        "common.maskable.utils.is_masking_supported",
        "common.wrappers.ActionMasker",
    ],
)
def test_signatures_and_defaults(path):
    def parameters(function):
        return [(name, p.default) for name, p in inspect.signature(function).parameters.items()]

    ours, theirs = (named(library, path) for library in LIBRARIES)
    assert parameters(ours) == parameters(theirs)
    for method in ("learn", "predict", "load", "save") if ours is MaskablePPO else ():
        assert parameters(getattr(ours, method)) == parameters(getattr(theirs, method))


@pytest.mark.filterwarnings("error:.*would train differently")
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_sb3_contribs_file_gives_its_actions_and_probabilities(space, capsys):
    theirs = sb3_contrib.MaskablePPO("MlpPolicy", Masked(space), **SMALL).learn(32)
    theirs.save("model")
    assert main(["import", "model"]) == 0
    assert "masked" in capsys.readouterr().out
    (loaded := MaskablePPO.load("model")).save("again")
    assert (is_marked("model.safetensors"), is_marked("again.zip")) == (True, True)

    env = make_vec_env(lambda: Masked(space), 40, seed=0)
    batch, masks = env.reset(), get_action_masks(env)
    expected = theirs.predict(batch, deterministic=True, action_masks=masks)[0]
    assert (expected != theirs.predict(batch, deterministic=True)[0]).any()
    for model in (loaded, loaded.policy, MaskablePPO.load("again")):
        for rows, flags in [(slice(None), masks), (0, masks[0]), (0, masks[:1]), ([0], masks[0])]:
            action = model.predict(batch[rows], deterministic=True, action_masks=flags)[0]
            assert (action.shape, action.tolist()) == (
                expected[rows].shape,
                expected[rows].tolist(),
            )

    tensor = torch.tensor(batch)
    actions, _, log_prob = loaded.policy(tensor, action_masks=torch.tensor(masks).float())
    answers = [one.policy.evaluate_actions(tensor, actions, masks) for one in (loaded, theirs)]
    torch.testing.assert_close(*answers)
    torch.testing.assert_close(log_prob, answers[1][1])
    imported = sf.load("model.safetensors").log_prob(batch, actions.numpy(), action_masks=masks)
    np.testing.assert_allclose(imported, log_prob.detach(), atol=1e-5)
    pair = [one.policy.get_distribution(tensor, masks) for one in (loaded, theirs)]
    for distribution in pair:
        distribution.apply_masking(None)
    torch.testing.assert_close(*(distribution.entropy() for distribution in pair))

    adam = loaded._trainer.learner._engine.optimizer.state()
    ours = loaded._trainer.learner.policy_state.architecture.split(adam.first)["actor.2.bias"]
    moment = theirs.policy.optimizer.state[theirs.policy.action_net.bias]["exp_avg"]
    np.testing.assert_array_equal(ours, moment[1::2] if isinstance(space, MultiBinary) else moment)
    loaded.set_env(env := Masked(space))
    assert (loaded.learn(16, reset_num_timesteps=False).num_timesteps, env.forbidden) == (48, 0)


@pytest.mark.parametrize("space", SPACES[:2], ids=str)
def test_an_update_equals_sb3_contribs(space):
    settings = SMALL | {"n_steps": 50, "batch_size": None, "n_epochs": 5, "ent_coef": 0.1}
    envs = (env_util.make_vec_env(lambda: Masked(space), 2) for _ in range(2))
    theirs = sb3_contrib.MaskablePPO("MlpPolicy", next(envs), **settings)
    model, steps = MaskablePPO("MlpPolicy", next(envs), **settings), []
    model.policy.load_state_dict(theirs.policy.state_dict())
    before = weights(theirs).copy()
    model.learn(100, lambda names, _: steps.append(dict(names)) or True)

    def replay(observation, action_masks):
        step = steps.pop(0)
        np.testing.assert_array_equal(step["action_masks"], action_masks)
        taken = torch.tensor(step["actions"])
        return taken, *theirs.policy.evaluate_actions(observation, taken, action_masks)[:2]

    theirs.policy.forward = replay
    theirs.learn(100)
    assert np.abs(weights(theirs) - before).max() > 1e-2
    np.testing.assert_allclose(weights(model), weights(theirs), atol=2e-5)


@pytest.mark.parametrize("options", [{}, {"activation_fn": torch.nn.GELU}])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_no_forbidden_action_is_taken(space, options):
    env = Masked(space)
    model = MaskablePPO("MlpPolicy", env, policy_kwargs=options, **SMALL)

    def interfere(names, _):
        if names["n_steps"] == 5:
            evaluate_policy(model, env, 1, deterministic=False)
        if names["n_steps"] in (9, 15):
            env.draw()
        return True

    model.learn(32, interfere)
    for _ in range(5):
        env.draw()
        model.learn(16, reset_num_timesteps=False)
    model.save("model")
    MaskablePPO.load("model", env).learn(16)
    assert (env.steps, env.forbidden) == (128 + 14, 0)


@pytest.mark.filterwarnings("ignore:Evaluation environment")
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("source", ["own", "normalised", "subprocess"])
def test_either_librarys_helpers_work(library, source, tmp_path):
    def make():
        return named(library, "common.wrappers.ActionMasker")(Rules(), lambda env: env.flags())

    def vector():
        if source == "subprocess":
            return vec_env.SubprocVecEnv([make, make], start_method="fork")
        if source == "normalised":
            return vec_env.VecNormalize(env_util.make_vec_env(make, 2))
        return make_vec_env(make, 2)

    env, judge = vector(), vector()
    scoring = named(library, "common.maskable.callbacks.MaskableEvalCallback")(
        judge, eval_freq=16, n_eval_episodes=2, best_model_save_path=tmp_path, verbose=0
    )
    policy = named(library, "common.maskable.policies.MaskableActorCriticPolicy")
    model = MaskablePPO(policy, env, **SMALL).learn(64, scoring)
    named(library, "common.maskable.evaluation.evaluate_policy")(model, judge, 2)
    counts = [one.get_attr(name) for one in (env, judge) for name in ("steps", "forbidden")]
    env.close()
    judge.close()
    assert counts == [[32, 32], [0, 0], [21, 21], [0, 0]]
    assert MaskablePPO.load("best_model").num_timesteps in (32, 64)


@pytest.mark.filterwarnings("ignore:This model was trained with action masks")
@pytest.mark.parametrize("use_masking", [True, False])
def test_our_evaluation_equals_sb3_contribs(use_masking):
    model, results = MaskablePPO("MlpPolicy", Masked(), seed=0), []
    for library in LIBRARIES:
        evaluate, seen = named(library, "common.maskable.evaluation.evaluate_policy"), set()
        scores = evaluate(
            model,
            make_vec_env(Masked, 3, seed=4),
            7,
            callback=lambda names, _, seen=seen: seen.add(names["model"]),
            return_episode_rewards=True,
            use_masking=use_masking,
        )
        results.append((scores, seen))
    assert results[0] == results[1]


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_environment_without_masks_needs_use_masking_false():
    env = Rules()
    model = MaskablePPO("MlpPolicy", env, **SMALL)
    assert (is_masking_supported(env), is_masking_supported(Masked())) == (False, True)
    for call in (
        lambda: model.learn(16),
        lambda: evaluate_policy(model, env),
        lambda: get_action_masks(env),
        lambda: model.learn(16, MaskableEvalCallback(Rules()), use_masking=False),
    ):
        with pytest.raises(sf.SettingError, match=r"action_masks.*ActionMasker.*use_masking=False"):
            call()
    assert env.steps == 0
    model = MaskablePPO("MlpPolicy", Rules(), **SMALL)
    scoring = MaskableEvalCallback(Rules(), eval_freq=16, use_masking=False, verbose=0)
    model.learn(32, scoring, use_masking=False).save("unmasked")
    np.testing.assert_array_equal(
        weights(model), weights(PPO("MlpPolicy", Rules(), **SMALL).learn(32))
    )

    model.set_env(env := Masked())
    model.learn(16).save("masked")
    assert (is_marked("unmasked.zip"), is_marked("masked.zip"), env.forbidden) == (False, True, 0)
    with pytest.warns(UserWarning, match="without action_masks"):
        model.predict(np.zeros(3))
    model.learn(32, reset_num_timesteps=False, use_masking=False)
    assert env.forbidden > 0


def test_plain_ppo_ignores_masks_and_neither_class_loads_the_others_file():
    PPO("MlpPolicy", env := Masked(), **SMALL).learn(32).save("plain")
    assert (env.forbidden > 0, is_marked("plain.zip")) == (True, False)
    with pytest.raises(sf.SettingError, match="model of PPO"):
        MaskablePPO.load("plain")
    for cls in (MaskablePPO, sb3_contrib.MaskablePPO):
        cls("MlpPolicy", env).save("masked")
        with pytest.raises(sf.SettingError, match="model of MaskablePPO"):
            PPO.load("masked")


@pytest.mark.parametrize(
    ("mask", "message"),
    [([0] * 5, "allows no action"), ([1] * 4, "has 4 flags"), ([0.5] * 5, "must be true or 1")],
)
def test_a_bad_mask_is_named(mask, message):
    model = MaskablePPO("MlpPolicy", ActionMasker(Rules(), lambda _: mask), **SMALL)
    with pytest.raises(sf.EnvError, match=f"Environment 0.*{message}"):
        model.learn(16)
    for one in (model, model.policy):
        with pytest.raises(sf.SettingError, match=message):
            one.predict(np.zeros(3), action_masks=mask)


def test_what_is_not_supported_is_refused_by_name():
    with pytest.raises(sf.EnvError, match="MaskablePPO needs Discrete"):
        MaskablePPO("MlpPolicy", "Pendulum-v1")
    with pytest.raises(sf.SettingError, match="policy class Mine"):
        MaskablePPO(type("Mine", (MaskableActorCriticPolicy,), {}), Masked())
    with pytest.raises(sf.SettingError, match="cannot be built"):
        MaskableActorCriticPolicy()
    with pytest.raises(sf.SettingError, match=r"action_mask_fn.*'missing'"):
        ActionMasker(Rules(), "missing")


def test_action_masker_takes_a_methods_name():
    env = Rules()
    env.reset(seed=0)
    env.of_env = lambda given: given.flags()
    for name in ("flags", "of_env"):
        np.testing.assert_array_equal(get_action_masks(ActionMasker(env, name)), env.flags())


def test_dict_observations():
    def make():
        space = Dict(a=Rules.observation_space)
        return gym.wrappers.TransformObservation(Masked(), lambda x: {"a": x}, space)

    theirs = sb3_contrib.MaskablePPO("MultiInputPolicy", make(), **SMALL).learn(16)
    theirs.save("model")
    new = MaskablePPO(named("surefoot.sb3", "ppo_mask.MultiInputPolicy"), make())
    new.set_parameters("model")
    scores = [evaluate_policy(one, make_vec_env(make, 2, seed=0)) for one in (new, theirs)]
    assert scores[0] == scores[1]


@pytest.mark.parametrize("library", [PPO, MaskablePPO])
def test_a_mask_in_the_observation_is_only_observed_as_in_sb3(library):
    only_first = {"action_mask": np.array([1, 0, 0, 0, 0], np.int8)}
    space = Dict(action_mask=MultiBinary(5))
    env = gym.wrappers.TransformObservation(Masked(), lambda _: only_first, space)
    model = library("MultiInputPolicy", env, **SMALL).learn(16)
    assert len(np.unique(model.rollout_buffer.actions)) > 1
    assert (env.unwrapped.forbidden == 0) == (library is MaskablePPO)
    with warnings.catch_warnings(action="ignore"):
        assert len({int(model.predict(only_first)[0]) for _ in range(20)}) > 1


def test_a_masked_policy_of_surefoot_train_is_not_loaded_without_its_masks():
    sf.train(Masked(), steps=32, out="run", verbose=False)
    with pytest.raises(sf.SettingError, match=r"action masks\. Load it with MaskablePPO"):
        PPO.load("run")
    env = Masked()
    MaskablePPO.load("run", env, **SMALL).learn(16)
    assert (env.steps, env.forbidden) == (16, 0)


def test_neither_sb3_nor_pytorch_is_needed():
    script = """
import sys
sys.modules.update(torch=None, stable_baselines3=None, sb3_contrib=None)
import gymnasium as gym
from surefoot.sb3 import MaskablePPO
from surefoot.sb3.common.maskable.evaluation import evaluate_policy
from surefoot.sb3.common.wrappers import ActionMasker
env = ActionMasker(gym.make("CartPole-v1"), lambda _: [False, True])
print(evaluate_policy(MaskablePPO("MlpPolicy", env, n_steps=16).learn(16), env)[0])
"""
    assert 7 < float(subprocess.check_output([sys.executable, "-c", script])) < 12
