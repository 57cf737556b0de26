"""Reading a Stable-Baselines3 model with an MLP or LSTM policy. Nothing in it is executed."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import MultiBinary

from surefoot.core.arrays import Array
from surefoot.core.errors import FileError
from surefoot.engines.architecture import DenseArchitecture
from surefoot.engines.networks import MLP
from surefoot.engines.optimizers import ADAM_EPSILON, OptimizerState
from surefoot.interchange.archives import MAX_BYTES, Archive, TorchFile
from surefoot.interchange.pickles import Node, mapping, number
from surefoot.interchange.sb3_data import decoded, plain_value, schedule_in, space_in
from surefoot.interchange.sb3_sde import gaussian_log_std, last_features
from surefoot.policy.env_spec import NO_WRAPPERS
from surefoot.policy.state import PolicyState
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.observations import ObservationLayout, is_image

_MAX_DATA_BYTES = 32_000_000
ACTIVATIONS = {"Tanh": "tanh", "ReLU": "relu", "LeakyReLU": "leaky_relu", "ELU": "elu"}
SCHEDULES = ("learning_rate", "clip_range", "clip_range_vf")
# The other arguments of PPO and TRPO that are one value each, and the counters of training.
PLAIN_SETTINGS = (
    *("n_steps", "batch_size", "gamma", "gae_lambda", "normalize_advantage", "target_kl"),
    *("n_epochs", "ent_coef", "vf_coef", "max_grad_norm"),
    *("cg_max_steps", "cg_damping", "n_critic_updates", "sub_sampling_factor"),
    *("line_search_shrinking_factor", "line_search_max_iter"),
    *("use_sde", "sde_sample_freq", "stats_window_size", "tensorboard_log", "verbose", "seed"),
    *("num_timesteps", "_n_updates", "_current_progress_remaining", "n_envs"),
)
# The keys of `policy_kwargs` that only choose the first weights, with their defaults.
INITIALISATION = {"ortho_init": True, "log_std_init": 0.0}
# Our names within the actor or the critic, and those of `torch.nn.LSTM`. Their gates agree.
LSTM_PARAMETERS = {
    "cell.input.weight": "weight_ih_l0",
    "cell.hidden.weight": "weight_hh_l0",
    "cell.input.bias": "bias_ih_l0",
    "cell.hidden.bias": "bias_hh_l0",
}
# The keys of `policy_kwargs` that are supported only at their defaults.
LSTM_DEFAULTS = {
    "n_lstm_layers": 1,
    "shared_lstm": False,
    "enable_critic_lstm": True,
    "lstm_kwargs": None,
}

_MAX_SEQUENCE_LENGTH = 10**6
_POLICIES = ("ActorCriticPolicy", "MultiInputActorCriticPolicy")
_MASKABLE = "sb3_contrib.common.maskable."
_MASKABLE_POLICIES = tuple(f"{_MASKABLE}policies.Maskable{name}" for name in _POLICIES)
_RECURRENT = "sb3_contrib.common.recurrent."
_RECURRENT_POLICIES = tuple(f"{_RECURRENT}policies.Recurrent{name}" for name in _POLICIES)
_PARTS = {"actor": ("policy_net", "action_net"), "critic": ("value_net", "value_net")}


class ImportedModel(NamedTuple):
    """What an SB3 file gives."""

    policy_state: PolicyState
    algo: str  # "ppo", "maskable_ppo", "recurrent_ppo", "trpo", or "other" for A2C and the like
    settings: dict[str, Any]  # its plain values and schedules, by SB3's names
    adam: OptimizerState | None
    lost: dict[str, str]  # what training on cannot have back: SB3's name for it, and a sentence
    was_normalised: bool  # whether it was trained inside a VecNormalize


class _Optimiser(NamedTuple):
    """What a file gives of its optimiser."""

    adam: OptimizerState | None
    rate: float  # the latest learning rate, or 0 if that is unknown
    change: str | None  # a sentence, if training cannot go on with the same optimiser


class _Unsupported(Exception):
    """A sound file, of a model that cannot be imported."""


def read_model(path: Path) -> ImportedModel:
    """Read a `.zip` that SB3's `save` wrote."""
    with reading(path, "a Stable-Baselines3 model") as content:
        archive = Archive(content)
        data = mapping(json.loads(archive.read("data", _MAX_DATA_BYTES)))
        activation = _activation(data)
        file = TorchFile(archive.read("policy.pth"))
        weights = mapping(file.value)
        state, names = _policy(data, activation, weights, file)
        algo = "trpo" if "cg_max_steps" in data else "ppo" if "clip_range" in data else "other"
        if state.actions.masked:
            algo = "maskable_ppo"
        if state.architecture.state_size:
            algo = "recurrent_ppo"
        optimiser = _optimiser(archive, data, list(weights), names, state)
        settings, lost = _settings(data, optimiser.rate)
        if optimiser.change:
            lost["optimizer"] = optimiser.change
        normalised = data.get("_last_original_obs") is not None
        return ImportedModel(state, algo, settings, optimiser.adam, lost, normalised)


