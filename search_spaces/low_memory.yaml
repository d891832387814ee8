# For a model that barely fits: everything sharded, one sequence at a time, no stored attention scores.
#   autotune --budget 24h --gpus 8 --space search_spaces/low_memory.yaml
layout: {zero: 3, micro_batch: 1}
fused_attention: true
tied_embeddings: true
clipping: false
seq_len: {low: 16, high: 1024}
