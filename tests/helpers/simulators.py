"""One small simulator on tensors, behind each interface that GPU simulators offer.

As theirs do, it overwrites its buffers in place. Its rewards and episodes depend on the actions.
"""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import AutoresetMode

UNBOUNDED = Box(-np.inf, np.inf, (2,))


class Simulator:
    """A point that is pushed along two axes. It falls off beyond ±1.5, and is paid for x₀."""

    max_episode_length = 7

    def __init__(self, num_envs=5, device="cpu", push=0.5):
        self.num_envs, self.device = num_envs, device
        self.x, self.reward = torch.zeros(num_envs, 2).to(device), torch.zeros(num_envs).to(device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.starts = torch.linspace(-1.2, 1.4, 2 * num_envs).view(2, -1).T.to(device)
        self.push, self.steps, self.spoil = push, 0, lambda simulator: None

    def restart(self, which=None):
        which = self.episode_length_buf >= 0 if which is None else which
        self.x.copy_(torch.where(which[:, None], self.starts, self.x))
        self.episode_length_buf.masked_fill_(which, 0)

    def advance(self, actions):
        assert isinstance(actions, torch.Tensor)
        assert actions.device == self.x.device
        self.x += self.push * actions
        self.reward.copy_(self.x[:, 0])
        self.episode_length_buf += 1
        self.steps += 1
        fell = self.x.abs().amax(dim=1) > 1.5
        self.spoil(self)
        return fell, self.episode_length_buf >= self.max_episode_length

    def set_push(self, push):
        self.push = push


class TensorVectorEnv(Simulator, gym.vector.VectorEnv):
    """Gymnasium's interface. `finals` is the name of the final observations, if it gives them."""

    single_observation_space, single_action_space = UNBOUNDED, Box(-1, 3, (2,))

    def __init__(self, mode=AutoresetMode.SAME_STEP, finals="final_obs", **arguments):
        super().__init__(**arguments)
        self.metadata, self.mode, self.finals = {"autoreset_mode": mode}, mode, finals

    def observe(self):
        return self.x

    def info(self):
        return {"success": self.x[:, 0] > 1, "height": self.x[:, 1].clone()}

    def reset(self, *, seed=None, options=None):
        self.restart(options["reset_mask"] if options else None)
        self.over = self.episode_length_buf < 0
        return self.observe(), self.info()

    def step(self, actions):
        fell, late = self.advance(actions)
        extra = {}
        if self.mode == AutoresetMode.SAME_STEP:
            if self.finals:
                extra = {
                    self.finals: nested(torch.clone, self.observe()),
                    "final_info": self.info(),
                }
            self.restart(fell | late)
        elif self.mode == AutoresetMode.NEXT_STEP:
            self.restart(self.over)
            fell, late = fell & ~self.over, late & ~self.over
            self.over = fell | late
        return self.observe(), self.reward, fell, late, self.info() | extra


class MixedEnv(TensorVectorEnv):
    """Nested spaces, with every kind of head, and masks in the info."""

    single_observation_space = Dict(a_clock=Discrete(8, start=1), x=UNBOUNDED)
    single_action_space = Dict(
        bits=MultiBinary(2), gear=Discrete(3, start=-1), push=Box(0, 2, (2,))
    )

    def observe(self):
        return {"a_clock": self.episode_length_buf + 1, "x": self.x}

    def flags(self):
        return (self.episode_length_buf[:, None] + torch.arange(7).to(self.device)) % 3 > 0

    def info(self):
        masks = {"bits": self.flags()[:, :4], "gear": self.flags()[:, 4:]}
        return super().info() | {"action_mask": masks}

    def advance(self, actions):
        assert (actions["bits"].dtype, actions["gear"].dtype) == (torch.int8, torch.int64)
        return super().advance(actions["push"] * actions["bits"] * actions["gear"][:, None])


class MaskMethodEnv(MixedEnv):
    info = TensorVectorEnv.info

    def action_masks(self):
        return self.flags()


class ObservedMaskEnv(MixedEnv):
    single_observation_space = Dict(action_mask=MultiBinary(7), x=UNBOUNDED)
    info = TensorVectorEnv.info

    def observe(self):
        return {"action_mask": self.flags(), "x": self.x}


class ImageEnv(TensorVectorEnv):
    single_observation_space = Dict(image=Box(0, 255, (16, 16), np.uint8), x=UNBOUNDED)

    def observe(self):
        shade = (30 * self.episode_length_buf).to(torch.uint8)
        return {"image": shade[:, None, None].expand(-1, 16, 16), "x": self.x}


class WithArrays(gym.vector.VectorEnv):
    """The same environment as Gymnasium's own would give it."""

    def __init__(self, env):
        self.inner, self.metadata, self.num_envs = env, env.metadata, env.num_envs
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        if hasattr(env, "action_masks"):
            self.action_masks = lambda: nested(_array, env.flags())

    def reset(self, *, seed=None, options=None):
        return nested(_array, self.inner.reset(options=options and nested(self.tensor, options)))

    def step(self, actions):
        *result, info = nested(_array, self.inner.step(nested(self.tensor, actions)))
        if self.inner.finals in info:
            finals = info.pop(self.inner.finals)
            info["final_obs"] = [nested(lambda x, i=i: x[i], finals) for i in range(self.num_envs)]
        return *result, info

    def tensor(self, array):
        return torch.as_tensor(array, device=self.inner.device)


class Legged(Simulator):
    """rsl_rl's interface, with no more than it promises: no `reset`, `seed` or `close`."""

    num_actions, cfg = 2, {}

    def __init__(self, finals=True, **arguments):
        super().__init__(**arguments)
        self.finals = finals

    def get_observations(self):
        return {"policy": self.x, "critic": self.episode_length_buf[:, None].float()}

    def step(self, actions):
        fell, late = self.advance(actions)
        extras = {"time_outs": (late & ~fell).float(), "height": self.x[:, 1].clone()}
        extras["log"] = {"Curriculum/push": self.push, "Metrics/two": self.x.new_full((3,), 2.0)}
        if self.finals:
            extras["final_obs"] = nested(torch.clone, self.get_observations())
        self.restart(fell | late)
        return self.get_observations(), self.reward, (fell | late).long(), extras


class IsaacLike(Simulator, gym.Env):
    """Isaac Lab's own environment: an `Env` that holds many, and may name no autoreset mode."""

    is_vector_env, cfg = True, SimpleNamespace(is_finite_horizon=False)
    single_observation_space = Dict(policy=UNBOUNDED, critic=Box(-np.inf, np.inf, (1,)))
    single_action_space, action_space = UNBOUNDED, Box(-np.inf, np.inf, (5, 2))

    def reset(self, *, seed=None, options=None):
        self.restart()
        return Legged.get_observations(self), {}

    def step(self, actions):
        fell, late = self.advance(actions)
        extras = {"final_obs": nested(torch.clone, Legged.get_observations(self))}
        self.restart(fell | late)
        return Legged.get_observations(self), self.reward, fell, late, extras


def nested(function, given):
    if isinstance(given, dict):
        return {key: nested(function, part) for key, part in given.items()}
    if isinstance(given, tuple):
        return tuple(nested(function, part) for part in given)
    return function(given)


def _array(tensor):
    return tensor.cpu().numpy().copy()
