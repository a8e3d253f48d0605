# ELECTRA-large as published: 335M parameters.
extends: electra-base
output_dir: runs/electra-large
model:
  config: {num_hidden_layers: 24, hidden_size: 1024, embedding_size: 1024}
data: {train: corpus/*.txt}
objective: {mask_prob: 0.25, generator_width: 0.25}
train: {steps: 400_000, batch_size: 2048}
