"""An actor that takes and gives tensors on a device, and never waits for it.

It does for a batch what the kernels of `acting.py` do for a row.
"""

from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from surefoot.core.arrays import MAX_MAGNITUDE, Array
from surefoot.engines.architecture import ACTOR
from surefoot.engines.torch.flat_module import FlatModule, Inputs
from surefoot.maths.distributions import ABSENT, HeadKind
from surefoot.maths.noise import coloured
from surefoot.policy import acting
from surefoot.policy.actor import Actor
from surefoot.spaces.tree import nest


class DeviceActor:
    """An `Actor` on `device`. It takes the network of an `earlier` one, to save making another."""

    def __init__(self, actor: Actor, device: torch.device, earlier: "DeviceActor | None") -> None:
        state = actor.behaviour.policy
        self.actor, self.device = actor, device
        self.dtype = torch.float32 if device.type == "mps" else torch.float64  # of raw numbers
        self._model: FlatModule
        if earlier and earlier._model.architecture is state.architecture and not state.buffers:
            self._model = earlier._model
            self._model.flat.copy_(self._model.tensor(state.parameters))
        else:
            weights = state.architecture, state.parameters, state.buffers
            self._model = FlatModule(*weights, str(device))
        self._std = self._model.log_std().detach().exp()
        self._action_table = self._numbers(actor.actions.table).unbind()
        self._action_types = [
            torch.from_numpy(np.zeros(0, leaf.space.dtype)).dtype for leaf in actor.actions.leaves
        ]
        self._has_absent_means = state.architecture.has_absent_means
        self._sample_of_zero = self._model.tensor(-actor.actions.offset / actor.actions.scale)
        self._prepare_encoding(actor.observation_table)

    def _prepare_encoding(self, table: Array) -> None:
        """Each input has the column that it comes from, and a one-hot input its category."""
        self._starts, self._choices = self._numbers(table[[acting.OFFSET, acting.CHOICES]])
        choices, first_inputs = table[[acting.CHOICES, acting.INPUT_AT]].astype(np.int64)
        order = np.argsort(first_inputs)
        columns = np.repeat(order, np.maximum(choices, 1)[order])
        categories = np.arange(len(columns)) - first_inputs[columns]
        self._input_table = self._numbers(table[: acting.CHOICES, columns]).unbind()
        self._categories = self._numbers(categories) if choices.any() else None
        self._is_one_hot = torch.as_tensor(choices[columns] > 0, device=self.device)
        is_in_order = np.array_equal(columns, np.arange(len(choices)))
        self._columns = None if is_in_order else torch.as_tensor(columns, device=self.device)

    def _numbers(self, array: Array) -> Tensor:
        return torch.as_tensor(array, dtype=self.dtype, device=self.device)

    def noise(self, times: int, n_envs: int, rng: np.random.Generator) -> Tensor:
        """(times, n_envs, outputs), as an `Actor` draws it, but from the device's generator."""
        generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**63)))
        exponent, parts = self.actor.behaviour.noise_exponent, []
        for kind, size in self.actor.actions.heads:
            noise = torch.empty(times, n_envs, size, device=self.device)
            if kind == HeadKind.GAUSSIAN:
                noise.normal_(generator=generator)
                parts.append(self._coloured(noise, exponent) if exponent else noise)
            else:
                uniform = noise.uniform_(generator=generator).clamp_(2**-25, 1 - 2**-24)
                is_gumbel = kind == HeadKind.CATEGORICAL
                parts.append(-(-uniform.log()).log() if is_gumbel else uniform.logit())
        return torch.cat(parts, dim=2)

    def _coloured(self, white: Tensor, exponent: float) -> Tensor:
        """`coloured` is a filter, so its response to an impulse gives each frequency's gain."""
        response = coloured(np.eye(len(white), 1), exponent)
        gains = self._model.tensor(np.fft.rfft(response, axis=0).real)[:, None]
        filtered: Tensor = torch.fft.irfft(torch.fft.rfft(white, dim=0) * gains, len(white), dim=0)
        return filtered

    def forward(
        self, numbers: Tensor, pixels: Tensor, masks: Tensor, states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The network's outputs for raw observations, and a cell's next states."""
        offset, scale, low, high = self._input_table
        shifted = (numbers if self._columns is None else numbers[:, self._columns]) - offset
        features = (shifted * scale).clamp_(low, high)
        if self._categories is not None:
            features = torch.where(self._is_one_hot, shifted == self._categories, features)
        inputs = Inputs(features.float(), pixels, masks, None, {ACTOR: states})
        outputs, after = self._model.run([ACTOR], inputs)
        return outputs[ACTOR], after.get(ACTOR, states)

    def sample(self, outputs: Tensor, masks: Tensor, noise: Tensor) -> Tensor:
        """Invalid outputs count as 0, so that the environment runs on until they are found."""
        outputs = self._model.distribution_of(outputs.nan_to_num(0, 0, 0), masks).outputs
        noisy, parts = torch.addcmul(outputs, self._std, noise), []  # σ is 1 where it is not used.
        if self._has_absent_means:
            noisy = noisy.where(outputs != ABSENT, self._sample_of_zero)
        for kind, columns, _, _ in self._model.spans:
            if kind == HeadKind.GAUSSIAN:
                parts.append(noisy[:, columns])
            elif kind == HeadKind.BERNOULLI:
                parts.append((noisy[:, columns] > 0).float())
            else:
                parts.append(noisy[:, columns].argmax(dim=1, keepdim=True).float())
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def env_actions(self, samples: Tensor) -> Any:
        """New tensors, nested, shaped and typed as the action space."""
        layout, (offset, scale, low, high) = self.actor.actions, self._action_table
        rows = torch.addcmul(offset, scale, samples).clamp_(low, high)
        own_columns = torch.split(rows, [leaf.size for leaf in layout.leaves], dim=1)
        parts = []
        for leaf, dtype, own in zip(layout.leaves, self._action_types, own_columns, strict=True):
            is_rounded = isinstance(leaf.space, Box) and not dtype.is_floating_point
            own = own.round() if is_rounded else own
            parts.append(own.to(dtype).reshape(len(rows), *leaf.shape))
        return nest(layout.space, iter(parts))

    def are_valid(self, numbers: Tensor, outputs: Tensor, flags: Tensor) -> Tensor:
        """For each row: whether its raw numbers, the network's outputs and its mask are usable."""
        valid = numbers.abs() <= min(MAX_MAGNITUDE, torch.finfo(self.dtype).max)
        if self._categories is not None:
            index = numbers - self._starts
            among = (index == index.floor()) & (index >= 0) & (index < self._choices)
            valid &= among | (self._choices == 0)
        if (rows := self.actor.observations.rows) and rows.flags.stop:
            is_absent = numbers[:, rows.flags] == 0
            valid[:, rows.values] |= is_absent.repeat_interleave(rows.features, dim=1)
        checks = [valid, outputs.isfinite(), (flags == 0) | (flags == 1)]
        for kind, _, _, own in self._model.spans if flags.shape[1] else ():
            if kind != HeadKind.GAUSSIAN:
                choices = 2 if kind == HeadKind.BERNOULLI else own.stop - own.start
                checks.append((flags[:, own] == 1).reshape(len(flags), -1, choices).any(dim=2))
        return torch.cat(checks, dim=1).all(dim=1)
