#!/usr/bin/env bash
# Test and benchmark the package on a GPU, without a network. See docs/gpu.md, or pass --help.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-python}" "$root/tools/benchmarks/gpu.py" "$@"
