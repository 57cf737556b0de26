"""Limits on costs: the multiplier, the choice of the best policy, and what the run says."""

import csv
import math
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers.compiled_envs import Course
from helpers.envs import Throttles
from helpers.runs import NARROW, Interrupt, Recorder, weights
from helpers.simulators import Legged, TensorVectorEnv
from hypothesis import given
from hypothesis import strategies as st

import surefoot as sf
from surefoot.algorithms.advantages import REWARD, Experience, RewardChannel
from surefoot.cli import main
from surefoot.config.criterion import Criterion, Score
from surefoot.maths import multiplier
from surefoot.policy.limits import LIMITS
from surefoot.rollout.estimates import check_limit
from surefoot.training.costs import Cost

TINY = sf.MLP(actor_layers=(8,), critic_layers=(8,))
UNMET = "No policy of this run was shown to be within its limits"
pytestmark = pytest.mark.filterwarnings(f"ignore:{UNMET}")


def train(env, algorithm=None, **settings):
    defaults = {"workers": 1, "verbose": False, "network": TINY, "eval_episodes": 10}
    return sf.train(env, algorithm, **defaults | settings)


def rows_of(folder):
    with (folder / "metrics.csv").open() as file:
        return [
            {k: v for k, v in row.items() if "seconds" not in k} for row in csv.DictReader(file)
        ]


@pytest.mark.parametrize("algorithm", [sf.PPO(n_steps=50), sf.TRPO(n_steps=50)], ids=repr)
def test_the_deployed_policy_is_near_the_optimum_within_two_limits(algorithm):
    """Without limits it would return 20. Within these, the most is √9 + √36."""
    limits = {"heat": 0.9e6, "wear": 3.6}
    make = partial(Throttles, unit=1e6)
    run = train(make, algorithm, steps=20_000, eval_every=800, limits=limits, network=NARROW)
    result = sf.evaluate(run.policy, make)
    assert [check.status for check in result.limits.values()] == ["within", "within"]
    assert 7.5 < result.mean <= 9
    assert not run.excess


def test_a_gap_lowers_the_target_only_once_an_evaluation_has_been_over_the_limit():
    cost = Cost("heat", 10.0, 1, None)
    cost._gaps = [4.0]
    targets = []
    for evaluated in (9.0, 11.0, 9.0):
        cost.observe_evaluation(evaluated)
        cost.restore(cost.stored())
        targets.append(cost.figures()["target"])
    assert targets == [10, 6, 6]


def test_the_unit_of_a_cost_changes_nothing():
    """Powers of 2 scale exactly."""
    runs = [
        train(Throttles, steps=5000, eval_every=2000, env_kwargs={"unit": u}, limits={"heat": u})
        for u in (2.0**-20, 2.0**30)
    ]
    np.testing.assert_array_equal(*(weights(run.policy) for run in runs))


def test_a_limit_that_does_not_bind_leaves_the_actor_as_it_would_be():
    """The joint clipping of the gradient is all that links the networks, so it is off."""
    seen, algorithm = Recorder(), sf.PPO(n_steps=50, max_grad_norm=None)
    free = train(Throttles, algorithm, steps=2000, eval_every=800).policy
    train(Throttles, algorithm, steps=2000, eval_every=800, limits={"wear": 50}, hooks=seen)
    assert not seen.metric("limits/wear_multiplier").any()
    limited = weights(seen.events[-1].policy)
    np.testing.assert_array_equal(limited[: len(weights(free))], weights(free))


