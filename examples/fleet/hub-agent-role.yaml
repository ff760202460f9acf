# Lets the agent on the hub's own cluster create apps there. Apply it once, with kubectl.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fleet-apps
  labels:
    open-cluster-management.io/aggregate-to-work: "true"
rules:
  - apiGroups: [work.open-cluster-management.io]
    resources: [manifestworkreplicasets]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [cluster.open-cluster-management.io]
    resources: [placements]
    verbs: [get, list, watch, create, update, patch, delete]
  # The apps then run as administrator, as if an administrator of the hub had deployed them.
  - apiGroups: [work.open-cluster-management.io]
    resources: [manifestworks]
    verbs: [execute-as]
