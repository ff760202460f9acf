//! Tells a team which grant it lacks for a role or a binding that the API server refuses as an escalation.

use windrose_api::work::{Grant, GroupKind};

use super::BINDING_TIMEOUT;
use super::team::{GRANTED_SUBRESOURCES, GRANTED_VERBS, TeamBinding};
use crate::cluster::{Discovery, Result, TargetObject};

/// The verbs on one resource that a role grants and its author does not have.
#[derive(Debug, PartialEq, Eq)]
struct MissingPermissions<'a> {
    group: &'a str,
    /// With its subresource, if any.
    resource: &'a str,
    verbs: Vec<&'a str>,
}

/// The command that grants all that `refusal` lists, or why no grant can. `None` if it lists no permissions.
pub(super) async fn advice(
    discovery: &Discovery,
    team: &str,
    target: &TargetObject,
    refusal: &str,
) -> Result<Option<String>> {
    let Some(permissions) = missing_permissions(refusal) else { return Ok(None) };
    let mut missing = Grant::default();
    for MissingPermissions { group, resource, verbs } in permissions {
        let (plural, subresource) = resource.split_at(resource.find('/').unwrap_or(resource.len()));
        let kind = discovery.kind_of_resource(group, plural, BINDING_TIMEOUT).await?;
        if kind.is_none() && ![group, plural].contains(&"*") {
            return Ok(Some(format!(
                "the cluster does not serve {plural}.{group}, so no team can have it yet"
            )));
        }
        let never_granted = verbs.iter().find(|verb| !GRANTED_VERBS.contains(verb));
        let kind = kind.filter(|kind| {
            never_granted.is_none()
                && GRANTED_SUBRESOURCES.contains(&subresource)
                && TeamBinding::for_kind(kind.clone(), &target.key.namespace).is_some()
        });
        let Some(kind) = kind else {
            let scope = if target.key.namespace.is_empty() { " on the whole cluster" } else { "" };
            let verb = never_granted.or(verbs.first()).unwrap_or(&"use");
            return Ok(Some(format!(
                "no grant lets a team {verb} {resource}{scope}, so only an administrator can deploy it"
            )));
        };
        let kinds = vec![GroupKind { group: kind.group.clone(), kind: kind.name.clone() }];
        missing.add(&Grant { kinds, ..Grant::default() });
    }
    Ok(Some(missing.command_hint(team)))
}

/// The API server lists the rules only in its message. `None` if that has none, or one that is not about a resource.
fn missing_permissions(refusal: &str) -> Option<Vec<MissingPermissions<'_>>> {
    let (_, rules) = refusal.split_once("not currently held:")?;
    let mut permissions = Vec::new();
    for rule in rules.split('{').skip(1) {
        let values = |field: &str| {
            let (list, _) = rule.split_once(&format!("{field}:["))?.1.split_once(']')?;
            Some(list.split(' ').map(|quoted| quoted.trim_matches('"')))
        };
        for group in values("APIGroups")? {
            for resource in values("Resources")? {
                permissions.push(MissingPermissions { group, resource, verbs: values("Verbs")?.collect() });
            }
        }
    }
    (!permissions.is_empty()).then_some(permissions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_read_as_the_verbs_on_each_resource() {
        let refusal = r#"user "a" (groups=["b"]) is attempting to grant RBAC permissions not currently held:
{APIGroups:[""], Resources:["nodes"], ResourceNames:["n"], Verbs:["get" "list"]}
{APIGroups:["x.io"], Resources:["things/status"], Verbs:["update"]}"#;
        let expected = [("", "nodes", vec!["get", "list"]), ("x.io", "things/status", vec!["update"])]
            .map(|(group, resource, verbs)| MissingPermissions { group, resource, verbs });
        assert_eq!(missing_permissions(refusal).unwrap(), expected);
        for other in
            ["exceeded quota", r#"not currently held: {NonResourceURLs:["/metrics"], Verbs:["get"]}"#]
        {
            assert_eq!(missing_permissions(other), None);
        }
    }
}
