//! `windrose dev`, and the control planes that the other tests stand on.

// The tests find processes and sockets in `/proc`.
#![cfg(target_os = "linux")]

mod scale;
mod simulation;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, Controllers, Process, ProcessGroup, Tool};

use crate::support::{BINARY, eventually};

/// A user's machine in miniature: its own tools, temporary folder and sandbox folder.
///
/// All three are inside a `ProcessGroup`'s folder, so that not even a detached sandbox outlives a killed test.
struct Machine {
    process_group: ProcessGroup,
    tools: PathBuf,
    tmp: PathBuf,
    dir: PathBuf,
}

/// A process as `/proc` shows it.
#[derive(Debug)]
struct ProcessInfo {
    folder: PathBuf,
    args: Vec<String>,
}

impl Machine {
    async fn new() -> Self {
        let process_group = ProcessGroup::new().unwrap();
        let [tools, tmp, dir] = ["tools", "tmp", "my sandbox"].map(|name| process_group.scratch().join(name));
        fs::create_dir(&tools).unwrap();
        fs::create_dir(&tmp).unwrap();
        for tool in [
            Tool::Etcd,
            Tool::ApiServer,
            Tool::ControllerManager,
            Tool::Kubectl,
            Tool::Jaeger,
            Tool::Mosquitto,
        ] {
            let program = tool.find().await.unwrap();
            symlink(&program, tools.join(program.file_name().unwrap())).unwrap();
        }
        Self { process_group, tools, tmp, dir }
    }

    /// Starts `windrose dev <args>`, with its output in a log called `name`.
    fn dev(&self, name: &str, args: &[&str]) -> Process {
        let process_spec = self.process_group.program(name, BINARY).args(["dev"]).args(args);
        let process_spec = process_spec.env("KUBEBUILDER_ASSETS", &self.tools).env("TMPDIR", &self.tmp);
        process_spec.flag("--dir", &self.dir).spawn().unwrap()
    }

    /// The live processes that run in this machine's folders or name them.
    fn processes(&self) -> Vec<ProcessInfo> {
        let named =
            |line: &str| [&self.tmp, &self.dir].iter().any(|folder| line.contains(folder.to_str().unwrap()));
        let read = |folder: PathBuf| {
            let line = fs::read_to_string(folder.join("cmdline")).ok().filter(|line| !line.is_empty())?;
            let ours = named(&line) || fs::read_link(folder.join("cwd")).ok()?.starts_with(&self.tmp);
            ours.then(|| ProcessInfo {
                folder,
                args: line.split_terminator('\0').map(str::to_owned).collect(),
            })
        };
        fs::read_dir("/proc").unwrap().filter_map(|entry| read(entry.ok()?.path())).collect()
    }

    async fn api_servers_run(&self) {
        let is_api_server = |process: &&ProcessInfo| process.args[0].ends_with("kube-apiserver");
        eventually(async || {
            let found = self.processes();
            ensure!(found.iter().filter(is_api_server).count() == 2, "{found:#?}");
            Ok(())
        })
        .await;
    }

    async fn is_left_clean(&self) {
        eventually(async || {
            let found = self.processes();
            ensure!(found.is_empty(), "{found:#?}");
            Ok(())
        })
        .await;
        assert_eq!(files(&self.tmp), [] as [PathBuf; 0]);
    }

    /// kubectl's answer to whether the holder of these credentials may do something.
    fn can(&self, kubeconfig: &Path, extra: &[&str], question: &str) -> bool {
        let mut kubectl = Command::new(self.tools.join("kubectl"));
        kubectl
            .env_clear()
            .env("HOME", self.process_group.scratch())
            .env("KUBECONFIG", kubeconfig)
            .args(extra);
        let output = kubectl.args(["auth", "can-i"]).args(question.split(' ')).output().unwrap();
        match String::from_utf8_lossy(&output.stdout).trim() {
            "yes" => true,
            "no" => false,
            _ => panic!("{output:?}"),
        }
    }
}

impl ProcessInfo {
    fn flag(&self, name: &str) -> Option<&Path> {
        self.args.windows(2).find(|pair| pair[0] == name).map(|pair| Path::new(&pair[1]))
    }

    /// The local addresses of its sockets, in the kernel's hexadecimal.
    fn local_addresses(&self) -> Vec<String> {
        let links = fs::read_dir(self.folder.join("fd"))
            .unwrap()
            .filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
        let links: Vec<_> = links.collect();
        let tables =
            ["tcp", "tcp6", "udp", "udp6"].map(|name| fs::read_to_string(self.folder.join("net").join(name)));
        let rows = tables.iter().flatten().flat_map(|table| table.lines().skip(1));
        rows.map(|row| row.split_whitespace().collect::<Vec<_>>())
            .filter(|row| links.contains(&format!("socket:[{}]", row[9]).into()))
            .map(|row| row[1].to_owned())
            .collect()
    }
}

