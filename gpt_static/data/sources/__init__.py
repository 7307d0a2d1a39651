"""Finding, unpacking and parsing the files that people keep corpora in."""
