//! Pagination, the same for every list RPC.

use tonic::Status;

use crate::errors;

const DEFAULT_SIZE: u16 = 100;
const MAX_SIZE: u16 = 1000;

/// The number of items to return for a requested `page_size` or `limit`.
pub fn size(field: &str, requested: i32) -> Result<u16, Status> {
    match requested {
        ..0 => Err(errors::invalid(field, "must not be negative")),
        0 => Ok(DEFAULT_SIZE),
        _ => Ok(u16::try_from(requested).map_or(MAX_SIZE, |size| size.min(MAX_SIZE))),
    }
}

/// One page of `items`, and the token of the next.
///
/// The items must come in the order of their `key`. A token is the last key sent, so any replica
/// can go on from it, and items that come or go meanwhile shift no others.
pub fn page<T>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> String,
    page_size: i32,
    page_token: &str,
) -> Result<(Vec<T>, String), Status> {
    let size = size("page_size", page_size)?;
    let mut rest =
        items.into_iter().skip_while(|item| !page_token.is_empty() && key(item).as_str() <= page_token);
    let page: Vec<_> = rest.by_ref().take(size.into()).collect();
    let next = rest.next().and(page.last()).map(key).unwrap_or_default();
    Ok((page, next))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_outlives_the_item_that_it_names() {
        let page = |items: &str, token: &str| page(items.chars(), char::to_string, 2, token).unwrap();
        assert_eq!(page("abcd", ""), (vec!['a', 'b'], "b".to_owned()));
        assert_eq!(page("acd", "b"), (vec!['c', 'd'], String::new()));
    }

    #[test]
    fn sizes_have_a_default_and_a_limit() {
        assert_eq!([0, 5, 5000, i32::MAX].map(|asked| size("limit", asked).unwrap()), [100, 5, 1000, 1000]);
        assert_eq!(size("limit", -1).unwrap_err().message(), "limit: must not be negative");
    }
}
