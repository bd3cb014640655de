<!--
  A light SO-101. Link frames, inertias, joint limits and servo constants are the figures that
  TheRobotStudio publishes for the arm (SO-ARM100, Apache-2.0, "new calibration": zero is mid-range).
  The boxes are ours, sized to the printed parts. Metres, kilograms and radians.
-->
<mujoco model="so101">
  <compiler angle="radian"/>
  <!-- 1/300 s is the longest step that follows the maker's model within a degree when the servos saturate. -->
  <option timestep="0.0033333333333333335" tolerance="1e-4">
    <flag island="disable" midphase="disable"/>
  </option>

  <default>
    <joint damping="0.6" frictionloss="0.052" armature="0.028"/>
    <position kp="998.22" kv="2.731" forcerange="-3.35 3.35" inheritrange="1"/>
    <!-- Stiff contacts: the jaw can press with over 40 N, and must not sink into a light object. -->
    <geom type="box" solref="0.008 1" solimp="0.99 0.995 0.001"/>
    <!-- Links touch the table and objects, but not each other. -->
    <default class="printed"><geom contype="1" conaffinity="0" rgba="0.93 0.93 0.9 1"/></default>
    <default class="trim"><geom contype="0" conaffinity="0" rgba="0.93 0.93 0.9 1"/></default>
    <default class="servo"><geom contype="0" conaffinity="0" rgba="0.12 0.12 0.13 1"/></default>
  </default>

  <worldbody>
    <body name="base">
      <geom class="trim" pos="0.021 0 0.006" size="0.0435 0.0555 0.006"/>
      <geom class="trim" pos="-0.003 0 0.04" size="0.024 0.025 0.028"/>
      <geom class="servo" pos="0.0263 0 0.044" size="0.0227 0.0124 0.0198"/>

      <body name="shoulder" pos="0.0388353 0 0.0624" quat="0 0 1 0">
        <joint name="shoulder_pan" range="-1.919862 1.919862"/>
        <inertial mass="0.100006" pos="-0.0307604 -0.0000167 -0.0252713"
                  fullinertia="8.3759e-5 8.10403e-5 2.39783e-5 7.55525e-8 -1.16342e-6 1.54663e-7"/>
        <geom class="trim" pos="-0.03 0 0.004" size="0.018 0.023 0.042"/>
        <geom class="servo" pos="-0.0304 0 -0.0417" size="0.0124 0.0198 0.0227"/>

        <body name="upper_arm" pos="-0.0303992 -0.0182778 -0.0542" quat="1 -1 -1 -1">
          <joint name="shoulder_lift" range="-1.745329 1.745329"/>
          <inertial mass="0.103" pos="-0.0898471 -0.00838224 0.0184089"
                    fullinertia="4.08002e-5 1.47318e-4 1.42487e-4 -1.97819e-5 -4.03016e-8 8.97326e-9"/>
          <geom class="printed" pos="-0.059 0 0.02" size="0.068 0.011 0.03"/>
          <geom class="servo" pos="-0.1126 -0.0155 0.0183" size="0.0124 0.0227 0.0198"/>

          <body name="lower_arm" pos="-0.11257 -0.028 0" quat="1 0 0 1">
            <joint name="elbow_flex" range="-1.69 1.69"/>
            <inertial mass="0.104" pos="-0.0980701 0.00324376 0.0182831"
                      fullinertia="2.87438e-5 1.59844e-4 1.4529e-4 7.41152e-6 1.26409e-6 -4.90188e-8"/>
            <geom class="printed" pos="-0.053 0 0.02" size="0.065 0.012 0.028"/>
            <geom class="servo" pos="-0.1224 0.0052 0.0183" size="0.0227 0.0124 0.0198"/>

            <body name="wrist" pos="-0.1349 0.0052 0" quat="1 0 0 -1">
              <joint name="wrist_flex" range="-1.658063 1.658063"/>
              <inertial mass="0.079" pos="-0.000103312 -0.0386143 0.0281156"
                        fullinertia="3.68263e-5 2.5391e-5 2.1e-5 1.7893e-8 -5.28128e-8 3.6412e-6"/>
              <geom class="printed" pos="-0.002 -0.014 0.02" size="0.016 0.025 0.029"/>
              <geom class="servo" pos="0 -0.0428 0.0306" size="0.0124 0.0198 0.0227"/>

              <body name="gripper" pos="0 -0.0611 0.0181" quat="0.0172091 -0.0172091 0.706897 0.706897">
                <joint name="wrist_roll" range="-2.743847 2.841206"/>
                <inertial mass="0.087" pos="0.000213627 0.000245138 -0.025187"
                          fullinertia="2.75087e-5 4.33657e-5 3.45059e-5 -3.35241e-7 -5.7352e-6 -5.17847e-8"/>
                <geom class="printed" pos="-0.014 0 -0.02" size="0.021 0.024 0.02"/>
                <geom class="servo" pos="0.0077 0.0005 -0.0234" size="0.0227 0.0198 0.0124"/>
                <geom class="printed" pos="-0.02 0 -0.0625" size="0.0084 0.009 0.0225"/>
                <geom name="fixed_tip" class="printed" pos="-0.0121 0 -0.0944" size="0.0042 0.006 0.01"/>

                <body name="jaw" pos="0.0202 0.0188 -0.0234" quat="1 1 0 0">
                  <joint name="gripper" range="-0.174533 1.745329"/>
                  <inertial mass="0.012" pos="-0.00157495 -0.0300244 0.0192755"
                            fullinertia="6.61427e-6 1.89032e-6 5.28738e-6 -3.19807e-7 -5.90717e-9 -1.09945e-7"/>
                  <geom class="trim" pos="0 -0.007 0.0189" size="0.01 0.017 0.024"/>
                  <geom class="printed" pos="-0.001 -0.0445 0.0189" size="0.0073 0.0205 0.008"/>
                  <geom name="jaw_tip" class="printed" pos="-0.0078 -0.0735 0.0189" size="0.0045 0.0085 0.006"/>
                </body>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>

  <actuator>
    <position name="shoulder_pan" joint="shoulder_pan"/>
    <position name="shoulder_lift" joint="shoulder_lift"/>
    <position name="elbow_flex" joint="elbow_flex"/>
    <position name="wrist_flex" joint="wrist_flex"/>
    <position name="wrist_roll" joint="wrist_roll"/>
    <position name="gripper" joint="gripper"/>
  </actuator>
</mujoco>
