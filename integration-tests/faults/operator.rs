//! Two replicas of the operator, which keep upgrading an agent's installation while the faults come.
//!
//! The agent is installed on the hub's API server, where no pod runs.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Result, ensure};
use http::Method;
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use windrose_sandbox::{Process, Sandbox};

use crate::operator::start_operator;
use crate::support::{Rest, condition, eventually};

const UPGRADE_EVERY: Duration = Duration::from_secs(5);
const KLUSTERLETS: &str = "/apis/operator.open-cluster-management.io/v1/klusterlets";
const DEPLOYMENT: &str =
    "/apis/apps/v1/namespaces/open-cluster-management-agent/deployments/klusterlet-agent";
/// If this CRD were deleted, every workload of the cluster would go with it.
const APPLIED_WORKS_CRD: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/\
                       appliedmanifestworks.work.open-cluster-management.io";

/// A Klusterlet, and the operator replicas that install it.
pub(super) struct Installation {
    pub replicas: [Process; 2],
    api: Rest,
    version: Cell<u32>,
    uids: [Value; 2],
}

impl Installation {
    pub(super) async fn begin(sandbox: &Sandbox) -> Self {
        let start = async || start_operator(sandbox.process_group(), sandbox.hub(), "agent", &[]).await;
        let replicas = [start().await, start().await];
        let api = Rest::of(sandbox.hub());
        let spec = json!({"deployOption": {"mode": "Singleton"}, "image": image(0)});
        let klusterlet = json!({"apiVersion": "operator.open-cluster-management.io/v1", "kind": "Klusterlet",
                                "metadata": {"name": "klusterlet"}, "spec": spec});
        api.create(KLUSTERLETS, klusterlet).await;
        let uids = eventually(async || uids(&api).await).await;
        Self { replicas, api, version: Cell::new(0), uids }
    }

    pub(super) async fn keep_upgrading(&self, stop: &CancellationToken) {
        while stop.run_until_cancelled(sleep(UPGRADE_EVERY)).await.is_some() {
            self.version.set(self.version.get() + 1);
            let path = format!("{KLUSTERLETS}/klusterlet");
            let patch = json!({"spec": {"image": image(self.version.get())}});
            eventually(async || self.api.send(Method::PATCH, &path, Some(patch.clone())).await).await;
        }
    }

    /// Waits until the latest version is installed. Nothing may have been deleted on the way.
    pub(super) async fn settle(&self) {
        eventually(async || {
            let said = condition(&self.api.get(&format!("{KLUSTERLETS}/klusterlet")).await?, "Applied");
            ensure!(said.starts_with("True"), "the Klusterlet says {said:?}");
            let pod = self.api.get(DEPLOYMENT).await?["spec"]["template"]["spec"].take();
            ensure!(pod["containers"][0]["image"] == image(self.version.get()), "the agent's pod is {pod}");
            Ok(())
        })
        .await;
        assert_eq!(eventually(async || uids(&self.api).await).await, self.uids);
        assert!(
            self.replicas.iter().all(|replica| !replica.log().contains("panicked at")),
            "the operator panicked"
        );
    }
}

fn image(version: u32) -> String {
    format!("agent:{version}")
}

async fn uids(api: &Rest) -> Result<[Value; 2]> {
    Ok([api.get(DEPLOYMENT).await?, api.get(APPLIED_WORKS_CRD).await?]
        .map(|mut object| object["metadata"]["uid"].take()))
}
