"""Save in each model's folder what the toolkit makes of it. Usage: TOOLKIT IDS TEXT FOLDER..."""

import sys

import numpy as np

toolkit, ids, text, *folders = sys.argv[1:]
for folder in folders:
    if toolkit == "transformers":
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        dtype = next(model.parameters()).dtype
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits = model.eval()(torch.from_numpy(np.load(ids))).logits.detach().numpy()
    else:
        import paddle
        from paddlenlp.transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        dtype = AutoConfig.from_pretrained(folder).dtype
        model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        model.eval()
        logits = model(paddle.to_tensor(np.load(ids)), return_dict=True).logits.numpy()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = tokenizer(text)["input_ids"]
    plain = tokenizer.decode(encoded, skip_special_tokens=True)
    np.savez(f"{folder}/peer.npz", logits=logits, dtype=str(dtype), ids=encoded, plain=plain, tokens=len(tokenizer))
