//! The fleet queries, through the gateway.

use tonic::{Code, Streaming};
use windrose_proto::v1::{self, RolloutState, Scope, WorkState};

use crate::support::{FAILED, Fleet, Grpc, HEALTHY, Rollout, eventually, sandbox};

/// Three clusters that have their works and have reported nothing yet.
async fn rollout(name: &'static str) -> (Fleet, Rollout) {
    let fleet = Fleet::new(sandbox().await.hub(), name, 3).await;
    let rollout = fleet.roll_out("app", serde_json::json!([{"name": "all"}])).await;
    rollout.reaches("1:v1 2:v1 3:v1").await;
    (fleet, rollout)
}

fn scope(namespace: &str) -> Option<Scope> {
    Some(Scope { namespace: namespace.into(), ..Scope::default() })
}

/// Reads the stream up to the first response that `is_wanted`.
async fn until<M>(stream: &mut Streaming<M>, is_wanted: impl Fn(&M) -> bool) -> M {
    let search = async {
        loop {
            match stream.message().await.unwrap().unwrap() {
                answer if is_wanted(&answer) => return answer,
                _ => {}
            }
        }
    };
    tokio::time::timeout(crate::support::WAIT_TIMEOUT, search).await.unwrap()
}

#[tokio::test]
async fn each_watch_follows_the_reports_and_each_query_agrees() {
    let (fleet, rollout) = rollout("query").await;
    let grpc = Grpc::of(sandbox().await);
    let namespace = || "query".into();
    let name = || "app".into();
    let cluster = || "query-2".into();
    let value = || "Number".into();
    let request =
        v1::WatchRolloutStatusRequest { namespace: namespace(), name: name(), ..Default::default() };
    let mut by_cluster =
        grpc.status().watch_rollout_status(grpc.request(request)).await.unwrap().into_inner();
    let request = v1::WatchClusterStatusRequest { cluster: cluster(), ..Default::default() };
    let mut on_cluster =
        grpc.status().watch_cluster_status(grpc.request(request)).await.unwrap().into_inner();
    let request = v1::WatchFailuresRequest { scope: scope("query"), limit: 0 };
    let mut failures = grpc.status().watch_failures(grpc.request(request)).await.unwrap().into_inner();
    let request = v1::WatchFeedbackRequest { name: value(), scope: scope("query"), limit: 0 };
    let mut feedback = grpc.status().watch_feedback(grpc.request(request)).await.unwrap().into_inner();
    assert_eq!(until(&mut failures, |_| true).await.total_size, 0);

    for (number, report) in [(1, HEALTHY), (2, FAILED), (3, FAILED)] {
        rollout.report(number, report).await;
    }
    let is_failed =
        |status: &v1::RolloutStatus| status.state() == RolloutState::Failed && status.failed_count == 2;
    let answer = until(&mut by_cluster, |response| response.status.as_ref().is_some_and(is_failed)).await;
    assert!(answer.clusters.iter().map(|entry| &entry.cluster).eq(["query-2", "query-3", "query-1"]));
    let works = until(&mut on_cluster, |response| {
        response.works.iter().any(|work| work.state() == WorkState::Failed)
    })
    .await
    .works;
    let grouped =
        until(&mut failures, |response| response.failures.iter().any(|failure| failure.work_count == 2))
            .await
            .failures;
    assert_eq!(grouped[0].cause.as_ref().unwrap().message, "quota exceeded");
    let summary =
        Some(v1::FeedbackSummary { reading_count: 3, sum: Some(6), minimum: Some(1), maximum: Some(3) });
    until(&mut feedback, |response| response.summary == summary).await;

    let request = v1::GetClusterStatusRequest { cluster: cluster(), ..Default::default() };
    assert_eq!(
        grpc.status().get_cluster_status(grpc.request(request)).await.unwrap().into_inner().works,
        works
    );
    let request = v1::ListFailuresRequest { scope: scope("query"), ..Default::default() };
    assert_eq!(
        grpc.status().list_failures(grpc.request(request)).await.unwrap().into_inner().failures,
        grouped
    );
    let request =
        v1::GetFeedbackRequest { name: value(), scope: scope("query"), page_size: 2, ..Default::default() };
    let page = grpc.status().get_feedback(grpc.request(request)).await.unwrap().into_inner();
    assert_eq!((page.summary, page.readings.len(), page.next_page_token.is_empty()), (summary, 2, false));

    let states = vec![WorkState::Failed.into()];
    let mut request = v1::GetRolloutStatusRequest {
        namespace: namespace(),
        name: name(),
        states,
        page_size: 1,
        ..Default::default()
    };
    for expected in ["query-2", "query-3"] {
        let page =
            grpc.status().get_rollout_status(grpc.request(request.clone())).await.unwrap().into_inner();
        assert!(page.clusters.iter().map(|entry| &entry.cluster).eq([expected]));
        request.page_token = page.next_page_token;
    }
    assert_eq!(request.page_token, "");

    fleet.hub.delete(&rollout.path).await;
    let end = loop {
        if let Err(end) = by_cluster.message().await.map(Option::unwrap) {
            break end;
        }
    };
    assert_eq!(end.code(), Code::NotFound);
}

#[tokio::test]
async fn a_tenant_sees_its_own_rollouts_and_no_more() {
    let sandbox = sandbox().await;
    let _ = rollout("tenant").await;
    let account = sandbox.hub().service_account("tenant", "team").await.unwrap();
    for line in [
        "create role team -n tenant --verb=get,list --resource=manifestworkreplicasets",
        "create rolebinding team -n tenant --role=team --serviceaccount=tenant:team",
    ] {
        sandbox.hub().kubectl(line.split(' ')).await.unwrap();
    }
    let grpc = Grpc::of(sandbox).with_token(account.token());
    let own =
        v1::GetRolloutStatusRequest { namespace: "tenant".into(), name: "app".into(), ..Default::default() };
    eventually(async || Ok(grpc.status().get_rollout_status(grpc.request(own.clone())).await?)).await;
    let failures = async |namespace| {
        let request = v1::ListFailuresRequest { scope: scope(namespace), ..Default::default() };
        grpc.status().list_failures(grpc.request(request)).await.err().map(|refusal| refusal.code())
    };
    let denied = Some(Code::PermissionDenied);
    assert_eq!(
        [failures("tenant").await, failures("default").await, failures("").await],
        [None, denied, denied]
    );
    let cluster = v1::GetClusterStatusRequest { cluster: "tenant-1".into(), ..Default::default() };
    assert_eq!(
        grpc.status().get_cluster_status(grpc.request(cluster)).await.err().map(|error| error.code()),
        denied
    );
}
