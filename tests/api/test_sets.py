"""`Entities` as a user meets it."""

import pickle
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers.oracle import DEVICES
from helpers.set_envs import ACTIONS, AsSequence, Shelf, Yard, small

import surefoot as sf
from surefoot import cli
from surefoot.config.file import parse_table
from surefoot.policy.device_actor import DeviceActor
from surefoot.policy.policy import actor_of, state_of

QUICK = {"steps": 200, "n_envs": 2, "workers": 1, "eval_every": 0, "verbose": False}
PPO = sf.PPO(n_steps=32, n_epochs=2)


def train(env, network, algorithm=PPO, **settings):
    return sf.train(env, algorithm, network=network, **QUICK | settings).policy


@cache
def trained(kind):
    return train(partial(Shelf, kind), small(act_on_rows=kind != "pooled"))


def observations(env, count=12):
    return [env.reset(seed=seed)[0] for seed in range(count)]


def weights(policy):
    return state_of(policy).parameters


def with_rows(observation, rows):
    return observation | {key: observation[key][rows] for key in ("items", "there")}


@pytest.mark.parametrize("kind", ACTIONS)
def test_neither_the_order_nor_the_number_of_absent_rows_matters(kind):
    policy, rng = trained(kind), np.random.default_rng(0)
    for seen in observations(Shelf(kind, rows=7)):
        present = np.flatnonzero(seen["there"])
        action = policy.predict(seen, False, rng=rng)
        for rows in (rng.permutation(7), rng.permutation(present)):
            other = with_rows(seen, rows)
            assert policy.value(other) == pytest.approx(policy.value(seen), abs=1e-4)
            moved, likeliest = action, policy.predict(seen, True)
            if kind.startswith("pick"):
                start = policy.action_space.start
                places = {row + start: i + start for i, row in enumerate([*rows, 7])}
                moved, likeliest = places[action], places[likeliest]
            elif kind != "pooled":
                moved, likeliest = action[rows], likeliest[rows]
            np.testing.assert_allclose(policy.predict(other, True), likeliest, atol=1e-5)
            assert policy.log_prob(other, moved) == pytest.approx(
                policy.log_prob(seen, action), abs=1e-4
            )


@pytest.mark.parametrize("kind", ["pick", "box"])
def test_what_absent_rows_hold_changes_no_weight_or_statistic(kind):
    first, second = (
        state_of(one) for one in (trained(kind), train(partial(Shelf, kind, filling=1e30), small()))
    )
    np.testing.assert_array_equal(first.parameters, second.parameters)
    _, mean, variance = second.normaliser.moments
    rows = second.observations.rows.values
    np.testing.assert_array_equal(mean[rows], np.tile(first.normaliser.moments.mean[rows][:2], 4))
    np.testing.assert_allclose(mean[rows][:2], [0.5, 50.5], atol=0.05)
    np.testing.assert_allclose(variance[rows], 1 / 12, rtol=0.2)


def test_absent_rows_are_never_picked_and_count_in_no_probability():
    seen = observations(Shelf())[0] | {"there": np.array([1, 0, 0, 1]), "items": np.ones((4, 2))}
    chances = np.exp([trained("pick").log_prob(seen, row) for row in range(4)])
    assert chances[[1, 2]].tolist() == [0, 0]
    assert chances.sum() == pytest.approx(1)
    for kind in ("box", "bits", "choices"):
        action = trained(kind).predict(seen)
        wanted = trained(kind).log_prob(seen, action)
        action[1] = 1
        assert trained(kind).log_prob(seen, action) == wanted


def test_with_no_rows_present_it_waits_or_is_neutral():
    seen = observations(Shelf())[0] | {"there": np.zeros(4)}
    for kind, wanted in {"pick": 0, "pick or wait": 5, "box": 0, "bits": 0, "choices": 0}.items():
        action = trained(kind).predict(seen, False)
        assert np.all(action == wanted)
        assert trained(kind).log_prob(seen, action) == 0
        assert np.isfinite(trained(kind).value(seen))


def test_a_mask_in_the_observation_combines_with_the_flags_at_any_size():
    policy = train(partial(Shelf, "pick or wait", mask=True), small())
    for seen in observations(Shelf("pick or wait", rows=6, mask=True)):
        allowed = np.isfinite(policy.log_prob([seen] * 7, np.arange(1, 8)))
        np.testing.assert_array_equal(allowed, seen["action_mask"] & np.append(seen["there"], 1))


@pytest.mark.parametrize("algorithm", [PPO, sf.TRPO(n_steps=32)], ids=["ppo", "trpo"])
def test_a_compiled_rollout_acts_as_python_does_on_any_threads(algorithm, capsys):
    network = small(critic_only="wear")
    compiled = train(Yard, network, algorithm, verbose=True, n_envs=70, steps=4000)
    assert "runs compiled" in capsys.readouterr().out
    np.testing.assert_array_equal(
        weights(compiled),
        weights(train(Yard, network, algorithm, workers=2, n_envs=70, steps=4000)),
    )
    in_python = train(Yard, network, algorithm, compile_env=False, n_envs=70, steps=4000)
    np.testing.assert_allclose(weights(compiled), weights(in_python), atol=1e-4)


