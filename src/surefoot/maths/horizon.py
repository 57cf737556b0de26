"""The discount factor that suits the length of a task's episodes."""

from typing import NamedTuple

MIN_GAMMA, MAX_GAMMA = 0.97, 0.995


class Horizon(NamedTuple):
    """The most steps that an episode is known to have had. 0 means that there is no such one."""

    truncated: int = 0  # of those that a time limit cut
    longest: int = 0  # of all, finished or not

    @property
    def gamma(self) -> float:
        """1 - 5 / T for a time limit T, as in TD-MPC2 (arXiv 2310.16828), within the bounds.

        Until a limit has been seen it is 1 - 1 / T for the longest episode, since such episodes end
        by what the agent does, and it has to foresee that.
        """
        steps_ahead = self.truncated / 5 if self.truncated else self.longest
        return min(max(1 - 1 / max(steps_ahead, 1), MIN_GAMMA), MAX_GAMMA)
