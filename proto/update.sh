#!/usr/bin/env bash
# Renews what is generated from the protos.
#   proto/update.sh             docs/reference.md
#   proto/update.sh --release   also the baseline: from now on, `buf breaking` holds the API to this state
set -euo pipefail
cd "$(dirname "$0")/.."

WINDROSE_WRITE_REFERENCE=1 cargo test --package windrose-proto --test reference
if [[ ${1:-} == --release ]]; then
  buf build proto --exclude-source-info --output proto/baseline.binpb
fi
