"""Print the defaults of PaddleNLP's trainer, and the rates of its pretraining schedules, as JSON."""

import dataclasses
import json

from paddlenlp.trainer import TrainingArguments
from paddlenlp.transformers import CosineAnnealingWithWarmupDecay, LinearAnnealingWithWarmupDecay

fields = dataclasses.fields(TrainingArguments)
defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
rates = {}
for name, kind in {"cosine": CosineAnnealingWithWarmupDecay, "linear": LinearAnnealingWithWarmupDecay}.items():
    schedule, rates[name] = kind(max_lr=5e-5, min_lr=1e-5, warmup_step=0.13 * 20, decay_step=15, last_epoch=0), []
    for _ in range(20):
        rates[name].append(schedule())
        schedule.step()
print(json.dumps({"defaults": defaults, "rates": rates}))
