"""`gpt-static convert`, as a script."""

import sys

from gpt_static.cli.main import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
