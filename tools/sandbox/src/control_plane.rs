//! A real Kubernetes control plane on loopback.

use std::ffi::OsStr;
use std::fs;
use std::io::{Seek, Write};
use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::ClusterRole;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use kube::discovery::{self, Scope};
use kube::{Api, Client, ResourceExt};
use serde::Serialize;
use serde_json::{Value, json};
use windrose_rbac::ServiceIdentity;

use crate::background::{BackgroundTask, run_blocking};
use crate::credentials::{ApiEndpoint, random_token, write_private};
use crate::process::Probe;
use crate::wait::until;
use crate::{Credentials, Process, ProcessGroup, Tool, simulation};

const TOKEN_LIFETIME_SECONDS: u32 = 365 * 24 * 60 * 60;

/// Which of Kubernetes' own controllers run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controllers {
    /// No controller manager: owned objects and deleted namespaces stay, aggregated roles are empty.
    None,
    /// Garbage collection, namespace deletion and role aggregation.
    Cleanup,
    /// The controllers of `Cleanup`, and the signing of client certificates that last at most this long.
    Hub { certificate_seconds: u32 },
    /// The controllers of `Cleanup`, the workload and volume controllers, and a simulated node with storage.
    Workloads,
    /// Like `Workloads`, but no admission webhook is called. A chart's webhook would never answer, since its pods are
    /// simulated.
    WorkloadsWithoutWebhooks,
}

impl Controllers {
    fn flag(self) -> Option<String> {
        let cleanup = "garbagecollector,namespace,clusterrole-aggregation";
        let workloads = "deployment,replicaset,replicationcontroller,statefulset,daemonset,\
                         job,cronjob,ttl-after-finished,disruption";
        let volumes = "persistentvolume-binder,pvc-protection,pv-protection,ephemeral-volume";
        match self {
            Self::None => None,
            Self::Cleanup => Some(cleanup.to_owned()),
            Self::Hub { .. } => Some(format!("{cleanup},csrsigning")),
            Self::Workloads | Self::WorkloadsWithoutWebhooks => {
                Some(format!("{cleanup},{workloads},{volumes}"))
            }
        }
    }

    fn disabled_admission_plugins(self) -> &'static str {
        // No controller creates the `default` ServiceAccounts that the plugin ServiceAccount demands of pods, or
        // removes the taint that TaintNodesByCondition gives a new node.
        match self {
            Self::WorkloadsWithoutWebhooks => {
                "ServiceAccount,TaintNodesByCondition,MutatingAdmissionWebhook,ValidatingAdmissionWebhook"
            }
            _ => "ServiceAccount,TaintNodesByCondition",
        }
    }
}

/// An API server with RBAC, and perhaps a controller manager. Dropping it ends them.
pub struct ControlPlane {
    server: ApiEndpoint,
    admin: Credentials,
    _simulation: Option<BackgroundTask>,
    controller_manager: Option<Process>,
    api_server: Process,
    group: ProcessGroup,
}

impl ControlPlane {
    /// Starts a control plane, whose `name` must be unique in the process group. On return `crds` are served, and the
    /// garbage collector knows them.
    pub async fn start(
        group: &ProcessGroup,
        name: &str,
        crds: &[CustomResourceDefinition],
        controllers: Controllers,
    ) -> Result<Self> {
        let mut plane = Self::start_api_server(group, name, controllers).await?;
        plane.api_server.supervise(plane.install_crds(crds)).await?;
        if let Some(names) = controllers.flag() {
            plane.controller_manager = Some(plane.start_controller_manager(&names, controllers).await?);
        }
        if matches!(controllers, Controllers::Workloads | Controllers::WorkloadsWithoutWebhooks) {
            plane.apply(simulation::objects()).await?;
            let work = simulation::run(plane.admin.clone());
            plane._simulation = Some(BackgroundTask::spawn(format!("{name}-simulation"), work)?);
        }
        Ok(plane)
    }

