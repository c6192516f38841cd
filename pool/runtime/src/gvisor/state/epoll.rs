//! Works around two bugs in how gVisor saves epoll state.
//!
//! An epoll *instance* has a map of *interests*, one for each file that it watches, and a queue of the interests that
//! are ready. Each interest also has a flag that says whether it is in that queue. A restore queues every interest
//! whose flag is not set.
//!
//! - Before April 2026, a deleted interest is saved too if a live interest has a stale link to it. After a restore, the
//!   program gets an event with a pointer that it has freed, which crashes a Jupyter kernel. The repair sets the flag
//!   of each deleted interest, so that it is never queued.
//! - Before September 2026, an event during the save can leave a flag and the queue in disagreement, and that file then
//!   never reports an event again. The repair empties each queue and clears the flag of each live interest, so that the
//!   restore rebuilds both.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::wire::{EncodedValue, Object, ObjectId, Reader, TRUE, ZERO_VALUE};

const INSTANCE_TYPE: &[u8] = b"pkg/sentry/vfs.EpollInstance";
const INTEREST_TYPE: &[u8] = b"pkg/sentry/vfs.epollInterest";
/// The field that is the queue in an instance, and the flag in an interest.
const READY_FIELD: &[u8] = b"ready";
/// The field of an instance that points to its map of interests.
const INTERESTS_FIELD: &[u8] = b"interest";

/// A replacement for some of the encoded bytes.
struct Edit {
    span: Range<usize>,
    replacement: &'static [u8],
}

struct EpollInstance {
    /// The id of the map of interests. A closed instance has none.
    interest_map: Option<ObjectId>,
    ready_queue: Range<usize>,
}

struct EpollInterest {
    id: ObjectId,
    ready_flag: Range<usize>,
}

/// The objects of one graph that the repair needs.
#[derive(Default)]
struct EpollObjects {
    instances: Vec<EpollInstance>,
    interests: Vec<EpollInterest>,
    /// The objects that each map points to, by the map's id.
    maps: HashMap<ObjectId, Vec<ObjectId>>,
}

/// Returns a repaired copy of a series of graphs, or `None` if they are empty or cannot be parsed.
pub fn repair(graphs: &[u8]) -> Option<Vec<u8>> {
    if graphs.is_empty() {
        return None;
    }

    let mut reader = Reader::new(graphs);
    let mut edits = Vec::new();
    while let Some(object_count) = reader.begin_graph() {
        let objects = read_epoll_objects(&mut reader, object_count)?;
        edits.extend(plan_edits(objects)?);
    }
    Some(apply_edits(graphs, edits))
}

fn read_epoll_objects(reader: &mut Reader, object_count: u64) -> Option<EpollObjects> {
    let mut objects = EpollObjects::default();
    for _ in 0..object_count {
        let (id, object) = reader.next_object(&[INSTANCE_TYPE, INTEREST_TYPE])?;
        match object {
            Object::Map(map) => {
                objects.maps.insert(id, map.targets);
            }
            Object::Struct { type_name, fields } => objects.add_struct(id, type_name, fields)?,
            Object::Other => {}
        }
    }
    Some(objects)
}

impl EpollObjects {
    /// Adds an instance or an interest. Returns `None` for an instance that lacks the field for its interests.
    fn add_struct(&mut self, id: ObjectId, type_name: &[u8], mut fields: HashMap<&[u8], EncodedValue>) -> Option<()> {
        // A runsc that does not save this field has neither bug.
        let Some(ready) = fields.remove(READY_FIELD) else { return Some(()) };

        if type_name == INSTANCE_TYPE {
            let interest_map = fields.get(INTERESTS_FIELD)?.targets.first().copied();
            self.instances.push(EpollInstance { interest_map, ready_queue: ready.span });
        } else {
            self.interests.push(EpollInterest { id, ready_flag: ready.span });
        }
        Some(())
    }
}

/// Returns the edits for one graph, or `None` if an instance points to a map that the graph lacks.
fn plan_edits(mut objects: EpollObjects) -> Option<Vec<Edit>> {
    let mut edits = Vec::new();
    let mut live_interests = HashSet::new();
    for instance in objects.instances {
        // A closed instance keeps its queue, because a restore refuses objects that nothing points to.
        let Some(interest_map) = instance.interest_map else { continue };
        live_interests.extend(objects.maps.remove(&interest_map)?);
        edits.push(Edit { span: instance.ready_queue, replacement: ZERO_VALUE });
    }

    for interest in objects.interests {
        let replacement = if live_interests.contains(&interest.id) { ZERO_VALUE } else { TRUE };
        edits.push(Edit { span: interest.ready_flag, replacement });
    }
    Some(edits)
}

/// Returns a copy of `original` with the edits made. The edits must not overlap.
fn apply_edits(original: &[u8], mut edits: Vec<Edit>) -> Vec<u8> {
    edits.sort_by_key(|edit| edit.span.start);
    let mut edited = Vec::with_capacity(original.len() + edits.len());
    let mut copied_up_to = 0;
    for Edit { span, replacement } in edits {
        edited.extend_from_slice(&original[copied_up_to..span.start]);
        edited.extend_from_slice(replacement);
        copied_up_to = span.end;
    }
    edited.extend_from_slice(&original[copied_up_to..]);
    edited
}
