#!/usr/bin/env bash
# A Qwen3-MoE of 7B parameters, of which a token meets 1.4B, with its 64 experts a layer spread over 8 GPUs.
source "$(dirname "$0")/common.sh"

fleetrun --nproc_per_node 8 "$script" "${recipe[@]}" \
  --model_name_or_path "$(dirname "$0")/qwen3_moe_7b" --sharding_degree 8 --ep_degree 8 --use_amp --amp_level O2 \
  --max_seq_len 4096 --micro_batch_size 1 --global_batch_size 512 --max_lr 4e-4 --min_lr 4e-5 "$@"
