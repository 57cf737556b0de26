"""sb3-contrib's names for the three policies, to give to `RecurrentPPO` as its `policy`."""

from typing import Any

from surefoot.core.errors import SettingError

__all__ = [
    "RecurrentActorCriticCnnPolicy",
    "RecurrentActorCriticPolicy",
    "RecurrentMultiInputActorCriticPolicy",
]


class RecurrentActorCriticPolicy:
    """Stands for "MlpLstmPolicy". The network itself is `model.policy`."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise SettingError(
            f"{type(self).__name__} only names a policy, and cannot be built. Give the class to "
            "RecurrentPPO, and use model.policy."
        )


class RecurrentActorCriticCnnPolicy(RecurrentActorCriticPolicy):
    """Stands for "CnnLstmPolicy"."""


class RecurrentMultiInputActorCriticPolicy(RecurrentActorCriticPolicy):
    """Stands for "MultiInputLstmPolicy"."""
