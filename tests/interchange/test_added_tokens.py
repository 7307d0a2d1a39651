"""`--add_special_tokens`, on the tokenizer's side."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt_static import InputError, convert_checkpoint
from gpt_static.tokenizer.extension import add_special_tokens
from gpt_static.tokenizer.identity import identity
from gpt_static.tokenizer.loading import load_tokenizer, restore_tokenizer
from gpt_static.tokenizer.spec import TokenizerSpec
from tests.support.models import FORMATS, config_of, save_model
from tests.support.tokenizers import write_tokenizer

TOKENS = ["<|user|>", "<|end|>"]
PAD = {"content": "<pad>", "special": True}
FORMS = {
    "plain": {},
    "vocabulary": {"as_vocabulary": True, "added_tokens": {"<pad>": 258}},
    "map": {"special_tokens_map": {"additional_special_tokens": ["<pad>"]}},
    "decoder": {"tokenizer_config": {"added_tokens_decoder": {"258": PAD}, "pad_token": "<pad>"}},
    "extra": {"tokenizer_config": {"extra_special_tokens": ["<pad>"]}},
}


@settings(max_examples=12)
@given(st.lists(st.text('<|é世 \n"\\a', min_size=2, max_size=5), min_size=1, max_size=4), st.integers(0, 4))
def test_tokens_take_the_next_ids_at_once_or_in_two_goes(tokens, cut):
    base = load_tokenizer("bytes").spec
    spec, new = add_special_tokens(base, tokens), list(dict.fromkeys(tokens))
    tokenizer = restore_tokenizer(spec)
    assert (spec.vocab_size, spec.eos_id) == (257 + len(new), 256)
    assert [tokenizer.encode(f"x{token}") for token in new] == [[120, 257 + index] for index in range(len(new))]
    assert identity(add_special_tokens(add_special_tokens(base, tokens[:cut]), tokens[cut:])) == identity(spec)
    assert add_special_tokens(spec, tokens) is spec


@pytest.mark.parametrize(("form", "to"), [(form, to) for form in FORMS for to in ("native", "hf", "pdparams")])
def test_a_models_tokenizer_comes_out_as_one_extended_alone(form, to, tmp_path):
    """Also where the model has no row for a token that only the settings add."""
    old = write_tokenizer(save_model(tmp_path / "old"), **FORMS[form])
    (old / "chat_template.jinja").write_text("{{ messages }}")
    convert_checkpoint(old, tmp_path / "new", add_special_tokens=TOKENS, **FORMATS[to])
    found, first = load_tokenizer(str(tmp_path / "new")), 258 + (form != "plain")
    assert identity(found.spec) == identity(add_special_tokens(load_tokenizer(str(old)).spec, TOKENS))
    assert found.encode("ab<|user|><|end|><|endoftext|>") == [256, first, first + 1, 257]
    assert (config_of(tmp_path / "new").vocab_size, found.eos_id) == (first + 2, 257)
    assert found.spec.files["chat_template.jinja"] == b"{{ messages }}"


def test_a_token_of_the_vocabulary_keeps_its_id(tmp_path):
    spec = add_special_tokens(load_tokenizer(str(write_tokenizer(tmp_path))).spec, ["ab", "<|endoftext|>", "<x>"])
    assert (spec.vocab_size, restore_tokenizer(spec).encode("<x>ab<|endoftext|>")) == (259, [258, 256, 257])


def test_end_of_text_stays_when_a_more_usual_spelling_is_added(tmp_path):
    path = write_tokenizer(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text().replace("<|endoftext|>", "</s>"))
    assert add_special_tokens(load_tokenizer(str(tmp_path)).spec, ["<|endoftext|>"]).eos_id == 257


def test_refusals(tmp_path):
    with pytest.raises(InputError, match="SentencePiece"):
        add_special_tokens(TokenizerSpec("chinese", "cpm", 30000, 7), TOKENS)
    with pytest.raises(InputError, match="UTF-8"):
        add_special_tokens(load_tokenizer("bytes").spec, ["<\udce9>"])
    content = json.loads((write_tokenizer(tmp_path) / "tokenizer.json").read_text())
    content["model"]["vocab"]["ab"] = 259
    with pytest.raises(InputError, match="gaps"):
        add_special_tokens(load_tokenizer(str(write_tokenizer(tmp_path, tokenizer=content))).spec, TOKENS)
