# The body of each host's startup script. It deletes the machine at its deadline, or once every
# host is idle, so it needs neither the launcher nor ssh. watchdog.py defines the other variables.
#
# Tests set JAXTRANSFER_ROOT to a directory that stands for the host's file system.
set -u
shopt -s nullglob
PATH=$PATH:/snap/bin
root=${JAXTRANSFER_ROOT:-}
state_directory=$root/run/jaxtransfer

run_gcloud() { timeout 120 "$@"; }

# Deletes a name that does not exist. Any error but "not found" would also fail a real deletion.
check_permission() {
  local error
  for _ in 1 2 3; do
    error="The check returned: $(run_gcloud "${probe_command[@]}" 2>&1)"
    if [[ $error =~ not\ found|NOT_FOUND ]]; then error= && break; fi
    sleep 30
  done
  printf %s "${error//$'\n'/ }" >"$state_directory/check.partial"
  mv "$state_directory/check.partial" "$state_directory/check"
}

# $1 is a task's path without a suffix. worker.sh holds the lock while the task runs.
is_running() { ! flock --shared --nonblock "$1.lock" true; }

upload_text() {
  echo "$1" >"$state_directory/upload"
  run_gcloud "${copy_command[@]}" "$state_directory/upload" "$2"
}

# The job writes its results to the bucket itself. Only its log and exit status are on this disk.
upload_outcome() {
  local task=$1 url
  [[ -s ${task%/*}/worker_url && ! -e $task.uploaded ]] || return 0
  url=$(<"${task%/*}/worker_url").${task##*/}
  run_gcloud "${copy_command[@]}" "$task.log" "$url.log" || return
  if [[ -s $task.status ]]; then upload_text "$(<"$task.status") $deadline" "$url.status" || return; fi
  : >"$task.uploaded"
}

watch_tasks() {
  local now log task heartbeat is_busy has_signaled=false
  local active_time=$((boot_time + boot_seconds - idle_seconds))
  while true; do
    now=$(date +%s)
    is_busy=false
    for log in "$root"/{home/*,root}/"$job_directory"/*.log; do
      task=${log%.log}
      if ! is_running "$task"; then
        upload_outcome "$task"
        continue
      fi
      is_busy=true
      if ((now >= stop_time)) && ! $has_signaled && kill "$(<"$task.pid")"; then has_signaled=true; fi
    done
    # Busy hosts write the time to one object, so that an idle host does not delete their work.
    if $is_busy; then
      active_time=$now
      upload_text "$now" "$heartbeat_url"
    elif heartbeat=$(run_gcloud "${cat_command[@]}" "$heartbeat_url") && [[ $heartbeat =~ ^[0-9]+$ ]]; then
      ((heartbeat > active_time)) && active_time=$heartbeat
    fi
    if ((now >= delete_time || now - active_time >= idle_seconds)); then
      run_gcloud "${delete_command[@]}"
    fi
    sleep "$poll_seconds"
  done
}

boot_time=$(date +%s)
mkdir -p "$state_directory"
{ check_permission; watch_tasks; } </dev/null >>"$state_directory/watchdog.log" 2>&1 &
