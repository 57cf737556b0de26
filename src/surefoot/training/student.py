"""Fitting a student to a teacher, by DAgger (Ross et al. 2011, arXiv 1011.0686) in short rounds."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from surefoot.algorithms.advantages import Unrolled, unroll_segments
from surefoot.algorithms.cloning import ACTOR_BATCH_SIZE, ACTOR_STEPS, EXPERT_STD, clone_actions
from surefoot.algorithms.epochs import sequence_starts
from surefoot.config.plan import Plan
from surefoot.config.run import RandomStreams
from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR
from surefoot.engines.backend import make_engine
from surefoot.engines.protocol import Batch, Distribution, Engine
from surefoot.maths.schedules import Schedule
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.collector import Steps
from surefoot.training.cloning import with_log_std
from surefoot.training.progress import split_steps
from surefoot.training.teacher import Teacher
from surefoot.workers.local import RolloutSource

LEAST_ROUNDS = 50
STUDENT_RATE = Schedule(1e-2)
MOST_KEPT_BYTES = 2**28  # of observations. Beyond that, the oldest rollouts are dropped.


class Labelled(NamedTuple):
    """A rollout with the teacher's actions, and the student's state at each segment's start."""

    buffer: RolloutBuffer
    first_states: Array


def fit_student(
    policy: PolicyState, plan: Plan, source: RolloutSource, teacher: Teacher
) -> PolicyState:
    """In each round the student plays, the teacher labels, and the student learns the labels.

    Its noise falls towards 0, so it first learns to recover, and then meets the states of its use.
    """
    run, algorithm = plan.config.run, plan.config.algorithm
    policy = with_log_std(policy, math.log(EXPERT_STD))
    weights = policy.architecture, policy.parameters, policy.buffers
    engine = make_engine(*weights, plan.backend, optimizer=algorithm.optimizer, threads=run.threads)
    rng = RandomStreams(run.seed).updates()
    states = np.zeros((run.n_envs, policy.architecture.state_size), np.float32)
    rounds = min(max(math.ceil(run.steps / plan.config.rollout_steps), LEAST_ROUNDS), run.steps)
    kept: list[Labelled] = []
    for done, steps in split_steps(run.steps, rounds).items():
        noisy = with_log_std(policy, math.log(EXPERT_STD * (1 - done / rounds)))
        behaviour = Behaviour(noisy, algorithm.noise_exponent, states)
        buffer = teacher.label(source.collect(behaviour, Steps(split_steps(steps, run.n_envs))))
        if policy.normaliser:
            policy = replace(policy, normaliser=policy.normaliser.merged(buffer.observations))

        newest = Labelled(buffer, buffer.carried_in(states))
        wanted = min(ACTOR_STEPS * ACTOR_BATCH_SIZE // len(buffer), len(kept))
        earlier = [kept[i] for i in rng.choice(len(kept), wanted, replace=False)]
        batch, unrolled = _as_batch(engine, policy, [newest, *earlier])
        states = buffer.carried_out(states, unrolled.final_states[: buffer.n_segments])
        clone_actions(engine, batch, rng, done / rounds, STUDENT_RATE)
        engine.track_statistics(batch.observations)
        policy = replace(policy, parameters=engine.parameters(), buffers=engine.buffers())

        room = MOST_KEPT_BYTES // (buffer.observations.nbytes + buffer.pixels.nbytes)
        kept = [newest, *kept[:room]]
    return policy


def _as_batch(
    engine: Engine, policy: PolicyState, rollouts: list[Labelled]
) -> tuple[Batch, Unrolled]:
    """The rollouts as the student sees them now, and its pass through them."""
    data = RolloutBuffer.concatenate([rollout.buffer for rollout in rollouts])
    first_states = np.concatenate([rollout.first_states for rollout in rollouts])
    encoder = ObservationEncoder(policy.observations, policy.normaliser)
    inputs, _ = encoder.encode(data.observation_rows(slice(None)))
    unrolled = unroll_segments(engine, ACTOR, inputs, data.segment_ends, first_states)
    length = policy.architecture.network.sequence_length
    batch = Batch(
        observations=inputs,
        actions=data.actions,
        old=Distribution(unrolled.outputs, engine.log_std()),
        starts=sequence_starts(data.segment_ends, length) if length else None,
        states={ACTOR: unrolled.states},
    )
    return batch, unrolled
