#!/bin/bash
# Train under SLURM until the run is done, through preemptions and wall-time limits.
# Resources go before the script's name, and the flags of `nexa pretrain` after it:
#
#   sbatch --nodes 2 --gpus-per-node 4 --cpus-per-gpu 8 --time 4:00:00 launch/pretrain.sbatch --config mini --data CORPUS
#   sbatch --nodes 2 --ntasks-per-node 1 --cpus-per-task 16 launch/pretrain.sbatch --data CORPUS
#
# A first argument that ends in .py is run as a script, in place of `nexa pretrain`.
# However the GPUs are asked for, it starts one rank for each.
# NEXA_PYTHON names the interpreter; NEXA_MAX_RESTARTS (default 2) bounds the retries after a failure.
#
#SBATCH --job-name=nexa
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

python=${NEXA_PYTHON:-python}
if [[ -z ${NEXA_PYTHON:-} && -x .venv/bin/python ]]; then python=$PWD/.venv/bin/python; fi
program=(-m nexa_ds pretrain)
if [[ ${1:-} == *.py ]]; then program=(); fi
export PYTHONUNBUFFERED=1 # srun's own --unbuffered poses as a terminal, which fills the log with progress bars

# Both print "NODE GPUS" for each node of the job. This shell's variables describe the first node alone.
gpus_by_scontrol() {
  local line nodes count
  scontrol --details show job "$SLURM_JOB_ID" 2>/dev/null | while read -r line; do
    [[ $line =~ ^Nodes=([^ ]+).*\ GRES=(.*) ]] || continue
    nodes=${BASH_REMATCH[1]} line=,${BASH_REMATCH[2]} count=0
    while [[ $line =~ ,gpu(:[^:,\(]+)?:([0-9]+)(\(.*|,.*|$) ]]; do # as in gpu:4(IDX:0-3) or gpu:a100:2(IDX:0,2)
      count=$((count + BASH_REMATCH[2])) line=${BASH_REMATCH[3]}
    done
    scontrol show hostnames "$nodes" | sed "s/\$/ $count/"
  done
}

gpus_by_asking_nodes() {
  srun sh -c 'echo "$SLURM_NODEID $SLURMD_NODENAME ${SLURM_GPUS_ON_NODE:-0}"' | sort -nu | cut -d ' ' -f 2-
}

# Prints the job's CPUs on each node, from a list such as 32(x2),16.
cpus_by_node() {
  local part
  for part in ${SLURM_JOB_CPUS_PER_NODE//,/ }; do
    [[ $part =~ ^([0-9]+)(\(x([0-9]+)\))? ]] && yes "${BASH_REMATCH[1]}" | head -n "${BASH_REMATCH[3]:-1}"
  done
}

gpus_by_node=$(gpus_by_scontrol)
if [[ ${SLURM_GPUS_ON_NODE:-0} -gt 0 && ! $gpus_by_node =~ \ [1-9] ]]; then gpus_by_node=$(gpus_by_asking_nodes); fi

hosts=() # by rank: a node stands here once for each of its GPUs
cpus_per_rank=
while read -r node gpus cpus; do
  ((gpus > 0)) || continue
  for ((gpu = 0; gpu < gpus; gpu++)); do hosts+=("$node"); done
  if [[ -z $cpus_per_rank ]] || ((cpus / gpus < cpus_per_rank)); then cpus_per_rank=$((cpus / gpus)); fi
done < <([[ -z $gpus_by_node ]] || paste <(echo "$gpus_by_node") <(cpus_by_node))

resources=()
if ((${#hosts[@]})); then
  # srun would inherit the shape of the request, which need not be one task a GPU.
  unset SLURM_{NTASKS,NPROCS,NNODES,JOB_NUM_NODES,DISTRIBUTION,CPUS_PER_TASK,CPUS_PER_GPU,TRES_PER_TASK,TRES_BIND} \
    SLURM_NTASKS_PER_{NODE,SOCKET,CORE,GPU,TRES} SLURM_GPUS_PER_{NODE,SOCKET,TASK} SLURM_GPU_BIND SRUN_CPUS_PER_TASK
  resources=(--ntasks=${#hosts[@]} --distribution=arbitrary --nodelist="$(IFS=,; echo "${hosts[*]}")")
  # Unbound, as NCCL needs each rank to see the job's other GPUs on its node. --gpu-bind=none will not do: with it
  # SLURM 22.05 leaves CUDA_VISIBLE_DEVICES unset, and the ranks could take other jobs' GPUs.
  resources+=(--gpus=${#hosts[@]})
  if ((cpus_per_rank)); then resources+=(--cpus-per-task="$cpus_per_rank"); else resources+=(--overcommit); fi
elif [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
  resources=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
fi

# A signal sent to this shell alone, as by `scancel --batch`, goes on to the ranks.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

for ((attempt = 0; attempt <= ${NEXA_MAX_RESTARTS:-2}; attempt++)); do
  srun --wait=60 "${resources[@]}" "$python" "${program[@]}" "$@" &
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
