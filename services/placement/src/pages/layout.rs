//! Cuts groups into pages.

use std::sync::Arc;

use windrose_api::cluster::{GROUP_INDEX_LABEL, GROUP_NAME_LABEL, PLACEMENT_LABEL, placement_label_value};

use super::{Entry, Holdings, Page, page_name};
use crate::subject::Subject;

const PAGE_SIZE: usize = 100;

/// One decision group, in the order that its pages should have.
#[derive(Debug)]
pub(crate) struct Group<'a> {
    pub name: &'a str,
    pub entries: Vec<Entry>,
}

/// The pages of each group, numbered through.
///
/// A group gets as few pages as can hold it, and keeps its order across them. Within that, page
/// boundaries stay where they are: a cluster that leaves and returns rewrites its own page and no other.
pub(crate) fn lay_out(
    subject: &Subject,
    groups: &[Group<'_>],
    held: &Holdings,
) -> Vec<Vec<(Arc<str>, Page)>> {
    let mut number = 0;
    let pages_of = |(index, group): (usize, &Group<'_>)| {
        let labels = [
            (PLACEMENT_LABEL, placement_label_value(&subject.key.name)),
            (GROUP_NAME_LABEL, group.name.to_owned()),
            (GROUP_INDEX_LABEL, index.to_string()),
        ];
        let mut rest = group.entries.as_slice();
        let page = |pages_after: usize| {
            number += 1;
            let most = rest.len().min(PAGE_SIZE);
            let least = rest.len().saturating_sub(pages_after * PAGE_SIZE);
            let is_beyond = |&at: &usize| held.of(&rest[at].cluster_name).is_some_and(|it| it.page > number);
            let size = (least..most).find(is_beyond);
            let entries = rest.split_off(..size.unwrap_or(most)).unwrap_or_default().to_vec();
            let labels = labels.iter().map(|(key, value)| ((*key).to_owned(), value.clone())).collect();
            (page_name(&subject.key.name, number), Page { owner: subject.uid.clone(), labels, entries })
        };
        (0..group.entries.len().div_ceil(PAGE_SIZE).max(1)).rev().map(page).collect()
    };
    groups.iter().enumerate().map(pages_of).collect()
}
