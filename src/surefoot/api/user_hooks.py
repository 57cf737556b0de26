"""The `hooks` argument: objects, or names such as curriculum.py:Curriculum."""

from collections.abc import Iterable

from surefoot.core.errors import SettingError
from surefoot.core.validators import Validator
from surefoot.envs.checks import FAILURES, users_lines
from surefoot.envs.user_code import attribute_of, find_code
from surefoot.policy.env_spec import WRAPPERS, parse
from surefoot.training.hook_states import TrackedHook
from surefoot.training.hooks import Hook

HooksLike = Hook | str | Iterable[Hook | str]

# They are written as wrappers are.
_NAMES = Validator('classes such as "curriculum.py:Curriculum, stop.py:At(475)"', WRAPPERS.convert)


def read_hooks(hooks: HooksLike) -> list[TrackedHook]:
    """The user's hooks, in order. One that could never be called is refused."""
    is_many = isinstance(hooks, Iterable) and not isinstance(hooks, str)
    tracked = []
    for given in hooks if is_many else [hooks]:  # type: ignore[union-attr]
        if isinstance(given, str):
            names = _NAMES.read("hooks", given)
            tracked += [TrackedHook(_checked(_make_hook(name)), name) for name in names]
        else:
            tracked.append(TrackedHook(_checked(given)))
    return tracked


def _make_hook(text: str) -> object:
    owner, name, arguments, keywords = parse(text)
    if not owner:
        raise SettingError(f"Name the file or the module of the hook too, as in file.py:{name}.")
    try:
        module = find_code([owner]).module(owner)
    except ImportError as error:
        raise SettingError(f"Cannot import the hook {text}: {error}.") from error
    make = attribute_of(module, name, owner)
    try:
        return make(*arguments, **keywords)
    except FAILURES as error:
        raise SettingError(
            f"Making the hook {text} raised {type(error).__name__}: {error}{users_lines(error)}"
        ) from error


def _checked(hook: object) -> Hook:
    if not isinstance(hook, Hook):
        raise SettingError(f"Each hook must be an instance of a surefoot.Hook, not {hook!r}.")
    methods = [name for name in vars(Hook) if name.startswith("on_")]
    if all(getattr(getattr(hook, m), "__func__", None) is getattr(Hook, m) for m in methods):
        raise SettingError(
            f"The hook {type(hook).__name__} would never be called. Define one of: "
            f"{', '.join(methods)}."
        )
    return hook
