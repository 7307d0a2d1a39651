"""Weights that are stored in 16 bits."""

import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpt_static import InputError, convert_checkpoint
from gpt_static.checkpoint.dtypes import narrowed, widened
from tests.support.models import FORMATS, save_model, weights_of
from tests.support.runs import DATA

DTYPES = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def rounded(values, dtype):
    """To the type's digits, by arithmetic in float64."""
    digits, lowest = {"bfloat16": (8, -133), "float16": (11, -24)}[dtype]
    step = 2.0 ** np.maximum(np.frexp(values)[1] - digits, lowest)
    return np.rint(values / step) * step


@DTYPES
@settings(max_examples=40)
@given(st.floats(width=32, allow_nan=False, allow_infinity=False))
@example(1 + 2**-8)
@example(1 + 3 * 2**-8)
@example(65519.0)
@example(-65520.0)
@example(3.4e38)
def test_a_number_is_rounded_to_even_or_refused(dtype, number):
    values = np.array([number], np.float32)
    if abs(rounded(values, dtype)[0]) < {"bfloat16": 2.0**128, "float16": 2.0**16}[dtype]:
        assert widened(narrowed(values, dtype, "w")) == rounded(values, dtype)
    else:
        with pytest.raises(InputError, match=f"too large for --dtype {dtype}"):
            narrowed(values, dtype, "w")


@DTYPES
def test_what_is_no_number_stays_so(dtype):
    values = np.array([0x7F800000, 0xFF800000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    np.testing.assert_equal(widened(narrowed(values, dtype, "w")), [np.inf, -np.inf, np.nan, np.nan, np.nan])


@DTYPES
@pytest.mark.parametrize("to", FORMATS)
def test_each_format_stores_half_the_bytes(to, dtype, tmp_path):
    old = save_model(tmp_path / "old")
    for name in ("float32", dtype):
        convert_checkpoint(old, tmp_path / name, dtype=name, **FORMATS[to])
    np.testing.assert_equal(weights_of(tmp_path / dtype), {n: rounded(w, dtype) for n, w in weights_of(old).items()})
    assert json.loads((tmp_path / dtype / "config.json").read_text())["dtype"] == dtype
    wide, narrow = (max(path.stat().st_size for path in (tmp_path / name).rglob("*")) for name in ("float32", dtype))
    assert 0.5 < narrow / wide < 0.55


@pytest.mark.parametrize("to", FORMATS)
def test_an_overflow_names_the_tensor_and_writes_nothing(to, tmp_path):
    old = save_model(tmp_path / "old", edit=lambda weights: weights["gpt.decoder.norm.bias"].put(3, -7e4))
    with pytest.raises(InputError, match=r"(norm|ln_f)\.bias holds -70000, .* float16. Use bfloat16 or float32"):
        convert_checkpoint(old, tmp_path / "new", dtype="float16", **FORMATS[to])
    assert list(tmp_path.iterdir()) == [old]


def test_the_stored_sample_opens():
    wanted = {name: rounded(values, "bfloat16") for name, values in weights_of(DATA / "llama_v1").items()}
    np.testing.assert_equal(weights_of(DATA / "llama_bfloat16"), wanted)


def test_a_changed_bit_is_noticed(tmp_path):
    convert_checkpoint(DATA / "llama_v1", tmp_path / "new", dtype="float16")
    (path,) = tmp_path.rglob("*.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(InputError, match="checksum"):
        weights_of(tmp_path / "new")
