"""The bound step calls machine code that checks no types, so it must get the right version."""

import numba
import numpy as np

from surefoot.policy import acting, actor


def test_a_bound_step_runs_the_code_for_its_own_arrays(monkeypatch):
    monkeypatch.setattr(acting, "act", numba.njit(lambda rows, first, last: rows[first:last].sum()))
    wide = actor._bind_act(acting.act, np.arange(4.0))
    narrow = actor._bind_act(acting.act, np.arange(4, dtype=np.float32))
    assert (wide(1, 4), narrow(1, 4)) == (6, 6)
