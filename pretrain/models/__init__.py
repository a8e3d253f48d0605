"""transformers' own model classes: choosing, configuring, loading and exporting them."""
