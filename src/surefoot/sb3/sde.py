"""What a model that SB3 trained with gSDE cannot do here, since its noise is not kept."""

from surefoot.core.errors import SettingError


def refuse_sde() -> SettingError:
    """The error for training with `use_sde`."""
    return SettingError(
        "use_sde is not supported in training. Remove it, or keep to SB3 for this. A model that "
        "SB3 trained with it trains on with ordinary Gaussian noise after load(path, env, "
        "use_sde=False)."
    )


def refuse_sde_noise(use: str) -> SettingError:
    """The error for a `use` of the model that would need SB3's noise."""
    return SettingError(
        f"This model was trained with gSDE (use_sde), whose state-dependent noise is not kept, and "
        f"{use} needs it. Use predict(deterministic=True), or accept ordinary Gaussian noise with "
        "load(path, use_sde=False)."
    )
