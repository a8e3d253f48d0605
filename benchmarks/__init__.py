"""Measurements that take minutes, and so are not tests. Run them from the repository root."""
