//! The examples in `--help`, and completions for shells.

use anyhow::Result;
use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::output;

/// Each example is shown in the help of its command, and of that command's parents.
const EXAMPLES: &str = "\
windrose demo
windrose demo --exit
windrose deploy shop -f manifests/ --selector env=prod
windrose deploy shop -f ./chart --values prod.yaml
windrose deploy shop -f shop.yaml --strategy progressive --canary env=staging
windrose deploy shop -f shop.yaml --strategy progressive --max-concurrency 10%
windrose deploy shop -f shop.yaml --strategy per-group --group eu:region=eu --group us:region=us
windrose deploy shop -f shop.yaml --unset canary,failover-after
windrose deploy shop -f shop.yaml -l region=eu --confirm-removal --dry-run
windrose deploy shop -f shop.yaml --timeout 10m -o json
windrose deploy shop --git https://example.com/shop.git --ref main --path deploy/prod -l env=prod
windrose deploy cert-manager --chart oci://example.com/charts/cert-manager --version ~1.21
windrose source refresh shop
windrose source confirm shop 4f2a9c1
windrose apply -f placement.yaml -f rollout.yaml
windrose apply -R -f fleet/ --dry-run
windrose get clusters -l env=prod -o wide
windrose get apps -A --watch
windrose get mwrs shop -o yaml
windrose describe app shop
windrose describe cluster/edge-1
windrose delete app shop --wait
windrose delete app shop --keep-workloads
windrose delete -f rollout.yaml --dry-run
windrose status
windrose status -n shop
windrose doctor
windrose doctor --context staging
windrose explain placement production
windrose explain placement -f placement.yaml --cluster edge-1
windrose rollout status shop --timeout 10m
windrose rollout history shop
windrose rollout undo shop --to-revision 3
windrose rollout pause shop
windrose rollout resume shop
windrose rollout abort shop
windrose rollout confirm shop --dry-run
windrose rollout approve shop --gate sign-off
windrose render shop --cluster edge-1
windrose diff -f shop.yaml
windrose cluster token edge-1
windrose cluster token edge-1 --broker
windrose cluster token --list
windrose cluster token --revoke x7k2p
windrose cluster accept edge-1
windrose cluster deny edge-1
windrose cluster label edge-1 env=prod spare-
windrose cluster taint edge-1 maintenance:NoSelectIfNew
windrose cluster prune edge-1 --dry-run
windrose cluster remove edge-1 --keep-workloads
windrose team create shop --set global --group shop-developers
windrose team create shop --set staging --target-namespace shop-jobs --dry-run > shop.yaml
windrose team grant shop --kind ServiceMonitor.monitoring.coreos.com
windrose team revoke shop --target-namespace shop-jobs
windrose team list
windrose addon enable monitoring --placement production
windrose addon disable monitoring --clusters edge-1,edge-2
windrose addon pause monitoring
windrose addon resume monitoring
windrose addon approve monitoring --gate sign-off
windrose addon list
windrose addon status monitoring
windrose addon render monitoring --cluster edge-1
windrose addon lint -f addon.yaml
windrose login --server hub.example.com:443 --ca ca.crt --service-account shop/deployer
windrose login --server hub.example.com:443 --context staging --kube-context staging-hub
windrose context list
windrose context use staging
windrose context use staging --namespace shop
windrose context delete staging
windrose context token
windrose dev up --clusters 5 --detach
windrose dev scale fanout 3
windrose dev down
windrose install --image registry.example.com/windrose:0.1.0
windrose join --cluster-name edge-1 JOIN_TOKEN
windrose migrate hub --dry-run
windrose migrate agent --kubeconfig edge-1.kubeconfig --image registry.example.com/windrose:0.1.0
windrose uninstall agent --kubeconfig edge-1.kubeconfig
windrose serve placement --kubeconfig hub.kubeconfig --listen 127.0.0.1:9001
windrose agent work --spoke-cluster-name edge-1 --workload-source-config hub.kubeconfig
windrose crds hub | kubectl apply --server-side -f -
windrose version
windrose version --client
windrose completion bash > ~/.local/share/bash-completion/completions/windrose
windrose completion fish | source";

const FOOTER: &str = "\
To begin: `windrose demo` starts a fleet on this machine, and `windrose login` connects to your own.

Exit status: 0 on success, 1 on failure, and 2 for a wrong command line.";

#[derive(Debug, clap::Args)]
pub(crate) struct Completion {
    #[arg(value_enum)]
    shell: Shell,
}

impl Completion {
    pub(crate) fn run(self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command(), "windrose", &mut script);
        output::text_block(&String::from_utf8_lossy(&script))
    }
}

/// The whole command line.
pub(crate) fn command() -> Command {
    crate::Command::command()
        .after_help(FOOTER)
        .mut_subcommands(|subcommand| with_examples(subcommand, "windrose"))
}

fn with_examples(command: Command, parent: &str) -> Command {
    let path = format!("{parent} {}", command.get_name());
    let examples = EXAMPLES.lines().filter(|line| format!("{line} ").contains(&format!("{path} ")));
    let command = match examples.collect::<Vec<_>>().join("\n  ") {
        none if none.is_empty() => command,
        examples => command.after_help(format!("Examples:\n  {examples}")),
    };
    command.mut_subcommands(|subcommand| with_examples(subcommand, &path))
}

#[cfg(all(test, feature = "sandbox"))]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        command().debug_assert();
        for subcommand in command().get_subcommands() {
            assert!(
                subcommand.get_after_help().is_some(),
                "add an example of `windrose {}`",
                subcommand.get_name()
            );
        }
        for example in EXAMPLES.lines() {
            let words =
                example.split(['|', '>']).find(|stage| stage.trim().starts_with("windrose ")).unwrap();
            if let Err(error) = command().try_get_matches_from(words.split_whitespace()) {
                panic!("{example}: {error}");
            }
        }
    }
}
