use jiff::Timestamp;
use serde_json::Value;

use super::*;
use crate::testing::{echo, server};

#[tokio::test]
async fn the_finalizer_comes_first_and_a_status_goes_out_guarded_and_once() {
    let (client, requests) = server(echo);
    let hub = ApiHub::new(client, "edge", Queue::new("reports").0, Queue::new("works").0);
    let view = r#"{"metadata": {"uid": "u", "resourceVersion": "1", "generation": 1}}"#;
    hub.on_watch_event(WatchEvent::Seen(Key::new("edge", "app"), serde_json::from_str(view).unwrap()));
    let work = || hub.works().remove(0);
    let send = async || -> Vec<(String, Value)> {
        hub.send("app".into()).await.unwrap();
        let sent = requests.take();
        assert!(
            sent.iter().all(|request| request.headers()["content-type"] == "application/merge-patch+json")
        );
        let last_segment = |path: &str| path.rsplit('/').next().unwrap().to_owned();
        sent.iter()
            .map(|request| (last_segment(request.uri().path()), request.body()["metadata"].clone()))
            .collect()
    };
    let report =
        || hub.report(&work(), Arc::new(status::failed(&hub.last_report(&work()), 1, "", Timestamp::now())));

    assert!(!work().has_finalizer);
    let holding = json!({"uid": "u", "resourceVersion": "1", "finalizers": [WORK_FINALIZER]});
    assert_eq!(send().await, [("app".to_owned(), holding)]);
    assert!(work().has_finalizer);
    report();
    assert_eq!(send().await, [("status".to_owned(), json!({"uid": "u", "resourceVersion": "2"}))]);
    report();
    assert_eq!(send().await, []);
}
