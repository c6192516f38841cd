//! Downloads the parts of one image from a registry.

use std::error::Error;
use std::io;
use std::io::Write;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{DigestError, OciDistributionError};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, manifest};

use super::credentials::{FoundCredentials, find_credentials};
use super::digest::mismatch;
use super::manifest::Descriptor;

const MIRRORS_VARIABLE: &str = "HEARTH_IMAGE_MIRRORS";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MANIFEST_TYPES: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];
/// How much of a registry's answer an error message quotes.
const MAX_QUOTED_CHARS: usize = 300;

/// The registries that are known to lead to no private address. One that begins with a dot stands for its subdomains.
pub const PUBLIC_REGISTRIES: [&str; 12] = [
    "docker.io",
    "ghcr.io",
    "quay.io",
    "gcr.io",
    ".gcr.io",
    ".pkg.dev",
    "mcr.microsoft.com",
    "nvcr.io",
    "public.ecr.aws",
    "registry.fedoraproject.org",
    "registry.gitlab.com",
    "registry.k8s.io",
];

/// The credentials with which an image is pulled.
#[derive(Clone)]
pub enum Login {
    /// Those that Docker or Podman has for this account, if any.
    OwnAccount,
    Anonymous,
    Password {
        username: String,
        password: String,
    },
}

pub fn is_in_public_registry(reference: &str) -> bool {
    let Ok(image) = parse_reference(reference) else { return false };
    let host = image.registry();
    PUBLIC_REGISTRIES.iter().any(|known| host == *known || (known.starts_with('.') && host.ends_with(known)))
}

/// Checks that `reference` is an image's name, such as `python:3.13-slim`.
pub fn check_reference(reference: &str) -> Result<(), String> {
    parse_reference(reference).map(drop)
}

fn parse_reference(reference: &str) -> Result<Reference, String> {
    reference.parse().map_err(|error| format!("{reference:?} is not an image, such as \"python:3.13-slim\": {error}"))
}

/// Returns the image's name in the mirror of its registry, or else its own.
fn in_mirror(image: Reference) -> Result<Reference, String> {
    let mirrors = std::env::var(MIRRORS_VARIABLE).unwrap_or_default();
    for entry in mirrors.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
        let invalid = || format!("{MIRRORS_VARIABLE} is a list such as docker.io=mirror.example.com, without a scheme");
        let (registry, mirror) = entry.split_once('=').ok_or_else(invalid)?;
        if registry == image.registry() {
            return image.whole().replacen(registry, mirror.trim_end_matches('/'), 1).parse().map_err(|_| invalid());
        }
    }
    Ok(image)
}

/// A client for one image in a registry.
pub struct Registry {
    client: Client,
    image: Reference,
    auth: RegistryAuth,
    /// Why a credential helper gave no credentials. A public image needs none, so this is told only after a refusal.
    helper_failure: Option<String>,
}

impl Registry {
    /// Connects to the registry, and also returns the manifest or the index that `reference` names.
    pub async fn open(reference: &str, login: Login) -> io::Result<(Self, Vec<u8>)> {
        let mut image = parse_reference(reference).map_err(io::Error::other)?;
        // A password is for the registry itself, and must not go to a mirror.
        if !matches!(login, Login::Password { .. }) {
            image = in_mirror(image).map_err(io::Error::other)?;
        }
        let FoundCredentials { auth, helper_failure } = match login {
            Login::OwnAccount => {
                let image = image.clone();
                tokio::task::spawn_blocking(move || find_credentials(&image)).await??
            }
            Login::Anonymous => RegistryAuth::Anonymous.into(),
            Login::Password { username, password } => RegistryAuth::Basic(username, password).into(),
        };

        let mut registry = Self { client: new_client(ClientProtocol::Https)?, image, auth, helper_failure };
        let mut pulled = registry.pull_manifest(&registry.image).await;
        // Like Docker, fall back to plain HTTP, but only for a registry on this machine.
        if matches!(pulled, Err(OciDistributionError::RequestError(_))) && is_on_this_machine(&registry.image) {
            registry.client = new_client(ClientProtocol::Http)?;
            pulled = registry.pull_manifest(&registry.image).await;
        }

        let manifest = pulled.map_err(|error| registry.explain(error))?;
        Ok((registry, manifest))
    }

