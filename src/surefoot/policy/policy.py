"""The public face of a policy."""

import copy
import reprlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, SettingError
from surefoot.core.files import PathLike, as_path
from surefoot.core.settings import NOT_GIVEN
from surefoot.engines.architecture import ACTOR, CRITIC
from surefoot.engines.backend import AUTO_ON_CPU, Backend, make_engine
from surefoot.maths.bins import Bins
from surefoot.maths.distributions import ABSENT, log_probabilities
from surefoot.policy.actor import Actor
from surefoot.policy.any_rows import fitted_to_rows, with_rows
from surefoot.policy.file import PolicyFile, write_policy_file
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.policy.team_actor import TeamActor
from surefoot.policy.teams import group_for, groups_of, network_observation
from surefoot.spaces.entities import EntityLayout
from surefoot.spaces.masks import describe_invalid_mask, flat_mask
from surefoot.spaces.observations import Observations
from surefoot.spaces.teams import own_space

MOST_KEPT_SIZES = 64  # of a policy for sets, each with its own working memory


class Policy:
    """A trained actor and critic that take raw observations. Get one from `train` or `load`.

    Each method takes one observation or a batch of them, and answers in kind. Nothing changes a
    policy once it exists. A policy of `Entities` takes any number of rows.
    """

    def __init__(self, state: PolicyState, backend: Backend = AUTO_ON_CPU) -> None:
        self._state, self._backend = state, backend
        self._by_rows: dict[int, Policy] = {}

    @property
    def observation_space(self) -> Space[Any]:
        """The space that it was trained on. With several groups of agents, it is the first's."""
        team, space = self._state.team, self._state.observations.space
        return own_space(team.groups[0], space) if team else space

    @property
    def action_space(self) -> Space[Any]:
        """The space that holds every action from `predict`."""
        return self._state.actions.space

    @property
    def groups(self) -> dict[str, tuple[str, ...]]:
        """The agents that each of its networks acts for. It is empty if there is only one agent."""
        team = self._state.team
        return {group.name: group.agents for group in team.groups} if team else {}

    @property
    def env_id(self) -> str | None:
        """The id it was trained on, or None if an id and JSON kwargs cannot make that again."""
        env = self._state.env
        return env.id if env and env.is_id and not env.unstored else None

    @property
    def env_kwargs(self) -> dict[str, Any]:
        """The keyword arguments that its environment was made with, as far as a file holds them."""
        return copy.deepcopy(self._state.env.kwargs) if self._state.env else {}

    @property
    def deterministic(self) -> bool:
        """Whether it plays its likeliest actions, unless told otherwise. If not, it samples."""
        return self._state.deterministic

    def predict(
        self,
        observation: Any,
        deterministic: bool | None = None,
        *,
        action_masks: Any = None,
        rng: np.random.Generator | None = None,
        agent: Any = None,
    ) -> Any:
        """The likeliest allowed action if `deterministic`, and otherwise one drawn from `rng`.

        With None, the policy's own `deterministic` decides. Of several agents, `agent` names one.
        """
        self._refuse_if_recurrent("action, state = policy.step(observation, state)")
        return self.step(
            observation,
            deterministic=deterministic,
            action_masks=action_masks,
            rng=rng,
            agent=agent,
        )[0]

    def step(
        self,
        observation: Any,
        state: Array | None = None,
        *,
        deterministic: bool | None = None,
        action_masks: Any = None,
        rng: np.random.Generator | None = None,
        agent: Any = None,
    ) -> tuple[Any, Array]:
        """`predict` with memory: the action, and the state to give with the next observation.

        `state` is None at an episode's start. For a batch it has a row for each observation, and
        a row of zeros starts an episode. Without a recurrent cell it has no columns.
        """
        own, observation = self._for_observation(observation, agent)
        if own is not self:
            return own.step(
                observation, state, deterministic=deterministic, action_masks=action_masks, rng=rng
            )
        raw, single = self._read(observation, action_masks)
        states = self._read_state(ACTOR, state, len(raw.numbers), single)
        if deterministic is None:
            deterministic = self.deterministic
        generator = None if deterministic else np.random.default_rng(rng)
        act, env_actions = self._actor.bind(raw, generator, states=states)
        if len(raw.numbers):
            self._actor.check(raw, act(0, len(raw.numbers)))
        if single:
            return self._state.actions.reader(env_actions)(0), states[0]
        return self._state.actions.batch_reader(env_actions)(slice(None)), states

    def value(
        self, observation: Any, *, critic_state: Array | None = NOT_GIVEN, agent: Any = None
    ) -> Any:
        """The critic's estimate of the discounted return, in the environment's reward units.

        Critics of actions give their mean Q at the likeliest action.

        Given a `critic_state`, it returns the value and the next such state. That works as the
        state of `step` does, but is another array, since the critic has a cell of its own.
        """
        if critic_state is NOT_GIVEN:
            self._refuse_if_recurrent(
                "value, critic_state = policy.value(observation, critic_state=critic_state)"
            )
            return self.value(observation, critic_state=None, agent=agent)[0]
        if self._state.team and self._state.team.critic_sees != "own":
            raise SettingError(
                "This policy's critic reads the whole team's state, so one agent's observation has "
                "no value. For one that has, train with central_critic=False."
            )
        own, observation = self._for_observation(observation, agent)
        if own is not self:
            return own.value(observation, critic_state=critic_state)
        raw, single = self._state.observations.read(observation)
        states = self._read_state(CRITIC, critic_state, len(raw.numbers), single)
        engine, inputs = self._critic.engine, self._critic.inputs(raw)
        if engine.architecture.has_action_critics:
            likeliest = engine.forward(ACTOR, inputs)[0].clip(*self._state.actions.sample_bounds)
            critics = engine.architecture.critics_like(CRITIC)
            each = [engine.action_values(one, inputs, likeliest) for one in critics]
            estimates = self._state.bins.get(CRITIC, Bins()).returns_at(np.mean(each, axis=0))
        else:
            outputs, states = engine.forward(CRITIC, inputs, states)
            estimates = outputs[:, 0].astype(np.float64)
        values = estimates * self._state.value_scale
        return (float(values[0]), states[0]) if single else (values, states)

    def log_prob(
        self,
        observation: Any,
        action: Any,
        state: Array | None = NOT_GIVEN,
        *,
        action_masks: Any = None,
        agent: Any = None,
    ) -> Any:
        """log π(action | observation). For a Box: the density before clipping, in its units.

        Given the `state` that `step` takes with this observation, it returns the next state too.
        """
        if state is NOT_GIVEN:
            self._refuse_if_recurrent("log_p, state = policy.log_prob(observation, action, state)")
            log_prob, _ = self.log_prob(
                observation, action, None, action_masks=action_masks, agent=agent
            )
            return log_prob
        own, observation = self._for_observation(observation, agent)
        if own is not self:
            return own.log_prob(observation, action, state, action_masks=action_masks)
        raw, single = self._read(observation, action_masks)
        layout = self._state.actions
        samples = layout.samples_of(action)
        if len(samples) != len(raw.numbers):
            raise SettingError(f"Got {len(raw.numbers)} observations and {len(samples)} actions.")
        if raw.masks.size:
            for row, flags in enumerate(raw.masks):
                if describe_invalid_mask(layout, flags):
                    self._actor.check(raw, row)
        states = self._read_state(ACTOR, state, len(samples), single)
        outputs, states = self._actor.engine.forward(ACTOR, self._actor.inputs(raw), states)
        counts = self._state.counted_parts(raw)
        samples = np.where(counts, samples, 0)
        densities = log_probabilities(layout.heads, outputs, self._actor.log_std, samples)
        if raw.masks.size or (self._state.observations.rows and layout.mask_size):
            densities[densities < ABSENT / 2] = -np.inf
        densities -= np.where(counts, np.log(layout.scale), 0).sum(axis=1)
        return (float(densities[0]), states[0]) if single else (densities, states)

    def torch_module(self) -> Any:
        """A copy of the network as a PyTorch module, with `trunk`, `actor`, `critic` and `log_std`.

        It reads observations as they are after normalisation.
        """
        state = self._state
        parts = state.architecture, state.parameters, state.buffers
        engine: Any = make_engine(*parts, self._backend._replace(engine="torch"))
        return engine.module

    def save(self, path: PathLike) -> None:
        """Write the whole policy as one safetensors file."""
        write_policy_file(as_path("path", path), PolicyFile(self._state))

    def __repr__(self) -> str:
        return f"<Policy from {self.observation_space} to {self.action_space}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self._state, self._backend)  # The working memory is laid out per CPU.

    @cached_property
    def _actor(self) -> Actor:
        acting = replace(self._state, observations=self._state.observations.for_acting())
        return Actor(acting, self._backend)

    @cached_property
    def _critic(self) -> Actor:
        """The same, for whole observations."""
        sees_more = self._state.architecture.network.critic_only
        return Actor(self._state, self._backend) if sees_more else self._actor

    @cached_property
    def _group_policies(self) -> list["Policy"]:
        return [Policy(own, self._backend) for own in groups_of(self._state)]

    def _for_observation(self, observation: Any, agent: Any) -> tuple["Policy", Any]:
        """The policy that reads this agent's observation, and what it reads."""
        index = group_for(self._state.team, agent)
        if team := self._state.team:
            own = self._group_policies[index]
            return own, network_observation(team.groups[index], own._state, observation, agent)
        return self._for_other_rows(observation) or self, observation

    def _for_other_rows(self, observation: Any) -> "Policy | None":
        """The policy for this observation's number of rows, if that is not its own."""
        layout = self._state.observations
        if not isinstance(layout, EntityLayout):
            return None
        if (count := layout.count_rows(observation)) == layout.rows.count:
            return None
        if (sized := self._by_rows.get(count)) is None:
            if len(self._by_rows) >= MOST_KEPT_SIZES:
                self._by_rows.clear()
            sized = self._by_rows[count] = Policy(with_rows(self._state, count), self._backend)
        return sized

    def _refuse_if_recurrent(self, instead: str) -> None:
        if self._actor.state_size:
            raise SettingError(
                f"This policy is recurrent, so it needs its memory of the episode. Use {instead}, "
                "and begin each episode with a state of None."
            )

    def _read_state(self, network: str, given: Any, rows: int, single: bool) -> Array:
        """A copy of a state argument, as (rows, the size of that network's state)."""
        size = self._state.architecture.networks[network].state_size
        if given is None:
            return np.zeros((rows, size), np.float32)
        shape = (size,) if single else (rows, size)
        with suppress(TypeError, ValueError):
            state = np.array(given, np.float32, order="C")
            if state.shape == shape and np.isfinite(state).all():
                return state.reshape(rows, size)
        raise SettingError(
            f"The {network}'s state must be finite numbers of shape {shape}, not "
            f"{reprlib.repr(given)}. Give the one that was returned last, or None at an episode's "
            "start."
        )

    def _read(self, observation: Any, mask: Any) -> tuple[Observations, bool]:
        raw, single = self._actor.observations.read(observation)
        layout = self._state.actions
        if mask is None:
            if layout.masked and layout.mask_key is None:
                raise SettingError(
                    "This policy was trained with action masks, so without one it would choose "
                    "actions that are not allowed. Give action_masks=, with the flags from "
                    f"env.action_masks() or info['action_mask']: {layout.mask_size:,} for each "
                    "observation, all true if every action is allowed."
                )
            return raw, single
        try:
            flags = flat_mask(layout, mask, () if single else (len(raw.numbers),))
        except DataError as error:
            raise SettingError(f"The {error}.") from None
        masks = np.array(flags, order="C", ndmin=2)
        if layout.mask_key is not None:
            masks &= raw.masks
        return raw._replace(masks=masks), single


def state_of(policy: Policy) -> PolicyState:
    """A policy's data, for the rest of the package."""
    return policy._state


def fitted_to_spaces(policy: Policy, spaces: tuple[Any, ...]) -> Policy:
    """A policy of `Entities` for as many rows as these spaces have, or any other as it is."""
    state = fitted_to_rows(policy._state, spaces, to_play=True)
    return policy if state is policy._state else Policy(state, policy._backend)


def actor_of(policy: Policy) -> Actor:
    """A policy's actor, for the rest of the package."""
    return (
        TeamActor(Behaviour(policy._state), policy._backend)
        if policy._state.team
        else policy._actor
    )
