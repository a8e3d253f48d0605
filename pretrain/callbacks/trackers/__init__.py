"""Experiment trackers. Each has a module here, which only the process that feeds it imports."""
