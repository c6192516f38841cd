//! One version of a function, as a source of sandboxes: from its base snapshot, or else from a boot.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hearth_link::handshake::GUEST_VERSION;
use hearth_pool::{Blueprint, Claim, End, LogSink, Name, Origin, Pinned, Rules, Sandbox, Source, StartError};
use hearth_store::{ObjectRef, Written};
use hearth_templates::archive::Content;
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

use super::{CODE_BOUNDS, Journal};
use crate::config::{Protocol, Settings};
use crate::db::{FunctionKey, VersionRecord};
use crate::egress::Pass;
use crate::error::Result;
use crate::logs::Stream;
use crate::secrets::SecretEnv;
use crate::services::Services;
use crate::storage::{self, About, Scratch, Storage};

/// A short `timeout` is meant for requests, not for loading a program.
const MIN_START_PATIENCE: Duration = Duration::from_secs(30);
const REBUILD_EVERY: Duration = Duration::from_secs(60);
const REFETCH_EVERY: Duration = Duration::from_secs(30);
pub(super) const SANDBOX_UID: u32 = 1000;
/// In a base snapshot's `about`: the stamp of the secrets that are in it.
const SECRETS: &str = "secrets";

pub(super) fn about(services: &Services, secrets: &SecretEnv) -> Value {
    let mut about = json!(About::new(&services.host, services.build(), GUEST_VERSION));
    about[SECRETS] = secrets.stamp.clone().into();
    about
}

enum Image {
    InStore,
    Unpacked(Pinned),
    Unusable,
    Rebuilding,
}

struct Base {
    object: ObjectRef,
    image: Image,
    /// Of the secrets in the image, or in the sandboxes that were booted for lack of one.
    stamp: Option<String>,
    fetch_from: Instant,
    rebuild_from: Instant,
}

impl Base {
    fn new(record: &VersionRecord, image: Image, stamp: Option<String>) -> Mutex<Self> {
        let now = Instant::now();
        Mutex::new(Self { object: record.base.clone(), image, stamp, fetch_from: now, rebuild_from: now })
    }
}

pub struct Version {
    pub record: VersionRecord,
    pub journal: Arc<Journal>,
    pub(super) pass: Arc<Pass>,
    services: Arc<Services>,
    blueprint: OnceCell<Blueprint>,
    base: Mutex<Base>,
}

impl Version {
    /// Its files are fetched when its first sandbox is wanted.
    pub(super) fn new(services: Arc<Services>, journal: Arc<Journal>, record: VersionRecord) -> Arc<Self> {
        let VersionRecord { function, number, settings, .. } = &record;
        let pass = Pass::of_version(services.egress.clone(), function, *number, &settings.rules, journal.clone());
        let base = Base::new(&record, Image::InStore, None);
        Arc::new(Self { record, journal, pass, services, blueprint: OnceCell::new(), base })
    }

    pub(super) fn unpacked(
        services: Arc<Services>,
        journal: Arc<Journal>,
        record: VersionRecord,
        pass: Arc<Pass>,
        blueprint: Blueprint,
        (image, stamp): (Pinned, String),
    ) -> Arc<Self> {
        let base = Base::new(&record, Image::Unpacked(image), Some(stamp));
        Arc::new(Self { record, journal, pass, services, blueprint: blueprint.into(), base })
    }

    /// For a session's first snapshot to share pages with, once it is known to be whole.
    pub async fn base_object(&self) -> Option<ObjectRef> {
        let base = self.base.lock().await;
        matches!(base.image, Image::Unpacked(_)).then(|| base.object.clone())
    }

    /// It lacks the values of `[secret_env]`, which only a boot needs.
    pub async fn blueprint(&self) -> std::result::Result<&Blueprint, StartError> {
        let (record, storage) = (&self.record, &self.services.storage);
        let fetch = async || {
            let unpack = async || unpack_code(storage, &storage.fetch(&record.code).await?.0).await;
            let code = storage.layers.get(&record.code.id, unpack).await?;
            let mut layers = storage.roots(record.dependencies.as_ref().unwrap_or(&record.release)).await?;
            layers.push(code);
            if let Some(built) = &record.built {
                layers.extend(storage.roots(built).await?);
            }
            let logs = self.journal.log.sink(record.number);
            Result::Ok(blueprint(&record.function, &record.settings, layers, logs, self.pass.clone()))
        };
        let lost = |error| StartError::Host(format!("the function's files cannot be had: {error}; deploy it again"));
        self.blueprint.get_or_try_init(fetch).await.map_err(lost)
    }

