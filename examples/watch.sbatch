#!/bin/bash
# Scores the exports of a run that trains with mode="export":
#     sbatch examples/watch.sbatch /shared/my-run/aptbench
# It keeps no state of its own, so after a requeue it goes on with the first unscored snapshot.
# The GPUs and memory suit a model of up to about 30B parameters: `aptbench doctor --model` gives yours.
#SBATCH --job-name=aptbench-watch
#SBATCH --nodes=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=24G
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm requeues no job at its time limit, so this one asks for that two minutes before.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1
trap wait TERM  # so that watch can send its last rows to the trackers
aptbench watch "$@" &
wait $!
