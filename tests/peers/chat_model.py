"""Arguments: an export that chats, conversations, a folder, a JSON object from names to configs, and JSON prompts.

Makes each model in FOLDER/NAME, and its gradients on the conversations, each taken alone, in FOLDER/NAME.gradients.
Prints their losses, and the export's greedy answers.
"""

import json
import sys

import torch
import transformers
from chat_ids import labelled, read

export, conversations, folder, configs, prompts = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(export)
pairs = [torch.tensor(labelled(tokenizer, messages))[:, None] for messages in read(conversations)]
count, losses = sum((labels != -100).sum() for _, labels in pairs), {}
for name, content in json.loads(configs).items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**content)).eval()
    model.save_pretrained(f"{folder}/{name}")
    loss = sum(model(ids, labels=labels).loss * (labels != -100).sum() for ids, labels in pairs) / count
    loss.backward()
    losses[name] = loss.item()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(f"{folder}/{name}.gradients")

model, answers = transformers.AutoModelForCausalLM.from_pretrained(export), []
for messages in json.loads(prompts):
    start = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answers.append(tokenizer.decode(model.generate(**start, max_new_tokens=30)[0, start.input_ids.shape[1] :]))
print(json.dumps({"losses": losses, "answers": answers}))
