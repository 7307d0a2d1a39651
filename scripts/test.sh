#!/usr/bin/env bash
# Sets up a fresh clone and runs the tests. Arguments go to pytest; `-m "not slow"` is the quick subset.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test
PATH=$PWD/.venv/bin:$PATH exec pytest "$@"
