# Sourced by the launch recipes. Each takes DATA OUTPUT_DIR, then any training flags, which win over its own.
set -euo pipefail
data=${1:?Usage: $0 DATA OUTPUT_DIR [training flags]}
output=${2:?Usage: $0 DATA OUTPUT_DIR [training flags]}
shift 2
script=$(dirname "$0")/../run_pretrain_static.py

# GPT-3's optimizer settings.
recipe=(
  --input_dir "$data" --output_dir "$output"
  --max_steps 300000 --warmup_rate 0.002 --weight_decay 0.1 --grad_clip 1 --adam_beta2 0.95
  --save_steps 5000 --eval_freq 1000 --logging_freq 10
)
