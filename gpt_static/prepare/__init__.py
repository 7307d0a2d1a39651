"""From the files that people keep corpora in to token files."""