def test_default_settings_learn_a_part_for_each_row():
    policy = train(
        Yard, sf.Entities(rows="items", present="there", act_on_rows=True), sf.PPO(), steps=12_000
    )
    items = np.linspace(-0.8, 0.8, 15)
    action = policy.predict({"items": items[:, None], "there": np.ones(15), "wear": [0.1]})
    assert np.abs(action - items).mean() < 0.2


def test_the_defaults_for_noise_are_those_of_one_row():
    one, many = (train(partial(Shelf, "box", rows=rows), small(), steps=2) for rows in (1, 9))
    assert state_of(many).architecture.network == state_of(one).architecture.network


def test_the_torch_engine_trains_and_acts_alike():
    policy = train(partial(Shelf, "box"), small(), engine="torch")
    np.testing.assert_allclose(weights(policy), weights(trained("box")), atol=2e-3)
    policy.save("p.safetensors")
    seen = observations(Shelf("box", rows=6))
    both = (
        sf.load("p.safetensors", engine=engine).predict(seen, True)
        for engine in ("torch", "compiled")
    )
    np.testing.assert_allclose(*both, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["pick or wait", "box", "choices"])
def test_acting_on_a_device_is_predict(kind, device):
    policy, seen = trained(kind), observations(Shelf(kind))
    actor = DeviceActor(actor_of(policy), torch.device(device), None)
    raw = actor.actor.observations.read(seen)[0]
    numbers, pixels, masks = (
        torch.as_tensor(part).to(device) for part in raw._replace(numbers=np.float32(raw.numbers))
    )
    with torch.no_grad():
        outputs, _ = actor.forward(numbers, pixels, masks, numbers[:, :0])
        actions = actor.env_actions(actor.sample(outputs, masks, torch.zeros_like(outputs)))
    assert actor.are_valid(numbers, outputs, masks).all()
    np.testing.assert_allclose(actions.cpu(), policy.predict(seen, True), atol=1e-5)


class StopAtOnce(sf.Hook):
    def on_update(self, event):
        event.stop()


def test_a_resume_is_exact():
    env = partial(Shelf, "box")
    train(env, small(), out="run", hooks=[StopAtOnce()])
    resumed = sf.resume("run", env=env, verbose=False).policy
    np.testing.assert_array_equal(weights(resumed), weights(trained("box")))
    assert state_of(resumed).normaliser.rows_seen == state_of(trained("box")).normaliser.rows_seen


def test_a_run_starts_from_a_policy_of_another_size_and_critic():
    start, seen = trained("box"), observations(Shelf("box", rows=9))
    still = sf.PPO(n_steps=32, learning_rate=0, critic_learning_rate=0)
    policy = train(partial(Shelf, "box", rows=9), None, still, start_from=start, steps=2)
    assert policy.action_space.shape == (9, 2)
    np.testing.assert_allclose(policy.predict(seen, True), start.predict(seen, True), atol=0.01)

    def with_secret():
        env = Shelf("box", rows=9)
        space = Dict(env.observation_space.spaces | {"a_secret": Box(0, 1, (2,))})
        return gym.wrappers.TransformObservation(env, lambda x: x | {"a_secret": np.ones(2)}, space)

    policy = train(with_secret, small(critic_only="a_secret"), still, start_from=start, steps=2)
    told = [one | {"a_secret": np.zeros(2)} for one in seen]
    scales = [state_of(one).value_scale for one in (policy, start)]
    np.testing.assert_allclose(
        policy.value(told) / scales[0], start.value(seen) / scales[1], atol=0.02
    )


def test_a_trained_policy_gets_a_critic_for_a_new_limit():
    start = train(Yard, small())
    policy = train(Yard, None, start_from=start, limits={"wear": 9}, eval_every=100)
    assert list(state_of(policy).architecture.chains) == ["actor", "critic", "cost_critic_0"]
    assert sf.evaluate(policy, Yard).limits.keys() == {"wear"}


def test_a_clone_picks_as_its_expert_does():
    def expert(seen):
        return 1 + np.argmax(np.append(np.where(seen["there"], seen["items"][:, 0], 0), 0.5))

    clone = sf.imitate(
        partial(Shelf, "pick or wait"), expert, network=small(), steps=600, verbose=False
    )
    seen = observations(Shelf("pick or wait"), 100)
    assert np.mean(clone.predict(seen, True) == list(map(expert, seen))) > 0.85


@pytest.mark.parametrize("in_dict", [False, True])
@pytest.mark.parametrize("stack", [False, True])
def test_a_sequence_is_a_set(stack, in_dict):
    env = partial(AsSequence, stack=stack, in_dict=in_dict)
    network = small(rows="items" if in_dict else None, present=None, max_rows=4)
    train(env, network, eval_every=100).save("p.safetensors")
    policy = pickle.loads(pickle.dumps(sf.load("p.safetensors")))
    assert policy.observation_space == env().observation_space
    assert sf.evaluate(policy, env, episodes=3).mean >= 0
    for count in (0, 2, 9):
        items = np.ones((count, 2)) if stack else tuple(np.ones((count, 2)))
        seen = {"items": items, "clock": [0]} if in_dict else items
        possible = [a for a in range(1, max(count, 4) + 2) if policy.log_prob(seen, a) > -np.inf]
        assert possible == [*range(1, count + 1), max(count, 4) + 1]


