//! The placement and the replica sets of an app.

use kube::Resource;
use kube::api::{ApiResource, DynamicObject};
use prost_types::Duration;
use serde_json::{Value, json};
use tonic::Status;
use windrose_api::amount::Amount;
use windrose_api::cluster::{Placement, UNAVAILABLE_TAINT, UNREACHABLE_TAINT};
use windrose_api::selector::is_label_value;
use windrose_api::work::{Lifecycle, ManifestWorkReplicaSet, Workload};
use windrose_fleet::ReplicaSet;
use windrose_proto::v1::{DeployPace, DeployRequest, DeployStrategy};
use windrose_serve::errors;

use crate::parts::Part;
use crate::stored::{Stored, items};
use crate::{
    APP_LABEL, LEFTOVERS_ANNOTATION, SPLIT_UNTIL_ANNOTATION, TARGET_ANNOTATION, is_part, lifecycle, selector,
};

/// The last part depends on all others, and a replica set may depend on 32.
const MAX_PARTS: usize = 33;
/// The settings of the last part that hold for the whole app, beside its strategy and its template's.
const SHARED: [&str; 5] =
    ["cascadeDeletionPolicy", "clusterValues", "failover", "paused", "revisionHistoryLimit"];

pub(crate) struct App<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    request: &'a DeployRequest,
}

impl<'a> App<'a> {
    pub(crate) fn new(request: &'a DeployRequest) -> Result<Self, Status> {
        let namespace = if request.namespace.is_empty() { "default" } else { &request.namespace };
        let target = if request.target_namespace.is_empty() { namespace } else { &request.target_namespace };
        let app = Self { namespace, name: &request.name, request };
        for (field, name) in [("name", app.name), ("namespace", namespace), ("target_namespace", target)] {
            errors::require(field, name)?;
            if !is_label_value(name) || name.contains(|c: char| c.is_ascii_uppercase() || "._".contains(c)) {
                return Err(errors::invalid(
                    field,
                    "must be up to 63 lower-case letters, digits and inner dashes",
                ));
            }
        }
        Ok(app)
    }

    pub(crate) fn target_namespace<'b>(&'b self, stored: &'b Stored) -> &'b str {
        let given = Some(self.request.target_namespace.as_str()).filter(|it| !it.is_empty());
        given.or(stored.target_namespace()).unwrap_or(self.namespace)
    }

    pub(crate) fn placement(&self, stored: &Stored) -> Result<DynamicObject, Status> {
        let mut spec = editable(stored.placement_spec());
        if let Some(text) = &self.request.selector {
            spec["predicates"] = json!([{"requiredClusterSelector": labels("selector", text)?}]);
        }
        if let Some(strategy) = &self.request.strategy {
            spec["decisionStrategy"] = decision_strategy(strategy)?;
        }
        let (taints, patience) =
            ([UNREACHABLE_TAINT, UNAVAILABLE_TAINT], seconds("failover_after", self.request.failover_after)?);
        let ours = taints.map(|key| {
            without_nulls(json!({"key": key, "operator": "Exists", "tolerationSeconds": patience}))
        });
        let others =
            items(&spec["tolerations"]).iter().filter(|it| taints.iter().all(|key| it["key"] != *key));
        let tolerations = ours.into_iter().chain(others.cloned()).collect();
        spec["tolerations"] = Value::Array(tolerations);
        Ok(self.resource::<Placement>(self.name, spec))
    }

