"""Finding a folder's weights, and listing the tensors of one file or of an index of pieces."""

from pathlib import Path

from gpt_static.errors import InputError
from gpt_static.files import read_json_object
from gpt_static.interchange.files.pickle_file import read_pickle
from gpt_static.interchange.files.safetensors_file import read_safetensors
from gpt_static.interchange.files.stored import Stored

INDEX = ".index.json"
_USUAL = ("model.safetensors", f"model.safetensors{INDEX}", "model_state.pdparams", f"model_state.pdparams{INDEX}")
_LEGACY = ("static_vars.pdparams", "static_vars")
_OTHER = ("*.pdparams", "*.safetensors", "*.bin", "*.pt", "*.pth", "*.h5", "*.msgpack", f"*{INDEX}", "static_vars*")


def find_weights(folder: Path) -> Path | None:
    """None only if nothing in the folder looks like weights."""
    for name in (*_USUAL, *_LEGACY):
        if (folder / name).exists():
            return folder / name
    for pattern in _OTHER:
        for path in sorted(folder.glob(pattern)):
            if path.suffix == ".bin" and path.with_suffix(".idx").exists():
                continue  # Token files.
            raise InputError(
                f"{path} holds weights under a name or in a format that gpt-static does not read by itself. "
                "If it is a whole model as .pdparams or .safetensors, name the file; for random weights, "
                "copy config.json to an empty folder."
            )
    return None


def read_index(path: Path) -> dict[str, str]:
    """From each tensor's name to its file's."""
    files = read_json_object(path).get("weight_map")
    if not isinstance(files, dict):
        raise InputError(f"{path} has no weight_map, so it is not an index of weights.")
    for name, file in files.items():
        # By name and not by target, because the hub's cache links each file to a store outside the folder.
        if not isinstance(file, str) or not file.isprintable() or Path(file).name != file or file in ("", ".."):
            raise InputError(f"{path} puts {name} in {file!r}, which is outside its folder.")
    return files


def read_weights(path: Path) -> dict[str, Stored]:
    if not path.name.endswith(INDEX):
        return _read_file(path)
    files = read_index(path)
    tensors = {}
    for file in sorted(set(files.values())):
        for name, tensor in _read_file(path.with_name(file)).items():
            if files.get(name) != file:
                raise InputError(f"{file} holds {name}, which {path} does not list there.")
            tensors[name] = tensor
    for name in sorted(files.keys() - tensors.keys()):
        raise InputError(f"{path} lists {name} in {files[name]}, which lacks it.")
    return tensors


def _read_file(path: Path) -> dict[str, Stored]:
    if path.suffix not in (".safetensors", ".pdparams"):
        raise InputError(f"{path} is not a .safetensors or .pdparams file, nor an index of them.")
    return read_safetensors(path) if path.suffix == ".safetensors" else read_pickle(path)
