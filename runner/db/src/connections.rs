//! A pool of connections, with two things that sqlx's lacks.
//!
//! - All belong to the main runtime. One that an actix worker had opened would die with that worker, just as a server
//!   that stops is saving its sandboxes.
//! - They can be given up at once. Over a network that drops packets, a query would wait for ever.

use std::future::poll_fn;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use futures_util::stream::{
    BoxStream, {self},
};
use futures_util::{FutureExt, StreamExt};
use parking_lot::RwLock;
use sqlx::any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::{Any, AnyPool, Either, Execute, Executor, SqlStr};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::Result;

type Rows<'a> = BoxStream<'a, Result<Either<AnyQueryResult, AnyRow>>>;

#[derive(Debug, Clone)]
struct Tether {
    home: Handle,
    severed: CancellationToken,
}

fn cut_off() -> sqlx::Error {
    io::Error::other("this host cannot reach it").into()
}

impl Tether {
    fn hold<'a, T: 'a>(self, mut work: BoxFuture<'a, Result<T>>) -> BoxFuture<'a, Result<T>> {
        let work = poll_fn(move |cx| {
            let _inside = self.home.enter();
            work.poll_unpin(cx)
        });
        self.severed.run_until_cancelled_owned(work).map(|outcome| outcome.unwrap_or_else(|| Err(cut_off()))).boxed()
    }

    fn hold_rows(self, mut rows: Rows<'_>) -> Rows<'_> {
        let mut severed = self.severed.cancelled_owned().boxed();
        Box::pin(stream::poll_fn(move |cx| {
            let _inside = self.home.enter();
            match severed.poll_unpin(cx).is_ready() {
                true => Some(Err(cut_off())).into(),
                false => rows.poll_next_unpin(cx),
            }
        }))
    }
}

#[derive(Debug, Clone)]
pub struct Connections(Arc<RwLock<(AnyPool, Tether)>>);

impl Connections {
    /// Call it on the main runtime.
    pub fn new(pool: AnyPool) -> Self {
        Self(Arc::new(RwLock::new((pool, Tether { home: Handle::current(), severed: CancellationToken::new() }))))
    }

    fn current(&self) -> (AnyPool, Tether) {
        self.0.read().clone()
    }

    /// All that is under way fails, and so does all that follows until `mend`.
    pub fn sever(&self) {
        self.current().1.severed.cancel();
    }

    /// The old pool may be full of connections that will never answer.
    pub fn mend(&self) {
        let (pool, tether) = &mut *self.0.write();
        if tether.severed.is_cancelled() {
            *pool = pool.options().clone().connect_lazy_with((*pool.connect_options()).clone());
            tether.severed = CancellationToken::new();
        }
    }

    pub async fn begin_with(&self, statement: &'static str) -> Result<Transaction> {
        let (pool, tether) = self.current();
        let inner = tether.clone().hold(pool.begin_with(statement).boxed()).await?;
        Ok(Transaction(Held { inner, tether }))
    }

    pub async fn close(&self) {
        let (pool, tether) = self.current();
        tether.severed.run_until_cancelled(pool.close()).await;
    }
}

impl<'p> Executor<'p> for &'_ Connections {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> Rows<'e> {
        let (pool, tether) = self.current();
        tether.hold_rows(pool.fetch_many(query))
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> BoxFuture<'e, Result<Option<AnyRow>>> {
        let (pool, tether) = self.current();
        tether.hold(pool.fetch_optional(query))
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [AnyTypeInfo]) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'p: 'e,
    {
        let (pool, tether) = self.current();
        tether.hold(pool.prepare_with(sql, parameters))
    }
}

/// Used as sqlx's is: `&mut *transaction` runs a query.
pub struct Transaction(Held);

#[derive(Debug)]
pub struct Held {
    inner: sqlx::Transaction<'static, Any>,
    tether: Tether,
}

impl Transaction {
    pub async fn commit(self) -> Result<()> {
        self.0.tether.hold(self.0.inner.commit().boxed()).await
    }
}

impl Deref for Transaction {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.0
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Held {
        &mut self.0
    }
}

impl<'c> Executor<'c> for &'c mut Held {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> Rows<'e>
    where
        'c: 'e,
    {
        self.tether.clone().hold_rows(self.inner.fetch_many(query))
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> BoxFuture<'e, Result<Option<AnyRow>>>
    where
        'c: 'e,
    {
        self.tether.clone().hold(self.inner.fetch_optional(query))
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [AnyTypeInfo]) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'c: 'e,
    {
        self.tether.clone().hold(self.inner.prepare_with(sql, parameters))
    }
}
