"""The settings of a network: an MLP, one for sets, the built-in CNN, or a user's own modules."""

import json
import sys
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from surefoot.core import validators
from surefoot.core.errors import SettingError
from surefoot.core.settings import Declaration, Settings, declarations, inherited, setting
from surefoot.maths.distributions import MAX_LOG_STD, MIN_LOG_STD

ACTIVATIONS = ("tanh", "relu", "leaky_relu", "elu")


class CellShape(NamedTuple):
    """How many vectors of `hidden_size` a kind of cell has."""

    gates: int  # in PyTorch's order. GRU: reset, update, new. LSTM: input, forget, cell, output.
    states: int  # h, and an LSTM's c


CELLS = {"gru": CellShape(gates=3, states=1), "lstm": CellShape(gates=4, states=2)}
CELL_DEFAULTS = {"hidden_size": 64, "sequence_length": 32}

MAX_SYMMETRY_TEXT = 400_000  # config.toml must hold it
MAX_ROWS = 50_000


def is_module(value: object) -> bool:
    """Whether this is a `torch.nn.Module`. If PyTorch is not imported yet, nothing is."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _to_module(value: object) -> object:
    if not is_module(value):
        raise TypeError
    return value


_MODULE = validators.optional(validators.Validator("an instance of torch.nn.Module", _to_module))


def _to_symmetry(value: object) -> str:
    """JSON text, which files can hold and settings can compare. The spaces decide if it fits."""
    if not isinstance(value, str):
        value = json.dumps(value, default=_as_json)
    maps = json.loads(value)
    if not (isinstance(maps, dict) and maps.keys() == {"observation", "action"}):
        raise TypeError
    text = json.dumps(maps, sort_keys=True, separators=(",", ":"))
    if len(text) > MAX_SYMMETRY_TEXT:
        raise SettingError(f"The limit is {MAX_SYMMETRY_TEXT:,} characters of JSON.")
    return text


def _as_json(value: object) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic | range):
        return np.asarray(value).tolist()
    raise SettingError(f"It holds a {type(value).__name__}.")


_SYMMETRY = validators.optional(
    validators.Validator(
        'a dict or a JSON object with a map under "observation" and one under "action"',
        _to_symmetry,
    )
)


def _to_key(value: object) -> str:
    if not (isinstance(value, str) and value and value.isprintable()):
        raise TypeError
    return value


_KEY = validators.optional(validators.Validator("a key of a Dict observation", _to_key))


class Network(Settings):
    """What all networks have. By itself, it stands for the one that suits the observations."""

    _name: ClassVar[str] = "auto"

    actor_layers: tuple[int, ...] = setting(
        default=(128, 128),
        validator=validators.WIDTHS,
        fixed=True,
        help="Widths of the actor's hidden layers. After a trunk, none unless you give them.",
    )
    critic_layers: tuple[int, ...] = setting(
        default=(128, 128), validator=validators.WIDTHS, fixed=True, help="The same for the critic."
    )
    activation: str = setting(
        default="tanh",
        validator=validators.choice(*ACTIVATIONS),
        fixed=True,
        help="Activation of those hidden layers.",
    )
    log_std_init: float = setting(
        default=-1.0,
        validator=validators.real(MIN_LOG_STD, MAX_LOG_STD),
        fixed=True,
        help="Initial log standard deviation of Box actions.",
    )
    cell: str | None = setting(
        default=None,
        validator=validators.optional(validators.choice(*CELLS)),
        fixed=True,
        help="gru or lstm: give actor and critic a recurrent cell each, before their layers.",
    )
    hidden_size: int | None = setting(
        default=None,
        validator=validators.optional(validators.whole(1, validators.MAX_WIDTH)),
        fixed=True,
        help=f"Width of that cell. With none, {CELL_DEFAULTS['hidden_size']}.",
    )
    sequence_length: int | None = setting(
        default=None,
        validator=validators.optional(validators.whole(1, 10**6)),
        fixed=True,
        help="The most steps that a gradient goes back through that cell. With none, "
        f"{CELL_DEFAULTS['sequence_length']}.",
    )
    critic_only: tuple[str, ...] = setting(
        default=(),
        validator=validators.keys("keys of a Dict observation, such as wind,mass"),
        fixed=True,
        help="Keys of a Dict observation that reach only the critic. The policy acts without them.",
    )
    symmetry: Any = setting(
        default=None,
        validator=_SYMMETRY,
        fixed=True,
        help="How a mirror reorders and negates observations and actions. The policy is then "
        "exactly symmetric. Unless it is given, an environment's own attribute symmetry counts.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, default in CELL_DEFAULTS.items():
            if self.cell and getattr(self, name) is None:
                object.__setattr__(self, name, default)
            elif not self.cell and getattr(self, name) is not None:
                raise SettingError(
                    f"{name} has no effect without a recurrent cell. Remove it, or set cell to "
                    "gru or lstm."
                )
        if self.critic_only and hasattr(self, "share_trunk") and "share_trunk" not in self._given:
            object.__setattr__(self, "share_trunk", False)
        if self.critic_only and self._shared:
            raise SettingError(
                "critic_only needs a separate critic, because a shared trunk would show those "
                "entries to the actor. Remove shared_layers, or set share_trunk to false."
            )
        if self.symmetry and isinstance(self, CNN | Modules):
            raise SettingError(
                "symmetry ties the weights of dense layers and cells, and does not tell how the "
                "mirror acts on the features of a CNN or of your own modules. Use an MLP, or give "
                "the network symmetry=None (--symmetry none)."
            )

    @property
    def _has_trunk(self) -> bool:
        """Whether actor and critic read a trunk's features, and not the observation."""
        return False

    @property
    def _shared(self) -> bool:
        """Whether that is one trunk for both."""
        return self._has_trunk and getattr(self, "share_trunk", True)


