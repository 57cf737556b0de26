"""A callback's `locals`, with the entries that cost time computed only when they are read."""

from typing import Any

import numpy as np

from surefoot.core.errors import require
from surefoot.sb3.rollout import RolloutSteps

_TENSORS = ("values", "log_probs", "obs_tensor")


class CallbackLocals(dict[str, Any]):
    """As in SB3, the tensors are of the latest step. At a rollout's end, `values` is the next."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self.rollout: RolloutSteps | None = None  # None until the first step

    def __missing__(self, name: str) -> Any:
        if name == "rollout_buffer":
            return self._model.rollout_buffer
        if name not in _TENSORS or self.rollout is None:
            raise KeyError(name)
        t = self["n_steps"]
        if name == "values":
            return self._tensor(self.rollout.values(t + self.rollout.is_complete)[:, None])
        if name == "log_probs":
            return self._tensor(self.rollout.log_probs(t))
        seen, space = self.rollout.observations(t), self._model.observation_space
        if isinstance(seen, dict):
            return {key: self._tensor(seen[key].astype(space[key].dtype)) for key in seen}
        return self._tensor(seen.astype(space.dtype))

    def __contains__(self, name: object) -> bool:
        is_computed = name == "rollout_buffer" or (name in _TENSORS and self.rollout is not None)
        return is_computed or super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _tensor(self, array: Any) -> Any:
        torch = require("torch", extra="torch", purpose="A tensor in a callback's locals")
        return torch.tensor(np.ascontiguousarray(array), device=self._model.device)