/// Every file and folder under `dir`.
fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| files(&path).into_iter().chain([path])).collect()
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[tokio::test]
async fn a_detached_sandbox_is_private_and_runs_until_it_is_taken_down() {
    let machine = Machine::new().await;
    let up = machine.dev("up", &["up", "--clusters", "1", "--detach"]);
    assert!(up.exited().await.success(), "{}", up.log());

    let again = machine.dev("again", &["up", "--detach"]);
    assert!(!again.exited().await.success());
    assert!(again.log().contains("already running"), "{}", again.log());

    only_the_user_can_read_the_files(&machine);
    every_socket_is_on_loopback(&machine);
    no_component_administers_the_hub(&machine);
    the_token_reaches_the_fleet_resources_only(&machine);
    scale::every_component_is_scaled_from_outside(&machine).await;

    let down = machine.dev("down", &["down"]);
    assert!(down.exited().await.success(), "{}", down.log());
    assert!(!machine.dir.exists());
    machine.is_left_clean().await;

    let late = machine.dev("late", &["scale", "fanout", "2"]);
    assert!(!late.exited().await.success());
    assert!(late.log().contains("no sandbox is running"), "{}", late.log());
}

fn only_the_user_can_read_the_files(machine: &Machine) {
    for name in ["env", "control", "hub.kubeconfig", "cluster1.kubeconfig", "logs/gateway.log"] {
        assert_eq!(mode(&machine.dir.join(name)), 0o600, "{name}");
    }
    let scratch = fs::read_dir(&machine.tmp).unwrap().next().unwrap().unwrap().path();
    let private_files = files(&scratch).into_iter().filter(|path| path.is_file());
    for path in [machine.dir.clone(), scratch].into_iter().chain(private_files) {
        assert_eq!(mode(&path) & 0o077, 0, "{}", path.display());
    }
}

fn every_socket_is_on_loopback(machine: &Machine) {
    let mut count = 0;
    for process in machine.processes() {
        for address in process.local_addresses() {
            assert!(address.contains("0100007F:"), "{address} in {process:?}");
            count += 1;
        }
    }
    assert!(count > 10, "only {count} sockets were found");
}

fn no_component_administers_the_hub(machine: &Machine) {
    let processes = machine.processes();
    let components = processes.iter().filter(|process| process.flag("--admin-listen").is_some());
    let credentials = processes.iter().find_map(|process| process.flag("--hub-kubeconfig-dir")).unwrap();
    let on_hub = &credentials.join("kubeconfig");
    let given = components.filter_map(|component| component.flag("--kubeconfig"));
    let kubeconfigs: Vec<_> = given.chain([on_hub.as_path()]).collect();
    assert_eq!(kubeconfigs.len(), 8, "one for each service, and one for the agent");
    for kubeconfig in kubeconfigs {
        for question in ["* *", "impersonate users"] {
            assert!(!machine.can(kubeconfig, &[], question), "{} may {question}", kubeconfig.display());
        }
    }
    assert!(machine.can(on_hub, &[], "watch manifestworks -n cluster1"));
    assert!(!machine.can(on_hub, &[], "watch manifestworks -n default"));
}

fn the_token_reaches_the_fleet_resources_only(machine: &Machine) {
    let script = r#". "$0/env" && test -f "$WINDROSE_CA" && printf %s "$WINDROSE_TOKEN""#;
    let sourced = Command::new("/bin/sh").args(["-c", script]).arg(&machine.dir).output().unwrap();
    assert!(sourced.status.success(), "{sourced:?}");
    let token = ["--token", str::from_utf8(&sourced.stdout).unwrap()];
    let hub = machine.dir.join("hub.kubeconfig");
    assert!(machine.can(&hub, &token, "create manifestworkreplicasets"));
    assert!(machine.can(&hub, &token, "delete placements"));
    assert!(!machine.can(&hub, &token, "get secrets"));
}

