"""The interface to whatever steps the environments, and its in-process form."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Protocol

import numpy as np

from surefoot.core.rollout import Episode, Rollout, concatenate
from surefoot.policy.actor import Actor
from surefoot.policy.contents import Contents
from surefoot.rollout.episodes import play
from surefoot.rollout.slot import Slot
from surefoot.rollout.source import Env, Source

Seeds = Mapping[int, np.random.SeedSequence]  # by slot


class Workers(Protocol):
    """Results depend on the slots and seeds alone, never on how the work is shared out."""

    def collect(self, policy: Contents, steps: Mapping[int, int], episodes: int | None) -> Rollout:
        """`steps[slot]` steps of each slot named, in slot order. `episodes` may end one early."""

    def play(self, policy: Contents, seeds: Sequence[int], max_steps: int | None) -> list[Episode]:
        """One deterministic episode for each seed, in that order, on the evaluation source."""

    def close(self) -> None:
        """Close the environments and end the processes."""


class LocalWorker:
    """Steps its slots one after another, in this process. `Workers` documents the methods."""

    def __init__(self, source: Source, seeds: Seeds, eval_source: Source | None) -> None:
        with ExitStack() as stack:
            self._slots = {
                i: Slot(i, source.open(stack, quiet=True), seed) for i, seed in seeds.items()
            }
            self._stack = stack.pop_all()
        self._eval_source = eval_source
        self._eval_env: Env | None = None

    def collect(self, policy: Contents, steps: Mapping[int, int], episodes: int | None) -> Rollout:
        actor = Actor(policy)
        return concatenate([self._slots[i].collect(actor, steps[i], episodes) for i in steps])

    def play(self, policy: Contents, seeds: Sequence[int], max_steps: int | None) -> list[Episode]:
        if self._eval_env is None:
            assert self._eval_source is not None
            self._eval_env = self._eval_source.open(self._stack, quiet=True)
        for slot in self._slots.values():
            if slot.env.unwrapped is self._eval_env.unwrapped:
                slot.abandon_episode()
        actor = Actor(policy)
        return [play(self._eval_env, actor, seed, max_steps) for seed in seeds]

    def close(self) -> None:
        self._stack.close()
