"""`model.policy`: the network as a PyTorch module, with SB3's names for its parts."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions, nn

from surefoot.core.errors import SettingError
from surefoot.engines.backend import Backend
from surefoot.engines.networks import MLP
from surefoot.engines.torch.modules import flattened, trainable, untrained
from surefoot.engines.torch.recurrent import RecurrentPart
from surefoot.interchange.sb3_model import ACTIVATIONS
from surefoot.maths.distributions import MASKED, HeadKind, spans
from surefoot.policy.policy import Policy
from surefoot.policy.state import PolicyState
from surefoot.sb3.images import converter
from surefoot.sb3.masks import read_given_masks
from surefoot.spaces.masks import describe_invalid_mask
from surefoot.spaces.tree import nest


class ActionDistribution:
    """π(·|s) for a batch. `distribution` is PyTorch's, or a list of them for a MultiDiscrete."""

    def __init__(self, state: PolicyState, outputs: Tensor, log_std: Any) -> None:
        self._parts: list[Any] = []
        for kind, columns, _, _ in spans(state.actions.heads):
            own = outputs[:, columns]
            if kind == HeadKind.GAUSSIAN:
                self._parts.append(distributions.Normal(own, log_std.exp(), validate_args=False))
            elif kind == HeadKind.BERNOULLI:
                self._parts.append(distributions.Bernoulli(logits=own, validate_args=False))
            else:
                self._parts.append(distributions.Categorical(logits=own, validate_args=False))
        self.distribution = self._parts[0] if len(self._parts) == 1 else self._parts
        self._shape = state.actions.space.shape or ()

    def get_actions(self, deterministic: bool = False) -> Tensor:
        parts = [part.mode if deterministic else part.sample() for part in self._parts]
        return flattened(parts).reshape(-1, *self._shape)

    def mode(self) -> Tensor:
        return self.get_actions(deterministic=True)

    def sample(self) -> Tensor:
        return self.get_actions()

    def log_prob(self, actions: Tensor) -> Tensor:
        pairs = zip(self._parts, flattened(actions).chunk(len(self._parts), dim=1), strict=True)
        terms = [part.log_prob(own.reshape(part.batch_shape).float()) for part, own in pairs]
        return flattened(terms).sum(dim=1)

    def entropy(self) -> Tensor:
        return flattened([part.entropy() for part in self._parts]).sum(dim=1)


class MaskableActionDistribution(ActionDistribution):
    """As in sb3-contrib, `distributions` has a categorical for each dimension, also for a bit."""

    def __init__(self, state: PolicyState, outputs: Tensor) -> None:
        self._layout, self._shape = state.actions, state.actions.space.shape or ()
        self._logits: list[Tensor] = []
        for kind, columns, _, _ in spans(state.actions.heads):
            own = outputs[:, columns]
            if kind == HeadKind.BERNOULLI:
                self._logits += torch.stack([torch.zeros_like(own), own], dim=2).unbind(dim=1)
            else:
                self._logits.append(own)
        self.apply_masking(None)

    def apply_masking(self, masks: Any) -> None:
        """Give what `masks` forbids a probability of 0, in place of any earlier masks."""
        logits = self._logits
        if masks is not None:
            flags = read_given_masks(masks, self._layout, len(logits[0]))
            widths = [part.shape[1] for part in logits]
            allowed = torch.split(torch.tensor(flags, device=logits[0].device), widths, dim=1)
            if not all(part.any(dim=1).all() for part in allowed):
                faults = (describe_invalid_mask(self._layout, row) for row in flags)
                raise SettingError(f"The {next(filter(None, faults))}.")
            logits = [part.where(own, MASKED) for part, own in zip(logits, allowed, strict=True)]
        self._parts = [distributions.Categorical(logits=x, validate_args=False) for x in logits]
        self.distributions = self._parts
        self.distribution = self._parts[0] if len(self._parts) == 1 else self._parts


class Branches(nn.Module):
    """The hidden layers of the actor and of the critic."""

    def __init__(self, actor: nn.Module, critic: nn.Module) -> None:
        super().__init__()
        self.policy_net, self.value_net = actor, critic

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.forward_actor(features), self.forward_critic(features)

    def forward_actor(self, features: Tensor) -> Any:
        return self.policy_net(features)

    def forward_critic(self, features: Tensor) -> Any:
        return self.value_net(features)


