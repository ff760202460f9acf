apiVersion: v1
kind: ServiceAccount
metadata:
  name: shop-hooks
  annotations:
    helm.sh/hook: pre-install,post-install,pre-upgrade,post-upgrade,pre-rollback,post-rollback,pre-delete,post-delete
    helm.sh/hook-weight: "-10"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- include "shop.hook" (dict "name" "migrate" "events" "pre-install,pre-upgrade") }}
{{- include "shop.hook" (dict "name" "certificate" "events" "pre-install,pre-upgrade" "weight" 1) }}
{{- include "shop.hook" (dict "name" "snapshot" "events" "pre-upgrade,pre-rollback" "weight" -1) }}
{{- include "shop.hook" (dict "name" "seed" "events" "post-install") }}
{{- include "shop.hook" (dict "name" "announce" "events" "post-upgrade") }}
{{- include "shop.hook" (dict "name" "restore" "events" "post-rollback") }}
{{- include "shop.hook" (dict "name" "drain" "events" "pre-delete") }}
{{- include "shop.hook" (dict "name" "deregister" "events" "post-delete") }}
{{- include "shop.hook" (dict "name" "smoke-test" "events" "test") }}
