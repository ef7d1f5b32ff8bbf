#!/bin/sh
# Usage: deploy/make-secrets.sh [NAME_OR_ADDRESS...]
# Writes deploy/secrets/: a token, a password for Grafana, and a self-signed certificate that is good
# for a year, for localhost and for the names or addresses by which clients will reach the server.
set -eu

folder=$(dirname "$0")/secrets
if [ -e "$folder" ]; then
    echo "error: $folder exists, and clients may depend on it. Move it away to make new secrets." >&2
    exit 1
fi

names=DNS:localhost,IP:127.0.0.1
for name in "$@"; do
    case $name in
        *:*) names=$names,IP:$name ;;
        *[!0-9.]*) names=$names,DNS:$name ;;
        *) names=$names,IP:$name ;;
    esac
done

# The folder keeps other users out. The files must be readable by the container's user, which is not you.
draft=$(mktemp -d "$folder.XXXXXX")
trap 'rm -rf "$draft"' EXIT
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -subj /CN=vlnse \
    -addext "subjectAltName=$names" -keyout "$draft/tls.key" -out "$draft/tls.crt" || {
    echo "error: OpenSSL made no certificate for $names. Give host names or addresses, without ports." >&2
    exit 1
}
openssl rand -hex 32 >"$draft/token"
openssl rand -hex 16 >"$draft/grafana-password"
chmod 644 "$draft"/*
mv "$draft" "$folder"
echo "Wrote $folder. Clients need its tls.crt and token."
