# ModernBERT-base's three phases as published (Warner et al., 2024): 150M parameters, 2T tokens.
# docs/training.md lists the differences from the original run.
output_dir: runs/modernbert-base-published
model:
  architecture: modernbert
  config:
    num_hidden_layers: 22
    hidden_size: 768
    rope_parameters:
      full_attention: {rope_theta: 10_000}
      sliding_attention: {rope_theta: 10_000}
tokenizer: {source: answerdotai/ModernBERT-base}
data:
  train: corpus/*.txt         # Your text, with a blank line after each document.
  max_length: 1024
  layout: packed
objective: {name: mlm, mask_prob: 0.3, eval_mask_prob: 0.15}
optimizer:
  name: stable_adamw
  lr: 8e-4
  betas: [0.9, 0.98]
  eps: 1e-6
  weight_decay: 0.0125        # The published 1e-5 is not multiplied by the peak learning rate.
schedule:
  name: wsd
  warmup_tokens: 3_000_000_000
  decay_tokens: 50_000_000_000
  decay_shape: one_minus_sqrt
  final_ratio: 0.001
train:
  tokens: 2_019_000_000_000
  batch_size: {from: 768, to: 4608, tokens: 50_000_000_000}
  max_grad_norm: null         # StableAdamW limits each tensor's step instead.
phases:
  # 250B tokens of long rows, at a constant learning rate.
  - start_tokens: 1_719_000_000_000
    model: {config: {rope_parameters: {full_attention: {rope_theta: 160_000}}}}
    data: {max_length: 8192}
    optimizer: {lr: 3e-4}
    train: {batch_size: 576}
    execution: {micro_batch_size: 4}
  # The schedule decays over the last 50B tokens. This entry keeps the checkpoint before the decay,
  # and is the place for your best text: data: {train: best/*.txt}
  - start_tokens: 1_969_000_000_000
execution:
  micro_batch_size: 32
  log_every: 100
  eval_every: 4_000
  checkpoint_every: 4_000
