"""Running episodes, and the statistics and report that compare policies."""
