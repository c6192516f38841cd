//! Checks that a session keeps every row that it has answered for, in a SQLite database in its working folder.

use std::collections::BTreeSet;

use serde_json::Value;

/// With each such number of rows, one write is so large that it must be committed as a snapshot.
const LARGE_WRITE_EVERY: u64 = 25;
const LARGE_WRITE_BYTES: u64 = 3 << 20;

/// What a client knows of its session's rows.
#[derive(Default)]
pub struct Ledger {
    last_row: u64,
    answered: BTreeSet<u64>,
    /// The rows that were answered for, and that a later answer lacked.
    pub lost: BTreeSet<u64>,
}

impl Ledger {
    /// Returns a Python expression that adds a new row. Its value says whether the database is sound, and lists all rows.
    pub fn next_write(&mut self) -> String {
        self.last_row += 1;
        let row = self.last_row;
        let padding = if row.is_multiple_of(LARGE_WRITE_EVERY) { LARGE_WRITE_BYTES } else { 100 };
        let journal = if (row / 10).is_multiple_of(2) { "delete" } else { "wal" };
        let script = format!(
            "PRAGMA journal_mode = {journal}; BEGIN; CREATE TABLE IF NOT EXISTS rows (number PRIMARY KEY); \
             CREATE TABLE IF NOT EXISTS padding (bytes); INSERT OR IGNORE INTO rows VALUES ({row}); \
             DELETE FROM padding; INSERT INTO padding VALUES (randomblob({padding})); COMMIT"
        );
        let report = "[*db.execute('PRAGMA integrity_check').fetchone(), \
            [number for number, in db.execute('SELECT * FROM rows')], db.close()]";
        format!("(lambda db: db.executescript('{script}') and {report})(__import__('sqlite3').connect('ledger'))")
    }

    /// Takes the value of the last [`Self::next_write`], which the session has answered with.
    pub fn on_answer(&mut self, value: &Value) {
        assert_eq!(value[0], "ok", "the database is damaged");
        let rows: BTreeSet<u64> = serde_json::from_value(value[1].clone()).unwrap();
        self.answered.insert(self.last_row);
        self.lost.extend(self.answered.difference(&rows));
    }

    pub fn answered_rows(&self) -> usize {
        self.answered.len()
    }
}
