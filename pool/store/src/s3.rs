//! Keeps the store's blobs in an S3 bucket, which all hosts of a cluster can share.

use std::error::Error;
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::BehaviorVersion;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{Region, RequestChecksumCalculation, ResponseChecksumValidation};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::operation::get_object::GetObjectOutput;

use crate::blobs::Blobs;

const DEFAULT_REGION: &str = "us-east-1";
const MAX_ATTEMPTS: u32 = 4;
const INITIAL_BACKOFF: Duration = Duration::from_millis(200);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long one attempt may take until the response's head arrives. It is short because a sandbox stays halted while
/// its suspend waits for the store.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
/// How much longer an attempt may take for each MiB that it transfers.
const TIMEOUT_PER_MIB: Duration = Duration::from_secs(2);

/// A backend that keeps each blob as an S3 object.
pub struct S3 {
    client: Client,
    bucket: String,
    /// The text before every key. It is empty or ends with a slash.
    prefix: String,
}

impl S3 {
    /// Makes a client for a bucket. Credentials and the region come from AWS's usual chain of providers.
    ///
    /// `endpoint` names an S3-compatible service other than AWS. The bucket's name then goes in the URL's path, and the
    /// region is looked for only in the environment and the profile.
    pub async fn open(bucket: &str, prefix: &str, endpoint: Option<&str>) -> Self {
        let region = match endpoint {
            Some(_) => RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new())
                .or_else(ProfileFileRegionProvider::new()),
            None => RegionProviderChain::default_provider(),
        };
        let retries = RetryConfig::standard().with_max_attempts(MAX_ATTEMPTS).with_initial_backoff(INITIAL_BACKOFF);
        let sdk_config = aws_config::defaults(BehaviorVersion::latest())
            .region(region.or_else(Region::new(DEFAULT_REGION)))
            .retry_config(retries)
            .timeout_config(timeout_config(ATTEMPT_TIMEOUT))
            .load()
            .await;

        // Many S3-compatible services refuse the SDK's own checksums, and every page has a hash anyway.
        let mut config = aws_sdk_s3::config::Builder::from(&sdk_config)
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        if let Some(endpoint) = endpoint {
            config = config.endpoint_url(endpoint).force_path_style(true);
        }

        // This drops empty parts, and puts one slash after each of the others.
        let prefix = prefix.split('/').filter(|part| !part.is_empty()).map(|part| format!("{part}/")).collect();
        Self { client: Client::from_conf(config.build()), bucket: bucket.into(), prefix }
    }

    /// Returns the key that a blob has in the bucket.
    fn bucket_key(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    async fn delete_bucket_key(&self, bucket_key: String) -> io::Result<()> {
        let request = self.client.delete_object().bucket(&self.bucket).key(bucket_key);
        match request.send().await {
            // S3 answers 204 for a key that is gone already, but Google's store answers 404.
            Err(error) if error.code() != Some("NoSuchKey") => Err(to_io_error(error)),
            _ => Ok(()),
        }
    }
}

#[async_trait]
impl Blobs for S3 {
    async fn put(&self, key: &str, value: Vec<u8>) -> io::Result<()> {
        let timeouts = timeout_config(transfer_timeout(value.len() as u64));
        let config = aws_sdk_s3::Config::builder().timeout_config(timeouts);

        let request = self.client.put_object().bucket(&self.bucket).key(self.bucket_key(key)).body(value.into());
        request.customize().config_override(config).send().await.map_err(to_io_error)?;
        Ok(())
    }

    async fn replace(&self, key: &str, value: Vec<u8>) -> io::Result<()> {
        self.put(key, value).await
    }

    async fn get(&self, key: &str, at_most: u64) -> io::Result<Option<Vec<u8>>> {
        // The SDK's retries and timeout end with the response's head, so this loop retries a body that fails.
        let mut attempt = 1;
        loop {
            let request = self.client.get_object().bucket(&self.bucket).key(self.bucket_key(key));
            let response = match request.range(format!("bytes=0-{}", at_most - 1)).send().await {
                Ok(response) => response,
                Err(error) if error.code() == Some("NoSuchKey") => return Ok(None),
                // A range that starts at 0 is invalid only for an empty value.
                Err(error) if error.code() == Some("InvalidRange") => return Ok(Some(Vec::new())),
                Err(error) => return Err(to_io_error(error)),
            };

            match read_body(response, at_most).await {
                Ok(value) => return Ok(Some(value)),
                Err(_) if attempt < MAX_ATTEMPTS => attempt += 1,
                Err(error) => return Err(error),
            }
        }
    }

