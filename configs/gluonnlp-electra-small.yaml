# GluonNLP's ELECTRA-small run, which averages the micro-batches' mean losses. See docs/training.md.
extends: electra-small
output_dir: runs/gluonnlp-electra-small
seed: 100
data: {train: corpus/*.txt}
objective:
  # This equals GluonNLP's --disc_weight 50 at length 128. ELECTRA's own weight is 50.
  rtd_weight: 0.390625
train:
  batch_size: 128             # 2 workers x --batch_size 64 x --num_accumulated 1
  loss_normalization: local   # `pretrain verify` shows how far this is from the token mean.
execution:
  micro_batch_size: 64        # GluonNLP's --batch_size. With `local`, it changes the update.
