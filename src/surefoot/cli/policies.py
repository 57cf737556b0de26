"""The commands on a saved policy: `surefoot eval`, `video` and `export`."""

import json
import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import Annotated

from cyclopts import Parameter

from surefoot.api import policies as api
from surefoot.cli.flags import Count, File, Id, Json, Switch, Text
from surefoot.core.errors import SettingError
from surefoot.core.files import as_path
from surefoot.core.settings import without_none
from surefoot.core.validators import KEYWORDS
from surefoot.report.evaluation_text import evaluation_data, evaluation_text
from surefoot.report.output import say
from surefoot.report.screens import has_screen
from surefoot.workers.players import read_player

_TRAINED = "[default: as in training]"
Saved = Annotated[str, Parameter(help="A policy file, or a run folder for its best policy.")]
Played = Annotated[
    str, Parameter(help="A policy file, a run folder for its best policy, or rule.py:function.")
]
Scenarios = Annotated[
    File, Parameter(help="A CSV or JSON Lines file. Each row is one episode's options for reset.")
]
_OPPONENT = "In a game, the opponent: another policy, bot.py:function, or random."
Against = Annotated[File, Parameter(help=f"{_OPPONENT} [default: random, for rivals]")]
Env = Annotated[Id, Parameter(help=f"A Gymnasium id, or a class as in arm.py:Arm. {_TRAINED}")]
Kwargs = Annotated[Json, Parameter(help="Arguments for the environment, over those of training.")]
Wrappers = Annotated[Text, Parameter(help=f"Wrappers for the environment. {_TRAINED}")]
_LIKELIEST = "Take the likeliest actions, or sample them. [default: as the policy says]"
Deterministic = Annotated[bool | None, Parameter(negative="--stochastic", help=_LIKELIEST)]


def evaluate(
    path: Played,
    /,
    *,
    episodes: Count = None,
    seed: Count = "0",
    scenarios: Scenarios = None,
    baseline: File = None,
    against: Against = None,
    limits: Text = None,
    sweep: Annotated[list[str] | None, Parameter(metavar="NAME=VALUES", json_list=False)] = None,
    report: File = None,
    env: Env = None,
    env_kwargs: Kwargs = None,
    wrappers: Wrappers = None,
    frame_stack: Count = None,
    max_steps: Count = None,
    deterministic: Deterministic = None,
    info_keys: Text = None,
    engine: Annotated[str, Parameter(metavar="NAME")] = "auto",
    device: Annotated[str, Parameter(metavar="NAME")] = "cpu",
    render: Switch = False,
    as_json: Annotated[Switch, Parameter(name="--json")] = False,
) -> None:
    """Play a saved policy or a function, and print its returns with their 95% interval.

    Args:
        episodes: How many episodes to play. [default: 10, or one for each scenario]
        baseline: What to compare with in the same episodes: rule.py:function, or another policy.
        limits: The most that the mean episode sum of an info may be, as in unmet=3. The policy's
            own limits are checked too.
        sweep: Repeat with each value of an argument or a field, as in mass=4,6,8.
        report: Write one .html page with the verdict and its grounds.
        seed: The first episode's seed. Each later one adds 1.
        frame_stack: Observations to stack. [default: as in training]
        engine: compiled, torch or auto.
        device: Where the torch engine runs: cpu, cuda, cuda:N, mps or auto.
        max_steps: Cut an episode here. [default: only one that seems endless is cut]
        info_keys: Numbers in the environment's info to report, such as fuel,reward_*.
        render: Show the episodes in a window.
        as_json: Print one JSON object: returns, lengths, mean, std, min, max, interval, and all
            else that applies.
            What the environment prints then goes to standard error.
    """
    if render and not has_screen():
        raise SettingError("--render needs a screen, and there is none. Use surefoot video.")
    kwargs = KEYWORDS.read("env_kwargs", env_kwargs or {})
    if render:
        kwargs["render_mode"] = "human"
    typed = without_none(episodes=episodes, seed=seed, max_steps=max_steps)
    typed |= without_none(env_kwargs=kwargs, wrappers=wrappers, frame_stack=frame_stack)
    typed |= without_none(deterministic=deterministic, info_keys=info_keys, scenarios=scenarios)
    typed |= without_none(baseline=baseline, limits=limits, sweep=sweep, report=report)
    typed |= without_none(against=against)
    with redirect_stdout(sys.stderr) if as_json else nullcontext():
        player = read_player("policy", path, partial(api.load, engine=engine, device=device))
        result = api.evaluate(player, env, **typed)
    print(json.dumps(evaluation_data(result)) if as_json else evaluation_text(result))
    if report:
        say(f"Wrote {report}", to_stderr=as_json)


def video(
    path: Played,
    /,
    *,
    out: File = "video.mp4",
    episodes: Count = None,
    seed: Count = "0",
    scenarios: Scenarios = None,
    against: Against = None,
    env: Env = None,
    env_kwargs: Kwargs = None,
    wrappers: Wrappers = None,
    max_steps: Count = None,
    width: Count = None,
    deterministic: Deterministic = None,
) -> None:
    """Film a saved policy or a function. No screen is needed.

    Args:
        out: An .mp4 or a .gif.
        episodes: How many episodes to film. [default: 1, or one for each scenario]
        seed: The first episode's seed.
        max_steps: Cut an episode here.
        width: Scale the frames to this many pixels across.
    """
    typed = without_none(out=out, episodes=episodes, seed=seed, max_steps=max_steps, width=width)
    typed |= without_none(env=env, env_kwargs=env_kwargs, wrappers=wrappers, scenarios=scenarios)
    print(evaluation_text(api.video(path, deterministic=deterministic, against=against, **typed)))
    say(f"Wrote {out}")


def export(
    path: Saved,
    /,
    *,
    out: File = "policy.onnx",
    deterministic: Deterministic = None,
    agent: Text = None,
) -> None:
    """Write a policy as ONNX or as C, from raw observations to actions within their space.

    Args:
        out: An .onnx file, or a .h file for one C99 header.
        agent: An agent whose network to write, if the policy has several.
    """
    api.export(api.load(path), as_path("out", out), deterministic=deterministic, agent=agent)
    say(f"Wrote {out}")
