"""A small BERT that learns banking77's intents from scratch, with transformers' Trainer and its own arguments."""

import csv
import random
import re
from dataclasses import dataclass

import torch
from transformers import BertConfig, BertForSequenceClassification, HfArgumentParser, Trainer, TrainingArguments


@dataclass
class Options:
    data: str
    dropout: float = 0.1


options, arguments = HfArgumentParser([Options, TrainingArguments]).parse_args_into_dataclasses()
with open(options.data, newline="", encoding="utf-8") as file:  # noqa: PTH123
    _, *rows = csv.reader(file)
random.Random(0).shuffle(rows)
words, classes, examples = {"": 0}, {}, []
for text, label in rows:
    ids = [words.setdefault(each, len(words)) for each in re.findall(r"\w+", text.lower())][:16]
    ids = torch.tensor(ids + [0] * (16 - len(ids)))
    examples.append({"input_ids": ids, "attention_mask": ids > 0, "labels": classes.setdefault(label, len(classes))})

torch.manual_seed(arguments.seed)
shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
config = BertConfig(vocab_size=len(words), num_labels=len(classes), hidden_dropout_prob=options.dropout, **shape)
trainer = Trainer(
    BertForSequenceClassification(config),
    arguments,
    train_dataset=examples[2000:7000],
    eval_dataset=examples[:2000],
    compute_metrics=lambda each: {"accuracy": (each.predictions.argmax(-1) == each.label_ids).mean()},
)
trainer.train()
trainer.save_model()
