//! A pool of connections that all belong to the main runtime. One that an actix worker had opened would die with that
//! worker, just as a server that stops is saving its sandboxes.

use std::future::poll_fn;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use sqlx::any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::{Any, AnyPool, Either, Execute, Executor, SqlStr};
use tokio::runtime::Handle;

use super::{Result, Transaction};

#[derive(Debug, Clone)]
pub struct Connections {
    pool: AnyPool,
    home: Handle,
}

impl Connections {
    /// Call it on the main runtime.
    pub fn new(pool: AnyPool) -> Self {
        Self { pool, home: Handle::current() }
    }

    fn at_home<'a, T: 'a>(&self, mut work: BoxFuture<'a, T>) -> BoxFuture<'a, T> {
        let home = self.home.clone();
        Box::pin(poll_fn(move |cx| {
            let _inside = home.enter();
            work.poll_unpin(cx)
        }))
    }

    pub async fn begin_with(&self, statement: &'static str) -> Result<Transaction> {
        self.at_home(self.pool.begin_with(statement).boxed()).await
    }

    pub async fn close(&self) {
        self.pool.close().await;
    }
}

impl<'p> Executor<'p> for &'_ Connections {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(
        self,
        query: E,
    ) -> BoxStream<'e, Result<Either<AnyQueryResult, AnyRow>>> {
        let (home, mut rows) = (self.home.clone(), self.pool.fetch_many(query));
        Box::pin(stream::poll_fn(move |cx| {
            let _inside = home.enter();
            rows.poll_next_unpin(cx)
        }))
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> BoxFuture<'e, Result<Option<AnyRow>>> {
        self.at_home(self.pool.fetch_optional(query))
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [AnyTypeInfo]) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'p: 'e,
    {
        self.at_home(self.pool.prepare_with(sql, parameters))
    }
}
