#!/usr/bin/env bash
# Sets up a fresh clone and runs the demo. Arguments go to `gpt-static demo`.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/gpt-static" demo "$@"
