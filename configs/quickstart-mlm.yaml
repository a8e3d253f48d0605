# A small ModernBERT, trained on the English text that ships with Python. Nothing is downloaded.
extends: encoder
output_dir: runs/quickstart-mlm
model: {size: 500k}
data:
  train: builtin:python-docs-train
  eval: builtin:python-docs-eval
  max_length: 64
train: {tokens: 1M}
execution: {log_every: 25, eval_every: 100, checkpoint_every: 100}
