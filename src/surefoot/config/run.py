"""A run's settings, and how the user's, the preset's and the defaults become one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from surefoot.algorithms import PPO, TRPO, Algorithm
from surefoot.algorithms.base import OffPolicy, OnPolicy
from surefoot.config.criterion import BEST_BY, Criterion, parse_criterion
from surefoot.config.presets import (
    DEFAULT_PRESET,
    PRESETS,
    REMOVED_PRESETS,
    WITH_TRUNK,
    Preset,
    Rule,
    RunSize,
    preset_named,
    values_for,
)
from surefoot.core import settings
from surefoot.core.errors import SettingError
from surefoot.core.machine import usable_cores
from surefoot.core.settings import FROM_PRESET, Settings, setting, storable_values
from surefoot.core.validators import (
    KEYWORDS,
    SWITCH,
    Validator,
    choice,
    keys,
    optional,
    or_auto,
    real,
    whole,
)
from surefoot.engines.backend import DEVICE, ENGINE
from surefoot.engines.networks import CNN, MLP, Entities, Network
from surefoot.envs.probe import EnvInfo
from surefoot.maths.distributions import HeadKind
from surefoot.policy.env_spec import FRAME_STACK, WRAPPERS, WrapperSpec
from surefoot.policy.limits import LIMITS
from surefoot.rollout.evaluation import DEFAULT_CAP
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.tree import leaves_of

SEED = whole(0, 2**63 - 1)
EPISODES = whole(1, 10**6)
EPISODE_CAP = optional(whole(1))
INFO_KEYS = keys("keys of the environment's info, such as fuel,reward_*")

LEAST_TEAM_STEPS = 32  # of an environment in a default rollout

_PREPROCESSING = ("env_kwargs", "wrappers", "frame_stack")


def _to_preset(value: object) -> str:
    """A removed name passes here, for a stored run. `resolve_run` refuses it for a new one."""
    word = str(value).strip().lower()
    return word if word in REMOVED_PRESETS else choice(*PRESETS).convert(value)


def _to_groups(value: Any) -> dict[str, tuple[str, ...]]:
    groups = {}
    for name, agents in KEYWORDS.convert({} if value is None else value).items():
        groups[name] = tuple(map(str, [agents] if isinstance(agents, str) else agents))
        if not (name and name.isprintable() and groups[name]):
            raise ValueError
    return groups


def _to_opponents(value: Any) -> str:
    """`train` reads the players, and leaves their names here."""
    return "none" if value is None else str.strip(value)


GROUPS = Validator('a list of agents for each name, as in {"hunters": ["wolf_*"]}', _to_groups)


class RunSettings(Settings):
    """The settings that belong to neither the algorithm nor the network."""

    steps: int = setting(
        default=500_000,
        validator=whole(1),
        help="The budget of training steps over all environments, such as 500k or 1e6.",
        resume_help="A new budget for the whole run. [default: the run's own]",
    )
    seed: int = setting(
        default=0, validator=SEED, fixed=True, help="Decides every random draw of the run."
    )
    preset: str = setting(
        default=DEFAULT_PRESET,
        validator=Validator(choice(*PRESETS).expected, _to_preset),
        help=f"The recipe for every setting that you do not give: {', '.join(PRESETS)}.",
    )
    n_envs: int = setting(
        default=8,
        validator=whole(1, 10_000),
        fixed=True,
        help="Copies of the environment. It changes the result.",
    )
    workers: int | None = setting(
        default=None,
        validator=optional(whole(1, 1_000)),
        affects_result=False,
        help="Processes that step environments, or threads if those are compiled, at most n_envs. "
        "1 is this process, and none is one per core. An MLP's update has as many threads, even "
        "above n_envs. It does not change the result.",
        resume_help="Processes or threads that step environments. It does not change the result.",
    )
    step_timeout: float | None = setting(
        default=60.0,
        validator=optional(real(0, above=True)),
        affects_result=False,
        help="Seconds after which one step or reset in a worker process or thread counts as hung.",
        resume_help="Seconds after which a worker's step counts as hung, or none.",
    )
    worker_restarts: int | None = setting(
        default=None,
        validator=optional(whole(0, 10**6)),
        affects_result=False,
        help="How many times a worker that raises, dies or hangs is replaced. With none, never, "
        "but 10 times on Ray.",
        resume_help="How many times a failed worker is replaced.",
    )
    replay: bool = setting(
        default=True,
        validator=SWITCH,
        affects_result=False,
        help="Restore an environment by repeating its episode. Turn this off for a real robot.",
        resume_help="Repeat each unfinished episode to restore it. Turn this off for a real robot.",
    )
    env_kwargs: dict[str, Any] = setting(
        default={},
        validator=KEYWORDS,
        help="Keyword arguments for the environment, as JSON.",
        resume_help="Keyword arguments for the environment. [default: the run's own]",
    )
    wrappers: tuple[str, ...] = setting(
        default=(),
        validator=WRAPPERS,
        help="Wrappers for each environment, innermost first: Gymnasium's by name, and others as "
        "file.py:Wrapper or package.Wrapper.",
        resume_help="The run's wrappers, if they are in a file or a package.",
    )
    frame_stack: int = setting(
        default=1, validator=FRAME_STACK, help="Observe this many of the latest observations."
    )
    compile_env: bool = setting(
        default=True,
        validator=SWITCH,
        help="Compile a CompiledEnv, and run a Gymnasium task as its compiled twin if it has one. "
        "Off, they are stepped in Python.",
        resume_help="Step a compiled environment or twin. A change starts new episodes.",
    )
    action_masks: bool = setting(
        default=True,
        validator=SWITCH,
        help="Keep to the environment's action masks, if it gives any: by action_masks(), or as "
        "action_mask in its info or in a Dict observation.",
    )
    groups: dict[str, tuple[str, ...]] = setting(
        default={},
        validator=GROUPS,
        fixed=True,
        help="Of several agents, those that share each network, as JSON. A * stands for any text. "
        "The others share one if they have the same spaces.",
    )
    central_critic: bool = setting(
        default=True,
        validator=SWITCH,
        fixed=True,
        help="Let the critic of several agents see the environment's state, or else all their "
        "observations.",
    )
    opponents: str = setting(
        default="auto",
        validator=Validator("self, none, auto, or players such as self,bot.py:f", _to_opponents),
        fixed=True,
        help="For a game: self for self-play, or a function such as bot.py:f, or a policy. After "
        "self, those are its anchors. none is for a team. With auto, random play shows whether the "
        "agents are rivals.",
    )
    engine: str = setting(
        default="auto",
        validator=ENGINE,
        help="compiled, torch, or auto: compiled for an MLP or Entities on the CPU, else torch.",
    )
    device: str = setting(
        default="cpu",
        validator=DEVICE,
        help="Where the torch engine runs: cpu, cuda, cuda:N, mps, or auto for any GPU.",
        resume_help="Where the torch engine runs.",
    )
    eval_env_kwargs: dict[str, Any] = setting(
        default={},
        validator=KEYWORDS,
        help="Keyword arguments for the evaluation's environment, over env_kwargs, as JSON.",
        resume_help="The same for the evaluation's environment. [default: the run's own]",
    )
    eval_every: int = setting(
        default=10_000,
        validator=optional(whole(0), off=0),
        help="Steps between evaluations. 0 or none turns evaluation off.",
    )
    eval_episodes: int | Literal["auto"] = setting(
        default=10,
        validator=or_auto(EPISODES),
        help="Episodes in each evaluation. With auto, which is the default with limits or "
        "opponents, there are more if they are short.",
    )
    eval_max_steps: int | None = setting(
        default=None,
        validator=EPISODE_CAP,
        help="Cut an evaluation episode here. With none, only one that seems endless is cut: past "
        f"{DEFAULT_CAP:,} steps, any time limit, and the longest episode that has ended.",
    )
    deterministic: bool | str = setting(
        default="auto",
        validator=or_auto(SWITCH),
        fixed=True,
        off_flag="--stochastic",
        help="Play the likeliest actions, in evaluation and afterwards. Off, or with --stochastic, "
        "they are sampled. With auto, they are sampled only if that clearly returns more.",
    )
    info_keys: tuple[str, ...] = setting(
        default=(),
        validator=INFO_KEYS,
        fixed=True,
        help="Numbers in each step's info, or fields of a CompiledEnv, to log as info/KEY_mean, "
        "_sum, _max and _last. A * stands for any text, and dots lead into nested dicts.",
    )
    limits: dict[str, float] = setting(
        default={},
        validator=LIMITS,
        fixed=True,
        help="Keep the mean episode sum of each of these numbers in the infos at or under its "
        "limit, as in unmet=3,overtime=0.5.",
    )
    best_by: str = setting(
        default="return",
        validator=BEST_BY,
        fixed=True,
        help="What decides the best evaluation: return, success_rate, or info/KEY_mean, _sum, "
        "_max or _last. With min: before it, less is better.",
    )
    norm_obs: bool = setting(
        default=True,
        validator=SWITCH,
        fixed=True,
        help="Standardise Box observations by running statistics.",
    )
    norm_reward: bool = setting(
        default=True,
        validator=SWITCH,
        fixed=True,
        help="Divide rewards by the spread of the discounted return.",
    )
    clip_reward: float | None = setting(
        default=None,
        validator=optional(real(0, above=True)),
        help="Learn from rewards clipped to this size. Reported returns are not clipped.",
    )
    rescale_actions: bool = setting(
        default=True,
        validator=SWITCH,
        fixed=True,
        help="Map the policy's [-1, 1] onto a bounded Box. Actions are clipped either way. Bounds "
        "that look like a way to write no bound, such as ±1e5, are refused until this is given.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limits and not self.eval_every:
            raise SettingError(
                "A run with limits needs evaluations, which measure the costs of the policy as it "
                "is deployed. Remove eval_every, or give it a number of steps."
            )
        needed = filter(None, (*self.info_keys, self.criterion.info_key, *self.limits))
        object.__setattr__(self, "info_keys", tuple(dict.fromkeys(needed)))

    @property
    def criterion(self) -> Criterion:
        return parse_criterion(self.best_by)

    @property
    def has_opponents(self) -> bool:
        return self.opponents not in ("auto", "none")

    @property
    def threads(self) -> int:
        """How many the learner may use. The workers' cores are idle during an update."""
        cores = usable_cores()
        return min(self.workers or cores, cores)

    @property
    def wrapping(self) -> WrapperSpec:
        return WrapperSpec(self.wrappers, self.frame_stack)


