"""Our policies for `lerobot-eval` and `lerobot-rollout`. LeRobot finds the modules here by their names.

--policy.discover_packages_path=robopolicy.lerobot_policy --policy.type=robopolicy --policy.pretrained_path=POLICY
"""
