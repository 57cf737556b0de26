"""Filming a vector environment while it is stepped."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from surefoot.core.errors import EnvError
from surefoot.core.files import PathLike, as_path, writing
from surefoot.core.validators import whole
from surefoot.sb3.common.vec_env.base_vec_env import StepResult, VecEnvWrapper

__all__ = ["VecVideoRecorder"]


class VecVideoRecorder(VecEnvWrapper):
    """Films `video_length` steps whenever `record_video_trigger(steps so far)` is true.

    `close`, or the end of the program, writes a film that is not yet that long.
    """

    def __init__(
        self,
        venv: Any,
        video_folder: PathLike,
        record_video_trigger: Callable[[int], bool],
        video_length: int = 200,
        name_prefix: str = "rl-video",
    ) -> None:
        super().__init__(venv)
        if self.render_mode != "rgb_array":
            raise EnvError(
                f'VecVideoRecorder needs render_mode="rgb_array", not {self.render_mode!r}. Make '
                "the environment with that."
            )
        folder = as_path("video_folder", video_folder)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        self.env = venv
        self.video_folder = str(folder)
        self.record_video_trigger = record_video_trigger
        self.video_length = whole(1).read("video_length", video_length)
        self.name_prefix = name_prefix
        self.frames_per_sec = getattr(venv, "metadata", {}).get("render_fps") or 30
        self.step_id = 0
        self.recording = False

    def reset(self) -> Any:
        observations = self.venv.reset()
        if self.record_video_trigger(self.step_id):
            self._stop_recording()
            self._start_recording()
        return observations

    def step_wait(self) -> StepResult:
        result: StepResult = self.venv.step_wait()
        self.step_id += 1
        if self.recording:
            self._write(self._render())
            self._frames += 1
            if self._frames > self.video_length:
                self._stop_recording()
        elif self.record_video_trigger(self.step_id):
            self._start_recording()
        return result

    def close(self) -> None:
        try:
            self._stop_recording()
        finally:
            self.venv.close()

    def _start_recording(self) -> None:
        from surefoot.report.film import mp4_writer

        first_frame = self._render()  # before the file, which cannot be written without a frame
        steps = f"step-{self.step_id}-to-step-{self.step_id + self.video_length}"
        self.video_name = f"{self.name_prefix}-{steps}.mp4"
        self.video_path = str(Path(self.video_folder, self.video_name))
        film = ExitStack()
        self._write = film.enter_context(mp4_writer(Path(self.video_path), self.frames_per_sec))
        self._finish = weakref.finalize(self, film.close)
        self._write(first_frame)
        self._frames = 1
        self.recording = True

    def _stop_recording(self) -> None:
        if self.recording:
            self.recording = False
            self._finish()

    def _render(self) -> Any:
        from surefoot.report.film import picture_of

        return picture_of(self.venv.render())