class TorchPolicy(nn.Module):
    """Its `state_dict` has the keys of SB3's. The model takes over any edit of the weights."""

    def __init__(self, state: PolicyState, backend: Backend) -> None:
        super().__init__()
        if state.normaliser or state.actions.rescale or state.actions.leaves[0].path:
            raise SettingError(
                "This policy normalises its observations or maps its actions, which SB3's module "
                "has no place for. Use surefoot.load(path).torch_module()."
            )
        whole, network = Policy(state, backend).torch_module(), state.architecture.network
        self._state, self._tensors = state, (trainable(whole), untrained(whole))
        self.observation_space = state.observations.space
        self.action_space = state.actions.space
        self.log_std = whole.log_std
        actor, critic = _without_cell(whole.actor), _without_cell(whole.critic)
        if isinstance(network, MLP):
            name = next(name for name, ours in ACTIVATIONS.items() if ours == network.activation)
            trunks: Any = (nn.Sequential(whole.trunk),) * 2
            extractors = trunks
            actor, critic = (_split(part, getattr(nn, name)) for part in (actor, critic))
        else:
            trunks = (whole.trunk,) * 2 if network._shared else (actor[0], critic[0])
            actor, critic = (actor, critic) if network._shared else (actor[1], critic[1])
            extractors = [trunk.extractor for trunk in trunks]
        self._trunks = trunks  # a tuple, so that it adds no keys
        self.features_extractor = self.pi_features_extractor = extractors[0]
        self.vf_features_extractor = extractors[1]
        self.mlp_extractor = Branches(actor[0], critic[0])
        self.action_net, self.value_net = actor[1], critic[1]
        self._structure, self._known_hooks = self._fingerprint(), self._count_hooks()
        self.eval()

    @property
    def device(self) -> Any:
        return self.action_net.weight.device

    def forward(self, obs: Any, deterministic: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Actions before clipping, values and log-probabilities."""
        distribution = self.get_distribution(obs)
        actions = distribution.get_actions(deterministic)
        return actions, self.predict_values(obs), distribution.log_prob(actions)

    def extract_features(self, obs: Any) -> Any:
        """What the actor's dense layers read."""
        return self._trunks[0](self._encoded(obs))

    def get_distribution(self, obs: Any) -> ActionDistribution:
        return ActionDistribution(self._state, self._outputs(obs), self.log_std)

    def predict_values(self, obs: Any) -> Any:
        features = self._trunks[1](self._encoded(obs))
        return self.value_net(self.mlp_extractor.forward_critic(features))

    def evaluate_actions(self, obs: Any, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Values, log-probabilities and entropies."""
        distribution = self.get_distribution(obs)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        """A batch of tensors, and whether the observation was a batch already."""
        layout = self._state.observations
        arrays, single = layout.split(converter(layout.space)(observation))
        pairs = zip(layout.leaves, arrays, strict=True)
        parts = (torch.tensor(x.reshape(-1, *leaf.shape), device=self.device) for leaf, x in pairs)
        return nest(layout.space, parts), not single

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        """As the model's `predict`."""
        return self._choose_actions(observation, deterministic), state

    def _choose_actions(self, observation: Any, deterministic: bool, **masks: Any) -> Any:
        obs, batched = self.obs_to_tensor(observation)
        with torch.no_grad():
            drawn = self.eval().get_distribution(obs, **masks).get_actions(deterministic)
        return self._env_actions(drawn, batched)

    def _env_actions(self, drawn: Tensor, batched: bool) -> Any:
        """Sampled actions as the environment takes them."""
        layout = self._state.actions
        held = (flattened(drawn).cpu().numpy() + layout.offset).clip(layout.low, layout.high)
        actions = layout.batch_reader(held)(slice(None))
        return actions if batched else actions[0, ...]

    def set_training_mode(self, mode: bool) -> None:
        self.train(mode)

    @torch.no_grad()
    def load_weights(self, state: PolicyState) -> None:
        """Take the weights of a later policy."""
        arrays = state.architecture.split(state.parameters) | dict(state.buffers)
        for name, tensor in (self._tensors[0] | self._tensors[1]).items():
            tensor.copy_(torch.tensor(arrays[name]))
        self._state = state

    def edited(self) -> PolicyState | None:
        """The policy with this module's weights, if anyone has changed them."""
        old = self._state
        flat = torch.cat([p.detach().reshape(-1) for p in self._tensors[0].values()]).cpu().numpy()
        buffers = {name: t.detach().cpu().numpy().copy() for name, t in self._tensors[1].items()}
        if self._fingerprint()[0] != self._structure[0]:
            raise SettingError(
                "A layer of model.policy was replaced, which is not supported. Copy weights with "
                "load_state_dict, or use features_extractor_class."
            )
        same = all(np.array_equal(buffers[name], old.buffers[name]) for name in buffers)
        if same and np.array_equal(flat, old.parameters):
            return None
        if not np.isfinite(flat).all():
            raise SettingError("The weights of model.policy are no longer finite.")
        self._state = replace(old, parameters=flat.astype(np.float32), buffers=buffers)
        return self._state

    def check_trainable(self) -> None:
        """Refuse to train on after a change that the engine would not see, or warn of it."""
        if self._fingerprint()[1] != self._structure[1]:
            raise SettingError(
                "Changing requires_grad on model.policy is not supported. Freeze parameters in the "
                "__init__ of a features_extractor_class."
            )
        if (hooks := self._count_hooks()) > self._known_hooks:
            self._known_hooks = hooks
            warnings.warn(
                "Training does not call the hooks on model.policy, such as those of wandb.watch "
                "and of WandbCallback's gradient_save_freq. Remove them. A callback can read the "
                "weights instead.",
                stacklevel=1,
            )

    def _count_hooks(self) -> int:
        """PyTorch has no public way to list them."""
        names = "_forward_pre_hooks", "_forward_hooks", "_backward_hooks"
        owners = [*self.modules(), *self.parameters()]
        return sum(len(getattr(owner, name, None) or ()) for owner in owners for name in names)

    def _fingerprint(self) -> tuple[list[int], list[bool]]:
        parameters = list(self.parameters())
        own = {id(tensor): i for i, tensor in enumerate(self._tensors[0].values())}
        return [own.get(id(p), -1) for p in parameters], [p.requires_grad for p in parameters]

    def _outputs(self, obs: Any) -> Any:
        """The actor's means or logits."""
        return self.action_net(self.mlp_extractor.forward_actor(self.extract_features(obs)))

    def _encoded(self, obs: Any) -> Any:
        """Raw tensors as our modules take them."""
        parts = []
        for leaf, in_pixels, _, _ in self._state.observations.parts:
            x = leaf.pick(obs)
            if leaf.one_hot:
                columns = zip(flattened(x).T, leaf.starts, leaf.choices.tolist(), strict=True)
                x = flattened([nn.functional.one_hot((c - s).long(), n) for c, s, n in columns])
            parts.append(x.float() / 255 if in_pixels else x.float())
        return nest(self.observation_space, iter(parts))


class MaskableTorchPolicy(TorchPolicy):
    """`MaskablePPO`'s module, whose methods take `action_masks`."""

    def forward(
        self, obs: Any, deterministic: bool = False, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Actions, values and log-probabilities."""
        distribution = self.get_distribution(obs, action_masks)
        actions = distribution.get_actions(deterministic)
        return actions, self.predict_values(obs), distribution.log_prob(actions)

    def get_distribution(self, obs: Any, action_masks: Any = None) -> MaskableActionDistribution:
        distribution = MaskableActionDistribution(self._state, self._outputs(obs))
        if action_masks is not None:
            distribution.apply_masking(action_masks)
        return distribution

    def evaluate_actions(
        self, obs: Any, actions: Tensor, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Values, log-probabilities and entropies."""
        distribution = self.get_distribution(obs, action_masks)
        return self.predict_values(obs), distribution.log_prob(actions), distribution.entropy()

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """As the model's `predict`."""
        return self._choose_actions(observation, deterministic, action_masks=action_masks), state


def _without_cell(part: Any) -> Any:
    """A recurrent actor or critic, laid out as one without a cell. Any other stays as it is."""
    if not isinstance(part, RecurrentPart):
        return part
    has_trunk = not isinstance(part.trunk, nn.Identity)
    return nn.Sequential(part.trunk, part.head) if has_trunk else part.head


def _split(layers: Any, activation: Any) -> tuple[nn.Module, nn.Module]:
    *hidden, last = layers
    return nn.Sequential(*(module for layer in hidden for module in (layer, activation()))), last
