"""What the keys of PaddleNLP's trainer come to, once the workers and the model's family are known."""

from collections.abc import Iterator
from pathlib import Path

from gpt_static.checkpoint.run_folder import saved_steps
from gpt_static.config.sources import Translation
from gpt_static.config.train import TrainConfig, translated_config
from gpt_static.config.trainer_keys import Setting
from gpt_static.errors import InputError
from gpt_static.registry import load_plugins
from gpt_static.train.resume import TRAINER_STATE, foreign_run
from gpt_static.train.starting_model import open_sizes


def settled(config: TrainConfig, workers: int | None) -> TrainConfig:
    """From here on, the run is its flags alone."""
    if (first := config.translation) is None:
        return config
    has_dropout = True
    if first.has_json and (name := config.model.model_name_or_path):
        has_dropout = type(open_sizes(name, load_plugins(config.plugins)).config).hidden_dropout_prob > 0
    if first.has_json and not config.parallel.dry_run:
        _check_not_begun(config)
    return translated_config(Translation(first.sources, first.ours, Setting(workers, has_dropout)))


def describe_keys(translation: Translation) -> Iterator[str]:
    if not translation.has_json:
        yield "PaddleNLP's trainer names are read with gpt-static's defaults. Its own need a CONFIG.json argument."
    if translation.idle:
        yield f"Trainer keys with no effect here: {', '.join(translation.idle)}."


def _check_not_begun(config: TrainConfig) -> None:
    """The trainer would go on from its checkpoints in output_dir, so starting again would be a surprise."""
    folder, model = config.files.output_dir, Path(config.model.model_name_or_path).expanduser().resolve()
    theirs = [state.parent for state in folder.glob(f"checkpoint-*/{TRAINER_STATE}")]
    goes_on = config.model.continue_training and model.is_relative_to(folder.resolve())
    if theirs and config.files.resume == "auto" and not saved_steps(folder) and not goes_on:
        newest = max(theirs, key=lambda path: (len(path.name), path.name))
        raise InputError(f"{foreign_run(newest)} To start again, use another --output_dir.")
