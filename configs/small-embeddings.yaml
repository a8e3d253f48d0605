# A smaller embedding model, which learns a larger one's embeddings from plain text.
output_dir: runs/small-embeddings
model:
  init_from: sentence-transformers/all-MiniLM-L6-v2   # The student may be any other encoder too.
  keep_layers: 3
data:
  train: corpus/*.txt         # One text on each line, like those that the model will embed.
objective:
  name: distill_embeddings
  teacher: sentence-transformers/all-MiniLM-L6-v2
train: {epochs: 3}
