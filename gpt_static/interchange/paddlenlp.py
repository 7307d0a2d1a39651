"""PaddleNLP's dygraph model folders."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpt_static.checkpoint.tensors import TensorSource
from gpt_static.config.model import ModelConfig
from gpt_static.errors import InputError
from gpt_static.files import write_json
from gpt_static.interchange.files.pickle_file import write_pickle
from gpt_static.interchange.files.safetensors_file import write_safetensors
from gpt_static.interchange.files.stored import Stored
from gpt_static.interchange.mappings import PADDLENLP, PaddleNLPFamily
from gpt_static.interchange.renaming import Exported, Names


def _family(model_type: object) -> PaddleNLPFamily:
    # Old configs name no type, and ModelConfig refuses an unknown one.
    return next((family for family in PADDLENLP if model_type in family.our_types), PADDLENLP[0])


def read_config(content: Mapping[str, Any]) -> ModelConfig:
    family = _family(content.get("model_type"))
    return replace(ModelConfig.from_json(content, family.defaults), **family.fixed)


def names_of(tensors: Mapping[str, Stored], config: ModelConfig) -> Names:
    """The layout that fits best. Not every version's config says which it is."""

    def missing(names: Names) -> int:
        wanted = (name for rule in names.expand(1) for name in rule.theirs)
        return sum(name not in tensors and name.removeprefix(names.prefix) not in tensors for name in wanted)

    return min(_family(config.model_type).layouts, key=missing)


def write(folder: Path, config: ModelConfig, weights: TensorSource, safetensors: bool) -> None:
    family = _family(config.model_type)
    if config.model_type not in family.our_types:
        raise InputError(f"A {config.model_type} model has no PaddleNLP form here. Use --to hf.")
    for name, value in family.fixed.items():
        if getattr(config, name) != value:
            raise InputError(f"{name} is {getattr(config, name)}, but PaddleNLP always uses {value}. Use --to hf.")
    write_json(folder / "config.json", {"architectures": [family.architecture], **config.to_json(), **family.written})
    names = family.layouts[0]
    # PaddleNLP reports the head as newly initialized unless the file repeats the embedding.
    exported = Exported(weights, names, config, copies=[copy for copy, _ in names.tied[:1]])
    if safetensors:
        write_safetensors(folder / "model.safetensors", exported.shapes, exported.bands, "np")
    else:
        write_pickle(folder / "model_state.pdparams", exported.shapes, exported.bands)
