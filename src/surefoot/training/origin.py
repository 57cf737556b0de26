"""How a run was set up, which a checkpoint keeps so that a resume goes on in the same way."""

from pathlib import Path
from typing import NamedTuple

from surefoot.config.file import config_text
from surefoot.config.plan import Plan
from surefoot.policy.container import StoredData


class RunOrigin(NamedTuple):
    """The settings, and what config.toml cannot tell."""

    config: str  # the text of config.toml
    needs: list[str]  # the arguments of `train` that no file can hold
    eval_env: str | None  # if that was an id
    env_title: str | None  # None in an older checkpoint

    def stored(self) -> StoredData:
        """Its piece of a checkpoint."""
        return StoredData({"origin": self._asdict()}, {})


def read_origin(training: StoredData) -> RunOrigin | None:
    """The inverse of `RunOrigin.stored`, or None for a policy file that is not a checkpoint."""
    if "origin" not in training.header:
        return None
    origin = training.header["origin"]
    return RunOrigin(origin["config"], origin["needs"], origin["eval_env"], origin.get("env_title"))


def origin_of(plan: Plan, eval_env: object, start_from: Path | None) -> RunOrigin:
    """That of a new or resumed run."""
    eval_id = eval_env if isinstance(eval_env, str) else None
    env, needs = plan.factory.name, []
    if env and env.unstored:
        needs.append("env_kwargs")
    if eval_env is not None and (eval_id is None or ":" in eval_id):
        needs.append("eval_env")
    config = config_text(plan.config, env.as_json() if env else None, start_from)
    return RunOrigin(config, needs, eval_id, plan.env_title)
