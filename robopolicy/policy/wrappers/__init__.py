"""The ways in which a frozen policy is refined. Each is itself a policy, and so can be wrapped again."""
