#!/bin/sh
# Regenerate the Python stubs, or with --check fail if they do not match navigator.proto.
# The generator is old on purpose: its stubs load under protobuf 4 and all later releases.
# It has wheels for Python 3.9 to 3.12; set PYTHON if python3 is another.
set -eu
cd "$(dirname "$0")/.."

tools="${XDG_CACHE_HOME:-$HOME/.cache}/vlnse/stub-tools-1.62.3"
if [ ! -e "$tools/complete" ]; then
    "${PYTHON:-python3}" -m venv --clear "$tools"
    "$tools/bin/pip" install --quiet --disable-pip-version-check \
        grpcio-tools==1.62.3 protobuf==4.25.8 mypy-protobuf==3.6.0
    touch "$tools/complete"
fi

out=$(mktemp -d)
trap 'rm -r "$out"' EXIT
PATH="$tools/bin:$PATH" python -m grpc_tools.protoc -Ivlnse_client=proto \
    --python_out="$out" --mypy_out=quiet:"$out" vlnse_client/navigator.proto

cp proto/navigator.proto "$out/vlnse_client/"  # so that the wheels hold it

for stub in navigator_pb2.py navigator_pb2.pyi navigator.proto; do
    if [ "${1:-}" != --check ]; then
        cp "$out/vlnse_client/$stub" client/vlnse_client/
    elif ! cmp -s "$out/vlnse_client/$stub" "client/vlnse_client/$stub"; then
        echo "client/vlnse_client/$stub does not match proto/. Run proto/generate.sh." >&2
        exit 1
    fi
done
