"""Count, normalize, reduce, clip. Knows nothing of text or transformers. See docs/update.md."""