class Arms(gym.Env):
    """The second of two arms pays 1 and costs 1, so a limit calls for a mixture."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {"cost": 1} if action else {}


def test_a_policy_samples_where_no_single_action_is_both_good_and_within():
    """An episode without the key counts as 0, or the mean would be 1."""
    settings = {"steps": 6000, "eval_every": 400, "eval_episodes": 200}
    run = train(Arms, sf.PPO(n_steps=25), limits={"cost": 0.4}, **settings)
    assert not run.policy.deterministic
    assert 0.2 < sf.evaluate(run.policy, Arms, episodes=400).mean < 0.4


def test_the_policy_follows_the_reward_less_each_weighted_cost():
    def channel(advantages, mu=0.0):
        return RewardChannel("", None, None, None, np.array(advantages), multiplier=mu)

    channels = {
        REWARD: channel([4.0, 8.0]),
        "a": channel([2.0, 0.0], 1),
        "b": channel([1.0, 2.0], 2),
    }
    assert Experience(None, channels, None, None).advantages.tolist() == [0, 1]


@given(st.floats(-1, 1), st.floats(0, 1), st.floats(0, 20))
def test_the_multiplier_recovers_at_once_from_any_time_at_a_bound(excess, rho, delay):
    def after(excesses):
        integral = 0.0
        for one in excesses:
            integral, mu = multiplier.steered_multiplier(integral, one, rho, delay)
            assert 0 <= mu <= math.sinh(multiplier.MAX_OUTPUT)
        return mu

    for bound in (-1, 1):
        assert after([bound] * 1000 + [excess]) == after([bound] * 1500 + [excess])


def test_the_excess_and_the_gap_by_hand():
    sums = np.array([1.0, 1.0, 9.0, 3.0])  # Their distances from 2 have a mean square of 13.
    assert multiplier.relative_excess(sums, 1, 2.0) == pytest.approx(1 / math.sqrt(13))
    assert multiplier.relative_excess(sums, 2, 2.0) == 1
    assert multiplier.relative_excess(np.zeros(3), 2, 0.0) == 0
    assert multiplier.expected_gap([1, 2, 3, 4]) == 5
    assert multiplier.expected_gap([2, 2, 900, 2, 2]) == 2


def test_the_best_is_the_best_within_its_limits_or_else_the_least_far_over():
    def score(mean_return, *sums):
        return Score(None, mean_return, False, {"a": check_limit(3, sums * 5, is_reported=True)})

    # The second has a mean of 2.5, and an interval that includes the limit.
    worst_first = [score(99, 9, 9), score(50, 0, 5), score(1, 3, 3), score(2, 0, 1)]
    for i, first in enumerate(worst_first):
        for j, second in enumerate(worst_first):
            assert Criterion().is_as_good(first, second) == (i >= j)


def test_a_limit_that_cannot_be_met_is_told_with_its_size(tmp_path, capsys):
    """An episode of `Course` burns 28 whatever is done."""
    message = f"{UNMET}. The best one has fuel 28.0 an episode, which is 8 over the limit of 20"
    with pytest.warns(UserWarning, match=message):
        run = train(Course, steps=600, limits="fuel=20,noise=99", out=tmp_path, verbose=True)
    assert run.excess == {"fuel": 8}
    assert "fuel 28.0 (over)" in capsys.readouterr().out
    with pytest.warns(UserWarning, match=message):
        assert sf.resume(tmp_path, env=Course, verbose=False).excess == run.excess
    assert main(["plot", str(tmp_path), "--out", "curves.svg"]) == 0
    assert "fuel per evaluation episode" in (tmp_path / "curves.svg").read_text()


def vector(make):
    return gym.vector.SyncVectorEnv([make] * 3)


@pytest.mark.parametrize(
    ("env", "name", "settings"),
    [
        (Throttles, "heat", {"engine": "torch"}),
        (Throttles, "heat", {"network": sf.MLP(cell="gru", hidden_size=4, sequence_length=5)}),
        (
            Throttles,
            "heat",
            {"network": sf.MLP(shared_layers=[8]), "algorithm": sf.PolicyGradient()},
        ),
        (Throttles, "heat", {"preset": "sb3"}),
        (Throttles(), "heat", {}),
        (partial(vector, Throttles), "heat", {}),
        (TensorVectorEnv, "height", {"engine": "torch"}),
        (Legged(), "height", {}),
        (Course, "fuel", {}),
    ],
)
def test_every_collector_and_engine_trains_a_critic_of_the_cost(env, name, settings):
    seen = Recorder()
    run = train(env, steps=1500, eval_every=700, limits={name: -99}, hooks=seen, **settings)
    assert seen.metric(f"limits/{name}_multiplier")[-1] > 1
    assert run.excess[name] > 0
    first, last = (event.policy._state for event in (seen.events[0], seen.events[-1]))
    span = last.architecture.spans["cost_critic_0"]
    assert (first.parameters[span] != last.parameters[span]).mean() > 0.5


def test_a_resume_and_the_number_of_workers_change_nothing(tmp_path):
    make, algorithm = partial(Throttles, chance=0.3), sf.PPO(n_steps=13)
    settings = {"steps": 1500, "n_envs": 4, "eval_every": 200, "limits": {"heat": 1, "wear": 2}}
    train(make, algorithm, out=tmp_path / "whole", **settings)
    with pytest.raises(KeyboardInterrupt):  # just after an evaluation
        train(make, algorithm, out=tmp_path / "cut", hooks=Interrupt(850), **settings)
    sf.resume(tmp_path / "cut", env=make, workers=2, verbose=False)
    assert rows_of(tmp_path / "cut") == rows_of(tmp_path / "whole")
    for name in ("last", "best"):
        both = (sf.load(tmp_path / run / f"{name}.safetensors") for run in ("cut", "whole"))
        np.testing.assert_array_equal(*map(weights, both))


def test_a_trained_policy_can_gain_change_and_lose_limits():
    policy, observations = train(Throttles, steps=300).policy, np.arange(5.0)[:, None]
    for limits in ({"heat": 1}, {"heat": 2}, {"heat": 2, "wear": 1}, {}):
        seen = Recorder()
        run = train(Throttles, steps=300, limits=limits, start_from=policy, hooks=seen)
        start = seen.events[0].policy
        np.testing.assert_array_equal(start.predict(observations), policy.predict(observations))
        np.testing.assert_array_equal(start.value(observations), policy.value(observations))
        policy = run.policy
        assert {k: v.limit for k, v in sf.evaluate(policy, Throttles).limits.items()} == limits


def test_short_episodes_are_evaluated_in_larger_numbers():
    seen = Recorder()
    sf.train(Course, steps=600, limits={"fuel": 99}, hooks=seen, workers=1, verbose=False)
    assert len(seen.of(sf.EvaluationEvent)[0].evaluation.returns) == 1000


def test_limits_are_read_as_they_are_typed():
    for typed in (
        "b=0.5, a = 3",
        "a<=3,b=5e-1,",
        '{"b": 0.5, "a": 3}',
        {"b": 0.5, "a": np.int8(3)},
    ):
        assert list(LIMITS.read("limits", typed).items()) == [("a", 3), ("b", 0.5)]
    for wrong in ("a", "a=", "=3", "a=3,5", "a=1,a=2", "a=nan", "a>=3", "a*=1", ["a"], {"a": True}):
        with pytest.raises(sf.SettingError, match="limits must be"):
            LIMITS.read("limits", wrong)


@pytest.mark.parametrize(
    ("env", "settings", "error"),
    [
        (Throttles, {"limits": "haet=1"}, "'haet', which matched nothing.* gave are: heat, wear"),
        (Throttles(), {"limits": "haet=1"}, "'haet', which no step's info has had"),
        (Throttles, {"limits": "heat=1", "eval_every": 0}, "needs evaluations"),
        (partial(Throttles, unit=math.inf), {"limits": "heat=1"}, r"info\['heat'\] is inf"),
    ],
)
def test_a_limit_that_would_mean_nothing_is_refused(env, settings, error):
    with pytest.raises(sf.SurefootError, match=error):
        train(env, steps=600, **settings)


def test_a_comparison_shows_which_runs_broke_a_limit(tmp_path, capsys):
    flags = "Pendulum-v1 --steps 300 --seeds 1 --episodes 2 --eval-episodes 2 --limits cost=1"
    (tmp_path / "costly.py").write_text(
        "import gymnasium as gym\n"
        "class Costly(gym.Wrapper):\n"
        "    def step(self, action):\n"
        "        return *self.env.step(action)[:4], {'cost': 1}\n"
    )
    assert main(["compare", *flags.split(), "--wrappers", "costly.py:Costly", "--out", "out"]) == 0
    with (tmp_path / "out/results.csv").open() as file:
        assert next(csv.DictReader(file))["over_limits"] == "1.0"
