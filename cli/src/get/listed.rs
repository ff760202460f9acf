//! How each kind is fetched, and what its row shows.

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future};
use tonic::{Response, Status, Streaming};
use windrose_api::cluster::{CLUSTER_SET_LABEL, PLACEMENT_MISCONFIGURED, PLACEMENT_SATISFIED};
use windrose_api::work::{APPLIED, AVAILABLE, DEGRADED, DELETING, PROGRESSING, PRUNE_PENDING};
use windrose_proto::v1::{self, Condition, ConditionStatus, Metadata, ResourceName};

use super::ListedState;
use crate::client::{GatewayClient, all_pages};
use crate::output::counted;

const PAGE_SIZE: i32 = 250;
const CONTESTED: &str = "Contested";

/// Which resources to list or watch.
#[derive(Clone, Default)]
pub(crate) struct ListQuery {
    /// Empty means all.
    pub namespace: String,
    pub label_selector: String,
    pub view: i32,
}

/// One event of a watch.
pub(crate) enum ResourceChange<T> {
    Exists(T),
    Deleted(ResourceName),
    Synced,
}

pub(crate) type ResourceChanges<T> = BoxStream<'static, Result<ResourceChange<T>, Status>>;

/// A kind that `windrose get` can fetch, watch and show as a table row.
pub(crate) trait Listed: Sized + 'static {
    const NAMESPACE: &str = "NAMESPACE";
    /// The columns between the name and the age.
    const COLUMNS: &[&str];

    async fn get(client: &GatewayClient, namespace: String, name: String) -> Result<Self, Status>;
    async fn list(client: &GatewayClient, query: &ListQuery) -> Result<Vec<Self>, Status>;
    async fn watch(client: &GatewayClient, query: ListQuery) -> Result<ResourceChanges<Self>, Status>;
    fn metadata(&self) -> Metadata;
    fn documents(&self) -> Vec<&str>;
    fn cells(&self) -> Vec<String>;
    /// The resource's state, as a sentence.
    fn detail(&self) -> String;
}

/// Implements the methods of [`Listed`] that differ only in names from the protos: the service, the requests' namespace
/// field if they have one, and each RPC with its request and the field of its response to return.
macro_rules! served_by {
    (
        $service:ident $(, in $scope:ident)?;
        $get:ident($Get:ident) -> $item:ident;
        $list:ident($List:ident) -> $items:ident;
        $watch:ident($Watch:ident) -> $response:ident::$Exists:ident;
    ) => {
        async fn get(client: &GatewayClient, _namespace: String, name: String) -> Result<Self, Status> {
            let response = client.$service().$get(v1::$Get { $($scope: _namespace,)? name }).await?;
            Ok(response.into_inner().$item.unwrap_or_default())
        }

        async fn list(client: &GatewayClient, query: &ListQuery) -> Result<Vec<Self>, Status> {
            all_pages(async |page_token| {
                let request = v1::$List {
                    $($scope: query.namespace.clone(),)?
                    label_selector: query.label_selector.clone(),
                    view: query.view,
                    page_size: PAGE_SIZE,
                    page_token,
                };
                let page = client.$service().$list(request).await?.into_inner();
                Ok((page.$items, page.next_page_token))
            })
            .await
        }

        async fn watch(client: &GatewayClient, query: ListQuery) -> Result<ResourceChanges<Self>, Status> {
            use v1::$response::Change as ProtoChange;
            let ListQuery { label_selector, view, .. } = query;
            let request = v1::$Watch { $($scope: query.namespace,)? label_selector, view };
            Ok(changes(client.$service().$watch(request).await?, |response| {
                Some(match response.change? {
                    ProtoChange::$Exists(resource) => ResourceChange::Exists(resource),
                    ProtoChange::Deleted(name) => ResourceChange::Deleted(name),
                    ProtoChange::Synced(_) => ResourceChange::Synced,
                })
            }))
        }

        fn metadata(&self) -> Metadata {
            self.metadata.clone().unwrap_or_default()
        }

        fn documents(&self) -> Vec<&str> {
            vec![&self.document]
        }
    };
}

impl Listed for v1::Cluster {
    const COLUMNS: &[&str] = &["STATE", "SET", "VERSION"];

    served_by! {
        clusters;
        get_cluster(GetClusterRequest) -> cluster;
        list_clusters(ListClustersRequest) -> clusters;
        watch_clusters(WatchClustersRequest) -> watch_clusters_response::Cluster;
    }

    fn cells(&self) -> Vec<String> {
        let cluster_set = self.metadata().labels.remove(CLUSTER_SET_LABEL).unwrap_or_default();
        [format!("{:?}", self.state()), cluster_set, self.kubernetes_version.clone()].map(or_dash).into()
    }

    fn detail(&self) -> String {
        let orphans =
            (!self.orphans.is_empty()).then(|| format!("runs {}", counted(self.orphans.len(), "orphan")));
        let message = Some(self.message.clone()).filter(|message| !message.is_empty());
        message.into_iter().chain(orphans).collect::<Vec<_>>().join("; ")
    }
}

impl Listed for v1::Placement {
    const COLUMNS: &[&str] = &["CLUSTERS", "STATE"];

