#!/usr/bin/env bash
# Runs a config on Slurm with one process per GPU, and queues it again until it is done:
#
#   sbatch --nodes=2 launch/slurm.sh --config pmnist_icl --config.seeds=64 --workdir /scratch/a
#
# Submit it from the environment that has bcl-jax. Options given to sbatch replace those below.
#SBATCH --job-name=bcl-jax
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Pre-emption and scancel signal this script too, and the job would end before its checkpoint is
# written. Slurm itself requeues after the one, and nothing should after the other.
ended=false
trap 'ended=true' TERM

srun bcl-jax run --distributed slurm "$@"
status=$?
if [ "$status" -eq 75 ] && ! "$ended"; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
