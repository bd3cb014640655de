<!-- A cabinet whose drawer slides along its own -x. Both bodies have their origin in the knob, as it is when shut. -->
<mujoco model="cabinet">
  <default>
    <geom type="box" conaffinity="255" solref="0.008 1" solimp="0.99 0.995 0.001"/>
  </default>
  <worldbody>
    <body name="cabinet" mocap="true" pos="0.24 0 0.018">
      <geom pos="0.072 0 0.001" size="0.04 0.04 0.019" rgba="0.55 0.36 0.2 1"/>
      <body name="drawer">
        <joint type="slide" axis="-1 0 0" range="0 0.065" damping="2" frictionloss="0.5" armature="0.02"/>
        <geom size="0.0125 0.0125 0.0125" mass="0.01" rgba="0.85 0.15 0.12 1"/>
        <geom pos="0.02 0 0" size="0.0075 0.004 0.004" mass="0.005" rgba="0.8 0.65 0.45 1"/>
        <geom pos="0.065 0 0" size="0.0375 0.034 0.014" mass="0.05" rgba="0.8 0.65 0.45 1"/>
      </body>
    </body>
  </worldbody>
</mujoco>
