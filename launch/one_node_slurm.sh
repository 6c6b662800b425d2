#!/bin/bash
# A Slurm on this one machine, on loopback, to try slurm.sh on. It needs root, and Debian's slurm-wlm and munge.
#
#   launch/one_node_slurm.sh /tmp/slurm 16817 &
#   export SLURM_CONF=/tmp/slurm/slurm.conf
#
# It keeps everything in that folder, uses that port and one more for each node, and runs until it is ended.
# A third argument asks for that many nodes, 127.0.0.1 and up: one slurmd for each, which Debian's build allows.
# A job in the partition `urgent` pre-empts the others.
set -eu
mkdir -p "$1/state" "$1/spool"
folder=$(realpath "$1") port=${2:-16817} nodes=${3:-1}
export SLURM_CONF="$folder/slurm.conf"
cat >"$SLURM_CONF" <<END
ClusterName=local
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$folder/munge.socket,cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool/%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
ReturnToService=1
$(for i in $(seq "$nodes"); do echo "NodeName=127.0.0.$i NodeAddr=127.0.0.1 Port=$((port + i)) CPUs=2 RealMemory=1000"; done)
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
END
(umask 077 && head -c 128 /dev/urandom >"$folder/munge.key")

trap 'kill $(jobs -p); wait' EXIT
munged --foreground --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
    --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed" &
until [ -S "$folder/munge.socket" ]; do sleep 0.1; done
slurmctld -D -c &
for i in $(seq "$nodes"); do slurmd -D -N "127.0.0.$i" & done
wait -n