    served_by! {
        placements, in namespace;
        get_placement(GetPlacementRequest) -> placement;
        list_placements(ListPlacementsRequest) -> placements;
        watch_placements(WatchPlacementsRequest) -> watch_placements_response::Placement;
    }

    fn cells(&self) -> Vec<String> {
        vec![self.selected_cluster_count.to_string(), reason(scheduling_condition(self))]
    }

    fn detail(&self) -> String {
        message(scheduling_condition(self))
    }
}

impl Listed for v1::Rollout {
    const COLUMNS: &[&str] = &["PLACEMENTS", "AVAILABLE", "PROGRESSING", "DEGRADED", "STATE"];

    served_by! {
        rollouts, in namespace;
        get_rollout(GetRolloutRequest) -> rollout;
        list_rollouts(ListRolloutsRequest) -> rollouts;
        watch_rollouts(WatchRolloutsRequest) -> watch_rollouts_response::Rollout;
    }

    fn cells(&self) -> Vec<String> {
        let counts = self.summary.unwrap_or_default();
        let available = format!("{}/{}", counts.available, counts.desired_total);
        let progressing = counts.progressing.to_string();
        let degraded = counts.degraded.to_string();
        vec![self.placements.join(","), available, progressing, degraded, ListedState::of(self).to_string()]
    }

    fn detail(&self) -> String {
        let details =
            [crate::source::problem(self).unwrap_or_default(), message(ListedState::with_condition(self).1)];
        details.into_iter().filter(|detail| !detail.is_empty()).collect::<Vec<_>>().join("; ")
    }
}

impl Listed for v1::Work {
    const NAMESPACE: &str = "CLUSTER";
    const COLUMNS: &[&str] = &["APPLIED", "AVAILABLE", "PROGRESSING", "DEGRADED"];

    served_by! {
        status, in cluster;
        get_work(GetWorkRequest) -> work;
        list_works(ListWorksRequest) -> works;
        watch_works(WatchWorksRequest) -> watch_works_response::Work;
    }

    fn cells(&self) -> Vec<String> {
        let metadata = self.metadata();
        let word = |r#type| {
            current_condition(&metadata, &self.conditions, r#type)
                .map(|condition| format!("{:?}", condition.status()))
        };
        [APPLIED, AVAILABLE, PROGRESSING, DEGRADED]
            .map(|condition_type| or_dash(word(condition_type).unwrap_or_default()))
            .into()
    }

    fn detail(&self) -> String {
        let metadata = self.metadata();
        let when = |r#type, status| {
            current_condition(&metadata, &self.conditions, r#type)
                .filter(|condition| condition.status() == status)
        };
        let when_true = |r#type| when(r#type, ConditionStatus::True);
        let problem = when_true(DELETING).or(when(APPLIED, ConditionStatus::False)).or(when_true(DEGRADED));
        message(
            problem
                .or(when_true(PROGRESSING))
                .or(when(APPLIED, ConditionStatus::Unknown))
                .or(when_true(PRUNE_PENDING))
                .or(when_true(CONTESTED)),
        )
    }
}

/// A change of a kind that this client does not know is skipped.
fn changes<A: 'static, T: Send + 'static>(
    responses: Response<Streaming<A>>,
    read: fn(A) -> Option<ResourceChange<T>>,
) -> ResourceChanges<T> {
    responses.into_inner().try_filter_map(move |response| future::ready(Ok(read(response)))).boxed()
}

fn scheduling_condition(placement: &v1::Placement) -> Option<&Condition> {
    let current = |r#type| current_condition(&placement.metadata(), &placement.conditions, r#type);
    let misconfigured =
        current(PLACEMENT_MISCONFIGURED).filter(|condition| condition.status() == ConditionStatus::True);
    misconfigured.or(current(PLACEMENT_SATISFIED))
}

/// Finds a condition, unless it is about an earlier generation.
pub(super) fn current_condition<'a>(
    metadata: &Metadata,
    conditions: &'a [Condition],
    r#type: &str,
) -> Option<&'a Condition> {
    conditions.iter().find(|condition| {
        condition.r#type == r#type && [0, metadata.generation].contains(&condition.observed_generation)
    })
}

fn reason(condition: Option<&Condition>) -> String {
    condition.map_or("Pending", |condition| &condition.reason).to_owned()
}

fn message(condition: Option<&Condition>) -> String {
    condition.map(|condition| condition.message.clone()).unwrap_or_default()
}

fn or_dash(cell: String) -> String {
    if cell.is_empty() { "-".to_owned() } else { cell }
}

pub(crate) fn labels(metadata: &Metadata) -> String {
    or_dash(metadata.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(","))
}

/// The age, in the largest unit of which at least two have passed.
pub(crate) fn age(metadata: &Metadata) -> String {
    let now = jiff::Timestamp::now().as_second();
    let seconds = metadata.create_time.map_or(0, |created| now.saturating_sub(created.seconds));
    let units = [(86_400, 'd'), (3_600, 'h'), (60, 'm')];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, 's'));
    format!("{}{unit}", seconds.max(0) / length)
}
