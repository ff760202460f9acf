apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  annotations:
    {{- if not (include "shop.isFirst" .) }}
    example.com/note: second
    {{- end }}
spec:
  {{- include "shop.pods" (dict "name" "web" "Values" .Values) }}
          envFrom:
            - configMapRef: {name: settings-{{ .Values.version }}}
          env:
            - {name: MODE, value: default}
            - {name: MODE, value: tuned}
          {{- if include "shop.isFirst" . }}
          readinessProbe: {httpGet: {port: 80}}
          {{- else }}
          readinessProbe: {tcpSocket: {port: 80}}
          {{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: database
spec:
  serviceName: database
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
  {{- include "shop.pods" (dict "name" "database" "Values" .Values) }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: collector
spec:
  {{- include "shop.pods" (dict "name" "collector" "Values" .Values) }}
---
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: LoadBalancer
  selector: {app: web}
  ports:
    - {name: http, port: 8{{ .Values.version }}, targetPort: 80}
