//! The hub's services.

/// A process of the hub, which `windrose serve` runs and which has a Deployment of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HubService {
    Placement,
    Fanout,
    Status,
    Addon,
    Registration,
    Webhook,
    Broker,
    Source,
    Operator,
    Gateway,
}

impl HubService {
    pub const ALL: [Self; 10] = [
        Self::Placement,
        Self::Fanout,
        Self::Status,
        Self::Addon,
        Self::Registration,
        Self::Webhook,
        Self::Broker,
        Self::Source,
        Self::Operator,
        Self::Gateway,
    ];

    /// The word after `windrose serve`, and the key in a ClusterManager's `spec.services`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Placement => "placement",
            Self::Fanout => "fanout",
            Self::Status => "status",
            Self::Addon => "addon",
            Self::Registration => "registration",
            Self::Webhook => "webhook",
            Self::Broker => "broker",
            Self::Source => "source",
            Self::Operator => "operator",
            Self::Gateway => "gateway",
        }
    }

    /// The full name of the gRPC service whose calls the gateway routes to it.
    pub fn grpc_service(self) -> Option<&'static str> {
        match self {
            Self::Placement => Some("windrose.v1.PlacementService"),
            Self::Fanout => Some("windrose.v1.RolloutService"),
            Self::Status => Some("windrose.v1.StatusService"),
            Self::Addon => Some("windrose.v1.AddonService"),
            Self::Registration => Some("windrose.v1.ClusterService"),
            Self::Source => Some("windrose.v1.SourceService"),
            Self::Operator => Some("windrose.v1.OperatorService"),
            Self::Webhook | Self::Broker | Self::Gateway => None,
        }
    }

    /// Whether it has permissions of its own on the hub's API server.
    pub fn has_hub_permissions(self) -> bool {
        match self {
            Self::Placement
            | Self::Fanout
            | Self::Status
            | Self::Addon
            | Self::Registration
            | Self::Webhook
            | Self::Broker
            | Self::Source => true,
            // Within a hub, the operator installs nothing, and only acts with its callers' tokens.
            Self::Operator | Self::Gateway => false,
        }
    }

    /// The services behind the gateway, each with its [`Self::grpc_service`].
    pub fn backends() -> impl Iterator<Item = (Self, &'static str)> {
        Self::ALL.into_iter().filter_map(|service| Some((service, service.grpc_service()?)))
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|service| service.name() == name)
    }

    /// The name of its Deployment, Service and ServiceAccount.
    pub fn object_name(self) -> String {
        format!("windrose-{}", self.name())
    }

    /// The name of the Secret with its serving certificate.
    pub fn certificate_secret(self) -> String {
        format!("{}-serving-cert", self.object_name())
    }

    /// The name of the Secret with which it reaches a hosted hub.
    pub fn kubeconfig_secret(self) -> String {
        format!("{}-kubeconfig", self.object_name())
    }
}
