"""Arguments in, exit status out. Heavy imports wait until a command needs them."""
