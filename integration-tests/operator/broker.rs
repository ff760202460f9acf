//! The registration driver `grpc`, with the flags, files and permissions that the operators give each process.

use std::net::SocketAddr;

use super::hosted::MANAGER;
use super::*;

const RELAY: &str = "open-cluster-management-relay";

pub(super) struct Broker {
    process: Process,
    address: SocketAddr,
}

pub(super) async fn start(process_group: &ProcessGroup, at_home: &Rest) -> Broker {
    let process_spec = as_process(process_group, at_home, "hosted", "windrose-broker").await;
    let address = process_group.reserve_address().unwrap();
    Broker { process: process_spec.flag("--listen", address.to_string()).start().await.unwrap(), address }
}

impl Broker {
    pub(super) async fn serves_an_agent_and_is_turned_off(
        self,
        process_group: &ProcessGroup,
        home: &ControlPlane,
        hub: &ControlPlane,
    ) {
        let at_home = Rest::of(home);
        let on_hub = Rest::of(hub);
        let klusterlet = format!("{KLUSTERLETS}/klusterlet");
        let spec = json!({
            "namespace": RELAY,
            "deployOption": {"mode": "Singleton"},
            "registrationConfiguration": {"clientCertExpirationSeconds": 7200},
        });
        at_home.create(KLUSTERLETS, installation("Klusterlet", "klusterlet", &spec)).await;
        wait_for_condition(&at_home, &klusterlet, "Applied", "True").await;
        let bundle = at_home.get("/api/v1/namespaces/hosted/configmaps/ca-bundle-configmap").await.unwrap();
        let ca_file = process_group.scratch().join("broker-ca.crt");
        let token = agents::join_token(hub).await;
        std::fs::write(&ca_file, bundle["data"]["ca-bundle.crt"].as_str().unwrap()).unwrap();
        let join = |broker| format!("join {token} --broker {broker} --broker-ca {}", ca_file.display());
        let mistyped = format!("{} --cluster-name relay", join(process_group.reserve_address().unwrap()));
        joining::a_mistyped_address_fails_with_its_cause(home, &mistyped).await;
        let start = async || {
            let credentials = home.service_account(RELAY, "klusterlet-work-sa").await.unwrap();
            let agent = as_process(process_group, &at_home, RELAY, "klusterlet-agent").await;
            let dir = process_group.scratch().join("klusterlet-agent/spoke/hub-kubeconfig");
            agent
                .flag("--hub-kubeconfig-dir", dir)
                .flag("--kubeconfig", credentials.kubeconfig())
                .start()
                .await
                .unwrap()
        };
        let correct = join(self.address);
        let (agent, _) = Box::pin(joining::join_and_start(home, &correct, &start)).await;
        let joined = at_home.get(&klusterlet).await.unwrap();
        let settings = &joined["spec"]["registrationConfiguration"];
        assert_eq!(
            [&settings["registrationDriver"]["authType"], &settings["clientCertExpirationSeconds"]],
            [&json!("grpc"), &json!(7200)]
        );

        wait_for_condition(&at_home, &klusterlet, "HubConnectionDegraded", "False HubConnectionFunctional")
            .await;
        agents::deliver(&on_hub, "relay", "relayed").await;
        for (args, is_taken, text) in [
            (format!("join {token}"), false, "give --broker and --broker-ca"),
            (join(process_group.reserve_address().unwrap()), false, "has not joined through"),
            (join(self.address), true, "the hub accepts it"),
        ] {
            let (succeeded, printed) = windrose(home, &args).await;
            assert!(succeeded == is_taken && printed.contains(text), "{printed}");
        }
        agent.stop().await.unwrap();
        Box::pin(joining::a_member_takes_only_a_proxy_that_works(
            home,
            RELAY,
            &correct,
            self.address,
            &start,
        ))
        .await;
        self.process.stop().await.unwrap();
        for process in [agent, self.process] {
            assert!(!process.log().contains("forbidden"), "{}", process.log());
        }

        at_home
            .merge(MANAGER, json!({"spec": {"registrationConfiguration": {"registrationDrivers": null}}}))
            .await;
        for (rest, path) in [
            (&at_home, deployment("hosted", "windrose-broker")),
            (&at_home, "/api/v1/namespaces/hosted/services/windrose-broker".to_owned()),
            (&at_home, secret("hosted", "windrose-broker-serving-cert")),
            (&on_hub, "/apis/rbac.authorization.k8s.io/v1/clusterroles/windrose-broker".to_owned()),
        ] {
            wait_until_gone(rest, &path).await;
        }
        let registration = at_home.get(&deployment("hosted", "windrose-registration")).await.unwrap();
        assert!(!registration["spec"].to_string().contains("signer-secret"));
    }
}
