#!/usr/bin/env bash
# Builds the committed tree through git+file://, as `pip install` does, and checks the result.
# CUDA is off, as in `make run`, which also covers a machine with no toolkit.
# `--quick` leaves out the speech extra.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

extra=(--extra --constraints "$checkout/requirements-dev.txt")
if [[ ${1:-} == --quick ]]; then extra=(); fi

cd "$scratch"
"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --config-settings=cmake.define.TRANSDUCT_CUDA=OFF \
  --config-settings=cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
  --config-settings=build-dir="$scratch/build" "transduct @ git+file://localhost$checkout"
venv/bin/python "$checkout/tests/package/optimised.py" build/compile_commands.json
"$checkout/tests/package/install.sh" "${PYTHON:-python3}" "$scratch"/transduct-*.whl "${extra[@]}"