class MLP(Network):
    """An actor and a critic of dense layers, separate or on a shared trunk."""

    _name = "mlp"

    shared_layers: tuple[int, ...] = setting(
        default=(),
        validator=validators.WIDTHS,
        fixed=True,
        help="Widths of an MLP's trunk, which feeds actor and critic.",
    )

    @property
    def _has_trunk(self) -> bool:
        return bool(self.shared_layers)


class Entities(Network):
    """A network for a set, such as vehicles or jobs: an observation with a row for each.

    The order of the rows does not matter, and a trained policy takes any number of them. Other
    entries of the observation are context for every row. `actor_layers` and `critic_layers` read a
    pool of the encoded rows.
    """

    _name = "entities"
    shared_layers: ClassVar[tuple[int, ...]] = ()

    actor_layers: tuple[int, ...] = inherited(Network, "actor_layers", default=(64,))
    critic_layers: tuple[int, ...] = inherited(Network, "critic_layers", default=(64,))
    rows: str | None = setting(
        default=None,
        validator=_KEY,
        fixed=True,
        help="For a set: the key of a Dict observation that has a row for each entity, as a Box "
        "(rows, features) or a Sequence of Boxes. With none, the observation itself has.",
    )
    present: str | None = setting(
        default=None,
        validator=_KEY,
        fixed=True,
        help="The key of the flags that say which of those rows count. With none, all do.",
    )
    act_on_rows: bool = setting(
        default=False,
        validator=validators.SWITCH,
        fixed=True,
        help="The action picks one of those rows, with any further choices after them, or has a "
        "part for each row.",
    )
    max_rows: int | None = setting(
        default=None,
        validator=validators.optional(validators.whole(1, MAX_ROWS)),
        fixed=True,
        help="If those rows are a Sequence, the most that it has in training.",
    )
    row_layers: tuple[int, ...] = setting(
        default=(64, 64),
        validator=validators.WIDTHS,
        fixed=True,
        help="Widths of the layers that encode each of those rows.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.row_layers:
            raise SettingError("row_layers needs at least one layer, such as 64.")
        if self.cell:
            raise SettingError(
                "Entities has no recurrent cell: the order of the rows has no meaning, so nothing "
                "says which row of one step is which of the next. Remove cell, and put what must "
                "be remembered in each row's features or in the context."
            )
        if self.symmetry:
            raise SettingError(
                "symmetry maps each place in an observation to another, and the rows of Entities "
                "have no places. Use an MLP, or give the network symmetry=None (--symmetry none)."
            )


class CNN(Network):
    """A trunk that convolves each image and joins the result with the other observations."""

    _name = "cnn"

    cnn_features: int = setting(
        default=512,
        validator=validators.whole(1, validators.MAX_WIDTH),
        fixed=True,
        help="Width of the CNN's last layer.",
    )
    share_trunk: bool = setting(
        default=True,
        validator=validators.SWITCH,
        fixed=True,
        help="Whether actor and critic share one CNN or trunk module, or get a copy each.",
    )

    @property
    def _has_trunk(self) -> bool:
        return True


class Modules(Network):
    """A user's own PyTorch modules. Dense layers stand in for a missing actor or critic."""

    _name = "modules"

    trunk: Any = setting(
        default=None, validator=_MODULE, storable=False, help="From observations to features."
    )
    actor: Any = setting(
        default=None,
        validator=_MODULE,
        storable=False,
        help="From features or observations to means and logits.",
    )
    critic: Any = setting(
        default=None,
        validator=_MODULE,
        storable=False,
        help="From features or observations to one value.",
    )
    share_trunk: bool = inherited(CNN, "share_trunk", default=True)

    @property
    def _has_trunk(self) -> bool:
        return self.trunk is not None


class Recurrent(Network):
    """A network with memory: after `trunk` if one is given, or after the CNN if there is an image.

    It stands for the `MLP`, `CNN` or `Modules` that has these settings.
    """

    _name = "recurrent"

    cell: str = setting(
        default="gru", validator=validators.choice(*CELLS), fixed=True, help="gru or lstm."
    )
    trunk: Any = inherited(Modules, "trunk", default=None)


NETWORKS: dict[str, type[Network]] = {cls._name: cls for cls in (MLP, Entities, CNN, Modules)}

# The networks that flags and config.toml can describe.
FROM_TEXT: tuple[type[Network], ...] = (MLP, CNN, Entities)


def network_declarations() -> dict[str, Declaration]:
    """Their settings, each as the first of them declares it."""
    declared: dict[str, Declaration] = {}
    for kind in FROM_TEXT:
        for name, declaration in declarations(kind).items():
            declared.setdefault(name, declaration)
    return declared
