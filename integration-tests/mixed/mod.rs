//! Fleets in which some parts are those of Open Cluster Management.

mod scene;
mod their_agents;
mod their_hub;
mod their_source;
