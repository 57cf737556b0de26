"""A vector environment that gives and takes PyTorch tensors, seen as one that has arrays."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from surefoot.envs.autoreset import autoreset_mode
from surefoot.envs.factory import unwrapped
from surefoot.envs.infos import SUCCESS_KEYS, InfoKeys, batched_info, entries_in_batch, is_by_env
from surefoot.envs.masks import INFO_KEY, METHOD, mask_method


class TensorStep(NamedTuple):
    """What one step gave, still on its device. The next step may overwrite any of it."""

    observations: Any
    rewards: Any
    terminated: Any
    truncated: Any
    info: Mapping[str, Any]

    @property
    def finals(self) -> Any:
        """The final observations of a same-step reset, under Gymnasium's name or ManiSkill's."""
        return self.info.get("final_obs", self.info.get("final_observation"))

    @property
    def final_info(self) -> Any:
        """Isaac Lab and rsl_rl have no such entry: their info is that of the step which ended."""
        return batched_info(self.info.get("final_info", self.info))


class ArrayView:
    """Only a reset shows whether an environment has tensors. If not, this changes nothing.

    On the CPU the arrays share the tensors' memory. Other attributes are the environment's, so
    these have names that a hook will not want to call.
    """

    def __init__(self, env: Any, info_keys: InfoKeys) -> None:
        self._env, self.unwrapped, self.autoreset = env, unwrapped(env), autoreset_mode(env)
        self.tensor_device: torch.device | None = None  # of its observations, if they are tensors
        self.latest_observations: Any = None  # as it gave them
        self.latest_info: Mapping[str, Any] = {}
        self.mask_method = mask_method(env) or mask_method(self.unwrapped)
        self.lacks_finals = False  # whether a time-out has come without its final observation
        self._keys = (*SUCCESS_KEYS, *info_keys)

    def __getattr__(self, name: str) -> Any:
        if name == METHOD and self.mask_method:
            return self._masks
        if name == "get_wrapper_attr":  # which would lead past `_masks`
            raise AttributeError(name)
        return getattr(self._env, name)

    def reset(self, **arguments: Any) -> Any:
        if self.tensor_device is not None and "reset_mask" in arguments.get("options", ()):
            arguments["options"] = _as_tensors(arguments["options"], self.tensor_device)
        result = self._env.reset(**arguments)
        if not (isinstance(result, tuple) and len(result) == 2):
            return result
        self.tensor_device = next((tensor.device for tensor in _tensors_in(result[0])), None)
        if self.tensor_device is None:
            return result
        self.latest_observations, self.latest_info = result[0], batched_info(result[1]) or {}
        return as_arrays(self.latest_observations), self._info_as_arrays(self.latest_info)

    def step(self, actions: Any) -> Any:
        if self.tensor_device is None:
            return self._env.step(actions)
        is_same_step = self.autoreset == AutoresetMode.SAME_STEP
        last_seen = as_arrays(self.latest_observations, copy=True) if is_same_step else None
        step = self.step_tensors(_as_tensors(actions, self.tensor_device))
        observations, rewards, terminated, truncated = map(as_arrays, step[:4])
        terminated, truncated = np.ravel(terminated) != 0, np.ravel(truncated) != 0
        info = self._info_as_arrays(step.info)
        if is_same_step and (terminated | truncated).any():
            finals = step.finals
            self.lacks_finals |= finals is None and bool((truncated & ~terminated).any())
            info["final_obs"] = last_seen if finals is None else as_arrays(finals)
            info["final_info"] = self._info_as_arrays(step.final_info)
        return observations, rewards, terminated, truncated, info

    @torch.no_grad()
    def step_tensors(self, actions: Any) -> TensorStep:
        """A step that reads no tensor's value."""
        observations, rewards, terminated, truncated, info = self._env.step(actions)
        self.latest_observations, self.latest_info = observations, batched_info(info) or {}
        return TensorStep(observations, rewards, terminated, truncated, self.latest_info)

    def _masks(self) -> Any:
        assert self.mask_method is not None
        return as_arrays(self.mask_method())

    def _info_as_arrays(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """Only what will be read is copied from the device. A nested entry gets its whole name."""
        arrays = {key: as_arrays(info[key]) for key in (INFO_KEY, f"_{INFO_KEY}") if key in info}
        for name, values, flags in entries_in_batch(info, self._keys):
            arrays.setdefault(name, as_arrays(values))
            if flags:
                arrays[f"_{name}"] = np.all(as_arrays(flags), axis=0)
        return arrays


def as_arrays(given: Any, *, copy: bool = False) -> Any:
    """The same nest with each tensor as an array."""
    if isinstance(given, torch.Tensor):
        tensor = given.float() if given.dtype == torch.bfloat16 else given
        return tensor.detach().to("cpu", copy=copy).numpy()
    if hasattr(given, "items"):
        return {key: as_arrays(part, copy=copy) for key, part in given.items()}
    if isinstance(given, tuple):
        return tuple(as_arrays(part, copy=copy) for part in given)
    if is_by_env(given):
        return [as_arrays(part, copy=copy) for part in given]
    return given.copy() if copy and isinstance(given, np.ndarray) else given


def _as_tensors(given: Any, device: torch.device) -> Any:
    if isinstance(given, dict):
        return {key: _as_tensors(part, device) for key, part in given.items()}
    if isinstance(given, tuple):
        return tuple(_as_tensors(part, device) for part in given)
    return torch.as_tensor(given, device=device)


def _tensors_in(given: Any) -> Iterator[torch.Tensor]:
    if isinstance(given, torch.Tensor):
        yield given
    elif isinstance(given, tuple) or hasattr(given, "items"):
        for part in given if isinstance(given, tuple) else given.values():
            yield from _tensors_in(part)
