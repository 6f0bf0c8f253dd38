"""A host of the fake cloud: a directory, and a shell that runs its real startup script."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess

from jaxtransfer.cloud import bundle

# These functions replace the programs of the same names. Each call blocks until the test process
# responds, so the script runs on the fake cloud's clock and can never reach a real gcloud.
_PRELUDE = r"""
request() {
  local status output
  printf '%s\0' "$#" "$@" >&"$CHANNEL"
  { IFS= read -r -d '' status && IFS= read -r -d '' output; } <&"$CHANNEL" || exit
  printf %s "$output"
  return "$status"
}
date() { request date; }
sleep() { request sleep "$@"; }
gcloud() { request gcloud "$@"; }
timeout() { "${@:2}"; }
# A job that handles the signal exits before the clock advances.
kill() {
  builtin kill "$@" && { [[ -e $TEST_DIRECTORY/ignores_sigterm ]] || flock "$task.lock" true; }
}
"""


class FakeHost:
    def __init__(self, root_directory, startup_script):
        self.home_directory = root_directory / "home" / root_directory.name
        self.home_directory.mkdir(parents=True)
        self.environment = os.environ | {
            "HOME": str(self.home_directory),
            "JAXTRANSFER_ROOT": str(root_directory),
        }
        self.wake_time = 0
        self._root_directory = root_directory
        self._is_sleeping = False
        self._channel, remote_channel = socket.socketpair()
        self._channel.settimeout(60)
        with remote_channel:
            self._process = subprocess.Popen(
                ["bash", "-c", f"{_PRELUDE}\n{startup_script}\nwait"],
                env=self.environment | {"CHANNEL": str(remote_channel.fileno())},
                pass_fds=[remote_channel.fileno()],
                start_new_session=True,
            )

    @property
    def job_directory(self):
        return self.home_directory / bundle.JOB_DIRECTORY

    def run_until_sleep(self, now, run_gcloud):
        """Resumes the startup script. `run_gcloud` returns a status and output, or destroys it."""
        if self._is_sleeping:
            self._send_response(0, "")
        self._is_sleeping = False
        while not self._is_sleeping and self._process.returncode is None:
            program, *arguments = self._read_request()
            if program == "sleep":
                self.wake_time = now + int(arguments[0])
                self._is_sleeping = True
            elif program == "date":
                self._send_response(0, now)
            else:
                self._send_response(*run_gcloud([program, *arguments]))

    def kill_job(self):
        pid_path = self.job_directory / "job.pid"
        pid = pid_path.read_text().strip() if pid_path.exists() else ""
        if pid and not pid_path.with_suffix(".status").exists():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(os.getpgid(int(pid)), signal.SIGKILL)
            pid_path.unlink()

    def destroy(self):
        """Kills the processes that this host has started, and deletes its directory."""
        self.kill_job()
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._channel.close()
        shutil.rmtree(self._root_directory, ignore_errors=True)

    def _read_request(self):
        data = b""
        while True:
            chunk = self._channel.recv(1 << 16)
            assert chunk, "The startup script has exited."
            data += chunk
            count, *fields = data.decode(errors="replace").split("\0")
            if len(fields) > int(count):
                return fields[:-1]

    def _send_response(self, status, output):
        if self._process.returncode is None:
            self._channel.sendall(f"{status}\0{output}\0".encode())
