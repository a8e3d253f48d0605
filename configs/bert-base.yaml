# BERT-base as published (Devlin et al., 2019), in its first phase at length 128: 110M parameters.
# For the second phase at length 512, see docs/adapting.md.
output_dir: runs/bert-base
model:
  architecture: bert
  config: {num_hidden_layers: 12, hidden_size: 768}
tokenizer: {source: google-bert/bert-base-uncased}
data:
  train: corpus/*.txt         # Your text: one sentence per line, a blank line after each document.
  max_length: 128
  layout: documents
  segments: 2
  short_sequence_prob: 0.1
objective: {name: mlm, mask_prob: 0.15, sentence_task: nsp}
optimizer: {name: adamw, lr: 1e-4, weight_decay: 0.01, eps: 1e-6, bias_correction: false}
schedule: {name: linear, warmup_steps: 10_000}
train: {steps: 900_000, batch_size: 256, max_grad_norm: 1.0}
execution: {log_every: 100, eval_every: 10_000, checkpoint_every: 5_000}
