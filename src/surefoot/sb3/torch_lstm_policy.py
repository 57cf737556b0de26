"""`RecurrentPPO`'s `model.policy`, whose methods take the states of its LSTMs."""

from typing import Any

import torch
from torch import Tensor, nn

from surefoot.core.errors import SettingError
from surefoot.engines.backend import Backend
from surefoot.interchange.sb3_model import LSTM_PARAMETERS
from surefoot.policy.state import PolicyState
from surefoot.sb3.common.recurrent.type_aliases import RNNStates
from surefoot.sb3.predict_arguments import as_pair, read_state
from surefoot.sb3.torch_distributions import ActionDistribution
from surefoot.sb3.torch_policy import TorchPolicy


class RecurrentTorchPolicy(TorchPolicy):
    """As in sb3-contrib, a batch holds sequences of equal length, one after another.

    Each has a column of the states (h, c), whose shape is (1, sequences, hidden).
    `episode_starts` has a flag for each row, and sets the states to 0 before it.
    """

    def __init__(self, state: PolicyState, backend: Backend) -> None:
        if state.architecture.network.critic_only:
            raise SettingError(
                "This policy has critic_only, which sb3-contrib's module has no place for. Use "
                "surefoot.load(path).torch_module()."
            )
        super().__init__(state, backend)
        self.lstm_actor, self.lstm_critic = self._lstm("actor"), self._lstm("critic")
        self.lstm_output_dim = self.lstm_actor.hidden_size
        self.lstm_hidden_state_shape = (1, 1, self.lstm_output_dim)
        self._remember_structure()
        self.eval()

    def forward(  # type: ignore[override]
        self, obs: Any, lstm_states: Any, episode_starts: Tensor, deterministic: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        """Actions before clipping, values, log-probabilities and the next `RNNStates`."""
        distribution, pi = self.get_distribution(obs, lstm_states.pi, episode_starts)
        values, vf = self._run_critic(obs, lstm_states.vf, episode_starts)
        actions = distribution.get_actions(deterministic)
        return actions, values, distribution.log_prob(actions), RNNStates(pi, vf)

    def get_distribution(  # type: ignore[override]
        self, obs: Any, lstm_states: Any, episode_starts: Tensor
    ) -> tuple[ActionDistribution, tuple[Tensor, Tensor]]:
        """π(·|s), and the actor's next (h, c)."""
        h, after = _unroll(self.lstm_actor, self.extract_features(obs), lstm_states, episode_starts)
        outputs = self.action_net(self.mlp_extractor.forward_actor(h))
        return ActionDistribution(self._state, outputs, self.log_std), after

    def predict_values(  # type: ignore[override]
        self, obs: Any, lstm_states: Any, episode_starts: Tensor
    ) -> Tensor:
        """The values, from the critic's (h, c)."""
        return self._run_critic(obs, lstm_states, episode_starts)[0]

    def evaluate_actions(  # type: ignore[override]
        self, obs: Any, actions: Tensor, lstm_states: Any, episode_starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Values, log-probabilities and entropies, from `RNNStates`."""
        distribution, _ = self.get_distribution(obs, lstm_states.pi, episode_starts)
        values = self.predict_values(obs, lstm_states.vf, episode_starts)
        return values, distribution.log_prob(actions), distribution.entropy()

    @torch.no_grad()
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        """As the model's `predict`."""
        obs, batched = self.eval().obs_to_tensor(observation)
        rows, size = len(self._state.observations.leaves[0].pick(obs)), self.lstm_output_dim
        pair = as_pair(read_state(state, episode_start, rows, size), size)
        before = tuple(torch.tensor(part, device=self.device) for part in pair)
        distribution, after = self.get_distribution(obs, before, before[0].new_zeros(rows))
        actions = self._env_actions(distribution.get_actions(deterministic), batched)
        return actions, tuple(part.cpu().numpy() for part in after)

    def _run_critic(
        self, obs: Any, lstm_states: Any, episode_starts: Tensor
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        features = self._trunks[1](self._encoded(obs))
        h, after = _unroll(self.lstm_critic, features, lstm_states, episode_starts)
        return self.value_net(self.mlp_extractor.forward_critic(h)), after

    def _lstm(self, part: str) -> nn.LSTM:
        """PyTorch's LSTM, with the very parameters of the actor's or the critic's cell."""
        own = {
            theirs: self._tensors[0][f"{part}.{ours}"] for ours, theirs in LSTM_PARAMETERS.items()
        }
        lstm = nn.LSTM(own["weight_ih_l0"].shape[1], own["weight_hh_l0"].shape[1], device="meta")
        for name, parameter in own.items():
            setattr(lstm, name, parameter)
        return lstm


def _unroll(
    lstm: nn.LSTM, features: Tensor, states: Any, episode_starts: Tensor
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """h at each row, and (h, c) at the end of each sequence."""
    h, c = states
    sequences, outputs = h.shape[1], []
    inputs = features.reshape(sequences, -1, lstm.input_size)
    goes_on = episode_starts.reshape(sequences, -1, 1) == 0
    for t in range(inputs.shape[1]):
        _, (h, c) = lstm(inputs[None, :, t], (h * goes_on[:, t], c * goes_on[:, t]))
        outputs.append(h[0])
    return torch.stack(outputs, dim=1).flatten(end_dim=1), (h, c)
