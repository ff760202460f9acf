//! An add-on's permissions on the hub, and who may get its identity.

use k8s_openapi::ByteString;
use serde_json::{Value, json};
use windrose_api::cluster::{AGENT_IDENTITY_ANNOTATION, AgentIdentity};
use windrose_certs::{PrivateKey, Subject};
use windrose_sandbox::ControlPlane;

use super::{Addon, CLUSTERS, by_placements};
use crate::support::{Fleet, config_map, eventually};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
pub(super) const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

pub(super) fn role(name: &str, resource: &str) -> Value {
    json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": name},
           "rules": [{"apiGroups": [""], "resources": [resource], "verbs": ["list"]}]})
}

pub(super) fn current_cluster_permission(role: &str) -> Value {
    json!({"type": "CurrentCluster", "currentCluster": {"clusterRoleName": role}})
}

fn subject(addon: &str, cluster: &str) -> Subject {
    let group = format!("system:open-cluster-management:cluster:{cluster}:addon:{addon}");
    let user = format!("{group}:agent:{addon}-agent");
    Subject {
        user,
        groups: vec![group, format!("system:open-cluster-management:addon:{addon}")],
        units: Vec::new(),
    }
}

pub(super) async fn permissions_are_for_one_cluster_and_go_with_it(hub: &ControlPlane) {
    let fleet = Fleet::new(hub, "hub-rbac", 2).await;
    let addon = Addon::new(hub, "hub-rbac");
    let shared = json!({"type": "SingleNamespace", "singleNamespace": {"namespace": "hub-rbac",
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "hub-rbac-pods"}}});
    let permissions = json!([
        current_cluster_permission("hub-rbac-pods"),
        current_cluster_permission("hub-rbac-services"),
        shared
    ]);
    let registration = json!([{"type": "KubeClient", "kubeClient": {"hubPermissions": permissions}}]);
    let template = addon.template("1", &[config_map("app", "1")], registration).await;
    let accept = async |cluster, is_accepted: bool| {
        addon
            .hub
            .merge(&format!("{CLUSTERS}/{cluster}"), json!({"spec": {"hubAcceptsClient": is_accepted}}))
            .await
    };
    tokio::join!(accept("hub-rbac-1", true), accept("hub-rbac-2", true));
    hub.apply([role("hub-rbac-pods", "pods")]).await.unwrap();
    addon.define(&[template], by_placements(&[json!({"namespace": "hub-rbac", "name": "all"})])).await;
    addon
        .until_condition(
            "hub-rbac-1",
            "RegistrationApplied",
            "False SetPermissionFailed: the ClusterRole hub-rbac-services does not",
        )
        .await;
    hub.apply([role("hub-rbac-services", "services")]).await.unwrap();
    for cluster in ["hub-rbac-1", "hub-rbac-2"] {
        addon.until_condition(cluster, "RegistrationApplied", "True SetPermissionApplied").await;
    }

    let until_allowed = async |Subject { user, groups, .. }, resource, namespace, expected: bool| {
        let attributes = json!({"verb": "list", "resource": resource, "namespace": namespace});
        let review = json!({"spec": {"user": user, "groups": groups, "resourceAttributes": attributes}});
        eventually(async || {
            let answer =
                addon.hub.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review.clone()).await;
            anyhow::ensure!(answer["status"]["allowed"] == expected, "{answer}");
            Ok(())
        })
        .await;
    };
    let comes_to = async |cluster, resource, namespace, expected| {
        until_allowed(subject("hub-rbac", cluster), resource, namespace, expected).await;
    };
    for cluster in ["hub-rbac-1", "hub-rbac-2"] {
        for (resource, namespace) in [("pods", cluster), ("services", cluster), ("pods", "hub-rbac")] {
            comes_to(cluster, resource, namespace, true).await;
        }
    }
    comes_to("hub-rbac-1", "pods", "hub-rbac-2", false).await;
    let usual = format!(
        "{RBAC}/namespaces/hub-rbac-1/rolebindings/open-cluster-management:hub-rbac:clusterrole:agent"
    );
    addon.until_field(&usual, "/roleRef/name", "hub-rbac-pods").await;
    for is_accepted in [false, true] {
        accept("hub-rbac-2", is_accepted).await;
        comes_to("hub-rbac-2", "pods", "hub-rbac-2", is_accepted).await;
        comes_to("hub-rbac-2", "pods", "hub-rbac", is_accepted).await;
    }
    fleet.leave(1).await;
    comes_to("hub-rbac-1", "pods", "hub-rbac", false).await;
    comes_to("hub-rbac-2", "pods", "hub-rbac", true).await;

    // Each agent that is approved under the cluster's name ends the certificates that the one before it obtained.
    let mut earlier = subject("hub-rbac", "hub-rbac-2");
    for agent in ["first", "second"] {
        let identity = AgentIdentity { agent: Some(agent.to_owned()), since: jiff::Timestamp::now() };
        let patch = json!({"metadata": {"annotations": {AGENT_IDENTITY_ANNOTATION: identity.annotation()}}});
        addon.hub.merge(&format!("{CLUSTERS}/hub-rbac-2"), patch).await;
        let mut current = subject("hub-rbac", "hub-rbac-2");
        current.groups.push(format!("{}:issued-to:{agent}", current.groups[0]));
        let groups = "/status/registrations/0/subject/groups";
        addon.until_field(&addon.on("hub-rbac-2"), groups, json!(current.groups)).await;
        until_allowed(earlier, "pods", "hub-rbac", false).await;
        until_allowed(current.clone(), "pods", "hub-rbac", true).await;
        earlier = current;
    }
}

