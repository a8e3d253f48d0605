# A small ELECTRA on the English that ships with Python. Nothing is downloaded.
output_dir: runs/quickstart
model:
  architecture: electra
  config:
    embedding_size: 64
    hidden_size: 128
    num_hidden_layers: 2
    max_position_embeddings: 128
tokenizer:
  train: {vocab_size: 2000}
data:
  train: builtin:python-docs-train
  eval: builtin:python-docs-eval
  max_length: 32
objective:
  name: rtd
  generator_width: 0.5
optimizer: {name: adamw, lr: 2e-3}
schedule: {name: linear, warmup_ratio: 0.1}
train:
  steps: 1500
  batch_size: 64
execution:
  micro_batch_size: 32
  log_every: 20
  eval_every: 250
  checkpoint_every: 250