    async fn delete(&self, key: &str) -> io::Result<()> {
        self.delete_bucket_key(self.bucket_key(key)).await
    }

    async fn delete_under(&self, object: &str) -> io::Result<()> {
        let prefix = self.bucket_key(&format!("{object}/"));
        let mut listings = self.client.list_objects_v2().bucket(&self.bucket).prefix(prefix).into_paginator().send();
        while let Some(listing) = listings.try_next().await.map_err(to_io_error)? {
            for entry in listing.contents.unwrap_or_default() {
                if let Some(bucket_key) = entry.key {
                    self.delete_bucket_key(bucket_key).await?;
                }
            }
        }
        Ok(())
    }
}

/// Reads a response's body until it ends or has given `at_most` bytes, within a timeout that grows with its length.
async fn read_body(mut response: GetObjectOutput, at_most: u64) -> io::Result<Vec<u8>> {
    let length = response.content_length.unwrap_or(0).unsigned_abs().min(at_most);
    let read = async {
        let mut value = Vec::with_capacity(length as usize);
        while (value.len() as u64) < at_most
            && let Some(chunk) = response.body.try_next().await?
        {
            value.extend_from_slice(&chunk);
        }
        io::Result::Ok(value)
    };
    tokio::time::timeout(transfer_timeout(length), read).await?
}

fn timeout_config(attempt_timeout: Duration) -> TimeoutConfig {
    TimeoutConfig::builder().connect_timeout(CONNECT_TIMEOUT).operation_attempt_timeout(attempt_timeout).build()
}

/// Returns how long one attempt to transfer this many bytes may take.
fn transfer_timeout(bytes: u64) -> Duration {
    let mebibytes = (bytes >> 20) as u32;
    ATTEMPT_TIMEOUT + TIMEOUT_PER_MIB * mebibytes
}

/// Describes a failure by the service's own answer or, if there was no answer, by its root cause.
fn to_io_error<E: Error + ProvideErrorMetadata + 'static>(error: SdkError<E>) -> io::Error {
    let message = if let Some(code) = error.code() {
        format!("S3 answered {code}: {}", error.message().unwrap_or_default())
    } else if let Some(response) = error.raw_response() {
        format!("S3 answered with the status {}", response.status())
    } else {
        format!("S3 cannot be reached: {}", root_cause(&error))
    };
    io::Error::other(message)
}

fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

#[cfg(test)]
mod tests {
    use aws_sdk_s3::config::Credentials;
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;

    /// Returns a client of a service that answers one request with a 404 and this error code.
    async fn answering_404(code: &str) -> S3 {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = aws_sdk_s3::Config::builder()
            .behavior_version(BehaviorVersion::latest())
            .region(Region::new(DEFAULT_REGION))
            .credentials_provider(Credentials::new("id", "secret", None, None, "test"))
            .endpoint_url(format!("http://{}", listener.local_addr().unwrap()))
            .force_path_style(true);

        let body = format!("<Error><Code>{code}</Code></Error>");
        let response = format!("HTTP/1.1 404 Not Found\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        tokio::spawn(async move {
            let (socket, _) = listener.accept().await.unwrap();
            let mut lines = BufReader::new(socket).lines();
            while lines.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
            lines.get_mut().write_all(response.as_bytes()).await.unwrap();
        });
        S3 { client: Client::from_conf(config.build()), bucket: "bucket".into(), prefix: String::new() }
    }

    #[tokio::test]
    async fn deleting_a_key_that_is_gone_succeeds() {
        answering_404("NoSuchKey").await.delete("a/pack-0").await.unwrap();
    }

    #[tokio::test]
    async fn deleting_from_a_bucket_that_is_gone_fails() {
        let error = answering_404("NoSuchBucket").await.delete("a/pack-0").await.unwrap_err();
        assert!(error.to_string().contains("NoSuchBucket"), "{error}");
    }
}
