"""The Bradley-Terry fit."""

import numpy as np
import pytest

from surefoot.maths.ratings import bradley_terry


def test_two_players_by_hand():
    """With the extra draw it is 10 to 1, which is 400. The variance is 1 / (n p q) in logits."""
    points, games = np.array([[0, 0], [9.5, 0]]), np.array([[0, 0], [10.0, 0]])
    ratings, covariance = bradley_terry(points, games)
    assert ratings == pytest.approx([0, 400])
    assert covariance[1, 1] == pytest.approx((400 / np.log(10)) ** 2 * 11 / 10, 1e-4)


def test_it_recovers_the_ratings_of_a_chain_within_its_errors():
    rng, true = np.random.default_rng(0), np.arange(12) * 150.0
    games = 400.0 * (np.eye(12, k=-1) + np.eye(12, k=-2))
    points = rng.binomial(games.astype(int), 1 / (1 + 10 ** ((true - true[:, None]) / 400)))
    ratings, covariance = bradley_terry(points, games)
    assert (np.abs(ratings - true) <= 3 * np.sqrt(covariance.diagonal())).all()
    assert covariance.max() < 40**2
