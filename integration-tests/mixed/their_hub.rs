//! Windrose's agents under Open Cluster Management's controllers and its gRPC server.
//!
//! The definitions and the admission on that hub stay Windrose's, as its programs carry none.

use serde_json::json;
use windrose_api::cluster::BOOTSTRAP_ACCOUNT;
use windrose_sandbox::{Options, ProcessSpec, SYSTEM_NAMESPACE, Sandbox};

use super::fleet::{AGENT_NAMESPACE, GRPC, KUBE, LogsOnFailure, MixedFleet};
use crate::agent::case::cluster_grant;
use crate::agent::drivers::Brokers;
use crate::support::{BINARY, upstream};

fn agent(fleet: &MixedFleet, cluster: &str) -> ProcessSpec {
    (fleet.sandbox.process_group().windrose(cluster, BINARY, ["agent"]).unwrap())
        .args(["--disable-leader-election", "--namespace", AGENT_NAMESPACE])
        .flag("--spoke-kubeconfig", fleet.plane(cluster).kubeconfig())
}

#[tokio::test]
#[ignore = "needs OCM's programs, in WINDROSE_OCM_BINARIES"]
async fn our_agents_join_it_and_carry_rollouts_and_an_add_on() {
    let binaries = upstream::binaries();
    // OCM's gRPC server listens on every address.
    if !upstream::is_in_closed_network().await {
        return;
    }
    let sandbox = Sandbox::start(&Options { clusters: 0, ..Options::new(BINARY) }, |_| {}).await.unwrap();
    for service in ["registration", "placement", "fanout", "status", "addon"] {
        sandbox.process(service).unwrap().stop().await.unwrap();
    }
    let fleet = &MixedFleet::new(sandbox, binaries).await;
    let process_group = fleet.sandbox.process_group();
    let hub = fleet.sandbox.hub();
    let Brokers { serving, signer, .. } = Brokers::new(process_group).unwrap();
    let address = process_group.reserve_address().unwrap();
    let settings = json!({
        "server_bind_port": address.port().to_string(),
        "tls_cert_file": serving.cert_file, "tls_key_file": serving.key_file, "client_ca_file": signer[0],
    });
    let bootstrap_user = format!("system:serviceaccount:{SYSTEM_NAMESPACE}:{BOOTSTRAP_ACCOUNT}");
    // OCM's add-on manager trusts only this account to say who has requested a certificate.
    let account = ("open-cluster-management-hub", "grpc-server-sa");
    let server = hub.service_account(account.0, account.1).await.unwrap();
    let everything = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]);
    hub.apply(cluster_grant("grpc-server", account, &everything)).await.unwrap();
    let controllers = [
        (fleet.upstream("registration", "registration controller", hub))
            .args([
                "--enabled-registration-drivers=csr,grpc",
                "--feature-gates=ManagedClusterAutoApproval=true",
            ])
            .args([
                "--auto-approved-csr-users",
                &bootstrap_user,
                "--auto-approved-grpc-users",
                &bootstrap_user,
            ])
            .flag("--grpc-ca-file", &signer[0])
            .flag("--grpc-key-file", &signer[1]),
        fleet.upstream("placement", "placement controller", hub),
        fleet.upstream("addon", "addon manager", hub),
        (fleet.upstream("server", "server grpc", hub))
            .flag("--kubeconfig", server.kubeconfig())
            .flag("--server-config", fleet.file("server.yaml", &settings.to_string())),
    ];
    let _fan_out = LogsOnFailure(vec![fleet.work_manager("work").spawn().unwrap()]);
    let mut running = LogsOnFailure(controllers.map(|controller| controller.spawn().unwrap()).into());

    for name in [KUBE, GRPC] {
        if name == GRPC {
            fleet.widen_join_permissions().await;
        }
        let joining = fleet.with_join_flags(agent(fleet, name), name, (address, &serving.ca_file)).await;
        running.0.push(joining.spawn().unwrap());
        fleet.until_available(name).await;
    }
    fleet.rolls_out("as-works", &[KUBE, GRPC]).await;
    fleet.runs_an_add_on().await;
    fleet.renews_its_lease(GRPC).await;
    assert!(!running.0.last().unwrap().log().contains("cannot renew the lease"));
}
