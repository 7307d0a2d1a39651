"""`gpt-static prepare`, under the name that PaddleNLP's recipes use."""

import sys

from gpt_static.cli.main import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
