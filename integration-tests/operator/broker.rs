//! The registration driver `grpc`, with the flags, files and rights that the operators give each process.

use std::net::SocketAddr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::hosted::MANAGER;
use super::*;

const RELAY: &str = "open-cluster-management-relay";

pub(super) struct Broker {
    process: Process,
    address: SocketAddr,
}

pub(super) async fn start(lab: &Lab, at_home: &Rest) -> Broker {
    let (launch, address) =
        (as_process(lab, at_home, "hosted", "windrose-broker").await, lab.address().unwrap());
    Broker { process: launch.flag("--listen", address.to_string()).start().await.unwrap(), address }
}

impl Broker {
    pub(super) async fn serves_an_agent_and_is_turned_off(
        self,
        lab: &Lab,
        home: &ControlPlane,
        hub: &ControlPlane,
    ) {
        let (at_home, on_hub, klusterlet) = (Rest::of(home), Rest::of(hub), format!("{KLUSTERLETS}/relay"));
        let spec = json!({
            "clusterName": "relay",
            "namespace": RELAY,
            "deployOption": {"mode": "Singleton"},
            "registrationConfiguration": {"registrationDriver": {"authType": "grpc"}},
        });
        at_home.create(KLUSTERLETS, installation("Klusterlet", "relay", &spec)).await;
        says(&at_home, &klusterlet, "Applied", "True").await;
        let bundle = at_home.get("/api/v1/namespaces/hosted/configmaps/ca-bundle-configmap").await.unwrap();
        let token = hub.kubectl(["-n", "hosted", "create", "token", "windrose-bootstrap"]).await.unwrap();
        let config = json!({
            "url": self.address.to_string(),
            "caData": BASE64_STANDARD.encode(bundle["data"]["ca-bundle.crt"].as_str().unwrap()),
            "token": token.trim(),
        });
        put_secret(home, RELAY, "bootstrap-hub-kubeconfig", "config.yaml", &config.to_string()).await;
        says(&at_home, &klusterlet, "HubConnectionDegraded", "True BootstrapSecretFunctional").await;

        let credentials = home.service_account(RELAY, "relay-work-sa").await.unwrap();
        let agent = as_process(lab, &at_home, RELAY, "relay-agent").await;
        let agent =
            agent.flag("--hub-kubeconfig-dir", lab.scratch().join("relay-agent/spoke/hub-kubeconfig"));
        let agent = agent.flag("--kubeconfig", credentials.kubeconfig()).start().await.unwrap();
        says(&at_home, &klusterlet, "HubConnectionDegraded", "False HubConnectionFunctional").await;
        agents::deliver(&on_hub, "relay", "relayed").await;
        for process in [agent, self.process] {
            process.stop().await.unwrap();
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
            goes(rest, &path).await;
        }
        let registration = at_home.get(&deployment("hosted", "windrose-registration")).await.unwrap();
        assert!(!registration["spec"].to_string().contains("signer-secret"));
    }
}
