"""A changed model trains, generates, and loads in the other toolkits."""

import numpy as np
import pytest

import gpt_static
from gpt_static import convert_checkpoint
from gpt_static.data.mixture import open_mixture
from gpt_static.tokenizer.spec import TokenizerSpec
from tests.support.layouts import launch
from tests.support.models import FAMILIES, FORMATS, config_of, logits_of, save_model, weights_of
from tests.support.peers import run_peer
from tests.support.runs import Workspace
from tests.support.tokenizers import write_tokenizer

pytestmark = pytest.mark.slow
TOKENS = ["<|user|>", "<|end|>"]
GROWTH = {"add_special_tokens": TOKENS, "vocab_size": 263, "max_position_embeddings": 32}


@pytest.mark.parametrize(("family", "dtype"), [("gpt", "float16"), ("llama", "bfloat16")])
def test_a_grown_model_learns_its_new_tokens_and_positions(family, dtype, tmp_path):
    old, space = write_tokenizer(save_model(tmp_path / "old", family)), Workspace(tmp_path)
    convert_checkpoint(old, tmp_path / "grown", dtype=dtype, **GROWTH)
    line = "<|user|>0123456789 is the count<|end|>"
    (tmp_path / "text").write_text(f"{line}\n" * 100)
    text = {"input_path": tmp_path / "text", "doc_separator": "line", "append_eos": True}
    gpt_static.prepare(**text, output_prefix=tmp_path / "ids", model_name=old, add_special_tokens=TOKENS)
    assert open_mixture(str(tmp_path / "ids")).tokenizer == TokenizerSpec.load(tmp_path / "grown")
    schedule = {"max_steps": 120, "decay_steps": 120, "save_steps": 110, "eval_freq": 120, "micro_batch_size": 12}
    schedule |= {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    run = space.train(model_name_or_path=tmp_path / "grown", input_dir=tmp_path / "ids", max_seq_len=32, **schedule)
    gpt_static.average_checkpoints(run.folder.glob("model_*"), tmp_path / "mean", dtype=dtype)
    assert gpt_static.load(tmp_path / "mean").generate("<|user|>0", max_new_tokens=30) == line[9:]


def test_checkpoints_of_other_layouts_are_averaged_and_grown(tmp_path):
    space = Workspace(tmp_path, num_hidden_layers=1)
    runs = [launch(space, "a", "mp2", max_steps=1), space.train("b", max_steps=1, seed=5)]
    gpt_static.average_checkpoints([run.folder for run in runs], tmp_path / "mean")
    one, two = (run.tensors(1) for run in runs)
    names = config_of(runs[0].folder).build().shapes
    np.testing.assert_equal(weights_of(tmp_path / "mean"), {name: np.mean([one[name], two[name]], 0) for name in names})
    convert_checkpoint(runs[0].folder, tmp_path / "grown", vocab_size=70, max_position_embeddings=32)
    ids = np.random.default_rng(0).integers(61, size=(2, 16))
    logits = logits_of(tmp_path / "grown", ids)
    np.testing.assert_allclose(logits[..., :61], logits_of(runs[0].folder, ids), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("toolkit", "families", "formats"),
    [("transformers", FAMILIES, ["hf"]), ("paddlenlp", ["gpt"], ["pdparams", "paddlenlp"])],
    ids=["transformers", "paddlenlp"],
)
def test_a_grown_export_in_16_bits_has_the_same_logits_and_ids(toolkit, families, formats, tmp_path):
    exports = {}
    for family in families:
        old = write_tokenizer(save_model(tmp_path / family, family))
        for to, dtype in ((to, dtype) for to in formats for dtype in ("bfloat16", "float16")):
            exports[folder := tmp_path / f"{family}-{to}-{dtype}"] = dtype
            convert_checkpoint(old, folder, dtype=dtype, **GROWTH, **FORMATS[to])
    ids = np.random.default_rng(0).integers(240, 263, size=(2, 32))
    np.save(tmp_path / "ids.npy", ids)
    run_peer(toolkit, "load_16_bits.py", toolkit, tmp_path / "ids.npy", "<|user|>abc<|end|><|endoftext|>", *exports)
    for folder, dtype in exports.items():
        theirs = np.load(folder / "peer.npz")
        difference = np.abs(theirs["logits"] - logits_of(folder, ids)).max()
        print(f"{folder.name}: {difference:.2g}")
        assert difference < 1e-4
        assert str(theirs["dtype"]).removeprefix("torch.") == dtype
        assert (theirs["ids"].tolist(), theirs["plain"], theirs["tokens"]) == ([258, 256, 99, 259, 257], "abc", 260)
