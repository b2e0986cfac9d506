#!/usr/bin/env bash
# Copies this clone's last commit to every worker of a Cloud TPU, installs it, and runs a config:
#
#   launch/tpu.sh NAME ZONE --config pmnist_icl --config.seeds=64 --workdir gs://bucket/a
#
# The workdir must outlive the TPU, so use a bucket that the TPU's service account can write to.
# After a pre-emption, create the TPU anew and repeat the command. TPU_PYTHON may name a Python on
# the workers, 3.11 or later. Without it, uv fetches one. TPU_EXTRAS may list the extras that are
# installed beside tpu and gcs: by default "tables,pretrained", and none if it is empty.
#
# The run outlives a lost connection and Ctrl-C. Repeat the command to follow it again, or stop it
# at a checkpoint with:
#
#   gcloud compute tpus tpu-vm ssh NAME --zone=ZONE --worker=all \
#     --command='kill $(cat bcl_jax_runs/latest/pid)'
set -euo pipefail

# The three functions run on the workers. Each run has a folder there, bcl_jax_runs/ID.
make_environment() {
  local python=$1
  rm -rf .venv
  if [ -n "$python" ]; then
    "$python" -m venv .venv
  else # The image's own Python is too old for the package.
    python3 -m pip install -q --upgrade --target .uv uv
    .uv/bin/uv venv -q --seed --python 3.11 .venv
  fi
  echo "from $python" >.venv/origin
}

install_and_run() {
  local run=$1 python=$2 extras=$3
  shift 3
  echo "$BASHPID" >"$run/pid"
  mkdir -p bcl_jax
  cd bcl_jax
  tar xf "$run/code.tar"
  rm "$run/code.tar"
  grep -qsxF "from $python" .venv/origin || make_environment "$python"
  # PyTorch's CPU build, since its usual one brings gigabytes of CUDA.
  .venv/bin/pip install -q --extra-index-url https://download.pytorch.org/whl/cpu \
    -e ".[tpu,gcs${extras:+,$extras}]"
  PYTHONUNBUFFERED=1 exec .venv/bin/bcl-jax run --distributed tpu "$@"
}

start_or_follow() {
  local runs=$PWD/bcl_jax_runs archive=bcl_jax-$1.tar
  local run=$runs/$1 python=$2 extras=$3
  shift 3
  mkdir -p "$runs"
  exec 8>"$runs/lock" # Two commands at once must not both find the worker idle.
  flock 8
  if [ -e "$run" ]; then
    : # gcloud has reconnected. Even if the run has ended meanwhile, it must not start again.
  elif [ ! -e "$runs/latest" ] || flock -ns "$runs/latest/log" true; then
    mkdir "$run"
    mv "$archive" "$run/code.tar"
    printf '%q ' "$@" >"$run/arguments"
    ln -sfn "$run" "$runs/latest"
    # The run inherits this lock, so the log is locked for just as long as the run lives.
    exec 9>"$run/log"
    flock 9
    setsid -f bash -c "$(declare -f make_environment install_and_run)"'
      (set -e; install_and_run "$@"); echo "$?" >"$1/status"' \
      bcl-jax "$run" "$python" "$extras" "$@" </dev/null >>"$run/log" 2>&1 8>&-
  else
    rm -f "$archive"
    if [ "$(printf '%q ' "$@")" != "$(cat "$runs/latest/arguments")" ]; then
      echo "This TPU is busy with another run: $(cat "$runs/latest/arguments")" >&2
      echo "Wait for it, or stop it as the top of launch/tpu.sh says." >&2
      exit 2
    fi
    echo "Following the run in progress, which keeps the code it started with." >&2
    ln -s "$(readlink "$runs/latest")" "$run"
  fi
  exec 8>&- 9>&-

  flock -s "$run/log" true >/dev/null 2>&1 &
  tail -n +1 -f -s 0.1 --pid="$!" "$run/log"
  if [ ! -s "$run/status" ]; then
    echo "The run was killed. Repeat the command to resume it." >&2
    exit 1
  fi
  exit "$(cat "$run/status")"
}

if [ "$#" -lt 3 ]; then
  echo "Usage: $0 NAME ZONE --config CONFIG --workdir WORKDIR [more arguments of bcl-jax run]" >&2
  exit 2
fi
name=$1
workers=(--zone="$2" --worker=all)
shift 2

# gcloud sends the command again when a connection drops. The ID tells that from a new command.
id=$(date -u +%Y%m%d-%H%M%S)-$$
archive=$(mktemp)
trap 'rm "$archive"' EXIT
git -C "$(dirname "$0")/.." archive HEAD >"$archive"
gcloud compute tpus tpu-vm scp "$archive" "$name:bcl_jax-$id.tar" "${workers[@]}"
# Without the flag, ssh can wait for hours on a connection that died silently.
gcloud compute tpus tpu-vm ssh "$name" "${workers[@]}" --ssh-flag=-oServerAliveInterval=30 \
  --command="set -e
$(declare -f make_environment install_and_run start_or_follow)
start_or_follow $(printf '%q ' "$id" "${TPU_PYTHON:-}" "${TPU_EXTRAS-tables,pretrained}" "$@")"
