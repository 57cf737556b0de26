"""sb3-contrib's names for the three policies, to give to `MaskablePPO` as its `policy`."""

from typing import Any

from surefoot.core.errors import SettingError

__all__ = [
    "MaskableActorCriticCnnPolicy",
    "MaskableActorCriticPolicy",
    "MaskableMultiInputActorCriticPolicy",
]


class MaskableActorCriticPolicy:
    """Stands for "MlpPolicy". The network itself is `model.policy`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise SettingError(
            f"{type(self).__name__} only names a policy, and cannot be built. Give the class to "
            "MaskablePPO, and use model.policy."
        )


class MaskableActorCriticCnnPolicy(MaskableActorCriticPolicy):
    """Stands for "CnnPolicy"."""


class MaskableMultiInputActorCriticPolicy(MaskableActorCriticPolicy):
    """Stands for "MultiInputPolicy"."""
