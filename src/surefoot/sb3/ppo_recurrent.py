"""PPO with an LSTM, with the signature and defaults of sb3-contrib's `RecurrentPPO`."""

from typing import Any, ClassVar, Self

from surefoot.interchange.sb3_model import sequence_length
from surefoot.policy.file import PolicyFile
from surefoot.sb3.algorithms import PPO
from surefoot.sb3.common.recurrent import policies
from surefoot.sb3.networks import with_sequence_length
from surefoot.sb3.predict_arguments import as_pair, read_state
from surefoot.sb3.schedules import ScheduleLike

__all__ = ["CnnLstmPolicy", "MlpLstmPolicy", "MultiInputLstmPolicy", "RecurrentPPO"]

MlpLstmPolicy = policies.RecurrentActorCriticPolicy
CnnLstmPolicy = policies.RecurrentActorCriticCnnPolicy
MultiInputLstmPolicy = policies.RecurrentMultiInputActorCriticPolicy


class RecurrentPPO(PPO):
    """PPO whose actor and critic each have an LSTM between the features and their layers."""

    _algo = "recurrent_ppo"
    _cell = "lstm"
    _policies: ClassVar[dict[str, str]] = {
        MlpLstmPolicy.__name__: "MlpLstmPolicy",
        CnnLstmPolicy.__name__: "CnnLstmPolicy",
        MultiInputLstmPolicy.__name__: "MultiInputLstmPolicy",
    }

    def __init__(
        self,
        policy: Any,
        env: Any,
        learning_rate: ScheduleLike = 3e-4,
        n_steps: int = 128,
        batch_size: int | None = 128,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: ScheduleLike = 0.2,
        clip_range_vf: ScheduleLike | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: Any = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self._set_up(locals())

    def learn(
        self,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = "RecurrentPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As PPO's. An episode keeps its LSTM states from one rollout, or call, to the next."""
        return self._learn(locals())

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        """The action or actions, and the actor's (h, c) to give as `state` at the next step.

        h and c have the shape (1, n_envs, lstm_hidden_size). They count as 0 if `state` is None,
        and in each environment whose `episode_start` is true.
        """
        layouts, observation = self._trainer.learner.policy_state, self._convert(observation)
        arrays, single = layouts.observations.split(observation)
        size = layouts.architecture.state_size // 2
        before = read_state(state, episode_start, len(arrays[0]), size)
        action, after = self._act(observation, deterministic, state=before[0] if single else before)
        return action, as_pair(after, size)

    def _start_trainer(self, file: PolicyFile) -> None:
        length = sequence_length(self.n_steps, self.batch_size)
        state = with_sequence_length(file.policy_state, length)
        super()._start_trainer(file._replace(policy_state=state))

    def _before_update(self) -> None:
        super()._before_update()
        self._trainer.set_sequence_length(sequence_length(self.n_steps, self.batch_size))
