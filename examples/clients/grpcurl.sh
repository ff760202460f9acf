#!/usr/bin/env bash
# Deploys an app with grpcurl, waits for it and deletes it. In a sandbox, run `. .windrose/env` first.
set -euo pipefail

# grpcurl fills the token in by itself, which keeps it out of the list of processes.
# shellcheck disable=SC2016
call() {
  grpcurl -cacert "$WINDROSE_CA" -expand-headers -H 'authorization: Bearer ${WINDROSE_TOKEN}' \
    -d @ "$WINDROSE_SERVER" "windrose.v1.$1"
}

# Reflection needs no token.
grpcurl -cacert "$WINDROSE_CA" "$WINDROSE_SERVER" list
grpcurl -cacert "$WINDROSE_CA" "$WINDROSE_SERVER" describe windrose.v1.DeployRequest

call ClusterService/ListClusters <<<'{"label_selector": "env=prod"}'

call RolloutService/Deploy <<'JSON'
{
  "name": "greeting",
  "selector": "env=prod",
  "strategy": {"pace": "DEPLOY_PACE_PROGRESSIVE", "progress_deadline": "300s"},
  "files": [{
    "name": "greeting.yaml",
    "content": "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: greeting}\ndata: {text: hello}"
  }]
}
JSON

# A watch has no end of its own, so read it until the rollout is complete.
app='{"namespace": "default", "name": "greeting"}'
grep --max-count 1 ROLLOUT_STATE_COMPLETE < <(call StatusService/WatchRolloutStatus <<<"$app" 2>/dev/null)
call StatusService/GetRolloutStatus <<<"$app"

call RolloutService/DeleteRollout <<<"$app"
call PlacementService/DeletePlacement <<<"$app"
