"""An SB3 script with its imports changed. It evaluates on the training environment itself."""

import sys

import gymnasium as gym

from surefoot.sb3 import PPO
from surefoot.sb3.common.callbacks import BaseCallback
from surefoot.sb3.common.evaluation import evaluate_policy

STEPS = int(sys.argv[1]) if sys.argv[1:] else 500_000

env = gym.make("Walker2d-v5", exclude_current_positions_from_observation=False, render_mode=None)


class KeepTheBest(BaseCallback):
    def __init__(self):
        super().__init__()
        self.best = -float("inf")

    def _on_step(self):
        if self.n_calls % 10_000 == 0:
            mean, std = evaluate_policy(self.model, env, n_eval_episodes=10, deterministic=True)
            print(f"Step {self.n_calls}: {mean:.1f} +/- {std:.1f}")
            if mean > self.best:
                self.best = mean
                self.model.save("./best.pth")
        return True


model = PPO("MlpPolicy", env, verbose=1)
model.learn(total_timesteps=STEPS, callback=KeepTheBest(), progress_bar=True)
