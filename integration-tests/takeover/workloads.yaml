# What the fleet runs: a paced rollout, a template add-on, and a plain work.
apiVersion: cluster.open-cluster-management.io/v1beta2
kind: ManagedClusterSetBinding
metadata: {namespace: default, name: default}
spec: {clusterSet: default}
---
apiVersion: cluster.open-cluster-management.io/v1beta1
kind: Placement
metadata: {namespace: default, name: all}
spec: {}
---
apiVersion: work.open-cluster-management.io/v1alpha1
kind: ManifestWorkReplicaSet
metadata: {namespace: default, name: shop}
spec:
  placementRefs:
    - name: all
      rolloutStrategy: {type: Progressive, progressive: {maxConcurrency: 1}}
  manifestWorkTemplate:
    manifestConfigs:
      - resourceIdentifier: {group: apps, resource: deployments, namespace: shop, name: shop}
        conditionRules:
          - condition: Progressing
            type: CEL
            celExpressions: ["!has(object.status.observedGeneration) || object.status.observedGeneration != object.metadata.generation"]
      - resourceIdentifier: {group: apps, resource: deployments, namespace: shop, name: cache}
        updateStrategy: {type: ServerSideApply}
    workload:
      manifests:
        - {apiVersion: v1, kind: Namespace, metadata: {name: shop}}
        - {apiVersion: v1, kind: ServiceAccount, metadata: {namespace: shop, name: shop}}
        - {apiVersion: v1, kind: ConfigMap, metadata: {namespace: shop, name: shop}, data: {currency: EUR}}
        - {apiVersion: v1, kind: Secret, metadata: {namespace: shop, name: shop}, stringData: {key: value}}
        - apiVersion: v1
          kind: Service
          metadata: {namespace: shop, name: shop}
          spec: {selector: {app: shop}, ports: [{port: 80}]}
        - apiVersion: apps/v1
          kind: Deployment
          metadata: {namespace: shop, name: shop, annotations: {team: sales}}
          spec:
            selector: {matchLabels: {app: shop}}
            template:
              metadata: {labels: {app: shop}}
              spec: {containers: [{name: shop, image: "shop:VERSION", resources: {requests: {cpu: "0.5"}}}]}
        - apiVersion: apps/v1
          kind: Deployment
          metadata: {namespace: shop, name: cache}
          spec:
            selector: {matchLabels: {app: cache}}
            template:
              metadata: {labels: {app: cache}}
              spec: {containers: [{name: cache, image: "cache:1"}]}
---
apiVersion: work.open-cluster-management.io/v1
kind: ManifestWork
metadata: {namespace: cluster1, name: plain}
spec:
  manifestConfigs:
    - resourceIdentifier: {group: apps, resource: deployments, namespace: default, name: scaled}
      updateStrategy:
        type: ServerSideApply
        serverSideApply:
          fieldManager: work-agent-scaled
          ignoreFields: [{condition: OnSpokePresent, jsonPaths: [.spec.replicas]}]
  workload:
    manifests:
      - apiVersion: apps/v1
        kind: Deployment
        metadata: {namespace: default, name: scaled}
        spec:
          replicas: 2
          selector: {matchLabels: {app: scaled}}
          template:
            metadata: {labels: {app: scaled}}
            spec: {containers: [{name: scaled, image: "scaled:1"}]}
      - apiVersion: batch/v1
        kind: Job
        metadata: {namespace: default, name: once}
        spec: {template: {spec: {restartPolicy: Never, containers: [{name: once, image: "once:1"}]}}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: greeter}
rules: [{apiGroups: [""], resources: [configmaps], verbs: [get]}]
---
apiVersion: addon.open-cluster-management.io/v1alpha1
kind: AddOnDeploymentConfig
metadata: {namespace: default, name: greeter}
spec:
  agentInstallNamespace: greeter
  customizedVariables: [{name: TAG, value: "1"}]
---
apiVersion: addon.open-cluster-management.io/v1alpha1
kind: AddOnTemplate
metadata: {name: greeter}
spec:
  addonName: greeter
  registration:
    - type: KubeClient
      kubeClient: {hubPermissions: [{type: CurrentCluster, currentCluster: {clusterRoleName: greeter}}]}
  agentSpec:
    workload:
      manifests:
        - {apiVersion: v1, kind: Namespace, metadata: {name: greeter}}
        - apiVersion: apps/v1
          kind: Deployment
          metadata: {namespace: greeter, name: greeter}
          spec:
            replicas: 1
            selector: {matchLabels: {app: greeter}}
            template:
              metadata: {labels: {app: greeter}}
              spec:
                containers:
                  - {name: greeter, image: "greeter:{{TAG}}", env: [{name: GREETING, value: "Hello from {{CLUSTER_NAME}}"}]}
---
apiVersion: addon.open-cluster-management.io/v1beta1
kind: ClusterManagementAddOn
metadata:
  name: greeter
  annotations: {addon.open-cluster-management.io/lifecycle: addon-manager}
spec:
  defaultConfigs:
    - {group: addon.open-cluster-management.io, resource: addontemplates, name: greeter}
    - {group: addon.open-cluster-management.io, resource: addondeploymentconfigs, namespace: default, name: greeter}
  installStrategy: {type: Placements, placements: [{namespace: default, name: all}]}
