# An autotune recipe. Run it with: autotune train recipe.yaml
format: 1
task: lm
# What `autotune train` spends when given no --budget.
budget: 24h
data:
  sources: []
  tokenizer: bpe-65536
  fingerprint: ''
model:
  width: 2304
  layers: 25
  heads: 18
  vocab_size: 65536
seq_len: 2048
batch_tokens: 655360
lr: 0.015
weight_decay: 0.00703
# Exact under a FLOP budget; under a time budget, only an upper limit.
steps: 12207031250
# How many the run was planned to see.
tokens: 23771217920
seed: 0
# `autotune techniques NAME` explains each. A switch that is not listed is off.
techniques:
  norm_position: pre_norm
  norm: rmsnorm
  qk_norm: true
  bias_free: true
  mlp: swiglu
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
  precision: bf16
  compile: false
# Changes speed and memory only. dp x micro_batch x grad_accum x seq_len = batch_tokens.
layout:
  device: cuda
  dp: 8
  threads: 1
  zero: 2
  micro_batch: 10
  grad_accum: 4
  half_weights: true
# Given another budget or other devices, each of these keeps its ratio to its rule.
scaling:
  params: tokens / min(14, max(3, 10 * (tokens / 2e6) ** 0.5))
  batch_tokens: max(512, 0.77 * tokens ** 0.571)
  seq_len: min(2048, max(16, 42 * (tokens / 3e5) ** 0.45))
  lr: 0.05 * (max(tokens / batch_tokens, 100) / 300) ** -0.25
  weight_decay: 1 / (lr * (0.25 * tokens / batch_tokens + 300))
# Where this recipe came from.
origin:
  basis: planned
  devices: 8 x H100
  trials: 0
  versions: {python: '3.11', autotune-recipes: 0.1.0, torch: 2.13.0, deepspeed: 0.20.3, ray: 2.61.0, numpy: 2.4.6, tokenizers: 0.23.3, transformers: 5.27.1, peft: 0.22.0}