@contextmanager
def reading(path: Path, what: str) -> Iterator[bytes]:
    """A file's bytes. Whatever fails within this is reported as the file not being `what`."""
    content = bytearray()
    try:
        with path.open("rb") as file:  # in parts, since read(n) allocates n bytes for any file
            while len(content) <= MAX_BYTES and (part := file.read(2**20)):
                content += part
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error.strerror}. Give {what}.") from error
    try:
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES:,} bytes")
        with warnings.catch_warnings(action="ignore"):
            yield bytes(content)
    except _Unsupported as error:
        raise FileError(
            f"{path} cannot be imported: it has {error}. Only MLP policies of PPO, MaskablePPO, "
            "TRPO and A2C can be, and RecurrentPPO's with one LSTM layer each for actor and "
            "critic. Keep using Stable-Baselines3 for this one, or train it anew."
        ) from None
    except Exception as error:  # Whatever a reader trips over, the cause is the file.
        plain = isinstance(error, ValueError) or "zip" in type(error).__module__
        cause = str(error)[:200] if plain else "its contents have an unexpected form"
        raise FileError(
            f"{path} is damaged or is not {what} ({cause}). Give the whole file, as it was saved."
        ) from error


def unsupported_lstm_option(options: Mapping[str, Any]) -> str | None:
    """The first of `LSTM_DEFAULTS` that has another value in these `policy_kwargs`."""
    for name, default in LSTM_DEFAULTS.items():
        value = options.get(name, default)
        if (value or None) != (default or None):  # so an empty `lstm_kwargs` is the default too
            return name
    return None


def sequence_length(n_steps: int, batch_size: int | None) -> int:
    """The most steps that a gradient goes back in sb3-contrib: a minibatch, within one rollout."""
    return int(min(batch_size or n_steps, n_steps, _MAX_SEQUENCE_LENGTH))


def _activation(data: dict[str, Any]) -> str:
    """The hidden layers' activation, once it is clear that the policy is supported."""
    policy, options = decoded(data["policy_class"]), mapping(decoded(data["policy_kwargs"]))
    is_plain = policy.name.startswith("stable_baselines3.") and policy.kind in _POLICIES
    if not (is_plain or policy.name in _MASKABLE_POLICIES + _RECURRENT_POLICIES):
        raise _Unsupported(f"the policy class {_label(policy)}")
    lstm_options = {name: plain_value(options[name]) for name in LSTM_DEFAULTS if name in options}
    if name := unsupported_lstm_option(lstm_options):
        value = lstm_options[name]
        raise _Unsupported(f"{name}={value}" if isinstance(value, int) else name)
    if _uses_sde(data) and plain_value(options.get("squash_output")):
        raise _Unsupported("use_sde with squash_output, which puts its actions through a tanh")
    extractor = options.get("features_extractor_class")
    if extractor and not re.fullmatch(r"stable_b.*\.(Flatten|Combined)Extractor", extractor.name):
        raise _Unsupported(f"the features extractor {_label(extractor)}")
    activation = options.get("activation_fn", Node("torch.nn.Tanh"))
    if not (activation.name.startswith("torch.nn.") and activation.kind in ACTIVATIONS):
        raise _Unsupported(f"the activation {_label(activation)}, not {' or '.join(ACTIVATIONS)}")
    return ACTIVATIONS[activation.kind]


def _uses_sde(data: dict[str, Any]) -> bool:
    return bool(plain_value(data.get("use_sde")))


