"""Tokenizers: finding, training, storing and exporting them."""

from pkgutil import extend_path

__path__ = extend_path(__path__, __name__)  # For the compiled modules; see gpt_static/__init__.py.
