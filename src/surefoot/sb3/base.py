"""The interface that SB3's PPO and TRPO have in common.

`learn_call.py` does the work of `learn`, `storage.py` that of `save` and `load`, and `networks.py`
builds the network.
"""

import inspect
import io
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from surefoot.algorithms import Algorithm
from surefoot.config.run import Config, RunSettings
from surefoot.core.errors import SettingError
from surefoot.core.validators import whole
from surefoot.engines.backend import DEVICE
from surefoot.engines.networks import Network
from surefoot.envs.probe import check_spaces
from surefoot.interchange.sb3_preprocessing import NO_PREPROCESSING
from surefoot.policy.file import PolicyFile
from surefoot.rollout.vector import VectorCollector
from surefoot.sb3 import images, networks
from surefoot.sb3.common.utils import import_torch, seed_globals, update_learning_rate
from surefoot.sb3.common.vec_env.base_vec_env import normalising_layers, pass_as_sb3s
from surefoot.sb3.environments import BatchedVecEnv, spaces_of, vectorised
from surefoot.sb3.learn_call import LearnCall
from surefoot.sb3.logger import Logger, record_progress
from surefoot.sb3.policy_kwargs import (
    PolicyKwargs,
    extractor_kwargs_as_data,
    parse_policy_kwargs,
    refuse_sde,
)
from surefoot.sb3.preprocessing import refuse_normalising_twice
from surefoot.sb3.rollout_buffer import EditableRolloutBuffer
from surefoot.sb3.schedules import ScheduledSettings, ScheduleLike, as_function
from surefoot.sb3.storage import LostSettings, load_model, save_model, set_parameters
from surefoot.sb3.trainer import Trainer

_UNSUPPORTED = ("rollout_buffer_class", "rollout_buffer_kwargs")
_NEVER_CALLED = ("train", "collect_rollouts", "_setup_model", "_setup_learn")
_NOT_SETTINGS = ("self", "policy", "env", "device", "policy_kwargs", "_init_setup_model")


