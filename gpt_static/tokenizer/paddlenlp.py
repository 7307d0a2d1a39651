"""The tokenizers and weights that PaddleNLP publishes by name, through the `paddlenlp` extra."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Literal

from gpt_static.errors import InputError

# Runs in a process of its own, because importing PaddleNLP starts Paddle and patches it.
_RESOLVE = """
import sys
from paddlenlp.transformers import GPTChineseTokenizer, GPTPretrainedModel
from paddlenlp.utils.download import resolve_file_path

name, kind = sys.argv[1:]
owner, key = (GPTPretrainedModel, "model_state") if kind == "weights" else (GPTChineseTokenizer, "model_file")
urls = owner.pretrained_resource_files_map[key]
if name not in urls:
    sys.exit(f"it publishes them only for {', '.join(urls)}")
print(resolve_file_path(name, [urls[name]]))
"""


def require_extra(purpose: str, *modules: str) -> None:
    if any(importlib.util.find_spec(module) is None for module in modules):
        raise InputError(f"{purpose} needs the paddlenlp extra: pip install 'gpt-static[paddlenlp]'.")


def named_resource(name: str, kind: Literal["weights", "tokenizer"]) -> Path:
    """The file in PaddleNLP's cache, which it downloads on first use."""
    require_extra(f"Getting PaddleNLP's pretrained {kind} for {name}", "paddlenlp")
    done = subprocess.run([sys.executable, "-c", _RESOLVE, name, kind], capture_output=True, text=True, check=False)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or ["it stopped without a message"])[-1]
        raise InputError(f"PaddleNLP cannot get the {kind} of {name}: {cause.rstrip('.')}. Name a local folder.")
    return Path(done.stdout.splitlines()[-1])
