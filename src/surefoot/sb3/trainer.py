"""A model's weights, which the learner updates, a policy acts with and `model.policy` shows."""

from dataclasses import replace
from typing import Any

from surefoot.algorithms import Algorithm
from surefoot.config.run import Config
from surefoot.core.errors import require
from surefoot.engines.backend import AUTO_ON_CPU, choose_backend
from surefoot.engines.networks import MLP
from surefoot.policy.actor import Actor
from surefoot.policy.file import PolicyFile
from surefoot.policy.policy import Policy, state_of
from surefoot.sb3.networks import with_sequence_length
from surefoot.spaces.actions import ActionLayout
from surefoot.training.learner import Learner


class Trainer:
    """Keeps the three in step. An edit of the PyTorch module reaches the other two at next use."""

    def __init__(self, config: Config, file: PolicyFile, device: str) -> None:
        config.algorithm._check(config.network)
        self.backend = choose_backend(config.network, "auto", device)
        self.learner = Learner(config, file.policy_state, self.backend)
        if file.training:
            self.learner.restore(file.training)
        self._policy = Policy(file.policy_state, self.backend)
        self._module: Any = None

    def policy(self) -> Policy:
        """The present policy."""
        self._take_edits()
        return self._policy

    def actor(self, n_envs: int) -> Actor:
        """Its actor for a rollout. An MLP acts in the compiled step, wherever it is trained.

        Call it only between rollouts, since a recurrent network's states are fitted to `n_envs`.
        """
        self._take_edits()
        self.learner.resize_states(n_envs)
        state = self.learner.rollout_policy()
        dense = isinstance(state.architecture.network, MLP)
        return Actor(state, AUTO_ON_CPU if dense else self.backend)

    def torch_module(self, *, maskable: bool) -> Any:
        """The network as SB3's PyTorch module, which is built when it is first asked for."""
        if self._module is None:
            require("torch", extra="torch", purpose="model.policy")
            from surefoot.sb3.torch_lstm_policy import RecurrentTorchPolicy
            from surefoot.sb3.torch_policy import MaskableTorchPolicy, TorchPolicy

            kind = MaskableTorchPolicy if maskable else TorchPolicy
            if self.learner.policy_state.architecture.state_size:
                kind = RecurrentTorchPolicy
            self._module = kind(self.learner.policy_state, self.backend)
        return self._module

    def mark_masked(self, masked: bool) -> None:
        """Record in the policy whether it is trained with action masks."""
        state = state_of(self.policy())
        if state.actions.masked != masked:
            actions = ActionLayout(
                state.actions.space, rescale=state.actions.rescale, masked=masked
            )
            self.learner.set_weights(replace(state, actions=actions))
            self.publish_weights()

    def set_sequence_length(self, length: int) -> None:
        """Have a recurrent network's gradients go back at most so many steps."""
        state = state_of(self.policy())
        if state.architecture.network.sequence_length != length:
            self.learner.set_weights(with_sequence_length(state, length))
            self.publish_weights()

    def to_file(self) -> PolicyFile:
        """The policy and the optimiser."""
        self._take_edits()
        return self.learner.to_file()

    def before_update(self, algorithm: Algorithm) -> None:
        """Have the next update use these settings, and the weights as they are now."""
        self._take_edits()
        if self._module is not None:
            self._module.check_trainable()
        self.learner.algorithm = algorithm

    def publish_weights(self) -> None:
        """Give the learner's weights to the policy and the module."""
        self._policy = Policy(self.learner.policy_state, self.backend)
        if self._module is not None:
            self._module.load_weights(self.learner.policy_state)

    def _take_edits(self) -> None:
        if self._module is not None and (state := self._module.edited()):
            self.learner.set_weights(state)
            self.publish_weights()
