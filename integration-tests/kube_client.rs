//! The client that every service and agent reaches an API server with.

use std::num::NonZeroU32;
use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams, WatchEvent, WatchParams};
use serde_json::json;
use windrose_controller::{RateLimit, connect_with, load_config};

use crate::support::{WAIT_TIMEOUT, sandbox};

#[tokio::test]
async fn five_hundred_watches_all_get_events_and_delay_no_probe_or_lease() {
    let config = load_config(Some(sandbox().await.clusters()[0].kubeconfig())).await.unwrap();
    // The listing uses this limit up.
    let limit = RateLimit::new(Duration::from_secs(3600), NonZeroU32::MIN);
    let client = connect_with(config, Some(limit)).unwrap();
    let leases = Api::<Lease>::default_namespaced(client.clone());
    let params = WatchParams::default().fields("metadata.name=watched").disable_bookmarks();

    let check = async {
        // As for any informer, a listing comes first.
        leases.list(&ListParams::default()).await.unwrap();
        let watches = try_join_all((0..500).map(|_| leases.watch(&params, "0"))).await.unwrap();
        let probe = http::Request::get("/livez").body(Vec::new()).unwrap();
        assert_eq!(client.request_text(probe).await.unwrap(), "ok");
        let lease =
            json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "watched"}});
        leases.patch("watched", &PatchParams::apply("test"), &Patch::Apply(lease)).await.unwrap();
        for watch in watches {
            assert!(matches!(watch.boxed().next().await, Some(Ok(WatchEvent::Added(_)))));
        }
    };
    tokio::time::timeout(WAIT_TIMEOUT, check).await.unwrap();
}
