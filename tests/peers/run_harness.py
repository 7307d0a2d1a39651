"""Score models with lm-evaluation-harness. Arguments: a file of records, an output file, and the models' folders."""

import json
import os
import sys
from pathlib import Path

records, output, *models = sys.argv[1:]
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": f"{output}.cache"}

from lm_eval.api.task import ConfigurableTask  # noqa: E402
from lm_eval.evaluator import evaluate  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402

config = {
    "task": "records",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": records}},
    "test_split": "test",
    "num_fewshot": 0,
    "output_type": "multiple_choice",
    "doc_to_text": "context",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")],
}
found = []
for model in models:
    tasks = {"records": ConfigurableTask(config=config)}
    result = evaluate(HFLM(model, device="cpu", dtype="float32"), tasks, bootstrap_iters=0, log_samples=True)
    samples = sorted(result["samples"]["records"], key=lambda each: each["doc_id"])
    totals = result["results"]["records"]
    found.append(
        {
            "summary": {"acc": totals["acc,none"], "acc_norm": totals["acc_norm,none"], "examples": len(samples)},
            "log_probabilities": [[score for score, _ in each["filtered_resps"]] for each in samples],
            "verdicts": [[bool(each["acc"]), bool(each["acc_norm"])] for each in samples],
        }
    )
Path(output).write_text(json.dumps(found))
