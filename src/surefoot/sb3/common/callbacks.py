"""Callbacks that `learn` calls at each step."""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from surefoot.core.errors import SettingError
from surefoot.core.files import PathLike, as_path, write_atomically
from surefoot.core.validators import whole
from surefoot.report.output import say
from surefoot.sb3.common.evaluation import evaluate_policy
from surefoot.sb3.common.vec_env import DummyVecEnv, sync_envs_normalization
from surefoot.sb3.common.vec_env.base_vec_env import is_vec_env

__all__ = [
    "BaseCallback",
    "CallbackList",
    "CheckpointCallback",
    "EvalCallback",
    "EventCallback",
    "EveryNTimesteps",
    "StopTrainingOnMaxEpisodes",
    "StopTrainingOnNoModelImprovement",
    "StopTrainingOnRewardThreshold",
]

Names = dict[str, Any]


class BaseCallback:
    """Override `_on_step`, which returns whether to go on, and any other `_on_` method."""

    model: Any

    def __init__(self, verbose: int = 0) -> None:
        self.verbose, self.n_calls, self.num_timesteps = verbose, 0, 0
        self.locals: Names = {}
        self.globals: Names = {}
        self.parent: Any = None

    @property
    def training_env(self) -> Any:
        return self.model.get_env()

    @property
    def logger(self) -> Any:
        return self.model.logger

    def _init_callback(self) -> None:
        """Called once `model` is set."""

    def _on_training_start(self) -> None:
        """Called at the start of each `learn`."""

    def _on_rollout_start(self) -> None:
        """Called before each rollout."""

    def _on_step(self) -> bool:
        """Called after each step of the vector environment."""
        raise SettingError(f"{type(self).__name__} must define _on_step, and return True from it.")

    def _on_rollout_end(self) -> None:
        """Called before each update."""

    def _on_training_end(self) -> None:
        """Called at the end of each `learn`."""

    def _children(self) -> Sequence[Any]:
        """The callbacks that get the model and the locals from this one."""
        return ()

    def init_callback(self, model: Any) -> None:
        self.model = model
        for child in self._children():
            child.init_callback(model)
        self._init_callback()

    def on_training_start(self, locals_: Names, globals_: Names) -> None:
        self.locals, self.globals, self.num_timesteps = locals_, globals_, self.model.num_timesteps
        self._on_training_start()
        for child in self._children():
            child.on_training_start(locals_, globals_)

    def update_locals(self, locals_: Names) -> None:
        self.locals.update(locals_)
        for child in self._children():
            child.update_locals(locals_)

    def on_rollout_start(self) -> None:
        self._on_rollout_start()

    def on_step(self) -> bool:
        self.n_calls, self.num_timesteps = self.n_calls + 1, self.model.num_timesteps
        return self._on_step()

    def on_rollout_end(self) -> None:
        self._on_rollout_end()

    def on_training_end(self) -> None:
        self._on_training_end()


