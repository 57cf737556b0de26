"""`video` and `export`. What they need is imported when they are called."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from surefoot.api.policies import checked_policy, score, source_for
from surefoot.core.errors import EnvError
from surefoot.core.files import PathLike, output_path, write_atomically
from surefoot.core.kinds import optional, whole
from surefoot.policy.policy import Policy, contents_of
from surefoot.report.screens import choose_back_end, follow_body
from surefoot.rollout.source import EnvLike, is_vector
from surefoot.training.evaluation import Evaluation


def video(
    policy: Policy,
    out: PathLike,
    env: EnvLike | None = None,
    *,
    episodes: int = 1,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: str | Sequence[str | type] | None = None,
    max_steps: int | None = None,
    width: int | None = None,
) -> Evaluation:
    """Film the episodes that `evaluate` would play, to an .mp4 or a .gif `width` pixels wide.

    A factory or a ready environment must have `render_mode="rgb_array"`.
    """
    from surefoot.report import film

    path = output_path(out, *film.MAX_FRAME_RATE)
    width = optional(whole(16, 4096)).read("width", width)
    source = source_for(policy, env, env_kwargs, wrappers)
    if isinstance(source.env, str):
        source = replace(source, kwargs=source.kwargs | {"render_mode": "rgb_array"})

    def before_a_camera(made: Any, stack: ExitStack) -> Any:
        if is_vector(made) or made.render_mode != "rgb_array":
            raise EnvError(f'To film {source.label}, make one Env with render_mode="rgb_array".')
        if hasattr(made.unwrapped, "mujoco_renderer"):
            choose_back_end()
            follow_body(made, source.kwargs)
        return stack.enter_context(film.filming(made, path, width))

    return score(policy, source, episodes, seed, max_steps, before_a_camera)


def export(policy: Policy, out: PathLike) -> None:
    """Write one ONNX graph from a batch of raw observations to the likeliest actions."""
    from surefoot.interchange.onnx_policy import onnx_model

    path = output_path(out, ".onnx")
    write_atomically(path, onnx_model(contents_of(checked_policy(policy))).SerializeToString())
