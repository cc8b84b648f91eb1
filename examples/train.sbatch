#!/bin/bash
# Train on several machines, and resume after preemption or the time limit. The arguments go to `vmffl train`:
#   sbatch examples/train.sbatch --config msceleb --output /shared/runs/mine data.root=/shared/msceleb
#SBATCH --job-name=vmffl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

# Two minutes before the time limit, the job puts itself back in the queue. Slurm then sends SIGTERM to
# every task, as it does on preemption, and vmffl writes a checkpoint.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# One task runs on each GPU. --resume starts a new run, or continues the one in the output folder.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit vmffl train --resume "$@" &

# The shell runs a trap only while it waits for a background command, and the trap ends that wait.
step=$!
wait $step || wait $step
