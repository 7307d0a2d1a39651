"""Pretrain GPT models as PaddlePaddle static graphs.

The names in `__all__` are the public Python interface. Everything in the subpackages is private.
"""

from gpt_static.api import convert_checkpoint, load, prepare, pretrain
from gpt_static.errors import InputError, RunError

__all__ = ["InputError", "RunError", "convert_checkpoint", "load", "prepare", "pretrain"]
