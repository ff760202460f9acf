apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: orders.shop.example.com
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: shop.example.com
  scope: Namespaced
  names: {kind: Order, plural: orders}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, description: "Version {{ .Values.version }}"}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: shop
value: 10
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: shop
  annotations:
webhooks:
  - name: orders.shop.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: {{ .Values.version }}
    clientConfig:
      service: {namespace: {{ .Release.Namespace }}, name: web}
    rules:
      - {apiGroups: [shop.example.com], apiVersions: [v1], resources: [orders], operations: [CREATE]}
