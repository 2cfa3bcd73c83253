#!/usr/bin/env bash
# Usage: torchrun.sh PROCESSES SCRIPT [arguments]. Shared by dist_train.sh and dist_test.sh.
# For several nodes, set NNODES, NODE_RANK, MASTER_ADDR and PORT (or MASTER_PORT) on each.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
processes=$1 script=$2
shift 2

# Use the environment of `make install`, unless $PYTHON or $VIRTUAL_ENV is set.
if [ -z "${PYTHON:-}${VIRTUAL_ENV:-}" ] && [ -x "$root/.venv/bin/python" ]; then
  PYTHON="$root/.venv/bin/python"
fi

port="${PORT:-${MASTER_PORT:-}}"
if [ "${NNODES:-1}" = 1 ] && [ -z "$port" ]; then
  # A free port, so that several runs can share a machine.
  rendezvous=(--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1)
else
  rendezvous=(--node-rank="${NODE_RANK:-0}" --master-addr="${MASTER_ADDR:-127.0.0.1}"
    --master-port="${port:-29500}")
fi

export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python3}" -m mmsmile.engine.launch --nnodes="${NNODES:-1}" \
  --nproc-per-node="$processes" "${rendezvous[@]}" -- "$script" "$@"
