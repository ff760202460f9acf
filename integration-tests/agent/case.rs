//! A test case's own namespaces and agent, on the hub and the managed cluster that the agent tests share.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use serde_json::{Value, json};
use tokio::sync::Mutex;
use windrose_api::{HubService, crds};
use windrose_rbac::ServiceIdentity;
use windrose_sandbox::{
    ControlPlane, Controllers, Credentials, Process, ProcessGroup, ProcessSpec, SYSTEM_NAMESPACE, TcpProxy,
};

use super::drivers::{Brokers, Driver};
use super::objects::{RBAC_API, Server, WORK_API, cluster_scoped, image, job_runs, widget_definition, with};
use crate::support::{BINARY, Rest, condition, eventually};

/// The hub, the managed cluster and the brokers that all agent tests share.
pub(crate) struct SharedServers {
    pub(crate) process_group: ProcessGroup,
    pub(crate) hub: ControlPlane,
    pub(crate) cluster: ControlPlane,
    pub(crate) agent: Credentials,
    pub(crate) broker: Credentials,
    pub(crate) brokers: Brokers,
    /// Where the agents of the grpc and the mqtt driver connect.
    relays: [SocketAddr; 2],
    _processes: [Process; 2],
}

/// They stop with the last case that uses them, since idle API servers would slow all later tests.
async fn shared_servers() -> Arc<SharedServers> {
    static SHARED: Mutex<Weak<SharedServers>> = Mutex::const_new(Weak::new());
    let mut shared = SHARED.lock().await;
    if let Some(running) = shared.upgrade() {
        return running;
    }
    let start = async || {
        let process_group = ProcessGroup::new()?;
        let hub_crds = crds::hub();
        let mut cluster_crds = crds::agent();
        cluster_crds.push(serde_json::from_value(widget_definition("example.com"))?);
        let (hub, cluster) = tokio::try_join!(
            ControlPlane::start(&process_group, "hub", &hub_crds, Controllers::None),
            ControlPlane::start(&process_group, "cluster", &cluster_crds, Controllers::Workloads),
        )?;
        let agent =
            cluster.install_identity(&ServiceIdentity::of_restricted_agent_on_cluster("agent")).await?;
        let own = Driver::ALL.map(|driver| {
            ["ordered", "partly", "containers"].map(|case| format!("{case}-{}.example.com", driver.name()))
        });
        let groups = [own.concat(), vec!["example.com".into(), "storage.k8s.io".into()]].concat();
        let rules = json!([
            {"apiGroups": groups, "resources": ["*"], "verbs": ["*"]},
            {"apiGroups": ["rbac.authorization.k8s.io"], "resources": ["clusterroles"], "verbs": ["bind"]},
            // For seeing that a namespace is empty.
            {"apiGroups": ["*"], "resources": ["*"], "verbs": ["list"]},
        ]);
        cluster.apply(cluster_grant("more-kinds", ("agent", "windrose-agent"), &rules)).await?;
        let brokers = Brokers::new(&process_group)?;
        let relays = [process_group.reserve_address()?, process_group.reserve_address()?];
        let broker =
            hub.install_identity(&ServiceIdentity::of_service(HubService::Broker, SYSTEM_NAMESPACE)).await?;
        let replica = (brokers.replica(relays[0], broker.kubeconfig()))
            .args(["--work-driver=mqtt", "--disable-leader-election"])
            .flag("--work-driver-config", brokers.mqtt_config(relays[1], "hub"));
        let _processes = [brokers.mosquitto(relays[1]).await?, replica.start().await?];
        anyhow::Ok(SharedServers { process_group, hub, cluster, agent, broker, brokers, relays, _processes })
    };
    let started = Arc::new(start().await.unwrap());
    *shared = Arc::downgrade(&started);
    started
}

/// A ClusterRole and its binding to a service account.
pub(crate) fn cluster_grant(name: &str, (namespace, account): (&str, &str), rules: &Value) -> [Value; 2] {
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
        "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": account}],
    });
    let role = cluster_scoped(RBAC_API, "ClusterRole", name, json!({"rules": rules}));
    [role, cluster_scoped(RBAC_API, "ClusterRoleBinding", name, binding)]
}

/// One test's namespaces on the hub and on the managed cluster, and the driver that its agent uses.
pub(crate) struct Case {
    /// The name of the ManagedCluster on the hub, and of the test's namespace on the managed cluster.
    pub(crate) name: &'static str,
    pub(crate) driver: Driver,
    pub(crate) world: Arc<SharedServers>,
    pub(crate) hub: Server,
    pub(crate) cluster: Server,
    pub(crate) on_hub: Credentials,
    counter: AtomicU32,
}

impl Case {
    pub(crate) async fn new(driver: Driver, name: &str) -> Self {
        Self::with_hub(&shared_servers().await.hub, driver, name).await
    }

