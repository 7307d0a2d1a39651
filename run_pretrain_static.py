"""The script that `fleetrun` starts. Its arguments are those of `gpt-static train`."""

import sys

from gpt_static.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
