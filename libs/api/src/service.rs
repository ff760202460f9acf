//! The hub's services.

/// A hub service that talks to Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HubService {
    Placement,
    Fanout,
    Status,
    Addon,
    Registration,
    Webhook,
}

impl HubService {
    pub const ALL: [Self; 6] =
        [Self::Placement, Self::Fanout, Self::Status, Self::Addon, Self::Registration, Self::Webhook];

    /// The word after `windrose serve`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Placement => "placement",
            Self::Fanout => "fanout",
            Self::Status => "status",
            Self::Addon => "addon",
            Self::Registration => "registration",
            Self::Webhook => "webhook",
        }
    }

    /// The name of its ServiceAccount.
    pub fn account(self) -> String {
        format!("windrose-{}", self.name())
    }
}
