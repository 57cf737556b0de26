"""A model's weights, which the learner updates, a policy acts with and `model.policy` shows."""

from dataclasses import replace
from typing import Any

import numpy as np

from surefoot.algorithms import Algorithm
from surefoot.algorithms.advantages import REWARD, Experience, Unrolled
from surefoot.config.run import Config
from surefoot.core.arrays import Array
from surefoot.engines.architecture import CRITIC
from surefoot.engines.backend import AUTO_ON_CPU, Backend
from surefoot.engines.networks import MLP
from surefoot.engines.optimizers import Optimizer
from surefoot.policy.file import PolicyFile
from surefoot.policy.policy import Policy, state_of
from surefoot.policy.state import PolicyState
from surefoot.sb3.networks import with_sequence_length
from surefoot.sb3.preprocessing import WrapperStack
from surefoot.sb3.rollout import RolloutActor
from surefoot.sb3.rollout_buffer import Estimates
from surefoot.training.learner import Learner


class EditableLearner(Learner):
    """A learner whose network, optimiser and advantages a script may change."""

    edited_estimates: Estimates | None = None  # for the next update

    @property
    def optimizer(self) -> Optimizer:
        return self._engine.optimizer

    def critic_states(self) -> Array:
        """A recurrent critic's state in each environment, after the latest rollout."""
        return self._carried.by_network[CRITIC]

    def set_network(self, policy_state: PolicyState, backend: Backend) -> None:
        """Go on with another network, and a new optimiser."""
        self._backend = backend
        self._engine = self._make_engine(policy_state)
        self.policy_state = policy_state

    def _add_advantages(self, experience: Experience, passes: dict[str, Unrolled]) -> Experience:
        if self.edited_estimates is None:
            return super()._add_advantages(experience, passes)
        unit = np.float32(self.policy_state.value_scale)
        values, advantages, returns = (array / unit for array in self.edited_estimates)
        reward = experience.channels[REWARD]
        edited = reward._replace(old_values=values, advantages=advantages, targets=returns)
        return experience._replace(channels={REWARD: edited})


class Trainer:
    """Keeps the three in step. An edit of the PyTorch module reaches the other two at next use."""

    def __init__(self, config: Config, file: PolicyFile, backend: Backend) -> None:
        self.backend, self._threads = backend, config.run.threads
        self.learner = EditableLearner(config, file.policy_state, backend)
        if file.training:
            self.learner.restore(file.training)
        self._policy = Policy(file.policy_state, backend)
        self.module: Any = None  # built only when a script asks for `model.policy`
        self.wrappers: WrapperStack | None = None  # those of the latest rollout

    def policy(self) -> Policy:
        """The present policy."""
        self._take_edits()
        return self._policy

    def actor(self, n_envs: int) -> RolloutActor:
        """Its actor for a rollout. An MLP acts in the compiled step, wherever it is trained.

        Call it only between rollouts, since a recurrent network's states are fitted to `n_envs`.
        """
        self._take_edits()
        self.learner.resize_states(n_envs)
        network = self.learner.policy_state.architecture.network
        backend = AUTO_ON_CPU if isinstance(network, MLP) else self.backend
        behaviour, critic_states = self.learner.behaviour(), self.learner.critic_states()
        return RolloutActor(behaviour, backend, self._threads, critic_states)

    def show_in(self, module: Any) -> None:
        """Keep this module, which has the present weights, in step from now on."""
        module.load_moments(self.learner.optimizer.state())
        self.module = module

    def replace_network(self, state: PolicyState, backend: Backend, module: Any) -> None:
        """Go on with another network, whose weights and optimiser are those in `module`."""
        self.learner.set_network(state, backend)
        self.backend = backend
        self.module = module
        self._policy = Policy(state, backend)

    def mark_masked(self, masked: bool) -> None:
        """Record in the policy whether it is trained with action masks."""
        state = state_of(self.policy())
        if state.actions.masked != masked:
            self._set_policy(replace(state, actions=state.actions.with_masks(masked)))

    def set_sequence_length(self, length: int) -> None:
        """Have a recurrent network's gradients go back at most so many steps."""
        state = state_of(self.policy())
        if state.architecture.network.sequence_length != length:
            self._set_policy(with_sequence_length(state, length))

    def to_file(self) -> PolicyFile:
        """The policy and the optimiser."""
        self._take_edits()
        if self.module is not None:
            self.learner.optimizer.load_state(self.module.moments())
        return self.learner.to_file()

    def before_update(self, algorithm: Algorithm) -> None:
        """Have the next update use these settings, and the weights and moments as they are now."""
        self._take_edits()
        if self.module is not None:
            self.module.check_trainable()
            self.learner.optimizer.load_state(self.module.moments())
        self.learner.algorithm = algorithm

    def after_update(self) -> None:
        """Give the learner's weights to the policy and the module."""
        self._policy = Policy(self.learner.policy_state, self.backend)
        if self.module is not None:
            self.module.load_weights(self.learner.policy_state)
            self.module.load_moments(self.learner.optimizer.state())

    def _set_policy(self, state: PolicyState) -> None:
        self.learner.set_weights(state)
        self._policy = Policy(state, self.backend)

    def _take_edits(self) -> None:
        if self.module is not None:
            state = self.module.with_my_weights(self.learner.policy_state)
            if state is not self.learner.policy_state:
                self._set_policy(state)
