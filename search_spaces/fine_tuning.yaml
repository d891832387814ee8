# LoRA alone, with its rank and targets searched, for at most two epochs.
#   autotune --budget 4h --task finetune --model MODEL --data chats.jsonl --space search_spaces/fine_tuning.yaml
tuning: lora
lora.rank: [8, 16, 32, 64]
epochs: 2
