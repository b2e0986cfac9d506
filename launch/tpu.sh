#!/usr/bin/env bash
# Copies this clone's last commit to every worker of a Cloud TPU, installs it, and runs a config:
#
#   launch/tpu.sh NAME ZONE --config pmnist_icl --config.seeds=64 --workdir /mnt/shared/a
#
# After a pre-emption, create the TPU anew and repeat the command. The workdir must outlive the
# TPU and be mounted on all workers, since any of them can be the one that writes.
set -euo pipefail

if [ "$#" -lt 3 ]; then
  echo "Usage: $0 NAME ZONE --config CONFIG --workdir FOLDER [more arguments of bcl-jax run]" >&2
  exit 2
fi
name=$1
workers=(--zone="$2" --worker=all)
shift 2

archive=$(mktemp)
trap 'rm "$archive"' EXIT
git -C "$(dirname "$0")/.." archive HEAD >"$archive"
gcloud compute tpus tpu-vm scp "$archive" "$name:bcl_jax.tar" "${workers[@]}"
gcloud compute tpus tpu-vm ssh "$name" "${workers[@]}" --command="
  mkdir -p bcl_jax && cd bcl_jax && tar xf ../bcl_jax.tar &&
  $(printf %q "${TPU_PYTHON:-python3}") -m venv .venv && .venv/bin/pip install -q -e '.[tpu]' &&
  .venv/bin/bcl-jax run --distributed tpu $(printf '%q ' "$@")"
