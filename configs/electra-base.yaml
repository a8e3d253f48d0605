# ELECTRA-base as published: 110M parameters.
extends: electra-small
output_dir: runs/electra-base
model:
  config: {hidden_size: 768, embedding_size: 768}
data: {train: corpus/*.txt, max_length: 512}
objective: {generator_width: 0.3333}
optimizer: {lr: 2e-4}
train: {steps: 766_000, batch_size: 256}