    /// Uses `hub` in place of the shared hub. The managed cluster is still the shared one.
    pub(crate) async fn with_hub(hub: &ControlPlane, driver: Driver, name: &str) -> Self {
        let world = shared_servers().await;
        let name = &*format!("{name}-{}", driver.name()).leak();
        let on_hub = hub.install_identity(&ServiceIdentity::of_agent_on_hub(name)).await.unwrap();
        let hub = Server(Rest::of(hub));
        let cluster = Server(Rest::of(&world.cluster));
        cluster.create(&cluster_scoped("v1", "Namespace", name, json!({}))).await;
        Self { name, driver, world, hub, cluster, on_hub, counter: AtomicU32::new(0) }
    }

    /// Creates a case and starts its agent.
    pub(crate) async fn start(driver: Driver, name: &str) -> (Self, Process) {
        let case = Self::new(driver, name).await;
        let agent = case.agent(&[]).await;
        (case, agent)
    }

    pub(crate) async fn agent(&self, flags: &[&str]) -> Process {
        self.without_leader_election(&self.driver_config()).args(flags).start().await.unwrap()
    }

    /// An agent without leader election, whose driver reads the given config file.
    pub(crate) fn without_leader_election(&self, route: &Path) -> ProcessSpec {
        self.process_spec(route, self.world.agent.kubeconfig()).args(["--disable-leader-election"])
    }

    /// The server that the driver connects to.
    pub(crate) fn server(&self) -> SocketAddr {
        match self.driver {
            Driver::Kube => self.world.hub.address(),
            Driver::Grpc => self.world.relays[0],
            Driver::Mqtt => self.world.relays[1],
        }
    }

    /// The driver's config file.
    pub(crate) fn driver_config(&self) -> PathBuf {
        match self.driver {
            Driver::Kube => self.on_hub.kubeconfig().to_owned(),
            _ => self.driver_config_for(self.server()),
        }
    }

    /// The driver's config file for the broker at `server`.
    pub(crate) fn driver_config_for(&self, server: SocketAddr) -> PathBuf {
        match self.driver {
            Driver::Mqtt => self.world.brokers.mqtt_config(server, self.name),
            _ => self.world.brokers.grpc_config(server, self.on_hub.token()),
        }
    }

    /// A proxy to the server that the test can cut, and a driver config file that points at the proxy.
    pub(crate) fn proxy(&self) -> (TcpProxy, PathBuf) {
        let link = TcpProxy::to(&self.world.process_group, self.server()).unwrap();
        let route = match self.driver {
            Driver::Kube => link.kubeconfig(&self.on_hub).unwrap(),
            _ => self.driver_config_for(link.address()),
        };
        (link, route)
    }

    pub(crate) fn process_spec(&self, hub: &Path, cluster: &Path) -> ProcessSpec {
        let name = format!("{}-{}", self.name, self.next());
        let process_spec = self.world.process_group.windrose(&name, BINARY, ["agent", "work"]).unwrap();
        process_spec
            .flag("--spoke-cluster-name", self.name)
            .flag("--agent-id", self.name)
            .flag("--workload-source-driver", self.driver.name())
            .flag("--workload-source-config", hub)
            .flag("--spoke-kubeconfig", cluster)
    }

    fn next(&self) -> u32 {
        self.counter.fetch_add(1, Ordering::Relaxed)
    }

