"""BERT and ELECTRA pretraining whose update does not depend on the number of workers."""

__version__ = "0.4.0"
