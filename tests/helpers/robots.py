"""The MuJoCo environment of the tests. Compiling is slow, so a constant switches what it does."""

import mujoco
import numpy as np
from gymnasium.spaces import Box

import surefoot as sf

XML = """
<mujoco>
  <option timestep="0.005"/>
  <asset><mesh name="rock" builtin="sphere" params="2" scale=".1 .1 .1"/></asset>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 .1"/>
    <geom name="rock" type="mesh" mesh="rock" pos=".25 0 0"/>
    <body name="trunk" pos="0 0 .3">
      <freejoint name="root"/><geom type="box" size=".1 .1 .05" mass="2"/><site name="imu"/>
      <body name="leg">
        <joint name="hip" axis="0 1 0" damping=".5" armature=".01"/>
        <geom name="foot" type="capsule" fromto="0 0 0 0 0 -.28" size=".03" priority="1"/>
        <site name="toe" pos="0 0 -.28" size=".05"/>
      </body>
    </body>
  </worldbody>
  <actuator><position name="hip" joint="hip" kp="10"/></actuator>
  <sensor><touch name="toe" site="toe"/><velocimeter name="speed" site="imu"/></sensor>
</mujoco>
"""
SHARED_MODEL = mujoco.MjModel.from_xml_string(XML)

NO_FAULT, BLOW_UP, BAD_ID, BAD_NAME, BAD_SIZE, FATAL_ERROR, ALWAYS_BLOW_UP = range(7)
FAULT_AT = 50  # after the trial at the start of a run. A blow-up comes again every so many steps.


def force_on(model, data, geom):
    total, force = 0.0, np.zeros(6)
    for i in range(data.ncon):
        if geom in (data.contact[i].geom1, data.contact[i].geom2):
            mujoco.mj_contactForce(model, data, i, force)
            total += force[0]
    return total


class Pogo(sf.CompiledEnv):
    """It changes its model at each start, and reads sensors and contacts before it steps."""

    observation_space, action_space = Box(-np.inf, np.inf, (9,), np.float64), Box(-1, 1, (1,))
    max_episode_steps = 23
    fault, sensor = NO_FAULT, "speed"

    lifetime: int = 0

    def __init__(self, shared=False, counts_steps=True, **values):
        super().__init__(**values)
        self.m = SHARED_MODEL if shared else mujoco.MjModel.from_xml_string(XML)
        self.d = mujoco.MjData(self.m)
        self.count = int(counts_steps)

    def start(self, rng):
        m, d = self.m, self.d
        m.body_mass[1] = rng.uniform(1.5, 2.5)
        m.geom("foot").friction[0] = rng.uniform(0.4, 1.0)
        m.opt.gravity[0] = rng.uniform(-0.5, 0.5)
        mujoco.mj_setConst(m, d)
        mujoco.mj_resetData(m, d)
        d.joint("hip").qpos = rng.uniform(-0.2, 0.2)
        d.time = 1.0
        mujoco.mj_forward(m, d)

    def advance(self, action, rng):
        m, d = self.m, self.d
        self.lifetime += self.count
        site = mujoco.mj_name2id(m, mujoco.mjtObj.mjOBJ_SITE, "toe")
        jacobian = np.zeros((3, m.nv + self.has(BAD_SIZE)))
        mujoco.mj_jacSite(m, d, jacobian, None, m.nsite if self.has(BAD_ID) else site)
        before = force_on(m, d, m.geom("foot").id) + d.sensor("toe").data[0] + jacobian[0, 6]
        d.ctrl = 0.5 * action + 0.1 * d.body("trunk").xpos[0]
        d.qvel += 0.001 * rng.standard_normal()
        if self.has(BLOW_UP) or self.fault == ALWAYS_BLOW_UP:
            d.qvel[0] = 1e12
        if self.has(FATAL_ERROR):
            m.opt.integrator = 99
        mujoco.mj_step(m, d, nstep=4)
        speed = d.sensor("sped" if self.has(BAD_NAME) else self.sensor).data[0]
        return speed + 0.01 * before, d.qpos[2] < 0.15

    def observe(self):
        m, d = self.m, self.d
        depth = d.contact.dist.sum() + sum([contact.pos[2] for contact in d.contact])
        known = d.time, m.body_subtreemass[1], m.opt.timestep, m.dof_damping[6]
        return d.qpos[7], d.sensor("speed").data, depth, known

    def has(self, fault):
        return self.fault == fault and self.lifetime % FAULT_AT == 0 and self.lifetime > 0

    def set_damping(self, damping):
        self.m.dof_damping[6] = damping
