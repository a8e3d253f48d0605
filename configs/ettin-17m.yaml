# The smallest Ettin encoder (Weller et al., 2025), in three phases: 17M parameters, 2T tokens.
# The phases are shares of the run, so train.tokens alone shortens it.
# docs/training.md lists the differences from the original run.
output_dir: runs/ettin-17m
model:
  architecture: modernbert
  config:
    num_hidden_layers: 7
    hidden_size: 256
    intermediate_size: 384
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
  lr: 3e-3
  betas: [0.9, 0.98]
  eps: 1e-6
  weight_decay: 0.1           # The published 3e-4 is not multiplied by the peak learning rate.
schedule:
  name: wsd
  warmup_ratio: 0.013         # About 4B tokens, since the first batches are small.
  decay_ratio: 0.024          # About the last phase.
  decay_shape: one_minus_sqrt
  final_ratio: 0.04
train:
  tokens: 2_000_000_000_000
  batch_size: {from: 576, to: 4608, ratio: 0.0625}
  max_grad_norm: null         # StableAdamW limits each tensor's step instead.
phases:
  - start_ratio: 0.85         # Long rows, with about as many tokens in a step as before.
    model: {config: {rope_parameters: {full_attention: {rope_theta: 160_000}}}}
    data: {max_length: 7999}
    optimizer: {lr: 2e-3}     # The mean of the published rate, which falls from 3e-3 to 1.5e-3.
    train: {batch_size: 576}
    execution: {micro_batch_size: 4}
  - start_ratio: 0.975
    model: {config: {rope_parameters: {sliding_attention: {rope_theta: 160_000}}}}
    objective: {mask_prob: 0.15}
    optimizer: {lr: 1.5e-3}
execution:
  micro_batch_size: 32
  log_every: 100
  eval_every: 4_000
  checkpoint_every: 4_000
