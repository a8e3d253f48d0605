"""What is learned: examples to model inputs, counts, and summed loss terms."""
