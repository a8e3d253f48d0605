"""The only code that touches Horovod: collectives, launching and building."""
