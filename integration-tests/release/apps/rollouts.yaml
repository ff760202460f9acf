apiVersion: cluster.open-cluster-management.io/v1beta1
kind: Placement
metadata: {name: one-by-one}
spec:
  decisionStrategy: {groupStrategy: {clustersPerDecisionGroup: 1}}
---
apiVersion: work.open-cluster-management.io/v1alpha1
kind: ManifestWorkReplicaSet
metadata: {name: tailored}
spec:
  placementRefs: [{name: one-by-one}]
  clusterValues:
    - {name: cluster, from: Name}
    - {name: zone, from: Label, key: zone, default: none}
  overrides:
    - clusterSelector: {names: [cluster2]}
      target: {kind: ConfigMap, name: tailored}
      mergePatch: {data: {tier: second}}
      jsonPatch: [{op: add, path: /data/patched, value: "yes"}]
  replicaSplit:
    total: 1
    target: {kind: Deployment}
    weights:
      - {clusterSelector: {labelSelector: {matchLabels: {env: prod}}, names: [cluster1]}, weight: 3}
      - {weight: 1}
  manifestWorkTemplate:
    workload:
      manifests:
        - apiVersion: v1
          kind: ConfigMap
          metadata: {name: tailored, namespace: default}
          data: {place: "{{values.cluster}}/{{values.zone}}", version: "${VERSION}"}
        - apiVersion: v1
          kind: ConfigMap
          metadata: {name: tailored-probe, namespace: default, labels: {probe: drift}}
          data: {state: declared}
        - apiVersion: apps/v1
          kind: Deployment
          metadata: {name: tailored, namespace: default}
          spec:
            selector: {matchLabels: {app: tailored}}
            template:
              metadata: {labels: {app: tailored}}
              spec:
                containers: [{name: app, image: "tailored:1"}]
---
apiVersion: work.open-cluster-management.io/v1alpha1
kind: ManifestWorkReplicaSet
metadata: {name: gated}
spec:
  placementRefs:
    - name: one-by-one
      rolloutStrategy:
        type: ProgressivePerGroup
        gates: [{name: sign-off, after: {groupIndex: 0}, approval: true}]
  manifestWorkTemplate:
    workload:
      manifests:
        - apiVersion: v1
          kind: ConfigMap
          metadata: {name: gated-probe, namespace: default, labels: {probe: drift}}
          data: {state: declared}
        - apiVersion: apps/v1
          kind: Deployment
          metadata: {name: gated, namespace: default}
          spec:
            revisionHistoryLimit: 0
            selector: {matchLabels: {app: gated}}
            template:
              metadata: {labels: {app: gated}}
              spec:
                containers: [{name: app, image: "gated:${VERSION}"}]
---
apiVersion: work.open-cluster-management.io/v1
kind: ManifestWork
metadata: {name: plain, namespace: cluster1}
spec:
  workload:
    manifests:
      - apiVersion: v1
        kind: ConfigMap
        metadata: {name: plain-probe, namespace: default, labels: {probe: drift}}
        data: {state: declared}
  manifestConfigs:
    - resourceIdentifier: {resource: configmaps, namespace: default, name: plain-probe}
      updateStrategy: {type: ServerSideApply, serverSideApply: {force: true}}
