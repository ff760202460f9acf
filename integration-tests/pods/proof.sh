#!/usr/bin/env bash
# proof.sh DIR: the life of an installation on one real node, which is both the hub and its one cluster.
# It runs under isolate.sh. DIR holds bin/windrose and images/.
# shellcheck source-path=SCRIPTDIR
set -euo pipefail

here=$(dirname "$(realpath "$0")")
source "$here/wait.sh"
source "$here/node.sh"
source "$here/observe.sh"

readonly HUB=open-cluster-management-hub NEXT_IMAGE=localhost/windrose:next

# call SERVICE/METHOD [REQUEST]: through the gateway's Service, by its name.
call() {
  grpcurl -max-time 30 -cacert "$WINDROSE_CA" -H "authorization: Bearer $WINDROSE_TOKEN" -d "${2:-{\}}" \
    "$WINDROSE_SERVER" "windrose.v1.$1"
}

as_request() {
  jq --raw-input --slurp '{document: .}'
}

rollout_state() {
  call StatusService/GetRolloutStatus '{"namespace": "default", "name": "greeter"}' | jq -r .status.state
}

install_hub() {
  kubectl apply -k k8s/hub/operator
  kubectl wait --for condition=Established crd/clustermanagers.operator.open-cluster-management.io
  kubectl apply -k k8s/hub
  eventually "the hub" kubectl wait clustermanager/cluster-manager --for condition=Applied --timeout 0
  eventually "the hub's pods" all_pods_run "localhost/windrose:$(windrose --version | cut -d' ' -f2)"
  prints "addon fanout gateway operator placement registration status webhook" hub_services

  kubectl -n kube-system create serviceaccount engineer
  kubectl create clusterrolebinding engineer --clusterrole cluster-admin --serviceaccount kube-system:engineer
  WINDROSE_TOKEN=$(kubectl -n kube-system create token engineer)
  export WINDROSE_TOKEN WINDROSE_CA=$PWD/gateway-ca.crt WINDROSE_SERVER=windrose-gateway.$HUB.svc.cluster.local:443
  reach_gateway
}

reach_gateway() {
  kubectl -n "$HUB" get configmap ca-bundle-configmap -o 'jsonpath={.data.ca-bundle\.crt}' >gateway-ca.crt
  eventually "the gateway" call ClusterService/ListClusters
}

hub_services() {
  kubectl -n "$HUB" get deployments -o json | jq -r '[.items[].metadata.name | ltrimstr("windrose-")] | join(" ")'
}

join_cluster() {
  invitation=$(call ClusterService/CreateInvitation "{\"server\": \"https://$NODE:6443\"}" | jq -r .invitation)
  windrose join --cluster-name edge "$invitation"
  eventually "the request to join" windrose cluster accept edge
  eventually "the cluster" kubectl wait managedcluster/edge --for condition=ManagedClusterConditionAvailable --timeout 0
}

deploy() {
  kubectl apply -f - <<END
apiVersion: cluster.open-cluster-management.io/v1beta2
kind: ManagedClusterSetBinding
metadata: {name: global}
spec: {clusterSet: global}
END
  call PlacementService/ApplyPlacement "$(as_request <<END
apiVersion: cluster.open-cluster-management.io/v1beta1
kind: Placement
metadata: {name: everywhere}
spec: {}
END
  )"
  call RolloutService/ApplyRollout "$(as_request <"$here/workload.yaml")"
  eventually "the rollout" prints ROLLOUT_STATE_COMPLETE rollout_state
  greeter=$(kubectl get pods -l app=greeter -o 'jsonpath={.items[0].metadata.name}')
  eventually "the pod's greeting" prints "hello from $greeter" kubectl logs "$greeter"
}

# push MESSAGE: commits the files in fleet/, signed, where the Git server has them.
push() {
  git -C fleet add --all
  git -C fleet -c user.name=Test -c user.email=test@example.com -c gpg.format=ssh -c "user.signingKey=$PWD/signing" \
    commit --gpg-sign --message "$1"
  git -C fleet update-server-info
}

# The hub is its own cluster, so one rollout delivers the apps of examples/fleet to it.
deploy_from_git() {
  local url=http://$NODE:8000/.git
  kubectl patch clustermanager/cluster-manager --type merge \
    --patch "{\"spec\": {\"source\": {\"image\": \"localhost/windrose:source\", \"allowedNetworks\": [\"$NODE/32\"]}}}"
  cp -r "$here/../../examples/fleet" .
  sed -i "s|https://example.com/fleet.git|$url|" fleet/apps/welcome.yaml
  printf 'image: localhost/shell:1\nshell: shell\n' >fleet/charts/greeter/values.yaml
  ssh-keygen -q -t ed25519 -N '' -f signing
  git init --quiet --initial-branch main fleet
  push "Add the fleet's apps"
  daemon python3 -m http.server --bind "$NODE" --directory fleet 8000
  kubectl apply -f fleet/hub-agent-role.yaml

  eventually "the source service" windrose deploy fleet --git "$url" --path apps --public-key signing.pub --timeout 1m
  eventually "the chart's pod" prints "hello from nowhere" kubectl logs deployment/welcome
  sed -i 's/hello from/goodbye from/' fleet/apps/welcome.yaml
  push "Change the greeting"
  windrose source refresh fleet
  eventually "the new greeting" prints "goodbye from nowhere" kubectl logs deployment/welcome

  windrose delete app fleet
  eventually "the chart's pod to go" prints "" kubectl get deployment welcome --ignore-not-found
  kubectl delete -f fleet/hub-agent-role.yaml
  kubectl patch clustermanager/cluster-manager --type merge --patch '{"spec": {"source": null}}'
  eventually "the source service to go" prints "addon fanout gateway operator placement registration status webhook" hub_services
}

