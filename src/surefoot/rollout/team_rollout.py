"""One rollout in compiled environments with several agents, which fills a joint buffer."""

from collections.abc import Callable
from functools import partial

import numpy as np

from surefoot.core.arrays import Array
from surefoot.envs.compiled.copies import EnvCopies
from surefoot.envs.compiled.record import OBSERVATION_AT
from surefoot.policy.actor import Actor
from surefoot.policy.state import Behaviour
from surefoot.policy.team_actor import TeamActor
from surefoot.policy.teams import groups_of
from surefoot.rollout import team_kernel as kernel
from surefoot.rollout.buffer import EpisodeTracker, RolloutBuffer
from surefoot.rollout.collector import EnvGroup
from surefoot.rollout.compiled_kernel import CURSOR, repeat_steps
from surefoot.rollout.compiled_rollout import CompiledRollout, by_time
from surefoot.rollout.credit import reward_key
from surefoot.rollout.team_tables import game_tables, player_tables, scratch_for


class TeamNoise:
    """A rollout's players, and their noise. Without `draw` or `by_step`, that is 0."""

    def __init__(self, actor: TeamActor, streams: Array, rows: int, *, by_step: bool) -> None:
        self.actor, team = actor, actor.layout.team
        self.players, self.block_size = player_tables(actor)
        groups = np.array([team.group_of(name) for name in team.names], np.intp)
        by_agent = np.zeros((len(groups), rows, self.players.networks["outputs"].max()), np.float32)
        chances = np.zeros((rows, 2))
        self.numbers = kernel.Noise(streams, chances, by_agent, groups, len(team.groups), by_step)

    def draw(self, cursors: Array, quotas: Array) -> None:
        """For all steps, and correlated as a `TeamActor`'s is."""
        kernel.draw_noise(self.numbers, self.players, cursors)
        policy, exponent = self.actor.behaviour.policy, self.actor.behaviour.noise_exponent
        actors = [Actor(Behaviour(own, exponent)) for own in groups_of(policy)]
        for noise, group in zip(self.numbers.by_agent, self.numbers.groups, strict=True):
            own = actors[group]
            own.correlate(by_time(noise[:, : own.outputs], quotas))


class TeamRollout(CompiledRollout):
    """Its `actions` are the environment's own: the mover's, or a row for each agent."""

    def __init__(
        self,
        group: EnvGroup,
        copies: EnvCopies,
        cursors: Array,
        tracker: EpisodeTracker,
        noise: TeamNoise,
    ) -> None:
        game = group.envs[min(group.envs)]
        super().__init__(group, copies, cursors, tracker, noise.actor, game.actions)
        self._noise, self._names = noise, game.roster.names
        self._game = game_tables(game, copies, noise.actor.layout)

    def newest_frames(self, label: str) -> Array:
        """In turns, these are the last agent's."""
        columns = np.zeros(OBSERVATION_AT + self._copies.entry.layout.observation_size, np.intp)
        columns[self._game.view_words] = self._game.view_columns
        frames = self._copies.frames[label]
        return self.buffer.observations[:, columns[OBSERVATION_AT:][frames.newest : frames.end]]

    def _take_steps(self, info_offsets: Array, info_bytes: Array) -> None:
        copies, noise = self._copies, self._noise
        work = _actors_work(noise, self._game, self.buffer, self.env_actions)._replace(
            entry=copies.entry.address,
            records=copies.words,
            record_ints=copies.words.view(np.int64),
            record_bytes=copies.words.view(np.uint8),
            cursors=self._cursors,
            claims=np.zeros(len(copies), np.int64),
            states=self._states,
            info_bytes=info_bytes,
            info_offsets=info_offsets,
            resets_after_last_episode=self.resets_after_ends,
        )

        def for_thread() -> Callable[[], None]:
            scratch = scratch_for(noise.players, noise.block_size, self._game.mask_size)
            return partial(kernel.run_rollout, work, scratch)

        self._run_kernel(for_thread, len(copies), work.stop)
        rewards = zip(map(reward_key, self._names), work.agent_rewards, strict=True)
        self.buffer.write_infos(slice(None), dict(rewards))

    def _describe_invalid(self, copy: int) -> str:
        """The actor finds the agent that cannot act, by trying the row itself."""
        row = slice(self._cursors["row"][copy], self._cursors["row"][copy] + 1)
        raw, state = self.buffer.observation_rows(row), self._states[copy : copy + 1]
        self._actor.bind_rollout(raw, None, self.buffer.actions[row], state, False).act(0, 1)
        return self._actor.describe_invalid(raw, 0)


def load_team_kernels(actor: TeamActor) -> None:
    """Compile or load them now, with a rollout of no environments."""
    noise = TeamNoise(actor, np.zeros((0, 0), np.uint64), 0, by_step=False)
    table, empty = np.zeros((0, 0), np.intp), np.zeros((0, 0))
    game = kernel.Game(0, 0, table, table, 0, table, table, table, table, 0, empty)
    work = _actors_work(noise, game, RolloutBuffer.allocate(actor, 0), empty)
    kernel.draw_noise(noise.numbers, noise.players, work.cursors)
    kernel.run_rollout(work, scratch_for(noise.players, noise.block_size, 0))
    repeat_steps(0, 0, empty, np.zeros(0, bool))


def _actors_work(
    noise: TeamNoise, game: kernel.Game, buffer: RolloutBuffer, env_actions: Array
) -> kernel.TeamWork:
    """The kernel's work with its players and its buffer, but no environments."""
    buffer.actions[:] = 0  # for the agents that wait
    return kernel.TeamWork(
        players=noise.players,
        noise=noise.numbers,
        game=game,
        entry=0,
        records=np.zeros((0, 0)),
        record_ints=np.zeros((0, 0), np.int64),
        record_bytes=np.zeros((0, 0), np.uint8),
        cursors=np.zeros(0, CURSOR),
        claims=np.zeros(0, np.int64),
        stop=np.zeros(1, np.int64),
        states=np.zeros((0, 0), np.float32),
        observations=buffer.observations,
        actions=buffer.actions,
        env_actions=env_actions,
        rewards=buffer.rewards,
        agent_rewards=np.zeros((len(noise.numbers.groups), len(buffer))),
        causes=buffer.segment_causes,
        final_observations=buffer.final_observations,
        info_bytes=np.zeros((0, 0), np.uint8),
        info_offsets=np.zeros(0, np.intp),
        resets_after_last_episode=True,
    )
