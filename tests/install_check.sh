#!/usr/bin/env bash
# Installs the committed package outside the checkout, from a wheel and from a git URL, and runs `demo` from each.
# Arguments go to `demo`.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
url="git+file://$checkout"

for source in wheel git; do
    "${PYTHON:-python3}" -m venv "$source"
    if [ "$source" = wheel ]; then
        wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist "$url"
        wheel/bin/pip install --quiet --constraint "$checkout/constraints.txt" dist/dipaco-*.whl
    else
        git/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$url"
    fi
    SECONDS=0
    "$source/bin/dipaco-peer" demo --out "$source-run" "$@"
    "$source/bin/dipaco-peer" verify "$source-run"
    echo "Installed from $source: the demo passed in $SECONDS s."
done
