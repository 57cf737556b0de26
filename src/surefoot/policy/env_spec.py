"""An environment as a flag or a file names it: an id, and wrappers such as "ClipReward(-1, 1)"."""

import ast
import json
import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from surefoot.core.errors import SettingError
from surefoot.core.plain_data import from_json, storable_copies, to_json
from surefoot.core.validators import KEYWORDS, Validator, whole

MAX_TEXT = 10_000
MAX_DEPTH = 50

# The "package:" of package:Wrapper, or the "arm.py:" of arm.py:Wrapper. A string literal is matched
# too, so that it is left alone.
_STRING = r"""(?P<quote>"{3}|'{3}|"|')(?:\\.|[^\\])*?(?:(?P=quote)|\\?\Z)"""
_OWNER = r"""(?P<comma>^|,)\s*+(?P<owner>(?![\[(])[^,'"]+?\.py|[^\W\d][\w.]*):(?=[^\W\d])"""
_PACKAGE = re.compile(f"{_STRING}|{_OWNER}", re.DOTALL)


class EnvName(NamedTuple):
    """What a policy was trained on: a name, and the keyword arguments that went with it."""

    id: str
    kwargs: dict[str, Any]  # those that a file can hold
    is_id: bool = True  # If not, `id` is the bare name of a class or a function.
    unstored: tuple[str, ...] = ()  # the names of the other keyword arguments

    def as_json(self) -> "EnvName | None":
        """With its tuples as lists, or None unless JSON can hold all its keyword arguments."""
        if not self.unstored and _is_json(self.kwargs):
            return self._replace(kwargs=json.loads(json.dumps(self.kwargs)))
        return None


def name_env(name: str, kwargs: Mapping[str, Any], *, is_id: bool) -> EnvName:
    """A record with copies of the keyword arguments that a file can hold."""
    stored = storable_copies(kwargs)
    return EnvName(name, stored, is_id, tuple(key for key in kwargs if key not in stored))


def env_entries(env: EnvName | None) -> dict[str, Any]:
    """A policy file's entries for its environment. `env_source` tells what `env` cannot."""
    simple = env.as_json() if env and env.is_id else None
    entries: dict[str, Any] = {"env": None}
    if simple:
        entries["env"] = {"id": simple.id, "kwargs": simple.kwargs}
    if env and (simple is None or simple.kwargs != env.kwargs):
        entries["env_source"] = {
            "name": env.id,
            "is_id": env.is_id,
            "kwargs": to_json(env.kwargs),
            "unstored": env.unstored,
        }
    return entries


def read_env_entries(header: Mapping[str, Any]) -> EnvName | None:
    """The environment that `env_entries` has described."""
    if source := header.get("env_source"):
        kwargs = KEYWORDS.convert(from_json(source["kwargs"]))
        unstored = tuple(map(str, source["unstored"]))
        return EnvName(str(source["name"]), kwargs, bool(source["is_id"]), unstored)
    env = header["env"]
    return EnvName(str(env["id"]), dict(env["kwargs"])) if env else None


def _is_json(value: object) -> bool:
    """Whether JSON gives the value back, tuples as lists. It would turn a key 1 into "1"."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)


def same_env(first: str, second: str) -> bool:
    """Whether two names mean one environment, as Arm, arm.py:Arm and robots.arm:Arm do."""
    first_owner, _, first_name = first.rpartition(":")
    second_owner, _, second_name = second.rpartition(":")
    modules = {_module_of(owner) for owner in (first_owner, second_owner) if owner}
    return first_name == second_name and len(modules) <= 1


def _module_of(owner: str) -> str:
    """Without its folder or package, since those depend on the working folder."""
    return PureWindowsPath(owner).stem if owner.endswith(".py") else owner.rpartition(".")[2]


class WrapperSpec(NamedTuple):
    """What goes around each environment: the wrappers, innermost first, then frame stacking."""

    wrappers: tuple[str, ...] = ()
    frame_stack: int = 1

    @property
    def imports(self) -> list[str]:
        """The wrappers that are not Gymnasium's, so that making them imports a module."""
        return [text for text in self.wrappers if parse(text).module]


