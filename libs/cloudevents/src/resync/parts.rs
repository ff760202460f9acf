//! A request for specs whose list is too long for one event. To another source each part is a request of its own, which
//! costs it more events and deletes nothing.

use super::SpecResync;
use crate::{DataType, Event, MalformedEvent};

/// Like `2/3`.
const PART: &str = "windrosepart";
/// Bounds what one agent can make the source hold.
const MAX_WORKS: usize = 100_000;

impl SpecResync {
    /// The request as events that each list at most `works_per_part` works.
    pub fn parts(&self, works_per_part: usize, agent: &str, cluster: &str) -> Vec<Event> {
        let lists = self.known.chunks(works_per_part.max(1));
        let count = lists.len();
        let event = |(known, number): (&[_], usize)| {
            Self { known: known.to_vec(), request_id: self.request_id.clone(), confirm: self.confirm }
                .event(DataType::Works, agent, cluster)
                .with_text(PART, format!("{number}/{count}"))
        };
        lists.zip(1..).map(event).collect()
    }
}

/// Puts one agent's requests together again. A request that lacks a part is dropped, and the agent's next one follows.
#[derive(Debug, Default)]
pub struct ResyncParts {
    request: SpecResync,
    received: usize,
}

impl ResyncParts {
    /// Returns the request once it is whole.
    pub fn add(&mut self, event: &Event) -> Result<Option<SpecResync>, MalformedEvent> {
        let part = SpecResync::of(event)?;
        let Self { mut request, received } = std::mem::take(self);
        let Some(position) = event.text(PART) else { return Ok(Some(part)) };
        let (number, count): (usize, usize) = (position.split_once('/'))
            .and_then(|(number, count)| number.parse().ok().zip(count.parse().ok()))
            .ok_or_else(|| crate::event::missing(PART))?;
        match number {
            1 => request = part,
            _ if number == received + 1 && part.request_id == request.request_id => {
                request.known.extend(part.known);
            }
            _ => return Ok(None),
        }
        if request.known.len() > MAX_WORKS {
            return Err(MalformedEvent::new(format_args!("the request lists over {MAX_WORKS} works")));
        }
        if number == count {
            return Ok(Some(request));
        }
        *self = Self { request, received: number };
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resync::KnownVersion;

    #[test]
    fn only_a_request_with_all_its_parts_is_answered() {
        let known = ["a", "b", "c", "d", "e"].map(|id| KnownVersion::new(id, 1));
        let request = SpecResync::new(known.into(), true);
        let events = request.parts(2, "agent", "edge");
        let mut parts = ResyncParts::default();
        for (arrivals, is_whole) in [(&[0, 2][..], false), (&[1, 2], false), (&[0, 0, 1, 2], true)] {
            let whole: Vec<_> =
                arrivals.iter().filter_map(|&index| parts.add(&events[index]).unwrap()).collect();
            assert_eq!(whole, Vec::from_iter(is_whole.then(|| request.clone())), "{arrivals:?}");
        }
    }
}
