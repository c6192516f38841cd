//! How one request of a run ended.

/// The code of a request that succeeded with the wrong content. No threshold can excuse this failure.
pub const WRONG_ANSWER: &str = "wrong_answer";
const MAX_CODE_CHARS: usize = 40;
const MAX_DETAIL_CHARS: usize = 300;

/// The result of a request. A success holds the response's `Hearth-Start` header, if there was one.
pub type Outcome = Result<Option<String>, Failure>;

/// Why a request failed.
pub struct Failure {
    /// A short name, by which the report groups failures.
    pub code: String,
    pub detail: String,
}

impl Failure {
    /// Creates a failure. Both texts are truncated, because they may come from the server.
    pub fn new(code: &str, detail: impl ToString) -> Self {
        Self {
            code: code.chars().take(MAX_CODE_CHARS).collect(),
            detail: detail.to_string().trim().chars().take(MAX_DETAIL_CHARS).collect(),
        }
    }

    pub fn wrong_answer(detail: String) -> Self {
        Self::new(WRONG_ANSWER, detail)
    }
}
