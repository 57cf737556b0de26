"""Declaring a setting once: flags, help, TOML keys and the reference page all come from here."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Self, dataclass_transform

from surefoot.core.errors import SettingError, suggestion
from surefoot.core.validators import Validator


class Default(Enum):
    """Stands in for a setting's value. None cannot, since it turns a setting off."""

    FROM_PRESET = "from the preset"  # Each preset has its own value, which `resolve` puts in.
    NOT_GIVEN = "not given"  # The caller of a function has left it out.

    def __repr__(self) -> str:
        return f"<{self.value}>"


FROM_PRESET = Default.FROM_PRESET
NOT_GIVEN: Any = Default.NOT_GIVEN


@dataclass(frozen=True)
class Declaration:
    """All that is known of one setting."""

    default: Any
    validator: Validator[Any]
    help: str
    fixed: bool = False  # A checkpoint is built on it, so a resume cannot change it.
    resume_help: str = ""  # If there is one, `surefoot resume` has a flag that changes it.
    storable: bool = True  # A file can hold it.
    affects_result: bool = True  # If not, runs that differ in it count as the same run.
    off_flag: str = ""  # for a switch: another name for --no-NAME
    objectives: tuple[str, ...] = ()  # those of PPO that use it, unless all do


def setting(*, default: Any, validator: Validator[Any], help: str, **facts: Any) -> Any:
    """Declare a field of a `Settings` class. `facts` are the other fields of `Declaration`."""
    metadata = {"declaration": Declaration(default, validator, help, **facts)}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(setting,))
class Settings:
    """Frozen, validated values that remember which of them were given, so those beat a preset."""

    _given: frozenset[str]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, repr=False)(cls)

    def __new__(cls, *positional: object, **given: object) -> Self:
        known = declarations(cls)
        if positional:
            raise SettingError(f"{cls.__name__} takes its settings by name: {', '.join(known)}.")
        if unknown := given.keys() - known.keys():
            name = min(unknown)
            raise SettingError(f"{cls.__name__} has no setting {name!r}. {suggestion(name, known)}")
        instance = super().__new__(cls)
        names = frozenset(name for name, value in given.items() if value is not FROM_PRESET)
        object.__setattr__(instance, "_given", names)
        return instance

    def __post_init__(self) -> None:
        for name, declared in declarations(type(self)).items():
            value = getattr(self, name)
            if value is not FROM_PRESET or declared.default is not FROM_PRESET:
                object.__setattr__(self, name, declared.validator.read(name, value))

    def __repr__(self) -> str:
        """Only what was given, since the rest depends on the preset and the environment."""
        arguments = ", ".join(f"{name}={value!r}" for name, value in given(self).items())
        return f"{type(self).__name__}({arguments})"


def declarations(cls: type[Any]) -> dict[str, Declaration]:
    """Every setting of a `Settings` class, in the order declared."""
    return {field.name: field.metadata["declaration"] for field in dataclasses.fields(cls)}


def inherited(parent: type[Settings], name: str, *, default: Any) -> Any:
    """Declare a parent's setting again, with another default."""
    return setting(**vars(declarations(parent)[name]) | {"default": default})


def values(settings: Settings) -> dict[str, Any]:
    """Every setting's value."""
    return {name: getattr(settings, name) for name in declarations(type(settings))}


def storable_values(settings: Settings) -> dict[str, Any]:
    """The values that a file can hold."""
    declared = declarations(type(settings))
    return {name: value for name, value in values(settings).items() if declared[name].storable}


def given(settings: Settings) -> dict[str, Any]:
    """The values that were passed to the constructor."""
    return {name: value for name, value in values(settings).items() if name in settings._given}


def belonging_to(cls: type[Settings], mixed: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `mixed` that `cls` declares."""
    known = declarations(cls)
    return {name: value for name, value in mixed.items() if name in known}


def passed(cls: type[Settings], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `cls` that a caller gave. None counts only for one that can be off."""
    declared = declarations(cls)
    return {
        name: value
        for name, value in belonging_to(cls, arguments).items()
        if value is not NOT_GIVEN and (value is not None or declared[name].validator.accepts(None))
    }


def without_none(**arguments: Any) -> dict[str, Any]:
    """The arguments that are not None, such as the flags that were typed."""
    return {name: value for name, value in arguments.items() if value is not None}
