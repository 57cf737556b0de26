"""`train`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from surefoot.algorithms import PPO, Algorithm
from surefoot.api.policies import ScenariosLike, load, wrapping_over
from surefoot.api.running import Run, run_training
from surefoot.api.user_hooks import HooksLike, read_hooks
from surefoot.config.opponents import SelfPlay, read_opponents
from surefoot.config.plan import as_network, make_plan
from surefoot.config.run import RunSettings
from surefoot.core import settings
from surefoot.core.errors import SettingError
from surefoot.core.files import PathLike, as_path
from surefoot.core.settings import NOT_GIVEN, storable_values
from surefoot.core.validators import SWITCH
from surefoot.engines.networks import Network
from surefoot.envs.factory import EnvLike, is_vector
from surefoot.envs.scenario_files import read_scenarios
from surefoot.policy.file import PolicyFile
from surefoot.policy.policy import Policy, state_of
from surefoot.policy.state import PolicyState
from surefoot.training import run_folder
from surefoot.training.checkpoints import TrainState, origin_of
from surefoot.training.progress import Progress
from surefoot.workers.players import PlayerLike, read_player


def train(
    env: EnvLike,
    algorithm: Algorithm | None = None,
    *,
    steps: int | float | str | None = NOT_GIVEN,
    seed: int | None = NOT_GIVEN,
    out: PathLike | None = None,
    overwrite: bool = False,
    preset: str | None = NOT_GIVEN,
    n_envs: int | None = NOT_GIVEN,
    workers: int | str | None = NOT_GIVEN,
    env_kwargs: Mapping[str, Any] | None = NOT_GIVEN,
    wrappers: str | Sequence[str | type] | None = NOT_GIVEN,
    frame_stack: int | None = NOT_GIVEN,
    compile_env: bool | None = NOT_GIVEN,
    action_masks: bool | None = NOT_GIVEN,
    groups: Mapping[str, Sequence[str]] | str | None = NOT_GIVEN,
    central_critic: bool | None = NOT_GIVEN,
    opponents: SelfPlay | PlayerLike | Sequence[PlayerLike] | None = NOT_GIVEN,
    network: Any = None,
    start_from: Policy | PathLike | None = None,
    engine: str | None = NOT_GIVEN,
    device: str | None = NOT_GIVEN,
    eval_env: EnvLike | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = NOT_GIVEN,
    eval_scenarios: ScenariosLike | None = None,
    baseline: PlayerLike | None = None,
    eval_every: int | None = NOT_GIVEN,
    eval_episodes: int | None = NOT_GIVEN,
    eval_max_steps: int | str | None = NOT_GIVEN,
    deterministic: bool | str | None = NOT_GIVEN,
    info_keys: str | Sequence[str] | None = NOT_GIVEN,
    limits: Mapping[str, float] | str | None = NOT_GIVEN,
    best_by: str | None = NOT_GIVEN,
    norm_obs: bool | None = NOT_GIVEN,
    norm_reward: bool | None = NOT_GIVEN,
    clip_reward: float | str | None = NOT_GIVEN,
    rescale_actions: bool | None = NOT_GIVEN,
    step_timeout: float | str | None = NOT_GIVEN,
    worker_restarts: int | str | None = NOT_GIVEN,
    replay: bool | None = NOT_GIVEN,
    ray: str | None = None,
    hooks: HooksLike = (),
    verbose: bool = True,
) -> Run:
    """Train a policy on `env`: an id, a factory, an environment or a vector environment.

    `algorithm` is `PPO()` unless given. `network` is an `MLP`, a `CNN`, `Entities`, `Modules` or
    one module as the trunk; without it, the observations decide. `start_from` is a policy or its
    file, to begin with. Each evaluation plays any `eval_scenarios`, and `baseline` is a function or
    a policy to draw beside it, both as in `evaluate`. The run is saved in `out`, if given.

    A setting that is left out takes the preset's value: `surefoot train --help` describes each.
    None turns a setting off, as in `step_timeout=None`. For one that cannot be off, such as `seed`,
    None is the same as leaving it out.
    """
    given = settings.passed(RunSettings, locals())
    rivals = read_opponents(given.pop("opponents", "auto"), load)
    user_hooks = read_hooks(hooks)
    overwrite = SWITCH.read("overwrite", overwrite)
    folder = None if out is None else as_path("out", out)
    if folder and not overwrite:
        run_folder.check_free(folder)
    start, files = None, {}
    if start_from is not None:
        if not isinstance(start_from, Policy):
            files["start_from"] = as_path("start_from", start_from)
            start_from = load(files["start_from"], network=network)
        start = state_of(start_from)
        given = _settings_to_start_from(start, env, given, as_network(network))
    algorithm = PPO() if algorithm is None else algorithm
    rows = () if eval_scenarios is None else read_scenarios(eval_scenarios, "eval_scenarios")
    if isinstance(eval_scenarios, str | os.PathLike):
        files["eval_scenarios"] = as_path("eval_scenarios", eval_scenarios)
    other = None if baseline is None else read_player("baseline", baseline, load)
    plan = make_plan(
        env,
        eval_env,
        given,
        algorithm,
        network,
        start,
        scenarios=rows,
        baseline=other,
        opponents=rivals,
    )

    state = TrainState(PolicyFile(plan.policy), Progress(), {}, origin_of(plan, eval_env, files))
    with ExitStack() as stack:

        def claim() -> None:
            if folder:
                stack.enter_context(run_folder.locked(folder))
                if overwrite:
                    run_folder.clear(folder)
                run_folder.check_free(folder)

        return run_training(plan, state, folder, user_hooks, verbose, ray, claim)


def _settings_to_start_from(
    start: PolicyState, env: EnvLike, given: dict[str, Any], asked: Network
) -> dict[str, Any]:
    """The settings, with those that a trained policy decides. Others for them are refused."""
    network = start.architecture.network
    fixed = {"rescale_actions": start.actions.rescale}
    if start.observations.continuous.any():
        fixed["norm_obs"] = start.normaliser is not None
    own = fixed | {"network": network._name} | storable_values(network)
    del own["critic_only"], own["symmetry"]  # The plan checks these against the environment.
    if own.get("max_rows"):  # No weight depends on it.
        del own["max_rows"]
    wanted = settings.given(RunSettings(**given)) | settings.given(asked)
    if type(asked) is not Network:
        wanted["network"] = asked._name
    for name, value in own.items():
        if wanted.get(name, value) != value:
            raise SettingError(
                f"The policy to start from has {name}={value}, which cannot change to "
                f"{wanted[name]}. Remove that setting."
            )
    if is_vector(env) or start.team:
        return given | fixed
    wrapping = wrapping_over(start.wrapping, given.get("wrappers"), given.get("frame_stack"))
    return given | fixed | {"wrappers": wrapping.wrappers, "frame_stack": wrapping.frame_stack}
