#!/bin/bash
# `jaxlm sweep` as a Slurm array, with one member for each task. The arguments go to the command as they are:
#
#   sbatch --array=0-2 --gpus=8 --time=4:00:00 launch/sweep.sh --config=d1152_L12 --workdir=/shared/rates \
#       --over=optimizer.lr=1e-4,3e-4,1e-3
#
# The array counts the grid's members from 0, and the last task to end writes the report. Five minutes before its time
# limit, and on a pre-emption, a task saves and goes back into the queue. So it does after a failure, but not once its
# member has diverged.
# JAXLM_PYTHON names the Python to use, and JAXLM_MAX_FAILURES how many failures of one task are tried again.
#SBATCH --job-name=jaxlm-sweep
#SBATCH --nodes=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if [[ -z ${SLURM_ARRAY_TASK_ID:-} ]]; then
    echo "jaxlm: give sbatch an array with a task for each member: --array=0-7 for a grid of 8" >&2
    exit 2
fi
task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # the last task's SLURM_JOB_ID stands for the whole array
failures="${SLURM_SUBMIT_DIR:-.}/.jaxlm-failures-$task"

requeue() {
    for _ in 1 2 3 4 5; do
        case $(squeue --noheader --states=all --jobs="$task" --format=%T) in
        RUNNING | "") scontrol requeue "$task" && return ;;
        *) return ;; # Slurm itself requeues a task that it pre-empts, and a cancelled one must stay so
        esac
        sleep 2
    done
}

may_try_again() {
    echo "$status" >>"$failures" && (($(wc -l <"$failures") <= ${JAXLM_MAX_FAILURES:-5}))
}

trap 'kill $(jobs -p) 2>/dev/null' TERM USR1
"${JAXLM_PYTHON:-python}" -m jaxlm sweep --member="$SLURM_ARRAY_TASK_ID" "$@" &
until wait $!; status=$?; ! kill -0 $! 2>/dev/null; do :; done # a trap ends a wait early

if ((status == 75)) || { ((status != 0 && status != 2)) && may_try_again; }; then # 2, bad input, is final
    requeue
else
    ((status != 0 && status != 2)) && echo "jaxlm: giving up, after more failures than JAXLM_MAX_FAILURES" >&2
    rm -f "$failures"
fi
exit "$status"
