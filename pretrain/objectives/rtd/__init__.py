"""Replaced token detection, as in ELECTRA and DeBERTa-v3."""
