#!/bin/sh
# enter.sh PID HOST COMMAND...   Stands in for ssh, and runs the command in that process's namespaces.
target=$1
shift 2
exec nsenter --target="$target" --net --uts sh -c "$*"
