"""From files to tokens to the examples of a step."""
