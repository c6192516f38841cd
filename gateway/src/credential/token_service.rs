//! The URL from which a credential's tokens come. A sandbox's request to it must get no credential, because its answer
//! could be a token.

use percent_encoding::percent_decode_str;

use crate::client::OutsideUrl;
use crate::destination::Destination;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct TokenService {
    pub destination: Destination,
    path: Vec<String>,
}

impl TokenService {
    pub fn at(url: &str) -> Result<Self, String> {
        if !url.starts_with("https://") {
            return Err("give a URL that begins with https://".into());
        }
        let url = OutsideUrl::parse(url)?;
        Ok(Self { path: words_of(url.path()), destination: url.destination().clone() })
    }

    /// Returns whether a server might take a request for one to this service. That holds for every path which could not
    /// be normalised.
    pub fn may_receive(&self, destination: &Destination, normalised_path: Option<&str>) -> bool {
        if *destination != self.destination {
            return false;
        }
        match normalised_path.map(words_of) {
            Some(words) if self.path.is_empty() => words.is_empty(),
            Some(words) => words.starts_with(&self.path),
            None => true,
        }
    }
}

/// Splits a path so that its spellings become equal. Servers variously ignore case, empty segments, `;parameters` and
/// suffixes such as `.json`.
fn words_of(path: &str) -> Vec<String> {
    let path = percent_decode_str(path).decode_utf8_lossy().to_lowercase();
    let segments = path.split(['/', '\\']).filter_map(|segment| segment.split(';').next());
    segments.flat_map(|segment| segment.split(['.', ' '])).filter(|word| !word.is_empty()).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::normalise;

    fn may_receive(host: &str, path: &str) -> bool {
        let service = TokenService::at("https://a.test/oauth/token").unwrap();
        service.may_receive(&Destination::new(host, 443).unwrap(), normalise(path).as_deref())
    }

    #[test]
    fn each_spelling_of_the_path_is_recognised() {
        let spellings = [
            "/oauth/token/",
            "//OAuth/%74oken",
            "/a/../oauth/token.json",
            "/oauth;a/token",
            "/oauth%2ftoken",
            "/a/..%2fb",
        ];
        for path in spellings {
            assert!(may_receive("a.test", path), "{path}");
        }
    }

    #[test]
    fn other_paths_and_hosts_are_not_the_service() {
        assert!(!may_receive("a.test", "/oauth/tokeninfo"));
        assert!(!may_receive("a.test", "/compare/main...topic"));
        assert!(!may_receive("b.test", "/oauth/token"));
    }
}
