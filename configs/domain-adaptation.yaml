# Continue pretraining a published model on text from your own domain.
output_dir: runs/domain-adaptation
model: {init_from: google-bert/bert-base-uncased}   # A RoBERTa or ModernBERT model works too.
data:
  train: corpus/*.txt         # Your text.
  # eval: held-out.txt        # Step 0 then shows the published model's metrics.
  max_length: 256
objective: {name: mlm}
optimizer: {name: adamw}      # The rate suits the model's size, and is 5e-5 for this one.
schedule: {name: linear, warmup_ratio: 0.06}
train: {epochs: 3, batch_size: 64}
