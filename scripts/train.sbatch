#!/bin/bash
# Trains under Slurm until the end, across time limits, preemptions and dead ranks. It takes the arguments of `train`:
#
#     sbatch --nodes=4 --cpus-per-task=32 --time=4:00:00 scripts/train.sbatch model.onnx --data train.npz --checkpoint-every 1000
#
# CHECKPOINT names the folder of checkpoints, and SLURM_MPI_TYPE the plugin that starts MPI.
#SBATCH --signal=USR1@120 --requeue --open-mode=append

checkpoint=${CHECKPOINT:-run}
export SLURM_MPI_TYPE=${SLURM_MPI_TYPE:-pmix}
checkpoints() { ls "$checkpoint"/step-*.safetensors 2> /dev/null; }

before=$(checkpoints)
srun --kill-on-bad-exit --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" polyreme train "$@" --checkpoint "$checkpoint" --resume
status=$?

# A run that got further goes on. One that got nowhere would fail again, unless it was killed, so that gets three tries.
has_progressed() { [ "$(checkpoints)" != "$before" ]; }
was_killed() { [ "$status" -gt 128 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 3 ]; }
if [ "$status" -ne 0 ] && { has_progressed || was_killed; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
