# The conventional recipe, as a baseline: GPT-2's block, AdamW, clipping and a full-length decay.
#   autotune --budget 1h --space search_spaces/gpt2_adamw.yaml
norm: layernorm
mlp: gelu
positions: learned
tied_embeddings: true
bias_free: false
qk_norm: false
zero_init: false
optimizer: adamw
clipping: true
schedule: [cosine, linear]
adaptive_softmax: false
smeared_keys: false
bigram_embedding: false
value_embeddings: false
explore: none
