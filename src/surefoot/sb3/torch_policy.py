"""`model.policy`: the network as a PyTorch module, with SB3's names for its parts."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from surefoot.core.errors import SettingError
from surefoot.engines.backend import Backend
from surefoot.engines.networks import MLP
from surefoot.engines.optimizers import OptimizerState
from surefoot.engines.torch.modules import flattened, trainable, untrained
from surefoot.engines.torch.recurrent import RecurrentPart
from surefoot.interchange.sb3_model import ACTIVATIONS
from surefoot.policy.policy import Policy
from surefoot.policy.state import PolicyState
from surefoot.sb3.images import converter
from surefoot.sb3.torch_distributions import ActionDistribution, MaskableActionDistribution
from surefoot.sb3.torch_optimizer import check_adam, read_moments, write_moments
from surefoot.spaces.tree import nest

# In SB3, training would call a replacement of one of these.
_TRAINED_METHODS = {"forward", "evaluate_actions", "predict_values", "extract_features"}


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

    optimizer: Any
    # What builds this network, for the file of a model that it is assigned to.
    policy_name: str
    policy_kwargs: dict[str, Any]
    _has_warned_of_wandb: bool

    def __init__(self, state: PolicyState, backend: Backend) -> None:
        super().__init__()
        actions = state.actions
        maps_actions = actions.rescale or actions.is_fitted or actions.leaves[0].path
        if state.normaliser or actions.mask_key or maps_actions:
            raise SettingError(
                "This policy normalises its observations, reads masks from them or maps its "
                "actions, which SB3's module has no place for. Use "
                "surefoot.load(path).torch_module()."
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
        self._remember_structure()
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

    def load_moments(self, state: OptimizerState) -> None:
        """Show the engine's Adam in `optimizer`."""
        write_moments(self.optimizer, list(self._tensors[0].values()), state)

    def moments(self) -> OptimizerState:
        """The state of `optimizer`, for the engine."""
        return read_moments(self.optimizer, list(self._tensors[0].values()))

    def policy_state(self) -> PolicyState:
        """This network, with its present weights."""
        return self.with_my_weights(self._state)

    def with_my_weights(self, known: PolicyState) -> PolicyState:
        """A policy of this network with the module's weights: `known` itself, if it has them."""
        flat = torch.cat([p.detach().reshape(-1) for p in self._tensors[0].values()]).cpu().numpy()
        buffers = {name: t.detach().cpu().numpy().copy() for name, t in self._tensors[1].items()}
        if self._describe_layers() != self._known_layers:
            raise SettingError(
                "A layer or a method of model.policy was replaced, which is not supported. Copy "
                "weights with load_state_dict, or use activation_fn or features_extractor_class."
            )
        same = all(np.array_equal(buffers[name], known.buffers[name]) for name in buffers)
        if same and np.array_equal(flat, known.parameters):
            return known
        if not np.isfinite(flat).all():
            raise SettingError("The weights of model.policy are no longer finite.")
        return replace(known, parameters=flat.astype(np.float32), buffers=buffers)

    def check_trainable(self) -> None:
        """Refuse to train on after a change that the engine would not see."""
        if [p.requires_grad for p in self.parameters()] != self._known_trainable:
            raise SettingError(
                "Changing requires_grad on model.policy is not supported. Freeze parameters in the "
                "__init__ of a features_extractor_class."
            )
        check_adam(self.optimizer, list(self._tensors[0].values()))
        hooks = self._list_hooks()
        watching = [hook for hook in hooks if _is_wandbs(hook)]
        if len(hooks) - len(watching) > self._known_hooks:
            raise SettingError(
                "Training would not call the hooks on model.policy. Remove them before learn, or "
                "register them in the __init__ of a features_extractor_class."
            )
        if watching and not self._has_warned_of_wandb:
            self._has_warned_of_wandb = True
            warnings.warn(
                "wandb.watch and WandbCallback's gradient_save_freq record nothing, since training "
                "does not call the hooks on model.policy. A callback can read the weights instead.",
                stacklevel=1,
            )

    def _remember_structure(self) -> None:
        self._known_layers = self._describe_layers()
        self._known_trainable = [parameter.requires_grad for parameter in self.parameters()]
        self._known_hooks = len(self._list_hooks())
        self._has_warned_of_wandb = False

    def _list_hooks(self) -> list[Any]:
        """PyTorch has no public way to list them."""
        names = "_forward_pre_hooks", "_forward_hooks", "_backward_hooks"
        owners = [*self.modules(), *self.parameters()]
        tables = [getattr(owner, name, None) or {} for owner in owners for name in names]
        return [hook for table in tables for hook in table.values()]

    def _describe_layers(self) -> list[Any]:
        """It is the same for a deep copy, and differs once anything has been replaced."""
        own = {id(tensor): i for i, tensor in enumerate(self._tensors[0].values())}
        parameters = [own.get(id(parameter), -1) for parameter in self.parameters()]
        layers = [(type(layer), _TRAINED_METHODS & vars(layer).keys()) for layer in self.modules()]
        return [parameters, layers]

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


def _is_wandbs(hook: Any) -> bool:
    """Its hooks only watch, so training is the same without them."""
    return str(getattr(hook, "__module__", "")).startswith("wandb.")


def _without_cell(part: Any) -> Any:
    """A recurrent actor or critic, laid out as one without a cell. Any other stays as it is."""
    if not isinstance(part, RecurrentPart):
        return part
    has_trunk = not isinstance(part.trunk, nn.Identity)
    return nn.Sequential(part.trunk, part.head) if has_trunk else part.head


def _split(layers: Any, activation: Any) -> tuple[nn.Module, nn.Module]:
    *hidden, last = layers
    return nn.Sequential(*(module for layer in hidden for module in (layer, activation()))), last
