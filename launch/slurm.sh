#!/bin/bash
# One task on each node. The arguments go to the trainer as they are:
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=24:00:00 launch/slurm.sh --config=d2048_L21_16gpu --workdir=/shared/run
#
# Five minutes before the time limit, and on a pre-emption, the run saves and the job goes back into the queue.
# JAXLM_PYTHON names the Python to use, and JAXLM_MAX_FAILURES how many failures in all are tried again.
#SBATCH --job-name=jaxlm
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# Slurm itself is ending the job: it requeues a pre-empted one, and a cancelled one must stay so.
ended_by_slurm=
trap 'ended_by_slurm=1' TERM

srun --cpus-per-task="$SLURM_CPUS_ON_NODE" "${JAXLM_PYTHON:-python}" -m jaxlm.main "$@"
status=$?

failures="$SLURM_SUBMIT_DIR/.jaxlm-failures-$SLURM_JOB_ID"
if [ -n "$ended_by_slurm" ]; then
    exit "$status"
elif [ "$status" = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
elif [ "$status" != 0 ] && [ "$status" != 2 ] && echo "$status" >>"$failures" &&
    [ "$(wc -l <"$failures")" -le "${JAXLM_MAX_FAILURES:-5}" ]; then
    scontrol requeue "$SLURM_JOB_ID"
else
    rm -f "$failures"
fi
exit "$status"
