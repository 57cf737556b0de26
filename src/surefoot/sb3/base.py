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
from gymnasium.spaces import Dict, Space

from surefoot.algorithms import Algorithm
from surefoot.config.plan import make_initial_policy
from surefoot.config.run import Config, RunSettings
from surefoot.core.errors import SettingError
from surefoot.core.validators import real, whole
from surefoot.engines.backend import DEVICE
from surefoot.engines.networks import MLP, Network
from surefoot.envs.probe import EnvInfo, check_spaces
from surefoot.policy.container import as_file_error
from surefoot.policy.file import PolicyFile
from surefoot.rollout.vector import VectorCollector
from surefoot.sb3 import images, networks, storage
from surefoot.sb3.common.callbacks import as_callback
from surefoot.sb3.common.utils import set_random_seed
from surefoot.sb3.common.vec_env.base_vec_env import normalising_layers, pass_as_sb3s
from surefoot.sb3.environments import BatchedVecEnv, spaces_of, vectorised
from surefoot.sb3.learn_call import UNLIMITED_STEPS, LearnCall
from surefoot.sb3.logger import AbsentError, Logger, open_logger, record_progress
from surefoot.sb3.policy_kwargs import (
    INITIALISATION,
    PolicyKwargs,
    differing_keys,
    parse_policy_kwargs,
    restored,
    stored_policy_kwargs,
)
from surefoot.sb3.schedules import (
    ConstantSchedule,
    Schedule,
    ScheduleLike,
    as_function,
    schedule_as_data,
)
from surefoot.sb3.sde import refuse_sde, warn_of_sde
from surefoot.sb3.trainer import Trainer
from surefoot.training.loop import TrainingLoop
from surefoot.training.progress import Progress

