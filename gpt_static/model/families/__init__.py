"""From a config to its family's model."""

from gpt_static.config.model import ModelConfig
from gpt_static.model.families.gpt import gpt
from gpt_static.model.families.llama import llama
from gpt_static.model.table import Model

_FAMILIES = {"gpt": gpt, "gpt-cn": gpt, "llama": llama}


def build_model(config: ModelConfig) -> Model:
    return _FAMILIES[config.model_type](config)
