//! Moves the revisions that version 0.1.0 has stored in ControllerRevisions and ConfigMaps into Secrets. It keeps
//! watching, since an old replica or a restored backup may bring more.

use serde::de::IgnoredAny;
use windrose_controller::{Key, Queue, Requeue, Watch, WatchEvent};
use windrose_hub_cache::RevisionArchive;
use windrose_telemetry::Readiness;
use windrose_work_store::WorkStore;

const WORKERS: usize = 4;

pub(crate) async fn run(archive: &RevisionArchive, works: &WorkStore) {
    tokio::join!(
        migrate_each("unmigrated-history", archive.watch_unmigrated(), async |key| archive
            .migrate(key)
            .await),
        migrate_each("unmigrated-plans", works.watch_unmigrated(), async |key| works.migrate(key).await),
    );
}

async fn migrate_each(name: &'static str, watch: Watch, migrate: impl AsyncFn(&Key) -> kube::Result<()>) {
    let (queue, runner) = Queue::new(name);
    let watching = watch.feed(&Readiness::default(), |change| {
        if let WatchEvent::Seen(key, IgnoredAny) = change {
            queue.add(key);
        }
    });
    let reconcile = async |key: Key| Ok(migrate(&key).await.map(|()| Requeue::OnChange)?);
    tokio::join!(watching, runner.run(WORKERS, &reconcile));
}
