#!/usr/bin/env bash
# Benchmarks a GPU or TPU host. Each part takes under ten minutes, and repeating it resumes it.
#
#   benchmarks/accelerator.sh rates|sweeps|transfer|peers|choices|pong|dopamine [OUTPUT_DIRECTORY]
#
#   rates     throughput of four presets, of their emulators alone and of their learners alone
#   sweeps    16 runs of `dqn` and of `rainbow`: stacked, interleaved, and one at a time
#   transfer  the demo, and the README's transfer from the zoo to Pong with three seeds
#   peers     `dqn` against a plain PyTorch loop, and any other peer library that is installed
#   choices   `dqn` and `pqn`, with each accelerator default disabled in turn
#   pong      the time that configs/gpu.toml takes to learn Pong
#   dopamine  the `dopamine-dqn` preset, against Dopamine's published curve
#
# On a host without network access, put the missing packages in .bundle/site.tar.gz. Python versions
# before 3.14 also need backports.zstd.
set -euo pipefail
cd "$(dirname "$0")/.."
part=${1:-rates}
output_directory=${2:-runs/accelerator}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
if [ -f .bundle/site.tar.gz ]; then
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  tar xzf .bundle/site.tar.gz -C "$site"
  PYTHONPATH+=:$site
  python3 -c 'import compression' 2>/dev/null || echo 'from backports import zstd' >"$site/compression.py"
fi

python3 -c 'import jax; print(jax.devices()); exit(jax.default_backend() == "cpu" and "No accelerator.")'
mkdir -p "$output_directory"
run_bench() { python3 -m jaxtransfer bench --json "$@" | tee -a "$output_directory/$part.jsonl"; }

case $part in
  rates)
    for preset in fast dqn rainbow; do
      for num_envs in 16 128; do run_bench --preset "$preset" --set env.num_envs=$num_envs; done
    done
    run_bench --preset pqn
    ;;
  sweeps) python3 -m benchmarks.stacking accelerator | tee -a "$output_directory/$part.jsonl" ;;
  transfer)
    time python3 -m jaxtransfer demo --out "$output_directory/demo"
    time python3 -m jaxtransfer transfer Pong --source zoo --steps 200000 --out "$output_directory/pong-transfer"
    ;;
  peers) python3 -m benchmarks.peers.speed --case dqn --no-install --set env.num_envs=128 ;;
  choices)
    for preset in dqn pqn; do
      for setting in groups=0 groups=1 precision=float32 cuda_graphs=false; do
        echo "== hardware.$setting"
        run_bench --preset "$preset" --seconds 3 --set env.num_envs=128 --set "hardware.$setting"
      done
    done
    ;;
  pong) time python3 -m jaxtransfer train Pong --config configs/gpu.toml --steps 2e6 --out "$output_directory/pong" ;;
  dopamine) python3 benchmarks/dopamine/curves.py --preset dopamine-dqn --out "$output_directory" ;;
  *) echo "Unknown part: $part" >&2 && exit 2 ;;
esac
