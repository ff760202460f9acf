# An add-on that runs on every cluster, reads its own cluster's ConfigMaps on the hub, and says
# goodbye before it is removed. docs/addons.md shows how to try it.
apiVersion: cluster.open-cluster-management.io/v1beta1
kind: Placement
metadata:
  name: everywhere
spec: {}
---
apiVersion: addon.open-cluster-management.io/v1beta1
kind: ClusterManagementAddOn
metadata:
  name: greeter
spec:
  defaultConfigs:
    - group: addon.open-cluster-management.io
      resource: addontemplates
      name: greeter
    - group: addon.open-cluster-management.io
      resource: addondeploymentconfigs
      namespace: default
      name: greeter
  # With no type this is Manual, and waits for `windrose addon enable greeter --placement everywhere`.
  installStrategy:
    placements:
      - namespace: default
        name: everywhere
        rolloutStrategy:
          type: Progressive
          progressive:
            maxConcurrency: 1
            minSuccessTime: 2s
            progressDeadline: 2m
---
apiVersion: addon.open-cluster-management.io/v1beta1
kind: AddOnDeploymentConfig
metadata:
  name: greeter
spec:
  agentInstallNamespace: greeter
  customizedVariables:
    - name: TAG
      value: "1.36"
    - name: REPLICAS
      value: "1"
    - name: GREETING
      value: Say "hello"
---
apiVersion: addon.open-cluster-management.io/v1beta1
kind: AddOnTemplate
metadata:
  name: greeter
spec:
  addonName: greeter
  registration:
    - type: KubeClient
      kubeClient:
        hubPermissions:
          - type: CurrentCluster
            currentCluster:
              clusterRoleName: greeter
  agentSpec:
    workload:
      manifests:
        - apiVersion: v1
          kind: Namespace
          metadata:
            name: greeter
        - apiVersion: apps/v1
          kind: Deployment
          metadata:
            name: greeter
            namespace: greeter
          spec:
            replicas: "{{REPLICAS:integer}}"
            selector:
              matchLabels:
                app: greeter
            template:
              metadata:
                labels:
                  app: greeter
              spec:
                containers:
                  - name: greeter
                    image: busybox:{{TAG}}
                    command: [sh, -c, 'while echo "$GREETING"; do sleep 60; done']
                    env:
                      - name: GREETING
                        value: "{{GREETING}} from {{CLUSTER_NAME}}"
        - apiVersion: batch/v1
          kind: Job
          metadata:
            name: goodbye
            namespace: greeter
            annotations:
              addon.open-cluster-management.io/addon-pre-delete: ""
          spec:
            template:
              spec:
                restartPolicy: Never
                containers:
                  - name: goodbye
                    image: busybox:1.36
                    command: [echo, "Goodbye from {{CLUSTER_NAME}}"]
