# A small ModernBERT, trained on the English text that ships with Python. Nothing is downloaded.
extends: encoder-tiny
output_dir: runs/quickstart-mlm
tokenizer:
  train: {vocab_size: 2000}
data:
  train: builtin:python-docs-train
  eval: builtin:python-docs-eval
  max_length: 32
objective:
  mask_prob: {from: 0.3, to: 0.15, ratio: 1.0}
train: {steps: 1000, batch_size: 64}
execution:
  micro_batch_size: 32
  log_every: 50
  eval_every: 250
  checkpoint_every: 250