    pub(crate) fn sets(&self, parts: &[Part], stored: &Stored) -> Result<Vec<DynamicObject>, Status> {
        if parts.len() > MAX_PARTS {
            let problem = format!("need more than {MAX_PARTS} works; deploy them as several apps");
            return Err(errors::invalid("files", problem));
        }
        let placement = without_nulls(json!({"name": self.name, "rolloutStrategy": self.strategy(stored)?}));
        let is_same_version = lifecycle::is_same_version(parts, &stored.parts());
        let target = self.target_namespace(stored);
        let settings = lifecycle::settings(self.request, target, stored.spec_of(self.name), is_same_version);
        let set = |(index, part): (usize, &Part)| {
            let mut spec = with_shared(stored.spec_of(&part.name), stored.spec_of(self.name));
            // On every earlier part: one in between may be unchanged, and so hold nothing back.
            let earlier = parts[..index].iter().map(|it| json!({"name": it.name}));
            let is_foreign = |it: &&Value| !is_part(self.name, it["name"].as_str().unwrap_or_default());
            let needs: Vec<_> =
                earlier.chain(items(&spec["dependsOn"]).iter().filter(is_foreign).cloned()).collect();
            spec["dependsOn"] = if needs.is_empty() { Value::Null } else { needs.into() };
            spec["placementRefs"] = json!([placement]);
            let (hooks, manifests): (Vec<_>, Vec<_>) =
                part.objects.iter().partition(|object| object.is_deferred_hook());
            let [hooks, manifests] = [hooks, manifests]
                .map(|objects| objects.into_iter().map(|object| object.manifest.clone()).collect());
            let template = &mut spec["manifestWorkTemplate"];
            template["workload"] = json!(Workload { manifests });
            let lifecycle = Lifecycle { hooks, ..settings.clone() };
            template["lifecycle"] =
                if lifecycle == Lifecycle::default() { Value::Null } else { json!(lifecycle) };
            *template = without_nulls(template.take());
            if !is_same_version {
                spec["rollbackRevision"] = Value::Null;
            }

            let mut set = self.resource::<ManifestWorkReplicaSet>(&part.name, spec);
            let leftovers = part.objects.iter().filter(|it| it.is_leftover).count();
            let annotations = [
                (TARGET_ANNOTATION, Some(target.to_owned())),
                (LEFTOVERS_ANNOTATION, (leftovers > 0).then(|| leftovers.to_string())),
                (ReplicaSet::PART_OF_ANNOTATION, (part.name != self.name).then(|| self.name.to_owned())),
                (
                    SPLIT_UNTIL_ANNOTATION,
                    stored.split_until().filter(|_| parts.len() == 1).map(|it| it.to_string()),
                ),
            ];
            let annotations =
                annotations.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
            set.metadata.annotations = Some(annotations.collect());
            set
        };
        Ok(parts.iter().enumerate().map(set).collect())
    }

    /// A new pace replaces the old one, but not the gates and other safeguards beside it.
    pub(crate) fn strategy(&self, stored: &Stored) -> Result<Value, Status> {
        let Some(given) = &self.request.strategy else { return Ok(stored.strategy()) };
        let (mut strategy, pace) = (editable(&stored.strategy()), rollout_strategy(given)?);
        for field in ["type", "all", "progressive", "progressivePerGroup"] {
            strategy[field] = pace[field].clone();
        }
        Ok(without_nulls(strategy))
    }

    fn resource<K: Resource<DynamicType = ()>>(&self, name: &str, spec: Value) -> DynamicObject {
        let mut object = DynamicObject::new(name, &ApiResource::erase::<K>(&())).within(self.namespace);
        object.metadata.labels = Some([(APP_LABEL.to_owned(), self.name.to_owned())].into());
        object.data(json!({"spec": without_nulls(spec)}))
    }
}

fn decision_strategy(strategy: &DeployStrategy) -> Result<Value, Status> {
    let mut groups = Vec::new();
    for (index, group) in strategy.groups.iter().enumerate() {
        let field = |name| format!("strategy.groups[{index}].{name}");
        if group.name.len() < 2 || !is_label_value(&group.name) {
            return Err(errors::invalid(&field("name"), "must be 2 to 63 letters, digits and inner dashes"));
        }
        if strategy.groups[..index].iter().any(|earlier| earlier.name == group.name) {
            return Err(errors::invalid(&field("name"), "is that of an earlier group"));
        }
        // An unset shell variable must not make the whole fleet the canary.
        errors::require(&field("selector"), &group.selector)?;
        let selector = labels(&field("selector"), &group.selector)?;
        groups.push(json!({"groupName": group.name, "groupClusterSelector": selector}));
    }
    Ok(if groups.is_empty() { Value::Null } else { json!({"groupStrategy": {"decisionGroups": groups}}) })
}

