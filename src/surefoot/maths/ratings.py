"""Ratings from the results of games, by the Bradley-Terry model on Elo's scale."""

import math

import numpy as np

from surefoot.core.arrays import Array

ELO = 400 / math.log(10)  # A lead of 400 means odds of 10 to 1.
_NEWTON_STEPS = 50


def bradley_terry(points: Array, games: Array) -> tuple[Array, Array]:
    """The likeliest ratings, with player 0 at 0, and their covariance.

    Player i has scored `points[i, j]` in `games[i, j]` against player j, with ½ for a draw. Each
    pair that has met counts one more draw, so that one who never loses has a finite rating.
    """
    points, games = points + (games - points).T, games + games.T
    points, games = points + 0.5 * (games > 0), games + (games > 0)
    strengths, covariance = np.zeros(len(games)), np.zeros(games.shape)
    for _ in range(_NEWTON_STEPS):
        expected = 0.5 + 0.5 * np.tanh((strengths[:, None] - strengths) / 2)
        weights = games * expected * (1 - expected)
        curvature = np.diag(weights.sum(axis=1) + 1e-6) - weights
        covariance[1:, 1:] = np.linalg.inv(curvature[1:, 1:])
        step = covariance @ (points - games * expected).sum(axis=1)
        strengths += step / max(1.0, np.abs(step).max())  # Far from the top, Newton overshoots.
        if np.abs(step).max() < 1e-9:
            break
    return ELO * strengths, ELO**2 * covariance
