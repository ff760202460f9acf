use super::*;
use crate::testing::{Request, echo, refusal, server};

const USER: &str = "system:serviceaccount:shop:deployer";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// The server allows every verb but `denied_verb`, and answers a dry run with `dry_run_response`.
async fn check(
    kind: &str,
    (deletes, body): (bool, Option<Value>),
    denied_verb: &'static str,
    dry_run_response: Option<Value>,
) -> (AccessDecision, Vec<Request>) {
    let (client, requests) = server(move |request| {
        match request.body().pointer("/spec/resourceAttributes") {
            Some(asked) => {
                json!({"metadata": echo(request)["metadata"], "status": {"allowed": asked["verb"] != denied_verb}})
            }
            None => dry_run_response.clone().unwrap_or_else(|| echo(request)),
        }
    });
    let account = json!({"namespace": "shop", "name": "deployer"});
    let executor = json!({"subject": {"type": "ServiceAccount", "serviceAccount": account}});
    let executor = serde_json::from_value(executor).unwrap();
    let target = TargetObject::new(Kind::named(kind), "web", "a");
    let api = ClusterApi::new(client);
    let decision = ExecutorAuthorizer::new(api.clone(), false)
        .check(&Discovery::new(api), &executor, &target, ObjectAccess { only_reads: false, deletes }, body)
        .await;
    (decision.unwrap(), requests.take())
}

#[tokio::test]
async fn every_verb_is_reviewed_for_the_account_and_its_groups() {
    let verbs = ["create", "update", "patch", "get", "delete"];
    let review = |verb| {
        json!({
            "user": USER,
            "groups": ["system:serviceaccounts", "system:authenticated", "system:serviceaccounts:shop"],
            "resourceAttributes": {"verb": verb, "group": "apps", "version": "v1", "resource": "deployments",
                                   "namespace": "web", "name": "a"},
        })
    };
    for (deletes, needed) in [(true, &verbs[..]), (false, &verbs[..4])] {
        let (decision, requests) = check("apps/v1 Deployment", (deletes, Some(json!({}))), "", None).await;
        let asked: Vec<_> = requests.iter().map(|request| request.body()["spec"].clone()).collect();
        assert_eq!(
            (decision, asked),
            (AccessDecision::Allowed, needed.iter().copied().map(review).collect())
        );
    }
    for verb in verbs {
        let (decision, _) = check("apps/v1 Deployment", (true, None), verb, None).await;
        assert_eq!(
            decision,
            AccessDecision::Denied(format!("{USER} is not allowed to {verb} Deployment web/a"))
        );
    }
}

#[tokio::test]
async fn what_grants_permissions_gets_a_dry_run_as_the_executor() {
    for kind in
        ["Role", "RoleBinding", "ClusterRole", "ClusterRoleBinding"].map(|name| format!("{RBAC} {name}"))
    {
        for (dry_run_response, is_allowed) in [
            (None, true),
            (Some(refusal(409, "AlreadyExists")), true),
            (Some(refusal(403, "Forbidden")), false),
        ] {
            let (decision, requests) = check(&kind, (true, Some(json!({}))), "", dry_run_response).await;
            assert_eq!(decision == AccessDecision::Allowed, is_allowed, "{kind}: {decision:?}");
            let last = requests.last().unwrap();
            assert!(last.method() == "POST" && last.uri().query().unwrap().contains("dryRun=All"));
            assert_eq!(last.headers()["impersonate-user"], USER);
        }
    }
}

#[tokio::test]
async fn a_role_that_is_only_read_grants_nothing_and_gets_no_dry_run() {
    let (decision, _) =
        check(&format!("{RBAC} Role"), (true, None), "", Some(refusal(403, "Forbidden"))).await;
    assert_eq!(decision, AccessDecision::Allowed);
}
