"""Filming an environment, to MP4 or GIF."""

import io
import math
import reprlib
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
from PIL import Image

from surefoot.core.errors import EnvError, SettingError
from surefoot.core.files import write_atomically, writing

# Faster environments skip frames, so that the film plays in real time.
MAX_FRAME_RATE = {".mp4": 50, ".gif": 25}
MAX_GIF_PIXELS = 1_000_000_000  # over all frames, which are held in memory

Sink = Callable[[Image.Image], None]


class Camera(gym.Wrapper[Any, Any, Any, Any]):
    """Hands every `stride`-th frame of each episode to `sink`."""

    def __init__(self, env: Any, sink: Sink, stride: int, width: int | None) -> None:
        super().__init__(env)
        self._sink, self._stride, self._width, self._steps = sink, stride, width, 0

    def reset(self, **options: Any) -> Any:
        result, self._steps = self.env.reset(**options), 0
        self._shoot()
        return result

    def step(self, action: Any) -> Any:
        result, self._steps = self.env.step(action), self._steps + 1
        if self._steps % self._stride == 0:
            self._shoot()
        return result

    def _shoot(self) -> None:
        self._sink(picture_of(self.env.render(), self._width))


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
def filming(env: Any, path: Path, width: int | None) -> Iterator[Camera]:
    """The environment before a camera. The file appears only if all goes well."""
    rate, kind = env.metadata.get("render_fps") or 30, path.suffix.lower()
    stride = math.ceil(rate / MAX_FRAME_RATE[kind])
    with (_gif if kind == ".gif" else mp4_writer)(path, rate / stride) as sink:
        yield Camera(env, sink, stride, width)


@contextmanager
def _gif(path: Path, rate: float) -> Iterator[Sink]:
    frames: list[Image.Image] = []

    def keep(frame: Image.Image) -> None:
        if (len(frames) + 1) * frame.width * frame.height > MAX_GIF_PIXELS:
            raise SettingError(
                f"A GIF may have {MAX_GIF_PIXELS:,} pixels over all its frames. Write an .mp4, or "
                "lower width or max_steps."
            )
        frames.append(frame.quantize(128, dither=Image.Dither.NONE))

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
