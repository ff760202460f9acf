//! A Deployment's container as a process, with its own flags, account and volumes.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kube::config::Kubeconfig;
use serde_json::Value;
use windrose_sandbox::{ControlPlane, Process, ProcessGroup};

use super::{items, text};
use crate::support::{BINARY, Rest};

/// Where containers have their volumes.
const MOUNTS: [&str; 3] = ["/var/run/", "/spoke/", "/tmp/k8s-webhook-server/"];
const CA_FILE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Product {
    Ocm,
    Windrose,
}

impl Product {
    /// `None` for a workload, and for the two of our services that a takeover makes no use of.
    pub(super) fn of(deployment: &Value) -> Option<Self> {
        let name = text(&deployment["metadata"]["name"]);
        match deployment["spec"]["template"]["spec"]["containers"][0]["args"][0].as_str()? {
            _ if ["windrose-gateway", "windrose-operator"].contains(&name) => None,
            "serve" | "agent" => Some(Self::Windrose),
            _ => Some(Self::Ocm),
        }
    }
}

pub(super) struct Container {
    pub process: Arc<Process>,
    /// Where an OCM process listens once it is up.
    listener: Option<SocketAddr>,
    probe: String,
}

impl Container {
    /// Fails while a Secret that it mounts is missing.
    pub(super) async fn start(
        process_group: &ProcessGroup,
        plane: &ControlPlane,
        ocm: &Path,
        deployment: &Value,
        pod: &str,
    ) -> Result<Self> {
        let [namespace, name] = ["namespace", "name"].map(|field| text(&deployment["metadata"][field]));
        let spec = &deployment["spec"]["template"]["spec"];
        let root = process_group.scratch().join(plane.name()).join(pod);
        let container = &spec["containers"][0];
        let rest = Rest::of(plane);
        let moved = |path: &str| match MOUNTS.iter().find_map(|mount| path.find(mount)) {
            Some(at) => format!("{}{}{}", &path[..at], root.display(), &path[at..]),
            None => path.to_owned(),
        };
        fs::create_dir_all(root.join("tmp"))?;
        for mount in items(&container["volumeMounts"]).iter().filter(|mount| mount["mountPath"] != "/tmp") {
            let volume = items(&spec["volumes"]).iter().find(|volume| volume["name"] == mount["name"]);
            write_volume(
                &rest,
                namespace,
                volume.context("no such volume")?,
                Path::new(&moved(text(&mount["mountPath"]))),
            )
            .await?;
        }
        let credentials = plane.service_account(namespace, text(&spec["serviceAccountName"])).await?;
        let cluster = Kubeconfig::read_from(plane.kubeconfig())?.clusters.remove(0).cluster;
        let ca = BASE64_STANDARD
            .decode(cluster.and_then(|cluster| cluster.certificate_authority_data).context("no CA")?)?;
        fs::create_dir_all(Path::new(&moved(CA_FILE)).parent().context("no folder")?)?;
        fs::write(moved(CA_FILE), ca)?;

        let args = items(&container["args"]).iter().map(|arg| moved(text(arg)));
        let mut args: Vec<_> = args.filter(|arg| !arg.contains("listen=")).collect();
        if args.iter().any(|arg| arg.starts_with("--bootstrap-kubeconfig=")) {
            args.push(format!("--hub-kubeconfig-dir={}", moved("/spoke/hub-kubeconfig")));
        }
        if args[..2] == ["agent", "work"] {
            args.push(format!("--workload-source-config={}", moved("/spoke/hub-kubeconfig/kubeconfig")));
        }
        let webhook_port = args.iter().find_map(|arg| arg.strip_prefix("--port=")?.parse::<u16>().ok());
        let log = format!("{}-{name}", plane.name());
        let free = process_group.reserve_address()?;
        let (process_spec, listener) = if Product::of(deployment) == Some(Product::Ocm) {
            let process_spec = process_group
                .program(&format!("ocm-{log}"), ocm.join(args[0].trim_start_matches('/')))
                .args(&args[1..]);
            match webhook_port {
                Some(port) => (process_spec, Some(SocketAddr::from(([127, 0, 0, 1], port)))),
                None => (process_spec.flag("--listen", free.to_string()), Some(free)),
            }
        } else {
            let service = rest.get(&format!("/api/v1/namespaces/{namespace}/services/{name}")).await;
            let address = service
                .map_or(free.to_string(), |service| format!("{}:443", text(&service["spec"]["clusterIP"])));
            let listen = (args[0] == "serve").then(|| format!("--listen={address}"));
            (process_group.windrose(&log, BINARY, &args)?.args(listen), None)
        };
        let process = process_spec
            .args(webhook_port.is_none().then(|| format!("--namespace={namespace}")))
            .flag("--kubeconfig", credentials.kubeconfig())
            .env("POD_NAME", pod)
            .env("POD_NAMESPACE", namespace)
            .env("TMPDIR", root.join("tmp"))
            .spawn()?;
        Ok(Self {
            process: Arc::new(process),
            listener,
            probe: text(&container["readinessProbe"]["httpGet"]["path"]).to_owned(),
        })
    }

    pub(super) async fn is_ready(&self) -> bool {
        match self.listener {
            Some(address) => tokio::net::TcpStream::connect(address).await.is_ok(),
            None => self.process.admin_get(&self.probe).await.is_ok(),
        }
    }
}

async fn write_volume(rest: &Rest, namespace: &str, volume: &Value, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    if let Some(name) = volume["secret"]["secretName"].as_str() {
        let secret = rest.get(&format!("/api/v1/namespaces/{namespace}/secrets/{name}")).await?;
        for (key, value) in secret["data"].as_object().into_iter().flatten() {
            fs::write(folder.join(key), BASE64_STANDARD.decode(text(value))?)?;
        }
    }
    Ok(())
}
