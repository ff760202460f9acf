# Staging first, and back to the last good revision if it fails. In the sandbox, change the image's tag
# to `broken` and apply it again: only staging gets it, and a minute later is rolled back with no one acting.
apiVersion: cluster.open-cluster-management.io/v1beta1
kind: Placement
metadata:
  name: checkout
spec:
  decisionStrategy:
    groupStrategy:
      decisionGroups:
        - groupName: canary
          groupClusterSelector:
            labelSelector:
              matchLabels:
                env: staging
---
apiVersion: work.open-cluster-management.io/v1alpha1
kind: ManifestWorkReplicaSet
metadata:
  name: checkout
spec:
  placementRefs:
    - name: checkout
      rolloutStrategy:
        type: ProgressivePerGroup
        progressivePerGroup:
          mandatoryDecisionGroups:
            - groupName: canary
          progressDeadline: 5m
        failureStrategy: AbortAll
  clusterValues:
    - name: cluster
      from: Name
  overrides:
    - clusterSelector:
        labelSelector:
          matchLabels:
            env: prod
      mergePatch:
        spec:
          replicas: 2
  manifestWorkTemplate:
    workload:
      manifests:
        - apiVersion: apps/v1
          kind: Deployment
          metadata:
            name: checkout
            namespace: default
          spec:
            replicas: 1
            progressDeadlineSeconds: 60
            selector:
              matchLabels:
                app: checkout
            template:
              metadata:
                labels:
                  app: checkout
              spec:
                containers:
                  - name: web
                    image: nginx:1.29
                    env:
                      - name: CLUSTER
                        value: "{{values.cluster}}"
