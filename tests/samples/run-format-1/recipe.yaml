# An autotune recipe. Run it with: autotune train recipe.yaml
format: 1
task: lm
# What `autotune train` spends when given no --budget.
budget: 127440532480.0flops
data:
  sources: []
  tokenizer: bytes
  fingerprint: b3dd4575ade00339
model:
  width: 16
  layers: 1
  heads: 1
  vocab_size: 264
seq_len: 16
batch_tokens: 3584
lr: 0.0399
weight_decay: 0.0517
# Exact under a FLOP budget; under a time budget, only an upper limit.
steps: 734
# How many the run was planned to see.
tokens: 2630656
seed: 0
techniques:
  norm_position: pre_norm
  norm: rmsnorm
  qk_norm: true
  bias_free: true
  mlp: relu2
  positions: rotary
  tied_embeddings: false
  fused_attention: true
  zero_init: true
  optimizer: muon
  muon.momentum: 0.9
  muon.adam_ratio: 0.5
  muon.eps: 1.0e-08
  clipping: false
  warmup: true
  warmup.fraction: 0.02
  schedule: wsd
  wsd.decay: 0.65
  precision: fp32
# Changes speed and memory only. dp x micro_batch x grad_accum x seq_len = batch_tokens.
layout:
  device: cpu
  dp: 2
  threads: 1
  zero: 0
  micro_batch: 112
  grad_accum: 1
