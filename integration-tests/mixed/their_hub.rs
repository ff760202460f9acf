//! Windrose's agents under Open Cluster Management's controllers and its gRPC server.
//!
//! The definitions and the admission on that hub stay Windrose's, as its programs carry none.

use serde_json::json;
use windrose_api::cluster::BOOTSTRAP_ACCOUNT;
use windrose_sandbox::{Launch, Options, SYSTEM_NAMESPACE, Sandbox};

use super::scene::{AGENT_NAMESPACE, GRPC, KUBE, Logs, Scene};
use super::their_source;
use crate::agent::case::cluster_grant;
use crate::agent::drivers::Brokers;
use crate::support::{BINARY, upstream};

fn agent(scene: &Scene, cluster: &str) -> Launch {
    (scene.sandbox.lab().windrose(cluster, BINARY, ["agent"]).unwrap())
        .args(["--disable-leader-election", "--namespace", AGENT_NAMESPACE])
        .flag("--spoke-kubeconfig", scene.plane(cluster).kubeconfig())
}

#[tokio::test]
async fn our_agents_join_it_and_carry_rollouts_and_an_add_on() {
    let Some(binaries) = upstream::binaries() else { return };
    // Its gRPC server listens on every address.
    if !upstream::is_in_closed_network().await {
        return;
    }
    let sandbox = Sandbox::start(&Options { clusters: 0, ..Options::new(BINARY) }, |_| {}).await.unwrap();
    for service in ["registration", "placement", "fanout", "status", "addon"] {
        sandbox.process(service).unwrap().stop().await.unwrap();
    }
    let scene = &Scene::new(sandbox, binaries).await;
    let lab = scene.sandbox.lab();
    let hub = scene.sandbox.hub();
    let Brokers { serving, signer, .. } = Brokers::new(lab).unwrap();
    let address = lab.address().unwrap();
    let settings = json!({
        "server_bind_port": address.port().to_string(),
        "tls_cert_file": serving.cert_file, "tls_key_file": serving.key_file, "client_ca_file": signer[0],
    });
    let invited = format!("system:serviceaccount:{SYSTEM_NAMESPACE}:{BOOTSTRAP_ACCOUNT}");
    // Its add-on manager believes who has asked for a certificate only on the word of this account.
    let account = ("open-cluster-management-hub", "grpc-server-sa");
    let server = hub.service_account(account.0, account.1).await.unwrap();
    let everything = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
    hub.apply(cluster_grant("grpc-server", account, &everything)).await.unwrap();
    let controllers = [
        (scene.upstream("registration", "registration controller", hub))
            .args([
                "--enabled-registration-drivers=csr,grpc",
                "--feature-gates=ManagedClusterAutoApproval=true",
            ])
            .args(["--auto-approved-csr-users", &invited, "--auto-approved-grpc-users", &invited])
            .flag("--grpc-ca-file", &signer[0])
            .flag("--grpc-key-file", &signer[1]),
        scene.upstream("placement", "placement controller", hub),
        scene.upstream("addon", "addon manager", hub),
        (scene.upstream("server", "server grpc", hub))
            .flag("--kubeconfig", server.kubeconfig())
            .flag("--server-config", scene.file("server.yaml", &settings.to_string())),
    ];
    let fan_out = Logs(vec![scene.work_manager("work").spawn().unwrap()]);
    let mut running = Logs(controllers.map(|it| it.spawn().unwrap()).into());

    for name in [KUBE, GRPC] {
        if name == GRPC {
            scene.widen_invitations().await;
        }
        let joining = scene.joining(agent(scene, name), name, (address, &serving.ca_file)).await;
        running.0.push(joining.spawn().unwrap());
        scene.until_available(name).await;
    }
    scene.rolls_out("as-works", &[KUBE, GRPC]).await;
    scene.runs_an_add_on().await;
    scene.renews_its_lease(GRPC).await;
    assert!(!running.0.last().unwrap().log().contains("cannot renew the lease"));

    drop(fan_out);
    Box::pin(their_source::talks_to_our_agent_over_mqtt(scene)).await;
}
