#!/usr/bin/env bash
# nanoGPT's CPU recipe, on any one text file. Usage: tiny_shakespeare.sh TEXT [OUTPUT_DIR] [training flags]
set -euo pipefail
text=${1:?Usage: $0 TEXT [OUTPUT_DIR] [training flags]}
output=${2:-output/tiny_shakespeare}
shift $(($# < 2 ? $# : 2))

[ -e "$output/data/text_idx.npz" ] ||
  gpt-static prepare --input_path "$text" --output_prefix "$output/data/text" --model_name bytes

# 200 validation batches cover the whole validation part of Tiny Shakespeare.
gpt-static train \
  --model_name_or_path "$(dirname "$0")/tiny_shakespeare" \
  --input_dir "$output/data/text" --output_dir "$output" --split 90,10,0 \
  --max_seq_len 64 --micro_batch_size 12 --max_steps 2000 \
  --max_lr 1e-3 --min_lr 1e-4 --warmup_steps 100 --adam_beta2 0.99 --weight_decay 0.1 --grad_clip 1 \
  --hidden_dropout_prob 0 --attention_probs_dropout_prob 0 \
  --logging_freq 50 --eval_freq 500 --eval_iters 200 "$@"
