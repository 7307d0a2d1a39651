#!/usr/bin/env bash
# GPT-2 (124M) on one GPU, or on the CPU if there is none.
source "$(dirname "$0")/common.sh"

python "$script" "${recipe[@]}" \
  --model_name_or_path gpt2-en --micro_batch_size 4 --global_batch_size 512 --max_lr 6e-4 --min_lr 6e-5 "$@"
