#!/usr/bin/env bash
# test_gpu.sh REPORT: run the GPU tests and the benchmark, and write one file for a bug report.
set -uo pipefail
report=$(realpath "${1:?usage: test_gpu.sh REPORT}")
cd "$(dirname "$0")/.."
failed_steps=()

run_step() {
  printf '\n## %s\n\n' "$1"
  "${@:2}" || failed_steps+=("$1")
}

describe_system() {
  git describe --always --dirty 2>/dev/null
  cat /etc/nv_tegra_release 2>/dev/null
  nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv 2>/dev/null
  lscpu | grep -m1 'Model name'
  uname -srm
}

check_engines() {
  local output
  output=$(python -m feature_frontend.cli doctor)
  echo "$output"
  grep -qE '^ok +engine (tensorrt|cuda)' <<<"$output"
}

run_all_steps() {
  run_step "System" describe_system
  run_step "A GPU engine passes the self-check" check_engines
  if ((${#failed_steps[@]} == 0)); then
    run_step "GPU tests, and FP16 against the CPU's FP32" python -m pytest -q -rsP --show-capture=stdout -m gpu test/engines
    run_step "Frame times" python -m feature_frontend.cli bench
  fi
  printf '\n## Result\n\n'
  ((${#failed_steps[@]} == 0)) && echo passed && return
  printf 'FAILED: %s\n' "${failed_steps[@]}"
  return 1
}

# The report does not disclose the user's home directory.
run_all_steps 2>&1 | while IFS= read -r line; do echo "${line//"$HOME/"/\~/}"; done | tee "$report"
status=$?
echo "wrote $report"
exit $status
