# The baseline of time_to_quality.py: a ModernBERT with transformers' defaults, under AdamW.
# The benchmark sets the text, the size, the vocabulary, the tokens and the batch, and tunes the rate.
output_dir: runs/time-to-quality-baseline
model: {architecture: modernbert}
tokenizer: {train: {algorithm: bpe}}
data: {train: corpus/*.txt}
objective: {name: mlm, mask_prob: 0.3}
optimizer: {name: adamw, betas: [0.9, 0.98]}
schedule: {name: linear, warmup_ratio: 0.1}
