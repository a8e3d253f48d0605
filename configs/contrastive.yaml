# A text embedding model for sentence-transformers, with the whole batch as negatives.
output_dir: runs/contrastive
model: {init_from: google-bert/bert-base-uncased}
data:
  train: corpus/*.txt         # Plain text is paired by neighbouring spans. Or give a .jsonl of pairs.
  max_length: 128
objective: {name: contrastive, temperature: 0.05, symmetric: true}
optimizer: {name: adamw, lr: 5e-5}
schedule: {name: linear, warmup_ratio: 0.1}
train: {epochs: 3, batch_size: 512}   # A larger batch costs time, but almost no memory.
