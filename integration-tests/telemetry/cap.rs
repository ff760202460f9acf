//! A rollout to a thousand clusters stays a trace that a person can read.

use std::collections::BTreeSet;

use anyhow::ensure;
use serde_json::Value;
use windrose_api::HubService;
use windrose_sandbox::{Jaeger, ProcessGroup};

use super::trace::{Trace, id_in};
use super::wide::WideHub;
use crate::support::eventually;

const CLUSTERS: usize = 1000;
/// The works of the last three clusters are refused.
const WRITABLE: usize = CLUSTERS - 3;

fn traceparent(work: &Value) -> &Value {
    &work["metadata"]["annotations"]["windrose.dev/traceparent"]
}

fn clusters(works: &[Value]) -> BTreeSet<String> {
    works.iter().map(|work| work["metadata"]["namespace"].as_str().unwrap().to_owned()).collect()
}

#[tokio::test]
async fn a_hundred_clusters_have_spans_and_so_has_every_failure() {
    let process_group = ProcessGroup::new().unwrap();
    let (hub, jaeger) =
        tokio::try_join!(WideHub::start(&process_group, CLUSTERS, WRITABLE), Jaeger::start(&process_group))
            .unwrap();
    let start = async |service| {
        let process_spec = hub.prepare(service, &hub.admit(service).await.unwrap()).unwrap();
        jaeger.collect_from(process_spec).start().await.unwrap()
    };
    let _others = [start(HubService::Placement).await, start(HubService::Status).await];
    let fanout = start(HubService::Fanout).await;
    let has = async |count: &str, expected: usize| {
        let counts = hub.counts().await?;
        ensure!(counts[count] == expected, "{counts}");
        Ok(())
    };
    hub.roll_out(1).await.unwrap();
    eventually(async || has("total", WRITABLE).await).await;

    let works = hub.works().await.unwrap();
    let id = id_in(traceparent(&works[0])).unwrap();
    assert!(works.iter().all(|work| id_in(traceparent(work)).unwrap() == id));
    let (traced, untraced): (Vec<_>, Vec<_>) =
        works.into_iter().partition(|work| traceparent(work).as_str().unwrap().contains("-01;"));
    assert_eq!(traced.len(), 100);
    // The healthy ones go first. Once the failures are in Jaeger, any span of theirs would be too.
    let healthy = [&traced[..2], &untraced[..5]].concat();
    let failed = &untraced[5..8];
    hub.report(&healthy, true).await.unwrap();
    eventually(async || has("available", healthy.len()).await).await;
    hub.report(failed, false).await.unwrap();

    let refused: BTreeSet<_> = (WRITABLE..CLUSTERS).map(|number| format!("cluster-{number:04}")).collect();
    let trace = eventually(async || {
        let trace = Trace::read(&jaeger, &id).await?;
        for (service, is_failure, expected) in [
            ("fanout", false, clusters(&traced)),
            ("fanout", true, refused.clone()),
            ("status", false, clusters(&traced[..2])),
            ("status", true, clusters(failed)),
        ] {
            let spans = trace.0.iter().filter(|span| span.name.starts_with(service));
            let spans = spans.filter(|span| span.tag("error.type").is_string() == is_failure);
            let mut found = BTreeSet::new();
            for (span, cluster) in
                spans.filter_map(|span| Some((span, span.tag("k8s.cluster.name").as_str()?)))
            {
                ensure!(trace.path_to(&span.name)?[0] == "fanout: reconcile ManifestWorkReplicaSet");
                found.insert(cluster.to_owned());
            }
            ensure!(found == expected, "{service} has spans for {found:?}, not {expected:?}");
        }
        Ok(trace)
    })
    .await;
    assert!(trace.0.len() < 150, "{:#?}", trace.0.iter().map(|span| &span.name).collect::<Vec<_>>());

    let log: Vec<Value> = fanout.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let complaints = log.iter().filter(|line| line["refusal"].is_string());
    assert_eq!(complaints.map(|line| line["trace_id"].as_str()).collect::<Vec<_>>(), [Some(&*id); 3]);
}