    async fn secrets(&self) -> std::result::Result<SecretEnv, StartError> {
        let VersionRecord { function, settings, .. } = &self.record;
        self.services.egress.secrets.environment(&function.org, &settings.secret_env).await.map_err(StartError::Host)
    }

    pub async fn blueprint_to_boot(&self) -> std::result::Result<Blueprint, StartError> {
        Ok(with_secrets(self.blueprint().await?, &self.secrets().await?))
    }

    pub(super) async fn has_old_secrets(&self) -> bool {
        let known = self.base.lock().await.stamp.clone();
        known.is_some() && self.secrets().await.is_ok_and(|secrets| Some(secrets.stamp) != known)
    }

    /// Whether to change to the base snapshot that the records now name. Hosts that cannot use each other's keep their own.
    pub(super) async fn prefers(&self, recorded: &ObjectRef) -> Result<bool> {
        let Services { storage, host, .. } = &*self.services;
        // It is locked for as long as a fetch takes, and other functions' changes must not wait for that.
        match self.base.try_lock().as_deref() {
            _ if *recorded == self.record.base => return Ok(false),
            Ok(Base { object, .. }) if object == recorded => return Ok(false),
            Ok(Base { image: Image::Unpacked(_) | Image::Rebuilding, .. }) => {}
            _ => return Ok(true),
        }
        let (about, stamp) = (storage.about(recorded).await?, self.secrets().await?.stamp);
        Ok(about[SECRETS].as_str().unwrap_or_default() == stamp
            && About::check(&about, host, self.services.build()).is_ok())
    }

    async fn image(&self) -> std::result::Result<Option<Pinned>, StartError> {
        let mut base = self.base.lock().await;
        if matches!(base.image, Image::InStore) && base.fetch_from <= Instant::now() {
            let stamp = base.stamp.insert(self.secrets().await?.stamp).clone();
            let Services { storage, host, .. } = &*self.services;
            match storage.fetch_some(&self.record.base, |_| true).await {
                Ok((_, about)) if about[SECRETS].as_str().unwrap_or_default() != stamp => {
                    self.tell_owner("-", "a secret in `[secret_env]` has changed, so the base snapshot is taken again");
                    base.image = Image::Unusable;
                }
                Ok((image, about)) => {
                    let checked = About::check(&about, host, self.services.build());
                    base.image = checked
                        .map_or_else(|cause| self.give_up_on_base(&cause), |()| Image::Unpacked(Arc::new(image)));
                }
                // A store that is down says nothing against the snapshot.
                Err(error @ hearth_store::Error::Io(_)) => {
                    base.fetch_from = Instant::now() + REFETCH_EVERY;
                    self.note("-", &format!("sandboxes boot until the base snapshot can be fetched: {error}"));
                }
                Err(error) => base.image = self.give_up_on_base(&error.to_string()),
            }
        }
        Ok(if let Image::Unpacked(image) = &base.image { Some(image.clone()) } else { None })
    }

    fn give_up_on_base(&self, cause: &str) -> Image {
        self.note("-", &format!("the base snapshot cannot be used, so sandboxes boot until it is rebuilt: {cause}"));
        Image::Unusable
    }

    pub async fn start_as(self: &Arc<Self>, name: Name) -> std::result::Result<(Sandbox, Origin), StartError> {
        let (blueprint, host) = (self.blueprint().await?, &self.services.host);
        let mut suspect = None;
        if let Some(image) = self.image().await? {
            match host.restore(blueprint, image.clone(), name.clone()).await {
                Err(StartError::Host(cause)) => suspect = Some((image, cause)),
                outcome => return outcome.map(|sandbox| (sandbox, Origin::Restore)),
            }
        }
        // If the boot fails too, the fault is the host's and not the snapshot's.
        let sandbox = host.boot(&self.blueprint_to_boot().await?, name).await?;
        let mut base = self.base.lock().await;
        if let (Some((failed, cause)), Image::Unpacked(current)) = (suspect, &base.image)
            && Arc::ptr_eq(&failed, current)
        {
            base.image = self.give_up_on_base(&cause);
        }
        if matches!(base.image, Image::Unusable) && base.rebuild_from <= Instant::now() {
            (base.image, base.rebuild_from) = (Image::Rebuilding, Instant::now() + REBUILD_EVERY);
            self.services.detach(self.clone().rebuild(base.object.id.clone()));
        }
        Ok((sandbox, Origin::Boot))
    }

