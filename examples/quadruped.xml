<!-- A small dog of 10 kg. Its legs are in the order front left, front right, rear left, rear right. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>

  <default>
    <!-- Only the feet collide, and only with the floor. So there are few contacts to find. -->
    <geom contype="0" conaffinity="0" rgba="0.25 0.25 0.28 1"/>
    <joint damping="0.4" armature="0.01"/>
    <site pos="0 0 -0.2" size="0.028" rgba="0 0 0 0"/>
    <position kp="30" kv="0.4" forcerange="-20 20"/>
    <default class="shell"><geom rgba="0.95 0.72 0.2 1"/></default>
    <default class="roll"><joint axis="1 0 0" range="-0.7 0.7"/></default>
    <default class="pitch"><joint axis="0 1 0" range="-0.6 2.4"/></default>
    <default class="knee"><joint axis="0 1 0" range="-2.6 -0.7"/></default>
    <default class="hip"><geom size="0.042" mass="0.5"/></default>
    <default class="thigh"><geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.022" mass="0.6" rgba="0.95 0.72 0.2 1"/></default>
    <default class="calf"><geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.012" mass="0.12"/></default>
    <default class="foot"><geom pos="0 0 -0.2" size="0.022" mass="0.04" contype="1" priority="1" friction="0.8"/></default>
  </default>

  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.75 0.85 0.95" rgb2="1 1 1" width="64" height="64"/>
    <texture name="tiles" type="2d" builtin="checker" rgb1="0.55 0.6 0.62" rgb2="0.65 0.7 0.72" width="128" height="128"/>
    <material name="tiles" texture="tiles" texrepeat="2 2" texuniform="true"/>
  </asset>

  <worldbody>
    <light pos="0 0 3" directional="true"/>
    <geom name="floor" type="plane" size="0 0 0.1" conaffinity="1" material="tiles" rgba="1 1 1 1"/>
    <body name="trunk" pos="0 0 0.32">
      <freejoint/>
      <site name="imu" pos="0 0 0" size="0.01"/>
      <geom class="shell" type="box" size="0.2 0.065 0.045" mass="4.6"/>
      <geom class="shell" type="box" size="0.05 0.04 0.03" pos="0.25 0 0.04" mass="0.3"/>
      <body name="FL_hip" pos="0.18 0.07 0">
        <joint name="FL_roll" class="roll"/>
        <geom class="hip"/>
        <body name="FL_thigh" pos="0 0.055 0">
          <joint name="FL_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="FL_calf" pos="0 0 -0.2">
            <joint name="FL_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="FL_foot" class="foot"/>
            <site name="FL_foot"/>
          </body>
        </body>
      </body>
      <body name="FR_hip" pos="0.18 -0.07 0">
        <joint name="FR_roll" class="roll"/>
        <geom class="hip"/>
        <body name="FR_thigh" pos="0 -0.055 0">
          <joint name="FR_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="FR_calf" pos="0 0 -0.2">
            <joint name="FR_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="FR_foot" class="foot"/>
            <site name="FR_foot"/>
          </body>
        </body>
      </body>
      <body name="RL_hip" pos="-0.18 0.07 0">
        <joint name="RL_roll" class="roll"/>
        <geom class="hip"/>
        <body name="RL_thigh" pos="0 0.055 0">
          <joint name="RL_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="RL_calf" pos="0 0 -0.2">
            <joint name="RL_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="RL_foot" class="foot"/>
            <site name="RL_foot"/>
          </body>
        </body>
      </body>
      <body name="RR_hip" pos="-0.18 -0.07 0">
        <joint name="RR_roll" class="roll"/>
        <geom class="hip"/>
        <body name="RR_thigh" pos="0 -0.055 0">
          <joint name="RR_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="RR_calf" pos="0 0 -0.2">
            <joint name="RR_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="RR_foot" class="foot"/>
            <site name="RR_foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position joint="FL_roll"/> <position joint="FL_pitch"/> <position joint="FL_knee"/>
    <position joint="FR_roll"/> <position joint="FR_pitch"/> <position joint="FR_knee"/>
    <position joint="RL_roll"/> <position joint="RL_pitch"/> <position joint="RL_knee"/>
    <position joint="RR_roll"/> <position joint="RR_pitch"/> <position joint="RR_knee"/>
  </actuator>

  <sensor>
    <touch site="FL_foot"/>
    <touch site="FR_foot"/>
    <touch site="RL_foot"/>
    <touch site="RR_foot"/>
    <gyro name="gyro" site="imu"/>
    <velocimeter name="velocity" site="imu"/>
  </sensor>
</mujoco>
