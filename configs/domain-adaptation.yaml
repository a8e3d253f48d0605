# Continue a published model on the text of your own field.
output_dir: runs/domain-adaptation
model: {init_from: google-bert/bert-base-uncased}   # Or a RoBERTa or ModernBERT.
data:
  train: corpus/*.txt         # Your text.
  # eval: held-out.txt        # Step 0 then shows the published model's figures.
  max_length: 256
objective: {name: mlm}
optimizer: {name: adamw, lr: 5e-5}   # Low, so that the model keeps what it knows.
schedule: {name: linear, warmup_ratio: 0.06}
train: {epochs: 3, batch_size: 64}
execution: {micro_batch_size: 8}
