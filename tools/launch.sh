#!/usr/bin/env bash
# Usage: launch.sh SCRIPT PROCESSES [ARGUMENTS...]. Reads mmdet's NNODES, NODE_RANK, MASTER_ADDR and PORT.
set -eu
tools=$(dirname "$0") script=$1 processes=$2
shift 2
PYTHONPATH="$tools/..${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node_rank="${NODE_RANK:-0}" --nproc_per_node="$processes" \
    --master_addr="${MASTER_ADDR:-127.0.0.1}" --master_port="${PORT:-29500}" \
    "$tools/$script" "$@" --launcher pytorch
