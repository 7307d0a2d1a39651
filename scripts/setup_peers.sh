#!/usr/bin/env bash
# Makes .venv-NAME from each tests/peers/NAME.txt. The tests that compare with other toolkits run them there, and skip
# where these environments are missing. Usage: setup_peers.sh [NAME...]
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- $(basename -s .txt tests/peers/*.txt)
for name; do
  [ ".venv-$name/installed" -nt "tests/peers/$name.txt" ] && continue
  "${PYTHON:-python3}" -m venv ".venv-$name"
  ".venv-$name/bin/pip" install --quiet --no-compile --requirement "tests/peers/$name.txt"
  touch ".venv-$name/installed"
done
