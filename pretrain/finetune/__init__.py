"""Fine-tuning models on the labelled probes, to find out which of them is better."""
