"""Which of Gymnasium's tasks have a twin, and whether an environment is really that task."""

import ast
import hashlib
import importlib
import inspect
import sys
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from surefoot.envs.compiled.twins.base import NotCompiled, Twin
from surefoot.envs.masks import METHOD as MASK_METHOD

# Each twin has the name of Gymnasium's class, less "Env". Here is the module of that class, in
# gymnasium.envs, with the digest of the source that the twin was written for: Gymnasium 1.4's.
# Change a digest only once the tests show that the twin agrees with the new source.
_DIGESTS = {
    "classic_control.acrobot": "548dd8c47c98",
    "classic_control.cartpole": "4aa457d4755b",
    "classic_control.continuous_mountain_car": "b71e85faae35",
    "classic_control.mountain_car": "46bc41c43273",
    "classic_control.pendulum": "2a516660fa11",
    "mujoco.ant_v5": "0577c6786758",
    "mujoco.half_cheetah_v5": "b1296372f267",
    "mujoco.hopper_v5": "a28da5f51c70",
    "mujoco.humanoid_v5": "c25f6dd904f8",
    "mujoco.humanoidstandup_v5": "9f364bd18ec2",
    "mujoco.inverted_double_pendulum_v5": "e6406bda00ec",
    "mujoco.inverted_pendulum_v5": "11f354ab6645",
    "mujoco.pusher_v5": "ee5bebfa4db3",
    "mujoco.reacher_v5": "4ef5760f8bf0",
    "mujoco.swimmer_v5": "14381f6cc4a1",
    "mujoco.walker2d_v5": "1b3a4f394262",
    "mujoco.mujoco_env": "8531167292f4",
}
_MUJOCO_BASE = "mujoco.mujoco_env"
_HARMLESS = ("__init__", "__dict__", "__weakref__")
_TWIN_MODULES = {"classic_control": "classic", "mujoco": "mujoco_tasks"}


class _Source(NamedTuple):
    digest: str
    functions: list[str]
    methods: list[str]


def has_twin(env: Any) -> bool:
    """Whether an unwrapped environment's class, or a base of it, has a twin."""
    return any(map(_is_task, type(env).__mro__))


def twin_of(env: Any) -> Twin:
    """The twin of an unwrapped environment, or else `NotCompiled`."""
    if not (task := next(filter(_is_task, type(env).__mro__), None)):
        raise NotCompiled("it has no twin")
    if name := overridden_in(type(env), task):
        raise NotCompiled(f"it is a subclass of Gymnasium's with its own {name}")
    owners = [owner for owner in task.__mro__ if _module_key(owner) in _DIGESTS]
    _refuse_other_code(env, [sys.modules[owner.__module__] for owner in owners])
    family = _TWIN_MODULES[_module_key(task).partition(".")[0]]
    twins = importlib.import_module(f"{__package__}.{family}")
    twin_class: type[Twin] = getattr(twins, task.__name__.removesuffix("Env").replace("_", ""))
    try:
        return twin_class(env)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise NotCompiled(f"its twin cannot take one of its values ({error})") from error


def overridden_in(cls: type, base: type) -> str | None:
    """Code of a subclass that might run in a step or a reset. New methods run only if called."""
    for owner in (owner for owner in cls.__mro__ if owner not in base.__mro__):
        for name, value in vars(owner).items():
            is_code = callable(value) or hasattr(type(value), "__get__")
            is_method = isinstance(value, FunctionType | staticmethod | classmethod)
            is_new = not (hasattr(base, name) or name.startswith("__") or name == MASK_METHOD)
            if is_code and not (is_method and is_new) and name not in _HARMLESS:
                return name
    return None


def _module_key(cls: type) -> str:
    return cls.__module__.removeprefix("gymnasium.envs.")


def _is_task(cls: type) -> bool:
    return _module_key(cls) in _DIGESTS.keys() - {_MUJOCO_BASE} and "Vector" not in cls.__name__


def _refuse_other_code(env: Any, modules: list[ModuleType]) -> None:
    """A short trial could miss a changed rule, such as when an episode ends. This does not."""
    files = {module.__file__ for module in modules}
    for module in modules:
        source = _read_source(module)
        if source.digest != _DIGESTS[module.__name__.removeprefix("gymnasium.envs.")]:
            raise NotCompiled("its code is not that of Gymnasium 1.4, which its twin follows")
        for owner, names in ((module, source.functions), (env, source.methods)):
            for name in (name for name in names if name not in _HARMLESS):
                found = inspect.getattr_static(owner, name, None)
                code = getattr(getattr(found, "fget", found), "__code__", None)
                if code is None or code.co_name != name or code.co_filename not in files:
                    raise NotCompiled(f"its {name} has been replaced")


@cache
def _read_source(module: ModuleType) -> _Source:
    try:
        text = inspect.getsource(module)
    except OSError as error:
        raise NotCompiled("Gymnasium's source cannot be read") from error
    tree = ast.parse(text)
    members = [member for cls in tree.body if isinstance(cls, ast.ClassDef) for member in cls.body]
    return _Source(
        _digest_without_docstrings(text, tree),
        [node.name for node in tree.body if isinstance(node, ast.FunctionDef)],
        [node.name for node in members if isinstance(node, ast.FunctionDef)],
    )


def _digest_without_docstrings(text: str, tree: ast.AST) -> str:
    """The digest is of the text, because the tree differs between versions of Python."""
    lines = text.split("\n")
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Constant(str()), lineno=first, end_lineno=int(last)):
                lines[first - 1 : last] = [""] * (last - first + 1)
    return hashlib.sha256("\n".join(filter(None, lines)).encode()).hexdigest()[:12]
