# A small ModernBERT for DNA, from scratch, with one token for each base.
output_dir: runs/dna-small
model:
  architecture: modernbert
  config: {num_hidden_layers: 8, hidden_size: 256}
tokenizer:
  train: {algorithm: character}
data:
  train: genome.fasta         # Your sequences.
  eval: 0.05
  eval_max_examples: 2_000
  layout: lines               # A long record is cut into full rows, and no row spans two records.
  max_length: 512
objective: {name: mlm}
optimizer: {name: adamw, lr: 1e-3, betas: [0.9, 0.98], weight_decay: 0.01}
schedule: {name: wsd, warmup_ratio: 0.05}
train: {steps: 20_000, batch_size: 128}
execution: {log_every: 100, eval_every: 2_000, checkpoint_every: 2_000}