pub(super) async fn only_the_clusters_agent_gets_the_add_ons_identity(hub: &ControlPlane) {
    let addon = Addon::new(hub, "signed");
    let cluster = &Fleet::new(hub, "signed", 1).await.cluster(1);
    let template = addon.template("1", &[config_map("app", "1")], json!([{"type": "KubeClient"}])).await;
    addon.define(&[template], json!({})).await;
    addon.hub.merge(&format!("{CLUSTERS}/{cluster}"), json!({"spec": {"hubAcceptsClient": true}})).await;
    addon.enable(cluster).await;
    addon.until_condition(cluster, "RegistrationApplied", "True").await;

    let own = subject("signed", cluster);
    let client = "kubernetes.io/kube-apiserver-client";
    let with_extra_group =
        Subject { groups: [own.groups.clone(), vec!["admins".to_owned()]].concat(), ..own.clone() };
    let cases = [
        ("addon-by-another-cluster", "signed-11", &own, client),
        ("addon-with-an-extra-group", cluster, &with_extra_group, client),
        ("addon-for-another-cluster", cluster, &subject("signed", "signed-2"), client),
        ("addon-for-another-signer", cluster, &own, "example.com/other"),
        ("addon-right", cluster, &own, client),
    ];
    for (name, requester, subject, signer) in cases {
        let pem = PrivateKey::generate().unwrap().request(subject, &[]).unwrap();
        let labels = json!({"open-cluster-management.io/cluster-name": cluster,
            "open-cluster-management.io/addon-name": "signed"});
        let request = json!({"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest",
            "metadata": {"name": name, "labels": labels},
            "spec": {"request": ByteString(pem.into()), "signerName": signer, "usages": ["client auth"]}});
        let group = format!("system:open-cluster-management:{requester}");
        let user = format!("--as={group}:agent");
        let group = format!("--as-group={group}");
        hub.kubectl_with_input(
            ["create", "-f", "-", &user, &group, "--as-group=system:masters"],
            &request.to_string(),
        )
        .await
        .unwrap();
    }
    // Signing requests are reconciled in the order of their creation.
    addon.until_field(&format!("{REQUESTS}/addon-right"), "/status/conditions/0/type", "Approved").await;
    let own = format!("{REQUESTS}?labelSelector=open-cluster-management.io/addon-name%3Dsigned");
    let mut decided = addon.hub.list(&own).await.unwrap();
    decided.retain(|request| request["status"] != json!({}));
    assert_eq!(decided.len(), 1, "{decided:?}");
}

pub(super) async fn an_add_on_has_one_open_request_to_a_signer(hub: &ControlPlane) {
    let addon = Addon::new(hub, "fickle");
    let labels = json!({"open-cluster-management.io/addon-name": "fickle", "open-cluster-management.io/cluster-name": "a"});
    for number in 0..15 {
        let pem =
            PrivateKey::generate().unwrap().request(&subject("fickle", &number.to_string()), &[]).unwrap();
        let spec = json!({"request": ByteString(pem.into()), "signerName": "example.com/a", "usages": ["client auth"]});
        let metadata = json!({"name": format!("addon-fickle-{number}"), "labels": labels});
        addon.hub.create(REQUESTS, json!({"metadata": metadata, "spec": spec})).await;
    }
    eventually(async || {
        let open = addon
            .hub
            .list(&format!("{REQUESTS}?labelSelector=open-cluster-management.io/addon-name%3Dfickle"))
            .await?;
        anyhow::ensure!(open.len() == 1, "{} are open", open.len());
        Ok(())
    })
    .await;
}
