"""The typed schema and the YAML loader. Nothing here imports torch, so errors come at once."""
