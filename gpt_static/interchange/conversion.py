"""Read a model in any format, check it against its parameter table, and write it in another."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gpt_static.checkpoint import native
from gpt_static.checkpoint.boxes import Box
from gpt_static.checkpoint.manifest import Progress
from gpt_static.checkpoint.tensors import Piece, TensorSource
from gpt_static.config.convert import ConvertConfig
from gpt_static.errors import InputError, warn
from gpt_static.interchange import huggingface, paddlenlp
from gpt_static.interchange.companions import companions_of
from gpt_static.interchange.destination import check_destination, staged
from gpt_static.interchange.files.stored import bands
from gpt_static.interchange.origin import Origin, open_pretrained
from gpt_static.registry import load_plugins
from gpt_static.tokenizer.export import export_tokenizer
from gpt_static.tokenizer.loading import load_tokenizer
from gpt_static.tokenizer.spec import TokenizerSpec


@dataclass(frozen=True)
class Conversion:
    folder: Path
    source: str
    parameters: int
    notes: tuple[str, ...]
    """What the new folder lacks, or holds in another form."""


def convert(config: ConvertConfig) -> Conversion:
    destination = config.destination.expanduser()
    check_destination(destination, config.overwrite)
    origin = open_pretrained(config.source, load_plugins(config.plugins))
    warn(*origin.warnings)
    if origin.folder and origin.folder.resolve().is_relative_to(destination.resolve()):
        raise InputError(f"The destination {destination} holds the source. Name a new folder.")
    weights, model = origin.weights, origin.config.build()
    assert weights is not None
    origin.check(model, config.source)
    tokenizer = _tokenizer(config, origin)
    companions = companions_of(origin.config, tokenizer, origin.folder)
    sizes = companions.config

    notes: list[str] = []
    with staged(destination, config.overwrite) as folder:
        if config.to == "native":
            companions.save(folder)
            native.write_pieces(folder, 0, _pieces(weights, model.shapes if config.weights_only else weights.shapes))
            _write_manifest(folder, origin, config.weights_only)
        elif config.to == "paddlenlp":
            paddlenlp.write(folder, sizes, weights, safetensors=config.weights_format == "safetensors")
        else:
            notes += huggingface.write(folder, sizes, weights)
        if config.to != "native":
            companions.save_generation(folder)
        if tokenizer is None:
            notes.append("The source has no tokenizer. To write one, pass --tokenizer_name_or_path.")
        elif config.to != "native" and not export_tokenizer(tokenizer, folder, config.to):
            notes.append(f"The tokenizer {tokenizer.name} has no {config.to} form. Its files were copied as they are.")
    return Conversion(destination, origin.description, model.size, tuple(notes))


def _tokenizer(config: ConvertConfig, origin: Origin) -> TokenizerSpec | None:
    name = config.tokenizer_name_or_path
    if name is None and origin.folder:
        if (own := origin.own_tokenizer()) is None:
            return None
        name, tokenizer = str(origin.folder.absolute()), own.spec
    else:
        name = (origin.preset and origin.preset.tokenizer) or config.source if name is None else name
        tokenizer = load_tokenizer(name).spec
    if tokenizer.vocab_size > origin.config.vocab_size:
        raise InputError(
            f"The tokenizer {name} has {tokenizer.vocab_size} tokens, more than the model's vocabulary of "
            f"{origin.config.vocab_size}. Name the model's own with --tokenizer_name_or_path."
        )
    if config.tokenizer_name_or_path is not None:
        warn(*origin.check_tokenizer("--tokenizer_name_or_path", tokenizer, allow=config.allow_tokenizer_mismatch))
    return tokenizer


def _pieces(weights: TensorSource, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Piece]:
    """Small pieces, so that a worker later reads little more than its share."""
    for name, shape in shapes.items():
        values = weights.read(name, Box.whole(shape))
        for first, last in bands(shape):
            box = Box((first, *Box.whole(shape).start[1:]), (last - first, *shape[1:]))
            yield Piece(name, shape, box, values[first:last].copy())  # A view would keep the whole tensor alive.
        del values


def _write_manifest(folder: Path, origin: Origin, weights_only: bool) -> None:
    progress, stream = None, None
    if not weights_only and isinstance(origin.weights, native.NativeCheckpoint):
        progress, stream = origin.weights.manifest.progress, origin.weights.manifest.stream
    elif not weights_only and origin.updates is not None:
        progress = Progress(updates=origin.updates)
    extensions = replace(origin.extensions, callbacks={}) if weights_only else origin.extensions
    native.write_manifest(folder, 1, progress, stream, extensions)