def _has_two_logits_per_bit(actions: ActionLayout) -> bool:
    """MaskablePPO gives each bit a logit for 0 and one for 1. Ours is the second less the first."""
    return actions.masked and isinstance(actions.space, MultiBinary)


def _label(node: Node) -> str:
    if not node.name.startswith("cloudpickle."):
        return node.kind
    return next((text[:80] for text in node.arguments[:2] if isinstance(text, str)), "of its own")


def _policy(
    data: dict[str, Any], activation: str, weights: dict[str, Any], file: TorchFile
) -> tuple[PolicyState, dict[str, str]]:
    """The policy, and SB3's name for each of our parameters."""
    observations = ObservationLayout(space_in(decoded(data["observation_space"])))
    masked = decoded(data["policy_class"]).name in _MASKABLE_POLICIES
    actions = ActionLayout(space_in(decoded(data["action_space"])), rescale=False, masked=masked)
    if any(is_image(leaf.space) and len(leaf.shape) == 3 for leaf in observations.leaves):
        raise _Unsupported("images among its observations")

    names, widths = {"log_std": "log_std"} if "log_std" in weights else {}, {}
    recurrent = decoded(data["policy_class"]).name in _RECURRENT_POLICIES
    for part, (hidden, last) in _PARTS.items():
        layers: list[str] = []
        while f"{(layer := f'mlp_extractor.{hidden}.{2 * len(layers)}')}.bias" in weights:
            layers.append(layer)
        widths[f"{part}_layers"] = [len(file.tensor(weights[f"{one}.bias"])) for one in layers]
        if recurrent:
            names |= {f"{part}.{o}": f"lstm_{part}.{t}" for o, t in LSTM_PARAMETERS.items()}
        dense = f"{part}.head" if recurrent else part
        for index, layer in enumerate([*layers, last]):
            names |= {f"{dense}.{index}.{end}": f"{layer}.{end}" for end in ("weight", "bias")}
    # The layers of an old file's sde_net_arch shape only the noise.
    noise_layers = {name for name in weights if str(name).startswith("sde_features_extractor.")}
    if extra := weights.keys() - set(names.values()) - noise_layers:
        raise _Unsupported(f"the extra parameter {min(map(str, extra))[:80]}")

    tensors = {ours: file.tensor(weights[theirs]) for ours, theirs in names.items()}
    sizes: dict[str, Any] = widths | (_cell_settings(data, tensors) if recurrent else {})
    network = MLP(activation=activation, log_std_init=0.0, **sizes)
    architecture = DenseArchitecture(observations.width, actions.heads, network)
    if _has_two_logits_per_bit(actions):
        for ours in (ours for ours in names if names[ours].startswith("action_net.")):
            tensors[ours] = tensors[ours][1::2] - tensors[ours][0::2]
    if _uses_sde(data):
        options, features = mapping(decoded(data["policy_kwargs"])), None
        if options.get("sde_net_arch") is None:
            features = last_features(data, observations, tensors, architecture)
        expln = bool(plain_value(options.get("use_expln")))
        log_std = tensors["log_std"]
        tensors["log_std"] = gaussian_log_std(log_std, features, architecture.outputs, expln)
    flat = _flat(architecture.shapes, tensors)
    state = PolicyState(observations, actions, architecture, flat, {}, None, 1.0, None, NO_WRAPPERS)
    return state, names


def _cell_settings(data: dict[str, Any], tensors: Mapping[str, Array]) -> dict[str, Any]:
    """The settings of a RecurrentPPO's LSTMs. A file may lack those of training."""
    n_steps, batch_size = (plain_value(data.get(name, 128)) for name in ("n_steps", "batch_size"))
    return {
        "cell": "lstm",
        "hidden_size": tensors["actor.cell.hidden.weight"].shape[1],
        "sequence_length": sequence_length(n_steps, batch_size),
    }


def _flat(shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Array]) -> Array:
    if {name: tensor.shape for name, tensor in tensors.items()} != shapes:
        raise ValueError("its weights do not fit its spaces")
    return np.concatenate([tensors[name].ravel() for name in shapes])


