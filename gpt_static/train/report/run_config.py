"""The file from which a run can be repeated."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gpt_static.config.file import flags_as_yaml, plain_value, read_flags
from gpt_static.config.options import to_values
from gpt_static.config.train import TrainConfig, train_config
from gpt_static.errors import InputError
from gpt_static.files import atomic_file, unused_name
from gpt_static.train.inputs import RunInputs

RUN_CONFIG = "train_config.yaml"


def resolved_flags(inputs: RunInputs) -> dict[str, object]:
    """Every flag, with what the model, the data and the number of workers decided filled in."""
    model, layout = inputs.model.config, inputs.layout
    values = to_values(inputs.config) | {
        "max_seq_len": inputs.seq_len,
        "dp_degree": layout.dp,
        "micro_batch_size": layout.micro_batch_size,
        "global_batch_size": layout.global_batch_size,
        "hidden_dropout_prob": model.hidden_dropout_prob,
        "attention_probs_dropout_prob": model.attention_probs_dropout_prob,
    }
    return {name: plain_value(value) for name, value in values.items() if value is not None}


def save_run_config(inputs: RunInputs) -> None:
    """An earlier one that differs is kept, under a numbered name."""
    path, content = inputs.config.files.output_dir / RUN_CONFIG, flags_as_yaml(resolved_flags(inputs))
    if path.exists() and path.read_bytes() == content:
        return
    with atomic_file(path) as stream:
        stream.write(content)
        stream.flush()
        if path.exists():
            path.rename(unused_name(path))


def recorded_configs(folder: Path) -> Iterator[TrainConfig]:
    """Those that can be read, the latest first."""
    numbered = sorted(folder.glob(f"{Path(RUN_CONFIG).stem}-*.yaml"), key=lambda path: (len(path.name), path.name))
    for path in (folder / RUN_CONFIG, *reversed(numbered)):
        with suppress(InputError):
            yield train_config(read_flags(path, TrainConfig))
