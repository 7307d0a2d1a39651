import base64
import json
import random

import huggingface_hub
import numpy as np
import pytest
import sentencepiece

import gpt_static
from gpt_static.errors import InputError
from gpt_static.tokenizer import sentencepiece_model as reader
from gpt_static.tokenizer.identity import identity
from gpt_static.tokenizer.loading import load_tokenizer
from tests.support.runs import LLAMA, Workspace
from tests.support.tokenizers import LLAMA_SETTINGS, made_up_texts, prepared, sentencepiece_model, write_sentencepiece


@pytest.mark.parametrize("settings", [None, LLAMA_SETTINGS])
@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_the_ids_and_text_are_those_of_sentencepiece(tmp_path, settings, kind):
    tokenizer = load_tokenizer(str(write_sentencepiece(tmp_path, settings, model_type=kind) / "tokenizer.model"))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(model_type=kind))
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.start_ids) == (len(theirs), 2, [1] if settings else [])
    for text in made_up_texts(100, 2, ["🙂", "zq"]):
        assert tokenizer.encode(text) == theirs.encode(text)
        assert tokenizer.decode(theirs.encode(text)) == text


def test_a_file_cut_anywhere_is_refused_by_name(tmp_path):
    whole, path = sentencepiece_model(), tmp_path / "tokenizer.model"
    for size in [*range(60), *random.Random(0).sample(range(len(whole)), 100), *range(len(whole) - 200, len(whole))]:
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=f"{path} is cut short"):
            load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"".join(b"%s %d\n" % (base64.b64encode(bytes([i])), i) for i in range(256)), "is a tiktoken.*tokenizer.json"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 499723\n", "is only a Git LFS pointer"),
        (b'{"version": "1.0"}', "is cut short, or is not a SentencePiece model"),
        (b"PK\x03\x04" + bytes(100), "is cut short, or is not a SentencePiece model"),
        (bytes(10_001), "is over 10,000 bytes"),
    ],
    ids=["tiktoken", "pointer", "json", "zip", "large"],
)
def test_another_kind_of_file_is_refused_by_name(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(reader, "MAX_MODEL_BYTES", 10_000)
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(InputError, match=f"^{tmp_path}/tokenizer.model {message}"):
        load_tokenizer(str(tmp_path))


def test_a_model_of_characters_is_refused(tmp_path):
    with pytest.raises(InputError, match="of words or characters"):
        load_tokenizer(str(write_sentencepiece(tmp_path, model_type="char")))


def test_a_tokenizer_json_goes_first(tmp_path):
    spec = load_tokenizer(str(write_sentencepiece(tmp_path))).spec
    (tmp_path / "tokenizer.json").write_bytes(spec.files["tokenizer.json"])
    (tmp_path / "tokenizer.model").write_bytes(b"IQ== 0\n")
    assert load_tokenizer(str(tmp_path)).spec.files["tokenizer.json"] == spec.files["tokenizer.json"]


def test_a_hub_model_may_have_no_other_file(tmp_path, monkeypatch):
    snapshot = write_sentencepiece(tmp_path / ("a" * 40))

    def download(repository, file, revision):
        assert repository == "owner/name" and revision in ("v2", snapshot.name)
        if not (snapshot / file).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        return snapshot / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda *given, revision: huggingface_hub._CACHED_NO_EXIST
    )
    assert load_tokenizer("owner/name@v2").spec.files == load_tokenizer(str(snapshot)).spec.files


@pytest.mark.slow
def test_a_model_folder_with_it_alone_works_in_every_command(tmp_path, capsys):
    space, model = Workspace(tmp_path, vocab_size=330, num_hidden_layers=1, eos_token_id=2, **LLAMA), tmp_path / "hf"
    texts, space.data = made_up_texts(200), tmp_path / "ids"
    prepared(space.data, texts, write_sentencepiece(tmp_path / "pieces"), append_eos=True)
    run = space.train(max_steps=1).folder
    gpt_static.convert_checkpoint(run, model, to="hf")
    for path in model.glob("*tokenizer*"):
        path.unlink()
    write_sentencepiece(model)

    (tmp_path / "text").write_text(texts[0])
    assert gpt_static.evaluate(model, text=tmp_path / "text") == gpt_static.evaluate(run, text=tmp_path / "text")
    assert gpt_static.load(model).generate("the", seed=0, top_k=9) == gpt_static.load(run).generate(
        "the", seed=0, top_k=9
    )
    gpt_static.convert_checkpoint(model, tmp_path / "native")
    assert json.loads((tmp_path / "native" / "config.json").read_bytes())["bos_token_id"] == 1

    # A model that goes on without the token is then prompted without it.
    prepared(space.data, texts, model, append_eos=True, add_bos=False)
    tuned = space.train("tuned", model_name_or_path=model, max_steps=1)
    assert np.isfinite(tuned.column("loss")).all()
    tokenizers = [load_tokenizer(str(folder)) for folder in (tmp_path / "native", tuned.folder / "model_1")]
    assert [tokenizer.start_ids for tokenizer in tokenizers] == [[1], []]
    assert {identity(tokenizer.spec) for tokenizer in tokenizers} == {identity(load_tokenizer(str(model)).spec)}