_UNSUPPORTED = ("rollout_buffer_class", "rollout_buffer_kwargs")
_NEVER_CALLED = ("train", "collect_rollouts", "_setup_model", "_setup_learn")
_NOT_SETTINGS = ("self", "policy", "env", "device", "policy_kwargs", "_init_setup_model")
_COUNTERS = ("num_timesteps", "_n_updates", "_current_progress_remaining", "n_envs")
_CLASS_NAMES = {
    "ppo": "PPO",
    "trpo": "TRPO",
    "maskable_ppo": "MaskablePPO",
    "recurrent_ppo": "RecurrentPPO",
}
_FIRST_CLIP_RANGE = 0.2  # stands in for a function until the first update calls it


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
        for name in _NEVER_CALLED:
            if name in vars(cls):
                raise SettingError(f"{cls.__name__}.{name} would never be called. Use a callback.")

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
        self._setup_lr_schedule()
        self._latest_values = {"learning_rate": self.lr_schedule(1.0)}  # of the schedules
        self._settings()  # refuses a bad value now
        if not build_network:
            return
        if env is None:
            raise SettingError("A new model needs an env. To read a saved one, call load.")
        self._seed_and_attach(env)
        spaces = spaces_of(self.env)
        config = self._config(self._build_network(*spaces), self.n_steps * self.n_envs)
        env_info = EnvInfo(*spaces, masked=self._maskable, vector_size=None)
        state = make_initial_policy(config, env_info, None)
        if isinstance(config.network, MLP) and not self.policy_kwargs.get("ortho_init", True):
            state = networks.with_uniform_weights(state, self._rng)
        if self._cell:
            state = networks.with_uniform_cells(state, self._rng)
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
        name = tb_log_name or _CLASS_NAMES[self._algo]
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
            hooks = partial(self._before_update, log_interval), self._log_update
            call = LearnCall(
                self, self._trainer, self._present_collector, callback, arguments, *hooks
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
            warn_of_sde("predict draws ordinary Gaussian noise instead.")
        policy = self._trainer.policy()
        action = policy.predict(self._convert(observation), deterministic, rng=self._rng)
        return np.asarray(action) if isinstance(action, int) else action, state

    @property
    def policy(self) -> Any:
        """The network as a PyTorch module. It follows training, and its weights may be edited."""
        if self.use_sde:
            warn_of_sde("The log_std and distributions of model.policy are ordinary Gaussian ones.")
        return self._trainer.torch_module(maskable=self._maskable)

    @policy.setter
    def policy(self, other: Any) -> None:
        self.policy.load_state_dict(other.state_dict())

    @property
    def rollout_buffer(self) -> Any:
        """Absent. Callbacks find each step in their `locals`."""
        raise AbsentError("model.rollout_buffer is not supported. Read self.locals in _on_step.")

    def get_parameters(self) -> dict[str, Any]:
        """The policy's `state_dict`, under "policy"."""
        return {"policy": self.policy.state_dict()}

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto"
    ) -> None:
        """Take the weights of a saved model, or of what `get_parameters` returns."""
        given = load_path_or_dict
        if not isinstance(given, dict):
            given = self.load(given, device=device).get_parameters()
        if unknown := given.keys() - {"policy"}:
            name = unknown.pop()
            raise SettingError(f"set_parameters cannot set {name!r}. Give only the key 'policy'.")
        if "policy" in given:
            self.policy.load_state_dict(given["policy"], strict=exact_match)
        elif exact_match:
            raise SettingError("set_parameters needs the key 'policy', as get_parameters gives it.")

    def get_env(self) -> Any:
        """The vector environment, or None."""
        pass_as_sb3s()
        return self.env

    def get_vec_normalize_env(self) -> Any:
        """The `VecNormalize` among its wrappers, or None."""
        return None if self.env is None else next(iter(normalising_layers(self.env)), None)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Train on another environment with the same spaces, from the next rollout on."""
        in_use = self._collector is not None and self._collector.env.includes(env)
        if in_use and not force_reset:
            self.env = env
            return
        vector = vectorised(env)
        check_spaces(self._trainer.learner.policy_state, "the environment", spaces_of(vector))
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
        values = {name: getattr(self, name) for name in (*self._setting_names(), *_COUNTERS)}
        values["tensorboard_log"] = self.tensorboard_log and str(self.tensorboard_log)
        values["policy_kwargs"] = stored_policy_kwargs(self._parse_policy_kwargs())
        kept = {name: value for name, value in values.items() if name not in (exclude or ())}
        for name, schedule in self._schedules().items():
            if name in kept:
                kept[name] = schedule_as_data(name, schedule, self._scheduled(name))
        kept["policy"] = self._policy_name
        storage.save(path, self._trainer.to_file(), self._algo, kept)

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
        given = storage.load_overrides(cls._setting_names(), custom_objects or {}, kwargs)
        saved = storage.load(path, set(given))
        if saved.algo is None and saved.ready:
            networks.check_cell(
                saved.path, saved.ready.policy_state.architecture.network, cls._cell
            )
        if saved.algo not in (None, cls._algo):
            other = _CLASS_NAMES.get(str(saved.algo), "another algorithm")
            raise SettingError(f"{saved.path} is a model of {other}. Load it with that class.")
        if given.get("use_sde") and not saved.settings.get("use_sde"):
            raise refuse_sde()
        own = saved.arguments(cls._setting_names())
        inputs = "MultiInput" if isinstance(saved.spaces[0], Dict) else "Mlp"
        default = f"{inputs}LstmPolicy" if cls._cell else f"{inputs}Policy"
        build: Any = cls
        policy = saved.settings.get("policy", default)
        model: Self = build(policy, None, device=device, _init_setup_model=False, **own | given)
        vars(model).update({n: saved.settings[n] for n in _COUNTERS if n in saved.settings})
        with as_file_error(saved.path):
            whole(0).read("num_timesteps", model.num_timesteps)
        model._seed_and_attach(env)
        # As in SB3, `custom_objects` replaces what the file holds, and a keyword must equal it.
        if "policy_kwargs" in (given if saved.ready else kwargs):
            model._check_policy_kwargs(saved)
        model._restore(saved)
        if env is not None:
            state = model._trainer.learner.policy_state
            check_spaces(state, "the environment", spaces_of(model.env))
        return model

    @classmethod
    def _setting_names(cls) -> list[str]:
        own = next(base for base in cls.__mro__ if "_algo" in vars(base))
        return [name for name in inspect.signature(own).parameters if name not in _NOT_SETTINGS]

    def _check_policy_kwargs(self, saved: storage.SavedModel) -> None:
        """Refuse `policy_kwargs` that are not those of the saved network."""
        parsed, differing = self._parse_policy_kwargs(), []
        stored = saved.settings.get("policy_kwargs", {})
        if saved.ready:
            differing = networks.keys_unlike(saved.ready.policy_state.architecture.network, parsed)
        with as_file_error(saved.path):
            keys = differing_keys(parsed, stored)
        differing += [key for key in keys if key in INITIALISATION or not saved.ready]
        if differing:
            raise SettingError(
                f"policy_kwargs differs from the saved model's in {', '.join(differing)}. A saved "
                "network cannot be changed, so leave policy_kwargs out, or give the same."
            )

    def _restore(self, saved: storage.SavedModel) -> None:
        stored = saved.settings.get("policy_kwargs", {})
        if saved.ready:
            network = saved.ready.policy_state.architecture.network
            with as_file_error(saved.path):
                self.policy_kwargs = self.policy_kwargs or storage.policy_kwargs_of(network, stored)
            checkpoint = saved.ready
        else:
            self.policy_kwargs = self.policy_kwargs or restored(stored)
            checkpoint = saved.with_modules(self._build_network(*saved.spaces))
        with as_file_error(saved.path):
            self._start_trainer(checkpoint)

    def _config(self, network: Network, steps: int) -> Config:
        raw: dict[str, Any] = dict.fromkeys(("norm_obs", "norm_reward", "rescale_actions"), False)
        run = RunSettings(steps=steps, seed=self._seed, n_envs=self.n_envs, eval_every=0, **raw)
        return Config(run, self._settings(), network)

    def _build_network(self, observation_space: Space[Any], action_space: Space[Any]) -> Network:
        kwargs, may_share = self._parse_policy_kwargs(), self._algo != "trpo"
        spaces = observation_space, action_space
        return networks.network_for(self._policy_name, kwargs, *spaces, may_share=may_share)

    def _start_trainer(self, file: PolicyFile) -> None:
        state = file.policy_state
        config = self._config(state.architecture.network, 1)
        self._trainer = Trainer(config, file, self._asked_device)
        engine, self.device = self._trainer.backend
        self.observation_space, self.action_space = state.observations.space, state.actions.space
        self._convert = images.converter(self.observation_space)
        self.logger.info(f"Using the {engine} engine on {self.device}")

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
            set_random_seed(self._seed)
            if self.env is not None:
                self.env.seed(self._seed)
                self.env.action_space.seed(self._seed)
        self._rng = np.random.default_rng(self._seed)

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = as_function(self.learning_rate)

    def _schedules(self) -> dict[str, Schedule]:
        clip_ranges = {name: getattr(self, name, None) for name in ("clip_range", "clip_range_vf")}
        given = {"learning_rate": self.lr_schedule} | clip_ranges
        return {name: as_function(value) for name, value in given.items() if value is not None}

    def _scheduled(self, name: str) -> Any:
        """A schedule's latest value. It is not called here, since a function may have state."""
        schedule = self._schedules()[name]
        if isinstance(schedule, ConstantSchedule):
            return schedule.value
        return self._latest_values.get(name, _FIRST_CLIP_RANGE)

    def _clear_episodes(self) -> None:
        window = whole(1).read("stats_window_size", self.stats_window_size)
        self.ep_info_buffer: deque[Any] = deque(maxlen=window)
        self.ep_success_buffer: deque[Any] = deque(maxlen=window)

    def _before_update(self, log_interval: int | None, iteration: int) -> None:
        self._current_progress_remaining = max(1 - self.num_timesteps / self._total_timesteps, 0.0)
        if log_interval and iteration % log_interval == 0:
            self.dump_logs(iteration)
        for name, schedule in self._schedules().items():
            self._latest_values[name] = schedule(self._current_progress_remaining)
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
