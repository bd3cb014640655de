"""Reading, writing and checking robot datasets."""
