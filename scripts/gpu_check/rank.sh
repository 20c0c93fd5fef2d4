#!/bin/sh
# rank.sh LOG_DIR LINGER COMMAND...   One rank under mpirun, posing as a host of its own so that
# all its traffic crosses the net plugin.
export NCCL_HOSTID="h$OMPI_COMM_WORLD_RANK" NCCL_DEBUG_FILE="$1/rank-$OMPI_COMM_WORLD_RANK.log"
linger=$2
shift 2
# ON_FIRST_RANK may hold one NAME=VALUE that the other ranks do not get.
[ "$OMPI_COMM_WORLD_RANK" != 0 ] || set -- env ${ON_FIRST_RANK:+"$ON_FIRST_RANK"} "$@"
"$@" && exit
status=$?
# mpirun answers a failure by killing the other ranks, and killing an MPS client whose kernel
# runs leaves the GPU unusable. Give them the time to abort by themselves.
sleep "$linger"
exit "$status"
