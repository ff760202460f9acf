apiVersion: v1
kind: ServiceAccount
metadata: {name: store}
---
apiVersion: v1
kind: Secret
metadata: {name: store}
stringData: {password: not-a-real-password}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: store
  labels: {tier: backend}
  annotations: {example.com/owner: shop}
data: {currency: EUR}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: store-probe, labels: {probe: drift}}
data: {state: declared}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: store}
spec:
  selector: {matchLabels: {app: store}}
  template:
    metadata: {labels: {app: store}}
    spec:
      serviceAccountName: store
      containers:
        - name: store
          image: store:1
          envFrom: [{configMapRef: {name: store}}, {secretRef: {name: store}}]
          ports: [{containerPort: 8080}]
          resources: {requests: {cpu: "0.1"}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: store-db}
spec:
  serviceName: store-db
  selector: {matchLabels: {app: store-db}}
  template:
    metadata: {labels: {app: store-db}}
    spec:
      containers: [{name: db, image: "db:1"}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: store-seed}
spec:
  template:
    spec:
      restartPolicy: Never
      containers: [{name: seed, image: "seed:1"}]