@dataclass(frozen=True)
class Config:
    """Every setting of a run, resolved."""

    run: RunSettings
    algorithm: Algorithm
    network: Network

    @property
    def rollout_steps(self) -> int:
        """The steps in one full rollout, over all environments."""
        assert self.algorithm.n_steps is not None
        return self.algorithm.n_steps * self.run.n_envs

    @property
    def longest_rollout(self) -> int:
        """The largest multiple of that which `max_rollout_steps` allows."""
        usual = self.rollout_steps
        return usual * max((self.algorithm.max_rollout_steps or 0) // usual, 1)

    def values(self) -> dict[str, Any]:
        """Every setting by name."""
        kinds = {"algo": self.algorithm._name, "network": self.network._name}
        named = settings.values(self.run) | settings.values(self.algorithm)
        return kinds | named | storable_values(self.network)


def resolve_run(
    given: Mapping[str, Any],
    algorithm: Algorithm,
    env: EnvInfo | None = None,
    *,
    is_vector: bool = False,
) -> RunSettings:
    """The run's own settings. Those that say how to make the environment need no `env`."""
    if not isinstance(algorithm, Algorithm):
        raise SettingError(f"algorithm must be settings such as surefoot.PPO(), not {algorithm!r}.")
    asked = RunSettings(**given)
    if asked.preset in REMOVED_PRESETS and FROM_PRESET in settings.values(algorithm).values():
        raise SettingError(
            f"The preset {asked.preset!r} has been removed. Start a new run or comparison without "
            f"it, to get {DEFAULT_PRESET}. A run that used it still resumes, and --config with its "
            "config.toml repeats it."
        )
    recipe = preset_named(asked.preset).settings_for(algorithm._name)
    preset = values_for(_size_of_run(env, asked.steps), settings.belonging_to(RunSettings, recipe))
    if _sets_own_rollout(settings.given(algorithm)) and isinstance(recipe.get("n_envs"), Rule):
        del preset["n_envs"]  # More environments would multiply the rollout that the user chose.
    if is_vector:  # It comes with its own preprocessing.
        preset = {name: value for name, value in preset.items() if name not in _PREPROCESSING}
    if asked.limits or asked.has_opponents:
        preset["eval_episodes"] = "auto"
    kwargs = preset.get("env_kwargs", {}) | asked.env_kwargs
    return RunSettings(**preset | dict(given) | {"env_kwargs": kwargs})


def resolve(
    run: Mapping[str, Any], algorithm: Algorithm, network: Network, env: EnvInfo | None = None
) -> Config:
    """What the user gave wins over the preset, which wins over the defaults."""
    resolved_run = resolve_run(run, algorithm, env, is_vector=bool(env and env.vector_size))
    given, n_envs = settings.given(algorithm), resolved_run.n_envs
    preset = preset_named(resolved_run.preset)
    size = _size_of_run(env, resolved_run.steps, network)._replace(envs=n_envs)
    n_steps = given.get("n_steps") or _default_n_steps(preset, algorithm, network, size)
    recipe = preset.settings_for(algorithm._name, env.module if env else "")
    rollout = 0 if given.get("n_episodes") else n_steps * n_envs
    mixed = values_for(size._replace(rollout=rollout * size.agents), recipe)
    if resolved_run.has_opponents:
        mixed |= preset.with_opponents.get(algorithm._name, {})
        mixed |= preset.with_guessing if resolved_run.deterministic is False else {}
    if network.cell:
        mixed |= preset.with_cell
    if network._has_trunk:
        mixed |= WITH_TRUNK if isinstance(algorithm, OnPolicy) else {"actor_layers": ()}
    if isinstance(algorithm, OffPolicy) and not isinstance(network, MLP):
        mixed.pop("critic_layers", None)  # The recipe's are for an MLP. Others have their own.
    if isinstance(network, CNN) and isinstance(algorithm, TRPO):
        mixed["share_trunk"] = False
    if isinstance(algorithm, PPO) and _sets_own_step_size(given):
        mixed["desired_kl"] = None
    if _sets_own_rollout(given):
        mixed["max_rollout_steps"] = None
    unset = (name for name, value in settings.values(algorithm).items() if value is FROM_PRESET)
    if missing := [name for name in unset if name not in mixed]:
        raise SettingError(
            f"The preset {resolved_run.preset} has no {missing[0]} for {algorithm._name}. Leave "
            f"the preset out, to get {DEFAULT_PRESET}."
        )
    mixed |= given | settings.given(network) | {"n_steps": n_steps}
    config = Config(
        resolved_run,
        type(algorithm)(**settings.belonging_to(type(algorithm), mixed)),
        type(network)(**settings.belonging_to(type(network), mixed)),
    )
    config.algorithm._check(config.network)
    return config


def _default_n_steps(preset: Preset, algorithm: Algorithm, network: Network, size: RunSize) -> int:
    """Each environment's share of the preset's rollout, but at least one whole sequence."""
    rollouts = values_for(size, preset.rollout_steps)
    if network.cell:
        rollouts |= values_for(size, preset.rollout_steps_with_cell)
    share: int = math.ceil(rollouts.get(algorithm._name, rollouts["ppo"]) / size.envs)
    if size.agents > 1:  # Each of their steps is a sample, but GAE needs some in a row.
        share = max(math.ceil(share / size.agents), min(share, LEAST_TEAM_STEPS))
    return max(share, network.sequence_length or 0)


def _size_of_run(env: EnvInfo | None, steps: int, network: Network | None = None) -> RunSize:
    """A Box with a part for each row of a set counts as one row, since all learn alike."""
    if env is None:
        return RunSize(0, steps, 0)
    heads = ActionLayout(env.action_space, rescale=False).heads
    actions = sum(head.size for head in heads if head.kind == HeadKind.GAUSSIAN)
    if isinstance(network, Entities) and network.act_on_rows:
        actions //= (env.action_space.shape or (1,))[0]
    max_rows = getattr(network, "max_rows", None) or 1
    leaves = leaves_of(env.observation_space, "observation", max_rows=max_rows)
    observations = sum(int(leaf.choices.sum()) if leaf.one_hot else leaf.size for leaf in leaves)
    agents = env.roster.agents_per_step if env.roster else 1
    return RunSize(actions, steps * agents, observations, agents=agents)


def _sets_own_rollout(given: Mapping[str, Any]) -> bool:
    return bool(given.get("n_steps") or given.get("n_episodes"))


def _sets_own_step_size(given: Mapping[str, Any]) -> bool:
    """Whether the user has said how far an update goes, which a preset's steering would undo."""
    other_objective = given.get("objective", "clipped") != "clipped"
    return other_objective or "learning_rate" in given or given.get("target_kl") is not None


def incidental_settings() -> set[str]:
    """The settings that do not change what is learnt."""
    declared = settings.declarations(RunSettings)
    return {name for name in declared if not declared[name].affects_result}


_NETWORK, _UPDATES, _ENVS, _EVALUATION, _TEACHER = range(5)


class RandomStreams:
    """Independent streams from one seed, one for each use. No global generator is touched."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def network(self) -> np.random.Generator:
        return np.random.default_rng(self._sequence(_NETWORK))

    def updates(self) -> np.random.Generator:
        return np.random.default_rng(self._sequence(_UPDATES))

    def teacher(self) -> np.random.Generator:
        return np.random.default_rng(self._sequence(_TEACHER))

    def envs(self, n_envs: int) -> dict[int, np.random.SeedSequence]:
        return {index: self._sequence(_ENVS, index) for index in range(n_envs)}

    def evaluation(self, episodes: int) -> list[int]:
        """The same for each evaluation of a run, so that its policies are compared fairly."""
        return [int(word) >> 1 for word in self._sequence(_EVALUATION).generate_state(episodes)]

    def _sequence(self, *key: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._seed, spawn_key=key)
