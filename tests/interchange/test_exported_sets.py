"""Exports of `Entities` act as `predict` does, on any number of rows."""

import shutil
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from helpers.exports import compiled, varied
from helpers.set_envs import ACTIONS, AsSequence, Shelf, small

import surefoot as sf
from surefoot.policy.any_rows import with_rows
from surefoot.policy.policy import state_of

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def policy_for(kind, masked=False):
    state = state_of(varied(partial(Shelf, kind), small(act_on_rows=kind != "pooled")))
    return sf.Policy(replace(state, actions=state.actions.with_masks(masked)))


def batch_of(env, count=30):
    seen = [env.reset(seed=seed)[0] for seed in range(count)]
    return {key: np.array([one[key] for one in seen]) for key in seen[0]}


def run_graph(policy, batch, masks=None, **options):
    sf.export(policy, "policy.onnx", **options)
    session = onnxruntime.InferenceSession("policy.onnx")
    feed = {f"observation.{key}": part for key, part in batch.items()} | {"action_masks": masks}
    return session.run(["action"], {one.name: feed[one.name] for one in session.get_inputs()})[0]


def run_header(act, batch, like, masks=None, rng=()):
    actions = np.zeros((len(like), like[0].size), np.float32)
    context = np.column_stack([batch["clock"], batch["weather"]]).astype(np.float32)
    for i, (rows, there) in enumerate(zip(batch["items"], batch["there"], strict=True)):
        mask = () if masks is None else (masks[i],)
        assert act(context[i], rows, there, len(rows), actions[i], *mask, *rng) == 0
    return actions.reshape(like.shape)


@needs_cc
@pytest.mark.parametrize(
    ("kind", "masked"),
    [(kind, False) for kind in ACTIONS] + [(kind, True) for kind in ("pick", "bits", "choices")],
)
def test_both_act_as_predict_does(kind, masked, tmp_path):
    policy, rng = policy_for(kind, masked), np.random.default_rng(0)
    act = compiled(policy, tmp_path)
    for rows in (1, 4, 11):
        batch, masks = batch_of(Shelf(kind, rows)), None
        if masked:
            parts, choices = {"pick": (1, rows), "bits": (rows, 2), "choices": (rows, 3)}[kind]
            draws = rng.random((30, parts, choices))
            masks = (draws >= 0.6 * draws.max(axis=2, keepdims=True)).reshape(30, -1)
        wanted = policy.predict(batch, action_masks=masks)
        np.testing.assert_allclose(run_graph(policy, batch, masks), wanted, atol=1e-4)
        np.testing.assert_allclose(run_header(act, batch, wanted, masks), wanted, atol=1e-4)


@needs_cc
@pytest.mark.parametrize("kind", ["pick or wait", "box"])
def test_both_sample_as_predict_does(kind, tmp_path):
    policy = policy_for(kind)
    one = batch_of(Shelf(kind, 6, filling=0), 1) | {"there": np.int8([[1, 0, 1, 1, 0, 1]])}
    batch = {key: part.repeat(2000, axis=0) for key, part in one.items()}
    wanted = policy.predict(batch, False, rng=np.random.default_rng(0))
    act, seed = compiled(policy, tmp_path, deterministic=False), np.zeros(1, np.uint64)
    onnxruntime.set_seed(0)
    for found in (
        run_graph(policy, batch, deterministic=False),
        run_header(act, batch, wanted, rng=[seed]),
    ):
        spread = wanted.std(axis=0)
        assert (np.abs(found.mean(axis=0) - wanted.mean(axis=0)) <= 0.15 * spread).all()
        np.testing.assert_allclose(found.std(axis=0), spread, rtol=0.15)


@needs_cc
def test_a_bad_number_counts_only_in_a_present_row(tmp_path):
    policy, batch = policy_for("box"), batch_of(Shelf("box"), 1)
    batch["there"][:], batch["items"][0, 2] = 1, np.nan
    assert np.isnan(run_graph(policy, batch)).all()
    action = np.full(8, 9, np.float32)
    assert compiled(policy, tmp_path)(
        np.zeros(2, np.float32), batch["items"], batch["there"], 4, action
    )
    assert (action == 9).all()


@needs_cc
def test_a_mask_in_the_observation_has_the_size_of_the_rows(tmp_path):
    make = partial(Shelf, "pick or wait", mask=True)
    policy, batch = varied(make, small()), batch_of(make(rows=7))
    wanted = policy.predict(batch)
    np.testing.assert_array_equal(run_graph(policy, batch), wanted)
    found = run_header(compiled(policy, tmp_path), batch, wanted, batch["action_mask"])
    np.testing.assert_array_equal(found, wanted)


def only_items():
    env = Shelf("pooled", filling=0)
    return gym.wrappers.TransformObservation(
        env, lambda x: x["items"], env.observation_space["items"]
    )


@needs_cc
def test_rows_with_no_flags_and_no_context(tmp_path):
    policy = varied(only_items, small(rows=None, present=None, act_on_rows=False))
    rows, action = (
        np.random.default_rng(0).uniform(0, 51, (9, 2)).astype(np.float32),
        np.zeros(2, np.float32),
    )
    assert compiled(policy, tmp_path)(rows, 9, action) == 0
    np.testing.assert_allclose(action, policy.predict(rows), atol=1e-4)
    sf.export(policy, "policy.onnx")
    (found,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": rows[None]})
    np.testing.assert_allclose(found[0], action, atol=1e-4)


def test_a_sequence_is_given_as_rows_and_flags():
    policy = varied(AsSequence, small(present=None, max_rows=4))
    items = np.random.default_rng(0).random((20, 6, 2), np.float32) + np.float32([0, 50])
    lengths = np.arange(20) % 7
    batch = {"clock": np.ones((20, 1), np.float32), "items": items}
    flags = (np.arange(6) < lengths[:, None]).astype(np.int8)
    six = sf.Policy(with_rows(state_of(policy), 6))
    wanted = six.predict(
        batch | {"items": [own[:n] for own, n in zip(items, lengths, strict=True)]}
    )
    np.testing.assert_array_equal(run_graph(policy, batch | {"items.present": flags}), wanted)
