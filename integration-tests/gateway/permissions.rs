//! What every RPC refuses, at the gateway and at its service directly.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;
use serde_json::json;
use tokio::time::timeout;
use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use tonic::{Code, Status, Streaming};
use windrose_api::HubService;
use windrose_sandbox::{Process, Sandbox};

use super::rpc::{RequestTarget, Rpc};
use crate::support::{BINARY, FAILED, Fleet, Rollout, WAIT_TIMEOUT, eventually, sandbox};

/// Two teams, each with a namespace and a cluster. Every name of theirs begins with the namespace's.
const OURS: RequestTarget<'_> = RequestTarget { namespace: "tenant-ours", cluster: "tenant-ours-1" };
const THEIRS: RequestTarget<'_> = RequestTarget { namespace: "tenant-theirs", cluster: "tenant-theirs-1" };

/// The sandbox's services, the operator's API that it lacks, and a gateway in front of them all.
struct ApiEndpoints {
    gateway: Channel,
    services: Vec<(&'static str, Channel)>,
    _processes: [Process; 2],
}

impl ApiEndpoints {
    async fn open(sandbox: &Sandbox) -> Self {
        let process_group = sandbox.process_group();
        let front = process_group.reserve_address().unwrap();
        let operator = process_group.reserve_address().unwrap();
        let of = |service: HubService| (service.name(), sandbox.service_address(service).unwrap());
        let services = [
            ("PlacementService", of(HubService::Placement)),
            ("RolloutService", of(HubService::Fanout)),
            ("StatusService", of(HubService::Status)),
            ("AddonService", of(HubService::Addon)),
            ("ClusterService", of(HubService::Registration)),
            ("SourceService", of(HubService::Source)),
            ("OperatorService", ("operator", operator)),
        ];
        let tls = process_group.issue_certificate("permissions").unwrap();
        let ca_bundle = [sandbox.ca_file(), &tls.ca_file].map(|path| std::fs::read(path).unwrap()).concat();
        let bundle = process_group.scratch().join("permissions-cas.crt");
        std::fs::write(&bundle, &ca_bundle).unwrap();
        let serve = |word: &str, address: SocketAddr| {
            (process_group.windrose(&format!("permissions-{word}"), BINARY, ["serve", word]).unwrap())
                .flag("--listen", address.to_string())
                .flag("--tls-cert-file", &tls.cert_file)
                .flag("--tls-private-key-file", &tls.key_file)
        };
        let account = sandbox.hub().service_account("default", "permissions-operator").await.unwrap();
        let backends = services.map(|(_, (word, address))| format!("--backend={word}=https://{address}"));
        let processes = [
            serve("operator", operator).flag("--kubeconfig", account.kubeconfig()).start().await.unwrap(),
            serve("gateway", front).args(backends).flag("--backend-ca-file", bundle).start().await.unwrap(),
        ];
        let trust = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca_bundle));
        let dial = |address: SocketAddr| {
            let endpoint = Channel::from_shared(format!("https://{address}")).unwrap();
            endpoint.tls_config(trust.clone()).unwrap().connect_lazy()
        };
        let services = services.map(|(service, (_, address))| (service, dial(address))).into();
        Self { gateway: dial(front), services, _processes: processes }
    }

    fn to(&self, rpc: &Rpc) -> [(String, &Channel); 2] {
        let direct = self.services.iter().find(|(service, _)| *service == rpc.service);
        let (_, direct) = direct.unwrap_or_else(|| panic!("no process serves {}/{}", rpc.service, rpc.name));
        [("at the gateway", &self.gateway), ("at its service", direct)]
            .map(|(endpoint, channel)| (format!("{} {endpoint}", rpc.name), channel))
    }
}

