//! The broker as the operator renders it for a work driver that dials out.

use std::fs;
use std::path::Path;

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_api::HubService;
use windrose_install::hub::{CA_BUNDLE, CA_BUNDLE_KEY, HubFacts, HubInstallation, WORK_DRIVER_SECRET};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{Process, SYSTEM_NAMESPACE, Sandbox};

use super::{DirectFixture, REPLICA_SETS, WORKS};
use crate::broker::relay::Relay;
use crate::broker::until_logged;
use crate::support::{BINARY, eventually};

/// The rendered broker replaces the sandbox's, and gets that broker's config file in its Secret.
pub(super) async fn it_delivers_through_mosquitto(stage: &DirectFixture) {
    let sandbox = &stage.sandbox;
    sandbox.process("broker").unwrap().stop().await.unwrap();
    let config = fs::read_to_string(sandbox.process_group().scratch().join("broker-mqtt.json")).unwrap();
    let broker = start(sandbox, "mqtt", &config).await;
    stage.roll_out("kept", "1").await;
    let mosquitto = sandbox.brokers().unwrap().mosquitto().unwrap();
    until_logged(mosquitto, &[" as work-controller-pod-mqtt "]).await;
    broker.stop().await.unwrap();
    assert!(!broker.log().contains("forbidden"), "{}", broker.log());
}

/// Continues with the replica set `kept`, as the whole fleet moves to a third party's gRPC server.
pub(super) async fn it_delivers_through_a_grpc_server(stage: &DirectFixture) {
    let sandbox = &stage.sandbox;
    let relay = Relay::start();
    let before = stage.uids("kept").await;
    let config = format!("url: {}", relay.address);
    let file = sandbox.process_group().scratch().join("relay.yaml");
    fs::write(&file, &config).unwrap();
    // Agents still register through the sandbox's address.
    let registrar = sandbox.process("broker").unwrap();
    registrar.set_flag("--work-driver", "broker");
    registrar.restart().await.unwrap();
    let _broker = start(sandbox, "grpc", &config).await;
    let fanout = sandbox.process("fanout").unwrap();
    fanout.set_flag("--work-driver", "grpc");
    fanout.stop().await.unwrap();
    fanout.restart().await.unwrap();
    for name in ["cluster1-agent", "cluster2-agent"] {
        let agent = sandbox.process(name).unwrap();
        agent.set_flag("--workload-source-driver", "grpc");
        agent.set_flag("--workload-source-config", &file);
        agent.restart().await.unwrap();
    }
    eventually(async || stage.cli().run("rollout history kept", "").await.map_err(anyhow::Error::msg)).await;

    stage.roll_out("kept", "2").await;
    assert_eq!(stage.uids("kept").await, before);
    stage.roll_out("relayed", "1").await;
    // The summary is written some time after the calls begin to answer with it.
    eventually(async || {
        let status = stage.hub.get(&format!("{REPLICA_SETS}/relayed")).await?["status"].take();
        ensure!(status["delivery"] == "Direct" && status["summary"]["available"] == 2, "{status}");
        Ok(())
    })
    .await;
    assert!(stage.hub.list(WORKS).await.unwrap().is_empty());
    assert_eq!(relay.sources(), ["mwrsctrl"]);
    stage.cli().ok("delete rollout relayed").await;
    stage.until_values("relayed", ["", ""]).await;
    stage.has_shards("relayed", "", 0).await;
}

/// Starts the broker with the pod's arguments and mounts. Only its listeners and API server access are the test's.
async fn start(sandbox: &Sandbox, driver: &str, config: &str) -> Process {
    let process_group = sandbox.process_group();
    let name = format!("pod-{driver}");
    let pod = pod(driver);
    let root = process_group.scratch().join(&name);
    let moved = |text: &Value| text.as_str().unwrap().replace("/var/run", root.to_str().unwrap());
    let container = &pod["containers"][0];
    let serving = process_group.issue_certificate(&name).unwrap();
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let stored = json!({
        HubService::Broker.certificate_secret():
            {"tls.crt": read(&serving.cert_file), "tls.key": read(&serving.key_file)},
        CA_BUNDLE: {CA_BUNDLE_KEY: read(&serving.ca_file)},
        WORK_DRIVER_SECRET: {"config.yaml": config},
    });
    for mount in container["volumeMounts"].as_array().unwrap() {
        let volume =
            pod["volumes"].as_array().unwrap().iter().find(|volume| volume["name"] == mount["name"]).unwrap();
        let folder = moved(&mount["mountPath"]);
        fs::create_dir_all(&folder).unwrap();
        if volume["configMap"]["optional"] != true {
            let source = volume["secret"]["secretName"].as_str().or(volume["configMap"]["name"].as_str());
            for (key, text) in stored[source.unwrap()].as_object().unwrap() {
                fs::write(Path::new(&folder).join(key), text.as_str().unwrap()).unwrap();
            }
        }
    }
    let args = container["args"].as_array().unwrap().iter().map(moved).filter(|arg| !arg.contains("listen="));
    let args = args.map(|arg| arg.replace("$(POD_NAME)", &name));
    let account = sandbox
        .hub()
        .install_identity(&ServiceIdentity::of_service(HubService::Broker, SYSTEM_NAMESPACE))
        .await
        .unwrap();
    let process_spec = (process_group.windrose(&name, BINARY, args).unwrap())
        .flag("--listen", process_group.reserve_address().unwrap().to_string())
        .flag("--kubeconfig", account.kubeconfig());
    let variables = container["env"].as_array().unwrap().iter();
    let process_spec = variables.fold(process_spec, |process_spec, variable| {
        let fields = json!({"metadata.name": name, "metadata.namespace": SYSTEM_NAMESPACE});
        let field = variable["valueFrom"]["fieldRef"]["fieldPath"].as_str().unwrap();
        process_spec.env(variable["name"].as_str().unwrap(), fields[field].as_str().unwrap())
    });
    process_spec.start().await.unwrap()
}

fn pod(driver: &str) -> Value {
    let gates = json!([{"feature": "CloudEventsDrivers", "mode": "Enable"}]);
    let spec = json!({"workConfiguration": {"workDriver": driver, "featureGates": gates}});
    let objects = HubInstallation::new("cluster-manager", &serde_json::from_value(spec).unwrap())
        .runtime(&HubFacts::default());
    let found = objects.iter().find(|object| {
        object.resource.kind == "Deployment" && object.name() == HubService::Broker.object_name()
    });
    found.unwrap().body["spec"]["template"]["spec"].clone()
}
