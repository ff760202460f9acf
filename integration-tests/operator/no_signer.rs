//! A hub like EKS: it signs no client certificates, and publishes no address. It is its own managed cluster too.

use std::fs;

use windrose_install::agent::NAMESPACE as AGENT;
use windrose_sandbox::Controllers;

use super::hub::HUB;
use super::*;
use crate::broker::until_logged;
use crate::support::{ForwardProxy, config_map};

const BROKER_HOST: &str = "broker.localhost";
const ADDON_API: &str = "addon.open-cluster-management.io/v1alpha1";

struct Fixture {
    group: ProcessGroup,
    plane: ControlPlane,
    rest: Rest,
    /// The only way to the hub's gRPC API and to its broker.
    proxy: ForwardProxy,
}

#[tokio::test]
async fn a_hub_with_no_signer_says_so_and_is_joined_through_its_broker() {
    let group = ProcessGroup::new().unwrap();
    let plane = ControlPlane::start(&group, "hub", &[], Controllers::WorkloadsWithoutWebhooks).await.unwrap();
    what_cannot_work_is_refused_at_once(&plane).await;
    the_readme_installs_a_hub_at_the_first_attempt(&plane).await;
    let _operators = tokio::join!(
        start_operator(&group, &plane, "hub", &[]),
        start_operator(&group, &plane, "agent", &[])
    );
    let proxy = ForwardProxy::start("https").await;
    fs::write(group.scratch().join("proxy.crt"), &proxy.certificate).unwrap();
    let fixture = Fixture { rest: Rest::of(&plane), group, plane, proxy };
    let hub_url = format!("https://{}", fixture.plane.address());

    fixture.install(&format!("--hub-ca {}", fixture.file("hub-apiserver-ca.crt")), "hub-ca/").await;
    let registration = fixture.start_service("registration").await;
    for (flags, complaint) in [
        (String::new(), "no other cluster can reach"),
        (format!(" --hub-url https://{}", fixture.proxy.address), "would not trust"),
        (format!(" --hub-url {hub_url} --broker"), "windrose install --broker"),
        (" --hub-url https://kubernetes.default.svc".to_owned(), "--in-cluster"),
    ] {
        let (succeeded, printed) = fixture.cli(&format!("cluster token edge{flags}")).await;
        assert!(!succeeded && printed.contains(complaint), "{printed}");
    }
    assert!(fixture.cli("cluster token --list").await.1.contains("No join tokens"));
    let closed = format!("--hub-url https://{}", fixture.group.reserve_address().unwrap());
    for (flags, note) in [("--in-cluster", "kubernetes.default.svc"), (&closed, "Connection refused")] {
        let (succeeded, printed) = fixture.cli(&format!("cluster token edge {flags}")).await;
        assert!(succeeded && printed.contains(note), "{printed}");
    }

    let agent = fixture.join(&format!(" --hub-url {hub_url}"), "", &hub_url).await;
    until_logged(&agent, &["must be joined through its broker"]).await;
    fixture.until_printed("doctor", "is approved, but the hub has not signed it").await;
    let (_, advice) = fixture.cli("doctor").await;
    assert!(advice.contains("windrose install --broker") && !advice.contains("agent runs"), "{advice}");
    for process in [agent, registration] {
        process.stop().await.unwrap();
    }

    fixture.install(&format!("--broker {BROKER_HOST}"), "--broker-address").await;
    // This one must keep the broker and the CA.
    fixture.install(&format!("--hub-url {hub_url}"), &hub_url).await;
    let _services = tokio::join!(
        fixture.start_service("registration"),
        fixture.start_service("broker"),
        fixture.start_service("addon")
    );
    let flags = format!(
        " --proxy-url {} --proxy-ca {} --external-url https://edge.example",
        fixture.proxy.url,
        fixture.file("proxy.crt")
    );
    let _agent = fixture.join("", &flags, BROKER_HOST).await;
    fixture.until_printed("get clusters", "Available").await;
    let cluster = "/apis/cluster.open-cluster-management.io/v1/managedclusters/edge";
    wait_for_object(&fixture.rest, cluster, |live| live["spec"].to_string().contains("edge.example")).await;
    agents::deliver(&fixture.rest, "edge", "greeting").await;
    fixture.an_add_on_reaches_the_hub().await;
}

async fn what_cannot_work_is_refused_at_once(plane: &ControlPlane) {
    let (succeeded, printed) = windrose(plane, "uninstall agent --dry-run").await;
    assert!(succeeded && printed.contains("no agent is installed"), "{printed}");
    let path = "/api/v1/namespaces/default/services/kubernetes";
    let service = wait_for_object(&Rest::of(plane), path, |_| true).await;
    for (flag, complaint) in [
        (format!("--hub-url https://{}", service["spec"]["clusterIP"].as_str().unwrap()), "cluster IP"),
        ("--hub-url https://hub.invalid:66443".to_owned(), "port from 1"),
        ("--otlp-endpoint htp://collector:4317".to_owned(), "must be http://"),
    ] {
        let (succeeded, printed) = windrose(plane, &format!("install {flag} --timeout 0s")).await;
        assert!(!succeeded && printed.contains(complaint) && !printed.contains("applied"), "{printed}");
    }
}

async fn the_readme_installs_a_hub_at_the_first_attempt(plane: &ControlPlane) {
    let readme = fs::read_to_string(format!("{K8S}/../README.md")).unwrap();
    for command in readme.lines().filter_map(|line| line.strip_prefix("kubectl ")) {
        let args = command.split(' ').map(|arg| arg.replacen("k8s/", &format!("{K8S}/"), 1));
        plane.kubectl(args).await.unwrap();
    }
    Rest::of(plane).get(hub::MANAGER).await.unwrap();
}

