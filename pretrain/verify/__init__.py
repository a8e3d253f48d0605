"""`pretrain verify`: the real training path against a plain reference, and against one worker."""
