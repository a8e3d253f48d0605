# ModernBERT-base for GPUs with 40 GB or more: bf16 and compiled layers.
# On another GPU, --dry-run suggests a micro-batch size.
extends: modernbert-base
output_dir: runs/modernbert-base-gpu
data: {train: corpus/*.txt}   # Your text.
execution:
  micro_batch_size: 32        # A step has 16 micro-batches, so up to 16 workers have work.
