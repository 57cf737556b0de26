"""Named recipes, which give the settings that the user does not.

A setting that is declared with the default `FROM_PRESET` needs a value in each of them.
"""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from surefoot.algorithms import ALGORITHMS
from surefoot.maths.schedules import Schedule

# From each of these budgets on, the default recipe's rollouts are twice as large again.
DOUBLING_BUDGETS = (1_000_000, 3_000_000, 8_000_000, 30_000_000, 100_000_000)
MOST_OBSERVED_NUMBERS = 2**26  # in a rollout that a rule has enlarged


class RunSize(NamedTuple):
    """What a `Rule` may depend on. `envs` and `rollout` are 0 until their rules have run."""

    actions: int  # the numbers in a Box action, or 0 if there is none
    steps: int  # the budget, times `agents`
    observations: int  # the numbers in an observation
    envs: int = 0
    rollout: int = 0  # the steps in one update, over all environments. 0 if episodes decide.
    agents: int = 1  # that act in one step

    @property
    def doublings(self) -> int:
        """How often the budget doubles a rollout of 2,048 steps, as far as its memory allows."""
        count = sum(self.steps >= budget for budget in DOUBLING_BUDGETS)
        while count and 2048 * 2**count * self.observations > MOST_OBSERVED_NUMBERS:
            count -= 1
        return count

    @property
    def scale(self) -> int:
        """The factor on a rollout: s in the rules' texts."""
        return 1 << self.doublings


@dataclass(frozen=True)
class Rule:
    """A preset's value that depends on the size of the run. The help shows its `text`."""

    text: str
    value_for: Callable[[RunSize], Any]

    def __str__(self) -> str:
        return self.text


