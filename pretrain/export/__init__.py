"""Turns the weights of a checkpoint into a folder that transformers loads, with a model card."""
