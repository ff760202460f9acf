//! Lets `fanout` and the broker write only ConfigMaps that are named like shards or like chunks of bundles. RBAC cannot match a name's prefix,
//! and the shards share a namespace with the hub's CA bundle.

use super::{PolicyBuilder, PolicyWithBinding, forbidden_unless, match_condition};

pub(super) fn writes() -> PolicyWithBinding {
    let is_account = |account: &str| {
        format!("request.userInfo.username.matches('^system:serviceaccount:[^:]+:{account}$')")
    };
    PolicyBuilder::on("pages", "", "configmaps", &["CREATE", "UPDATE", "DELETE"])
        .only_if(match_condition("delivers", is_account("windrose-(fanout|broker)")))
        .variable(
            "kinds",
            format!("{} ? 'status' : 'bundle|plan|revision|status'", is_account("windrose-broker")),
        )
        .build([forbidden_unless(
            "request.?name.orValue('').matches('^windrose-(' + variables.kinds + ')-')",
            "'metadata.name: this service may write only windrose-(' + variables.kinds + ')-*'",
        )])
}
