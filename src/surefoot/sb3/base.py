"""The interface that SB3's PPO and TRPO have in common."""

import inspect
import io
import math
import time
from collections import deque
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium.spaces import Space

from surefoot.algorithms import Algorithm
from surefoot.config.plan import make_initial_policy
from surefoot.config.run import Config, RunSettings
from surefoot.core.errors import SettingError
from surefoot.core.validators import real, whole
from surefoot.engines.backend import DEVICE
from surefoot.engines.networks import MLP, Network
from surefoot.envs.probe import EnvInfo, check_spaces
from surefoot.interchange.sb3_preprocessing import NO_PREPROCESSING
from surefoot.policy.file import PolicyFile
from surefoot.policy.state import PolicyState
from surefoot.rollout.vector import VectorCollector
from surefoot.sb3 import images, networks
from surefoot.sb3.common.callbacks import as_callback
from surefoot.sb3.common.utils import update_learning_rate
from surefoot.sb3.common.vec_env.base_vec_env import normalising_layers, pass_as_sb3s
from surefoot.sb3.environments import BatchedVecEnv, spaces_of, vectorised
from surefoot.sb3.learn_call import UNLIMITED_STEPS, LearnCall
from surefoot.sb3.logger import Logger, open_logger, record_progress
from surefoot.sb3.policy_kwargs import PolicyKwargs, extractor_kwargs_as_data, parse_policy_kwargs
from surefoot.sb3.preprocessing import refuse_normalising_twice
from surefoot.sb3.rollout_buffer import EditableRolloutBuffer
from surefoot.sb3.saving import CLASS_NAMES, LostSettings, load_model, save_model, set_parameters
from surefoot.sb3.scheduled_settings import ScheduledSettings
from surefoot.sb3.schedules import ScheduleLike, as_function
from surefoot.sb3.sde import refuse_sde, refuse_sde_noise
from surefoot.sb3.seeding import import_torch, seed_globals
from surefoot.sb3.trainer import Trainer
from surefoot.training.loop import TrainingLoop
from surefoot.training.progress import Progress

_UNSUPPORTED = ("rollout_buffer_class", "rollout_buffer_kwargs")
_NEVER_CALLED = ("train", "collect_rollouts", "_setup_model", "_setup_learn")
_NOT_SETTINGS = ("self", "policy", "env", "device", "policy_kwargs", "_init_setup_model")


