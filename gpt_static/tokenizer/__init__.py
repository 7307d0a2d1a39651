"""Tokenizers: finding, training, storing and exporting them."""