def values_for(size: RunSize, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's settings, with each rule replaced by its value."""
    return {
        name: value.value_for(size) if isinstance(value, Rule) else value
        for name, value in settings.items()
    }


@dataclass(frozen=True)
class Preset:
    """Settings for every algorithm and for each by name.

    `rollout_steps` is the number of steps in one update, over all environments. `by_task` has the
    exceptions for a task of Gymnasium's, by the name of its module and then by algorithm.
    `with_cell` and `rollout_steps_with_cell` have what differs for a recurrent network, and
    `with_opponents` has that for a game, by algorithm. `with_guessing` is for one that is played by
    sampling.
    """

    rollout_steps: Mapping[str, int | Rule]
    common: dict[str, Any] = field(default_factory=dict)
    by_algorithm: dict[str, dict[str, Any]] = field(default_factory=dict)
    by_task: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    with_cell: dict[str, Any] = field(default_factory=dict)
    rollout_steps_with_cell: Mapping[str, int | Rule] = field(default_factory=dict)
    with_opponents: dict[str, dict[str, Any]] = field(default_factory=dict)
    with_guessing: dict[str, Any] = field(default_factory=dict)

    def settings_for(self, algorithm: str, module: str = "") -> dict[str, Any]:
        own = self.by_algorithm.get(algorithm, {})
        return self.common | own | self.exceptions_for(algorithm, module)

    def exceptions_for(self, algorithm: str, module: str) -> dict[str, Any]:
        return self.by_task.get(re.sub(r".*\.|_v\d+$", "", module), {}).get(algorithm, {})


def _by_actions(text: str, value_for: Callable[[int], Any]) -> Rule:
    """A rule of n, the numbers in a Box action. Other actions count as 1."""
    return Rule(text, lambda size: value_for(max(size.actions, 1)))


def _within(value: float, low: float, high: float) -> float:
    return round(min(max(value, low), high), 3)


_LOG_STD = _by_actions(
    "log(2.1 / n), from -1.4 to 0", lambda n: _within(math.log(2.1 / n), -1.4, 0.0)
)
_MIN_STD_RATIO = _by_actions(
    "1, falling to 0.1 n or at most 0.3", lambda n: Schedule(1.0, _within(0.1 * n, 0.1, 0.3))
)
_NOISE_EXPONENT = _by_actions("1 / n, at most 0.35", lambda n: _within(1 / n, 0.0, 0.35))
_DESIRED_KL = _by_actions(
    "0.007 n, from 0.04 to 0.12, falling to a quarter",
    lambda n: Schedule(_within(0.007 * n, 0.04, 0.12), _within(0.007 * n / 4, 0.01, 0.03)),
)
_CG_DAMPING = _by_actions("0.1 n, at most 0.8", lambda n: _within(0.1 * n, 0.1, 0.8))


def _trust_region(actions: int) -> Schedule:
    delta = _within(0.021 + 0.004 * actions, 0.025, 0.053)
    return Schedule(delta, round(0.3 * delta, 4))


_TARGET_KL = _by_actions("0.021 + 0.004 n, at most 0.053, falling to 0.3 of that", _trust_region)


def _rollout_steps(usual: int) -> Rule:
    """Thousands of environments get up to 24 steps each, if that leaves a run enough updates."""

    def steps_for(size: RunSize) -> int:
        affordable = usual * size.steps // 500_000 if size.doublings else 0
        return max(usual * size.scale, min(24 * size.envs, affordable))

    return Rule(f"{usual} s", steps_for)


def _is_robot(size: RunSize) -> bool:
    """Whether a step probably costs far more than an epoch's pass over it, as in MuJoCo."""
    return size.actions >= 3


def _batch_size(size: RunSize) -> int:
    if not size.doublings:
        return 128 if size.steps < 250_000 else 256
    minibatches = 8 if _is_robot(size) else 16
    return min(max(size.rollout // minibatches, 256), 512 * size.scale)


def _epochs(size: RunSize) -> int:
    by_doublings = (8, 8, 6, 4, 3, 3) if _is_robot(size) else (8, 4, 2, 1, 1, 1)
    return by_doublings[size.doublings]


_BATCH_SIZE = Rule("128 under 250k steps, then 256, and more as s grows", _batch_size)
_EPOCHS = Rule("8, and fewer as s grows", _epochs)
_SUB_SAMPLING = Rule(
    "1, and what leaves 4096 states as s grows",
    lambda size: max(size.rollout // 4096, 1) if size.doublings else 1,
)
_MAX_ROLLOUT_STEPS = Rule(
    "16384 s, or what holds 2^26 observed numbers",
    lambda size: max(min(16384 * size.scale, MOST_OBSERVED_NUMBERS // (size.observations or 1)), 1),
)
_N_ENVS = Rule("8 s, at most 64", lambda size: min(8 * size.scale, 64))
_EVAL_EVERY = Rule(
    "10000, or 2% of steps if more", lambda size: max(10_000, size.steps // size.agents // 50)
)

# Adam and white noise, with every rule of the default recipe turned off.
_PLAIN = {
    "optimizer": "adam",
    "actor_epsilon": 1e-5,
    "weight_decay": 0.0,
    "critic_learning_rate": None,
    "desired_kl": None,
    "max_kl_ratio": None,
    "count_forced_steps": True,
    "gae_lambda": 0.95,
    "recompute_advantage": False,
    "finite_horizon": False,
    "max_rollout_steps": None,
    "max_std_ratio": None,
    "min_std_ratio": None,
    "noise_exponent": 0.0,
}

# What any preset says of separate networks does not apply to one with a trunk.
WITH_TRUNK = {
    "actor_layers": (),
    "critic_layers": (),
    "critic_learning_rate": None,
    "actor_epsilon": _PLAIN["actor_epsilon"],
}

_ADAPTIVE_COMMON = {
    "n_envs": _N_ENVS,
    "max_rollout_steps": _MAX_ROLLOUT_STEPS,
    "log_std_init": _LOG_STD,
    "max_std_ratio": Schedule(1.2, 0.35),
    "min_std_ratio": _MIN_STD_RATIO,
    "noise_exponent": _NOISE_EXPONENT,
    "gae_lambda": "auto",
    "optimizer": "soap",
    "batch_size": _BATCH_SIZE,
    "weight_decay": 0.05,
    "recompute_advantage": True,
}


_LONG_BUDGET = 200_000


def _by_budget(text: str, *values: Any) -> Rule:
    """A rule with a value for under 50,000 steps, one for under 200,000, and one for more."""
    return Rule(text, lambda size: values[(size.steps >= 50_000) + (size.steps >= _LONG_BUDGET)])


def _pathwise_std(actions: int) -> float:
    return round(0.6 / math.sqrt(actions), 3) if actions <= 6 else 0.17


def _last_pathwise_std(actions: int) -> float:
    return 0.1 if actions <= 2 else _within(1.2 / actions, 0.1, 0.2)


def _pathwise_kl(size: RunSize) -> Schedule:
    first = _within(0.68 / max(size.actions, 1), 0.04, 0.1)
    return Schedule(2 * first if size.steps >= _LONG_BUDGET else first, 0.002)


def _pathwise_rate(size: RunSize) -> Schedule:
    first = 1e-3 if size.actions <= 8 else 5e-4
    if size.steps >= _LONG_BUDGET:
        first *= 2
    return Schedule(first, first / 20)


_PATHWISE_STD_RATIO = _by_actions(
    "1, falling to what leaves a σ of 0.1 up to n = 2, then of 1.2 / n, from 0.1 to 0.2",
    lambda n: Schedule(1.0, round(_last_pathwise_std(n) / _pathwise_std(n), 3)),
)
_PATHWISE_ROLLOUT = _by_budget("64 under 50k steps, 128 under 200k, then 256", 64, 128, 256)

# docs/pathwise.md gives the reasons.
_PATHWISE = {
    "n_envs": 4,
    "norm_reward": False,
    "activation": "relu",
    "critic_layers": _by_actions(
        "for an MLP, 128,128 up to n = 8, then 96,96,96",
        lambda n: (128, 128) if n <= 8 else (96, 96, 96),
    ),
    "log_std_init": _by_actions(
        "log(0.6 / √n) up to n = 6, then log 0.17", lambda n: round(math.log(_pathwise_std(n)), 3)
    ),
    "max_std_ratio": _PATHWISE_STD_RATIO,
    "min_std_ratio": _PATHWISE_STD_RATIO,
    "noise_exponent": 0.5,
    "gae_lambda": _by_actions("0.7 up to n = 2, then 0.9", lambda n: 0.7 if n <= 2 else 0.9),
    "pessimism": _by_actions(
        "(n - 6) / 10, from 0.2 to 0.5", lambda n: _within((n - 6) / 10, 0.2, 0.5)
    ),
    "optimizer": "soap",
    "replay_ratio": _by_budget("64 under 50k steps, 32 under 200k, then 16", 64, 32, 16),
    "batch_size": 256,
    "desired_kl": Rule(
        "0.68 / n, from 0.04 to 0.1, twice that from 200k steps, falling to 0.002", _pathwise_kl
    ),
    "learning_rate": Rule(
        "0.001 up to n = 8, then 0.0005, twice that from 200k steps, falling to a twentieth",
        _pathwise_rate,
    ),
    "critic_learning_rate": _by_budget(
        "0.004 under 50k steps, then 0.003, falling to a tenth",
        Schedule(4e-3, 4e-4),
        Schedule(3e-3, 3e-4),
        Schedule(3e-3, 3e-4),
    ),
    "weight_decay": _by_budget("0.1 under 200k steps, then 0.02", 0.1, 0.1, 0.02),
}

# The default. docs/defaults.md gives the reasons.
_ADAPTIVE = Preset(
    rollout_steps={
        "ppo": _rollout_steps(2048),
        "trpo": _rollout_steps(2048),
        "pg": 64,
        "pathwise": _PATHWISE_ROLLOUT,
    },
    common={
        **_PLAIN,
        "gamma": "auto",
        "finite_horizon": "auto",
        "count_forced_steps": False,
        "eval_every": _EVAL_EVERY,
    },
    by_algorithm={
        "ppo": {
            **_ADAPTIVE_COMMON,
            "learning_rate": 1e-3,
            "actor_epsilon": 1e-3,
            "desired_kl": _DESIRED_KL,
            "max_kl_ratio": 2.0,
            "critic_learning_rate": Schedule(2e-3, 2e-4),
            "clip_range": 0.35,
            "n_epochs": _EPOCHS,
        },
        "trpo": {
            **_ADAPTIVE_COMMON,
            "actor_layers": (64, 64),
            "target_kl": _TARGET_KL,
            "cg_damping": _CG_DAMPING,
            "learning_rate": Schedule(2e-3, 2e-4),
            "n_critic_updates": _EPOCHS,
            "sub_sampling_factor": _SUB_SAMPLING,
        },
        "pg": {"learning_rate": Schedule(1e-3)},
        "pathwise": _PATHWISE,
    },
    by_task={"swimmer": {name: {"gamma": 0.9999} for name in ALGORITHMS}},
    with_cell={"actor_layers": (64,), "critic_layers": (64,)},
    rollout_steps_with_cell={"ppo": _rollout_steps(1024)},
    with_opponents={
        "ppo": {
            "ent_coef": Schedule(0.2, 0.02),
            "desired_kl": Schedule(0.04, 0.001),
            "activation": "relu",
        },
        "trpo": {"target_kl": Schedule(0.025, 0.001)},
    },
    with_guessing={"magnet_coef": 1.0},
)


# The named recipes spell out every value that tuning could move, so they outlast the defaults.
_PAPER_LOSS = {"learning_rate": 3e-4, "ent_coef": 0.0, "vf_coef": 0.5, "max_grad_norm": 0.5}
_PAPER = Preset(
    rollout_steps=dict.fromkeys(ALGORITHMS, 2048),
    common={
        **_PLAIN,
        "n_envs": 8,
        "actor_layers": (64, 64),
        "critic_layers": (64, 64),
        "activation": "tanh",
        "log_std_init": 0.0,
        "norm_obs": True,
        "norm_reward": True,
        "rescale_actions": True,
        "gamma": 0.99,
        "normalize_advantage": True,
    },
    by_algorithm={
        "ppo": {
            **_PAPER_LOSS,
            "batch_size": 64,
            "n_epochs": 10,
            "clip_range": 0.2,
            "target_kl": None,
        },
        "trpo": {
            "target_kl": 0.01,
            "cg_max_steps": 10,
            "cg_damping": 0.1,
            "sub_sampling_factor": 1,
            "line_search_shrinking_factor": 0.8,
            "learning_rate": 1e-3,
            "batch_size": 128,
            "n_critic_updates": 10,
        },
        "pg": _PAPER_LOSS,
    },
)

_RAW = {"norm_obs": False, "norm_reward": False, "rescale_actions": False}

_TEXTBOOK_LOSS = {
    "learning_rate": 1e-3,
    "critic_learning_rate": 1e-2,
    "ent_coef": 0.0,
    "vf_coef": 1.0,
    "max_grad_norm": None,
}
_TEXTBOOK = Preset(
    rollout_steps=dict.fromkeys(ALGORITHMS, 10_000),  # only reached if an episode is that long
    common={
        **_PLAIN,
        **_RAW,
        "n_envs": 1,
        "n_episodes": 1,
        "actor_layers": (128,),
        "critic_layers": (128,),
        "activation": "relu",
        "log_std_init": 0.0,
        "gamma": 0.98,
        "critic_target": "one_step",
        "normalize_advantage": False,
    },
    by_algorithm={
        "ppo": _PAPER.by_algorithm["ppo"] | _TEXTBOOK_LOSS | {"batch_size": None},
        "trpo": _PAPER.by_algorithm["trpo"]
        | {"target_kl": 1e-3, "learning_rate": 1e-2, "batch_size": None},
        "pg": _TEXTBOOK_LOSS,
    },
)

# PPO's values follow its paper's Atari experiments.
_ATARI_LOSS = {"ent_coef": 0.01, "vf_coef": 0.5, "max_grad_norm": 0.5}
_ATARI = Preset(
    rollout_steps={"ppo": 1024, "trpo": 1024, "pg": 40},
    common={
        **_PLAIN,
        **_RAW,
        "steps": 10_000_000,
        "n_envs": 8,
        "env_kwargs": {"frameskip": 1},
        "wrappers": ("AtariPreprocessing",),
        "frame_stack": 4,
        "clip_reward": 1.0,
        "eval_every": 250_000,
        "eval_max_steps": 27_000,  # the emulator's own limit of 108,000 frames
        "cnn_features": 512,
        "gamma": 0.99,
    },
    by_algorithm={
        "ppo": {
            **_ATARI_LOSS,
            "learning_rate": Schedule(2.5e-4),
            "clip_range": Schedule(0.1),
            "batch_size": 256,
            "n_epochs": 3,
        },
        "trpo": {
            "target_kl": 1e-3,
            "cg_max_steps": 10,
            "cg_damping": 0.1,
            "sub_sampling_factor": 8,
            "learning_rate": 1e-4,
            "batch_size": 256,
            "n_critic_updates": 3,
        },
        "pg": {**_ATARI_LOSS, "learning_rate": Schedule(7e-4)},
    },
)

DEFAULT_PRESET = "adaptive"

PRESETS = {
    "adaptive": _ADAPTIVE,
    "paper": _PAPER,
    "sb3": replace(_PAPER, common=_PAPER.common | _RAW),
    "textbook": _TEXTBOOK,
    "atari": _ATARI,
}

# Stored runs name these. They have no values, and need none, since a run stores every setting.
REMOVED_PRESETS = ("default", "general", "classic", "mujoco")


def preset_named(name: str) -> Preset:
    return Preset(_ADAPTIVE.rollout_steps) if name in REMOVED_PRESETS else PRESETS[name]
