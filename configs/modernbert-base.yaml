# ModernBERT-base's shape and masking, with a far shorter schedule than published: 150M parameters.
output_dir: runs/modernbert-base
model:
  architecture: modernbert
  config: {num_hidden_layers: 22, hidden_size: 768}
tokenizer: {source: answerdotai/ModernBERT-base}
data:
  train: corpus/*.txt         # Your text.
  max_length: 1024
objective: {name: mlm, mask_prob: 0.3}
optimizer: {name: adamw, lr: 4e-4, betas: [0.9, 0.98], weight_decay: 0.01}
schedule: {name: wsd, warmup_steps: 3_000}   # You can extend the run until the decay begins.
train: {steps: 100_000, batch_size: 512}
execution: {log_every: 100, eval_every: 5_000, checkpoint_every: 2_000}
