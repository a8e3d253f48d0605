# Continue pretraining ESM-2 on your own proteins, with its own tokenizer.
output_dir: runs/esm2-adaptation
model: {init_from: facebook/esm2_t6_8M_UR50D}   # The larger ESM-2 models work too.
data:
  train: proteins.fasta       # Your sequences.
  eval: 0.05                  # Step 0 shows the published model's metrics on these.
  layout: lines               # Each protein has a row of its own, or several if it is longer.
  max_length: 1024
objective: {name: mlm}        # ESM-2 scales its embeddings for the default masking, so keep that.
optimizer: {name: adamw, lr: 1e-4, betas: [0.9, 0.98], weight_decay: 0.01}
schedule: {name: linear, warmup_ratio: 0.06}
train: {epochs: 3, batch_size: 64}
