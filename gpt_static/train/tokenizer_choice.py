"""The tokenizer that a run's checkpoints carry, once all that meet in the run are found alike."""

from contextlib import suppress
from pathlib import Path

from gpt_static.checkpoint.run_folder import checkpoint_folder, saved_steps
from gpt_static.config.train import FileOptions, TrainConfig
from gpt_static.data.mixture import Mixture
from gpt_static.errors import InputError
from gpt_static.interchange.origin import Origin
from gpt_static.tokenizer.export import completed
from gpt_static.tokenizer.identity import Use, are_alike, check_alike
from gpt_static.tokenizer.loading import load_tokenizer
from gpt_static.tokenizer.settings import special_ids
from gpt_static.tokenizer.spec import TokenizerSpec

_FIX = "Prepare the text with the model's tokenizer, and name no other; or pass --allow_tokenizer_mismatch."


def choose_tokenizer(config: TrainConfig, data: Mixture, origin: Origin) -> tuple[TokenizerSpec | None, list[str]]:
    """The one that the flag names, or else the dataset's, or else the model's; and the warnings."""
    uses: list[Use] = []
    warnings = list(data.warnings)
    if name := config.model.tokenizer_name_or_path:
        uses.append(("--tokenizer_name_or_path names", _named(name, data, origin.config.vocab_size)))
    if data.tokenizer:
        uses.append((f"--input_dir {config.files.input_dir} was made with", data.tokenizer))
    try:
        own = origin.own_tokenizer()
    except InputError as error:
        if not uses:
            raise
        own = None
        warnings.append(f"The model's own tokenizer is not checked. {error}")
    if own and uses and origin.weights is None and not are_alike(uses[0][1], own.spec):
        # Random weights are bound to no tokenizer.
        warnings += check_alike([uses[0], (f"{origin.folder} holds, unused,", own.spec)], _FIX, allow=True)
    elif own:
        uses.append((f"the model {origin.folder} has", own.spec))
    uses += _resumed(config.files)
    warnings += check_alike(uses, _FIX, allow=config.model.allow_tokenizer_mismatch)
    if not uses:
        return None, warnings
    chosen = uses[0][1]
    for _, other in uses[1:]:
        chosen = completed(chosen, other) if are_alike(chosen, other) else chosen
    return chosen, warnings


def _named(name: str, data: Mixture, rows: int) -> TokenizerSpec:
    tokenizer = load_tokenizer(name).spec
    if tokenizer.vocab_size <= rows:
        return tokenizer
    # Older token files do not count the tokens that only a tokenizer's settings add.
    if data.tokenizer and data.tokenizer.vocab_size <= rows and are_alike(tokenizer, data.tokenizer):
        return load_tokenizer(name, rows).spec
    raise InputError(
        f"--tokenizer_name_or_path {name} has {tokenizer.vocab_size} tokens, more than the model's vocabulary of "
        f"{rows}. Name the tokenizer that made the dataset."
    )


def _resumed(files: FileOptions) -> list[Use]:
    """That of the newest checkpoint to go on from that has one."""
    if files.resume == "auto":
        folders = [checkpoint_folder(files.output_dir, step) for step in reversed(saved_steps(files.output_dir))]
    else:
        folders = [] if files.resume == "never" else [Path(files.resume).expanduser()]
    for folder in folders:
        with suppress(InputError):
            spec = TokenizerSpec.load(folder)
            special_ids(spec)  # A checkpoint that is cut short is passed over, and must not stop the run.
            return [(f"the checkpoint {folder} has", spec)]
    return []
