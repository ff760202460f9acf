//! Which lists are merged item by item, and what tells their items apart.

use std::collections::HashMap;

use serde_json::Value;

use crate::cluster::Kind;

/// How the lists of an object are merged. As with `kubectl apply`, those of a custom resource are replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ListStrategy {
    Replaced,
    OfService,
    OfOtherBuiltIn,
}

/// What identifies an item of a merged list, like Kubernetes' `patchMergeKey`.
#[derive(Clone, Copy)]
pub(super) enum MergeKey {
    Field(&'static str),
    /// The field with the port's number, together with the protocol.
    Port(&'static str),
    /// The items are strings.
    Value,
}

impl ListStrategy {
    pub(super) fn of(kind: &Kind) -> Self {
        match kind.group_kind() {
            ("", "Service") => Self::OfService,
            _ if kind.is_built_in() => Self::OfOtherBuiltIn,
            _ => Self::Replaced,
        }
    }

    /// The merge key of the list `field`, which is inside the field `parent` or one of its items. `None` if the list is
    /// replaced whole.
    pub(super) fn merge_key(self, parent: &str, field: &str) -> Option<MergeKey> {
        Some(match (parent, field) {
            ("metadata", "finalizers") => MergeKey::Value,
            _ if self == Self::Replaced => return None,
            ("spec", "ports") if self == Self::OfService => MergeKey::Port("port"),
            ("containers" | "initContainers", "ports") => MergeKey::Port("containerPort"),
            (
                _,
                "containers" | "initContainers" | "env" | "volumes" | "resourceClaims" | "schedulingGates",
            )
            | (_, "imagePullSecrets")
            | ("", "secrets" | "webhooks") => MergeKey::Field("name"),
            (_, "volumeMounts") => MergeKey::Field("mountPath"),
            (_, "volumeDevices") => MergeKey::Field("devicePath"),
            (_, "hostAliases") => MergeKey::Field("ip"),
            (_, "topologySpreadConstraints") => MergeKey::Field("topologyKey"),
            _ => return None,
        })
    }
}

impl MergeKey {
    /// One distinct key for each item. Charts repeat `env` names, so a second `B` is `B#2`.
    pub(super) fn of_items(self, items: &[Value]) -> Vec<String> {
        let mut counts = HashMap::<String, u32>::new();
        let distinct = |key: String| {
            let count = counts.entry(key.clone()).or_default();
            *count += 1;
            if *count == 1 { key } else { format!("{key}#{count}") }
        };
        items.iter().map(|item| self.of_item(item)).map(distinct).collect()
    }

    fn of_item(self, item: &Value) -> String {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match self {
            Self::Field(field) => text(&item[field]),
            Self::Port(field) => {
                let protocol = item["protocol"].as_str().filter(|name| !name.is_empty()).unwrap_or("TCP");
                format!("{}/{protocol}", text(&item[field]))
            }
            Self::Value => text(item),
        }
    }
}
