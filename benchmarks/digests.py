"""Digests of the weights and returns of short runs, to show that a change alters no result.

Run it before and after the change, on one machine, and compare the two outputs. Arguments choose
runs by a part of their names.
"""

import hashlib
import sys
import tempfile
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
from safetensors.numpy import load_file

import surefoot as sf
from surefoot import sb3

PENDULUM, CARTPOLE = "Pendulum-v1", "CartPole-v1"
SHORT = {"steps": 5000, "seed": 1, "eval_episodes": 3, "verbose": False}
PYTHON = {"compile_env": False, "workers": 1}
TORCH = {**PYTHON, "engine": "torch", "steps": 2600}
SMALL = {"actor_layers": (16,), "critic_layers": (16,)}


class Returns(sf.Hook):
    """Keeps the evaluations' returns, and can stop the run."""

    def __init__(self, stop_at=None):
        self.returns, self.stop_at = [], stop_at

    def on_update(self, event):
        if self.stop_at and event.steps - 2048 < self.stop_at <= event.steps:
            event.stop()

    def on_evaluation(self, event):
        self.returns += [float(value) for value in event.evaluation.returns]


def pictured_cartpole():
    def picture(observation):
        return np.resize(np.clip(128 + 50 * observation, 0, 255), (20, 20, 1)).astype(np.uint8)

    space = gym.spaces.Box(0, 255, (20, 20, 1), np.uint8)
    return gym.wrappers.TransformObservation(gym.make(CARTPOLE), picture, space)


def digest(policy, folder, returns=()):
    policy.save(folder / "policy.safetensors")
    tensors = load_file(folder / "policy.safetensors")
    weights = b"".join(name.encode() + tensors[name].tobytes() for name in sorted(tensors))
    parts = weights, np.array(returns, float).tobytes()
    return " ".join(hashlib.sha256(part).hexdigest()[:12] for part in parts)


def trained(env, algorithm=None, **settings):
    def run(folder):
        hook = Returns()
        policy = sf.train(env, algorithm, hooks=hook, **SHORT | settings).policy
        return digest(policy, folder, hook.returns)

    return run


def resumed(env, **settings):
    def run(folder):
        sf.train(env, out=folder / "run", hooks=Returns(2000), **SHORT | {"steps": 7000} | settings)
        hook = Returns(2000)
        policy = sf.resume(folder / "run", hooks=hook, verbose=False).policy
        return digest(policy, folder, hook.returns)

    return run


def continued(folder):
    first = sf.train(PENDULUM, **SHORT | PYTHON).policy
    return digest(sf.train(PENDULUM, start_from=first, **SHORT | PYTHON).policy, folder)


def adapted(kind, policy, **settings):
    def run(folder):
        model = getattr(sb3, kind)(policy, CARTPOLE, n_steps=256, seed=1, **settings).learn(1024)
        weights = model.get_parameters()["policy"]
        data = b"".join(np.asarray(weights[name]).tobytes() for name in sorted(weights))
        return hashlib.sha256(data).hexdigest()[:12]

    return run


PENALTY = sf.PPO(objective="adaptive_kl", clip_range_vf=0.2, target_kl=0.02, ent_coef=0.01)
RUNS = {
    "ppo, sequential, two workers": trained(PENDULUM, compile_env=False, workers=2),
    "ppo, twin": trained(PENDULUM),
    "ppo, MuJoCo twin": trained("Hopper-v5"),
    "ppo, vector": trained(lambda: gym.make_vec(CARTPOLE, 4, "sync")),
    "ppo, masks": trained("Taxi-v4", **PYTHON),
    "ppo, trunk and penalty": trained(
        PENDULUM, PENALTY, preset="paper", network=sf.MLP(shared_layers=(32,)), **PYTHON
    ),
    "ppo, textbook": trained(CARTPOLE, preset="textbook", **PYTHON | {"steps": 500}),
    "ppo, gru": trained(PENDULUM, network=sf.Recurrent(), **PYTHON),
    "ppo, lstm, twin": trained(CARTPOLE, network=sf.Recurrent(cell="lstm")),
    "ppo, start_from": continued,
    "trpo, defaults": trained(PENDULUM, sf.TRPO(), **PYTHON),
    "trpo, paper": trained(CARTPOLE, sf.TRPO(), preset="paper", **PYTHON),
    "pg": trained(CARTPOLE, sf.PolicyGradient(), **PYTHON | {"steps": 1000}),
    "torch, ppo": trained(PENDULUM, network=sf.MLP(**SMALL), **TORCH),
    "torch, trpo": trained(PENDULUM, sf.TRPO(), preset="paper", network=sf.MLP(**SMALL), **TORCH),
    "torch, lstm": trained(CARTPOLE, network=sf.Recurrent(cell="lstm", hidden_size=8), **TORCH),
    "torch, cnn": trained(pictured_cartpole, network=sf.CNN(cnn_features=8), **TORCH),
    "resume, sequential": resumed(PENDULUM, **PYTHON),
    "resume, twin, gru": resumed(PENDULUM, network=sf.Recurrent()),
    "adapter, ppo": adapted("PPO", "MlpPolicy"),
    "adapter, trpo": adapted("TRPO", "MlpPolicy"),
    "adapter, lstm": adapted(
        "RecurrentPPO", "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 8}
    ),
}


def main() -> None:
    warnings.simplefilter("ignore")
    for name, run in RUNS.items():
        if any(part in name for part in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                print(f"{name}: {run(Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