impl Fixture {
    fn file(&self, name: &str) -> String {
        self.group.scratch().join(name).display().to_string()
    }

    /// Returns once the registration service's Deployment has `effect`. With no webhook, the hub never gets ready.
    async fn install(&self, flags: &str, effect: &str) {
        eventually(async || {
            let (_, printed) = windrose(&self.plane, &format!("install {flags} --timeout 0s")).await;
            ensure!(printed.contains("ClusterManager cluster-manager applied"), "{printed}");
            Ok(())
        })
        .await;
        let registration = deployment(HUB, "windrose-registration");
        wait_for_object(&self.rest, &registration, |live| live["spec"].to_string().contains(effect)).await;
    }

    async fn start_service(&self, service: &str) -> Process {
        let name = format!("windrose-{service}");
        wait_for_object(&self.rest, &deployment(HUB, &name), |_| true).await;
        let address = self.group.reserve_address().unwrap();
        let host = if service == "broker" { BROKER_HOST.to_owned() } else { format!("{name}.{HUB}.svc") };
        self.proxy.route(&format!("{host}:443"), address);
        let account = self.plane.service_account(HUB, &name).await.unwrap();
        let process_spec = as_process(&self.group, &self.rest, HUB, &name).await;
        (process_spec.flag("--kubeconfig", account.kubeconfig()).flag("--listen", address.to_string()))
            // As in a pod, the API server's address is a cluster IP.
            .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            .start()
            .await
            .unwrap()
    }

    /// Runs a client command against the registration service.
    async fn cli(&self, args: &str) -> (bool, String) {
        let path = format!("/api/v1/namespaces/{HUB}/configmaps/ca-bundle-configmap");
        let bundle = self.rest.get(&path).await.unwrap()["data"]["ca-bundle.crt"].take();
        fs::write(self.file("bundle.crt"), bundle.as_str().unwrap()).unwrap();
        let env = [
            ("WINDROSE_SERVER", &*format!("windrose-registration.{HUB}.svc:443")),
            ("WINDROSE_CA", &self.file("bundle.crt")),
            ("WINDROSE_TOKEN", self.plane.admin().token()),
            ("HTTPS_PROXY", &self.proxy.url),
            ("SSL_CERT_FILE", &self.file("proxy.crt")),
        ];
        crate::network::windrose(args, &env).await
    }

    async fn until_printed(&self, args: &str, text: &str) {
        eventually(async || {
            let (_, printed) = self.cli(args).await;
            ensure!(printed.contains(text), "{printed}");
            Ok(())
        })
        .await;
    }

    /// Runs the command that `cluster token` prints, starts the agent, and accepts it.
    async fn join(&self, token_flags: &str, join_flags: &str, address: &str) -> Process {
        let (_, printed) = self.cli(&format!("cluster token edge{token_flags}")).await;
        let command = printed.lines().find_map(|line| line.strip_prefix("windrose "));
        assert!(command.is_some() && printed.contains(address), "{printed}");
        let start = async || {
            let account = self.plane.service_account(AGENT, "klusterlet-work-sa").await.unwrap();
            let agent = as_process(&self.group, &self.rest, AGENT, "klusterlet-agent").await;
            let agent =
                agent.flag("--hub-kubeconfig-dir", self.file("klusterlet-agent/spoke/hub-kubeconfig"));
            agent.flag("--kubeconfig", account.kubeconfig()).spawn().unwrap()
        };
        let args = format!("{}{join_flags}", command.unwrap());
        let (agent, printed) = Box::pin(joining::join_and_start(&self.plane, &args, start)).await;
        assert!(printed.contains(address) && printed.contains("windrose cluster accept edge"), "{printed}");
        let (_, printed) = self.cli("cluster accept edge").await;
        assert!(printed.contains("approved"), "{printed}");
        agent
    }

    async fn an_add_on_reaches_the_hub(&self) {
        let object = |kind: &str, namespace: Option<&str>, spec: Value| {
            let metadata = json!({"name": "probe", "namespace": namespace});
            json!({"apiVersion": ADDON_API, "kind": kind, "metadata": metadata, "spec": spec})
        };
        let template = json!({
            "addonName": "probe",
            "agentSpec": {"workload": {"manifests": [config_map("probe", "1")]}},
            "registration": [{"type": "KubeClient"}],
        });
        let config = json!({"group": "addon.open-cluster-management.io", "resource": "addontemplates",
                            "defaultConfig": {"name": "probe"}});
        let objects = [
            object("AddOnTemplate", None, template),
            object("ClusterManagementAddOn", None, json!({"supportedConfigs": [config]})),
            object("ManagedClusterAddOn", Some("edge"), json!({})),
        ];
        self.plane.apply(objects).await.unwrap();
        let path = secret("open-cluster-management-agent-addon", "probe-hub-kubeconfig");
        wait_for_object(&self.rest, &path, |live| live["data"]["token"].is_string()).await;

        let folder = tempfile::tempdir().unwrap();
        for (name, content) in secret_entries(&self.rest, &path).await {
            fs::write(folder.path().join(name), content).unwrap();
        }
        let mut whoami = tokio::process::Command::new(windrose_sandbox::Tool::Kubectl.find().await.unwrap());
        whoami
            .args(["auth", "whoami", "--kubeconfig", "kubeconfig"])
            .current_dir(&folder)
            .env("HOME", folder.path());
        assert!(!whoami.output().await.unwrap().status.success(), "it does not use the proxy");
        self.proxy.route(&self.plane.address().to_string(), self.plane.address());
        let output = whoami.output().await.unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("edge:probe-agent"), "{output:?}");
    }
}
