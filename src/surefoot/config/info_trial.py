"""Refusing a wildcard or a limit that matches nothing in the infos, before the run starts."""

from contextlib import ExitStack
from dataclasses import replace

from surefoot.config.run import RunSettings
from surefoot.core.errors import SettingError
from surefoot.envs.factory import EnvFactory
from surefoot.envs.infos import WILDCARD, absent_keys
from surefoot.envs.probe import EnvInfo
from surefoot.policy.state import PolicyState
from surefoot.policy.team_actor import make_actor
from surefoot.rollout.collector import Episodes
from surefoot.rollout.evaluation import DEFAULT_CAP, Evaluator

# The trial ends with the episode that reaches either of these.
TRIAL_EPISODES, TRIAL_STEPS = 10, 2_000

_MOST_NAMES_SHOWN = 40

HOW_TO_GIVE_A_COST = (
    "Correct the name, or put that number in every step's info, as 0 where there is no cost. In a "
    "CompiledEnv, it is an annotated field."
)


def check_info_keys(
    factory: EnvFactory, env_info: EnvInfo, run: RunSettings, policy: PolicyState
) -> None:
    """Play a trial copy until each has matched. That takes one step, unless a number comes late.

    A ready environment may be a real machine, and not every `VecEnv` can start an episode. They
    get no trial, and the run's `Notices` tell of a key that has not appeared.
    """
    if WILDCARD in (run.criterion.info_key or ""):
        raise SettingError(f"best_by needs one number's name, and {run.best_by!r} has a wildcard.")
    absent = [key for key in run.info_keys if WILDCARD in key]
    if not (absent or run.limits) or factory.is_instance or env_info.is_vec_env:
        return
    factory, actor = replace(factory, info_keys=(WILDCARD, *run.limits)), make_actor(policy)
    cap = max(env_info.time_limit or 0, DEFAULT_CAP)
    trials = [Episodes([0], deterministic=False, max_steps=1)]
    trials += [Episodes([seed], False, cap) for seed in range(TRIAL_EPISODES)]
    names: set[str] = set()
    steps = 0
    with factory.code.own_imports(), ExitStack() as stack, actor.repeatable():
        collector = Evaluator(factory, [factory.open(stack, quiet=True)]).collector
        for trial in trials:
            for buffer in collector.collect_episodes(actor, trial):
                names.update(buffer.infos)
                steps += len(buffer)
                absent = absent_keys(absent, names)
                if not absent and names.issuperset(run.limits):
                    return
            if steps >= TRIAL_STEPS:
                break
    shown = ", ".join(sorted(names)[:_MOST_NAMES_SHOWN]) or "none"
    more = " and more" if len(names) > _MOST_NAMES_SHOWN else ""
    found = (
        f"which matched nothing in a trial of {steps:,} steps. The numbers that {factory.label} "
        f"gave are: {shown}{more}."
    )
    if unseen := [name for name in run.limits if name not in names]:
        raise SettingError(f"limits has {unseen[0]!r}, {found} {HOW_TO_GIVE_A_COST}")
    raise SettingError(
        f"info_keys has {absent[0]!r}, {found} Correct it, or if the numbers are that rare, name "
        "them or their dict in full."
    )