fanout_replicas() {
  kubectl -n "$HUB" get deployment windrose-fanout -o 'jsonpath={.status.readyReplicas} of {.spec.replicas}'
}

scale_fanout() {
  kubectl -n "$HUB" scale deployment windrose-fanout --replicas 3
  eventually "three replicas" prints "3 of 3" fanout_replicas
  # The annotation starts a pass, and putting the budget back comes after fanout's turn in it.
  kubectl -n "$HUB" delete poddisruptionbudget windrose-gateway
  kubectl annotate clustermanager/cluster-manager example.com/scaled=true
  eventually "the operator's repair" kubectl -n "$HUB" get poddisruptionbudget windrose-gateway
  prints "3 of 3" fanout_replicas
}

# Calls every service in turn, with no retry, until the file `upgraded` exists.
keep_calling() {
  local change method
  # A new spec, so that the API server asks the webhook too.
  change=$(sed s/hello/goodbye/ "$here/workload.yaml" | as_request | jq '.validate_only = true')
  until [[ -e upgraded ]]; do
    for method in ClusterService/ListClusters PlacementService/ListPlacements StatusService/ListFailures \
      AddonService/ListAddons OperatorService/ListInstallations; do
      record "$method"
    done
    record RolloutService/ApplyRollout "$change"
  done
}

record() {
  local complaint
  if complaint=$(call "$@" 2>&1 >/dev/null); then
    echo "ok $1"
  else
    echo "failed $1 at $(date +%T): ${complaint//$'\n'/ }"
  fi
}

upgrade() {
  keep_calling >logs/calls.log &
  local caller=$!
  eventually "the first calls" grep ApplyRollout logs/calls.log
  mkdir upgrade
  cat >upgrade/kustomization.yaml <<END
resources: [../k8s/hub]
images: [{name: localhost/windrose, newTag: ${NEXT_IMAGE##*:}}]
END
  kubectl apply -k upgrade
  windrose join --cluster-name edge --image "$NEXT_IMAGE" "$invitation"
  eventually "the new image" all_pods_run "$NEXT_IMAGE"
  touch upgraded
  wait "$caller"

  ! grep ^failed logs/calls.log >&2 || fail "calls failed during the upgrade"
  prints "3 of 3" fanout_replicas
  prints ROLLOUT_STATE_COMPLETE rollout_state
  greeter_is_untouched
}

greeter_is_untouched() {
  prints "Running 0" kubectl get pod "$greeter" -o 'jsonpath={.status.phase} {.status.containerStatuses[0].restartCount}'
}

reinstall() {
  windrose uninstall hub --skip-remove-crds --yes
  prints "" kubectl get deployments -A -l open-cluster-management.io/created-by-clustermanager
  windrose install --image "$NEXT_IMAGE"
  reach_gateway
  eventually "the rollout" prints ROLLOUT_STATE_COMPLETE rollout_state
  greeter_is_untouched
}

# The hub goes while its cluster has a work, so the agent must be able to finish until the very end.
uninstall() {
  windrose uninstall hub --yes
  prints "" kubectl get deployment greeter --ignore-not-found
  windrose uninstall agent --yes
  kubectl -n kube-system delete serviceaccount engineer
  kubectl delete clusterrolebinding engineer
  eventually "all else to go" objects_are objects-before
  eventually "the last container to end" prints "" ctr --namespace k8s.io tasks list --quiet
}

cd "$1"
PATH=$PWD/bin:$PATH
cp -r "$here/../../k8s" .
trap 'on_exit $?' EXIT

start_node localhost/pause:1 images/*.tar
list_objects >objects-before
step "the node is ready"
install_hub >>logs/proof.log
step "k8s/hub is applied, and every pod is ready"
join_cluster >>logs/proof.log
step "a cluster has joined"
deploy >>logs/proof.log
step "a rollout sent through the gateway runs as a real pod"
deploy_from_git >>logs/proof.log
step "a signed commit has deployed an app, whose chart runs as a real pod and follows the next commit"
scale_fanout >>logs/proof.log
step "fanout stays at 3 replicas"
upgrade >>logs/proof.log
step "a new image runs everywhere, and none of $(wc -l <logs/calls.log) calls failed meanwhile"
reinstall >>logs/proof.log
step "the hub is removed but for its CRDs, and windrose install brings it back under the running workload"
uninstall >>logs/proof.log
step "uninstalling has removed the workload, and left nothing"
