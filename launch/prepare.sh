#!/bin/bash
# `jaxlm prepare` as a Slurm array. First comes the number of shares, and the rest goes to the command as it is:
#
#   sbatch --array=0-63 --cpus-per-task=32 --time=4:00:00 launch/prepare.sh 64 s3://bucket/raw --tokenizer=... --out=...
#
# The number is not taken from the array, so that `--array=5,17` with the same arguments does those two of the 64 again.
# A task that is killed, fails or nears its time limit goes back into the queue, and keeps its finished shards.
# JAXLM_PYTHON names the Python to use, and JAXLM_MAX_RESTARTS how often that may happen to one task.
#SBATCH --job-name=jaxlm-prepare
#SBATCH --signal=B:USR1@60
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if [[ ! ${1:-} =~ ^[1-9][0-9]*$ || -z ${SLURM_ARRAY_TASK_ID:-} ]]; then
    echo "jaxlm: give sbatch an array, and this script the number of shares: --array=0-7 prepare.sh 8 INPUT ..." >&2
    exit 2
fi
share=$SLURM_ARRAY_TASK_ID/$1
shift
task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # the last task's SLURM_JOB_ID stands for the whole array

requeue() {
    for _ in 1 2 3 4 5; do
        case $(squeue --noheader --states=all --jobs="$task" --format=%T) in
        RUNNING | "") scontrol requeue "$task" && return ;;
        *) return ;; # Slurm itself requeues a task that it pre-empts, and a cancelled one must stay so
        esac
        sleep 2
    done
}

# Where Slurm does not bind a task to its cores, it would otherwise take all the node's.
export RAYON_NUM_THREADS=${RAYON_NUM_THREADS:-1}
trap 'kill $(jobs -p) 2>/dev/null' TERM USR1
"${JAXLM_PYTHON:-python}" -m jaxlm prepare --shard="$share" --workers="$SLURM_CPUS_ON_NODE" "$@" &
until wait $!; status=$?; ! kill -0 $! 2>/dev/null; do :; done # a trap ends a wait early

if ((status != 0 && status != 2)); then # 2, bad input, is final
    if ((${SLURM_RESTART_COUNT:-0} < ${JAXLM_MAX_RESTARTS:-10})); then
        requeue
    else
        echo "jaxlm: giving up on share $share, after JAXLM_MAX_RESTARTS restarts" >&2
    fi
fi
exit "$status"
