# The baseline of time_to_quality.py: a small ModernBERT with transformers' defaults, under AdamW.
# The benchmark sets the text, the length of the run and the seed, and tunes the learning rate.
output_dir: runs/time-to-quality-baseline
model:
  architecture: modernbert
  config: {num_hidden_layers: 2, hidden_size: 128, intermediate_size: 340}
tokenizer:
  train: {algorithm: bpe, vocab_size: 4096}
data:
  train: corpus/*.txt
  max_length: 64
objective: {name: mlm, mask_prob: 0.15}
optimizer: {name: adamw, lr: 2e-3, betas: [0.9, 0.98]}
schedule: {name: linear, warmup_ratio: 0.1}
train: {steps: 1500, batch_size: 32}
execution: {micro_batch_size: 16}
