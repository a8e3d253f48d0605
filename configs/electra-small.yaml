# ELECTRA-small as published (Clark et al., 2020): 14M parameters.
output_dir: runs/electra-small
model:
  architecture: electra
  # By default there are hidden_size / 64 heads, and the feed-forward size is 4 * hidden_size.
  config: {num_hidden_layers: 12, hidden_size: 256, embedding_size: 128}
tokenizer: {source: google-bert/bert-base-uncased}
data:
  # Your text, with one sentence or paragraph per line and a blank line after each document.
  train: corpus/*.txt
  max_length: 128
  layout: documents
  segments: 2
  short_sequence_prob: 0.05
objective: {name: rtd, mask_prob: 0.15, generator_width: 0.25}
optimizer: {name: adamw, lr: 5e-4, weight_decay: 0.01, eps: 1e-6, bias_correction: false}
schedule: {name: linear, warmup_steps: 10_000}
train: {steps: 1_000_000, batch_size: 128, max_grad_norm: 1.0}
execution: {log_every: 100, eval_every: 10_000, checkpoint_every: 5_000}
