"""Counting the calls that would make the host wait for a GPU."""

import torch
from torch.overrides import TorchFunctionMode

NAMES = (
    "item tolist numpy cpu nonzero argwhere unique masked_select equal allclose is_nonzero "
    "__array__ __bool__ __int__ __float__ __index__ __contains__"
)


class Reads(TorchFunctionMode):
    """Notes `when()` at each call that needs a tensor's values on the host."""

    def __init__(self, when=lambda: None):
        super().__init__()
        self.when, self.at = when, []

    @property
    def count(self):
        return len(self.at)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            is_read = any(getattr(index, "dtype", None) == torch.bool for index in indices)
        else:
            is_read = name in NAMES.split() or (name == "where" and len(args) == 1)
        if is_read:
            self.at.append(self.when())
        return function(*args, **kwargs or {})
