"""The collector for a vector environment that gives and takes PyTorch tensors.

If the policy is trained on their device, a rollout stays there, and the host reads no value until
its end. Otherwise, and in evaluation, the vector collector steps a view that has arrays.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode
from torch import Tensor

from surefoot.core.arrays import Array
from surefoot.core.errors import DataError, EnvError
from surefoot.engines.backend import Backend
from surefoot.envs.checks import FAILURES, step_failure
from surefoot.envs.infos import (
    BatchedEntry,
    InfoKeys,
    as_number,
    entries_in_batch,
    is_by_env,
    success_entries,
)
from surefoot.envs.masks import mask_in_info
from surefoot.envs.tensors import ArrayView, TensorStep, as_arrays
from surefoot.envs.vec_env import VecEnvAdapter
from surefoot.policy.actor import Actor
from surefoot.policy.device_actor import DeviceActor
from surefoot.rollout import heartbeat
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer, SegmentEnd
from surefoot.rollout.collector import Episodes, Steps
from surefoot.rollout.summaries import MOST_NAMES
from surefoot.rollout.vector import BatchedGymEnv, VectorCollector
from surefoot.spaces import Observations
from surefoot.spaces.masks import flat_mask


class TensorCollector(VectorCollector[BatchedGymEnv]):
    """`trained_on` is the learner's backend. An environment that has arrays is stepped as ever."""

    def __init__(
        self, env: Any, seed: np.random.SeedSequence, info_keys: InfoKeys, trained_on: Backend
    ) -> None:
        self._view, self._trained_on = ArrayView(env, info_keys), trained_on
        super().__init__(BatchedGymEnv(self._view, info_keys), seed)
        self._info_keys = info_keys
        self._vec_env = env if isinstance(env, VecEnvAdapter) else None
        self._device_actor: DeviceActor | None = None
        self._is_resetting: Tensor | None = None  # whether each one's next step only resets it
        self._is_partial = np.zeros(self.env.size, bool)  # whether its episode began part-way
        self._has_warned = False

    def start(self, actor: Actor) -> None:
        if not self._started:
            super().start(actor)
            self._is_resetting = None
            if self._vec_env:
                self._is_partial = self._vec_env.stagger(self._rng)

    def seed_episodes(self, actor: Actor, episodes: Episodes) -> None:
        super().seed_episodes(actor, episodes)
        if self._vec_env and not self._vec_env.has_restarted:
            raise EnvError(
                "The environment cannot start new episodes: it has no reset method, and does not "
                "time out when episode_length_buf reaches max_episode_length. Give it a reset()."
            )

    def collect(self, actor: Actor, until: Steps) -> RolloutBuffer:
        self.start(actor)
        if self._stays_on_device and not until.seeded:
            buffer = self._collect_on_device(actor, until)
        else:
            buffer = super().collect(actor, until)
        if self._is_partial.any():
            self._leave_out_partial_episodes(buffer)
        if self._view.lacks_finals and not (until.seeded or self._has_warned):
            self._has_warned = True
            warnings.warn(
                "An episode timed out with no final observation, so the value of what would have "
                "followed is taken from the observation before its last step. For the exact "
                'value, give the final observations as "final_obs" in the extras or the info.',
                stacklevel=1,
            )
        return buffer

    @property
    def _stays_on_device(self) -> bool:
        """Without autoreset, the host must read at each step which episodes have ended."""
        device, (engine, name) = self._view.tensor_device, self._trained_on
        if device is None or engine != "torch" or self._view.autoreset == AutoresetMode.DISABLED:
            return False
        return torch.empty(0, device=name).device == device  # which gives "cuda" its index

    @torch.no_grad()
    def _collect_on_device(self, actor: Actor, until: Steps) -> RolloutBuffer:
        assert self._view.tensor_device is not None
        on_device = self._device_actor = DeviceActor(
            actor, self._view.tensor_device, self._device_actor
        )
        n, wanted = self.env.size, sum(until.by_env.values())
        resets_take_a_step = self._view.autoreset == AutoresetMode.NEXT_STEP
        times = math.ceil(wanted / n)
        noise = on_device.noise(2 * times + 2, n, self._rng)  # as long as the vector collector's
        room = 2 * times if resets_take_a_step else times
        rollout = DeviceRollout(self._view, on_device, room, self._info_keys, self._tracker)
        if self._is_resetting is not None:
            rollout.recorded[0] = ~self._is_resetting
        try:
            rollout.observe()
            while rollout.time < times:
                rollout.step(noise[rollout.time])
                heartbeat.beat()
                if until.episodes and rollout.fewest_episodes() >= until.episodes:
                    break
                if resets_take_a_step and rollout.time == times:  # Make up for those steps.
                    times += math.ceil((wanted - int(rollout.recorded[:times].sum())) / n)
        except FAILURES as error:
            step = int(self._tracker.steps.max()) + rollout.time + 1
            raise step_failure("The vector environment", step, error) from error
        self._is_resetting = ~rollout.recorded[rollout.time]
        buffer = rollout.to_buffer()
        self._tracker.record(buffer, actor.observations)
        return buffer

    def _leave_out_partial_episodes(self, buffer: RolloutBuffer) -> None:
        """A staggered episode that times out was cut short, so its return is not counted."""
        ended = np.flatnonzero(buffer.ends_an_episode())
        envs, firsts = np.unique(buffer.segment_envs[ended], return_index=True)
        partial = ended[firsts[self._is_partial[envs]]]
        assert self._vec_env is not None
        if self._vec_env.has_restarted:  # One that terminated is whole.
            partial = partial[~buffer.terminated[buffer.segment_ends[partial] - 1]]
        buffer.segment_causes[partial], self._is_partial[envs] = SegmentEnd.INTERRUPTED, False


