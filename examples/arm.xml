<!-- An arm with four joints on a table, and a ball that marks its target. -->
<mujoco model="arm">
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>

  <default>
    <!-- The links collide with the table, and not with each other. -->
    <geom type="capsule" contype="1" conaffinity="0" density="700" rgba="0.85 0.87 0.9 1"/>
    <joint axis="0 1 0" damping="1" armature="0.02"/>
    <position kp="60" kv="3" forcerange="-15 15" inheritrange="1"/>
  </default>

  <asset>
    <texture type="skybox" builtin="gradient" rgb1="0.75 0.85 0.95" rgb2="1 1 1" width="64" height="64"/>
  </asset>

  <worldbody>
    <light pos="0.5 -0.5 2" dir="-0.2 0.2 -1"/>
    <geom name="table" type="plane" size="0.7 0.7 0.1" contype="0" conaffinity="1" rgba="0.6 0.45 0.3 1"/>
    <body name="target" mocap="true" pos="0.3 0 0.2">
      <geom type="sphere" size="0.025" contype="0" rgba="0.9 0.2 0.2 0.6"/>
    </body>
    <body name="base" gravcomp="1">
      <joint name="turn" axis="0 0 1" range="-2.6 2.6"/>
      <geom type="cylinder" fromto="0 0 0 0 0 0.1" size="0.05" contype="0" rgba="0.25 0.25 0.28 1"/>
      <body name="upper_arm" pos="0 0 0.12" gravcomp="1">
        <joint name="shoulder" range="-0.6 1.6"/>
        <geom fromto="0 0 0 0 0 0.25" size="0.03"/>
        <body name="forearm" pos="0 0 0.25" gravcomp="1">
          <joint name="elbow" range="0 2.5"/>
          <geom fromto="0 0 0 0 0 0.22" size="0.024"/>
          <body name="hand" pos="0 0 0.22" gravcomp="1">
            <joint name="wrist" range="-1.5 1.5"/>
            <geom fromto="0 0 0 0 0 0.09" size="0.014" rgba="0.2 0.45 0.8 1"/>
            <site name="tip" pos="0 0 0.1" size="0.005"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position joint="turn"/> <position joint="shoulder"/> <position joint="elbow"/> <position joint="wrist"/>
  </actuator>
</mujoco>
