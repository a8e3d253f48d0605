"""Reads the metrics that runs have logged, draws them, and compares runs."""
