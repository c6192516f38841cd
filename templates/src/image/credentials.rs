//! Finds the credentials that Docker or Podman has for a registry.

use std::io;

use docker_credential::{CredentialRetrievalError, DockerCredential};
use oci_client::Reference;
use oci_client::secrets::RegistryAuth;

/// A registry that issues identity tokens accepts them as the password of this user.
const IDENTITY_TOKEN_USER: &str = "00000000-0000-0000-0000-000000000000";
/// A helper that works, and has no login for the registry, fails with these words.
const NO_LOGIN: &str = "credentials not found";
const MAX_QUOTED_CHARS: usize = 300;

pub struct FoundCredentials {
    pub auth: RegistryAuth,
    /// What went wrong with a credential helper, if no credentials were found.
    pub helper_failure: Option<String>,
}

impl From<RegistryAuth> for FoundCredentials {
    fn from(auth: RegistryAuth) -> Self {
        Self { auth, helper_failure: None }
    }
}

/// Returns Docker's credentials for the image's registry, or else Podman's. This blocks, because it may run a
/// credential helper.
pub fn find_credentials(image: &Reference) -> io::Result<FoundCredentials> {
    let server_names = [image.registry().to_owned(), format!("https://{}/v1/", image.resolve_registry())];
    let mut helper_failure = None;
    for lookup in [docker_credential::get_credential, docker_credential::get_podman_credential] {
        for server in &server_names {
            match lookup(server) {
                Ok(DockerCredential::UsernamePassword(user, password)) => {
                    return Ok(RegistryAuth::Basic(user, password).into());
                }
                Ok(DockerCredential::IdentityToken(token)) => {
                    return Ok(RegistryAuth::Basic(IDENTITY_TOKEN_USER.into(), token).into());
                }
                Err(CredentialRetrievalError::CredentialDecodingError) => {
                    let registry = image.registry();
                    return Err(io::Error::other(format!(
                        "the Docker credentials for {registry} are damaged; log in again"
                    )));
                }
                Err(error) => helper_failure = helper_failure.or_else(|| describe_helper_failure(&error)),
            }
        }
    }
    Ok(FoundCredentials { auth: RegistryAuth::Anonymous, helper_failure })
}

/// Returns `None` if the error only says that there is no login.
fn describe_helper_failure(error: &CredentialRetrievalError) -> Option<String> {
    const HELPER: &str = "the credential helper in Docker's or Podman's settings";
    match error {
        CredentialRetrievalError::HelperCommunicationError => Some(format!("{HELPER} is not on PATH, or cannot run")),
        CredentialRetrievalError::MalformedHelperResponse => Some(format!("{HELPER} gave no valid answer")),
        CredentialRetrievalError::HelperFailure { helper, stdout, stderr } if !stdout.contains(NO_LOGIN) => {
            let words: Vec<_> = stdout.split_whitespace().chain(stderr.split_whitespace()).collect();
            let output: String = words.join(" ").chars().take(MAX_QUOTED_CHARS).collect();
            Some(format!("`{helper}` failed with {output:?}"))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(stdout: &str, stderr: &str) -> Option<String> {
        let [helper, stdout, stderr] = ["docker-credential-pass", stdout, stderr].map(String::from);
        describe_helper_failure(&CredentialRetrievalError::HelperFailure { helper, stdout, stderr })
    }

    #[test]
    fn a_failing_helper_is_quoted() {
        let description = describe("", "the keyring\nis locked\n").unwrap();
        assert_eq!(description, "`docker-credential-pass` failed with \"the keyring is locked\"");
    }

    #[test]
    fn a_helper_without_a_login_has_not_failed() {
        assert_eq!(describe("credentials not found in native keychain\n", ""), None);
    }
}
