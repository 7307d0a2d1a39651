"""Open each dataset, given as IMPL PREFIX, with PaddleNLP's reader. The last line printed is their documents."""

import json
import sys
from itertools import pairwise

from paddlenlp.data.indexed_dataset import make_dataset

datasets = []
for impl, prefix in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    dataset = make_dataset(prefix, impl, skip_warmup=True)
    datasets.append([[dataset[i].tolist() for i in range(*span)] for span in pairwise(dataset.doc_idx)])
print(json.dumps(datasets))
