#!/bin/bash
# Train under SLURM until the run is done, through preemptions and wall-time limits.
# Resources go before the script's name, and the flags of `nexa pretrain` after it:
#
#   sbatch --nodes 2 --gpus-per-node 4 --cpus-per-gpu 8 --time 4:00:00 launch/pretrain.sbatch --config mini --data CORPUS
#   sbatch --nodes 2 --ntasks-per-node 1 --cpus-per-task 16 launch/pretrain.sbatch --data CORPUS
#
# NEXA_PYTHON names the interpreter; NEXA_MAX_RESTARTS (default 2) bounds the retries after a failure.
#
#SBATCH --job-name=nexa
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

python=${NEXA_PYTHON:-python}
if [[ -z ${NEXA_PYTHON:-} && -x .venv/bin/python ]]; then python=$PWD/.venv/bin/python; fi
export PYTHONUNBUFFERED=1 # srun's own --unbuffered poses as a terminal, which fills the log with progress bars

resources=()
if [[ ${SLURM_GPUS_ON_NODE:-0} -gt 0 && ${SLURM_NTASKS:-0} -le $SLURM_JOB_NUM_NODES ]]; then
  resources+=(--ntasks=$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) --ntasks-per-node="$SLURM_GPUS_ON_NODE")
fi
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then resources+=(--cpus-per-task="$SLURM_CPUS_PER_TASK"); fi

# A signal sent to this shell alone, as by `scancel --batch`, goes on to the ranks.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

for ((attempt = 0; attempt <= ${NEXA_MAX_RESTARTS:-2}; attempt++)); do
  srun --wait=60 "${resources[@]}" "$python" -m nexa_ds pretrain "$@" &
  step=$!
  while kill -0 "$step" 2>/dev/null; do wait "$step"; done # a trapped signal ends a wait early
  wait "$step"
  status=$?
  case $status in
    0 | 2) exit "$status" ;; # done, or bad input that no retry mends
    75)
      echo "nexa: saved; requeueing job $SLURM_JOB_ID"
      scontrol requeue "$SLURM_JOB_ID"
      exit 75
      ;;
  esac
  echo "nexa: attempt $((attempt + 1)) failed with status $status" >&2
done
exit "$status"
