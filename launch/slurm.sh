#!/bin/bash
# One task on each node. The arguments go to the trainer as they are:
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=24:00:00 launch/slurm.sh --config=d2048_L21_16gpu --workdir=/shared/run
#
# Five minutes before the time limit, and on a pre-emption, the run saves and the job goes back into the queue. So it
# does after a failure or the loss of a node. To go on with the nodes that are left, give sbatch a range such as
# --nodes=2-4, and the trainer --min_processes=2.
# JAXLM_PYTHON names the Python to use, and JAXLM_MAX_FAILURES how many failures without progress are tried again.
#SBATCH --job-name=jaxlm
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

GRACE_SECONDS=30  # after one task has failed, for the others to notice and say why
SAVE_SECONDS=1800 # after one has ended well, for the others to save: a spare that is signalled ends at once
LAST_SECONDS=30   # this long before the time limit, the job is requeued whatever its tasks do
SECONDS=$(date +%s) # from here on, bash counts the time as Slurm gives it
python=${JAXLM_PYTHON:-python}
failures="$SLURM_SUBMIT_DIR/.jaxlm-failures-$SLURM_JOB_ID"

# srun returns the highest status, so that an abort (134) would hide a refusal (2). So each task reports its own.
# Slurm signals every process of a task, and the shell must outlive the trainer.
# shellcheck disable=SC2016
task='trap : HUP INT TERM USR1 USR2 XCPU; "$@"; status=$?
echo "jaxlm: task $SLURM_PROCID on $SLURMD_NODENAME ended with status $status" >&2; exit $status'

job_field() {
    SLURM_TIME_FORMAT=%s squeue --noheader --states=all --jobs="$SLURM_JOB_ID" --format="$1"
}

is_near_time_limit() {
    if ((SECONDS >= ask_again)); then # the limit may have been changed
        local end
        end=$(job_field %e)
        [[ $end =~ ^[0-9]+$ ]] && last_moment=$((end - LAST_SECONDS))
        ask_again=$((last_moment < SECONDS + 60 ? last_moment : SECONDS + 60))
    fi
    ((SECONDS >= last_moment))
}

# Passes on what the tasks write to stderr, and gathers their statuses. It fails if it gives up on a frozen task.
follow_tasks() {
    local never=$((2 ** 62)) line code patience
    local give_up=$never last_moment=$never ask_again=0
    while ((SECONDS < give_up)) && ! is_near_time_limit; do
        IFS= read -r -t 1 line
        code=$?
        if ((code)); then
            printf %s "$line" >&2
            ((code > 128)) && continue
            return 0
        fi
        printf '%s\n' "$line" >&2
        if [[ $line =~ jaxlm:\ task\ [0-9]+\ on\ .*\ ended\ with\ status\ ([0-9]+)$ ]]; then
            statuses+="${BASH_REMATCH[1]} "
            patience=$((BASH_REMATCH[1] == 0 || BASH_REMATCH[1] == 75 ? SAVE_SECONDS : GRACE_SECONDS))
            give_up=$((SECONDS + patience < give_up ? SECONDS + patience : give_up))
        fi
    done
    echo "jaxlm: not waiting any longer for the tasks that are left" >&2
    return 1
}

# Counts this failure, afresh if the run has got on since the last. One step is no progress: a failing hook saves it.
may_try_again() {
    local step before
    step=$(timeout 15 "$python" -m jaxlm.cli.saved_step "$@")
    before=$(sort -n "$failures" 2>/dev/null | tail -n 1)
    ((${step:-0} > ${before:-0} + 1)) && : >"$failures"
    echo "${step:-0}" >>"$failures" && (($(wc -l <"$failures") <= ${JAXLM_MAX_FAILURES:-5}))
}

requeue() {
    for _ in 1 2 3 4 5; do
        case $(job_field %T) in
        RUNNING | "") scontrol requeue "$SLURM_JOB_ID" && return ;;
        *) return ;; # a requeue would bring a cancelled job back
        esac
        sleep 2
    done
}

# Slurm itself is ending the job: it requeues one that was pre-empted or lost a node, and a cancelled one must stay so.
ended_by_slurm=
trap 'ended_by_slurm=1' TERM

# With --kill-on-bad-exit, the first task to exit would have the others killed while they save. So would --wait.
# Given to sbatch, --ntasks-per-node would get the job the fewest nodes of its range.
tasks=${SLURM_NTASKS_PER_NODE:-1}
statuses=" "
exec 3>&1
exec 4< <(exec srun --ntasks-per-node="$tasks" --cpus-per-task=$((SLURM_CPUS_ON_NODE / tasks)) \
    --kill-on-bad-exit=0 --wait=0 bash -c "$task" task "$python" -m jaxlm.main "$@" 2>&1 >&3)
srun=$!
status=1
follow_tasks <&4 && wait "$srun" && status=0
for known in 75 2; do
    [[ $statuses == *" $known "* ]] && status=$known
done

if [ -n "$ended_by_slurm" ]; then
    :
elif [ "$status" = 75 ] || { [ "$status" = 1 ] && may_try_again "$@"; }; then
    requeue
else
    [ "$status" = 1 ] && echo "jaxlm: giving up, after more failures without progress than JAXLM_MAX_FAILURES" >&2
    rm -f "$failures"
fi
exit "$status"
