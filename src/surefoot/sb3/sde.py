"""What a model that SB3 trained with gSDE cannot do here, since its noise is not kept."""

import warnings

from surefoot.core.errors import SettingError


def refuse_sde() -> SettingError:
    """The error for training with `use_sde`."""
    return SettingError(
        "use_sde is not supported in training. Remove it, or keep to SB3 for this. A model that "
        "SB3 trained with it trains on with ordinary Gaussian noise after load(path, env, "
        "use_sde=False)."
    )


def warn_of_sde(consequence: str) -> None:
    """Warn the caller of a model's method that it does not get SB3's noise."""
    warnings.warn(
        "This model was trained with gSDE (use_sde), whose state-dependent noise is not kept. "
        f"{consequence} Use predict(deterministic=True), or accept that noise with "
        "load(path, use_sde=False).",
        stacklevel=3,
    )
