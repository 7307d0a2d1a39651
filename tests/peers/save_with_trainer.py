"""Write tiny checkpoints as PaddleNLP's trainer does, each with its logits, into the folder that is the one argument.

Its hybrid parallelism needs GPUs. So a rank's tensors are cut from the whole model by PaddleNLP's own split actions,
and dealt to the stages by name, as its pipeline models do.
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddlenlp.trainer import TrainerState, TrainingArguments
from paddlenlp.trainer.plugins import unified_checkpoint
from paddlenlp.transformers import GPTConfig, GPTForCausalLM, LlamaConfig, LlamaForCausalLM

ROOT = Path(sys.argv[1])
IDS = np.random.default_rng(0).integers(3, 24, size=(2, 8))
SIZES = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 12}
# run_pretrain.py sets the two rates on every model's config.
SIZES |= {"max_position_embeddings": 8, "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
WORDS = "gpt.embeddings.word_embeddings.weight"


def start(name, **changes):
    kind, config = (GPTForCausalLM, GPTConfig) if name.startswith("gpt") else (LlamaForCausalLM, LlamaConfig)
    paddle.seed(0)
    model = kind(config(**SIZES | changes))
    model.eval()
    for weight in model.parameters():
        weight.set_value(weight + 0.3 * paddle.randn(weight.shape))
    folder = ROOT / name / "checkpoint-7"
    folder.mkdir(parents=True)
    TrainerState(global_step=7).save_to_json(folder / "trainer_state.json")
    logits = model(paddle.to_tensor(IDS), return_dict=True).logits
    np.savez(folder.parent / "expected.npz", input_ids=IDS, logits=logits.numpy())
    return folder, model


def unified(name, dtype, **changes):
    folder, model = start(name, **changes)
    masters = {weight.name: weight.detach().clone() for weight in model.parameters() if len(weight.shape) == 2}
    # As under O2, which keeps the vectors of the norms in fp32. On a CPU, Paddle casts no parameter in place.
    state = model.state_dict()
    for key, weight in state.items():
        if weight.name in masters:
            state[key] = weight.detach().astype(dtype)
            state[key].name = weight.name
    model.state_dict = state.copy

    class Optimizer:
        """Paddle's keeps no master weights on a CPU."""

        def state_dict(self):
            return {"master_weights": masters, f"{next(iter(masters))}_fp32_master_0_beta1_pow_acc_0": paddle.ones([1])}

    flags = TrainingArguments(output_dir=str(folder.parent), device="cpu")
    unified_checkpoint.save_unified_checkpoint(flags, model, Optimizer(), str(folder), safe_serialization=True)
    unified_checkpoint.save_unified_optimizer(flags, model, Optimizer(), str(folder), safe_serialization=True)


def of_stage(state, stage):
    last = {name: x for name, x in state.items() if ".layers.1." in name or ".norm." in name or "lm_head" in name}
    if WORDS in state:  # GPT's last stage has the tied matrix under the embedding's name.
        del state["lm_head.weight"], last["lm_head.weight"]
    shared = {name: x for name, x in state.items() if name == WORDS}
    return last | shared if stage else {name: x for name, x in state.items() if name not in last}


def per_rank(name, ranks, stages, saving=None, **changes):
    folder, model = start(name, **changes)
    for rank in range(ranks):
        config = copy.deepcopy(model.config)
        config.tensor_parallel_degree, config.tensor_parallel_rank = ranks, rank
        state = {key: values.numpy() for key, values in model.state_dict().items()}
        for key, split in model.get_tensor_parallel_convert_actions(config, state.keys(), is_split=True).items():
            state[key] = np.ascontiguousarray(split(state[key]))
        if WORDS in state:
            state["lm_head.weight"] = state[WORDS]
        for stage in range(stages):
            variant = "_".join([f"tp{rank:02d}"] * (ranks > 1) + [f"pp{stage:02d}"] * (stages > 1))
            own = of_stage(dict(state), stage) if stages > 1 else state
            own = {key: paddle.to_tensor(values) for key, values in own.items()}
            model.save_pretrained(str(folder), state_dict=own, config_to_save=config, variant=variant, **saving or {})
    (folder / "generation_config.json").unlink()
    assert json.loads((folder / "config.json").read_text())["tensor_parallel_degree"] == ranks


unified("gpt_unified", "float16", fuse_attention_qkv=True)
unified("llama_unified", "bfloat16", num_key_value_heads=2, **FUSED)
per_rank("gpt_tp2_pp2", 2, 2)
per_rank("gpt_fused_tp2", 2, 1, fuse_attention_qkv=True)
per_rank("llama_fused_tp2_pp2", 2, 2, num_key_value_heads=2, **FUSED)
# Keys, values and the vocabulary do not divide here, so each rank has them whole.
per_rank("llama_tp2", 2, 1, num_key_value_heads=1, vocab_size=25, rope_scaling_type="linear", rope_scaling_factor=2.0)
per_rank("llama_pp2", 1, 2, {"safe_serialization": True, "max_shard_size": 5000}, fuse_attention_ffn=True)
