//! What users of kubectl expect.

use std::process::Stdio;

use anyhow::ensure;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{assert_has, isolated, outcome};
use crate::support::{BINARY, Cli, FAILED, Fleet, WAIT_TIMEOUT, eventually, sandbox};

#[tokio::test]
async fn a_fleet_can_be_listed_watched_and_examined_and_its_text_stays_text() {
    let sandbox = sandbox().await;
    let home = tempfile::tempdir().unwrap();
    let cli = Cli(sandbox);
    let fleet = Fleet::new(sandbox.hub(), "cli-habits", 1).await;
    let command = |args: &str| {
        let mut command = isolated(BINARY, home.path());
        command.envs(sandbox.env()).args(args.split(' '));
        command
    };
    let mut watch = command("get ro -n cli-habits --watch").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut shows = async |word| {
        let find = async { while !lines.next_line().await.unwrap().unwrap().contains(word) {} };
        tokio::time::timeout(WAIT_TIMEOUT, find).await.unwrap();
    };
    let rollout = fleet.roll_out("web", json!([{"name": "all"}])).await;
    rollout.reaches("1:v1").await;
    shows("Progressing").await;

    rollout.report(1, FAILED).await;
    let work = rollout.work_path(1).await;
    let hostile = "\u{1b}[2J\u{9b}31m\u{202e}gotcha";
    let status = fleet.hub.get(&work).await.unwrap()["status"].to_string();
    let status = status.replace("\"quota exceeded\"", &json!(hostile).to_string());
    fleet.hub.merge(&format!("{work}/status"), json!({"status": status.parse::<Value>().unwrap()})).await;
    shows("Failed").await;
    let name = cli.ok("get mw -n cli-habits-1 -o name").await.trim().to_owned();
    for args in [
        "get mwrs -n cli-habits -o wide",
        "get works -A -l fleet=cli-habits -o yaml",
        &format!("get {name} -n cli-habits-1 -o json"),
        &format!("describe {name} -n cli-habits-1"),
        "describe cluster cli-habits-1",
        "describe rollout web -n cli-habits",
        "status -n cli-habits",
        "doctor -n cli-habits",
    ] {
        eventually(async || {
            let said = outcome(&mut command(args)).await;
            assert_eq!(said.is_err(), args.starts_with("doctor"), "{args}: {said:?}");
            let said = said.unwrap_or_else(|stderr| stderr);
            assert!(!said.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{args}: {said:?}");
            ensure!(said.contains("gotcha"), "{args}: {said}");
            Ok(())
        })
        .await;
    }
    assert_has(&cli.ok("describe pl all -n cli-habits").await, &["Clusters: 1", "PlacementSatisfied True"]);
    assert_has(&cli.ok("status -n cli-habits").await, &["Rollouts: 1 (1 Failed)", "Failures: 1"]);
    let said = outcome(&mut command("doctor -n cli-habits")).await.unwrap_err();
    assert_has(&said, &["ok serving: gateway, placement", "FAIL rollout cli-habits/web is Failed"]);
    assert_has(
        &outcome(&mut command("doctor --token wrong")).await.unwrap_err(),
        &["FAIL", "windrose login"],
    );

    let version = env!("CARGO_PKG_VERSION");
    let said = cli.ok("version").await;
    for name in ["client", "gateway", "placement", "fanout", "status", "addon", "registration"] {
        assert_has(&said, &[&format!("{name} {version}\n")]);
    }
    assert_has(
        &cli.run("cluster remove cli-habits-1", "").await.unwrap_err(),
        &["nothing was changed", "--yes"],
    );
    assert_eq!(cli.ok("delete rollout/web -n cli-habits").await, "rollout cli-habits/web deleted\n");
    assert_eq!(command("get nonsense").output().await.unwrap().status.code(), Some(2));
}

#[tokio::test]
async fn bash_completes_commands() {
    let home = tempfile::tempdir().unwrap();
    let script = r#"source <("$0" completion bash); COMP_WORDS=(windrose doc); COMP_CWORD=1
                    _windrose windrose doc windrose; echo "${COMPREPLY[@]}""#;
    assert_eq!(
        outcome(isolated("bash", home.path()).args(["-c", script, BINARY])).await.unwrap(),
        "doctor\n"
    );
}