    async fn start_api_server(group: &ProcessGroup, name: &str, controllers: Controllers) -> Result<Self> {
        let (program, etcd) = tokio::try_join!(Tool::ApiServer.find(), group.etcd())?;
        let process_name = format!("{name}-apiserver");
        let tls = group.issue_certificate(&process_name)?;
        let server = ApiEndpoint {
            name: name.to_owned(),
            address: group.reserve_address()?,
            ca_pem: fs::read_to_string(tls.ca_file)?,
        };
        let kubeconfig = group.home().file(&format!("{name}.kubeconfig"))?;
        let admin = Credentials::write(&server, &format!("{name}-admin"), random_token()?, kubeconfig)?;

        let private_file = |suffix: &str, content: String| {
            let path = group.scratch().join(format!("{name}-{suffix}"));
            write_private(&path, content).map(|()| path)
        };
        let tokens = private_file("tokens.csv", format!("{},admin,admin,system:masters\n", admin.token()))?;
        let signer = crate::credentials::new_key()?;
        let (client_ca, client_ca_key) = crate::credentials::client_ca_pem(name)?;
        private_file("clients.key", client_ca_key)?;

        let api_server = etcd
            .configure_api_server(group.program(&process_name, program), name)
            .flag("--bind-address", "127.0.0.1")
            .flag("--secure-port", server.address.port().to_string())
            .flag("--tls-cert-file", tls.cert_file)
            .flag("--tls-private-key-file", tls.key_file)
            .flag("--token-auth-file", tokens)
            .flag("--client-ca-file", private_file("clients.crt", client_ca)?)
            .flag("--authorization-mode", "RBAC")
            .flag("--service-account-issuer", "https://127.0.0.1")
            .flag("--service-account-key-file", private_file("signer.pub", signer.public_key_pem())?)
            .flag("--service-account-signing-key-file", private_file("signer.key", signer.serialize_pem())?)
            // A loopback address may be advertised only if it is not published as an endpoint.
            .flag("--advertise-address", "127.0.0.1")
            .flag("--endpoint-reconciler-type", "none")
            // On loopback, so a webhook that names a Service cannot reach another host.
            .flag("--service-cluster-ip-range", "127.96.0.0/16")
            // Go dials loopback directly, and all else through this proxy, where nothing listens.
            .env("HTTPS_PROXY", format!("http://{}", group.reserve_address()?))
            .env("NO_PROXY", if controllers == Controllers::WorkloadsWithoutWebhooks { "" } else { ".svc" })
            .flag("--disable-admission-plugins", controllers.disabled_admission_plugins())
            .args(["--allow-privileged=true"])
            // Streaming lists need progress requests, which older etcd lacks.
            .flag("--feature-gates", "WatchList=false")
            .ready_when(Probe::ApiServer(Box::new(admin.clone())))
            .start()
            .await?;
        Ok(Self {
            server,
            admin,
            _simulation: None,
            controller_manager: None,
            api_server,
            group: group.clone(),
        })
    }

    async fn start_controller_manager(&self, names: &str, controllers: Controllers) -> Result<Process> {
        let mut spec = self
            .group
            .program(&format!("{}-controller-manager", self.name()), Tool::ControllerManager.find().await?)
            .flag("--kubeconfig", self.kubeconfig())
            .flag("--controllers", names)
            // A binding that meets a conflict waits this long for its next attempt.
            .flag("--pvclaimbinder-sync-period", "2s")
            .args(["--leader-elect=false", "--secure-port=0", "--kube-api-qps=200", "--kube-api-burst=400"]);
        if let Controllers::Hub { certificate_seconds } = controllers {
            let file = |suffix| self.group.scratch().join(format!("{}-{suffix}", self.name()));
            spec = spec
                .flag("--cluster-signing-cert-file", file("clients.crt"))
                .flag("--cluster-signing-key-file", file("clients.key"))
                .flag("--cluster-signing-duration", format!("{certificate_seconds}s"));
        }
        let process = spec.spawn()?;
        // The controller manager serves no health check, but the `admin` role has no rules until it runs.
        let roles = Api::<ClusterRole>::all(self.client()?);
        let aggregated = until("the controller manager", || async {
            let rules = roles.get("admin").await?.rules.unwrap_or_default();
            ensure!(!rules.is_empty(), "the ClusterRole admin has no aggregated rules");
            Ok(())
        });
        process.supervise(aggregated).await?;
        Ok(process)
    }

    pub fn name(&self) -> &str {
        &self.server.name
    }

    /// Where the API server listens.
    pub fn address(&self) -> SocketAddr {
        self.server.address
    }

    /// The administrator, a member of `system:masters`.
    pub fn admin(&self) -> &Credentials {
        &self.admin
    }

    /// The administrator's kubeconfig.
    pub fn kubeconfig(&self) -> &Path {
        self.admin.kubeconfig()
    }

    /// A new client with the administrator's permissions. See [`Credentials::client`].
    pub fn client(&self) -> Result<Client> {
        self.admin.client()
    }

    /// The API server's process, to kill or restart. Its data outlives it.
    pub fn api_server(&self) -> &Process {
        &self.api_server
    }

    pub fn controller_manager(&self) -> Option<&Process> {
        self.controller_manager.as_ref()
    }

    /// Applies CRDs and waits until discovery lists them, which it does once they are established.
    pub async fn install_crds(&self, crds: &[CustomResourceDefinition]) -> Result<()> {
        let client = &self.client()?;
        try_join_all(crds.iter().map(|crd| async move {
            apply(client, serde_json::to_value(crd)?).await?;
            for version in crd.spec.versions.iter().filter(|version| version.served) {
                let kind = GroupVersionKind::gvk(&crd.spec.group, &version.name, &crd.spec.names.kind);
                let discovered = || async { Ok(discovery::pinned_kind(client, &kind).await?) };
                until(&format!("the CRD {}", crd.name_any()), discovered).await?;
            }
            anyhow::Ok(())
        }))
        .await?;
        Ok(())
    }

