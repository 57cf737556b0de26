"""Observed numbers that a network reads with the same weights are normalised alike."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from helpers.envs import Bandit, Sampled
from helpers.runs import Recorder, train
from torch import nn

import surefoot as sf
from surefoot.engines.backend import make_architecture, observation_layout
from surefoot.policy.normaliser import Normaliser, ObservationEncoder, RunningMoments
from surefoot.spaces import ActionLayout, ObservationLayout


class Trunk(nn.Module):
    """`function(layer, observation)`."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, observation):
        return self.function(self.layer, observation)


class Matrix(nn.Module):
    """A layer of no known kind."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, 4))

    def forward(self, x):
        return x @ self.weight


def trunk(layer, function=lambda layer, x: layer(x), **settings):
    return sf.Modules(trunk=Trunk(layer, function), **settings)


def free(*shape):
    return Box(-np.inf, np.inf, shape)


def by_axes(shape, *axes):
    """Labels that differ along these axes only."""
    kept = [n if axis in axes else 1 for axis, n in enumerate(shape)]
    return np.broadcast_to(np.arange(np.prod(kept)).reshape(kept), shape).ravel().tolist()


ROWS, EACH_ALONE = [0, 1] * 3, None
SMALL_CNN = sf.CNN(cnn_features=4)
CASES = {
    "channels first": (Box(0, 1, (2, 5, 5)), SMALL_CNN, by_axes((2, 5, 5), 0)),
    "channels last": (Box(0, 1, (5, 5, 2)), SMALL_CNN, by_axes((5, 5, 2), 2)),
    "stacked frames": (Box(0, 1, (3, 5, 5, 2)), SMALL_CNN, by_axes((3, 5, 5, 2), 0, 3)),
    "board and vector": (Dict(a=free(1, 2, 2), b=free(2)), SMALL_CNN, [0, 0, 0, 0, 1, 2]),
    "an MLP": (free(3, 2), sf.MLP(), EACH_ALONE),
    "flattened": (free(3, 2), sf.Modules(trunk=nn.Flatten()), EACH_ALONE),
    "rows": (free(3, 2), trunk(nn.Linear(2, 4)), ROWS),
    "rows and a cell": (free(3, 2), trunk(nn.Linear(2, 4), cell="gru"), ROWS),
    "rows in a vector": (free(6), trunk(nn.Linear(2, 4), lambda f, x: f(x.view(-1, 3, 2))), ROWS),
    "columns": (free(2, 3), trunk(nn.Conv1d(2, 4, 2)), [0, 0, 0, 1, 1, 1]),
    "their mean": (free(3, 2), trunk(None, lambda _, x: x.mean(1)), ROWS),
    "attention": (
        free(3, 2),
        trunk(nn.TransformerEncoderLayer(2, 1, 4, 0, batch_first=True)),
        ROWS,
    ),
    "a flag for each row": (
        Box(0, 1, (3, 2)),
        trunk(nn.Linear(1, 4), lambda f, x: f(x[..., 1:]) * (x[..., :1] > 0.5)),
        ROWS,
    ),
    "an unknown layer": (free(3, 2), trunk(Matrix()), ROWS),
    "a convolution as a function": (
        free(2, 2, 2),
        trunk(Matrix(), lambda f, x: torch.conv2d(x, f.weight.view(1, 2, 2, 2))),
        by_axes((2, 2, 2), 0),
    ),
    "a board with no channel": (
        Box(0, 1, (2, 3)),
        trunk(nn.Conv2d(1, 2, 2), lambda f, x: f(x[:, None])),
        [0] * 6,
    ),
    "any vector as a channel": (
        free(6),
        trunk(nn.Conv1d(1, 2, 2), lambda f, x: f(x[:, None])),
        EACH_ALONE,
    ),
    "a choice before rows": (
        Dict(a=Discrete(3), b=free(3, 2)),
        trunk(nn.Linear(2, 4), lambda f, x: [x["a"], f(x["b"])]),
        [0, *[1, 2] * 3],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_network_decides_which_numbers_share_statistics(case):
    space, network, expected = CASES[case]
    actions = ActionLayout(Discrete(2), rescale=True)
    architecture = make_architecture(network, observation_layout(space, network), actions)
    groups = architecture.trace_inputs().groups
    assert (groups if groups is None else groups.tolist()) == expected


def test_rows_stay_interchangeable_after_saving_and_resuming(tmp_path):
    def env():  # Each row has a place of its own, and the features have scales of their own.
        def draw(rng):
            return (rng.normal(size=(3, 2)) + np.arange(3)[:, None]) * [1000, 0.01]

        return Bandit(free(3, 2), Discrete(2), draw, lambda seen, action: action * seen[0, 1])

    network, seen = trunk(nn.Linear(2, 8), lambda f, x: f(x).tanh().sum(1)), Recorder()
    train(env, sf.PPO(n_steps=8), network=network, steps=128, out=tmp_path, hooks=seen)
    run = sf.resume(tmp_path, env=env, network=network, steps=256, hooks=seen, verbose=False)
    items = np.concatenate([rollout.observations for rollout in seen.rollouts]).reshape(-1, 2)
    _, mean, variance = run.policy._state.normaliser.moments
    np.testing.assert_allclose([mean, variance], np.tile([items.mean(0), items.var(0)], 3))
    assert run.policy.value(items[:3]) == pytest.approx(run.policy.value(items[2::-1]), rel=1e-4)


def test_the_pieces_on_a_large_empty_board_are_not_clipped_to_one_value():
    board = np.zeros((1, 900))
    board[0, :2] = 1, 2
    layout = ObservationLayout(Box(0, 2, (900,)))
    normaliser = Normaliser(RunningMoments.empty(900), groups=np.zeros(900, int)).merged(board)
    inputs, _ = ObservationEncoder(layout, normaliser).encode(layout.read(board)[0])
    np.testing.assert_allclose(inputs.numbers, (board - board.mean()) / board.std(), rtol=1e-6)


def test_a_module_gets_the_observations_mask_as_it_is():
    def check(layer, x):
        if torch.is_grad_enabled() and len(x["a"]) > 3:  # in an update
            seen.update(x["action_mask"].unique().tolist())
        return layer(x["a"])

    seen, space = set(), Dict(a=free(2), action_mask=Box(1, 1, (2,), np.int8))
    train(lambda: Sampled(space, Discrete(2)), network=trunk(nn.Linear(2, 2), check), steps=600)
    assert seen == {1}


TOKENS = Box(0, 9, (2,), np.int64)


@pytest.mark.parametrize(
    ("space", "layer", "function", "kept"),
    [
        (TOKENS, nn.Embedding(10, 2), lambda f, x: f(x.long()), [True, True]),
        (TOKENS, None, lambda _, x: nn.functional.one_hot(x.long(), 10).float(), [True, True]),
        (TOKENS, nn.Linear(2, 2), lambda f, x: f(x), [False, False]),
        (TOKENS, Matrix(), lambda f, x: f(x), [False, False]),
        (Box(0, 9, (2,)), nn.Embedding(10, 1), lambda f, x: f(x[:, 0].long()) * x[:, 1:], [1, 0]),
        (Box(0, 9, (2,)), nn.Linear(2, 2), lambda f, x: f(x.detach()), [False, False]),
    ],
)
def test_numbers_that_are_indices_are_not_normalised(space, layer, function, kept):
    def remember(layer, x):
        seen.append(x[0].tolist())
        return function(layer, x)

    seen = []
    run = train(lambda: Sampled(space, Discrete(2)), network=trunk(layer, remember), steps=16)
    run.policy.predict([7, 7])
    assert [number == 7 for number in seen[-1]] == kept
