"""BERT's masked language model."""
