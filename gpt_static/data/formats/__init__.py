"""One file for each format of token files."""
