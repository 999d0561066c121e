cd "$sennit_work" || exit 2
export HF_HUB_OFFLINE=1
# srun does not inherit this from sbatch in every version of Slurm.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi
if [[ -e $sennit_job/setup.sh ]] && ! source "$sennit_job/setup.sh"; then
  echo "sennit: the set-up script failed" >&2
  exit 2
fi

last_step() { tail -n 1 "$sennit_run/metrics.jsonl" 2>/dev/null || true; }
before=$(last_step)
status=0
# Ranks leave with status 75 one by one, and must not be killed for it.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=0 --wait=60 \
  "$sennit_python" -P -m sennit train "$sennit_job/config.yaml" || status=$?

if ((status == 0 || status == 2)); then exit $status; fi  # finished, or refused
if [[ $status == 75 && $(last_step) != "$before" ]]; then
  rm -f "$sennit_job/failures"
else
  echo "status $status at $(date)" >>"$sennit_job/failures" || exit $status
  if (($(wc -l <"$sennit_job/failures") > sennit_restarts)); then
    echo "sennit: giving up after $sennit_restarts restarts; the last status was $status" >&2
    exit $status
  fi
fi
echo "sennit: requeueing after status $status" >&2
scontrol requeue "$SLURM_JOB_ID"
exit $status