    async fn rebuild(self: Arc<Self>, old: String) {
        let Services { db, storage, host, .. } = &*self.services;
        let bake = async {
            let (image, secrets) = (storage.scratch_folder()?, self.secrets().await?);
            host.bake(&with_secrets(self.blueprint().await?, &secrets), &image).await?;
            let (old, build) = (&old, self.services.build());
            let publish = move |[base]: [Written; 1]| async move {
                db.replace_base(old, &base, build).await.map(|()| base.object)
            };
            let content = storage::Content::new("snapshot", &image, about(&self.services, &secrets));
            let object = match storage.add(&self.record.function.org, [content], publish).await {
                // Another host may have been first, or the store out of reach. The image serves this one all the same.
                Err(_) if self.services.cluster.is_some() => None,
                outcome => Some(outcome?),
            };
            storage.collect().await;
            Result::Ok((object, image))
        };
        let outcome = bake.await;
        let mut base = self.base.lock().await;
        match outcome {
            Ok((object, image)) => {
                object.into_iter().for_each(|object| base.object = object);
                base.image = Image::Unpacked(Arc::new(image));
                self.tell_owner("-", "the base snapshot has been rebuilt");
            }
            Err(_) if host.is_closing() => {}
            Err(error) => {
                base.image = Image::Unusable;
                self.note("-", &format!("the base snapshot could not be rebuilt: {error}"));
            }
        }
    }

    /// Tells both the operator and the function's owner.
    pub fn note(&self, sandbox: &str, news: &str) {
        let VersionRecord { function, number, .. } = &self.record;
        if self.journal.may_warn() {
            tracing::warn!(
                org = function.org,
                function = function.name,
                version = number,
                sandbox,
                news,
                "about a function"
            );
        }
        self.tell_owner(sandbox, news);
    }

    pub fn tell_owner(&self, sandbox: &str, news: &str) {
        self.journal.log.write(self.record.number, sandbox, Stream::Hearth, &[format!("{news}\n").as_bytes()]);
    }
}

#[async_trait]
impl Source for Version {
    fn rules(&self) -> Rules {
        self.record.settings.rules()
    }

    fn claim(&self) -> Claim {
        Claim { org: self.record.function.org.as_str().into(), memory: self.record.settings.limits.memory_bytes }
    }

    async fn start(self: Arc<Self>) -> std::result::Result<(Sandbox, Origin), StartError> {
        let (began, metrics) = (Instant::now(), &self.journal.metrics);
        let outcome = self.start_as(Name::fresh()).await;
        match &outcome {
            Ok((_, origin)) => {
                let origin = if *origin == Origin::Boot { "boot" } else { "restore" };
                metrics.start_seconds.with_label_values(&[origin]).observe(began.elapsed().as_secs_f64());
            }
            Err(_) if self.services.host.is_closing() => {}
            Err(error) => {
                metrics.sandbox_failures.with_label_values(&["start"]).inc();
                self.note("-", &format!("a sandbox did not start: {error}"));
            }
        }
        outcome
    }

    fn mourn(&self, sandbox: &str, end: &End) {
        let cause = match end {
            End::Exited(..) => "exit",
            End::TooManyProcesses => "processes",
            End::OutOfMemory { .. } => "memory",
            End::NotStarted(_) | End::Lost(_) | End::Retired => "lost",
        };
        self.journal.metrics.sandbox_failures.with_label_values(&[cause]).inc();
        self.note(sandbox, &end.to_string());
    }
}

/// Makes the layer that holds `/app`, from the folder that holds a version's archive.
pub(super) async fn unpack_code(storage: &Storage, files: &Path) -> Result<Scratch> {
    storage.make_layer(files, Content::Code { owner: SANDBOX_UID }, CODE_BOUNDS).await
}

pub(super) fn blueprint(
    function: &FunctionKey,
    settings: &Settings,
    layers: Vec<Pinned>,
    logs: Arc<dyn LogSink>,
    pass: Arc<Pass>,
) -> Blueprint {
    Blueprint {
        org: function.org.clone(),
        layers,
        toolkit: None,
        limits: settings.limits,
        program: settings.program(&function.name),
        protocol: match settings.protocol {
            Protocol::Http => hearth_pool::Protocol::Http { port: settings.port },
            Protocol::Stdio => hearth_pool::Protocol::Stdio,
            Protocol::Lambda => {
                hearth_pool::Protocol::Lambda { name: function.name.clone(), timeout: settings.timeout() }
            }
        },
        patience: settings.timeout().max(MIN_START_PATIENCE),
        warmup: settings.warmup.clone(),
        after_restore: settings.after_restore.clone(),
        logs,
        egress: Some(pass),
        keeps_alive: Arc::default(),
    }
}

pub(super) fn with_secrets(blueprint: &Blueprint, secrets: &SecretEnv) -> Blueprint {
    let mut blueprint = blueprint.clone();
    blueprint.program.env.extend(secrets.variables.clone());
    blueprint
}
