"""The `opponents` of a run: self-play, fixed players, or none for a team."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from surefoot.core.errors import SettingError
from surefoot.core.files import PathLike
from surefoot.policy.policy import Policy
from surefoot.policy.state import Rival
from surefoot.rollout.matches import RANDOM
from surefoot.workers.players import Player, PlayerLike, read_player

SELF, NONE, AUTO = "self", "none", "auto"


@dataclass(frozen=True)
class SelfPlay:
    """Train against the present policy, and a pool of its past selves.

    `anchors` join that pool, and each evaluation reports the games against them. Each is a function
    of the observation, "file.py:function", a `Policy` or its path.
    """

    anchors: Sequence[PlayerLike] = ()


class Opponents(NamedTuple):
    """An `opponents` argument, with its players read."""

    is_self_play: bool = False
    anchors: Sequence[Player] = ()

    @property
    def text(self) -> str:
        """As the setting holds it, and as a flag gives it."""
        return ",".join([SELF] * self.is_self_play + [own.name for own in self.anchors]) or NONE

    def rivals(self) -> dict[str, Rival]:
        """The anchors, each under a name of its own."""
        rivals: dict[str, Rival] = {}
        for anchor in self.anchors:
            name, number = anchor.name, 1
            while name in rivals or name == RANDOM:
                number += 1
                name = f"{anchor.name} {number}"
            rivals[name] = anchor.rival
        return rivals


def read_opponents(given: Any, load: Callable[[PathLike], Policy]) -> Opponents | None:
    """None if the environment is to decide. Text lists the players, with "self" for self-play."""
    if isinstance(given, SelfPlay):
        anchors = _listed(given.anchors)
    else:
        anchors = [] if given is None else _listed(given)
    words = [one.lower() if isinstance(one, str) else "" for one in anchors]
    if words == [AUTO]:
        return None
    if given is SelfPlay:
        raise SettingError("opponents needs an instance: write SelfPlay().")
    named = (one for one, word in zip(anchors, words, strict=True) if word not in (SELF, NONE))
    players = [read_player("opponent", one, load) for one in named]
    if classes := [player.name for player in players if isinstance(player.acts, type)]:
        raise SettingError(
            f"The opponent {classes[0]} is a class, and a checkpoint cannot hold what its "
            "instances remember. Give a function of the observation."
        )
    return Opponents(isinstance(given, SelfPlay) or SELF in words, players)


def _listed(given: Any) -> list[Any]:
    if isinstance(given, str) and not os.path.exists(given):  # noqa: PTH110
        return [word.strip() for word in given.split(",") if word.strip()]
    is_list = isinstance(given, Iterable) and not isinstance(given, str | Player)
    return list(given) if is_list else [given]
