"""The robots' tutorial and their examples."""

import re
import runpy
import shlex
import shutil
import subprocess

import mujoco
import numpy as np
import pytest
from helpers import ROOT

import surefoot as sf
from surefoot.cli import main

EXAMPLES = ROOT / "examples"
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/robots.md").read_text("utf-8"), re.DOTALL)


def test_the_tutorial_quotes_the_example():
    source = (EXAMPLES / "quadruped.py").read_text("utf-8")
    quotes = [block for language, block in BLOCKS if language == "py"]
    assert quotes
    assert [quote for quote in quotes if quote not in source] == []


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.usefixtures("_one_core")
def test_the_tutorials_commands_work_on_a_short_run(tmp_path, capsys):
    """Filming needs a graphics library, so tests/report has that."""
    for path in EXAMPLES.glob("quadruped.*"):
        shutil.copy(path, tmp_path)
    printed = ""
    for language, block in BLOCKS:
        if language == "c":
            (tmp_path / "main.c").write_text(block)
        for line in block.splitlines() if language == "sh" else ():
            program, *words = shlex.split(line.replace("2M", "600 --eval-episodes 1"))
            if program != "surefoot":
                printed += subprocess.check_output([program, *words], text=True)
            elif words[0] != "video":
                assert main(words + ["--episodes", "1"] * (words[0] == "eval")) == 0
    printed += capsys.readouterr().out
    assert "The environment runs compiled" in printed

    sensed = np.zeros(47, np.float32)
    sensed[[5, 6, 9]] = -1, 0.5, 1
    expected = np.tile([0, 0.8, -1.5], 4) + 0.5 * sf.load("runs/trot").predict({"sensed": sensed})
    angles = re.findall(r"Joint \d+: (\S+) rad", printed)
    np.testing.assert_allclose(np.array(angles, float), expected, atol=0.006)


def mirrored(x, parts):
    parts = [{"signs": [1] * part} if isinstance(part, int) else part for part in parts]
    sizes = [len(part.get("order") or part["signs"]) for part in parts]
    pieces = zip(parts, np.split(x, np.cumsum(sizes)[:-1]), strict=True)
    return np.concatenate(
        [own[part.get("order", slice(None))] * part.get("signs", 1) for part, own in pieces]
    )


def test_the_quadrupeds_mirror_image_moves_as_its_symmetry_says():
    example = runpy.run_path(EXAMPLES / "quadruped.py")
    one, other = example["Quadruped"](), example["Quadruped"]()
    legs, rng = [example["LEGS"]], np.random.default_rng(0)
    one.reset(seed=0)
    other.reset(seed=0)
    other.data.qpos[7:] = mirrored(one.data.qpos[7:], legs)
    other.command[:] = mirrored(one.command, [example["COMMAND"]])
    other.steps = example["STRIDE_STEPS"] // 2
    for action in rng.uniform(-0.5, 0.5, (20, 12)):
        assert other.step(mirrored(action, legs))[1] == pytest.approx(one.step(action)[1], abs=1e-5)
    one.noise[:] = other.noise[:] = 0
    for key, parts in one.symmetry["observation"].items():
        seen, image = (env._observation()[key] for env in (one, other))
        np.testing.assert_allclose(image, mirrored(seen, parts), atol=1e-4)


def test_the_arm_can_reach_its_targets():
    """By a controller that follows the Jacobian, so no policy has to be trained."""
    env, jacobian = runpy.run_path(EXAMPLES / "arm.py")["Arm"](), np.zeros((3, 4))
    for seed in range(5):
        env.reset(seed=seed)
        for _ in range(env.max_episode_steps):
            mujoco.mj_jacSite(env.model, env.data, jacobian, None, env.model.site("tip").id)
            speeds = 4 * np.linalg.pinv(jacobian, 0.05) @ env.to_target()
            *_, info = env.step(speeds.clip(-2.5, 2.5))
        assert info["is_success"]
