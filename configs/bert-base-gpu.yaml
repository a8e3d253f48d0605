# BERT-base for GPUs with 40 GB or more: full rows of 512, bf16 and compiled layers.
# Like RoBERTa, it has no next-sentence task.
# On another GPU, --dry-run suggests a micro-batch size.
output_dir: runs/bert-base-gpu
model:
  architecture: bert
  config: {num_hidden_layers: 12, hidden_size: 768}
tokenizer: {source: google-bert/bert-base-uncased}
data:
  train: corpus/*.txt         # Your text.
  max_length: 512
objective: {name: mlm, mask_prob: 0.15}
optimizer: {name: adamw, lr: 5e-4, betas: [0.9, 0.98], weight_decay: 0.01}
schedule: {name: linear, warmup_ratio: 0.06}
train: {steps: 125_000, batch_size: 2048}
execution:
  micro_batch_size: 64        # A step has 32 micro-batches, so up to 32 workers have work.
  log_every: 100
  eval_every: 5_000
  checkpoint_every: 2_000
