"""Each first-order algorithm takes the step that its formula gives under autograd."""

import json

import numpy as np
import pytest
import safetensors
import torch
from helpers import oracle
from helpers.runs import Recorder, completed, train, weights
from hypothesis import given, settings

import surefoot as sf
from surefoot.algorithms.advantages import (
    REWARD,
    Discounting,
    Experience,
    RewardChannel,
    Unrolled,
    compute_advantages,
)
from surefoot.algorithms.base import AlgorithmState
from surefoot.algorithms.ppo import adapted_kl_coef
from surefoot.config.run import resolve
from surefoot.engines.architecture import ACTOR, CRITIC

PLAIN = {"normalize_advantage": False, "max_grad_norm": None, "ent_coef": 0.02, "vf_coef": 0.7}
ONE_STEP = PLAIN | {"n_epochs": 1, "batch_size": None}
FORMULAS = {
    "clipped": (
        sf.PPO(clip_range=0.05, **ONE_STEP),
        lambda r, a, **_: torch.minimum(r * a, r.clamp(0.95, 1.05) * a).mean(),
    ),
    "unclipped": (sf.PPO(objective="unclipped", **ONE_STEP), lambda r, a, **_: (r * a).mean()),
    "fixed_kl": (
        sf.PPO(objective="fixed_kl", kl_coef=3, **ONE_STEP),
        lambda r, a, kl, **_: (r * a).mean() - 3 * kl,
    ),
    "adaptive_kl": (
        sf.PPO(objective="adaptive_kl", **ONE_STEP),
        lambda r, a, kl, **_: (r * a).mean() - kl,
    ),
    "pg": (sf.PolicyGradient(**PLAIN), lambda log_pi, a, **_: (log_pi * a).mean()),
}


@oracle.each_engine
@pytest.mark.parametrize("name", FORMULAS)
@settings(max_examples=20)
@given(problem=oracle.problems())
def test_the_gradient_of_each_objective(Engine, name, problem):
    (algorithm, formula), (architecture, old, new, batch) = FORMULAS[name], problem
    start = old if name == "pg" else new  # The policy gradient never leaves θ_old before its step.
    flat = oracle.tensor(start).requires_grad_()
    now = oracle.distributions(architecture, flat, batch.observations)
    then = oracle.distributions(architecture, oracle.tensor(old), batch.observations)
    log_pi = oracle.log_prob(now, batch.actions)
    objective = formula(
        log_pi=log_pi,
        r=(log_pi - oracle.log_prob(then, batch.actions)).exp(),
        a=oracle.tensor(batch.advantages),
        kl=oracle.mean_kl(then, now),
    )
    errors = oracle.values(architecture, flat, batch.observations) - oracle.tensor(batch.targets)
    loss = -objective + 0.7 * (errors**2).mean() - 0.02 * sum(d.entropy() for d in now).mean()

    engine = Engine(architecture, start)
    report = completed(algorithm)._update(
        engine, batch.experience(), AlgorithmState(np.random.default_rng(0)), 0.0
    )
    # After one step, Adam's first moment is a tenth of the gradient.
    oracle.assert_close(10 * engine.optimizer.state().first, oracle.gradient(loss, flat))
    assert report.policy_loss == pytest.approx(-objective.item(), rel=1e-3, abs=1e-4)
    assert report.gradient_steps == 1


def test_the_rule_for_beta():
    betas = [adapted_kl_coef(4.0, kl, target=0.03) for kl in (0.019, 0.021, 0.044, 0.046)]
    assert betas == [2, 4, 4, 8]
    assert adapted_kl_coef(2.0**-30, 0.0, 0.03) > 2.0**-31


def test_beta_adapts_and_is_logged_and_saved(tmp_path):
    seen, ppo = Recorder(), sf.PPO(objective="adaptive_kl", adaptive_kl_target=0.003, n_steps=64)
    train("Pendulum-v1", ppo, steps=12_000, hooks=seen, out=tmp_path)
    with safetensors.safe_open(tmp_path / "last.safetensors", "np") as file:
        saved = json.loads(file.metadata()["surefoot"])["training"]["coefficients"]["kl_coef"]
    betas, kl = np.append(seen.metric("kl_coef"), saved), seen.metric("kl")
    assert betas[0] == 1
    factors = np.select([kl < 0.002, kl > 0.0045], [0.5, 2], 1)
    np.testing.assert_array_equal(betas[1:] / betas[:-1], factors)
    assert len(set(factors)) > 1
    assert "kl_coef" in (tmp_path / "metrics.csv").read_text()


def test_without_a_restraint_the_steps_are_destructive():
    def largest_kl(objective):
        seen, ppo = Recorder(), sf.PPO(objective=objective, learning_rate=1e-3, batch_size=64)
        train("Hopper-v5", ppo, steps=4400, hooks=seen)
        return seen.metric("kl").max()

    assert largest_kl("unclipped") > 5 * max(largest_kl("clipped"), largest_kl("fixed_kl"))


@pytest.mark.parametrize("algorithm", [sf.PPO, sf.PolicyGradient])
def test_actor_and_critic_have_a_rate_each(algorithm):
    for rates, expected in (((0, 1e-3), (False, True)), ((1e-3, 0), (True, False))):
        seen = Recorder()
        chosen = algorithm(learning_rate=rates[0], critic_learning_rate=rates[1])
        run = train("CartPole-v1", chosen, steps=500, hooks=seen)
        moved = weights(run.policy) != weights(seen.events[0].policy)
        size = run.policy._state.architecture.spans[ACTOR].stop
        assert (moved[:size].any(), moved[size:].any()) == expected


def test_a_trunk_replaces_the_presets_separate_layers_but_not_the_users():
    network = sf.MLP(shared_layers=[32], critic_layers=[8])
    config = resolve({"preset": "textbook"}, sf.PPO(), network)
    assert (config.network.actor_layers, config.network.critic_layers) == ((), (8,))
    assert config.algorithm.critic_learning_rate is None


def test_the_critics_two_targets():
    class FirstNumberIsTheValue:
        def forward(self, network, observations, states):
            return observations, states

    states, final, rewards = np.array([[2.0], [4.0]]), np.array([[8.0]]), np.array([1.0, 2.0])
    channels = {REWARD: RewardChannel(CRITIC, rewards, Discounting(0.5, 1.0, np.zeros(2)))}
    experience = Experience(None, channels, np.array([2]), final)
    given = FirstNumberIsTheValue(), experience, {CRITIC: Unrolled(states, None, None)}
    for target, expected in (("one_step", [3, 6]), ("gae", [4, 6])):
        found = compute_advantages(*given, target).channels[REWARD]
        assert (found.advantages.tolist(), found.targets.tolist()) == ([2, 2], expected)


def test_the_textbook_preset_takes_ten_full_batch_steps_on_each_whole_episode():
    seen = Recorder()
    run = train("CartPole-v1", preset="textbook", steps=1000, hooks=seen)
    assert sum(map(len, seen.rollouts)) == 1000
    for rollout in seen.rollouts[:-1]:
        assert rollout.episode_lengths.tolist() == [len(rollout)]
    assert set(seen.metric("gradient_steps")) == {10}
    assert run.settings["critic_target"] == "one_step"
    assert run.policy._state.normaliser is None