    /// Downloads the manifest or the index that has this digest.
    pub async fn manifest(&self, digest: &str) -> io::Result<Vec<u8>> {
        let reference = self.image.clone_with_digest(digest.into());
        self.pull_manifest(&reference).await.map_err(|error| self.explain(error))
    }

    /// Downloads a layer or a configuration into `target`. Fails if it has the wrong digest, or is longer than its
    /// descriptor says.
    pub async fn download_blob(&self, blob: &Descriptor, target: &mut impl Write) -> io::Result<()> {
        let pulled = self.client.pull_blob_stream(&self.image, blob.digest.as_str()).await;
        let mut chunks = pulled.map_err(|error| self.explain(error))?.stream;

        let mut remaining = blob.size;
        while let Some(chunk) = chunks.try_next().await.map_err(|error| download_error(&error, &blob.digest))? {
            remaining = remaining.checked_sub(chunk.len() as u64).ok_or_else(|| mismatch(&blob.digest))?;
            target.write_all(&chunk)?;
        }
        target.flush()
    }

    async fn pull_manifest(&self, reference: &Reference) -> Result<Vec<u8>, OciDistributionError> {
        let (bytes, _digest) = self.client.pull_manifest_raw(reference, &self.auth, &MANIFEST_TYPES).await?;
        Ok(bytes.into())
    }

    /// Turns the client's error into a message that a user can act on.
    fn explain(&self, error: OciDistributionError) -> io::Error {
        let registry = self.image.registry();
        let message = match error {
            OciDistributionError::UnauthorizedError { .. }
            | OciDistributionError::AuthenticationFailure(_)
            | OciDistributionError::ServerError { code: 401 | 403, .. } => {
                let whom = match self.auth {
                    RegistryAuth::Anonymous => "without credentials",
                    _ => "to these credentials",
                };
                let advice = match &self.helper_failure {
                    Some(failure) => format!("{failure}; mend that, or run"),
                    None => "check the name, and run".into(),
                };
                format!("{registry} refuses it {whom}, or has no such image; {advice} `docker login {registry}`")
            }
            OciDistributionError::DigestError(cause) => {
                format!("what {registry} sent does not match its digest: {cause}")
            }
            OciDistributionError::RequestError(error) => {
                format!("{registry} cannot be reached: {}", root_cause(&error))
            }
            other => explain_answer(registry, &other),
        };
        io::Error::other(message)
    }
}

/// Describes an error that the registry itself sent. The client passes on the registry's words, and a test pins that.
fn explain_answer(registry: &str, error: &OciDistributionError) -> String {
    let answer: String = error.to_string().chars().take(MAX_QUOTED_CHARS).collect();
    if answer.contains("manifest unknown") || answer.contains("not known") {
        return format!("{registry} has no such image or tag");
    }
    format!("{registry} answered: {answer}")
}

fn root_cause(mut error: &dyn Error) -> &dyn Error {
    while let Some(source) = error.source() {
        error = source;
    }
    error
}

fn download_error(error: &io::Error, digest: &str) -> io::Error {
    if error.get_ref().is_some_and(|cause| cause.is::<DigestError>()) {
        return mismatch(digest);
    }
    io::Error::other(format!("the download of {digest} broke off: {error}"))
}

fn new_client(protocol: ClientProtocol) -> io::Result<Client> {
    let config = ClientConfig {
        protocol,
        read_timeout: Some(READ_TIMEOUT),
        connect_timeout: Some(CONNECT_TIMEOUT),
        ..Default::default()
    };
    Client::try_from(config).map_err(io::Error::other)
}

fn is_on_this_machine(image: &Reference) -> bool {
    let host = match image.registry().rsplit_once(':') {
        Some((host, _port)) => host,
        None => image.registry(),
    };
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_registries_are_public() {
        for reference in ["python:3.13", "ghcr.io/a/b", "europe-docker.pkg.dev/a/b"] {
            assert!(is_in_public_registry(reference), "{reference}");
        }
        for reference in ["localhost:5000/a", "ghcr.io:81/a", "evilghcr.io/a", "ghcr.io.example.com/a"] {
            assert!(!is_in_public_registry(reference), "{reference}");
        }
    }

    #[test]
    fn an_unknown_manifest_is_reported_as_a_missing_image() {
        let answer = r#"{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}"#;
        let envelope = serde_json::from_str(answer).unwrap();
        let error = OciDistributionError::RegistryError { envelope, url: "https://r.test/v2".into() };
        assert_eq!(explain_answer("r.test", &error), "r.test has no such image or tag");
    }
}
