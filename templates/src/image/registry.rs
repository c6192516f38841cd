//! One image in a registry, read with this account's Docker credentials.

use std::error::Error;
use std::io::{
    Write, {self},
};
use std::net::IpAddr;
use std::time::Duration;

use docker_credential::{CredentialRetrievalError, DockerCredential};
use futures_util::TryStreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError as Failure;
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, manifest};

use super::{Descriptor, mismatch};

const TIMEOUT: Duration = Duration::from_secs(60);
const MANIFESTS: [&str; 4] = [
    manifest::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest::OCI_IMAGE_MEDIA_TYPE,
    manifest::IMAGE_MANIFEST_MEDIA_TYPE,
];

pub(super) struct Registry {
    client: Client,
    image: Reference,
    account: RegistryAuth,
}

fn parse(reference: &str) -> Result<Reference, String> {
    reference.parse().map_err(|error| format!("{reference:?} is not an image, such as \"python:3.13-slim\": {error}"))
}

pub fn check_reference(reference: &str) -> Result<(), String> {
    parse(reference).map(drop)
}

/// Docker's, with its helpers, or else Podman's. Blocks.
fn account(image: &Reference) -> io::Result<RegistryAuth> {
    let servers = [image.registry().to_owned(), format!("https://{}/v1/", image.resolve_registry())];
    let finders = [docker_credential::get_credential, docker_credential::get_podman_credential];
    for found in finders.iter().flat_map(|find| servers.iter().map(move |server| find(server))) {
        match found {
            Ok(DockerCredential::UsernamePassword(user, password)) => return Ok(RegistryAuth::Basic(user, password)),
            // Registries that issue these take them as the password of this user.
            Ok(DockerCredential::IdentityToken(token)) => {
                return Ok(RegistryAuth::Basic("00000000-0000-0000-0000-000000000000".into(), token));
            }
            Err(CredentialRetrievalError::CredentialDecodingError) => {
                return Err(io::Error::other(format!(
                    "the Docker credentials for {} are damaged; log in again",
                    servers[0]
                )));
            }
            Err(_) => {}
        }
    }
    Ok(RegistryAuth::Anonymous)
}

impl Registry {
    /// Also returns the manifest or the index that the reference names.
    pub async fn open(reference: &str) -> io::Result<(Self, Vec<u8>)> {
        let image = parse(reference).map_err(io::Error::other)?;
        let named = image.clone();
        let account = tokio::task::spawn_blocking(move || account(&named)).await??;
        let host = image.registry().rsplit_once(':').map_or(image.registry(), |(host, _)| host);
        let is_local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let mut protocol = ClientProtocol::Https;
        loop {
            // As Docker does, for a registry on this machine.
            let may_fall_back = is_local && protocol == ClientProtocol::Https;
            let config = ClientConfig {
                protocol,
                read_timeout: Some(TIMEOUT),
                connect_timeout: Some(TIMEOUT / 4),
                ..Default::default()
            };
            let client = Client::try_from(config).map_err(io::Error::other)?;
            let registry = Self { client, image: image.clone(), account: account.clone() };
            match registry.client.pull_manifest_raw(&image, &account, &MANIFESTS).await {
                Ok((top, _)) => return Ok((registry, top.into())),
                Err(Failure::RequestError(_)) if may_fall_back => protocol = ClientProtocol::Http,
                Err(error) => return Err(registry.explain(error)),
            }
        }
    }

    pub async fn manifest(&self, digest: &str) -> io::Result<Vec<u8>> {
        let pulled = self
            .client
            .pull_manifest_raw(&self.image.clone_with_digest(digest.into()), &self.account, &MANIFESTS)
            .await;
        pulled.map(|(bytes, _)| bytes.into()).map_err(|error| self.explain(error))
    }

    pub async fn blob(&self, blob: &Descriptor, to: &mut impl Write) -> io::Result<()> {
        let mut pieces =
            self.client.pull_blob_stream(&self.image, &*blob.digest).await.map_err(|error| self.explain(error))?;
        let broken =
            |error: io::Error| match error.get_ref().is_some_and(|cause| cause.is::<oci_client::errors::DigestError>())
            {
                true => mismatch(&blob.digest),
                false => io::Error::other(format!("the download of {} broke off: {error}", blob.digest)),
            };
        let mut left = blob.size;
        while let Some(piece) = pieces.stream.try_next().await.map_err(broken)? {
            left = left.checked_sub(piece.len() as u64).ok_or_else(|| mismatch(&blob.digest))?;
            to.write_all(&piece)?;
        }
        to.flush()
    }

    fn explain(&self, error: Failure) -> io::Error {
        let registry = self.image.registry();
        let said: String = error.to_string().chars().take(300).collect();
        let is_unknown = ["manifest unknown", "not known"].iter().any(|words| said.contains(words));
        io::Error::other(match error {
            Failure::UnauthorizedError { .. }
            | Failure::AuthenticationFailure(_)
            | Failure::ServerError { code: 401 | 403, .. } => {
                let whom = if self.account == RegistryAuth::Anonymous {
                    "without credentials"
                } else {
                    "to these credentials"
                };
                format!(
                    "{registry} refuses it {whom}, or has no such image; check the name, and run `docker login {registry}`"
                )
            }
            Failure::DigestError(cause) => format!("what {registry} sent does not match its digest: {cause}"),
            Failure::RequestError(error) => {
                let cause = std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last();
                format!("{registry} cannot be reached: {}", cause.unwrap_or(&error))
            }
            _ if is_unknown => format!("{registry} has no such image or tag"),
            _ => format!("{registry} answered: {said}"),
        })
    }
}
