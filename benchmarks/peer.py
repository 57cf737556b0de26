"""The speed job in Stable-Baselines3: python peer.py ALGO STEPS SEED FOLDER."""

import sys
from pathlib import Path

import torch
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize


def main(algo: str, steps: str, seed: str, folder: str) -> None:
    torch.set_num_threads(1)
    env = VecNormalize(make_vec_env("Walker2d-v5", n_envs=2, seed=int(seed)))
    common = {"n_steps": 1024, "seed": int(seed), "device": "cpu"}
    if algo == "ppo":
        model = PPO("MlpPolicy", env, **common)
    else:
        model = TRPO("MlpPolicy", env, cg_max_steps=25, n_critic_updates=20, **common)
    model.learn(int(steps)).save(Path(folder, algo))


if __name__ == "__main__":
    main(*sys.argv[1:])