class CallbackList(BaseCallback):
    """Calls each in turn. Training stops if any of them says so."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        super().__init__()
        self.callbacks = [as_callback(one) for one in callbacks]

    def _children(self) -> Sequence[Any]:
        return self.callbacks

    def _init_callback(self) -> None:
        for callback in self.callbacks:
            callback.parent = self.parent

    def _on_rollout_start(self) -> None:
        self._tell("on_rollout_start")

    def _on_step(self) -> bool:
        return all(self._tell("on_step"))

    def _on_rollout_end(self) -> None:
        self._tell("on_rollout_end")

    def _on_training_end(self) -> None:
        self._tell("on_training_end")

    def _tell(self, method: str) -> list[Any]:
        return [getattr(callback, method)() for callback in self.callbacks]


class EventCallback(BaseCallback):
    """Has a `callback`, whose `on_step` a subclass triggers with `_on_event`."""

    def __init__(self, callback: Any = None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = callback
        if callback is not None:
            callback.parent = self

    def _children(self) -> Sequence[Any]:
        return () if self.callback is None else (self.callback,)

    def _on_step(self) -> bool:
        return True

    def _on_event(self) -> bool:
        return self.callback is None or bool(self.callback.on_step())


class EveryNTimesteps(EventCallback):
    """Triggers `callback` once `n_steps` steps have passed since it last did."""

    def __init__(self, n_steps: int, callback: Any) -> None:
        super().__init__(callback)
        self.n_steps, self.last_time_trigger = n_steps, 0

    def _on_step(self) -> bool:
        if self.num_timesteps < self.last_time_trigger + self.n_steps:
            return True
        self.last_time_trigger = self.num_timesteps
        return self._on_event()


class CheckpointCallback(BaseCallback):
    """Saves the model at every `save_freq`-th call. There is no replay buffer to save."""

    def __init__(
        self,
        save_freq: int,
        save_path: PathLike,
        name_prefix: str = "rl_model",
        save_replay_buffer: bool = False,
        save_vecnormalize: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.save_freq = whole(1).read("save_freq", save_freq)
        self.save_path = str(as_path("save_path", save_path))
        self.name_prefix, self.save_vecnormalize = name_prefix, save_vecnormalize

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq == 0:
            folder, ending = as_path("save_path", self.save_path), f"{self.num_timesteps}_steps"
            self.model.save(folder / f"{self.name_prefix}_{ending}.zip")
            if self.save_vecnormalize and (statistics := self.model.get_vec_normalize_env()):
                statistics.save(str(folder / f"{self.name_prefix}_vecnormalize_{ending}.pkl"))
            if self.verbose >= 2:
                say(f"Saved a checkpoint at {self.num_timesteps} steps")
        return True


class EvalCallback(BaseCallback):
    """Evaluates at every `eval_freq`-th call, and keeps the best model."""

    def __init__(
        self,
        eval_env: Any,
        callback_on_new_best: Any = None,
        callback_after_eval: Any = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10_000,
        log_path: PathLike | None = None,
        best_model_save_path: PathLike | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
    ) -> None:
        super().__init__(verbose)
        self.eval_env = eval_env if is_vec_env(eval_env) else DummyVecEnv([lambda: eval_env])
        self.callback_on_new_best, self.callback = callback_on_new_best, callback_after_eval
        self.n_eval_episodes, self.eval_freq = n_eval_episodes, eval_freq
        self.log_path = _absolute("log_path", log_path)
        self.best_model_save_path = _absolute("best_model_save_path", best_model_save_path)
        self.deterministic, self.render = deterministic, render
        self.best_mean_reward = self.last_mean_reward = -math.inf
        self.evaluations_timesteps: list[int] = []
        self.evaluations_results: list[list[float]] = []
        self.evaluations_length: list[list[int]] = []
        self.evaluations_successes: list[list[bool]] = []
        for child in self._children():
            child.parent = self

    def _children(self) -> Sequence[Any]:
        return [one for one in (self.callback_on_new_best, self.callback) if one is not None]

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        sync_envs_normalization(self.training_env, self.eval_env)
        self.last_mean_reward = self._evaluate()
        if self.last_mean_reward > self.best_mean_reward:
            self.best_mean_reward = self.last_mean_reward
            if self.best_model_save_path is not None:
                folder = as_path("best_model_save_path", self.best_model_save_path)
                self.model.save(folder / "best_model.zip")
            if self.callback_on_new_best is not None and not self.callback_on_new_best.on_step():
                return False
        return self.callback is None or bool(self.callback.on_step())

    def _evaluate(self) -> float:
        successes = []

        def note(names: Names, _: Names) -> None:
            if names["done"] and names["info"].get("is_success") is not None:
                successes.append(names["info"]["is_success"])

        how = self.eval_env, self.n_eval_episodes, self.deterministic, self.render, note
        returns, lengths = self._evaluate_policy(self.model, *how, return_episode_rewards=True)
        mean = float(np.mean(returns))
        if self.verbose:
            say(f"Evaluation at {self.num_timesteps} steps: {mean:.2f} +/- {np.std(returns):.2f}")
        self.logger.record("eval/mean_reward", mean)
        self.logger.record("eval/mean_ep_length", np.mean(lengths))
        if successes:
            self.logger.record("eval/success_rate", np.mean(successes))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)
        self._keep(returns, lengths, successes)
        return mean

    def _evaluate_policy(self, *arguments: Any, **keywords: Any) -> Any:
        """Play the episodes. A subclass may choose the actions in another way."""
        return evaluate_policy(*arguments, **keywords)

    def _keep(self, returns: list[float], lengths: list[int], successes: list[bool]) -> None:
        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_results.append(returns)
        self.evaluations_length.append(lengths)
        if successes:
            self.evaluations_successes.append(successes)
        if self.log_path is not None:
            arrays: dict[str, Any] = {
                "timesteps": self.evaluations_timesteps,
                "results": self.evaluations_results,
                "ep_lengths": self.evaluations_length,
            }
            # Only episodes that report is_success have an entry, and rows must be equally long.
            if len(set(map(len, self.evaluations_successes))) == 1:
                arrays["successes"] = self.evaluations_successes
            np.savez(content := io.BytesIO(), **arrays)
            folder = as_path("log_path", self.log_path)
            write_atomically(folder / "evaluations.npz", content.getvalue())


class _Stopping(BaseCallback):
    """A callback that may end the training."""

    def _stop(self, reason: str) -> bool:
        if self.verbose:
            say(f"Training stops at {self.num_timesteps} steps, because {reason}.")
        return False

    @property
    def _best(self) -> float:
        if not hasattr(self.parent, "best_mean_reward"):
            raise SettingError(
                f"{type(self).__name__} needs evaluations. Give it to an EvalCallback, as "
                "callback_on_new_best or callback_after_eval."
            )
        return float(self.parent.best_mean_reward)


class StopTrainingOnRewardThreshold(_Stopping):
    """For an `EvalCallback`: stops once the best mean return has reached the threshold."""

    def __init__(self, reward_threshold: float, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.reward_threshold = reward_threshold

    def _on_step(self) -> bool:
        if self._best < self.reward_threshold:
            return True
        return self._stop(f"the mean return {self._best:.2f} has reached {self.reward_threshold}")


class StopTrainingOnNoModelImprovement(_Stopping):
    """For an `EvalCallback`: stops after more than so many evaluations without a new best.

    The first `min_evals` do not count.
    """

    def __init__(self, max_no_improvement_evals: int, min_evals: int = 0, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_no_improvement_evals, self.min_evals = max_no_improvement_evals, min_evals
        self.last_best_mean_reward, self.no_improvement_evals = -math.inf, 0

    def _on_step(self) -> bool:
        has_improved = self._best > self.last_best_mean_reward
        self.last_best_mean_reward = self._best
        if self.n_calls > self.min_evals:
            self.no_improvement_evals = 0 if has_improved else self.no_improvement_evals + 1
        if self.no_improvement_evals <= self.max_no_improvement_evals:
            return True
        return self._stop(f"{self.no_improvement_evals} evaluations found no better model")


class StopTrainingOnMaxEpisodes(_Stopping):
    """Stops after a mean of `max_episodes` episodes for each environment."""

    def __init__(self, max_episodes: int, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_episodes, self.n_episodes = max_episodes, 0

    def _on_step(self) -> bool:
        dones = self.locals["dones"]
        self.n_episodes += int(np.sum(dones))
        if self.n_episodes < self.max_episodes * len(dones):
            return True
        return self._stop(f"{self.n_episodes} episodes have ended")


class _Function(BaseCallback):
    def __init__(self, function: Callable[[Names, Names], bool]) -> None:
        super().__init__()
        self._function = function

    def _on_step(self) -> bool:
        return self._function(self.locals, self.globals)


def as_callback(given: Any) -> Any:
    """One callback from ours, SB3's, a function of (locals, globals) or a list of those."""
    if isinstance(given, list | tuple):
        return CallbackList(given)
    if not isinstance(given, type) and hasattr(given, "on_step"):
        return given
    if isinstance(given, type) or not callable(given):
        raise SettingError(f"A callback must be an instance of a BaseCallback, not {given!r}.")
    return _Function(given)


def _absolute(name: str, path: PathLike | None) -> str | None:
    """An optional path, fixed now, since the environment may change the working folder."""
    return None if path is None else str(as_path(name, path))
