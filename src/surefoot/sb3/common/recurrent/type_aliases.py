"""The states that the methods of a recurrent `model.policy` take."""

from typing import Any, NamedTuple

__all__ = ["RNNStates"]


class RNNStates(NamedTuple):
    """The actor's (h, c) and the critic's. Each tensor has the shape (1, sequences, hidden)."""

    pi: tuple[Any, ...]
    vf: tuple[Any, ...]