    /// Applies objects of any kind in order, server-side, as the administrator.
    pub async fn apply(&self, objects: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
        let objects: Vec<_> = objects.into_iter().map(serde_json::to_value).collect::<Result<_, _>>()?;
        let client = self.client()?;
        for object in objects {
            apply(&client, object).await?;
        }
        Ok(())
    }

    /// Installs the ServiceAccount and the RBAC of a component of Windrose, and returns its credentials.
    pub async fn install_identity(&self, identity: &ServiceIdentity) -> Result<Credentials> {
        let ServiceIdentity { account, cluster_wide, namespaced } = identity;
        let namespace = account.namespace().context("the account has no namespace")?;
        let credentials = self.service_account(&namespace, &account.name_any()).await?;
        let mut objects = vec![json!(account)];
        objects.extend(cluster_wide.iter().flat_map(|(role, binding)| [json!(role), json!(binding)]));
        for (role, binding) in namespaced {
            let name = role.namespace().filter(|name| *name != namespace);
            objects.extend(
                name.map(|name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})),
            );
            objects.extend([json!(role), json!(binding)]);
        }
        self.apply(objects).await?;
        Ok(credentials)
    }

    /// Credentials of a ServiceAccount, which is created, with its namespace, if it is missing. A new one
    /// has no permissions.
    pub async fn service_account(&self, namespace: &str, name: &str) -> Result<Credentials> {
        let client = self.client()?;
        let account = json!({"name": name, "namespace": namespace});
        for (kind, metadata) in [("Namespace", json!({"name": namespace})), ("ServiceAccount", account)] {
            // As another field manager, so that this does not undo what `apply` set.
            let object = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata});
            apply_as("windrose-sandbox-accounts", &client, object).await?;
        }
        let request = json!({"spec": {"expirationSeconds": TOKEN_LIFETIME_SECONDS}});
        let answer: Value = Api::<ServiceAccount>::namespaced(client, namespace)
            .create_subresource("token", name, &PostParams::default(), &request)
            .await
            .with_context(|| format!("cannot get a token for {namespace}/{name}"))?;
        let token = answer["status"]["token"].as_str().context("the API server sent no token")?;
        // A fresh file each time, because a running process may be reading an earlier one.
        let prefix = format!("{}-{name}-", self.name());
        let mut file = tempfile::Builder::new();
        let (_, path) =
            file.prefix(&prefix).suffix(".kubeconfig").tempfile_in(self.group.scratch())?.keep()?;
        Credentials::write(&self.server, name, token.to_owned(), path)
    }

    /// Runs kubectl as the administrator and returns what it printed. A failure holds its error output.
    pub async fn kubectl(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
        self.kubectl_with_input(args, "").await
    }

    /// Like [`Self::kubectl`], for commands such as `apply -f -`.
    pub async fn kubectl_with_input(
        &self,
        args: impl IntoIterator<Item = impl AsRef<OsStr>>,
        input: &str,
    ) -> Result<String> {
        let args: Vec<_> = args.into_iter().map(|arg| arg.as_ref().to_owned()).collect();
        let mut stdin = tempfile::tempfile_in(self.group.scratch())?;
        stdin.write_all(input.as_bytes())?;
        stdin.rewind()?;
        let mut command = self.group.command(&Tool::Kubectl.find().await?)?;
        command
            .env("KUBECONFIG", self.kubeconfig())
            .env("KUBECACHEDIR", self.group.scratch().join("kubectl-cache"))
            .env("KUBERC", "off")
            .current_dir(std::env::current_dir()?)
            .args(&args)
            .stdin(stdin);
        let output = run_blocking(move || command.output().context("cannot run kubectl")).await?;
        let args = args.join(" ".as_ref());
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`kubectl {}` failed: {}", args.display(), stderr.trim());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

async fn apply(client: &Client, object: Value) -> Result<()> {
    apply_as("windrose-sandbox", client, object).await
}

async fn apply_as(manager: &str, client: &Client, object: Value) -> Result<()> {
    let object: DynamicObject = serde_json::from_value(object)?;
    let kind = GroupVersionKind::try_from(object.types.as_ref().context("an object has no kind")?)?;
    let name = object.name_any();
    let failure = || format!("cannot apply the {} {name}", kind.kind);
    let (resource, capabilities) = discovery::pinned_kind(client, &kind).await.with_context(failure)?;
    let api: Api<DynamicObject> = match capabilities.scope {
        Scope::Cluster => Api::all_with(client.clone(), &resource),
        Scope::Namespaced => {
            let namespace = object.metadata.namespace.as_deref().unwrap_or("default");
            Api::namespaced_with(client.clone(), namespace, &resource)
        }
    };
    api.patch(&name, &PatchParams::apply(manager).force(), &Patch::Apply(&object))
        .await
        .with_context(failure)?;
    Ok(())
}
