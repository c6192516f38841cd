//! Wraps the connection pool to add two guarantees.
//!
//! Every connection belongs to the main runtime. A connection that an actix worker had opened would die with that
//! worker, just when a stopping server needs it to save its sandboxes.
//!
//! All queries can be cancelled at once. Over a network that drops packets, a query would otherwise wait for ever.

use std::future::poll_fn;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Poll;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::RwLock;
use sqlx::any::{AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::{Any, Execute, Executor, SqlStr};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::Result;
use super::pool::{Pool, PooledTransaction, Rows};

/// The runtime that queries are polled in, and the token that cancels them.
#[derive(Debug, Clone)]
struct QueryScope {
    runtime: Handle,
    disconnected: CancellationToken,
}

fn disconnected_error() -> sqlx::Error {
    io::Error::other("this host cannot reach it").into()
}

impl QueryScope {
    /// Polls `work` inside the main runtime's context, until it finishes or the pool is disconnected.
    fn run<'a, T: 'a>(self, mut work: BoxFuture<'a, Result<T>>) -> BoxFuture<'a, Result<T>> {
        let work = poll_fn(move |cx| {
            let _entered = self.runtime.enter();
            work.poll_unpin(cx)
        });
        self.disconnected
            .run_until_cancelled_owned(work)
            .map(|outcome| outcome.unwrap_or_else(|| Err(disconnected_error())))
            .boxed()
    }

    /// Does the same as [`Self::run`] for a stream of rows.
    fn run_rows(self, mut rows: Rows<'_>) -> Rows<'_> {
        let mut disconnected = self.disconnected.cancelled_owned().boxed();
        Box::pin(stream::poll_fn(move |cx| {
            let _entered = self.runtime.enter();
            if disconnected.poll_unpin(cx).is_ready() {
                Poll::Ready(Some(Err(disconnected_error())))
            } else {
                rows.poll_next_unpin(cx)
            }
        }))
    }
}

/// A connection pool that sqlx's queries can run on. Clones share the pool.
#[derive(Debug, Clone)]
pub struct Connections {
    current: Arc<RwLock<(Pool, QueryScope)>>,
    /// Notified after the commit of a transaction that has added a callback.
    pub new_callbacks: Arc<Notify>,
}

impl Connections {
    /// Wraps a pool. Call this on the main runtime.
    pub fn new(pool: Pool) -> Self {
        let scope = QueryScope { runtime: Handle::current(), disconnected: CancellationToken::new() };
        Self { current: Arc::new(RwLock::new((pool, scope))), new_callbacks: Arc::default() }
    }

    fn current(&self) -> (Pool, QueryScope) {
        self.current.read().clone()
    }

    /// Fails the running queries, and all later queries until [`Self::reconnect`].
    pub fn disconnect(&self) {
        let (_, scope) = self.current();
        scope.disconnected.cancel();
    }

    /// Replaces the pool if it was disconnected, since the old pool may be full of connections that will never answer.
    pub fn reconnect(&self) {
        let (pool, scope) = &mut *self.current.write();
        if scope.disconnected.is_cancelled() {
            *pool = pool.empty_copy();
            scope.disconnected = CancellationToken::new();
        }
    }

    /// Begins a transaction, with `statement` in place of a plain `BEGIN`.
    pub async fn begin_with(&self, statement: &'static str) -> Result<Transaction> {
        let (pool, scope) = self.current();
        let inner = scope.clone().run(pool.begin_with(statement).boxed()).await?;
        let open = OpenTransaction { inner, scope };
        Ok(Transaction { open, has_new_callbacks: false, new_callbacks: self.new_callbacks.clone() })
    }

    /// Closes the pool. A disconnected pool is not waited for, because its connections may never answer.
    pub async fn close(&self) {
        let (pool, scope) = self.current();
        scope.disconnected.run_until_cancelled(pool.close()).await;
    }
}

impl<'p> Executor<'p> for &'_ Connections {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> Rows<'e> {
        let (pool, scope) = self.current();
        scope.run_rows(pool.fetch_many(query))
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> BoxFuture<'e, Result<Option<AnyRow>>> {
        let (pool, scope) = self.current();
        scope.run(pool.fetch_optional(query))
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [AnyTypeInfo]) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'p: 'e,
    {
        let (pool, scope) = self.current();
        scope.run(pool.prepare_with(sql, parameters))
    }
}

/// A database transaction. As with sqlx's own, pass `&mut *transaction` to a query to run it.
pub struct Transaction {
    open: OpenTransaction,
    /// Whether the commit is to notify `new_callbacks`.
    pub has_new_callbacks: bool,
    new_callbacks: Arc<Notify>,
}

/// The executor that a [`Transaction`] dereferences to.
#[derive(Debug)]
pub struct OpenTransaction {
    inner: PooledTransaction,
    scope: QueryScope,
}

impl Transaction {
    pub async fn commit(self) -> Result<()> {
        self.open.scope.run(self.open.inner.commit().boxed()).await?;
        if self.has_new_callbacks {
            self.new_callbacks.notify_one();
        }
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = OpenTransaction;

    fn deref(&self) -> &OpenTransaction {
        &self.open
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut OpenTransaction {
        &mut self.open
    }
}

impl<'c> Executor<'c> for &'c mut OpenTransaction {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> Rows<'e>
    where
        'c: 'e,
    {
        self.scope.clone().run_rows(self.inner.as_any().fetch_many(query))
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> BoxFuture<'e, Result<Option<AnyRow>>>
    where
        'c: 'e,
    {
        self.scope.clone().run(self.inner.as_any().fetch_optional(query))
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [AnyTypeInfo]) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'c: 'e,
    {
        self.scope.clone().run(self.inner.as_any().prepare_with(sql, parameters))
    }
}
