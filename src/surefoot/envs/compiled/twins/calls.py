"""A hook's call on a twin. The real task takes it, and a new twin is made from what it leaves."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np

from surefoot.envs.calls import CallFailure, EnvCall, call_env
from surefoot.envs.compiled.base import CompiledEnv
from surefoot.envs.compiled.twins.base import NotCompiled, Twin

_STEPS = "_elapsed_steps"  # of a TimeLimit


def call_task(twin: Twin, outermost: Any, call: EnvCall) -> Any:
    """Put the real task and its wrappers into the twin's state, and call the method.

    The result is a copy, as from a worker. Through the task's own arrays, a hook could change it
    behind the twin's back.
    """
    twin.real.np_random = twin.np_random
    twin.prepare_for_call(twin.real)
    outermost.set_wrapper_attr("_has_reset", True, force=False)  # of an OrderEnforcing
    outermost.set_wrapper_attr(_STEPS, twin._episode_steps, force=False)
    result = call_env(outermost, call)
    if not isinstance(result, CallFailure):
        with suppress(TypeError, copy.Error):
            return copy.deepcopy(result)
    return result


def take_over(new: CompiledEnv, old: CompiledEnv, outermost: Any) -> None:
    """Give a new twin the state that the call has left, or else raise `NotCompiled`."""
    assert isinstance(new, Twin)
    for name in ("observation_space", "action_space", "_frames_of_copy"):
        if getattr(new, name) != getattr(old, name):
            raise NotCompiled("one of its spaces has changed")
    has_limit = outermost.has_wrapper_attr(_STEPS)
    if has_limit and outermost.get_wrapper_attr(_STEPS) != old._episode_steps:
        raise NotCompiled("its episode has been stepped or reset")
    if not isinstance(getattr(new.real.np_random, "bit_generator", None), np.random.PCG64):
        raise NotCompiled("its np_random is of another kind")
    new.np_random = new.real.np_random
    try:
        new.take_state_from(new.real)
    except (TypeError, ValueError) as error:
        raise NotCompiled(f"its twin cannot take its state ({error})") from error
