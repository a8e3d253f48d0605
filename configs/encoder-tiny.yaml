# A ModernBERT of under 1M parameters with fixed settings, trained with Muon.
# The ramp and the schedule are shares of the run, so you can change train.steps alone.
# The recipe encoder learns sooner, and derives its settings for any size.
output_dir: runs/encoder-tiny
model:
  architecture: modernbert
  config:
    num_hidden_layers: 3
    hidden_size: 128
    intermediate_size: 192
    num_attention_heads: 4
    # A small model is slow to learn where a token's neighbors are. These three settings help it.
    local_attention: 6        # Layers 2 and 3 see 3 tokens on each side. Layer 1 sees the row.
    attention_bias: true
    rope_parameters:
      full_attention: {rope_theta: 100}
      sliding_attention: {rope_theta: 100}
    initializer_range: 0.06   # The usual 0.02 suits a width of 768.
tokenizer:
  train: {algorithm: bpe, vocab_size: 4096}
data:
  train: corpus/*.txt         # Your text.
  max_length: 64
objective:
  name: mlm
  mask_prob: {from: 0.4, to: 0.15, ratio: 1.0}
  eval_mask_prob: 0.15
optimizer: {name: muon, lr: 1e-2, momentum: 0.8, betas: [0.7, 0.98], weight_decay: 0.1}
schedule: {name: wsd, warmup_ratio: 0.05, decay_ratio: 0.6}
train: {steps: 1500, batch_size: 32}
