"""The timed jobs in Stable-Baselines3: python peer.py JOB STEPS SEED FOLDER."""

import sys
from pathlib import Path

import gymnasium as gym
import torch
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


def walker(algo: str, seed: int) -> PPO | TRPO:
    torch.set_num_threads(1)  # More threads only slow down so small a network.
    env = VecNormalize(make_vec_env("Walker2d-v5", n_envs=2, seed=seed))
    common = {"n_steps": 1024, "seed": seed, "device": "cpu"}
    if algo == "ppo":
        return PPO("MlpPolicy", env, **common)
    return TRPO("MlpPolicy", env, cg_max_steps=25, n_critic_updates=20, **common)


def pong(seed: int) -> PPO:
    """The atari preset's environment and settings, on all cores."""

    def make() -> gym.Env:
        env = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1))
        return gym.wrappers.FrameStackObservation(env, 4)

    settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 3, "ent_coef": 0.01}
    schedules = {"learning_rate": lambda left: 2.5e-4 * left, "clip_range": lambda left: 0.1 * left}
    return PPO("CnnPolicy", make_vec_env(make, 8), seed=seed, device="cpu", **settings, **schedules)


def main(job: str, steps: str, seed: str, folder: str) -> None:
    model = pong(int(seed)) if job == "pong" else walker(job, int(seed))
    model.learn(int(steps)).save(Path(folder, job))


if __name__ == "__main__":
    main(*sys.argv[1:])
