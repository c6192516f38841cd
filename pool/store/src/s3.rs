//! Blobs in an S3 bucket.

use std::error::Error;
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::BehaviorVersion;
use aws_config::meta::region::RegionProviderChain;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_s3::Client;
use aws_sdk_s3::config::{Region, RequestChecksumCalculation, ResponseChecksumValidation};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};

use crate::Blobs;

const ATTEMPTS: u32 = 4;
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// Until a response's head. A suspend holds its sandbox still, so a store that hangs must be given up on soon.
const ATTEMPT_DEADLINE: Duration = Duration::from_secs(10);
const TIME_FOR_A_MEBIBYTE: Duration = Duration::from_secs(2);

fn timeouts(deadline: Duration) -> TimeoutConfig {
    TimeoutConfig::builder().connect_timeout(CONNECT_DEADLINE).operation_attempt_timeout(deadline).build()
}

fn deadline_for(bytes: u64) -> Duration {
    ATTEMPT_DEADLINE + TIME_FOR_A_MEBIBYTE * (bytes >> 20) as u32
}

pub struct S3 {
    client: Client,
    bucket: String,
    /// Empty, or with a final slash.
    prefix: String,
}

impl S3 {
    /// Credentials and the region come from AWS's usual chain. With an `endpoint`, the bucket goes in the path, and the
    /// region is not looked for beyond the environment and the profile.
    pub async fn open(bucket: &str, prefix: &str, endpoint: Option<&str>) -> Self {
        let region = match endpoint {
            Some(_) => {
                RegionProviderChain::first_try(aws_config::environment::EnvironmentVariableRegionProvider::new())
                    .or_else(aws_config::profile::ProfileFileRegionProvider::new())
            }
            None => RegionProviderChain::default_provider(),
        };
        let shared = aws_config::defaults(BehaviorVersion::latest())
            .region(region.or_else(Region::new("us-east-1")))
            .retry_config(
                RetryConfig::standard().with_max_attempts(ATTEMPTS).with_initial_backoff(Duration::from_millis(200)),
            )
            .timeout_config(timeouts(ATTEMPT_DEADLINE));
        // Many other stores refuse the SDK's own checksums, and every page has its hash anyway.
        let mut config = aws_sdk_s3::config::Builder::from(&shared.load().await)
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        if let Some(endpoint) = endpoint {
            config = config.endpoint_url(endpoint).force_path_style(true);
        }
        let prefix = prefix.split('/').filter(|part| !part.is_empty()).map(|part| format!("{part}/")).collect();
        Self { client: Client::from_conf(config.build()), bucket: bucket.into(), prefix }
    }

    async fn delete_whole_key(&self, key: String) -> io::Result<()> {
        self.client.delete_object().bucket(&self.bucket).key(key).send().await.map(drop).map_err(explain)
    }
}

/// The store's own words, or else the root of the failure.
fn explain<E: Error + ProvideErrorMetadata + 'static>(error: SdkError<E>) -> io::Error {
    let root =
        std::iter::successors(Some(&error as &dyn Error), |&error| error.source()).last().map(ToString::to_string);
    io::Error::other(match (error.code(), error.message(), error.raw_response()) {
        (Some(code), message, _) => format!("S3 answered {code}: {}", message.unwrap_or_default()),
        (None, _, Some(response)) => format!("S3 answered with the status {}", response.status()),
        (None, _, None) => format!("S3 cannot be reached: {}", root.unwrap_or_default()),
    })
}

#[async_trait]
impl Blobs for S3 {
    async fn put(&self, key: &str, value: Vec<u8>) -> io::Result<()> {
        let put = self.client.put_object().bucket(&self.bucket).key(format!("{}{key}", self.prefix));
        let patient = aws_sdk_s3::Config::builder().timeout_config(timeouts(deadline_for(value.len() as u64)));
        put.body(value.into()).customize().config_override(patient).send().await.map(drop).map_err(explain)
    }

    async fn get(&self, key: &str, at_most: u64) -> io::Result<Option<Vec<u8>>> {
        let mut attempt = 1;
        loop {
            let get = self.client.get_object().bucket(&self.bucket).key(format!("{}{key}", self.prefix));
            let mut object = match get.range(format!("bytes=0-{}", at_most - 1)).send().await {
                Err(error) if error.code() == Some("NoSuchKey") => return Ok(None),
                Err(error) if error.code() == Some("InvalidRange") => return Ok(Some(Vec::new())),
                outcome => outcome.map_err(explain)?,
            };
            let length = object.content_length.unwrap_or(0).unsigned_abs().min(at_most);
            let read = async {
                let mut value = Vec::with_capacity(length as usize);
                while (value.len() as u64) < at_most
                    && let Some(piece) = object.body.try_next().await?
                {
                    value.extend_from_slice(&piece);
                }
                io::Result::Ok(value)
            };
            // The SDK's retries and deadline end with the response's head.
            match tokio::time::timeout(deadline_for(length), read).await.unwrap_or_else(|late| Err(late.into())) {
                Err(_) if attempt < ATTEMPTS => attempt += 1,
                outcome => return outcome.map(Some),
            }
        }
    }

    async fn delete(&self, key: &str) -> io::Result<()> {
        self.delete_whole_key(format!("{}{key}", self.prefix)).await
    }

    async fn delete_under(&self, object: &str) -> io::Result<()> {
        let list = self.client.list_objects_v2().bucket(&self.bucket).prefix(format!("{}{object}/", self.prefix));
        let mut pages = list.into_paginator().send();
        while let Some(page) = pages.try_next().await.map_err(explain)? {
            for key in page.contents.into_iter().flatten().filter_map(|object| object.key) {
                self.delete_whole_key(key).await?;
            }
        }
        Ok(())
    }
}
