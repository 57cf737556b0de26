<!-- The benchmark's robot: 12 joints, 12 kg, and only its feet collide. -->
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <default>
    <geom contype="0" conaffinity="0"/>
    <joint damping="0.5" armature="0.01"/>
    <site pos="0 0 -0.21" size="0.03"/>
    <position kp="35" kv="0.5" forcerange="-24 24"/>
    <default class="roll"><joint axis="1 0 0" range="-0.8 0.8"/></default>
    <default class="pitch"><joint axis="0 1 0" range="-0.7 2.5"/></default>
    <default class="knee"><joint axis="0 1 0" range="-2.7 -0.8"/></default>
    <default class="hip"><geom size="0.04" mass="0.6"/></default>
    <default class="thigh"><geom type="capsule" fromto="0 0 0 0 0 -0.21" size="0.02" mass="0.9"/></default>
    <default class="calf"><geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.012" mass="0.15"/></default>
    <default class="foot"><geom pos="0 0 -0.21" size="0.023" mass="0.05" contype="1" priority="1" friction="0.8"/></default>
  </default>
  <worldbody>
    <geom type="plane" size="0 0 0.1" conaffinity="1"/>
    <body name="trunk" pos="0 0 0.3">
      <freejoint/>
      <geom type="box" size="0.19 0.07 0.05" mass="5.5"/>
      <body name="FL_hip" pos="0.19 0.09 0">
        <joint name="FL_roll" class="roll"/>
        <geom class="hip"/>
        <body name="FL_thigh" pos="0 0.04 0">
          <joint name="FL_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="FL_calf" pos="0 0 -0.21">
            <joint name="FL_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="FL_foot" class="foot"/>
            <site name="FL_foot"/>
          </body>
        </body>
      </body>
      <body name="FR_hip" pos="0.19 -0.09 0">
        <joint name="FR_roll" class="roll"/>
        <geom class="hip"/>
        <body name="FR_thigh" pos="0 -0.04 0">
          <joint name="FR_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="FR_calf" pos="0 0 -0.21">
            <joint name="FR_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="FR_foot" class="foot"/>
            <site name="FR_foot"/>
          </body>
        </body>
      </body>
      <body name="RL_hip" pos="-0.19 0.09 0">
        <joint name="RL_roll" class="roll"/>
        <geom class="hip"/>
        <body name="RL_thigh" pos="0 0.04 0">
          <joint name="RL_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="RL_calf" pos="0 0 -0.21">
            <joint name="RL_knee" class="knee"/>
            <geom class="calf"/>
            <geom name="RL_foot" class="foot"/>
            <site name="RL_foot"/>
          </body>
        </body>
      </body>
      <body name="RR_hip" pos="-0.19 -0.09 0">
        <joint name="RR_roll" class="roll"/>
        <geom class="hip"/>
        <body name="RR_thigh" pos="0 -0.04 0">
          <joint name="RR_pitch" class="pitch"/>
          <geom class="thigh"/>
          <body name="RR_calf" pos="0 0 -0.21">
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
    <touch name="FL_touch" site="FL_foot"/>
    <touch name="FR_touch" site="FR_foot"/>
    <touch name="RL_touch" site="RL_foot"/>
    <touch name="RR_touch" site="RR_foot"/>
  </sensor>
</mujoco>
