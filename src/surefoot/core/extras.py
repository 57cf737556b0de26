"""Optional dependencies."""

import importlib
from types import ModuleType

from surefoot.core.errors import SettingError


def require(module: str, *, extra: str, purpose: str, otherwise: str = "") -> ModuleType:
    """Import a module that an extra installs, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = (
            f"{purpose} needs {module}, which cannot be imported ({error}). Install the extra "
            f'surefoot[{extra}]: in Surefoot\'s folder, pip install ".[{extra}]". {otherwise}'
        )
        raise SettingError(message.rstrip()) from error