@pytest.mark.parametrize("kind", ["pick or wait", "box", "pooled"])
def test_evaluation_takes_another_number_of_rows(kind):
    env, total = Shelf(kind, rows=9), 0
    seen, _ = env.reset(seed=0)
    for _ in range(6):
        seen, reward, *_ = env.step(trained(kind).predict(seen))
        total += reward
    assert sf.evaluate(trained(kind), env, episodes=1).mean == pytest.approx(total)


def test_a_function_is_a_baseline_on_a_longer_sequence():
    policy = train(AsSequence, small(present=None, max_rows=4))

    def best(seen):
        return 1 + seen["items"][:, 0].argmax() if len(seen["items"]) else 10

    evaluation = sf.evaluate(policy, partial(AsSequence, rows=9), baseline=best)
    assert 0 < evaluation.mean < evaluation.baseline.mean


def test_a_function_is_a_baseline_where_absent_rows_hold_nan():
    def best(seen):
        return np.where(seen["there"], seen["items"][:, 0], -1).argmax()

    evaluation = sf.evaluate(trained("pick"), Shelf, baseline=best)
    assert 0 < evaluation.mean < evaluation.baseline.mean


def test_evaluation_takes_a_longer_sequence_with_an_action_on_the_whole():
    network = small(present=None, max_rows=4, act_on_rows=False)
    policy = train(partial(AsSequence, "pooled"), network)
    assert sf.evaluate(policy, AsSequence("pooled", rows=30), episodes=1).lengths == [6]


def test_a_vector_of_sequences_trains():
    vector = gym.vector.SyncVectorEnv([AsSequence] * 2)
    policy = train(vector, small(present=None, max_rows=4))
    assert 0 < state_of(policy).normaliser.rows_seen < 4 * QUICK["steps"]


def test_the_flags_alone_choose_it():
    assert parse_table({"rows": "items", "act_on_rows": True})[1] == sf.Entities(
        rows="items", act_on_rows=True
    )
    flags = "--rows items --present there --act-on-rows --steps 99 --workers 1 --quiet --out run"
    cli.main(["train", "helpers.set_envs:Shelf", *flags.split()])
    cli.main(["train", "--config", "run/config.toml", "--out", "again", "--quiet"])
    assert state_of(sf.load("run")).architecture.network.present == "there"
    np.testing.assert_array_equal(weights(sf.load("run")), weights(sf.load("again")))


def shelf_with(**spaces):
    env = Shelf()
    vars(env).update(spaces)
    return env


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Shelf, {"rows": None}, "Set rows to one of clock, items"),
        (Shelf, {"rows": "item"}, "Did you mean 'items'"),
        (Shelf, {"rows": "weather"}, r"must be a Box of shape \(rows, features\)"),
        (Shelf, {"present": "clock"}, "a flag for each of the 4 rows"),
        (Shelf, {"max_rows": 4}, "remove max_rows"),
        (Shelf, {"critic_only": "items"}, "Remove it from critic_only"),
        (Shelf, {"cell": "gru"}, "no recurrent cell"),
        (Shelf, {"row_layers": ()}, "at least one layer"),
        (Shelf, {"symmetry": {"observation": [], "action": []}}, "have no places"),
        ("CartPole-v1", {}, "Make it a Dict"),
        (shelf_with(action_space=Discrete(3)), {}, "must pick one"),
        (shelf_with(action_space=MultiDiscrete([2, 2, 2, 3])), {}, "different bounds"),
        (AsSequence, {"present": None}, "max_rows=20"),
        (AsSequence, {"max_rows": 4}, "Remove present"),
        (
            partial(AsSequence, "pooled"),
            {"present": None, "max_rows": 3, "act_on_rows": False},
            "has 4 rows, but max_rows is 3",
        ),
    ],
)
def test_what_does_not_fit_is_refused(env, settings, message):
    with pytest.raises(sf.SurefootError, match=message):
        train(env, small(**settings), n_envs=1)


def test_other_refusals():
    with pytest.raises(sf.SettingError, match="cannot use frame_stack"):
        train(Shelf, small(), frame_stack=2)
    with pytest.raises(sf.EnvError, match=r"Entities\(rows='items', max_rows"):
        train(AsSequence, None)
    seen = observations(Shelf())[0] | {"there": np.ones(4), "items": np.ones((4, 2))}
    for change, message in [
        ({"items": np.full((4, 2), np.nan)}, r"\['items'\] has nan"),
        ({"there": np.full(4, 0.5)}, "0.5 among the flags"),
        ({"items": np.ones((5, 2))}, r"\['there'\] must have shape \(5,\)"),
        ({"items": np.ones((0, 2))}, "has no rows"),
    ]:
        with pytest.raises(sf.SettingError, match=message):
            trained("pick").predict(seen | change)
