//! Makes up for two faults in how gVisor saves epoll. A restore queues every interest that is not marked as queued.
//!
//! - Before April 2026, a deleted interest is saved if a live one has a stale link to it. The program then gets an event
//!   with a pointer that it has freed: a Jupyter kernel dies of that. Marked as queued, it is never heard of again.
//! - Before September 2026, an event during the save can leave the mark and the queue at odds, and that file is silent
//!   for good. With all queues empty and no live interest marked, the restore makes both anew.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::wire::{Object, Reader, TRUE, Value, ZERO};

const INSTANCE: &[u8] = b"pkg/sentry/vfs.EpollInstance";
const INTEREST: &[u8] = b"pkg/sentry/vfs.epollInterest";

pub fn mend(graphs: &[u8]) -> Option<Vec<u8>> {
    let mut reader = Reader::new(graphs);
    let mut edits = Vec::new();
    while let Some(objects) = reader.graph() {
        edits.extend(edits_of_graph(&mut reader, objects)?);
    }
    edits.sort_by_key(|(place, _)| place.start);
    let mut mended = Vec::with_capacity(graphs.len() + edits.len());
    let mut done = 0;
    for (place, bytes) in edits {
        mended.extend_from_slice(&graphs[done..place.start]);
        mended.extend_from_slice(bytes);
        done = place.end;
    }
    mended.extend_from_slice(&graphs[done..]);
    (!mended.is_empty()).then_some(mended)
}

fn edits_of_graph(reader: &mut Reader, objects: u64) -> Option<Vec<(Range<usize>, &'static [u8])>> {
    let mut instances = Vec::new();
    let mut interests = Vec::new();
    let mut maps = HashMap::new();
    for _ in 0..objects {
        match reader.object(&[INSTANCE, INTEREST])? {
            (id, Object::Map(map)) => drop(maps.insert(id, map.targets)),
            (id, Object::Struct(name, fields)) => {
                let mut fields: HashMap<_, _> = fields.into_iter().collect();
                // A runsc that no longer saves `ready` has neither fault.
                let Some(ready) = fields.remove(&b"ready"[..]) else { continue };
                match name {
                    INSTANCE => instances.push((fields.remove(&b"interest"[..])?, ready)),
                    _ => interests.push((id, ready)),
                }
            }
            (_, Object::Other) => {}
        }
    }
    let mut edits = Vec::new();
    let mut live = HashSet::new();
    for (Value { targets: map, .. }, queue) in instances {
        // A closed instance has no map. Its queue stays, as a restore refuses objects to which nothing leads.
        let Some(map) = map.first() else { continue };
        live.extend(maps.remove(map)?);
        edits.push((queue.place, ZERO));
    }
    edits.extend(interests.into_iter().map(|(id, mark)| (mark.place, if live.contains(&id) { ZERO } else { TRUE })));
    Some(edits)
}
