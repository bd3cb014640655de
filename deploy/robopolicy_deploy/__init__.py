"""Running a policy on a robot at its control rate. Nothing here imports torch."""
