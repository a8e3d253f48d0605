"""Contrastive training of a text embedding model, which exports for sentence-transformers."""
