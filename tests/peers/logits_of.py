"""Arguments: ids, and model folders. Saves each model's logits in its folder, and refuses one that loads in part."""

import sys

import numpy as np
import torch
import transformers

ids = torch.from_numpy(np.load(sys.argv[1]))
for folder in sys.argv[2:]:
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    np.save(f"{folder}/logits.npy", model.eval()(ids).logits.detach().numpy())
