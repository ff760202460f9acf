//! The placement and the replica sets of an app.

use kube::Resource;
use kube::api::{ApiResource, DynamicObject};
use prost_types::Duration;
use serde_json::{Value, json};
use tonic::Status;
use windrose_api::cluster::{Placement, UNAVAILABLE_TAINT, UNREACHABLE_TAINT};
use windrose_api::selector::is_label_value;
use windrose_api::work::ManifestWorkReplicaSet;
use windrose_proto::v1::{DeployPace, DeployRequest, DeployStrategy};
use windrose_serve::errors;

use crate::parts::Part;
use crate::stored::Stored;
use crate::{APP_LABEL, LEFTOVERS_ANNOTATION, selector};

/// The last part depends on all others, and a replica set may depend on 32.
const MAX_PARTS: usize = 33;

pub(crate) struct App<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    request: &'a DeployRequest,
}

impl<'a> App<'a> {
    pub(crate) fn new(request: &'a DeployRequest) -> Result<Self, Status> {
        let namespace = if request.namespace.is_empty() { "default" } else { &request.namespace };
        let app = Self { namespace, name: &request.name, request };
        for (field, name) in
            [("name", app.name), ("namespace", namespace), ("target_namespace", app.target_namespace())]
        {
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

    pub(crate) fn target_namespace(&self) -> &str {
        Some(self.request.target_namespace.as_str()).filter(|it| !it.is_empty()).unwrap_or(self.namespace)
    }

    pub(crate) fn placement(&self, stored: &Stored) -> Result<DynamicObject, Status> {
        let predicates = match &self.request.selector {
            Some(text) => json!([{"requiredClusterSelector": labels("selector", text)?}]),
            None => stored.placement("predicates"),
        };
        let groups = match &self.request.strategy {
            Some(strategy) => decision_strategy(strategy)?,
            None => stored.placement("decisionStrategy"),
        };
        let patience = seconds("failover_after", self.request.failover_after)?;
        let tolerations = [UNREACHABLE_TAINT, UNAVAILABLE_TAINT].map(|key| {
            without_nulls(json!({"key": key, "operator": "Exists", "tolerationSeconds": patience}))
        });
        let spec = json!({"predicates": predicates, "tolerations": tolerations, "decisionStrategy": groups});
        Ok(self.resource::<Placement>(self.name, spec))
    }

    pub(crate) fn sets(&self, parts: &[Part], stored: &Stored) -> Result<Vec<DynamicObject>, Status> {
        if parts.len() > MAX_PARTS {
            let problem = format!("need more than {MAX_PARTS} works; deploy them as several apps");
            return Err(errors::invalid("files", problem));
        }
        let strategy =
            self.request.strategy.as_ref().map_or_else(|| Ok(stored.strategy()), rollout_strategy)?;
        let placement = without_nulls(json!({"name": self.name, "rolloutStrategy": strategy}));
        let set = |(index, part): (usize, &Part)| {
            // On every earlier part: one in between may be unchanged, and so hold nothing back.
            let earlier: Vec<_> = parts[..index].iter().map(|it| json!({"name": it.name})).collect();
            let manifests: Vec<_> = part.objects.iter().map(|it| &it.manifest).collect();
            let spec = json!({
                "placementRefs": [placement],
                "dependsOn": (index > 0).then_some(earlier),
                "manifestWorkTemplate": {"workload": {"manifests": manifests}},
            });
            let mut set = self.resource::<ManifestWorkReplicaSet>(&part.name, spec);
            let leftovers = part.objects.iter().filter(|it| it.is_leftover).count();
            set.metadata.annotations =
                (leftovers > 0).then(|| [(LEFTOVERS_ANNOTATION.to_owned(), leftovers.to_string())].into());
            set
        };
        Ok(parts.iter().enumerate().map(set).collect())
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
    let amount = match text.strip_suffix('%') {
        _ if text.is_empty() => Some(Value::Null),
        Some(share) => share.parse::<u8>().ok().filter(|it| *it <= 100).map(|it| format!("{it}%").into()),
        None => text.parse::<i32>().ok().filter(|it| *it >= 0).map(Value::from),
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
}
