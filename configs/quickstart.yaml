# A small ELECTRA, trained on the English text that ships with Python. Nothing is downloaded.
# With objective.name=mlm it trains a BERT instead.
output_dir: runs/quickstart
model:
  config:
    hidden_size: 128
    num_hidden_layers: 2
    num_attention_heads: 4
    intermediate_size: 256
    max_position_embeddings: 128
    initializer_range: 0.06   # The usual 0.02 suits a width of 768, and learns slowly here.
    attention_probs_dropout_prob: 0.0
tokenizer:
  train: {vocab_size: 2000}
data:
  train: builtin:python-docs-train
  eval: builtin:python-docs-eval
  max_length: 32
objective:
  name: rtd
  generator_width: 0.5
optimizer: {name: adamw, lr: 1e-3}
schedule: {name: linear, warmup_ratio: 0.1}
train:
  steps: 1500
  batch_size: 64
execution:
  micro_batch_size: 32
  log_every: 20
  eval_every: 250
  checkpoint_every: 250