#[tokio::test]
async fn the_broker_is_scaled_beside_mosquitto_and_ctrl_c_leaves_only_the_logs() {
    let machine = Machine::new().await;
    let up = machine.dev("up", &["up", "--clusters", "1", "--work-driver", "mqtt"]);
    eventually(async || {
        ensure!(up.log().contains("Ctrl-C") || up.exit_status().is_some(), "{}", up.log());
        Ok(())
    })
    .await;
    assert_eq!(up.exit_status(), None, "{}", up.log());
    let scale = machine.dev("scale", &["scale", "broker", "2"]);
    assert!(scale.exited().await.success(), "{}", scale.log());
    assert_eq!(scale.log().matches(" yes ").count(), 2, "{}", scale.log());
    only_the_user_can_read_the_files(&machine);
    every_socket_is_on_loopback(&machine);

    Command::new("/bin/sh").args(["-c", &format!("kill -s INT {}", up.pid())]).status().unwrap();
    assert!(up.exited().await.success(), "{}", up.log());
    machine.is_left_clean().await;
    assert!(machine.dir.join("logs/hub-apiserver.log").exists());
    assert!(!machine.dir.join("env").exists() && !machine.dir.join("hub.kubeconfig").exists());
}

#[tokio::test]
async fn a_killed_owner_leaves_no_process_and_its_folder_can_be_used_again() {
    let machine = Machine::new().await;
    for args in [&["up", "--clusters", "1"][..], &["up", "--clusters", "1", "--detach"]] {
        let up = machine.dev("up", args);
        machine.api_servers_run().await;
        up.kill();
        machine.is_left_clean().await;
    }
    assert!(machine.dev("down", &["down"]).exited().await.success());
    assert!(!machine.dir.exists());
}

#[tokio::test]
async fn a_failed_start_shows_the_log_and_leaves_no_process() {
    let machine = Machine::new().await;
    let faulty = machine.tools.join("kube-apiserver");
    let script = "#!/bin/sh\n[ \"$1\" = --version ] && exec echo v1.34.0\necho out of order >&2; exit 1";
    fs::remove_file(&faulty).unwrap();
    fs::write(&faulty, script).unwrap();
    fs::set_permissions(&faulty, PermissionsExt::from_mode(0o700)).unwrap();

    for (name, args) in [("up", &["up"][..]), ("detached", &["up", "--detach"])] {
        let up = machine.dev(name, args);
        assert!(!up.exited().await.success());
        let log = up.log();
        assert!(log.contains("-apiserver ended (exit status: 1)") && log.contains("out of order"), "{log}");
        machine.is_left_clean().await;
    }
}

fn workload(kind: &str, name: &str, image: &str) -> Value {
    let labels = json!({"app": name});
    let mut template =
        json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": image}]}});
    let (api_version, spec) = if kind == "Job" {
        template["spec"]["restartPolicy"] = json!("Never");
        ("batch/v1", json!({"backoffLimit": 0, "template": template}))
    } else {
        ("apps/v1", json!({"replicas": 2, "selector": {"matchLabels": labels}, "template": template}))
    };
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

#[test]
fn workloads_run_on_a_cluster_that_outlives_its_runtime_and_its_api_server() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let process_group = ProcessGroup::new().unwrap();
    let cluster =
        runtime().block_on(ControlPlane::start(&process_group, "one", &[], Controllers::Workloads)).unwrap();

    runtime().block_on(async {
        let kubectl = async |line: &str| cluster.kubectl(line.split(' ')).await.unwrap();
        let wait = async |what: &str| kubectl(&format!("wait --timeout=120s --for={what}")).await;
        let workloads = [
            workload("Deployment", "good", "app:1"),
            workload("Deployment", "bad", "app:broken"),
            workload("StatefulSet", "ordered", "app:1"),
            workload("Job", "good-job", "app:1"),
            workload("Job", "bad-job", "app:broken"),
        ];
        cluster.apply(workloads).await.unwrap();

        wait("condition=Available deployment/good").await;
        wait("jsonpath={.status.readyReplicas}=2 statefulset/ordered").await;
        wait("condition=Complete job/good-job").await;
        wait("condition=Failed job/bad-job").await;
        wait("jsonpath={.status.replicas}=2 deployment/bad").await;
        wait("jsonpath={.status.containerStatuses[0].state.waiting.reason}=CrashLoopBackOff pods -l app=bad")
            .await;
        wait("condition=Available=False deployment/bad").await;

        cluster.api_server().kill();
        assert!(cluster.kubectl(["get", "pods"]).await.is_err());
        cluster.api_server().restart().await.unwrap();

        kubectl("set image deployment/bad app=app:2").await;
        kubectl("rollout status --timeout=120s deployment/bad").await;
        kubectl("delete deployments,statefulsets,jobs --all --cascade=foreground --timeout=120s").await;
        assert_eq!(kubectl("get pods -o name").await, "");
    });
}
