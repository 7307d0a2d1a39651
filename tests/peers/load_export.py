"""Load a folder with `from_pretrained`, and save what the toolkit makes of it. Usage: TOOLKIT FOLDER IDS TEXT OUT"""

import sys

import numpy as np

toolkit, folder, ids, text, out = sys.argv[1:]
if toolkit == "transformers":
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    logits = model.eval()(torch.from_numpy(np.load(ids))).logits.detach().numpy()
    tokenizer = AutoTokenizer.from_pretrained(folder)
else:
    import paddle
    from paddlenlp.transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder)
    model.eval()
    logits = model(paddle.to_tensor(np.load(ids)), return_dict=True).logits.numpy()
    tokenizer = AutoTokenizer.from_pretrained(folder)
np.savez(out, logits=logits, ids=tokenizer(text)["input_ids"], eos_id=tokenizer.eos_token_id, tokens=len(tokenizer))