class OnPolicyAlgorithm:
    """Each argument of the constructor is an attribute, and is read again before each update."""

    _algo: ClassVar[str]
    _logged: ClassVar[Mapping[str, str]]  # our metrics, by the names of SB3's table
    _maskable: ClassVar[bool] = False
    _cell: ClassVar[str | None] = None

    learning_rate: ScheduleLike
    n_steps: int
    use_sde: bool  # true only for a loaded model that SB3 trained with gSDE
    stats_window_size: int
    tensorboard_log: str | None
    verbose: int
    seed: int | None

    def __init_subclass__(cls) -> None:
        own_classes = cls.__mro__[: cls.__mro__.index(OnPolicyAlgorithm)]
        for owner in own_classes:
            _refuse_overrides(owner.__name__, vars(owner))

    def _set_up(
        self, policy: Any, env: Any, policy_kwargs: Any, device: Any, *, build_network: bool
    ) -> None:
        """The end of a constructor. `load` builds no network, and supplies the saved one."""
        if self.use_sde and build_network:
            raise refuse_sde()
        for name in _UNSUPPORTED:
            if getattr(self, name):
                raise SettingError(f"{name} is not supported. Remove it, or keep to SB3 for this.")
        self.policy_kwargs = dict(policy_kwargs or {})
        self._asked_device = DEVICE.read("device", device)
        self._policy_name = self._name_of_policy(policy)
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
        state = self._make_first_policy(self._policy_name, kwargs, *spaces_of(self.env))
        self._start_trainer(PolicyFile(state))

    @classmethod
    def _name_of_policy(cls, policy: Any) -> str:
        return networks.policy_name(policy)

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
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps
        return self._learn(*usual, progress_bar)

    def _learn(
        self,
        total_timesteps: float,
        callback: Any,
        log_interval: int | None,
        tb_log_name: str | None,
        reset_num_timesteps: bool,
        progress_bar: bool,
        **other_arguments: Any,
    ) -> Self:
        if self.use_sde:
            raise refuse_sde()
        _refuse_overrides("model", vars(self))
        self._lost_settings.refuse_training()
        collector, wanted = self._present_collector(), math.inf
        if total_timesteps != math.inf:
            wanted = math.ceil(real(0).read("total_timesteps", total_timesteps))
        callback = None if callback is None else as_callback(callback)
        if reset_num_timesteps:
            self.num_timesteps = 0
            self._clear_episodes()
            collector.abandon_episodes()
        self._num_timesteps_at_start, self.start_time = self.num_timesteps, time.time_ns()
        self._total_timesteps = wanted + self.num_timesteps
        name = tb_log_name or CLASS_NAMES[self._algo]
        if self._own_logger:
            folder, new = self.tensorboard_log, reset_num_timesteps
            self.logger = open_logger(self.verbose, folder, name, new=new, cwd=self._cwd)
        if wanted:
            learner = self._trainer.learner
            network = learner.policy_state.architecture.network
            config = self._config(network, UNLIMITED_STEPS)
            arguments = {
                "total_timesteps": self._total_timesteps,
                "log_interval": log_interval,
                "tb_log_name": name,
                "reset_num_timesteps": reset_num_timesteps,
                "progress_bar": progress_bar,
                **other_arguments,
            }
            call = LearnCall(
                self,
                self._trainer,
                self._rollout_buffer,
                self._present_collector,
                callback,
                arguments,
                before_update=partial(self._before_update, log_interval),
                after_update=self._log_update,
            )
            with closing(call):
                TrainingLoop(config, learner, call, None, [call], Progress()).run()
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[Any, Any]:
        """The action or actions, and `state` as it came."""
        if self.use_sde and not deterministic:
            raise refuse_sde_noise("predict(deterministic=False)")
        policy = self._trainer.policy()
        action = policy.predict(self._convert(observation), bool(deterministic), rng=self._rng)
        return np.asarray(action) if isinstance(action, int) else action, state

    @property
    def policy(self) -> Any:
        """The network as a PyTorch module. It follows training, and its weights may be edited."""
        if self.use_sde:
            raise refuse_sde_noise("model.policy")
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
        record_progress(self, iteration, self.num_timesteps - self._num_timesteps_at_start)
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

    def _check_env(self, vector: Any) -> None:
        state = self._trainer.learner.policy_state
        check_spaces(state, "the environment", spaces_of(vector))
        refuse_normalising_twice(state, vector)

    def _config(self, network: Network, steps: int) -> Config:
        raw: dict[str, Any] = dict.fromkeys(("norm_obs", "norm_reward", "rescale_actions"), False)
        run = RunSettings(steps=steps, seed=self._seed, n_envs=self.n_envs, eval_every=0, **raw)
        return Config(run, self._settings(), network)

    def _build_network(self, name: str, kwargs: PolicyKwargs, *spaces: Space[Any]) -> Network:
        may_share = self._algo != "trpo"
        return networks.network_for(name, kwargs, *spaces, may_share=may_share, seed=self._seed)

    def _make_first_policy(
        self, name: str, kwargs: PolicyKwargs, observations: Space[Any], actions: Space[Any]
    ) -> PolicyState:
        """An untrained policy, with weights drawn as SB3 draws them."""
        network = self._build_network(name, kwargs, observations, actions)
        env_info = EnvInfo(observations, actions, masked=self._maskable, vector_size=None)
        config = self._config(network, self.n_steps * self.n_envs)
        state = make_initial_policy(config, env_info, None)
        if isinstance(network, MLP) and not kwargs.ortho_init:
            state = networks.with_uniform_weights(state, self._rng)
        if self._cell:
            state = networks.with_uniform_cells(state, self._rng)
        return state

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

    def _before_update(self, log_interval: int | None, iteration: int) -> None:
        self._current_progress_remaining = max(1 - self.num_timesteps / self._total_timesteps, 0.0)
        if log_interval and iteration % log_interval == 0:
            self.dump_logs(iteration)
        method = getattr(self._update_learning_rate, "__func__", None)
        overridden = method is not OnPolicyAlgorithm._update_learning_rate
        self._scheduled.advance(self._current_progress_remaining, overridden=overridden)
        self._trainer.before_update(self._settings())

    def _log_update(self, metrics: Mapping[str, float]) -> None:
        self._record(metrics)
        for theirs, ours in self._logged.items():
            self.logger.record(f"train/{theirs}", metrics[ours])
        state = self._trainer.learner.policy_state
        if len(log_std := state.parameters[state.architecture.groups["log_std"]]):
            self.logger.record("train/std", float(np.exp(log_std).mean()))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _record(self, metrics: Mapping[str, float]) -> None:
        """Count an update, and log the rows that are not one of our metrics as it is."""
        raise NotImplementedError


def _refuse_overrides(owner: str, attributes: Mapping[str, Any]) -> None:
    for name in _NEVER_CALLED:
        if name in attributes:
            raise SettingError(f"{owner}.{name} would never be called. Use a callback.")
