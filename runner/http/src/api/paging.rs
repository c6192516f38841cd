//! Defines the API's lists, and divides them into pages. A caller gets the next page by passing a list's `next` as
//! `after`.

use actix_web::HttpResponse;
use hearth_engine::error::{Code, Result};
use schemars::JsonSchema;
use serde::Serialize;

const MAX_PAGE_SIZE: usize = 1000;

/// A list, or one page of a list.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{T}List")]
pub struct List<T> {
    pub items: Vec<T>,
    /// Pass this as `after` to get the next page. It is null on the last page.
    pub next: Option<String>,
}

impl<T> List<T> {
    /// Returns a list that has no further pages.
    pub fn whole(items: impl IntoIterator<Item = T>) -> Self {
        Self { items: items.into_iter().collect(), next: None }
    }

    /// Returns the first `size` items as a page. Pass at least one more item if there is one, as that is what shows
    /// that a next page exists. `cursor_of` returns the value by which the items are sorted.
    pub fn page(mut items: Vec<T>, size: usize, cursor_of: impl Fn(&T) -> &String) -> Self {
        let has_more = items.len() > size;
        items.truncate(size);
        let next = if has_more { items.last().map(|last| cursor_of(last).clone()) } else { None };
        Self { items, next }
    }
}

/// Checks a query's `limit`, and returns the size of the page. Without a `limit`, the page is as large as is allowed.
pub fn page_size(limit: Option<usize>) -> Result<usize> {
    let size = limit.unwrap_or(MAX_PAGE_SIZE);
    if !(1..=MAX_PAGE_SIZE).contains(&size) {
        return Err(Code::Invalid.because(format!("`limit` is from 1 to {MAX_PAGE_SIZE}; page on with `after`")));
    }
    Ok(size)
}

/// Responds with a list that has no further pages.
pub fn whole_list<T: Serialize>(items: impl IntoIterator<Item = T>) -> HttpResponse {
    HttpResponse::Ok().json(List::whole(items))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page_of_two(items: &[&str]) -> List<String> {
        List::page(items.iter().map(|item| item.to_string()).collect(), 2, |item| item)
    }

    #[test]
    fn the_next_page_begins_after_the_last_item_that_was_returned() {
        let page = page_of_two(&["a", "b", "c"]);
        assert_eq!(page.items, ["a", "b"]);
        assert_eq!(page.next.unwrap(), "b");
    }

    #[test]
    fn a_last_page_that_is_full_has_no_next() {
        assert_eq!(page_of_two(&["a", "b"]).next, None);
    }

    #[test]
    fn a_page_cannot_be_empty_or_larger_than_the_maximum() {
        assert!(page_size(Some(0)).is_err());
        assert!(page_size(Some(MAX_PAGE_SIZE + 1)).is_err());
    }
}
