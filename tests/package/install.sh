#!/usr/bin/env bash
# Usage: install.sh PYTHON WHEEL [--extra [OPTIONS OF UV]]
# Installs a wheel outside the checkout, and uses it with no compiler on PATH: first beside NumPy
# alone, and then, with --extra, beside the speech extra. The paths must be absolute.
set -euo pipefail
python=$1 wheel=$2
tests=$(cd "$(dirname "$0")/.." && pwd)
uv=$(command -v uv)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp "$tests"/package/*.py "$tests"/python/references/{tone_parakeet,audio_files}.py .
c++ -shared -fPIC "$tests/package/hook_caller.cpp" -o hook_caller.so

as_user() {
  env -u PYTHONPATH -u PYTHONDONTWRITEBYTECODE -u CC -u CXX -u CUDA_HOME -u TRANSDUCT_ISA \
    PATH="$scratch/venv/bin" HF_HUB_OFFLINE=1 "$@"
}

echo "== ${wheel##*/} on $("$python" --version)"
"$python" -m venv venv
as_user pip install --quiet --only-binary :all: "$wheel"
as_user transduct info
as_user transduct bench chars --repeats 1
as_user python with_numpy.py
as_user python failing_hook.py
[[ ${3:-} == --extra ]] || exit 0

as_user "$uv" pip install --quiet --python venv --only-binary :all: "${wheel}[speech]" "${@:4}"
as_user python with_torch.py torch transduct
as_user python with_torch.py transduct torch
as_user python commands.py
