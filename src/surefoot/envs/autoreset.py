"""How a vector environment starts its next episodes."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError
from surefoot.envs.factory import unwrapped
from surefoot.spaces import ObservationLayout, Observations

# By chance, an episode may end where the next one starts. So many in a row are no chance.
_SUSPECT_EPISODES = 20


def autoreset_mode(env: Any) -> AutoresetMode:
    """The mode that a vector environment has, or next-step if it names none.

    Its attribute comes before its metadata, because in Gymnasium up to 1.3, and in ALE, several
    vector environments share one metadata dict, and the newest overwrites the others' mode.
    """
    inner, metadata = unwrapped(env), getattr(env, "metadata", {})
    declared = metadata.get("autoreset_mode")
    wrapper_has_its_own = declared != getattr(inner, "metadata", {}).get("autoreset_mode")
    attribute = getattr(inner, "autoreset_mode", None)
    if isinstance(attribute, AutoresetMode) and not (declared and wrapper_has_its_own):
        return attribute
    return AutoresetMode(declared or AutoresetMode.NEXT_STEP)


class FinalObservationCheck:
    """Refuses final observations that the reset has overwritten.

    In same-step mode, Gymnasium resets before it copies the final observation. If an environment
    reuses one array, a truncated episode would then be valued by the next one's first state.
    """

    def __init__(self, env: Any, layout: ObservationLayout) -> None:
        is_gymnasiums = isinstance(unwrapped(env), SyncVectorEnv | AsyncVectorEnv)
        self.in_doubt = is_gymnasiums and autoreset_mode(env) == AutoresetMode.SAME_STEP
        self._layout, self._size = layout, int(env.num_envs)
        self._suspects = 0
        self._previous: Observations | None = None

    def observe(self, observations: Any, truncated: Array, finals: Observations) -> None:
        """While `in_doubt`, take each step's batch, whom it truncated, and their final rows."""
        present = self._layout.empty(self._size)
        self._layout.writer(present)(slice(None), observations)
        if len(truncated):
            self.in_doubt = bool(_same_rows(finals, present.rows(truncated)).all())
            if self._previous is not None:
                self._suspects += (~_same_rows(finals, self._previous.rows(truncated))).sum()
        self._previous = present
        if self.in_doubt and self._suspects >= _SUSPECT_EPISODES:
            raise EnvError(
                "Each final observation of the vector environment is the next episode's first. In "
                "same-step mode, that happens if an environment reuses one array. Return a copy "
                "from its step, or leave autoreset_mode at its default."
            )


def _same_rows(one: Observations, other: Observations) -> Array:
    same: Array = (one.numbers == other.numbers).all(1) & (one.pixels == other.pixels).all(1)
    return same