def _optimiser(
    archive: Archive,
    data: dict[str, Any],
    order: list[str],
    names: dict[str, str],
    policy: PolicyState,
) -> _Optimiser:
    if "policy.optimizer.pth" not in archive.names:
        return _Optimiser(None, 0.0, "Its optimiser was not saved, so Adam starts afresh.")
    file = TorchFile(archive.read("policy.optimizer.pth"))
    group, states = file.value["param_groups"][0], mapping(file.value["state"])
    rate = number(group["lr"])
    if _uses_sde(data):  # Its moments are of the gradients under another noise.
        return _Optimiser(None, rate, None)
    if not _is_plain_adam(data, group):
        return _Optimiser(None, rate, "Its optimiser is not a plain Adam, so that starts afresh.")
    # A parameter that never had a step, such as TRPO's actor, has no entry.
    stepped = {order[index]: state for index, state in states.items()}
    shapes = policy.architecture.shapes

    def moment(key: str) -> Array:
        found = {o: file.tensor(stepped[t][key]) for o, t in names.items() if t in stepped}
        if _has_two_logits_per_bit(policy.actions):  # Ours has the gradient of the second.
            found |= {o: found[o][1::2] for o in found if names[o].startswith("action_net.")}
        zeros = {o: np.zeros(shape, np.float32) for o, shape in shapes.items()}
        return _flat(shapes, zeros | found)

    counts = [state["step"] for state in stepped.values()]
    steps = max((n if isinstance(n, int) else int(file.tensor(n)) for n in counts), default=0)
    adam = OptimizerState(moment("exp_avg"), moment("exp_avg_sq"), steps)
    if adam.second.min() < 0 or not 0 <= steps < 2**60:
        raise ValueError("its optimiser is out of range")
    epsilon = number(group["eps"])
    if epsilon != ADAM_EPSILON:
        change = f"Its Adam's epsilon is {epsilon:g}, and is replaced by {ADAM_EPSILON:g}."
        return _Optimiser(adam, rate, change)
    return _Optimiser(adam, rate, None)


def _is_plain_adam(data: dict[str, Any], group: dict[str, Any]) -> bool:
    chosen = mapping(decoded(data["policy_kwargs"])).get("optimizer_class")
    # Without weight decay, AdamW is Adam.
    if chosen and chosen.name not in ("torch.optim.adam.Adam", "torch.optim.adamw.AdamW"):
        return False
    options = [group.get(name) for name in ("weight_decay", "amsgrad", "maximize")]
    return group.get("betas") == (0.9, 0.999) and not any(options)


def _settings(data: dict[str, Any], rate: float) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings and counters, and a sentence for each setting that is not as it was."""
    settings: dict[str, Any] = {}
    lost = {}
    if "_stats_window_size" in data:  # the one argument that SB3 keeps under another name
        data = data | {"stats_window_size": data["_stats_window_size"]}
    for name in (name for name in PLAIN_SETTINGS if name in data):
        value = plain_value(data[name])
        if value is None or isinstance(value, str | int | float):
            settings[name] = value
        else:
            lost[name] = f"Its {name} is not a plain value, and is replaced by the default."

    # SB3 finishes its last rollout, so the progress and a linear rate usually end below 0.
    progress = settings.get("_current_progress_remaining", 1.0)
    settings["_current_progress_remaining"] = max(number(progress), 0.0)
    stand_ins = {
        "learning_rate": rate if rate > 0 else 3e-4,
        "clip_range": 0.2,
        "clip_range_vf": None,
    }
    for name in (name for name in SCHEDULES if data.get(name) is not None):
        settings[name] = schedule_in(decoded(data[name]))
        if settings[name] is None:
            settings[name] = stand_ins[name]
            lost[name] = f"Its {name} is a function, and is replaced by {settings[name]}."

    buffer = decoded(data.get("rollout_buffer_class"))
    if buffer and not buffer.name.startswith(("stable_baselines3.", _MASKABLE)):
        lost["rollout_buffer_class"] = "Its own rollout buffer is replaced by the usual one."
    if data.get("rollout_buffer_kwargs"):
        lost["rollout_buffer_kwargs"] = "Its rollout_buffer_kwargs are left out."
    options = mapping(decoded(data["policy_kwargs"]))  # The network shows the others.
    settings["policy_kwargs"] = {
        key: type(usual)(number(options.get(key, usual))) for key, usual in INITIALISATION.items()
    }
    return settings, lost
