# Requeues the job and leaves with this status, unless it has gone wrong too often.
sennit_retry() {
  echo "status $1 at $(date)" >>"$sennit_job/failures" || exit "$1"
  if (($(wc -l <"$sennit_job/failures") > sennit_restarts)); then
    echo "sennit: giving up after $sennit_restarts restarts; the last status was $1" >&2
    exit "$1"
  fi
  sennit_requeue "$1"
}

sennit_requeue() {
  echo "sennit: requeueing after status $1" >&2
  scontrol requeue "$SLURM_JOB_ID"
  exit "$1"
}

# A rank's share of the node that has the fewest CPUs. Slurm lists them as in 64(x2),48.
cpus_per_rank() {
  local fewest most
  fewest=$(tr , '\n' <<<"${SLURM_JOB_CPUS_PER_NODE:-1}" | cut -d'(' -f1 | sort -n | head -n 1)
  most=$(tr , '\n' <<<"${SLURM_TASKS_PER_NODE:-1}" | cut -d'(' -f1 | sort -n | tail -n 1)
  echo $((fewest > most ? fewest / most : 1))
}

last_step() { tail -n 1 "$sennit_run/metrics.jsonl" 2>/dev/null || true; }

# Either of these may fail on one node alone, as when it has lost a file system.
cd "$sennit_work" || sennit_retry 1
export HF_HUB_OFFLINE=1 SENNIT_REQUEUES=1
if [[ -e $sennit_job/setup.sh ]] && ! source "$sennit_job/setup.sh"; then
  echo "sennit: the set-up script failed" >&2
  sennit_retry 1
fi

# srun does not inherit the CPUs in every version of Slurm, and takes only one way to give them.
cpus=(--cpus-per-task="${SLURM_CPUS_PER_TASK:-$(cpus_per_rank)}")
if [[ -n ${SLURM_CPUS_PER_GPU:-} ]]; then cpus=(); fi
before=$(last_step)
status=0
# Ranks leave with status 75 one by one, and must not be killed for it. They need the set-up
# script's environment, even if sbatch was given --export=NONE.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=0 --wait=60 --export=ALL "${cpus[@]}" \
  "$sennit_python" -P -m sennit train "$sennit_job/config.yaml" || status=$?

if ((status == 0 || status == 2)); then exit $status; fi  # finished, or refused
# An island may have spent its whole time waiting for the others.
if [[ $status == 75 && ($(last_step) != "$before" || -n ${sennit_island:-}) ]]; then
  rm -f "$sennit_job/failures"
  sennit_requeue $status
fi
sennit_retry $status
