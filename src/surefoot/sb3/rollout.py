"""A rollout one time step after another, with what the network made of each.

Our collector leaves values and log-probabilities to the update. SB3's callbacks may ask for them at
any step, so they are computed here, and only when asked for.
"""

from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.engines.architecture import ACTOR, CRITIC
from surefoot.engines.backend import Backend
from surefoot.maths.distributions import log_probabilities
from surefoot.policy.actor import Actor, BoundActor
from surefoot.policy.state import Behaviour
from surefoot.rollout.buffer import SegmentEnd
from surefoot.rollout.vector import EpisodeEnds
from surefoot.spaces import Observations
from surefoot.spaces.tree import nest


class RolloutActor(Actor):
    """An actor that keeps hold of the arrays that the collector has it read and write."""

    def __init__(
        self, behaviour: Behaviour, backend: Backend, threads: int, critic_states: Array
    ) -> None:
        super().__init__(behaviour, backend, threads)
        self.policy_state = behaviour.policy
        self.critic_states = critic_states  # (n_envs, state_size), as the last rollout left them

    def bind_rollout(
        self,
        raw: Observations,
        rng: np.random.Generator | None,
        actions: Array,
        states: Array,
        noise_by_step: bool,
        recorded: Array | None = None,
    ) -> BoundActor:
        self.raw, self.samples, self.first_states = raw, actions, states.copy()
        return super().bind_rollout(raw, rng, actions, states, noise_by_step)


class TakenStep(NamedTuple):
    """What one step of all environments gave, after the callback's edits."""

    rewards: Array
    ends: EpisodeEnds | None


class RolloutSteps:
    """Each method takes a time step t, and gives a row for each environment."""

    def __init__(self, actor: RolloutActor, n_steps: int, n_envs: int, starting: Array) -> None:
        self.n_steps = n_steps
        self.n_envs = n_envs
        self.steps: list[TakenStep] = []
        self.is_complete = False
        self._actor = actor
        self._starting = starting  # the environments whose episodes begin with this rollout
        # For each step so far: the values or log-probabilities, and the cell's states after it.
        self._critic_steps: list[tuple[Array, Array]] = []
        self._actor_steps: list[tuple[Array, Array]] = []

    def episode_starts(self, t: int) -> Array:
        starts = np.zeros(self.n_envs, bool)
        if t == 0:
            starts[self._starting] = True
        elif ends := self.steps[t - 1].ends:
            starts[ends.envs] = True
        return starts

    def observations(self, t: int) -> Any:
        layout, raw = self._actor.observations, self._raw(t)
        parts = (
            (raw.pixels if in_pixels else raw.numbers)[:, columns].reshape(-1, *leaf.shape)
            for leaf, in_pixels, columns, _ in layout.parts
        )
        return nest(layout.space, parts)

    def masks(self, t: int) -> Array:
        return self._raw(t).masks

    def actions(self, t: int) -> Array:
        """As they were sampled, before any clipping."""
        return self._actor.samples[t * self.n_envs : (t + 1) * self.n_envs]

    def values(self, t: int) -> Array:
        """V(s_t), in the units of the rewards."""
        for step in range(len(self._critic_steps), t + 1):
            states = self._critic_steps[-1][1] if step else self._actor.critic_states
            self._critic_steps.append(self._run_critic(self._raw(step), self._reset(states, step)))
        return self._critic_steps[t][0]

    def log_probs(self, t: int) -> Array:
        """log π(a_t | s_t)."""
        for step in range(len(self._actor_steps), t + 1):
            states = self._actor_steps[-1][1] if step else self._actor.first_states
            self._actor_steps.append(self._run_actor(step, self._reset(states, step)))
        return self._actor_steps[t][0]

    def rewards(self, t: int, gamma: float) -> Array:
        """As SB3 stores them: at a time limit, γ V(the final observation) is added."""
        self.values(t)
        rewards = self.steps[t].rewards.astype(np.float64)
        states = self._critic_steps[t][1]
        if (ends := self.steps[t].ends) and (is_cut := ends.causes != SegmentEnd.TERMINATED).any():
            envs, _, finals = ends.where(is_cut)
            rewards[envs] += gamma * self._run_critic(finals, states[envs])[0]
        return rewards

    def _raw(self, t: int) -> Observations:
        return self._actor.raw.rows(slice(t * self.n_envs, (t + 1) * self.n_envs))

    def _reset(self, states: Array, t: int) -> Array:
        return np.where(self.episode_starts(t)[:, None], np.float32(0), states)

    def _run_critic(self, raw: Observations, states: Array) -> tuple[Array, Array]:
        values, states = self._actor.engine.forward(CRITIC, self._actor.inputs(raw), states)
        return values[:, 0] * np.float32(self._actor.policy_state.value_scale), states

    def _run_actor(self, t: int, states: Array) -> tuple[Array, Array]:
        actor = self._actor
        outputs, states = actor.engine.forward(ACTOR, actor.inputs(self._raw(t)), states)
        log_probs = log_probabilities(actor.actions.heads, outputs, actor.log_std, self.actions(t))
        return log_probs.astype(np.float32), states
