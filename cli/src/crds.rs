//! `windrose crds`.

use anyhow::Result;
use windrose_api::crds;

use crate::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Crds {
    /// Where they are to be installed
    #[arg(value_enum)]
    side: CrdDestination,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum CrdDestination {
    /// On the hub
    Hub,
    /// On each managed cluster
    Agent,
    /// Where an operator runs
    Operator,
}

impl Crds {
    pub(crate) fn run(self) -> Result<()> {
        let definitions = match self.side {
            CrdDestination::Hub => crds::hub(),
            CrdDestination::Agent => crds::agent(),
            CrdDestination::Operator => crds::operator().into(),
        };
        output::yaml(&definitions)
    }
}
