//! A pool of connections to SQLite or to PostgreSQL, on which the same queries run.
//!
//! The queries are written for sqlx's `Any` database. Its own pool is not used, because that takes only a URL, and no
//! URL can turn off the parameter `extra_float_digits`, which PgBouncer refuses.

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use sqlx::any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::pool::PoolConnection;
use sqlx::{Any, Either, Execute, Executor, PgPool, Postgres, SqlStr, Sqlite, SqlitePool};
use sqlx_core::any::AnyConnectionBackend;

use super::Result;

pub type Rows<'a> = BoxStream<'a, Result<Either<AnyQueryResult, AnyRow>>>;

/// A pool of connections to one database. Clones share the connections.
#[derive(Debug, Clone)]
pub enum Pool {
    Sqlite(SqlitePool),
    Postgres(PgPool),
}

impl Pool {
    /// Returns a pool with the same options, and no connections yet.
    pub fn empty_copy(&self) -> Self {
        fn copy<D: sqlx::Database>(pool: &sqlx::Pool<D>) -> sqlx::Pool<D> {
            pool.options().clone().connect_lazy_with((*pool.connect_options()).clone())
        }
        match self {
            Pool::Sqlite(pool) => Pool::Sqlite(copy(pool)),
            Pool::Postgres(pool) => Pool::Postgres(copy(pool)),
        }
    }

    async fn acquire(&self) -> Result<PooledConnection> {
        match self {
            Pool::Sqlite(pool) => pool.acquire().await.map(PooledConnection::Sqlite),
            Pool::Postgres(pool) => pool.acquire().await.map(PooledConnection::Postgres),
        }
    }

    /// Begins a transaction, with `statement` in place of a plain `BEGIN`.
    pub async fn begin_with(&self, statement: &'static str) -> Result<PooledTransaction> {
        match self {
            Pool::Sqlite(pool) => pool.begin_with(statement).await.map(PooledTransaction::Sqlite),
            Pool::Postgres(pool) => pool.begin_with(statement).await.map(PooledTransaction::Postgres),
        }
    }

    pub async fn close(&self) {
        match self {
            Pool::Sqlite(pool) => pool.close().await,
            Pool::Postgres(pool) => pool.close().await,
        }
    }
}

/// A query takes its own clone of the pool, so that it can outlive the pool's replacement.
impl<'p> Executor<'p> for Pool {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> Rows<'e> {
        Box::pin(sqlx_core::try_stream! {
            let mut connection = self.acquire().await?;
            let mut rows = connection.as_any().fetch_many(query);
            while let Some(row) = rows.try_next().await? {
                r#yield!(row);
            }
            Ok(())
        })
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> BoxFuture<'e, Result<Option<AnyRow>>> {
        Box::pin(async move { self.acquire().await?.as_any().fetch_optional(query).await })
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [AnyTypeInfo]) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'p: 'e,
    {
        Box::pin(async move { self.acquire().await?.as_any().prepare_with(sql, parameters).await })
    }
}

enum PooledConnection {
    Sqlite(PoolConnection<Sqlite>),
    Postgres(PoolConnection<Postgres>),
}

impl PooledConnection {
    fn as_any(&mut self) -> AsAny<'_> {
        match self {
            PooledConnection::Sqlite(connection) => AsAny(&mut **connection),
            PooledConnection::Postgres(connection) => AsAny(&mut **connection),
        }
    }
}

/// A transaction on one of a pool's connections. Dropping it rolls it back.
#[derive(Debug)]
pub enum PooledTransaction {
    Sqlite(sqlx::Transaction<'static, Sqlite>),
    Postgres(sqlx::Transaction<'static, Postgres>),
}

impl PooledTransaction {
    pub fn as_any(&mut self) -> AsAny<'_> {
        match self {
            PooledTransaction::Sqlite(transaction) => AsAny(&mut **transaction),
            PooledTransaction::Postgres(transaction) => AsAny(&mut **transaction),
        }
    }

    pub async fn commit(self) -> Result<()> {
        match self {
            PooledTransaction::Sqlite(transaction) => transaction.commit().await,
            PooledTransaction::Postgres(transaction) => transaction.commit().await,
        }
    }
}

/// Runs a query that is written for `Any` on a connection to either database.
#[derive(Debug)]
pub struct AsAny<'c>(pub &'c mut dyn AnyConnectionBackend);

impl<'c> Executor<'c> for AsAny<'c> {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, mut query: E) -> Rows<'e>
    where
        'c: 'e,
    {
        let arguments = query.take_arguments();
        let is_persistent = query.persistent();
        match arguments {
            Ok(arguments) => self.0.fetch_many(query.sql(), is_persistent, arguments),
            Err(error) => stream::iter([Err(sqlx::Error::Encode(error))]).boxed(),
        }
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, mut query: E) -> BoxFuture<'e, Result<Option<AnyRow>>>
    where
        'c: 'e,
    {
        let arguments = query.take_arguments();
        let is_persistent = query.persistent();
        match arguments {
            Ok(arguments) => self.0.fetch_optional(query.sql(), is_persistent, arguments),
            Err(error) => std::future::ready(Err(sqlx::Error::Encode(error))).boxed(),
        }
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [AnyTypeInfo]) -> BoxFuture<'e, Result<AnyStatement>>
    where
        'c: 'e,
    {
        self.0.prepare_with(sql, parameters)
    }
}
