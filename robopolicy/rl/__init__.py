"""What RL methods share: their contract with the loops, and each learning rule that more than one of them uses."""