    /// Creates a work. `more` is the rest of its spec.
    pub(crate) async fn work(&self, manifests: &[&Value], more: Value) -> Work<'_> {
        self.labelled_work(manifests, more, json!({"case": self.name})).await
    }

    /// Creates a work that has an app's label.
    pub(crate) async fn app(&self, manifests: &[&Value], more: Value) -> Work<'_> {
        self.labelled_work(manifests, more, json!({"case": self.name, "windrose.dev/app": self.name})).await
    }

    pub(crate) async fn labelled_work(&self, manifests: &[&Value], more: Value, labels: Value) -> Work<'_> {
        let spec = with(&json!({"workload": {"manifests": manifests}}), more);
        let object =
            self.object(WORK_API, "ManifestWork", &format!("{}-{}", self.name, self.next()), json!({}));
        let object = with(&object, json!({"metadata": {"labels": labels}, "spec": spec}));
        self.hub.create(&object).await;
        Work { case: self, object }
    }

    /// Creates a work and waits until it is applied.
    pub(crate) async fn applied(&self, manifests: &[&Value], more: Value) -> Work<'_> {
        let work = self.work(manifests, more).await;
        work.until("Applied", "True").await;
        work
    }

    pub(crate) fn object(&self, api_version: &str, kind: &str, name: &str, body: Value) -> Value {
        with(&cluster_scoped(api_version, kind, name, body), json!({"metadata": {"namespace": self.name}}))
    }

    pub(crate) fn map(&self, name: &str, value: &str) -> Value {
        self.object("v1", "ConfigMap", name, json!({"data": {"value": value}}))
    }

    pub(crate) fn widget(&self, name: &str) -> Value {
        self.object("example.com/v1", "Widget", name, json!({"spec": {"size": 1}}))
    }

    pub(crate) fn deployment(&self, name: &str) -> Value {
        let labels = json!({"app": name});
        let spec = json!({"replicas": 2, "selector": {"matchLabels": labels},
                          "template": {"metadata": {"labels": labels}}});
        with(&self.object("apps/v1", "Deployment", name, json!({"spec": spec})), image("app:1"))
    }

    pub(crate) fn job(&self, name: &str) -> Value {
        let spec = json!({"backoffLimit": 0, "template": {"spec": {"restartPolicy": "Never"}}});
        with(&self.object("batch/v1", "Job", name, json!({"spec": spec})), image("job:1"))
    }

    /// What a ConfigMap holds now. Empty if there is none.
    pub(crate) async fn value(&self, name: &str) -> String {
        self.cluster.get(&self.map(name, "")).await["data"]["value"].as_str().unwrap_or_default().to_owned()
    }

    pub(crate) async fn until_value(&self, name: &str, value: &str) {
        self.cluster.until(&self.map(name, ""), |live| live["data"]["value"] == value).await;
    }

    /// Waits until the Jobs that have started a pod are these, in this order.
    pub(crate) async fn until_runs(&self, expected: &str) {
        eventually(async || {
            let runs = job_runs(&self.cluster.0, self.name).await?;
            anyhow::ensure!(runs == expected, "the runs are {runs:?}, not {expected:?}");
            Ok(())
        })
        .await;
    }

    pub(crate) async fn applied_works(&self) -> Vec<Value> {
        let path = format!("/apis/{WORK_API}/appliedmanifestworks?labelSelector=case={}", self.name);
        self.cluster.0.list(&path).await.unwrap()
    }

    pub(crate) async fn until_no_applied_works(&self) {
        eventually(async || {
            let applied_works = self.applied_works().await;
            anyhow::ensure!(applied_works.is_empty(), "{}", json!(applied_works));
            Ok(())
        })
        .await;
    }
}

/// A ManifestWork that a [`Case`] has created.
pub(crate) struct Work<'a> {
    case: &'a Case,
    pub(crate) object: Value,
}

impl Work<'_> {
    pub(crate) async fn set_manifests(&self, manifests: &[&Value]) {
        self.set(json!({"workload": {"manifests": manifests}})).await;
    }

    pub(crate) async fn set(&self, spec: Value) {
        self.case.hub.merge(&self.object, json!({"spec": spec})).await;
    }

    /// Changes the manifests and waits until they are applied.
    pub(crate) async fn apply(&self, manifests: &[&Value]) -> Value {
        self.set_manifests(manifests).await;
        self.until("Applied", "True").await
    }

    /// Starts a generation that asks for nothing new, and waits for its status. Whatever the agent has not done by
    /// then, it does not mean to do.
    pub(crate) async fn bump_generation(&self) -> Value {
        let ttl = 1_000_000 + self.case.next();
        self.set(json!({"deleteOption": {"ttlSecondsAfterFinished": ttl}})).await;
        self.until_matches(|work| !condition(work, "Available").is_empty()).await
    }

    /// Waits for a condition of the current generation whose `status reason: message` begins with `start`.
    pub(crate) async fn until(&self, name: &str, start: &str) -> Value {
        self.until_matches(|work| condition(work, name).starts_with(start)).await
    }

    /// Waits for the report that a Widget's `Ready` is False. A new Widget is `Progressing` for a while anyway.
    pub(crate) async fn until_not_ready(&self) -> Value {
        self.until_matches(|work| condition(work, "Progressing").contains("it is not ready")).await
    }

    pub(crate) async fn until_matches(&self, check: impl Fn(&Value) -> bool) -> Value {
        self.case.hub.until(&self.object, check).await
    }

    /// Deletes the work and waits until it is gone.
    pub(crate) async fn remove(&self) {
        self.case.hub.delete(&self.object).await;
        self.until_matches(Value::is_null).await;
    }

    /// Removes the work from the hub while its agent is stopped, so that the agent never sees the deletion.
    pub(crate) async fn force_delete(&self) {
        self.case.hub.delete(&self.object).await;
        self.case.hub.merge(&self.object, json!({"metadata": {"finalizers": null}})).await;
    }
}

/// How many of the agent's requests with one of these methods have been answered.
pub(crate) async fn requests(agent: &Process, methods: &[&str]) -> u64 {
    let metrics = agent.admin_get("/metrics").await.unwrap();
    let lines = metrics.lines().filter(|line| line.contains("kubernetes_requests_total{"));
    let wanted =
        lines.filter(|line| methods.iter().any(|method| line.contains(&format!("method=\"{method}\""))));
    wanted.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}
