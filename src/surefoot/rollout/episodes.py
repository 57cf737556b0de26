"""Playing one evaluation episode."""

import math

from surefoot.core.errors import SurefootError
from surefoot.core.rollout import Episode
from surefoot.policy.acting import ALL_VALID
from surefoot.policy.actor import Actor
from surefoot.rollout.slot import invalid, reset
from surefoot.rollout.source import Env, failure

# Where an episode is cut if the environment has no TimeLimit and the user gave no cap.
DEFAULT_CAP = 10_000


def play(env: Env, actor: Actor, seed: int, max_steps: int | None) -> Episode:
    """Take the likeliest action from `reset(seed=seed)` until the episode ends or hits the cap."""
    cap = max_steps or _time_limit(env) or DEFAULT_CAP
    tape = actor.tape(1, None)
    observations, act, action_at = tape.observations, tape.act, actor.actions.reader(tape.mapped)
    who, total, length, over = f"The evaluation episode with seed {seed}", 0.0, 0, False
    try:
        observation = reset(env, actor.observations, seed)
        while not over and length < cap:
            observations[0] = observation
            if act(0, 1) != ALL_VALID:
                raise invalid(who, length, f"observation {actor.observations.fault(observations)}")
            observation, reward, terminated, truncated, _ = env.step(action_at(0))
            total, length, over = total + float(reward), length + 1, terminated or truncated
            if not math.isfinite(total):
                raise invalid(who, length, f"reward is {reward}")
    except SurefootError:
        raise
    except Exception as error:
        raise failure(f"{who} failed at step {length + 1}", error) from error
    return Episode(total, length, capped=not over)


def _time_limit(env: Env) -> int | None:
    try:
        return int(env.get_wrapper_attr("_max_episode_steps"))
    except (AttributeError, TypeError):
        return None
