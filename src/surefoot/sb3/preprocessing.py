"""Finding what a vector environment's wrappers do to its observations, for the model's file."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from surefoot.core.errors import EnvError, SettingError
from surefoot.interchange.sb3_preprocessing import (
    NO_PREPROCESSING,
    Normalisation,
    Preprocessing,
    missing_wrappers,
    normalisation_from,
    preprocessing_of,
)
from surefoot.policy.env_spec import NO_WRAPPERS
from surefoot.policy.state import PolicyState
from surefoot.sb3.common.vec_env.base_vec_env import layers_of, normalising_layers
from surefoot.sb3.images import parts_of

_OBSERVING_METHODS = {"reset", "step", "step_wait", "normalize_obs", "_normalize_obs"}
_LIBRARIES = ("stable_baselines3.", "surefoot.")


class WrapperStack:
    """The wrappers of one vector environment. A user's own is judged by what it is seen to do."""

    def __init__(self, env: Any) -> None:
        *wrappers, self._core = layers_of(env)
        self._wrappers = wrappers[::-1]  # innermost first
        self._seen_changing: set[int] = set()  # the ids of those that changed observations
        self._members_normalise = False

    @contextmanager
    def watching_step(self) -> Iterator[None]:
        """Put this around a step, to compare what each user's wrapper gets with what it gives."""
        users = [layer for layer in self._wrappers if _kind_of(layer) is None]
        watched = {id(layer): layer for user in users for layer in (user, user.venv)}
        with ExitStack() as stack:
            given = {key: stack.enter_context(_outputs_of(watched[key])) for key in watched}
            yield
        for layer in users:
            if not _same_observations(given[id(layer)], given[id(layer.venv)]):
                self._seen_changing.add(id(layer))
        self._members_normalise = _has_normalising_members(self._core)

    def preprocessing(self, state: PolicyState) -> Preprocessing:
        """What a policy with this network needs, to act on the members' own observations."""
        layers = [layer for layer in self._wrappers if self._changes_observations(layer)]
        names = [type(layer).__name__ for layer in layers]
        if self._members_normalise:
            return missing_wrappers(["NormalizeObservation", *names])
        # Another shape shows by itself: the policy takes that wrapper's output, and nothing else.
        while layers and _changes_shape(layers[0]) and not _count_frames(layers[0]):
            layers.pop(0)
        is_plain = state.normaliser is None and state.wrapping == NO_WRAPPERS
        if not is_plain:  # from surefoot.train or surefoot import, and whole as it is
            only_stacks = all(_count_frames(layer) for layer in layers)
            return NO_PREPROCESSING if only_stacks else missing_wrappers(names)
        normalising = [layer for layer in layers if _kind_of(layer) == "VecNormalize"]
        stacks = [count for layer in layers if (count := _count_frames(layer))]
        if len(normalising) > 1 or len(stacks) > 1 or len(normalising + stacks) < len(layers):
            return missing_wrappers(names)
        frames = stacks[0] if stacks else 1
        for_rewards = [layer for layer in self._wrappers if _kind_of(layer) == "VecNormalize"]
        source = next(iter(normalising + for_rewards), None)
        try:
            return preprocessing_of(state, _read_statistics(source, state, frames), frames)
        except (SettingError, ValueError):  # The weights must be saved all the same.
            return missing_wrappers(names) if names else NO_PREPROCESSING

    def _changes_observations(self, layer: Any) -> bool:
        if _changes_shape(layer) or id(layer) in self._seen_changing:
            return True
        return _kind_of(layer) == "VecNormalize" and bool(layer.norm_obs)


def refuse_normalising_twice(state: PolicyState, env: Any) -> None:
    """A policy from `surefoot.train` or `surefoot import` takes raw observations."""
    if state.normaliser and any(layer.norm_obs for layer in normalising_layers(env)):
        raise EnvError(
            "This policy normalises its observations itself, so the VecNormalize would do it a "
            "second time. Remove that, or set its norm_obs=False."
        )


def _kind_of(layer: Any) -> str | None:
    """The name of the library's class that decides this one's observations, or None."""
    cls = next(cls for cls in type(layer).__mro__ if _OBSERVING_METHODS & vars(cls).keys())
    return cls.__name__ if cls.__module__.startswith(_LIBRARIES) else None


def _changes_shape(layer: Any) -> bool:
    inner, outer = (parts_of(one.observation_space) for one in (layer.venv, layer))
    return {key: inner[key].shape for key in inner} != {key: outer[key].shape for key in outer}


def _count_frames(layer: Any) -> int | None:
    """The `n_stack` of a `VecFrameStack` that joins a Box along its last axis, or else None."""
    inner, outer = layer.venv.observation_space, layer.observation_space
    if _kind_of(layer) != "VecFrameStack" or not isinstance(inner, Box):
        return None
    return outer.shape[-1] // inner.shape[-1] if outer.shape[:-1] == inner.shape[:-1] else None


def _read_statistics(layer: Any, state: PolicyState, frames: int) -> Normalisation:
    if layer is None:
        return Normalisation(None, 1.0)
    return normalisation_from(vars(layer), vars, state.observations, frames)


def _has_normalising_members(core: Any) -> bool:
    """Whether Gymnasium's `NormalizeObservation` keeps statistics inside each environment."""
    if _kind_of(core) not in ("DummyVecEnv", "SubprocVecEnv"):
        return False
    has_wrapper = core.has_attr("obs_rms") and core.has_attr("update_running_mean")
    return bool(has_wrapper and any(core.get_attr("update_running_mean")))


@contextmanager
def _outputs_of(layer: Any) -> Iterator[list[Any]]:
    """A list that gets a copy of the observations from each of the layer's steps."""
    outputs: list[Any] = []
    original = vars(layer).copy()

    def recording(method: Any) -> Any:
        def record(*arguments: Any) -> Any:
            result = method(*arguments)
            outputs.append(copy.deepcopy(result[0]))
            return result

        return record

    names = [name for name in ("step", "step_wait") if hasattr(layer, name)]
    vars(layer).update({name: recording(getattr(layer, name)) for name in names})
    try:
        yield outputs
    finally:
        for name in names:
            del vars(layer)[name]
        vars(layer).update({name: original[name] for name in names if name in original})


def _same_observations(outputs: list[Any], inputs: list[Any]) -> bool:
    """Whether the last of each are equal, apart from rounding to float32."""
    if not (outputs and inputs):
        return False
    given, got = (
        one if isinstance(one, dict) else {None: one} for one in (outputs[-1], inputs[-1])
    )
    return given.keys() == got.keys() and all(
        np.array_equal(np.asarray(given[key], np.float32), np.asarray(got[key], np.float32))
        for key in given
    )
