"""The SO-101's tasks, one a file, each with its scripted expert."""
