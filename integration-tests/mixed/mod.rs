//! Fleets in which some components are those of Open Cluster Management.

mod fleet;
mod their_agents;
mod their_hub;
mod their_source;
