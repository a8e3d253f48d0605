# A text embedding model from pairs, which continues a sentence-transformers model whole.
# Its pooling, dense layers, prompts and maximum length stay. Any other encoder gets mean pooling.
output_dir: runs/embeddings
model: {init_from: sentence-transformers/all-MiniLM-L6-v2}
data:
  train: pairs.jsonl          # Each line is like {"anchor": "...", "positive": "..."}.
objective: {name: contrastive, temperature: 0.05}
optimizer: {name: adamw, lr: 2e-5}
schedule: {name: linear, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 256}   # A larger batch costs time, but almost no memory.
