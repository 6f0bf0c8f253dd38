#!/usr/bin/env bash
# The remote side of `jaxtransfer launch`. It runs tasks detached from the ssh connection.
#
#     worker.sh start TASK COMMAND...   starts the command, unless the task has already started
#     worker.sh show TASK OFFSET        prints the task's state, and its log from that byte on
#     worker.sh stop TASK               sends SIGTERM, and waits for the task to exit
#
# gcloud retries a command after a dropped connection, so each subcommand is idempotent.
set -euo pipefail
cd "$(dirname "$0")"
subcommand=$1
task=$2
shift 2

exec 8>>control.lock 9>>"$task.lock"
flock 8 # Serializes invocations of this script.

case $subcommand in
  start)
    [[ ! -e $task.log ]] || exit 0
    flock 9 # The task inherits this lock, so it is held while the task runs.
    : >"$task.log"
    # shellcheck disable=SC2016
    setsid --fork bash -c '"$@" 9>&- & echo $! >"$0.pid"; wait $!; echo $? >"$0.status"' \
      "$task" "$@" </dev/null >>"$task.log" 2>&1 8>&-
    ;;
  show)
    if [[ ! -e $task.log ]]; then echo "jaxtransfer-task new 0" && exit; fi
    if [[ -e $task.stopped ]]; then state=stopped
    elif ! flock --nonblock 9; then state=running
    elif [[ -s $task.status ]]; then state=$(<"$task.status")
    else state=lost; fi
    size=$(wc -c <"$task.log")
    offset=$((size - $1 > 65536 ? size - 65536 : $1))
    echo "jaxtransfer-task $state $size"
    dd if="$task.log" iflag=skip_bytes,count_bytes skip="$offset" count=$((size - offset)) status=none
    ;;
  stop)
    : >"$task.stopped"
    exec 8>&-
    flock --nonblock 9 || { kill "$(<"$task.pid")" && flock --wait 600 9; }
    ;;
esac
