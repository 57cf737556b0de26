"""Small PettingZoo environments whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

CLOCK = Box(0, np.inf, (1,))


class Scripted(AECEnv):
    """Move t is by `script[t][0]`, pays `script[t][1]`, and ends the agents in `script[t][2]`.

    Those are truncated if their name is in capitals there. An agent observes 10 t + its number.
    """

    metadata = {"name": "scripted"}  # noqa: RUF012

    def __init__(self, script, possible_agents="abc"):
        self.script, self.possible_agents = script, list(possible_agents)

    def observation_space(self, agent):
        return CLOCK

    def action_space(self, agent):
        return Discrete(3)

    def observe(self, agent):
        return np.array([10 * self.t + self.possible_agents.index(agent)], np.float32)

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection = 0, self.possible_agents[:], self.script[0][0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "12")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "12")
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[self.agent_selection] or self.truncations[self.agent_selection]:
            return self._was_dead_step(action)
        mover, rewards, ended = self.script[self.t]
        self.t += 1
        self.rewards = {agent: rewards.get(agent, 0) for agent in self.agents}
        self.infos[mover] = {"fuel": self.t}
        for agent in ended:
            (self.truncations if agent.isupper() else self.terminations)[agent.lower()] = True
        self.agent_selection = self.script[self.t % len(self.script)][0]
        self._deads_step_first()


class Simultaneous(ParallelEnv):
    metadata = {"name": "simultaneous"}  # noqa: RUF012

    def observation_space(self, agent):
        return CLOCK

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.t, self.rng, self.agents = 0, np.random.default_rng(seed), self.first_agents()
        return self.observe(self.agents), {agent: self.info(agent) for agent in self.agents}

    def first_agents(self):
        return self.possible_agents[:]

    def observe(self, agents):
        return {agent: np.full(1, self.t, np.float32) for agent in agents}

    def info(self, agent):
        return {}

    def result(self, rewards, terminated=(), truncated=(), joining=()):
        told = [*self.agents, *joining]
        self.agents = [agent for agent in told if agent not in (*terminated, *truncated)]
        flags = ({agent: agent in own for agent in told} for own in (terminated, truncated))
        return self.observe(told), rewards, *flags, {agent: self.info(agent) for agent in told}


class Relay(Simultaneous):
    """`early` leaves after step 2 and `late` joins then, until the limit of 5. Step t pays t."""

    possible_agents = ["early", "stays", "late"]  # noqa: RUF012

    def first_agents(self):
        return self.possible_agents[:2]

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        rewards = dict.fromkeys(self.agents, self.t)
        if self.t == 2:
            return self.result(rewards, terminated=["early"], joining=["late"])
        return self.result(rewards, truncated=self.agents if self.t == 5 else ())


class Roles(Simultaneous):
    """All see the same, and are paid 1 if no two choose alike. So each must know which it is."""

    possible_agents = ["agent_0", "agent_1", "agent_2"]  # noqa: RUF012
    pay = 1

    def step(self, actions):
        reward = self.pay * (len(set(actions.values())) == 3)
        return self.result(dict.fromkeys(self.agents, reward), terminated=self.agents)

    def state(self):
        return self.rng.random(2)

    def set_pay(self, pay):
        self.pay = pay


class Pilots(Simultaneous):
    """Unlike agents for 6 steps. `pointer` may only choose what its mask allows, and is paid for
    the cue that it sees. `lever` is paid for being near that cue."""

    possible_agents = ["pointer", "lever"]  # noqa: RUF012

    def observation_space(self, agent):
        return Discrete(3) if agent == "pointer" else Box(0, 2, (2,))

    def action_space(self, agent):
        return Discrete(3) if agent == "pointer" else Box(0, 2, (1,))

    def observe(self, agents):
        self.cue = int(self.rng.integers(3))
        return {"pointer": self.cue, "lever": np.full(2, self.cue, np.float32)}

    def info(self, agent):
        return {"action_mask": np.arange(3) != (self.cue + 1) % 3} if agent == "pointer" else {}

    def step(self, actions):
        assert actions["pointer"] != (self.cue + 1) % 3
        self.t += 1
        miss = abs(float(actions["lever"][0]) - self.cue)
        rewards = {"pointer": float(actions["pointer"] == self.cue), "lever": 2 - miss}
        return self.result(rewards, truncated=self.agents if self.t == 6 else ())


class Stakes(Simultaneous):
    """Rock, paper and scissors, where rock over scissors pays 2. The equilibrium is ¼, ½, ¼."""

    possible_agents = ["left", "right"]  # noqa: RUF012
    PAYS = np.array([[0, -1, 2], [1, 0, -1], [-2, 1, 0]])

    def step(self, actions):
        pay = self.PAYS[actions["left"], actions["right"]]
        return self.result({"left": pay, "right": -pay}, terminated=self.agents)


class Nim(AECEnv):
    """Take 1 or 2 from a heap of 4 to 8. The last taker wins, so leave a multiple of 3."""

    metadata = {"name": "nim", "render_fps": 5}  # noqa: RUF012
    possible_agents = ["first", "second"]  # noqa: RUF012
    render_mode = None

    def observation_space(self, agent):
        return Discrete(9)

    def action_space(self, agent):
        return Discrete(2)

    def observe(self, agent):
        return self.heap

    def reset(self, seed=None, options=None):
        self.heap = int(np.random.default_rng(seed).integers(4, 9))
        self.agents, self.agent_selection = self.possible_agents[:], "first"
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "12")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "12")
        self.infos = {agent: {"action_mask": [1, 1]} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        assert action < self.heap
        self.heap -= action + 1
        self.agent_selection = other = "second" if mover == "first" else "first"
        self.infos[other] = {"action_mask": [1, self.heap > 1]}
        if not self.heap:
            self.rewards, self.terminations = {mover: 1, other: -1}, {mover: True, other: True}

    def render(self):
        return np.full((16, 16, 3), 30 * self.heap, np.uint8) if self.render_mode else None


def take_one(observation):
    return 0


def perfect_nim(observation):
    return int(observation % 3 == 2)
