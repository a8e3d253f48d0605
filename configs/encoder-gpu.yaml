# The recipe encoder for GPUs: 150M parameters, ModernBERT's tokenizer, and packed documents.
# The rules are extrapolated at this size. `pretrain plan` fits train.tokens to your hours.
extends: encoder
output_dir: runs/encoder-gpu
model: {size: 150M}
tokenizer: {source: answerdotai/ModernBERT-base}
data:
  train: corpus/*.txt         # Your text, with a blank line after each document.
  layout: packed
train: {tokens: 30B}
execution: {log_every: 100, eval_every: 2_000, checkpoint_every: 2_000}
