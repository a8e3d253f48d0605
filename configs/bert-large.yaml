# BERT-large as published, in its first phase: 336M parameters.
extends: bert-base
output_dir: runs/bert-large
model:
  config: {num_hidden_layers: 24, hidden_size: 1024}
data: {train: corpus/*.txt}
