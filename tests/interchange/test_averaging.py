import numpy as np
import pytest

from gpt_static import InputError, average_checkpoints, convert_checkpoint
from gpt_static.checkpoint.native import NativeCheckpoint
from gpt_static.cli.main import main
from gpt_static.tokenizer.loading import load_tokenizer
from tests.support.models import FAMILIES, FORMATS, config_of, save_model, weights_of
from tests.support.runs import DATA
from tests.support.tokenizers import write_tokenizer


def mean_of(folders):
    each = [weights_of(folder) for folder in folders]
    return {name: np.mean([weights[name] for weights in each], 0) for name in config_of(folders[0]).build().shapes}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_average_is_numpys(family, tmp_path):
    folders = [save_model(tmp_path / str(seed), family, seed) for seed in range(3)]
    average_checkpoints(iter(folders), tmp_path / "mean")
    np.testing.assert_equal(weights_of(tmp_path / "mean"), mean_of(folders))
    assert config_of(tmp_path / "mean") == config_of(folders[0])


@pytest.mark.parametrize("to", FORMATS)
def test_formats_mix_and_each_is_written(to, tmp_path):
    for seed, (name, flags) in enumerate(FORMATS.items()):
        dtype = ("float32", "bfloat16", "float16", "float32")[seed]
        convert_checkpoint(save_model(tmp_path / str(seed), seed=seed), tmp_path / name, dtype=dtype, **flags)
    folders = [tmp_path / name for name in (*FORMATS, "hf")]
    average_checkpoints(folders, tmp_path / "mean", dtype="float16", **FORMATS[to])
    np.testing.assert_equal(weights_of(tmp_path / "mean"), {n: w.astype("f2") for n, w in mean_of(folders).items()})


def test_the_command_averages_a_runs_checkpoints_without_their_state(tmp_path, capsys):
    sizes = {"vocab_size": 61, "hidden_size": 12, "intermediate_size": 16}
    folders = [DATA / "run_v1" / "run", save_model(tmp_path / "other", **sizes)]
    arguments = ["average", *map(str, folders), "--output_dir", str(tmp_path / "mean")]
    for more, status in (([], 0), ([], 2), (["--overwrite"], 0)):
        with pytest.raises(SystemExit, match=str(status)):
            main(arguments + more)
    assert "the mean of 2 checkpoints" in capsys.readouterr().out
    np.testing.assert_equal(weights_of(tmp_path / "mean"), mean_of(folders))
    assert NativeCheckpoint(tmp_path / "mean").manifest.progress is None


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"vocab_size": 260, "num_hidden_layers": 2}, "vocab_size is 258 and 260; num_hidden_layers is 1 and 2"),
        ({"num_attention_heads": 3}, "num_attention_heads is 6 and 3"),
        ({"family": "llama"}, r"model_type is gpt and llama\. "),
        ({"edit": lambda weights: weights.pop("gpt.decoder.norm.bias")}, "norm.bias is missing"),
        ({"edit": lambda weights: weights["gpt.decoder.norm.bias"].put(1, np.nan)}, "not finite"),
        ({"edit": lambda weights: weights["gpt.decoder.norm.bias"].put(1, -np.inf)}, "not finite"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_by_name(other, message, tmp_path):
    first, odd = save_model(tmp_path / "first"), save_model(tmp_path / "odd", **other)
    with pytest.raises(InputError, match=f"/odd.*{message}"):
        average_checkpoints([first, odd, first], tmp_path / "mean")
    assert sorted(tmp_path.iterdir()) == [first, odd]


def test_other_refusals(tmp_path):
    first, second = save_model(tmp_path / "first", "llama"), save_model(tmp_path / "second", "llama")
    for folders, output, flags, message in (
        ([], tmp_path / "mean", {}, "nothing to average"),
        ([first, tmp_path / "absent"], tmp_path / "mean", {}, "absent"),
        ([first, second], second, {"overwrite": True}, "holds the source"),
        ([first, second], tmp_path / "mean", {"to": "paddlenlp"}, "Use --to hf"),
        ([first, second], tmp_path / "mean", {"weights_format": "pdparams"}, "--weights_format"),
    ):
        with pytest.raises(InputError, match=message):
            average_checkpoints(folders, output, **flags)
    assert sorted(tmp_path.iterdir()) == [first, second]


def test_tokenizers_must_agree_and_complete_each_other(tmp_path):
    bare = save_model(tmp_path / "bare", hidden_dropout_prob=0.3)
    plain, chat, odd = (write_tokenizer(save_model(tmp_path / str(n)), m) for n, m in enumerate(("ab", "ab", "ba")))
    (chat / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(InputError, match=r"/0 has.*/2 has.*--allow_tokenizer_mismatch"):
        average_checkpoints([bare, plain, chat, odd], tmp_path / "mean")
    average_checkpoints([bare, plain, chat, odd], tmp_path / "mean", allow_tokenizer_mismatch=True)
    assert load_tokenizer(str(tmp_path / "mean")).encode("abba") == [256, 98, 97]
    assert (tmp_path / "mean" / "chat_template.jinja").read_text() == "{{ messages }}"
