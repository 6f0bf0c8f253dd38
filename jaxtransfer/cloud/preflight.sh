#!/usr/bin/env bash
# Runs COMMAND if this host's watchdog can delete the machine.
#
#     preflight.sh WORKER_URL COMMAND...
#
# The watchdog uploads the tasks' logs and exit statuses to objects that start with WORKER_URL.
set -euo pipefail
printf %s "$1" >worker_url
shift

check=${JAXTRANSFER_ROOT:-}/run/jaxtransfer/check
for _ in {1..600}; do [[ -e $check ]] || sleep 1; done
if [[ ! -e $check ]]; then
  echo "The startup script that enforces max_hours did not run. Check the image in create_flags."
  exit 1
elif [[ -s $check ]]; then
  echo "The machine cannot delete itself. Grant its service account roles/tpu.admin for a" \
    "queued resource, or else roles/compute.instanceAdmin.v1. $(<"$check")"
  exit 1
fi
exec "$@"
