"""One call of `learn`: the collector and the hook that give our loop SB3's behaviour."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError, require
from surefoot.core.validators import real, whole
from surefoot.policy.state import Behaviour
from surefoot.report.console import start_bar
from surefoot.rollout.buffer import RolloutBuffer
from surefoot.rollout.collector import Steps
from surefoot.rollout.vector import VectorCollector
from surefoot.sb3.common.callbacks import as_callback
from surefoot.sb3.common.monitor import reported_episode
from surefoot.sb3.environments import BatchedVecEnv
from surefoot.sb3.logger import open_logger, record_update
from surefoot.sb3.rollout import RolloutActor, RolloutSteps
from surefoot.sb3.rollout_buffer import EditableRolloutBuffer
from surefoot.sb3.storage import CLASS_NAMES
from surefoot.sb3.trainer import Trainer
from surefoot.training.hooks import EndEvent, Hook, RolloutEvent, StartEvent, UpdateEvent
from surefoot.training.loop import TrainingLoop
from surefoot.training.progress import Progress

# The loop's own budget. `LearnCall` ends the run, since the rollout's size may change on the way.
_UNLIMITED_STEPS = 10**15
_TENSORS = ("values", "log_probs", "obs_tensor")


class LearnCall(Hook):
    """`arguments` are those of `learn`, which callbacks find among their locals."""

    def __init__(self, model: Any, arguments: Mapping[str, Any]) -> None:
        self._model = model
        self._trainer: Trainer = model._trainer
        self._buffer: EditableRolloutBuffer = model._rollout_buffer
        self._arguments = dict(arguments)
        callback = arguments["callback"]
        self._callback = None if callback is None else as_callback(callback)
        self._locals = CallbackLocals(model)
        self._collector: VectorCollector[BatchedVecEnv] | None = None
        self._using_env = ExitStack()
        self._iteration = 0
        self._stopped = False
        self._bar: Any = None

    def run(self) -> None:
        """Set the model's counters and its logger, and train."""
        model, arguments = self._model, self._arguments
        collector = model._present_collector()
        wanted = arguments["total_timesteps"]
        if wanted != math.inf:
            wanted = math.ceil(real(0).read("total_timesteps", wanted))
        if reset := arguments["reset_num_timesteps"]:
            model.num_timesteps = 0
            model._clear_episodes()
            collector.abandon_episodes()
        model._num_timesteps_at_start = model.num_timesteps
        model.start_time = time.time_ns()
        model._total_timesteps = arguments["total_timesteps"] = wanted + model.num_timesteps
        name = arguments["tb_log_name"] = arguments["tb_log_name"] or CLASS_NAMES[model._algo]
        if model._own_logger:
            folder = model.tensorboard_log
            model.logger = open_logger(model.verbose, folder, name, new=reset, cwd=model._cwd)
        if wanted:
            learner = self._trainer.learner
            config = model._config(learner.policy_state.architecture.network, _UNLIMITED_STEPS)
            with closing(self):
                TrainingLoop(config, learner, self, None, [self], Progress()).run()

    def close(self) -> None:
        """Let go of the environment, however the run has ended."""
        if self._collector is not None and self._collector.env.was_used_by_callback():
            self._collector.abandon_episodes()
        self._using_env.close()

    def on_start(self, event: StartEvent) -> None:
        model = self._model
        self._start_episodes()
        if self._callback is not None:
            self._callback.init_callback(model)
            names = {"self": model, "env": model.env, "callback": self._callback, "iteration": 0}
            self._locals.update(self._arguments | names)
            self._callback.on_training_start(self._locals, {})
        if self._arguments["progress_bar"]:
            steps = self._arguments["total_timesteps"] - model.num_timesteps
            self._bar = start_bar(min(steps, _UNLIMITED_STEPS), keep=True)

    def collect(self, behaviour: Behaviour, until: Steps) -> RolloutBuffer:
        """`RolloutSource.collect`, with the model's present policy, environment and `n_steps`."""
        self._locals.rollout = None
        self._buffer.follow(None)
        if self._callback is not None:
            self._callback.on_rollout_start()
        collector, actor = self._start_episodes()
        collector.env.use_masks(actor.actions if self._arguments.get("use_masking") else None)
        n_steps = whole(1).read("n_steps", self._model.n_steps)
        self._rollout = RolloutSteps(actor, n_steps, collector.env.size, collector.env.starting)
        collector.env.steps = self._rollout.steps
        self._buffer.follow(self._rollout)
        self._trainer.wrappers = collector.env.wrappers
        if self._callback is not None:
            self._callback.update_locals({"env": collector.env.env})
        try:
            with actor.repeatable():
                shares = dict.fromkeys(range(collector.env.size), n_steps)
                buffer = collector.collect(actor, until._replace(by_env=shares))
        except BaseException:
            collector.abandon_episodes()  # It is not known how far they got.
            raise
        collector.env.remember_calls()
        return buffer

    def on_rollout(self, event: RolloutEvent) -> None:
        if self._stopped:
            event.stop()
            return
        rollout = self._rollout
        rollout.is_complete = True
        self._buffer.catch_up()
        if self._callback is not None:
            self._callback.update_locals({"dones": rollout.episode_starts(rollout.n_steps)})
            self._callback.on_rollout_end()
        self._trainer.learner.edited_estimates = self._buffer.edited_estimates()
        self._iteration += 1
        model, log_interval = self._model, self._arguments["log_interval"]
        model._current_progress_remaining = max(
            1 - model.num_timesteps / model._total_timesteps, 0.0
        )
        if log_interval and self._iteration % log_interval == 0:
            model.dump_logs(self._iteration)
        model._before_update()

    def on_update(self, event: UpdateEvent) -> None:
        self._trainer.after_update()
        record_update(self._model, event.metrics)
        if self._bar:
            speed = f"{event.steps:,} steps | {event.steps / event.elapsed:,.0f} steps/s"
            self._bar.update(self._bar.task_ids[0], completed=event.steps, description=speed)
        if self._model.num_timesteps >= self._arguments["total_timesteps"]:
            event.stop()

    def on_end(self, event: EndEvent) -> None:
        is_recurrent = self._trainer.learner.policy_state.architecture.state_size
        if is_recurrent and event.error is not None and self._collector is not None:
            self._collector.abandon_episodes()  # The learner's states may be a rollout behind.
        if self._bar:
            self._bar.stop()
        if self._callback is not None and event.error is None:
            self._callback.on_training_end()

    def _start_episodes(self) -> tuple[VectorCollector[BatchedVecEnv], RolloutActor]:
        collector = self._model._present_collector()
        env = collector.env
        if collector is not self._collector:  # the first rollout, or a new environment
            self.close()
            if env.was_used_since_learning():
                collector.abandon_episodes()
            has_callback = self._callback is not None
            self._using_env.enter_context(env.learning(self._after_step, has_callback=has_callback))
            self._collector = collector
        if env.was_used_by_callback():
            collector.abandon_episodes()
        actor = self._trainer.actor(env.size)
        collector.start(actor)
        return collector, actor

    def _after_step(
        self, actions: Any, samples: Array, new_obs: Any, rewards: Array, dones: Array, infos: Any
    ) -> bool:
        model, callback = self._model, self._callback
        model.num_timesteps += len(rewards)
        if callback is not None:
            self._locals.rollout = self._rollout
            self._buffer.catch_up()
            sampled = samples.reshape(actions.shape).astype(actions.dtype)
            names = {
                "actions": sampled,
                "clipped_actions": actions,
                "new_obs": new_obs,
                "rewards": rewards,
                "dones": dones,
                "infos": infos,
                "n_steps": len(self._rollout.steps),
                "n_rollout_steps": model.n_steps,
                "iteration": self._iteration,
            }
            if "use_masking" in self._arguments and self._collector is not None:
                names["action_masks"] = self._collector.env.masks
            callback.update_locals(names)
            unedited = sampled.tobytes(), dones.tobytes()
            self._stopped = not callback.on_step()
            if (sampled.tobytes(), dones.tobytes()) != unedited:
                raise SettingError(
                    'A callback edited locals["actions"] or locals["dones"], which is not '
                    "supported. Change actions or end episodes in a wrapper."
                )
        for i, info in enumerate(infos):
            if "episode" in info and (episode := reported_episode(info)):
                model.ep_info_buffer.append(episode)
            if info.get("is_success") is not None and dones[i]:
                model.ep_success_buffer.append(info["is_success"])
        return not self._stopped


class CallbackLocals(dict[str, Any]):
    """As in SB3, the tensors are of the latest step. At a rollout's end, `values` is the next."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self.rollout: RolloutSteps | None = None  # None until the first step

    def __missing__(self, name: str) -> Any:
        if name == "rollout_buffer":
            return self._model.rollout_buffer
        if name not in _TENSORS or self.rollout is None:
            raise KeyError(name)
        t = self["n_steps"]
        if name == "values":
            return self._tensor(self.rollout.values(t + self.rollout.is_complete)[:, None])
        if name == "log_probs":
            return self._tensor(self.rollout.log_probs(t))
        seen, space = self.rollout.observations(t), self._model.observation_space
        if isinstance(seen, dict):
            return {key: self._tensor(seen[key].astype(space[key].dtype)) for key in seen}
        return self._tensor(seen.astype(space.dtype))

    def __contains__(self, name: object) -> bool:
        is_computed = name == "rollout_buffer" or (name in _TENSORS and self.rollout is not None)
        return is_computed or super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _tensor(self, array: Any) -> Any:
        torch = require("torch", extra="torch", purpose="A tensor in a callback's locals")
        return torch.tensor(np.ascontiguousarray(array), device=self._model.device)