#[tokio::test]
async fn every_rpc_needs_the_callers_own_right_and_shows_no_more() {
    let sandbox = sandbox().await;
    let endpoints = ApiEndpoints::open(sandbox).await;
    let rpcs = Rpc::all();
    assert!(rpcs.iter().any(|rpc| rpc.name == "ApplyRollout"));
    let teams = [populate(sandbox, THEIRS).await, populate(sandbox, OURS).await];
    let nobody = sandbox.hub().service_account("default", "nobody").await.unwrap();
    let member = member_of_our_team(sandbox).await;

    let mut faults = Vec::new();
    for rpc in &rpcs {
        // A push has a token of its own, and one for the hub counts for nothing there.
        let without_permissions =
            if rpc.name == "ReceivePush" { Code::Unauthenticated } else { Code::PermissionDenied };
        for (endpoint, channel) in endpoints.to(rpc) {
            for (who, token, code) in [
                ("no token", None, Code::Unauthenticated),
                ("a forged token", Some("forged"), Code::Unauthenticated),
                ("a token with no permissions", Some(nobody.token()), without_permissions),
            ] {
                let refusal = rpc.call(channel, token, rpc.request(OURS)).await.err();
                if refusal.as_ref().map(Status::code) != Some(code) {
                    faults.push(format!("{endpoint} answers {who} with {refusal:?}"));
                }
            }
        }
    }
    let mut watches = Vec::new();
    for rpc in
        rpcs.iter().filter(|rpc| ["Get", "List", "Watch"].iter().any(|prefix| rpc.name.starts_with(prefix)))
    {
        for (endpoint, channel) in endpoints.to(rpc) {
            let found = leaks(rpc, channel, &member, sandbox.token()).await;
            faults.extend(found.into_iter().map(|fault| format!("{endpoint} {fault}")));
            if rpc.synced().is_some() && is_namespaced(rpc) {
                watches.push((endpoint, rpc.call(channel, Some(&member), rpc.request(OURS)).await.unwrap()));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    // The other team's change comes first, so a watch that leaked it would do so before it shows ours.
    for (fleet, rollout) in &teams {
        for path in [fleet.placement("all"), rollout.path.clone(), rollout.work_path(1).await] {
            fleet.hub.merge(&path, json!({"metadata": {"labels": {"touched": "yes"}}})).await;
        }
    }
    for (endpoint, mut watch) in watches {
        let seen = timeout(WAIT_TIMEOUT, read(&mut watch, |bytes| contains_text(bytes, "touched"))).await;
        let seen = seen.unwrap_or_else(|_| panic!("{endpoint} needs an object here to show")).unwrap();
        assert!(contains_text(&seen, "touched") && !contains_text(&seen, THEIRS.namespace), "{endpoint}");
    }
}

/// Gives a team a placement, a rollout and a work, with a failure and a feedback value.
async fn populate(sandbox: &Sandbox, team: RequestTarget<'static>) -> (Fleet, Rollout) {
    let fleet = Fleet::new(sandbox.hub(), team.namespace, 1).await;
    let rollout = fleet.roll_out("app", json!([{"name": "all"}])).await;
    rollout.reaches("1:v1").await;
    rollout.report(1, FAILED).await;
    eventually(async || {
        let replica_set = fleet.hub.get(&rollout.path).await?;
        ensure!(
            replica_set["status"]["summary"]["total"] == 1,
            "the status service has not counted the work"
        );
        Ok(())
    })
    .await;
    (fleet, rollout)
}

/// A token that may read everything in our two namespaces, and nothing else.
async fn member_of_our_team(sandbox: &Sandbox) -> String {
    let hub = sandbox.hub();
    let rbac = "rbac.authorization.k8s.io/v1";
    let member = hub.service_account(OURS.namespace, "member").await.unwrap();
    for namespace in [OURS.namespace, OURS.cluster] {
        let metadata = json!({"name": "member", "namespace": namespace});
        let rule = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]});
        let role = json!({"apiVersion": rbac, "kind": "Role", "metadata": metadata, "rules": [rule]});
        let binding = json!({
            "apiVersion": rbac, "kind": "RoleBinding", "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "member"},
            "subjects": [{"kind": "ServiceAccount", "name": "member", "namespace": OURS.namespace}],
        });
        hub.apply([role, binding]).await.unwrap();
        let works = format!("/apis/work.open-cluster-management.io/v1/namespaces/{namespace}/manifestworks");
        let list = || http::Request::get(&works).body(Vec::new());
        eventually(async || Ok(member.client()?.request_text(list()?).await?)).await;
    }
    member.token().to_owned()
}

fn is_namespaced(rpc: &Rpc) -> bool {
    rpc.request(OURS) != rpc.request(THEIRS)
}

/// As a member of our team, reads our team's objects, the other team's, everyone's and each mix. Returns the leaks.
async fn leaks(rpc: &Rpc, channel: &Channel, member: &str, administrator: &str) -> Vec<String> {
    let ask = async |token: &str, request| {
        let mut answer = rpc.call(channel, Some(token), request).await?;
        let synced = rpc.synced();
        read(&mut answer, |message| synced.as_ref().is_none_or(|synced| message == synced)).await
    };
    let mut faults = Vec::new();
    let aims = ["", OURS.namespace, THEIRS.namespace].map(|namespace| {
        ["", OURS.cluster, THEIRS.cluster].map(|cluster| RequestTarget { namespace, cluster })
    });
    let mut asked = BTreeSet::new();
    for aim in aims.into_iter().flatten().filter(|&aim| asked.insert(rpc.request(aim))) {
        match ask(member, rpc.request(aim)).await {
            Ok(answer) if contains_text(&answer, THEIRS.namespace) => {
                faults.push(format!("leaks at {aim:?}"));
            }
            _ => {}
        }
    }
    let theirs = ask(member, rpc.request(THEIRS)).await;
    if !theirs.as_ref().is_err_and(|error| error.code() == Code::PermissionDenied) {
        faults.push(format!("answers for another team with {theirs:?}"));
    }
    // Finding no leak means something only if there was an answer, and something to leak.
    if is_namespaced(rpc) && (!rpc.takes("name") || rpc.takes("scope")) {
        for (token, team) in [(member, OURS), (administrator, THEIRS)] {
            let listing = async {
                while !ask(token, rpc.request(team))
                    .await
                    .is_ok_and(|response| contains_text(&response, team.namespace))
                {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
            };
            timeout(WAIT_TIMEOUT, listing)
                .await
                .unwrap_or_else(|_| panic!("{} needs an object to list", rpc.name));
        }
    }
    faults
}

/// The concatenated messages, up to the first that `is_last`.
async fn read(answer: &mut Streaming<Bytes>, is_last: impl Fn(&[u8]) -> bool) -> Result<Vec<u8>, Status> {
    let mut all = Vec::new();
    while let Some(message) = answer.message().await? {
        all.extend_from_slice(&message);
        if is_last(&message) {
            break;
        }
    }
    Ok(all)
}

/// Whether the encoded response contains `text`. Protobuf stores text as it is.
fn contains_text(answer: &[u8], text: &str) -> bool {
    String::from_utf8_lossy(answer).contains(text)
}
