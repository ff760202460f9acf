# One of the fleet's apps. Its chart is in the same repository.
apiVersion: cluster.open-cluster-management.io/v1beta1
kind: Placement
metadata:
  name: welcome
  labels: {windrose.dev/app: welcome}
spec: {}
---
apiVersion: work.open-cluster-management.io/v1alpha1
kind: ManifestWorkReplicaSet
metadata:
  name: welcome
  labels: {windrose.dev/app: welcome}
spec:
  placementRefs:
    - name: welcome
  clusterValues:
    - {name: region, from: Label, key: region, default: nowhere}
  source:
    git:
      url: https://example.com/fleet.git
      path: charts/greeter
    helm:
      values:
        - inline: |
            greeting: "hello from {{values.region}}"
