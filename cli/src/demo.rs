//! `windrose demo`: a sandbox, one deployment through it, and a broken one that is rolled back.

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use windrose_proto::v1::{GetRolloutStatusRequest, RolloutState};
use windrose_sandbox::{Options, Sandbox, interrupted, shell_word};

use crate::client::{ConnectionOptions, GatewayClient, rpc_error};
use crate::{apply, dev, files, output, rollout};

const HELLO_EXAMPLE: &str = include_str!("../../examples/hello.yaml");
const ROLLBACK_EXAMPLE: &str = include_str!("../../examples/rollback.yaml");
const ROLLOUT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug, clap::Args)]
pub(crate) struct Demo {
    /// Stop everything once the examples have run
    #[arg(long)]
    exit: bool,
    /// The folder for the sandbox's kubeconfigs, its `env` file and its logs
    #[arg(long, value_name = "DIR", default_value = ".windrose")]
    dir: PathBuf,
}

impl Demo {
    pub(crate) async fn run(self) -> Result<()> {
        let mut interrupted = pin!(interrupted()?);
        let sandbox = tokio::select! {
            sandbox = self.deploy() => sandbox?,
            () = &mut interrupted => bail!("interrupted before the examples had run"),
        };
        if self.exit {
            return section("Stopping. Without --exit, the fleet and Jaeger stay up.");
        }
        section("Press Ctrl-C to stop everything.")?;
        tokio::select! {
            () = sandbox.stop_requested() => Ok(()),
            () = interrupted => Ok(()),
        }
    }

    async fn deploy(&self) -> Result<Sandbox> {
        output::line("Starting a hub, three clusters, Jaeger and Windrose on loopback.")?;
        let options = Options { dir: Some(self.dir.clone()), ..Options::new(dev::this_binary()?) };
        let sandbox = Sandbox::start(&options, |step| output::note(format!("  {step}"))).await?;
        let connection = ConnectionOptions {
            server: Some(sandbox.gateway_address().to_string()),
            ca: Some(sandbox.ca_file().to_owned()),
            token: Some(sandbox.token().to_owned()),
            context: None,
        };
        let client = connection.connect().await?;

        section("Deploying examples/hello.yaml to the clusters labelled env=prod.")?;
        apply::apply(&client, &files::parse("examples/hello.yaml", HELLO_EXAMPLE.as_bytes(), None)?).await?;
        let trace = rollout::wait(&client, "default", "hello", ROLLOUT_TIMEOUT).await?;
        section(&format!("The trace: {}/trace/{trace}", sandbox.jaeger().url()))?;
        let trace = break_and_roll_back(&client).await?;
        section(&format!(
            "The failure and the way back, in one trace: {}/trace/{trace}",
            sandbox.jaeger().url()
        ))?;

        let word = |path: &Path| shell_word(&path.to_string_lossy());
        let windrose = word(Path::new(&std::env::args_os().next().unwrap_or("windrose".into())));
        section(&format!("In another terminal, run `. {}` and try:", word(&self.dir.join("env"))))?;
        for command in ["get works", "explain placement production", "apply -f examples/canary.yaml"] {
            output::line(format!("  {windrose} {command}"))?;
        }
        Ok(sandbox)
    }
}

/// Returns the id of the broken change's trace.
async fn break_and_roll_back(client: &GatewayClient) -> Result<String> {
    let namespace = "default";
    let name = "checkout";
    let deploy = async |text: &str| {
        apply::apply(client, &files::parse("examples/rollback.yaml", text.as_bytes(), None)?).await
    };
    section("Deploying examples/rollback.yaml: staging first, with failureStrategy: AbortAll.")?;
    deploy(ROLLBACK_EXAMPLE).await?;
    rollout::wait(client, namespace, name, ROLLOUT_TIMEOUT).await?;

    section("Now with a broken image. Only staging gets it, and nobody has to act.")?;
    // Kubernetes calls a Deployment failed only at its deadline, and nobody wants to watch that for a minute.
    deploy(&ROLLBACK_EXAMPLE.replace("nginx:1.29", "nginx:broken").replace("Seconds: 60", "Seconds: 3"))
        .await?;
    let outcome = rollout::wait(client, namespace, name, ROLLOUT_TIMEOUT).await;
    let request =
        GetRolloutStatusRequest { namespace: namespace.into(), name: name.into(), ..Default::default() };
    let status = client.status().get_rollout_status(request).await.map_err(rpc_error)?.into_inner().status;
    let status = status.unwrap_or_default();
    ensure!(status.state() == RolloutState::Aborted, "the broken image was not rolled back: {outcome:?}");
    output::line("")?;
    rollout::history(client, namespace, name).await?;
    Ok(status.trace_id)
}

fn section(title: &str) -> Result<()> {
    output::line("")?;
    output::line(title)
}
