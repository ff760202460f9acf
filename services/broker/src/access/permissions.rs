//! The permission that each call needs. Where there are several, any one of them will do.

use std::fmt;

use k8s_openapi::api::authorization::v1::ResourceAttributes;
use k8s_openapi::api::rbac::v1::PolicyRule;
use windrose_api::cluster::CLUSTER_LEASE;
use windrose_cloudevents::{Action, DataType, EventType, Subresource};

const CLUSTER_GROUP: &str = "cluster.open-cluster-management.io";

/// One RBAC permission, which a caller needs in its cluster's namespace or cluster-wide.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AgentPermission {
    verb: &'static str,
    group: &'static str,
    resource: &'static str,
    subresource: &'static str,
    name: String,
}

impl AgentPermission {
    /// The permissions to open a stream, and to keep getting its events.
    pub(crate) fn to_subscribe(data: DataType, cluster: &str) -> Vec<Self> {
        Self::to_read("watch", data, cluster)
    }

    /// The permissions to send an event about the object of this name.
    pub(crate) fn to_publish(kind: EventType, cluster: &str, name: &str) -> Vec<Self> {
        let permission = |verb| {
            let permission = Self::on(verb, kind.data, cluster);
            match (kind.data, kind.part) {
                (DataType::Tokens, _) => Self { name: name.to_owned(), ..permission },
                (_, Subresource::Status) => Self { subresource: "status", ..permission },
                (_, Subresource::Spec) => permission,
            }
        };
        match kind.action {
            Action::Resync => Self::to_read("list", kind.data, cluster),
            Action::BundleRequest if kind.data == DataType::Works => {
                Self::to_read("list", kind.data, cluster)
            }
            Action::Create => vec![permission("create")],
            Action::Delete => vec![permission("delete")],
            Action::Update
            | Action::ResyncResponse
            | Action::ResyncEnd
            | Action::BundleRequest
            | Action::BundleResponse => {
                vec![permission("update"), permission("patch")]
            }
        }
    }

    pub(crate) fn to_join_cluster_set(cluster_set: &str) -> Self {
        let group = CLUSTER_GROUP;
        let resource = "managedclustersets";
        Self { verb: "create", group, resource, subresource: "join", name: cluster_set.to_owned() }
    }

    fn to_read(verb: &'static str, data: DataType, cluster: &str) -> Vec<Self> {
        let on = |verb, data| Self::on(verb, data, cluster);
        match data {
            // A stream has one cluster's objects only, so `get` is enough. Windrose's agents and join tokens may not
            // list these kinds.
            DataType::Clusters | DataType::SigningRequests => vec![on(verb, data), on("get", data)],
            // This stream carries only the tokens that its subscriber has requested.
            DataType::Tokens => vec![on("subscribe", data), on(verb, DataType::Addons)],
            _ => vec![on(verb, data)],
        }
    }

    fn on(verb: &'static str, data: DataType, cluster: &str) -> Self {
        let (group, resource, subresource, name) = match data {
            DataType::Works => ("work.open-cluster-management.io", "manifestworks", "", ""),
            DataType::Clusters => (CLUSTER_GROUP, "managedclusters", "", cluster),
            DataType::SigningRequests => ("certificates.k8s.io", "certificatesigningrequests", "", ""),
            DataType::Leases => ("coordination.k8s.io", "leases", "", CLUSTER_LEASE),
            DataType::Events => ("events.k8s.io", "events", "", ""),
            DataType::Addons | DataType::BetaAddons => {
                ("addon.open-cluster-management.io", "managedclusteraddons", "", "")
            }
            DataType::Tokens => ("", "serviceaccounts", "token", ""),
        };
        Self { verb, group, resource, subresource, name: name.to_owned() }
    }

    /// The namespace in which the permission is needed. Empty for a cluster-scoped kind, which no RoleBinding can
    /// grant.
    pub(super) fn namespace<'a>(&self, cluster: &'a str) -> &'a str {
        if self.group == CLUSTER_GROUP || self.resource == "certificatesigningrequests" {
            ""
        } else {
            cluster
        }
    }

    pub(super) fn is_granted_by(&self, rule: &PolicyRule) -> bool {
        let covers = |list: &[String], wanted: &str| list.iter().any(|entry| entry == "*" || entry == wanted);
        let is_resource = |rule_resource: &String| match rule_resource.split_once('/') {
            None => rule_resource == "*" || (rule_resource == self.resource && self.subresource.is_empty()),
            Some((resource, subresource)) => {
                !subresource.is_empty()
                    && subresource == self.subresource
                    && ["*", self.resource].contains(&resource)
            }
        };
        let names = rule.resource_names.as_deref().unwrap_or_default();
        covers(&rule.verbs, self.verb)
            && covers(rule.api_groups.as_deref().unwrap_or_default(), self.group)
            && rule.resources.iter().flatten().any(is_resource)
            && (names.is_empty() || names.contains(&self.name))
    }

    pub(super) fn attributes(&self, cluster: &str) -> ResourceAttributes {
        let [verb, group, resource, subresource, name, namespace] =
            [self.verb, self.group, self.resource, self.subresource, &self.name, self.namespace(cluster)]
                .map(|field| Some(field.into()));
        ResourceAttributes { verb, group, resource, subresource, name, namespace, ..Default::default() }
    }
}

impl fmt::Display for AgentPermission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.subresource.is_empty() { "" } else { "/" };
        write!(f, "{} {}{slash}{}", self.verb, self.resource, self.subresource)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Like `verb resource/subresource namespace:name`.
    fn written(permissions: &[AgentPermission]) -> String {
        let each = permissions.iter().map(|permission| {
            format!("{permission} {}:{}", permission.attributes("a").namespace.unwrap(), permission.name)
        });
        each.collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn each_call_needs_its_verb_on_its_kind() {
        use Action::*;
        use DataType::*;
        for (kind, expected) in [
            (Works.spec(Resync), "list manifestworks a:"),
            (Works.spec(Delete), "delete manifestworks a:"),
            (Works.status(Update), "update manifestworks/status a:, patch manifestworks/status a:"),
            (Clusters.spec(Create), "create managedclusters :a"),
            (Clusters.status(Update), "update managedclusters/status :a, patch managedclusters/status :a"),
            (SigningRequests.spec(Create), "create certificatesigningrequests :"),
            (Leases.spec(Resync), "list leases a:managed-cluster-lease"),
            (Events.spec(Update), "update events a:, patch events a:"),
            (BetaAddons.spec(Resync), "list managedclusteraddons a:"),
            (Tokens.spec(Create), "create serviceaccounts/token a:x"),
        ] {
            assert_eq!(written(&AgentPermission::to_publish(kind, "a", "x")), expected);
        }
        for (data, expected) in [
            (Works, "watch manifestworks a:"),
            (Clusters, "watch managedclusters :a, get managedclusters :a"),
            (Tokens, "subscribe serviceaccounts/token a:, watch managedclusteraddons a:"),
        ] {
            assert_eq!(written(&AgentPermission::to_subscribe(data, "a")), expected);
        }
    }
}
