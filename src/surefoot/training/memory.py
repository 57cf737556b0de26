"""Refusing settings that would not fit in this machine's memory."""

from contextlib import suppress
from pathlib import Path

from surefoot.algorithms import TRPO
from surefoot.core.architecture import Architecture, DenseArchitecture
from surefoot.core.errors import SettingError
from surefoot.core.spaces import ObservationLayout
from surefoot.rollout.processes import usable_cores
from surefoot.training.config import Config

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_PROCESS_BYTES = 100_000_000  # besides the libraries that all of them share


def machine_memory() -> int:
    """The bytes of physical memory, or a container's limit if that is lower."""
    import psutil  # here, because no worker needs it

    limits = [int(psutil.virtual_memory().total)]
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)


def needs(config: Config, seen: ObservationLayout, architecture: Architecture) -> dict[str, int]:
    """Bytes by their use. It leaves out the environments and a PyTorch network's activations."""
    run, algorithm = config.run, config.algorithm
    workers = min(run.workers or usable_cores(), run.n_envs)
    # A row is held raw, then joined, normalised for the network, and centred for the statistics.
    row = 16 * seen.size + 2 * seen.pixel_size + 4 * seen.width + 8 * architecture.outputs + 64
    if isinstance(algorithm, TRPO) and isinstance(architecture, DenseArchitecture):
        cached = seen.width + sum(layer.outputs for layer in architecture.actor)
        row += 4 * cached // algorithm.sub_sampling_factor
    return {
        "rollouts (n_steps × n_envs)": min(config.rollout_steps, run.steps) * row,
        "the network": architecture.size * (56 + 16 * workers),
        "workers": _PROCESS_BYTES * (workers + (workers > 1)),
    }


def check_memory(config: Config, seen: ObservationLayout, architecture: Architecture) -> None:
    """Refuse a run that needs more than there is."""
    parts, available = needs(config, seen, architecture), machine_memory()
    if (total := sum(parts.values())) > available:
        uses = ", ".join(f"{size / 1e9:,.1f} GB for {use}" for use, size in parts.items())
        raise SettingError(
            f"These settings need about {total / 1e9:,.1f} GB of memory, and this machine has "
            f"{available / 1e9:,.1f} GB. That is {uses}. Lower the largest."
        )
