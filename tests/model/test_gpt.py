import json

import numpy as np
import pytest

from gpt_static.checkpoint.boxes import Box
from gpt_static.interchange.origin import open_model
from gpt_static.model.config_file import read_config
from gpt_static.model.families.gpt import GPT, ChineseGPT
from gpt_static.model.table import RandomWeights
from gpt_static.registry import BUILT_IN
from tests.support.runs import DATA, tensors_of


def test_presets_are_paddlenlps_newest():
    expected = {}
    for table in json.loads((DATA / "presets.json").read_text()).values():
        expected |= table
    assert {*GPT.presets, *ChineseGPT.presets} == expected.keys()
    for name, values in expected.items():
        assert open_model(name).config.to_json().items() >= read_config(values, BUILT_IN).config.to_json().items() - {
            ("model_type", "gpt")
        }


def test_gpt2_has_its_published_size():
    assert open_model("gpt2-en").config.build().size == 124_439_808


def test_first_weights():
    weights = tensors_of(RandomWeights(GPT(300, 128, 8, 4, 512).build(), seed=3))
    for name, values in weights.items():
        if values.ndim == 1:
            assert (values == ("norm" in name and name.endswith("weight"))).all(), name
        else:
            residual = "out_proj" in name or "linear2" in name
            assert values.std() == pytest.approx(0.02 / 4 if residual else 0.02, rel=0.03), name
    assert len({values.flat[0] for values in weights.values() if values.ndim == 2}) == 2 + 4 * 8


def test_a_box_of_first_weights_is_that_part_of_the_whole():
    words = GPT(700, 12, 1, 1, 4).build().embedding.parameters[0]
    whole = words.initial(7, Box.whole(words.shape))
    np.testing.assert_array_equal(words.initial(7, Box((250, 3), (300, 5))), whole[250:550, 3:8])
    assert not np.array_equal(whole[:256], whole[256:512])
    assert not np.array_equal(whole, words.initial(8, Box.whole(words.shape)))
