"""A logger for `model.set_logger`, with the outputs that the user chooses."""

import os
import tempfile
from collections.abc import Sequence

from surefoot.core.files import PathLike, as_path, writing
from surefoot.core.validators import choice
from surefoot.sb3.logger import FORMATS, Logger

__all__ = ["Logger", "configure"]


def configure(
    folder: PathLike | None = None, format_strings: Sequence[str] | None = None
) -> Logger:
    """Log to stdout, log.txt and progress.csv, or to those of `FORMATS` that are named."""
    if format_strings is None:
        format_strings = os.environ.get("SB3_LOG_FORMAT", "stdout,log,csv").split(",")
    formats = [choice(*FORMATS).read("A log format", name) for name in format_strings if name]
    folder = folder or os.environ.get("SB3_LOGDIR") or tempfile.mkdtemp(prefix="SB3-")
    path = as_path("folder", folder)
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    logger = Logger(path, formats)
    if formats != ["stdout"]:
        logger.info(f"Logging to {path}")
    return logger
