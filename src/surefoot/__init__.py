"""PPO and TRPO for Gymnasium, at close to the speed of the simulator alone.

The public interface is the names in `__all__`, here and in `surefoot.theory`.
"""

from surefoot import theory
from surefoot.algorithms import PPO, TRPO, PolicyGradient
from surefoot.api.policies import evaluate, load
from surefoot.api.resume import resume
from surefoot.api.running import Run
from surefoot.api.train import train
from surefoot.core.errors import EnvError, FileError, SettingError, SurefootError
from surefoot.core.network import CNN, MLP, Modules
from surefoot.maths.schedules import Schedule
from surefoot.policy.policy import Policy
from surefoot.training.evaluation import Evaluation
from surefoot.training.hooks import (
    EndEvent,
    EvaluationEvent,
    Hook,
    RolloutEvent,
    StartEvent,
    UpdateEvent,
)

__version__ = "0.1.0"

__all__ = [
    "CNN",
    "MLP",
    "PPO",
    "TRPO",
    "EndEvent",
    "EnvError",
    "Evaluation",
    "EvaluationEvent",
    "FileError",
    "Hook",
    "Modules",
    "Policy",
    "PolicyGradient",
    "RolloutEvent",
    "Run",
    "Schedule",
    "SettingError",
    "StartEvent",
    "SurefootError",
    "UpdateEvent",
    "evaluate",
    "load",
    "resume",
    "theory",
    "train",
]