NO_WRAPPERS = WrapperSpec()


class WrapperCall(NamedTuple):
    """A wrapper's name, and its arguments after the environment."""

    module: str  # a module's name, a .py file's path, or "" for a wrapper that is built in
    name: str
    arguments: list[Any]
    keywords: dict[str, Any]


def parse(text: str) -> WrapperCall:
    """Read one wrapper. Its arguments are literals, so nothing is evaluated."""
    (node,) = _expressions(text)
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    file, rest = _split_file(call.func)
    name = ast.unparse(rest)
    if not re.fullmatch(r"[^\W\d][\w.]*", name) or any(k.arg is None for k in call.keywords):
        raise ValueError
    try:
        keywords = {str(k.arg): ast.literal_eval(k.value) for k in call.keywords}
        arguments = [ast.literal_eval(argument) for argument in call.args]
    except ValueError:
        raise SettingError("Arguments must be Python literals, such as 4, True or 'a'.") from None
    module, _, name = re.sub(r"^gym(nasium)?\.wrappers\.(?=\w+$)", "", name).rpartition(".")
    return WrapperCall(file or module, name, arguments, keywords)


def _as_python(match: re.Match[str]) -> str:
    """package:Name becomes package.Name, and arm.py:Name becomes 'arm.py'.Name."""
    if not (owner := match["owner"]):
        return match[0]
    return f"{match['comma']}{repr(owner) if owner.endswith('.py') else owner}."


def _split_file(node: ast.expr) -> tuple[str, ast.expr]:
    """The file of a wrapper that `_as_python` has rewritten, or "", and the wrapper without it."""
    match node:
        case ast.Call(func, arguments, keywords):
            file, rest = _split_file(func)
            return file, ast.Call(rest, arguments, keywords)
        case ast.Attribute(ast.Constant(str(file)), name) if file.endswith(".py"):
            return file, ast.Name(name)
    return "", node


def _as_text(node: ast.expr) -> str:
    file, rest = _split_file(node)
    return f"{file}:{ast.unparse(rest)}" if file else ast.unparse(node)


def _expressions(text: str) -> list[ast.expr]:
    if len(text) > MAX_TEXT:
        raise SettingError(f"The limit is {MAX_TEXT:,} characters.")
    dotted = _PACKAGE.sub(_as_python, text.strip())
    try:
        node = ast.parse(dotted, mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError from None
    _check_depth(node)
    return list(node.elts) if isinstance(node, ast.Tuple | ast.List) else [node]


def _check_depth(node: ast.AST) -> None:
    """`ast.unparse` and `ast.literal_eval` are recursive."""
    level = [node]
    for _ in range(MAX_DEPTH):
        level = [child for parent in level for child in ast.iter_child_nodes(parent)]
    if level:
        raise SettingError(f"They are nested over {MAX_DEPTH} deep.")


def _named(wrapper: Any) -> str:
    if isinstance(wrapper, str):
        return wrapper
    if (
        not isinstance(wrapper, type)
        or wrapper.__module__ == "__main__"
        or "." in wrapper.__qualname__
    ):
        raise SettingError("For a wrapper that cannot be imported, give a factory that applies it.")
    ours = wrapper.__module__.startswith("gymnasium.wrappers.")
    return wrapper.__name__ if ours else f"{wrapper.__module__}.{wrapper.__name__}"


def _to_wrappers(value: Any) -> tuple[str, ...]:
    if value is None or (isinstance(value, str) and value.strip().lower() in ("", "none")):
        return ()
    listed = value if isinstance(value, list | tuple) else [value]
    texts = tuple(_as_text(node) for one in listed for node in _expressions(_named(one)))
    for text in texts:
        parse(text)
    return texts


WRAPPERS = Validator('wrappers such as "TimeAwareObservation, ClipReward(-1, 1)"', _to_wrappers)
FRAME_STACK = whole(1, 1_000)
