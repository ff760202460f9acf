//! Teams that share the sandbox's fleet, each with the role and the account that `windrose team create` gives it.

mod gates;
pub(crate) mod grants;
mod reach;
pub(crate) mod secrets;

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_sandbox::{Credentials, Sandbox};

use crate::agent::objects::{Server, cluster_scoped, with};
use crate::support::{Cli, Rest, eventually};

const ROLLOUT_API: &str = "work.open-cluster-management.io/v1alpha1";

/// A team, acting through its deployer's ServiceAccount.
struct Team<'a> {
    sandbox: &'a Sandbox,
    name: &'a str,
    account: Credentials,
}

impl<'a> Team<'a> {
    async fn create(sandbox: &'a Sandbox, name: &'a str) -> Self {
        administer(sandbox, &format!("create {name} --set sandbox")).await.unwrap();
        let account = sandbox.hub().service_account(name, "deployer").await.unwrap();
        let team = Self { sandbox, name, account };
        eventually(async || team.kubectl("get placements", &Value::Null).await.map_err(anyhow::Error::msg))
            .await;
        team
    }

    async fn windrose(&self, line: &str, objects: &[Value]) -> Result<String, String> {
        let input: Vec<_> = objects.iter().map(Value::to_string).collect();
        let line = format!("{line} -n {} --token {}", self.name, self.account.token());
        Cli(self.sandbox).run(&line, &input.join("\n")).await
    }

    async fn deploy(&self, app: &str, objects: &[Value]) -> Result<String, String> {
        self.windrose(&format!("deploy {app} -f - --timeout 3m"), objects).await
    }

    /// On the hub, in the team's namespace.
    async fn kubectl(&self, line: &str, input: &Value) -> Result<String, String> {
        let kubeconfig = format!("--kubeconfig={}", self.account.kubeconfig().display());
        let args = ["-n", self.name].into_iter().chain(line.split(' ')).chain([kubeconfig.as_str()]);
        self.sandbox
            .hub()
            .kubectl_with_input(args, &input.to_string())
            .await
            .map_err(|error| error.to_string())
    }

    fn object(&self, api: &str, kind: &str, name: &str, body: Value) -> Value {
        with(&cluster_scoped(api, kind, name, body), json!({"metadata": {"namespace": self.name}}))
    }

    fn config_map(&self, name: &str, value: &str) -> Value {
        self.object("v1", "ConfigMap", name, json!({"data": {"value": value}}))
    }

    /// A rollout in Open Cluster Management's YAML.
    fn rollout(&self, name: &str, placement: &str, template: &Value) -> Value {
        let spec = json!({"placementRefs": [{"name": placement}], "manifestWorkTemplate": template});
        self.object(ROLLOUT_API, "ManifestWorkReplicaSet", name, json!({"spec": spec}))
    }

    /// Waits until `describe` shows the text.
    async fn until_described(&self, subject: &str, text: &str) -> String {
        eventually(async || {
            let described =
                self.windrose(&format!("describe {subject}"), &[]).await.map_err(anyhow::Error::msg)?;
            ensure!(described.contains(text), "{text:?} is not in: {described}");
            Ok(described)
        })
        .await
    }
}

/// `windrose team`, as the hub's administrator.
async fn administer(sandbox: &Sandbox, line: &str) -> Result<String, String> {
    Cli(sandbox).run(&format!("team {line} --kubeconfig {}", sandbox.hub().kubeconfig().display()), "").await
}

/// The first cluster, which is in production.
fn cluster(sandbox: &Sandbox) -> Server {
    Server(Rest::of(&sandbox.clusters()[0]))
}

#[track_caller]
fn assert_refused(outcome: Result<String, String>, expected: &str) {
    match outcome {
        Ok(printed) => panic!("it was not refused with {expected:?}: {printed}"),
        Err(refusal) => assert!(refusal.contains(expected), "not {expected:?}: {refusal}"),
    }
}
