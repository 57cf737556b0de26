"""Play the model that sb3_train.py saved."""

import gymnasium as gym

from surefoot.sb3 import PPO

env = gym.make("Walker2d-v5", exclude_current_positions_from_observation=False)
model = PPO.load("./best.pth")

for episode in range(3):
    (obs, _), total, over = env.reset(seed=episode), 0.0, False
    while not over:
        action, _ = model.predict(obs, deterministic=True)
        obs, reward, terminated, truncated, _ = env.step(action)
        total, over = total + reward, terminated or truncated
    print(f"Episode {episode}: return {total:.1f}")
