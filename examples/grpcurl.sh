#!/bin/sh
# One step with grpcurl, which learns the protocol by reflection: sh examples/grpcurl.sh localhost:50051
# With TLS and a token, replace -plaintext with: -cacert ca.pem -H "authorization: Bearer $VLNSE_TOKEN"
set -eu
address=${1:-localhost:50051}

width=$(grpcurl -plaintext "$address" vlnse.v1.Navigator/Describe | sed -n 's/.*"feature_*[wW]idth": \([0-9]*\).*/\1/p')

# JSON carries bytes as base64. These are views of float32 zeros.
zeros() { head -c $((4 * width * $1)) /dev/zero | base64 | tr -d '\n'; }

grpcurl -plaintext -d @ "$address" vlnse.v1.Navigator/Navigate <<END
{"start": {"instruction": "Pass the sofa and stop."}}
{"step": {"observation": {"heading": 0.52, "panorama": "$(zeros 36)",
  "viewpoint": "hall", "position": {"x": 0, "y": 0},
  "candidates": [{"id": "door", "heading": -0.3, "features": "$(zeros 1)", "position": {"x": 0.4, "y": 2}}]}}}
END
