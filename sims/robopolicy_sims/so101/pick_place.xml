<mujoco model="so101-pick-place">
  <include file="arm.xml"/>
  <worldbody>
    <body name="cube" pos="0.2 0 0.0125">
      <freejoint name="cube"/>
      <geom name="cube" size="0.0125 0.0125 0.0125" mass="0.015" rgba="0.85 0.15 0.12 1"/>
    </body>
    <!-- A painted spot: seen by the cameras, touched by nothing. -->
    <body name="spot" mocap="true">
      <geom type="cylinder" size="0.024 0.0002" contype="0" conaffinity="0" rgba="0.1 0.7 0.3 1"/>
    </body>
  </worldbody>
  <sensor>
    <contact name="arm_on_cube" subtree1="base" body2="cube" data="found"/>
    <contact name="fixed_jaw_on_cube" body1="gripper" body2="cube" data="found"/>
    <contact name="moving_jaw_on_cube" body1="jaw" body2="cube" data="found"/>
  </sensor>
</mujoco>
