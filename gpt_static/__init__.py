"""Pretrain GPT models as PaddlePaddle static graphs.

The names in `__all__` are the public Python interface. Everything in the subpackages is private.
"""

from pkgutil import extend_path

# Importing a subpackage binds its name here, once. This one goes first, so that the function keeps the name.
import gpt_static.prepare  # noqa: F401
from gpt_static.api import convert_checkpoint, load, prepare, pretrain
from gpt_static.errors import InputError, RunError

# A script in the checkout imports these sources, whose compiled modules a plain `pip install .` puts elsewhere.
__path__ = extend_path(__path__, __name__)

__all__ = ["InputError", "RunError", "convert_checkpoint", "load", "prepare", "pretrain"]
