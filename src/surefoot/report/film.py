"""Filming an environment, to MP4 or GIF."""

import io
import math
import reprlib
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
from PIL import Image

from surefoot.core.errors import EnvError, SettingError
from surefoot.core.files import write_atomically, writing
from surefoot.envs.wrappers import parts_of
from surefoot.report.screens import find_simulator

# Faster environments skip frames, so that the film plays in real time.
MAX_FRAME_RATE = {".mp4": 50, ".gif": 25}
USUAL_STEP_RATE = 30  # a second, for an environment that does not say
MAX_GIF_PIXELS = 1_000_000_000  # over all frames, which are held in memory

_ROUNDING = 1e-4  # of a frame

Sink = Callable[[Image.Image], None]


class Camera(gym.Wrapper[Any, Any, Any, Any]):
    """Films the episodes in real time. The file appears when `stack` closes, if all went well.

    A step lasts as `render_fps` says, or else as long as it advances MuJoCo's clock. The first step
    decides the frame rate.
    """

    def __init__(self, env: Any, path: Path, width: int | None, stack: ExitStack) -> None:
        super().__init__(env)
        self._path, self._width, self._stack = path, width, stack
        self._sink: Sink | None = None
        self._step_seconds = 1 / (env.metadata.get("render_fps") or USUAL_STEP_RATE)

    def reset(self, **options: Any) -> Any:
        result = self.env.reset(**options)
        self._waiting, self._frames_due = [self._picture()], 0.0
        return result

    def step(self, action: Any) -> Any:
        began = self._simulated_time()
        result = self.env.step(action)
        if (seconds := self._simulated_time() - began) > 0:  # The clock may stand, or be set back.
            self._step_seconds = seconds
        sink = self._sink or self._open()
        self._frames_due += self._step_seconds / self._frame_seconds
        if count := math.floor(self._frames_due + _ROUNDING):
            self._waiting += [self._picture()] * count
            self._frames_due -= count
        while self._waiting:
            sink(self._waiting.pop(0))
        return result

    def _simulated_time(self) -> float:
        simulator = None if self.metadata.get("render_fps") else find_simulator(self.env)
        return simulator.data.time if simulator else 0.0

    def _picture(self) -> Image.Image:
        return picture_of(self.env.render(), self._width)

    def _open(self) -> Sink:
        kind = self._path.suffix.lower()
        stride = math.ceil(1 / (self._step_seconds * MAX_FRAME_RATE[kind]) - _ROUNDING) or 1
        self._frame_seconds = stride * self._step_seconds
        writer = _gif if kind == ".gif" else mp4_writer
        self._sink = self._stack.enter_context(writer(self._path, 1 / self._frame_seconds))
        return self._sink


def has_render(env: Any) -> bool:
    """Whether the environment or a wrapper has a `render` that is not one of Gymnasium's blanks."""
    blanks = gym.Env.__module__, gym.wrappers.OrderEnforcing.__module__
    renders = (getattr(part, "render", gym.Env.render) for part in parts_of(env))
    return any(getattr(render, "__module__", None) not in blanks for render in renders)


def picture_of(rendered: Any, width: int | None = None) -> Image.Image:
    """What `render` returned, as a frame. Floats that are all within [0, 1] are shares of 255."""
    pixels = np.asarray(rendered)
    is_image = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    if not (is_image and pixels.size and pixels.dtype.kind in "biuf"):
        found = f"shape {pixels.shape}" if pixels.ndim else reprlib.repr(rendered)
        raise EnvError(f"render must return pixels of shape (height, width, 3), not {found}.")
    if pixels.dtype.kind in "bf" and pixels.max() <= 1:
        pixels = np.rint(255 * pixels)
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    frame = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")
    width = width or frame.width
    size = [side + side % 2 for side in (width, max(1, frame.height * width // frame.width))]
    return frame.resize((size[0], size[1]), Image.Resampling.LANCZOS)  # H.264 needs even sides.


@contextmanager
def _gif(path: Path, rate: float) -> Iterator[Sink]:
    frames: list[Image.Image] = []

    def keep(frame: Image.Image) -> None:
        if (len(frames) + 1) * frame.width * frame.height > MAX_GIF_PIXELS:
            raise SettingError(
                f"A GIF may have {MAX_GIF_PIXELS:,} pixels over all its frames. Write an .mp4, or "
                "lower width or max_steps."
            )
        # The usual median cut would lose the colour of a small thing, such as a target.
        frames.append(frame.quantize(128, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE))

    yield keep
    # GIF counts hundredths of a second. Rounding each frame's end keeps errors from adding up.
    ends = np.round(np.arange(len(frames) + 1) * 100 / rate)
    milliseconds = (10 * np.diff(ends)).astype(int).tolist()
    options: dict[str, Any] = {"append_images": frames[1:], "duration": milliseconds, "loop": 0}
    frames[0].save(content := io.BytesIO(), "GIF", save_all=True, **options)
    write_atomically(path, content.getvalue())


@contextmanager
def mp4_writer(path: Path, rate: float) -> Iterator[Sink]:
    """A sink for frames with even sides, which play at `rate` a second."""
    with writing(path), tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "film.mp4")  # so that FFmpeg never reads a user's text
        with closing(_encode_frames(draft, rate)) as encoder:
            next(encoder)
            yield encoder.send
        write_atomically(path, draft.read_bytes())


def _encode_frames(path: Path, rate: float) -> Generator[None, Image.Image, None]:
    """Give FFmpeg each frame that is sent here, at the size of the first."""
    frame = yield
    size = frame.size
    options = {"fps": rate, "quality": 7, "macro_block_size": 2, "ffmpeg_log_level": "error"}
    with closing(imageio_ffmpeg.write_frames(str(path), size, **options)) as writer:
        writer.send(None)
        while True:
            writer.send(frame.resize(size).tobytes())
            frame = yield
