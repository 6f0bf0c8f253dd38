#!/usr/bin/env bash
# Installs a current Python and jaxtransfer on an Ubuntu or Debian machine, such as a TPU VM.
#
#     setup.sh PROJECT [EXTRAS [REQUIREMENT...]]
#
# PROJECT is a checkout or a wheel, with a constraints.txt in it or beside it. EXTRAS is, for
# instance, "tpu" or "tpu,ray"; omit it for the CPU. Each REQUIREMENT is another package to
# install. The script is idempotent.
set -euo pipefail

project=$(realpath "${1:?Usage: setup.sh PROJECT [EXTRAS]}")
extras=${2:-}
environment=$(realpath -m "${JAXTRANSFER_ENV:-$HOME/jaxtransfer-env}")
python=${JAXTRANSFER_PYTHON:-3.14}

# TPU images have Python 3.10, which is too old. It is used only to install uv.
if ! python3 -m pip --version >/dev/null 2>&1; then
  # A new VM runs its own apt-get, and `update` does not wait for that lock.
  for _ in {1..60}; do sudo apt-get -q update && break; sleep 10; done
  sudo apt-get -q -y -o DPkg::Lock::Timeout=600 install python3-pip
fi
uv=$environment-uv/bin/uv
[[ -x $uv ]] || python3 -m pip install --quiet --upgrade --target "$environment-uv" uv

if [[ -d $project ]]; then cd "$project"; else cd "$(dirname "$project")"; fi
[[ -x $environment/bin/python ]] || "$uv" venv --quiet --no-project --python "$python" "$environment"
"$uv" pip install --quiet --python "$environment/bin/python" --constraint constraints.txt \
  --reinstall-package jaxtransfer "$project${extras:+[$extras]}" "${@:3}"

version=$("$environment/bin/jaxtransfer" --version) # An assignment fails if the command does.
echo "Installed jaxtransfer $version in $environment."
