//! RBAC cannot go by a name's prefix, and the pages of direct delivery lie beside the hub's CA bundle.

use super::{Bound, Policy, forbid, only_if};

pub(super) fn pages() -> Bound {
    let is_account = |account: &str| {
        format!("request.userInfo.username.matches('^system:serviceaccount:[^:]+:{account}$')")
    };
    Policy::on("pages", "", "configmaps", &["CREATE", "UPDATE", "DELETE"])
        .only_if(only_if("delivers", is_account("windrose-(fanout|broker)")))
        .variable("kinds", format!("{} ? 'status' : 'plan|revision|status'", is_account("windrose-broker")))
        .require([forbid(
            "request.?name.orValue('').matches('^windrose-(' + variables.kinds + ')-')",
            "'metadata.name: this service may write only windrose-(' + variables.kinds + ')-*'",
        )])
}
