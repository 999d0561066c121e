#!/bin/bash
# tests/slurm.sh FOLDER COMMAND...: runs the command beside a Slurm cluster of one node.
# The cluster keeps its files in FOLDER. It has network and process namespaces of its own, so it can
# reach nothing, and nothing of it outlives the command. Status 77: it cannot run here.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

cannot() {
  echo "$1" >&2
  exit 77
}

if (($$ != 1)); then
  for program in slurmctld slurmd srun munged ip unshare; do
    command -v $program >/dev/null ||
      cannot "no $program; Debian has it in slurmctld, slurmd, slurm-client, munge or iproute2"
  done
  ((EUID == 0)) || cannot "Slurm's daemons need root"
  isolated=(unshare --net --uts --pid --mount-proc --kill-child)
  "${isolated[@]}" true || cannot "this machine does not allow new namespaces"
  exec "${isolated[@]}" bash "$0" "$@"
fi

folder=$(realpath "$1")
shift
hostname node
ip link set lo up
# Slurm looks up addresses in a way that finds none if 127.0.0.1 is the only one.
ip address add 127.0.1.1/8 dev lo

export SLURM_CONF=$folder/slurm.conf
mkdir -p "$folder/controller" "$folder/node"
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmUser=root
SlurmctldHost=node(127.0.0.1)
NodeName=node NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=node Default=YES
StateSaveLocation=$folder/controller
SlurmctldPidFile=$folder/controller/pid
SlurmdSpoolDir=$folder/node
SlurmdPidFile=$folder/node/pid
TmpFS=$folder
# The node has more slots than the machine has cores, and no control groups.
SlurmdParameters=config_overrides
SelectType=select/cons_tres
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
# A requeued job waits until its credential has expired, and then for the scheduler.
AuthInfo=socket=$folder/socket,cred_expire=5
SchedulerParameters=sched_interval=1,batch_sched_delay=0
END

install -m 600 <(head -c 128 /dev/urandom) "$folder/key"
munged --force --origin=127.0.0.1 --key-file="$folder/key" --socket="$folder/socket" --pid-file="$folder/munge.pid" \
  --seed-file="$folder/munge.seed" --log-file="$folder/munge.log"
slurmctld -D &>"$folder/controller.log" &
slurmd -D &>"$folder/node.log" &
until [[ $(sinfo --noheader --format=%T 2>/dev/null) == idle ]]; do
  if ((SECONDS > 120)); then
    tail "$folder"/*.log >&2
    exit 1
  fi
  sleep 0.2
done
"$@"
