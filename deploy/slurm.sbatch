#!/bin/bash
# Checks the job's nodes, and then runs a command with Braid, one task for each GPU:
#
#     sbatch --nodes 4 deploy/slurm.sbatch python train.py
#
# The command may be an MPI program, a script that was written for torchrun, or torchrun itself.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
# Not --gpus-per-task, which can hide a task's neighbours' GPUs from it.
#SBATCH --gpus-per-node=8
set -euo pipefail

if (($# == 0)); then
  echo "no command to run; use: sbatch slurm.sbatch COMMAND [ARGUMENT...]" >&2
  exit 2
fi

# Prints the number of tasks on node $1, from a list in Slurm's form, such as 8(x3),4.
tasks_on_node() {
  local node=$1 runs run length
  IFS=, read -ra runs <<<"$SLURM_TASKS_PER_NODE"
  for run in "${runs[@]}"; do
    length=1
    if [[ $run =~ x([0-9]+) ]]; then length=${BASH_REMATCH[1]}; fi
    if ((node < length)); then break; fi
    node=$((node - length))
  done
  echo "${run%%(*}"
}

# Gives a task the variables that torchrun would give it.
start_rank() {
  export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_STEP_NUM_TASKS
  export LOCAL_RANK=$SLURM_LOCALID GROUP_RANK=$SLURM_NODEID
  LOCAL_WORLD_SIZE=$(tasks_on_node "$SLURM_NODEID")
  export LOCAL_WORLD_SIZE
  exec braid run -- "$@"
}

# torchrun takes the default of each option from a variable whose name starts with PET_.
start_torchrun() {
  export PET_NNODES=$SLURM_STEP_NUM_TASKS PET_NODE_RANK=$SLURM_PROCID
  export PET_MASTER_ADDR=$MASTER_ADDR PET_MASTER_PORT=$MASTER_PORT
  exec braid run -- "$@"
}

export BRAID_FALLBACK_LIMIT=${BRAID_FALLBACK_LIMIT:-5m}

# An inherited rank or address would be that of an earlier job.
unset RANK WORLD_SIZE
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Jobs that share a node need different ports.
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((29000 + SLURM_JOB_ID % 1000))}

# Tasks get slurmd's limit on locked memory, and not the login node's.
step=(srun --propagate=NONE --export=ALL)
once_per_node=(--ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1)

# Only the first task prints the verdict, so the failure of another must not kill it.
"${step[@]}" "${once_per_node[@]}" --kill-on-bad-exit=0 braid check --root "$MASTER_ADDR:$MASTER_PORT"

start=start_rank
if [[ ${1##*/} == torchrun ]]; then
  # One torchrun takes the place, and the cores, of all the tasks of its node.
  start=start_torchrun
  PET_NPROC_PER_NODE=$(tasks_on_node 0)
  export PET_NPROC_PER_NODE
  step+=("${once_per_node[@]}")
  if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
    step+=(--cpus-per-task=$((SLURM_CPUS_PER_TASK * PET_NPROC_PER_NODE)))
  fi
fi

# Only a task knows its own number, so each one runs the function. The command stays in "$@".
"${step[@]}" --kill-on-bad-exit=1 \
  bash --norc -c "$(declare -f tasks_on_node "$start"); $start \"\$@\"" braid-task "$@"
