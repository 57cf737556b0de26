"""The audit: after each compiled rollout, some of its steps are repeated in the Python form.

Compiled code takes a copy from its state before the rollout to the step. There, both forms take
that step and must agree. The copy is then put back, so the audit changes nothing in the run.
"""

import time
from functools import partial
from typing import Any

import numpy as np

from surefoot.core.errors import EnvError
from surefoot.envs.compiled import comparison
from surefoot.envs.compiled.comparison import Comparison, Difference
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.rollout import heartbeat
from surefoot.rollout.audit_sample import AuditSample
from surefoot.rollout.compiled_kernel import repeat_steps
from surefoot.rollout.compiled_rollout import CompiledRollout

# The most that it takes of a run's time. A slow Python form gets a smaller sample.
TRAINING_SHARE = 0.015
EVALUATION_SHARE = 0.003
TWIN_FACTOR = 0.1  # A twin gets less, since tests have compared it with its task.
HEAD_START = 1.5  # seconds that count as run already, at the start and as a loan after a call
OVERDRAFT = 0.005  # seconds that a rollout's audit may borrow, once it has begun

# MuJoCo is slow to take to a step. So a user's simulation is audited in fewer and longer turns, and
# a twin's only in each copy's first steps of a rollout.
SIMULATOR_OVERDRAFT = 0.05
TWIN_REACH = 8


class AuditError(EnvError):
    """The compiled form of an environment has differed from its Python form."""


class Audit:
    """Of some copies. It takes at most `share` of the run's time."""

    def __init__(self, copies: EnvCopies, share: float) -> None:
        self._copies = copies
        self._share = share * TWIN_FACTOR if copies.is_twin else share
        self._sample = AuditSample(is_twin=copies.is_twin)
        is_users_simulation = copies.simulators and not copies.is_twin
        self._overdraft = SIMULATOR_OVERDRAFT if is_users_simulation else OVERDRAFT
        self._began = time.perf_counter()
        self._began_on_cpu = time.process_time()
        self._seconds = 0.0  # of CPU time, that it has taken
        self._follows_call = False

    def note_call(self) -> None:
        """A hook has changed the environments, so other branches may run from now on."""
        self._sample.start_anew()
        self._follows_call = True

    def check(self, rollout: CompiledRollout) -> None:
        """Raise `AuditError` if a sampled step differs in Python."""
        head_start = 2 * HEAD_START if self._follows_call else HEAD_START
        allowed = self._share * (head_start + self._run_seconds()) - self._seconds
        if allowed <= 0:
            return
        self._follows_call = False
        began = time.thread_time()
        with np.errstate(all="ignore"):
            self._repeat_sample(rollout, deadline=began + allowed + self._overdraft)
        self._seconds += time.thread_time() - began

    def _run_seconds(self) -> float:
        """The run's time so far, without what a busy machine has given to other programs."""
        return min(time.perf_counter() - self._began, time.process_time() - self._began_on_cpu)

    def _repeat_sample(self, rollout: CompiledRollout, deadline: float) -> None:
        copies, taken = self._copies, rollout.taken
        ends = np.cumsum(taken)  # of each copy's rows in the buffer
        candidates = None
        if copies.simulators and copies.is_twin:
            steps = np.arange(ends[-1]) - np.repeat(ends - taken, taken)
            candidates = np.flatnonzero(steps < TWIN_REACH)
        both_forms = Comparison(copies, rollout.actions, partial(self._usual_size, rollout))
        after_rollout: dict[int, bytes] = {}
        position = None  # the copy and the step that follow the latest audited one
        try:
            for row in self._sample.rows(rollout.buffer, candidates):
                copy = int(ends.searchsorted(row, side="right"))
                step = row - int(ends[copy] - taken[copy])
                if copy not in after_rollout:
                    after_rollout[copy] = copies.state_of(copy)
                try:
                    if position != (copy, step):
                        self._go_to(rollout, both_forms, copy, step)
                    self._take_step(rollout, both_forms, copy, step)
                except Difference as difference:
                    raise self._error(rollout, copy, step, difference) from None
                position = copy, step + 1
                heartbeat.beat()
                if time.thread_time() > deadline:
                    break
        finally:
            for copy, state in after_rollout.items():
                copies.load(copy, state)

    def _go_to(
        self, rollout: CompiledRollout, both_forms: Comparison, copy: int, step: int
    ) -> None:
        """Put a copy into the state that it had before this step of the rollout."""
        copies, actions = self._copies, rollout.actions
        copies.load(copy, rollout.before.of(copy))
        if not rollout.was_in_episode[copy]:
            if step == 0:
                both_forms.reset(copy)
            else:
                copies.reset(copy)
        first = rollout.first_rows[copy]
        mask = np.ones(actions.mask_size if actions.masked else 0, bool)
        earlier = rollout.env_actions[first : first + step]
        repeat_steps(copies.entry.address, copies.address(copy), earlier, mask)

    def _take_step(
        self, rollout: CompiledRollout, both_forms: Comparison, copy: int, step: int
    ) -> None:
        row, actions = rollout.first_rows[copy] + step, rollout.actions
        if actions.masked and actions.mask_key is None:
            both_forms.mask(copy)
        has_ended = both_forms.step(copy, actions.reader(rollout.env_actions[row : row + 1])(0))
        if has_ended and rollout.resets_after_ends:
            both_forms.reset(copy)

    def _usual_size(self, rollout: CompiledRollout, name: str) -> Any:
        if name == comparison.REWARD or name.startswith(comparison.INFO):  # Most are its terms.
            values = rollout.buffer.rewards
        elif name.startswith(comparison.OBSERVATION):
            values = rollout.newest_frames(name.removeprefix(comparison.OBSERVATION))
        elif "." in name.removeprefix(comparison.FIELD):
            return 1.0  # MuJoCo's solver has its tolerances for numbers of about this size.
        else:
            field = name.removeprefix(comparison.FIELD)
            before = rollout.before.records.view(self._copies.entry.layout.state_dtype)[:, 0]
            values = np.concatenate([before[field], self._copies.records[field]])
        return np.abs(np.nan_to_num(values, posinf=0.0, neginf=0.0)).mean(axis=0)

    def _error(
        self, rollout: CompiledRollout, copy: int, step: int, difference: Difference
    ) -> AuditError:
        where = f"{rollout.name_of(copy)}, step {rollout.earlier_steps[copy] + step + 1}"
        return AuditError(
            f"{where}: {difference}\nSo the compiled form is another task, and earlier steps may "
            "have differed too. One cause is a global or a class's attribute that has changed "
            "since the run began. To train or resume on the Python form, set compile_env=False "
            "(--no-compile-env)."
        )
