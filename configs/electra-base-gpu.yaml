# ELECTRA-base for GPUs with 40 GB or more: full rows of 512, bf16 and compiled layers.
# On another GPU, --dry-run suggests a micro-batch size.
extends: electra-base
output_dir: runs/electra-base-gpu
data:
  train: corpus/*.txt         # Your text.
  layout: blocks              # Rows without padding can use the fastest attention kernel.
  segments: 1
  short_sequence_prob: 0
execution:
  micro_batch_size: 64        # A step has 4 micro-batches. On 8 workers, set this to 32.
