# GluonNLP's ELECTRA-small run, with its mean of means. See docs/gluonnlp.md.
extends: electra-small
output_dir: runs/gluonnlp-electra-small
seed: 100
data: {train: corpus/*.txt}
objective:
  # What its --disc_weight 50 amounts to at length 128. ELECTRA's own weight is 50.
  rtd_weight: 0.390625
train:
  batch_size: 128             # 2 workers x --batch_size 64 x --num_accumulated 1
  loss_normalization: local   # `pretrain verify` shows how far this is from the token mean.
execution:
  micro_batch_size: 64        # Its --batch_size. Under `local` this shapes the update.
