# DeBERTa-v3-base (He et al., 2021): 184M parameters, of which 98M are word embeddings.
# docs/training.md lists where this differs from the authors' code.
output_dir: runs/deberta-v3-base
model:
  architecture: deberta-v2  # transformers uses this type for version 3 too.
  config:
    num_hidden_layers: 12
    hidden_size: 768
    # Attention scores each token against the others' relative positions. There are no absolute ones.
    relative_attention: true
    position_biased_input: false
    position_buckets: 256
    pos_att_type: [p2c, c2p]
    share_att_key: true
    norm_rel_ebd: layer_norm
tokenizer: {source: microsoft/deberta-v3-base}
data:
  # Your text, with one sentence or paragraph per line and a blank line after each document.
  train: corpus/*.txt
  max_length: 512
  layout: blocks
objective:
  name: rtd
  mask_prob: 0.15
  mask_token_ratio: 1.0
  rtd_weight: 50
  generator_width: 1.0
  generator_depth: 0.5
  embeddings: disentangled
optimizer: {name: adamw, lr: 6e-4, betas: [0.9, 0.98], eps: 1e-6, weight_decay: 0.01}
schedule: {name: linear, warmup_steps: 10_000}
train: {steps: 500_000, batch_size: 8192, max_grad_norm: 1.0}
execution: {log_every: 100, eval_every: 10_000, checkpoint_every: 5_000}
