//! Several replicas of each service.