fn rollout_strategy(strategy: &DeployStrategy) -> Result<Value, Status> {
    let pace =
        DeployPace::try_from(strategy.pace).map_err(|_| errors::invalid("strategy.pace", "is unknown"))?;
    let (r#type, section) = match pace {
        DeployPace::Unspecified | DeployPace::All => ("All", "all"),
        DeployPace::Progressive => ("Progressive", "progressive"),
        DeployPace::PerGroup => ("ProgressivePerGroup", "progressivePerGroup"),
    };
    let mandatory = strategy.groups.iter().filter(|group| group.mandatory);
    let mandatory: Vec<_> = mandatory.map(|group| json!({"groupName": group.name})).collect();
    // A limit that is accepted and then has no effect would send a change everywhere at once.
    let has_limits =
        !mandatory.is_empty() || !strategy.max_failures.is_empty() || strategy.min_success_time.is_some();
    if has_limits && section == "all" {
        let problem = "must be progressive or per group for a canary, max failures or a min success time";
        return Err(errors::invalid("strategy.pace", problem));
    }
    let concurrency = match (amount("strategy.max_concurrency", &strategy.max_concurrency)?, pace) {
        (Value::Null, DeployPace::Progressive) => json!(1),
        (amount, _) if amount == 0 || amount == "0%" => {
            return Err(errors::invalid("strategy.max_concurrency", "must be more than 0"));
        }
        (amount, DeployPace::Progressive) | (amount @ Value::Null, _) => amount,
        _ => return Err(errors::invalid("strategy.pace", "must be progressive for a max concurrency")),
    };
    let time = |field, duration| seconds(field, duration).map(|it| it.map(|seconds| format!("{seconds}s")));
    let settings = json!({
        "maxConcurrency": concurrency,
        "maxFailures": amount("strategy.max_failures", &strategy.max_failures)?,
        "minSuccessTime": time("strategy.min_success_time", strategy.min_success_time)?,
        "progressDeadline": time("strategy.progress_deadline", strategy.progress_deadline)?,
        "mandatoryDecisionGroups": (!mandatory.is_empty()).then_some(mandatory),
    });
    Ok(json!({"type": r#type, section: without_nulls(settings)}))
}

fn labels(field: &str, text: &str) -> Result<Value, Status> {
    Ok(json!({"labelSelector": selector::parse(text).map_err(|problem| errors::invalid(field, problem))?}))
}

fn amount(field: &str, text: &str) -> Result<Value, Status> {
    let amount = match text.parse() {
        Ok(Amount::Percent(share)) => Some(format!("{share}%").into()),
        Ok(Amount::Count(count)) => i32::try_from(count).ok().map(Value::from),
        Err(_) => text.is_empty().then_some(Value::Null),
    };
    amount.ok_or_else(|| errors::invalid(field, "must be a count such as 5, or a percentage such as 10%"))
}

/// Rounded up.
fn seconds(field: &str, duration: Option<Duration>) -> Result<Option<i64>, Status> {
    match duration {
        Some(it) if it.seconds < 0 || it.nanos < 0 => Err(errors::invalid(field, "must not be negative")),
        _ => Ok(duration.map(|it| it.seconds.saturating_add((it.nanos > 0).into()))),
    }
}

/// A part's stored spec, and over it what the `last` part says of the whole app. Otherwise a Namespace in
/// an earlier part would be removed while the workloads in it are held, or orphaned.
fn with_shared(own: &Value, last: &Value) -> Value {
    let (mut spec, mut template) = (editable(own), editable(&own["manifestWorkTemplate"]));
    for field in SHARED.into_iter().filter(|field| !last[field].is_null()) {
        spec[field] = last[field].clone();
    }
    let settings = last["manifestWorkTemplate"].as_object().into_iter().flatten();
    for (field, value) in settings.filter(|(field, _)| *field != "workload") {
        template[field] = value.clone();
    }
    spec["manifestWorkTemplate"] = template;
    spec
}

/// A stored object to start from, so that what someone has added to the app by other means stays.
fn editable(stored: &Value) -> Value {
    Value::Object(stored.as_object().cloned().unwrap_or_default())
}

/// At the top level only, so that manifests stay as they are.
fn without_nulls(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

#[cfg(test)]
mod tests {
    use windrose_proto::v1::DeployGroup;

    use super::*;

    #[test]
    fn a_silent_cluster_keeps_the_app_unless_a_failover_is_asked_for() {
        for (failover_after, expected) in [(None, None), (Some(Duration { seconds: 90, nanos: 1 }), Some(91))]
        {
            let request = DeployRequest { name: "shop".into(), failover_after, ..DeployRequest::default() };
            let placement = App::new(&request).unwrap().placement(&Stored::default()).unwrap();
            let tolerations = placement.data["spec"]["tolerations"].as_array().unwrap();
            let found: Vec<_> = tolerations
                .iter()
                .map(|it| (it["key"].as_str().unwrap(), it["tolerationSeconds"].as_i64()))
                .collect();
            assert_eq!(found, [(UNREACHABLE_TAINT, expected), (UNAVAILABLE_TAINT, expected)]);
        }
    }

    #[test]
    fn a_limit_that_would_have_no_effect_is_refused() {
        let canary = DeployGroup { name: "canary".into(), selector: "a=b".into(), mandatory: true };
        for (pace, max_concurrency, groups, expected) in [
            (DeployPace::Progressive, "", vec![], r#"{"maxConcurrency":1}"#),
            (DeployPace::Progressive, "10%", vec![], r#"{"maxConcurrency":"10%"}"#),
            (DeployPace::Progressive, "0", vec![], "must be more than 0"),
            (DeployPace::Progressive, "few", vec![], "must be a count"),
            (DeployPace::PerGroup, "2", vec![], "must be progressive for"),
            (DeployPace::PerGroup, "", vec![canary.clone()], r#"[{"groupName":"canary"}]"#),
            (DeployPace::Unspecified, "", vec![canary], "must be progressive or per group"),
        ] {
            let (pace, max_concurrency) = (pace.into(), max_concurrency.into());
            let strategy = DeployStrategy { pace, max_concurrency, groups, ..DeployStrategy::default() };
            let said = rollout_strategy(&strategy).map_or_else(|it| it.message().into(), |it| it.to_string());
            assert!(said.contains(expected), "{said}");
        }
    }

    #[test]
    fn what_a_request_does_not_speak_of_stays() {
        let own = json!({"key": "spot", "operator": "Exists"});
        let placement = json!({"metadata": {}, "spec": {"clusterSets": ["eu"], "tolerations": [own]}});
        let set = json!({
            "metadata": {"name": "shop", "annotations": {TARGET_ANNOTATION: "web"}},
            "spec": {"paused": true, "placementRefs": [{"rolloutStrategy": {"progressive": {}, "gates": [1]}}]},
        });
        let [placement, set] =
            [placement, set].map(|it| serde_json::from_value::<DynamicObject>(it).unwrap());
        let stored = Stored::new("shop", Some(placement), vec![set]);
        let strategy = Some(DeployStrategy::default());
        let request = DeployRequest { name: "shop".into(), strategy, ..DeployRequest::default() };
        let app = App::new(&request).unwrap();

        assert_eq!(app.target_namespace(&stored), "web");
        let spec = &app.placement(&stored).unwrap().data["spec"];
        assert_eq!((&spec["clusterSets"], &spec["tolerations"][2]), (&json!(["eu"]), &own));
        let spec = &app.sets(&stored.parts(), &stored).unwrap()[0].data["spec"];
        assert_eq!(spec["paused"], true);
        assert_eq!(
            spec["placementRefs"][0]["rolloutStrategy"],
            json!({"type": "All", "all": {}, "gates": [1]})
        );
        assert_eq!(
            ["shop", "shop-0123abcd", "shop-staging"].map(|it| is_part("shop", it)),
            [true, true, false]
        );
    }

    #[test]
    fn a_new_part_is_held_and_orphaned_like_the_last() {
        let template = json!({"deleteOption": {"propagationPolicy": "Orphan"}});
        let shared =
            json!({"paused": true, "failover": {"maxRemovals": 1}, "manifestWorkTemplate": template});
        let mut last = shared.clone();
        (last["approvals"], last["manifestWorkTemplate"]["workload"]) = (json!([1]), json!({}));
        assert_eq!(with_shared(&Value::Null, &last), shared);
    }

    #[test]
    fn a_group_needs_a_selector() {
        let groups = vec![DeployGroup { name: "canary".into(), ..DeployGroup::default() }];
        assert!(decision_strategy(&DeployStrategy { groups, ..DeployStrategy::default() }).is_err());
    }
}