class DeviceRollout:
    """Up to `room` steps of all environments, in tensors whose axes are time and environment."""

    def __init__(
        self,
        view: ArrayView,
        on_device: DeviceActor,
        room: int,
        info_keys: InfoKeys,
        tracker: EpisodeTracker,
    ) -> None:
        self._view, self._on_device, self._tracker = view, on_device, tracker
        self._actor = actor = on_device.actor
        self._info_keys, self._n, self.time = info_keys, int(view.num_envs), 0
        self._is_same_step = view.autoreset == AutoresetMode.SAME_STEP
        device, layout, wide = on_device.device, actor.observations, on_device.dtype

        def zeros(dtype: torch.dtype, *columns: int) -> Tensor:
            return torch.zeros(room + 1, self._n, *columns, dtype=dtype, device=device)

        self._numbers = zeros(wide, layout.size)
        self._pixels = zeros(torch.uint8, layout.pixel_size)
        self._finals = self._numbers[1:], self._pixels[1:]  # what each step led to
        if self._is_same_step:
            self._finals = torch.empty_like(self._numbers), torch.empty_like(self._pixels)
        self._times_without_finals: list[int] = []
        self._flags = zeros(torch.float32, actor.actions.mask_size if actor.actions.masked else 0)
        self._outputs = zeros(torch.float32, actor.outputs)
        self._actions, self._rewards = zeros(torch.float32, actor.action_size), zeros(wide)
        self._terminated, self._over = zeros(torch.bool), zeros(torch.bool)
        self._successes = zeros(wide).fill_(math.nan)
        self._infos: dict[str, Tensor] = {}
        self.recorded = ~zeros(torch.bool)  # false for a step that only resets
        self._host_states = tracker.actor_states(actor)
        self._states = torch.as_tensor(self._host_states, device=device)
        columns = actor.behaviour.policy.mask_columns
        self._mask_columns = None if columns is None else torch.as_tensor(columns, device=device)

    def observe(self) -> None:
        """Copy the present observations and masks."""
        t, view = self.time, self._view
        self._write(view.latest_observations, self._numbers[t], self._pixels[t])
        if self._mask_columns is not None:
            self._flags[t] = self._numbers[t][:, self._mask_columns]
        elif self._flags.shape[2] and view.mask_method:
            self._write_masks(view.mask_method())
        elif self._flags.shape[2]:
            self._write_masks(mask_in_info(view.latest_info))

    def step(self, noise: Tensor) -> None:
        """Act, step the environments, and copy what they give."""
        t, on_device = self.time, self._on_device
        masks = self._flags[t] != 0
        outputs, states = on_device.forward(self._numbers[t], self._pixels[t], masks, self._states)
        self._outputs[t], self._actions[t] = outputs, on_device.sample(outputs, masks, noise)
        step = self._view.step_tensors(on_device.env_actions(self._actions[t]))
        self._rewards[t] = self._one_each(step.rewards, "reward")
        self._terminated[t] = self._one_each(step.terminated, "terminated")
        truncated = self._one_each(step.truncated, "truncated")
        starts_anew = torch.logical_or(self._terminated[t], truncated, out=self._over[t])
        self._write_infos(step)
        if self._is_same_step:
            self._write_finals(step.finals)
        else:
            self.recorded[t + 1] = ~(self._over[t] & self.recorded[t])
            starts_anew = starts_anew | ~self.recorded[t]
        if states.shape[1]:
            self._states = states.masked_fill(starts_anew[:, None], 0)
        self.time += 1
        self.observe()

    def fewest_episodes(self) -> int:
        """How many episodes every environment has ended. This waits for the device."""
        return int((self._over & self.recorded).sum(dim=0).min())

    def to_buffer(self) -> RolloutBuffer:
        """Wait for the device, check the steps, and copy them, one environment after another."""
        t, n, device = self.time, self._n, self._on_device.device
        checked = (steps[:t].flatten(0, 1) for steps in (self._numbers, self._outputs, self._flags))
        valid = self._on_device.are_valid(*checked).view(t, n)
        marks = torch.stack([valid, self.recorded[:t], self._over[:t], self._terminated[:t]])
        is_valid, recorded, over, terminated = as_arrays(marks)
        if (invalid := recorded & ~is_valid).any():
            raise self._invalid_data(recorded, *np.argwhere(invalid)[0])
        self._view.lacks_finals |= bool((over & ~terminated)[self._times_without_finals].any())
        self._host_states[:] = as_arrays(self._states)

        envs, times = np.nonzero(recorded.T)
        rows = times * n + envs
        over, terminated = over.ravel()[rows], terminated.ravel()[rows]
        last = np.flatnonzero(over | np.append(envs[1:] != envs[:-1], True))  # of each segment
        causes = np.where(over[last], SegmentEnd.TRUNCATED, SegmentEnd.ROLLOUT_ENDED)
        causes[terminated[last]] = SegmentEnd.TERMINATED
        index, last_index = (torch.as_tensor(own, device=device) for own in (rows, rows[last]))
        has_ended = self._over.flatten()[last_index, None]

        def copied(steps: Tensor) -> Any:
            return as_arrays(steps.flatten(0, 1).index_select(0, index))

        def at_ends(finals: Tensor, steps: Tensor) -> Any:
            final, following = (own.flatten(0, 1)[last_index] for own in (finals, steps[1:]))
            return as_arrays(torch.where(has_ended, final, following))

        infos = {name: copied(steps).astype(np.float64) for name, steps in self._infos.items()}
        return RolloutBuffer(
            observations=copied(self._numbers).astype(np.float64, copy=False),
            pixels=copied(self._pixels),
            masks=copied(self._flags != 0),
            actions=copied(self._actions),
            rewards=copied(self._rewards).astype(np.float64, copy=False),
            terminated=terminated,
            successes=copied(self._successes).astype(np.float64, copy=False),
            segment_ends=last + 1,
            segment_envs=envs[last],
            segment_agents=np.zeros(len(last), np.int64),
            segment_causes=causes.astype(np.int8),
            final_observations=at_ends(self._finals[0], self._numbers).astype(np.float64),
            final_pixels=at_ends(self._finals[1], self._pixels),
            segment_is_first=np.empty(len(last), bool),
            returns_so_far=np.empty(len(last)),
            lengths_so_far=np.empty(len(last), np.int64),
            n_segments=len(last),
            infos={name: values for name, values in infos.items() if not np.isnan(values).all()},
        )

    def _invalid_data(self, recorded: Array, t: int, env: int) -> EnvError:
        numbers, pixels, flags = (
            as_arrays(steps[t, env, None]) for steps in (self._numbers, self._pixels, self._flags)
        )
        try:
            masks = flat_mask(self._actor.actions, flags, (1,)) if flags.size else flags != 0
            what = self._actor.describe_invalid(Observations(numbers, pixels, masks), 0)
        except DataError as error:
            what = str(error)
        return self._tracker.invalid_data(env, int(recorded[:t, env].sum()), what)

    def _tensor(self, given: Any, name: str) -> Tensor:
        try:
            return torch.as_tensor(given, device=self._on_device.device)
        except (TypeError, ValueError, RuntimeError):
            raise DataError(f"{name} is a {type(given).__name__}, and must be a tensor") from None

    def _one_each(self, given: Any, name: str) -> Tensor:
        tensor = self._tensor(given, name)
        if tensor.numel() != self._n:
            shape = tuple(tensor.shape)
            raise DataError(f"{name} has shape {shape}, and must be {self._n} numbers")
        return tensor.reshape(self._n)

    def _write(self, observations: Any, numbers: Tensor, pixels: Tensor) -> None:
        """Copy a batch of observations into rows, or one observation into one row."""
        for leaf, in_pixels, columns, _ in self._actor.observations.parts:
            name = f"observation{leaf.label}"
            target = (pixels if in_pixels else numbers)[..., columns]
            try:
                part = self._tensor(leaf.pick(observations), name)
            except (LookupError, TypeError):
                raise DataError(f"observation has no entry{leaf.label}") from None
            if part.shape != (shape := (*target.shape[:-1], *leaf.shape)):
                found = tuple(part.shape)
                raise DataError(
                    f"{name} has shape {found}, but observation_space has shape {shape}"
                )
            if in_pixels and part.is_floating_point():
                raise DataError(f"{name} has {part.dtype} pixels, but observation_space has uint8")
            target.copy_(part.reshape(target.shape))

    def _write_finals(self, finals: Any) -> None:
        """Where a step gives none, the observation before it stands in."""
        t = self.time
        numbers, pixels = self._finals[0][t], self._finals[1][t]
        if finals is not None and not is_by_env(finals):
            self._write(finals, numbers, pixels)
            return
        numbers[:], pixels[:] = self._numbers[t], self._pixels[t]
        if finals is None:
            self._times_without_finals.append(t)
        for env, final in enumerate(() if finals is None else finals):
            if final is not None:
                self._write(final, numbers[env], pixels[env])

    def _write_masks(self, given: Any) -> None:
        """They are flat, or nested as the actions."""
        layout, flags = self._actor.actions, self._flags[self.time]
        parts = [given]
        try:
            if layout.leaves[0].path and (isinstance(given, tuple) or hasattr(given, "items")):
                maskable = (leaf for leaf in layout.leaves if not isinstance(leaf.space, Box))
                parts = [leaf.pick(given) for leaf in maskable]
            rows = [self._tensor(part, "action mask").reshape(self._n, -1) for part in parts]
            flags[:] = torch.cat(rows, dim=1).view(flags.shape)
        except (LookupError, RuntimeError):
            raise DataError(
                f"action mask must have {layout.mask_size:,} flags for each of the {self._n:,} "
                "environments: one for each choice, and two for each bit"
            ) from None

    def _write_infos(self, step: TensorStep) -> None:
        """An episode's last step has its own info, where the environment resets in that step."""
        over = self._over[self.time]
        if self._info_keys:
            self._read_info(step.info, ~over)
        self._read_info(step.final_info if self._is_same_step else step.info, over)

    def _read_info(self, info: Mapping[str, Any], wanted: Tensor) -> None:
        """Copy the `wanted` environments' successes and chosen numbers."""
        for entry in success_entries(info):
            if (values := self._numbers_of(entry, is_required=False)) is not None:
                flags = values.sign().abs().masked_fill(values.isnan(), math.nan)
                self._write_given(self._successes, flags, entry, wanted)
        for entry in entries_in_batch(info, self._info_keys):
            values = self._numbers_of(entry, is_required=entry.name in self._info_keys)
            if values is None:
                continue
            if entry.name not in self._infos and len(self._infos) < MOST_NAMES:
                self._infos[entry.name] = torch.full_like(self._successes, math.nan)
            if entry.name in self._infos:
                self._write_given(self._infos[entry.name], values, entry, wanted)

    def _numbers_of(self, entry: BatchedEntry, *, is_required: bool) -> Tensor | None:
        """One for each environment. Unless it is required, an entry may be anything else."""
        given = entry.values
        if is_by_env(given):
            given = np.array([as_number(one) for one in as_arrays(given)], np.float32)
        if not (isinstance(given, Tensor | np.ndarray) and given.ndim):
            return None
        is_numeric = isinstance(given, Tensor) or given.dtype.kind in "biuf"
        if not (is_required or (is_numeric and len(given) == math.prod(given.shape) == self._n)):
            return None
        return self._one_each(given, f"info[{entry.name!r}]").to(self._successes.dtype)

    def _write_given(
        self, steps: Tensor, values: Tensor, entry: BatchedEntry, wanted: Tensor
    ) -> None:
        has_value = wanted & ~values.isnan()
        for gave in entry.flags:
            has_value &= self._one_each(gave, f"flags of info[{entry.name!r}]").bool()
        steps[self.time] = torch.where(has_value, values, steps[self.time])
