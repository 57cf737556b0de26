"""The timed jobs of the other libraries: python peer.py JOB STEPS SEED FOLDER [LIBRARY]."""

import importlib
import sys
from pathlib import Path

import gymnasium as gym
import torch
from sb3_contrib import TRPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

WALKER = "Walker2d-v5"


def two_normalised(algorithm: type, env: str, seed: int, **settings: int) -> PPO:
    envs = VecNormalize(make_vec_env(env, n_envs=2, seed=seed))
    return algorithm("MlpPolicy", envs, n_steps=1024, seed=seed, device="cpu", **settings)


def tuned_trpo(seed: int) -> TRPO:
    """The other defaults are δ 0.01, damping 0.1, and critic minibatches of 128 at 1e-3."""
    return two_normalised(TRPO, WALKER, seed, cg_max_steps=25, n_critic_updates=20)


def pong(seed: int, device: str) -> PPO:
    """The atari preset's environment and settings."""

    def make() -> gym.Env:
        env = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1))
        return gym.wrappers.FrameStackObservation(env, 4)

    settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 3, "ent_coef": 0.01}
    schedules = {"learning_rate": lambda left: 2.5e-4 * left, "clip_range": lambda left: 0.1 * left}
    return PPO(
        "CnnPolicy", make_vec_env(make, 8), seed=seed, device=device, **settings, **schedules
    )


def reference(steps: int, seed: int, folder: Path) -> None:
    """SB3's defaults, with 10 deterministic episodes every 10,000 steps, keeping the best."""
    seeing_x = {"exclude_current_positions_from_observation": False}
    env, judge = (make_vec_env(WALKER, seed=seed + i, env_kwargs=seeing_x) for i in (0, 1_000))
    evaluation = EvalCallback(judge, n_eval_episodes=10, best_model_save_path=folder, verbose=0)
    PPO("MlpPolicy", env, seed=seed, device="cpu").learn(steps, evaluation)


def main(job: str, steps: int, seed: int, folder: Path, library: str = "stable_baselines3") -> None:
    if not job.startswith(("pong", "sac")):
        torch.set_num_threads(1)  # More threads only slow down so small a network.
    if job == "reference":
        reference(steps, seed, folder)
        return
    ppo = importlib.import_module(library).PPO
    models = {
        "ppo": lambda: two_normalised(ppo, WALKER, seed),
        "cartpole": lambda: two_normalised(ppo, "CartPole-v1", seed),
        "sac": lambda: SAC("MlpPolicy", WALKER, seed=seed, device="cpu"),
        "trpo": lambda: tuned_trpo(seed),
        "pong": lambda: pong(seed, "cpu"),
        "pong-cuda": lambda: pong(seed, "cuda"),
    }
    models[job]().learn(steps).save(folder / job)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]), *sys.argv[5:])
