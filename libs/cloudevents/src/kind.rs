//! What an event is about, and what it asks for.

use std::fmt;
use std::str::FromStr;

use crate::MalformedEvent;

/// Declares an enum whose variants have names on the wire.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident, $what:literal { $($(#[$note:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $type { $($(#[$note])* $variant,)+ }

        impl $type {
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }
        }

        impl FromStr for $type {
            type Err = MalformedEvent;

            fn from_str(name: &str) -> Result<Self, MalformedEvent> {
                match name {
                    $($name => Ok(Self::$variant),)+
                    _ => Err(MalformedEvent::new(format_args!("{name:.100} is not {}", $what))),
                }
            }
        }
    };
}

named!(
    /// The kind of object that an event is about. Each kind has its own streams.
    DataType, "a known data type" {
        Works = "io.open-cluster-management.works.v1alpha1.manifestbundles",
        Clusters = "cluster.open-cluster-management.io.v1.managedclusters",
        SigningRequests = "certificates.k8s.io.v1.certificatesigningrequests",
        Leases = "coordination.k8s.io.v1.leases",
        Events = "events.k8s.io.v1.events",
        Addons = "addon.open-cluster-management.io.v1alpha1.managedclusteraddons",
        BetaAddons = "addon.open-cluster-management.io.v1beta1.managedclusteraddons",
        Tokens = "authentication.k8s.io.v1.tokenrequests",
    }
);

named!(Subresource, "spec or status" {
    Spec = "spec",
    Status = "status",
});

named!(Action, "a known action" {
    Create = "create_request",
    Update = "update_request",
    Delete = "delete_request",
    Resync = "resync_request",
    ResyncResponse = "resync_response",
    /// A Windrose extension: the response to a resync is complete. It is sent only to a peer that asks for it.
    ResyncEnd = "resync_end",
    /// A Windrose extension: an agent asks for a slice of a bundle that one of its works names.
    BundleRequest = "bundle_request",
    BundleResponse = "bundle_response",
});

/// The `type` attribute of an event: `<data type>.<spec or status>.<action>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventType {
    pub data: DataType,
    pub part: Subresource,
    pub action: Action,
}

impl DataType {
    pub fn spec(self, action: Action) -> EventType {
        EventType { data: self, part: Subresource::Spec, action }
    }

    pub fn status(self, action: Action) -> EventType {
        EventType { data: self, part: Subresource::Status, action }
    }
}

impl fmt::Display for EventType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.data.name(), self.part.name(), self.action.name())
    }
}

impl FromStr for EventType {
    type Err = MalformedEvent;

    fn from_str(text: &str) -> Result<Self, MalformedEvent> {
        // From the right, as a group has any number of dots.
        let mut words = text.rsplitn(3, '.');
        let mut next = || words.next().unwrap_or_default();
        Ok(Self { action: next().parse()?, part: next().parse()?, data: next().parse()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_is_read_from_the_right() {
        let text = "io.open-cluster-management.works.v1alpha1.manifestbundles.status.update_request";
        assert_eq!(text.parse::<EventType>().unwrap(), DataType::Works.status(Action::Update));
        assert_eq!(DataType::Works.status(Action::Update).to_string(), text);
        for wrong in ["", "spec.update_request", "a.v1.b.spec.update_request", &text.replace("status", "x")] {
            assert!(wrong.parse::<EventType>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn the_names_are_those_of_the_wire() {
        for action in "create_request update_request delete_request resync_request resync_response".split(' ')
        {
            for data in [
                "cluster.open-cluster-management.io.v1.managedclusters",
                "certificates.k8s.io.v1.certificatesigningrequests",
                "coordination.k8s.io.v1.leases",
                "events.k8s.io.v1.events",
                "addon.open-cluster-management.io.v1alpha1.managedclusteraddons",
                "addon.open-cluster-management.io.v1beta1.managedclusteraddons",
                "authentication.k8s.io.v1.tokenrequests",
            ] {
                let text = format!("{data}.spec.{action}");
                assert_eq!(text.parse::<EventType>().unwrap().to_string(), text);
            }
        }
    }
}
