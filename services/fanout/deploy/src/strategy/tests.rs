use serde::Serialize;
use serde_json::Value;

use super::*;

fn group(name: &str, mandatory: bool) -> DeployGroup {
    DeployGroup { name: name.into(), selector: format!("group={name}"), mandatory }
}

/// Words like `per-group canary=a group=b -groups`, where a dash unsets.
fn request(words: &str) -> DeployRequest {
    let mut request = DeployRequest::default();
    for word in words.split_whitespace() {
        if let Some(name) = word.strip_prefix('-') {
            let name = format!("DEPLOY_SETTING_{}", name.to_uppercase());
            request.unset.push(DeploySetting::from_str_name(&name).unwrap().into());
            continue;
        }
        let strategy = request.strategy.get_or_insert_default();
        let time = |text: &str| Some(Duration { seconds: text.parse().unwrap(), nanos: 0 });
        match word.split_once('=').unwrap_or((word, "")) {
            ("all", _) => strategy.pace = DeployPace::All.into(),
            ("progressive", _) => strategy.pace = DeployPace::Progressive.into(),
            ("per-group", _) => strategy.pace = DeployPace::PerGroup.into(),
            ("canary", name) => strategy.groups.push(group(name, true)),
            ("group", name) => strategy.groups.push(group(name, false)),
            ("concurrency", amount) => strategy.max_concurrency = amount.into(),
            ("failures", amount) => strategy.max_failures = amount.into(),
            ("success", seconds) => strategy.min_success_time = time(seconds),
            ("deadline", seconds) => strategy.progress_deadline = time(seconds),
            ("soak", seconds) => strategy.canary_soak = time(seconds),
            _ => panic!("{word}"),
        }
    }
    request
}

fn stored(rollout: &impl Serialize, groups: &[impl Serialize]) -> StoredApp {
    let spec = json!({"decisionStrategy": {"groupStrategy": {"decisionGroups": groups}}});
    let placement = json!({"metadata": {"name": "shop"}, "spec": spec});
    let references = json!([{"name": "other"}, {"name": "shop", "rolloutStrategy": rollout}]);
    let replica_set = json!({"metadata": {"name": "shop"}, "spec": {"placementRefs": references}});
    let [placement, replica_set] =
        [placement, replica_set].map(|object| serde_json::from_value(object).unwrap());
    StoredApp::new("shop", Some(placement), vec![replica_set]).unwrap()
}

/// Deploys a new app with each of the requests between commas in turn.
fn after(requests: &str) -> Result<AppStrategy, Status> {
    let mut requests = requests.split(',').map(request);
    let first = AppStrategy::merge(&requests.next().unwrap(), &StoredApp::default())?;
    requests.try_fold(first, |last, next| AppStrategy::merge(&next, &stored(&last.rollout, &last.groups)))
}

fn summary(AppStrategy { rollout, groups, .. }: &AppStrategy) -> String {
    let mut rollout = rollout.clone().unwrap();
    let r#type = rollout.rollout_type();
    let settings = json!(rollout.section(r#type));
    let settings = settings.as_object().unwrap();
    let words = settings.values().cloned().chain(groups.iter().map(|group| json!(group.group_name)));
    let words = words.chain(rollout.gates.iter().flatten().map(|gate| json!(gate.wait)));
    let words: Vec<_> =
        [json!(r#type)].iter().chain(&words.collect::<Vec<_>>()).map(Value::to_string).collect();
    let mut words: Vec<_> =
        words.iter().map(|word| word.replace('"', "").replace("groupName:", "")).collect();
    words[1..=settings.len()].sort();
    words.join(" ")
}

#[test]
fn a_setting_stays_until_it_is_given_again_or_unset() {
    for (requests, expected) in [
        ("", "All 600s"),
        ("-progress_deadline", "All"),
        ("deadline=30,", "All 30s"),
        ("-progress_deadline, progressive", "Progressive 1"),
        ("progressive canary=aa", "Progressive 1 600s [{aa}] aa 15s"),
        ("progressive canary=aa, progressive concurrency=2", "Progressive 2 600s [{aa}] aa 15s"),
        ("progressive concurrency=3 failures=10%, deadline=5", "Progressive 10% 3 5s"),
        ("progressive concurrency=3 failures=2, -max_concurrency -max_failures", "Progressive 1 600s"),
        ("progressive canary=aa, -canary", "Progressive 1 600s"),
        ("progressive canary=aa, soak=0, canary=aa", "Progressive 1 600s [{aa}] aa"),
        ("progressive canary=aa soak=60, canary=bb", "Progressive 1 600s [{bb}] bb 60s"),
        ("progressive canary=aa success=5", "Progressive 1 5s 600s [{aa}] aa"),
        ("per-group group=eu group=us, canary=aa", "ProgressivePerGroup 600s [{aa}] aa eu us 15s"),
        ("per-group canary=aa group=eu, group=us", "ProgressivePerGroup 600s [{aa}] aa us 15s"),
        ("per-group canary=aa group=eu, -groups", "ProgressivePerGroup 600s [{aa}] aa 15s"),
        ("per-group canary=aa group=eu, -canary", "ProgressivePerGroup 600s eu"),
        ("per-group canary=aa group=eu failures=2, progressive", "Progressive 1 2 600s [{aa}] aa 15s"),
        ("per-group canary=aa group=eu failures=2, all", "All 600s"),
    ] {
        assert_eq!(summary(&after(requests).unwrap()), expected, "{requests}");
    }
}

#[test]
fn a_new_type_says_which_settings_it_drops() {
    let warnings = after("per-group canary=aa group=eu, all").unwrap().warnings;
    assert_eq!(
        warnings,
        ["groups", "canary"].map(|name| format!("the app loses its {name}, which the strategy All ignores"))
    );
    assert!(after("progressive canary=aa, -canary").unwrap().warnings.is_empty());
}

#[test]
fn a_setting_that_would_have_no_effect_is_refused() {
    for (requests, expected) in [
        ("progressive concurrency=0", "must be more than 0"),
        ("progressive concurrency=few", "must be a count"),
        ("per-group concurrency=2", "must be progressive for"),
        ("canary=aa", "must be progressive or per group"),
        ("all, failures=1", "must be progressive or per group"),
        ("progressive group=eu", "must be per group"),
        ("progressive soak=5", "needs a canary"),
        ("per-group canary=aa, group=aa", "is that of an earlier group"),
    ] {
        let refusal = after(requests).unwrap_err();
        assert!(refusal.message().contains(expected), "{requests}: {refusal}");
    }
    let mut unselective = request("per-group canary=aa");
    unselective.strategy.as_mut().unwrap().groups[0].selector.clear();
    assert!(AppStrategy::merge(&unselective, &StoredApp::default()).is_err());
}

#[test]
fn what_was_added_by_other_means_stays() {
    let gate = json!({"name": "sign-off", "approval": true});
    let settings = json!({"mandatoryDecisionGroups": [{"groupName": "aa"}]});
    let rollout = json!({"type": "ProgressivePerGroup", "progressivePerGroup": settings, "gates": [gate]});
    let groups = [json!({"groupName": "aa", "groupClusterSelector": {"claimSelector": {}}})];
    let merged = AppStrategy::merge(&request("canary=aa"), &stored(&rollout, &groups)).unwrap();
    assert_eq!(json!(merged.rollout), rollout);
    assert_eq!(json!(merged.groups[0])["groupClusterSelector"]["claimSelector"], json!({}));
}