class OnPolicyAlgorithm:
    """Each argument of the constructor is an attribute, and is read again before each update."""

    _algo: ClassVar[str]
    _logged: ClassVar[Mapping[str, str]]  # our metrics, by the names of SB3's table
    _maskable: ClassVar[bool] = False
    _cell: ClassVar[str | None] = None
    # The policy classes that it takes, each with the name that stands for it.
    _policies: ClassVar[dict[str, str]] = {
        "ActorCriticPolicy": "MlpPolicy",
        "ActorCriticCnnPolicy": "CnnPolicy",
        "MultiInputActorCriticPolicy": "MultiInputPolicy",
    }

    learning_rate: ScheduleLike
    n_steps: int
    stats_window_size: int
    tensorboard_log: str | None
    verbose: int
    seed: int | None
    # Not every constructor has these.
    use_sde = False  # true only for a loaded model that SB3 trained with gSDE
    sde_sample_freq = -1
    rollout_buffer_class = rollout_buffer_kwargs = None

    def __init_subclass__(cls) -> None:
        own_classes = cls.__mro__[: cls.__mro__.index(OnPolicyAlgorithm)]
        for owner in own_classes:
            _refuse_overrides(owner.__name__, vars(owner))

    def _set_up(self, arguments: Mapping[str, Any]) -> None:
        """The body of each constructor. `load` builds no network, and supplies the saved one."""
        for name in self._setting_names():
            setattr(self, name, arguments[name])
        env, build_network = arguments["env"], arguments["_init_setup_model"]
        if self.use_sde and build_network:
            raise refuse_sde()
        for name in _UNSUPPORTED:
            if getattr(self, name):
                raise SettingError(f"{name} is not supported. Remove it, or keep to SB3 for this.")
        self.policy_kwargs = dict(arguments["policy_kwargs"] or {})
        self._asked_device = DEVICE.read("device", arguments["device"])
        self._policy_name = networks.policy_name(self, arguments["policy"])
        self.num_timesteps = self._n_updates = self._num_timesteps_at_start = 0
        self._total_timesteps: float = 0
        self._current_progress_remaining = 1.0
        self._cwd = Path.cwd()  # The environment may change it later.
        self.start_time, self.n_envs = time.time_ns(), 1
        self._clear_episodes()
        self.logger: Any = Logger(None, ["stdout"] if self.verbose else [])
        self.env: Any = None
        self._own_logger = True
        self._collector: VectorCollector[BatchedVecEnv] | None = None
        self._rollout_buffer = EditableRolloutBuffer(self)
        self._loaded_preprocessing = NO_PREPROCESSING
        self._lost_settings = LostSettings(self, {})
        self._setup_lr_schedule()
        self._scheduled = ScheduledSettings(self)
        self._settings()  # refuses a bad value now
        if not build_network:
            return
        if env is None:
            raise SettingError("A new model needs an env. To read a saved one, call load.")
        self._seed_and_attach(env)
        kwargs = self._parse_policy_kwargs()
        state = networks.first_policy(self, self._policy_name, kwargs, *spaces_of(self.env))
        self._start_trainer(PolicyFile(state))

    def _parse_policy_kwargs(self) -> PolicyKwargs:
        return parse_policy_kwargs(self.policy_kwargs, recurrent=bool(self._cell))

    def _settings(self) -> Algorithm:
        """Our settings for the next update, with each schedule at its latest value."""
        raise NotImplementedError

    def learn(
        self,
        total_timesteps: float,
        callback: Any = None,
        log_interval: int | None = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Train for whole rollouts until `total_timesteps` more steps are taken. It may be inf."""
        return self._learn(locals())

    def _learn(self, arguments: Mapping[str, Any]) -> Self:
        """The body of each `learn`."""
        if self.use_sde:
            raise refuse_sde()
        _refuse_overrides("model", vars(self))
        self._lost_settings.refuse_training()
        LearnCall(self, arguments).run()
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        """The action or actions, and `state` as it came."""
        return self._act(self._convert(observation), deterministic)[0], state

    def _act(self, observation: Any, deterministic: bool, **given: Any) -> tuple[Any, Any]:
        """`Policy.step` with any `state` or `action_masks`, and an array for every action."""
        if not deterministic:
            self._refuse_sde_noise("predict(deterministic=False)")
        step = self._trainer.policy().step
        action, state = step(observation, deterministic=bool(deterministic), rng=self._rng, **given)
        return np.asarray(action) if isinstance(action, int) else action, state

    @property
    def policy(self) -> Any:
        """The network as a PyTorch module. It follows training, and its weights may be edited."""
        self._refuse_sde_noise("model.policy")
        trainer = self._trainer
        if trainer.module is None:
            import_torch("model.policy", self._seed)
            from surefoot.sb3.torch_assignment import make_module

            network = trainer.learner.policy_state, trainer.backend
            trainer.show_in(make_module(self, *network, self._policy_name, self.policy_kwargs))
        return trainer.module

    @policy.setter
    def policy(self, other: Any) -> None:
        import_torch("model.policy", self._seed)
        from surefoot.sb3.torch_assignment import assign_policy

        assign_policy(self, other)

    @property
    def rollout_buffer(self) -> EditableRolloutBuffer:
        """The latest rollout. A callback may edit its rewards, values, advantages and returns."""
        return self._rollout_buffer.use()

    @rollout_buffer.setter
    def rollout_buffer(self, _: Any) -> None:
        raise SettingError(
            "model.rollout_buffer cannot be replaced. It follows model.n_steps and the environment."
        )

    def get_parameters(self) -> dict[str, Any]:
        """The `state_dict` of "policy" and of "policy.optimizer"."""
        policy = self.policy
        return {"policy": policy.state_dict(), "policy.optimizer": policy.optimizer.state_dict()}

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto"
    ) -> None:
        """Take the weights and Adam's state from a saved model, or from `get_parameters`."""
        set_parameters(self, load_path_or_dict, exact_match, device)

    def get_env(self) -> Any:
        """The vector environment, or None."""
        pass_as_sb3s()
        return self.env

    def get_vec_normalize_env(self) -> Any:
        """The `VecNormalize` among its wrappers, or None."""
        return None if self.env is None else next(iter(normalising_layers(self.env)), None)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on another environment with the same spaces, from the next rollout on."""
        if not force_reset and self._collector is not None and self._collector.env.includes(env):
            self.env = self._collector.env.env
            return
        vector = vectorised(env)
        self._check_env(vector)
        self.env = vector
        self._start_collector()

    def set_logger(self, logger: Any) -> None:
        """Use this logger, such as one from `configure`, in place of the model's own."""
        self.logger, self._own_logger = logger, False

    def dump_logs(self, iteration: int = 0) -> None:
        """Write the table and the TensorBoard events."""
        record_progress(self, iteration)
        self.logger.dump(step=self.num_timesteps)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed the actions, the environment's next reset and, like SB3, the global generators."""
        if seed is not None:
            self.seed = seed
            if self.env is not None:
                self._present_collector()  # vectorises an environment that was assigned to `env`
            self._seed_everything()
            self._start_collector()

    def save(self, path: Any, exclude: Any = None, include: Any = None) -> None:
        """Write the policy, the optimiser and the settings, in Surefoot's format."""
        if include:
            raise SettingError("save's include is not supported. Store those values yourself.")
        save_model(self, path, exclude or ())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the model as its file holds it, since an engine's memory cannot be copied."""
        self.save(file := io.BytesIO())
        return type(self).load, (file,)

    @classmethod
    def load(
        cls,
        path: Any,
        env: Any = None,
        device: Any = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """Read a file from our `save`, SB3's or `surefoot.train`. Keywords win over it."""
        if print_system_info:
            raise SettingError("print_system_info is not supported. Remove it.")
        model: Self = load_model(cls, path, env, device, custom_objects or {}, kwargs)
        return model

    @classmethod
    def _setting_names(cls) -> list[str]:
        own = next(base for base in cls.__mro__ if "_algo" in vars(base))
        return [name for name in inspect.signature(own).parameters if name not in _NOT_SETTINGS]

    def _refuse_sde_noise(self, use: str) -> None:
        """Refuse a `use` that would need the noise of a model that SB3 trained with gSDE."""
        if self.use_sde:
            raise SettingError(
                "This model was trained with gSDE (use_sde), whose state-dependent noise is not "
                f"kept, and {use} needs it. Use predict(deterministic=True), or accept ordinary "
                "Gaussian noise with load(path, use_sde=False)."
            )

    def _check_env(self, vector: Any) -> None:
        state = self._trainer.learner.policy_state
        check_spaces(state, "the environment", spaces_of(vector))
        refuse_normalising_twice(state, vector)

    def _config(self, network: Network, steps: int) -> Config:
        raw: dict[str, Any] = dict.fromkeys(("norm_obs", "norm_reward", "rescale_actions"), False)
        run = RunSettings(steps=steps, seed=self._seed, n_envs=self.n_envs, eval_every=0, **raw)
        return Config(run, self._settings(), network)

    def _start_trainer(self, file: PolicyFile) -> None:
        state = file.policy_state
        network: Any = state.architecture.network
        config = self._config(network, 1)
        config.algorithm._check(network)
        self._trainer = Trainer(config, file, networks.backend_for(network, self._asked_device))
        engine, self.device = self._trainer.backend
        self.observation_space, self.action_space = state.observations.space, state.actions.space
        self._convert = images.converter(self.observation_space)
        self.logger.info(f"Using the {engine} engine on {self.device}")
        kwargs = self._parse_policy_kwargs()
        if kwargs.features_extractor_kwargs and extractor_kwargs_as_data(kwargs)[1]:
            from surefoot.sb3.torch_assignment import share_weights

            # As in SB3, a module that the script gave the extractor is the one that is trained.
            share_weights(network.trunk.extractor, self.policy.features_extractor)

    def _seed_and_attach(self, env: Any) -> None:
        self.env = None if env is None else vectorised(env)
        self._seed_everything()
        self._start_collector()

    def _present_collector(self) -> VectorCollector[BatchedVecEnv]:
        """The collector of `env`, which the user may have assigned since the last rollout."""
        if self.env is None:
            raise SettingError("This model has no environment. Give one to load or to set_env.")
        self.set_env(self.env, force_reset=False)
        assert self._collector is not None
        return self._collector

    def _start_collector(self) -> None:
        if self.env is not None:
            seed = np.random.SeedSequence([self._seed, self.num_timesteps])
            self._collector = VectorCollector(BatchedVecEnv(self.env), seed)
            self.n_envs = self._collector.env.size

    def _seed_everything(self) -> None:
        if self.seed is None:  # A script that seeds NumPy itself still repeats.
            self._seed = int(np.random.randint(2**31))  # noqa: NPY002
        else:
            self._seed = whole(0, 2**32 - 1).read("seed", self.seed)
            seed_globals(self._seed)
            if self.env is not None:
                self.env.seed(self._seed)
                self.env.action_space.seed(self._seed)
        self._rng = np.random.default_rng(self._seed)

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = as_function(self.learning_rate)

    def _update_learning_rate(self, optimizers: Any) -> None:
        """As in SB3, a script may override this to keep the rate that it gives the optimiser."""
        rate = self.lr_schedule(self._current_progress_remaining)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, rate)

    def _clear_episodes(self) -> None:
        window = whole(1).read("stats_window_size", self.stats_window_size)
        self.ep_info_buffer: deque[Any] = deque(maxlen=window)
        self.ep_success_buffer: deque[Any] = deque(maxlen=window)

    def _before_update(self) -> None:
        """Advance the schedules, and give the trainer the settings as they are now."""
        method = getattr(self._update_learning_rate, "__func__", None)
        overridden = method is not OnPolicyAlgorithm._update_learning_rate
        self._scheduled.advance(self._current_progress_remaining, overridden=overridden)
        self._trainer.before_update(self._settings())

    def _record(self, metrics: Mapping[str, float]) -> None:
        """Count an update, and log the rows that are not one of our metrics as it is."""
        raise NotImplementedError


def _refuse_overrides(owner: str, attributes: Mapping[str, Any]) -> None:
    for name in _NEVER_CALLED:
        if name in attributes:
            raise SettingError(f"{owner}.{name} would never be called. Use a callback.")
