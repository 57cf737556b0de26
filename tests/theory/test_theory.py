"""The statements of TRPO's theory, on random MDPs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.toy_text.frozen_lake import generate_random_map
from helpers.envs import CLIFF
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.theory import FiniteMDP, bound, improve


def softmax(logits):
    return torch.softmax(torch.tensor(logits), dim=1).numpy()


def random_case(states, actions, gamma, episodic, distance, seed):
    """An MDP, and the logits of a policy and of a second one some way off."""
    rng = np.random.default_rng(seed)
    outcomes = rng.dirichlet(np.full(states + episodic, 0.3), (states, actions))
    mdp = FiniteMDP(
        outcomes[:, :, :states],
        rng.normal(size=(states, actions)),
        rng.dirichlet(np.ones(states)),
        gamma=gamma,
        terminations=outcomes[:, :, -1] if episodic else None,
    )
    logits = rng.normal(size=(states, actions))
    return mdp, logits, logits + distance * rng.normal(size=logits.shape)


cases = st.builds(
    random_case,
    st.integers(1, 8),
    st.integers(2, 5),
    st.sampled_from([0.0, 0.1, 0.5, 0.9, 0.97]),
    st.booleans(),
    st.sampled_from([1e-3, 0.1, 1.0, 10.0]),
    st.integers(0, 2**31),
)
few = settings(max_examples=15)


def simulated_visits(mdp, policy):
    """ρ by pushing the state distribution forward, with no linear solve."""
    here, visits = mdp.start, 0
    for t in range(1200):
        visits = visits + mdp.gamma**t * here
        here = np.einsum("s,sa,sat->t", here, policy, mdp.transitions)
    return visits


@given(cases)
def test_each_quantity_equals_its_definition(case):
    mdp, old, new = case[0], softmax(case[1]), softmax(case[2])
    result, rho, advantages = bound(mdp, old, new), simulated_visits(mdp, old), mdp.advantages(old)
    kl = (old * np.log(old / new)).sum(axis=1)
    c = 4 * np.abs(advantages).max() * mdp.gamma / (1 - mdp.gamma) ** 2
    j_old = rho @ (old * mdp.rewards).sum(axis=1)
    surrogate = j_old + rho @ (new * advantages).sum(axis=1)
    expected = {
        "J_old": j_old,
        "J": simulated_visits(mdp, new) @ (new * mdp.rewards).sum(axis=1),
        "L": surrogate,
        "M": surrogate - c * kl.max(),
        "C": c,
        "epsilon": np.abs(advantages).max(),
        "alpha": np.maximum(new - old, 0).sum(axis=1).max(),
        "max_kl": kl.max(),
        "mean_kl": rho @ kl / rho.sum(),
    }
    assert vars(result) == pytest.approx(expected, rel=1e-7, abs=1e-10)


@given(cases)
def test_the_performance_difference(case):
    mdp, old, new = case[0], softmax(case[1]), softmax(case[2])
    gain = mdp.visitation(new) @ (new * mdp.advantages(old)).sum(axis=1)
    assert mdp.performance(new) == pytest.approx(mdp.performance(old) + gain, abs=1e-9)


@given(cases)
def test_at_the_old_policy_l_touches_j_and_the_kl_is_flat(case):
    mdp, logits, other = case
    old, direction, h = softmax(logits), (other - logits) / np.abs(other - logits).max(), 1e-5
    same = bound(mdp, old, old)
    assert pytest.approx((same.J_old,) * 3, abs=1e-12) == (same.J, same.L, same.M)
    assert (same.alpha, same.max_kl, same.mean_kl) == pytest.approx((0, 0, 0), abs=1e-15)

    ahead, behind = (bound(mdp, old, softmax(logits + s * direction)) for s in (h, -h))
    slope = {name: (vars(ahead)[name] - vars(behind)[name]) / (2 * h) for name in vars(same)}
    assert slope["L"] == pytest.approx(slope["J"], abs=1e-6)
    assert (slope["max_kl"], slope["mean_kl"]) == pytest.approx((0, 0), abs=1e-8)


@settings(max_examples=300)
@given(cases)
def test_the_bounds_hold(case):
    b = bound(case[0], softmax(case[1]), softmax(case[2]))
    assert abs(b.J - b.L) <= b.C * b.alpha**2 + 1e-11
    assert b.alpha**2 <= b.max_kl
    assert b.J >= b.M - 1e-11


def rivals(policy, scale):
    """Policies scattered around one."""
    rng = np.random.default_rng(0)
    for size in np.repeat([1, 0.1, 0.01], 30):
        yield softmax(np.log(policy) + size * scale * rng.normal(size=policy.shape))


@few
@given(cases)
def test_maximising_m_never_lowers_j(case):
    mdp, old = case[0], softmax(case[1])
    steps = improve(mdp, "penalty", iterations=4, policy=old)
    for _, b in steps:
        assert b.J + 1e-11 >= b.M >= b.J_old - 1e-11
    new, first = steps[0]
    assert first.J_old < first.M
    assert all(bound(mdp, old, rival).M <= first.M + 1e-10 for rival in rivals(new, first.alpha))


@few
@given(cases)
def test_the_constrained_step_is_the_best_within_its_region(case):
    mdp, old = case[0], softmax(case[1])
    ((new, step),) = improve(mdp, iterations=1, target_kl=0.02, policy=old)
    assert 0.02 * (1 - 1e-6) <= step.mean_kl <= 0.02
    others = [bound(mdp, old, rival) for rival in rivals(new, step.alpha)]
    assert all(other.L <= step.L + 1e-9 for other in others if other.mean_kl <= step.mean_kl)


def test_on_frozen_lake_the_penalty_crawls_and_the_constraint_arrives():
    mdp = FiniteMDP.from_env("FrozenLake-v1")
    values = np.zeros(16)
    for _ in range(3000):
        values = (mdp.rewards + 0.99 * mdp.transitions @ values).max(axis=1)
    assert mdp.optimal_performance() == pytest.approx(values[0])
    assert pytest.approx(values[0]) == improve(mdp, iterations=25)[-1].bound.J
    crawl = improve(mdp, "penalty", iterations=25)
    assert 0 < crawl[-1].bound.J - crawl[0].bound.J_old < 1e-4


def test_the_table_agrees_with_playing_the_environment():
    # The goal is not absorbing in this table, so only the terminated flag ends an episode.
    mdp, env = FiniteMDP.from_env(CLIFF, gamma=0.9), gym.make(CLIFF)
    up, right, down = np.eye(4)[:3]
    policy = np.array([down if s % 12 == 11 else up if s >= 36 else right for s in range(48)])
    (state, _), rewards, over = env.reset(seed=0), [], False
    while not over:
        state, reward, over, *_ = env.step(policy[state].argmax())
        rewards.append(reward * 0.9 ** len(rewards))
    assert mdp.performance(policy) == pytest.approx(sum(rewards))
    assert -np.inf == bound(mdp, mdp.uniform_policy(), policy).M


def test_with_no_reward_nothing_moves(tmp_path):
    mdp = FiniteMDP(np.full((2, 3, 2), 0.5), np.zeros((2, 3)), [1, 0])
    steps = {rule: improve(mdp, rule, iterations=1) for rule in ("penalty", "constraint")}
    for ((policy, _),) in steps.values():
        np.testing.assert_allclose(policy, 1 / 3)
    sf.theory.plot(mdp, tmp_path / "flat.png", title=r"$\not maths", **steps)
    assert (tmp_path / "flat.png").read_bytes().startswith(b"\x89PNG")


STAY = np.ones((1, 2, 1))
HUGE = {"desc": generate_random_map(55, seed=0)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FiniteMDP.from_env("FrozenLake-v1", env_kwargs=HUGE), "3,025 states.*3,000"),
        (lambda: FiniteMDP.from_env("MountainCar-v0"), "must be Discrete"),
        (lambda: FiniteMDP(0.9 * STAY, [[0, 1]], [1]), r"\[0, 0\] has the sum 0.9"),
        (lambda: FiniteMDP(STAY, [[0, 1, 2]], [1]), r"shape \(1, 3, 1\)"),
        (lambda: FiniteMDP(STAY, [[0, np.nan]], [1]), "finite"),
        (lambda: FiniteMDP(STAY, [[0, 1]], [2]), "start must be probabilities"),
        (lambda: FiniteMDP(STAY, [[0, 1]], [1]).values([[2, -1]]), "minimum -1"),
        (lambda: improve(FiniteMDP(STAY, [[0, 1]], [1]), policy=[[1, 0]]), "every action"),
    ],
)
def test_an_impossible_request_says_why(make, message):
    with pytest.raises(sf.SurefootError, match=message):
        make()
