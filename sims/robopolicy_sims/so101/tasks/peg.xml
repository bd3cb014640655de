<!-- A 25 mm square peg, with its origin where it is gripped, and a socket 12 mm deep with a 27 mm hole. -->
<mujoco model="peg">
  <default>
    <geom type="box" conaffinity="255" solref="0.008 1" solimp="0.99 0.995 0.001" rgba="0.15 0.3 0.9 1"/>
  </default>
  <worldbody>
    <body name="peg" pos="0.2 0 0.0235">
      <freejoint/>
      <geom pos="0 0 -0.0055" size="0.0125 0.0125 0.018" mass="0.02" rgba="0.85 0.15 0.12 1"/>
    </body>
    <body name="socket" mocap="true" pos="0.25 0 0.006">
      <geom pos="0.0185 0 0" size="0.005 0.0235 0.006"/>
      <geom pos="-0.0185 0 0" size="0.005 0.0235 0.006"/>
      <geom pos="0 0.0185 0" size="0.0135 0.005 0.006"/>
      <geom pos="0 -0.0185 0" size="0.0135 0.005 0.006"/>
    </body>
  </worldbody>
</mujoco>
