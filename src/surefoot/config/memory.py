"""How much memory a run will need, and refusing one that needs more than there is."""

from surefoot.algorithms import TRPO
from surefoot.algorithms.base import OffPolicy
from surefoot.config.run import Config, RunSettings
from surefoot.core.errors import SettingError
from surefoot.core.machine import machine_memory, usable_cores
from surefoot.engines.architecture import ACTOR, Architecture, DenseArchitecture
from surefoot.engines.optimizers import optimizer_bytes
from surefoot.envs.probe import EnvInfo
from surefoot.rollout.compiled import EPISODES_AT_ONCE
from surefoot.spaces.observations import ObservationLayout

_PROCESS_BYTES = 100_000_000  # besides the libraries that all of them share

# How often a compiled environment's state is held: as an instance, a record, a first state and a
# rollout's start, and in training also in snapshots and in a checkpoint that is being written.
_COPIES_IN_TRAINING, _COPIES_IN_EVALUATION = 10, 4

MOST_REPLAY_ROWS, MOST_REPLAY_BYTES = 1_000_000, 2_000_000_000  # with a `buffer_size` of auto


def replay_capacity(
    algorithm: OffPolicy, observations: ObservationLayout, architecture: Architecture
) -> int:
    """The most rows that a run's replay holds."""
    if algorithm.buffer_size != "auto":
        return algorithm.buffer_size
    fitting = MOST_REPLAY_BYTES // _replay_row_bytes(observations, architecture)
    return max(min(MOST_REPLAY_ROWS, fitting), 2)


def _replay_row_bytes(observations: ObservationLayout, architecture: Architecture) -> int:
    numbers = observations.size + 1 + architecture.costs
    return 8 * numbers + observations.pixel_size + 4 * architecture.action_size + 1


def check_memory(
    config: Config, observations: ObservationLayout, architecture: Architecture, env: EnvInfo
) -> None:
    """Refuse a run that needs more than there is."""
    run = config.run
    workers = 1 if env.vector_size else min(run.workers or usable_cores(), run.n_envs)
    agents = env.roster.agents_per_step if env.roster else 1
    parts = _estimate_memory(config, observations, architecture, workers, agents)
    if env.state_bytes:
        use = "the environments' state (n_envs × the annotated arrays)"
        parts[use] = _copies_of_state(run) * env.state_bytes
    total, available = sum(parts.values()), machine_memory()
    if total > available:
        uses = ", ".join(f"{size / 1e9:,.1f} GB for {use}" for use, size in parts.items())
        raise SettingError(
            f"These settings need about {total / 1e9:,.1f} GB of memory, and this machine has "
            f"{available / 1e9:,.1f} GB. That is {uses}. Lower the largest."
        )


def _copies_of_state(run: RunSettings) -> int:
    if not run.compile_env:
        return run.n_envs
    episodes = EPISODES_AT_ONCE if run.eval_episodes == "auto" else run.eval_episodes
    evaluated = min(episodes, EPISODES_AT_ONCE) if run.eval_every else 0
    return _COPIES_IN_TRAINING * run.n_envs + _COPIES_IN_EVALUATION * evaluated


def _estimate_memory(
    config: Config,
    observations: ObservationLayout,
    architecture: Architecture,
    workers: int,
    agents: int,
) -> dict[str, int]:
    """Bytes by their use. It leaves out the environments and a PyTorch network's activations."""
    run, algorithm = config.run, config.algorithm
    # A row is held raw, then joined, normalised for the network, and centred for the statistics.
    row = 16 * observations.size + 2 * observations.pixel_size + 4 * observations.width
    row += 8 * architecture.outputs + 64 + 40 * len(run.info_keys)
    row += 16 * architecture.state_size  # both cells' states, before and after the step
    if (
        isinstance(algorithm, TRPO)
        and isinstance(architecture, DenseArchitecture)
        and not observations.rows
    ):
        cached = observations.width + sum(
            layer.outputs for layer in architecture.dense[ACTOR].layers
        )
        row += 4 * cached // algorithm.sub_sampling_factor
    optimizer = optimizer_bytes(architecture, algorithm.optimizer)
    # Each of the two cells keeps about 12 vectors for every step of a sequence.
    network, rows = config.network, agents * min(config.longest_rollout, run.steps)
    step = 8 * (12 * (network.hidden_size or 0) + observations.width)
    sequences = {"sequence_length": min(network.sequence_length or 0, rows) * step}
    parts = sequences if network.cell else {}
    if isinstance(algorithm, OffPolicy):  # An episode of one step takes two rows.
        held = min(replay_capacity(algorithm, observations, architecture), 2 * run.steps)
        parts["the replay (buffer_size)"] = held * _replay_row_bytes(observations, architecture)
        drawn = int(algorithm.replay_ratio * rows)
        parts["an update's steps (replay_ratio × n_steps × n_envs)"] = drawn * row
    return parts | {
        "rollouts (n_steps × n_envs)": rows * row,
        "the network": architecture.size * (56 + 16 * workers) + optimizer,
        "workers": _PROCESS_BYTES * (workers + (workers > 1)),
    }
