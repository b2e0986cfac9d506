#!/usr/bin/env bash
# Runs a config on Slurm, and queues it again until it is done:
#
#   sbatch --nodes=2 launch/slurm.sh --config pmnist_icl --config.seeds=64 --workdir /scratch/a
#
# Submit it from the environment that has bcl-jax. Options given to sbatch replace those below.
# Slurm refuses --mem-per-cpu or --mem-per-gpu beside --mem, so remove that line to use them.
#SBATCH --job-name=bcl-jax
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# JAX gives a task one GPU, however many its node has. This shares them all out.
task() {
  local gpus=${SLURM_GPUS_ON_NODE:-0} layout=$SLURM_STEP_TASKS_PER_NODE
  local tasks=${layout%%[(,]*} # "4(x2)" is four on each of two nodes, and "4,3" is uneven.
  if [ "$gpus" -gt 0 ] && [ -z "${JAX_LOCAL_DEVICE_IDS:-}" ]; then
    if [[ $layout == *,* ]] || ((gpus % tasks)); then
      echo "Cannot share $gpus GPUs a node evenly among $layout tasks a node." \
        "Set --ntasks-per-node to a divisor of $gpus." >&2
      exit 2
    fi
    local share=$((gpus / tasks)) ids
    ids=$(seq -s, $((SLURM_LOCALID * share)) $(((SLURM_LOCALID + 1) * share - 1)))
    export JAX_LOCAL_DEVICE_IDS=$ids
  fi
  exec bcl-jax run --distributed slurm "$@"
}

# Pre-emption and scancel signal this script too, and the job would end before its checkpoint is
# written. Slurm itself requeues after the one, and nothing should after the other.
ended=false
trap 'ended=true' TERM

# In Slurm 22.05 and 23.02, srun does not inherit the job's --cpus-per-task.
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi

# --kill-on-bad-exit: a cluster may kill all tasks at the first exit 75, which hides that code.
# --wait: after a crash, the other tasks would then wait for the dead one until the time limit.
# --gpu-bind: the numbers above hold only if each task sees all of its node's GPUs.
srun --kill-on-bad-exit=0 --wait=300 --gpu-bind=none \
  bash -c "$(declare -f task); task \"\$@\"" bcl-jax "$@"
status=$?
if [ "$status" -eq 75 ] && ! "$ended"; then
  job=$SLURM_JOB_ID
  # One element of an array has the array's own ID, which names all of them.
  if [ -n "${SLURM_ARRAY_JOB_ID:-}" ]; then job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID; fi
  scontrol requeue "$job"
fi
exit "$status"
