"""Recording a run's actions for simulator.py. A wrapper could not: it would turn a twin off."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np

import surefoot as sf
from surefoot.config.run import RandomStreams
from surefoot.envs.factory import make_factory
from surefoot.policy.policy import state_of
from surefoot.policy.state import Behaviour
from surefoot.rollout.collector import Steps
from surefoot.workers.local import LocalWorker


class Recorder(sf.Hook):
    """Saves one file for each environment in `folder`: its first seed, actions and rewards."""

    def __init__(self, env: str, folder: Path) -> None:
        self._env, self._folder = env, folder
        self._samples: dict[int, list[np.ndarray]] = defaultdict(list)
        self._rewards: dict[int, list[np.ndarray]] = defaultdict(list)

    def on_start(self, event: sf.StartEvent) -> None:
        self._streams = RandomStreams(event.settings["seed"]).envs(event.settings["n_envs"])

    def on_rollout(self, event: sf.RolloutEvent) -> None:
        rollout = event.rollout
        envs = np.repeat(rollout.segment_envs, np.diff(rollout.segment_ends, prepend=0))
        for index in self._streams:
            self._samples[index].append(rollout.actions[envs == index])
            self._rewards[index].append(rollout.rewards[envs == index])

    def on_end(self, event: sf.EndEvent) -> None:
        if event.error:
            return
        layout = state_of(event.policy).actions
        for index, seed in self._first_seeds(event.policy).items():
            scaled = layout.offset + layout.scale * np.concatenate(self._samples[index])
            actions = layout.batch_reader(scaled.clip(layout.low, layout.high))(slice(None))
            rewards = np.concatenate(self._rewards[index])
            path = self._folder / f"env-{index}.npz"
            np.savez(path, env=self._env, seed=seed, actions=actions, rewards=rewards)

    def _first_seeds(self, policy: sf.Policy) -> dict[int, int]:
        """They depend on the length of the first rollout, so this collects one of that length."""
        steps = {index: len(rewards[0]) for index, rewards in self._rewards.items()}
        with closing(LocalWorker(make_factory(self._env, {}), self._streams, None)) as worker:
            worker.collect(Behaviour(state_of(policy)), Steps(steps))
            return {index: snapshot.episode.seed for index, snapshot in worker.snapshots().items()}
