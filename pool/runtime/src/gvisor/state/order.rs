//! Reorders a graph's objects, so that a runsc from before June 2025 restores many files quickly.
//!
//! Such a runsc lists the objects as it meets pointers to them. It then finishes them from the end of that list, and
//! goes back to the end after each one. Some objects must wait for others: a directory entry for its parent, and an
//! inode's map of watches for those watches. If what they wait for is far ahead of them in the list, then each object in
//! between costs a walk over all that wait. That takes 6 s for 20,000 watched files.
//!
//! In the new order, the entries of files come right after their folders, and each watch comes after its inode.

use std::collections::{HashMap, VecDeque};

use super::wire::{EncodedObject, ObjectId, Reader};

/// The entry of a file. A folder's entry is part of a larger object.
const ENTRY_TYPE: &[u8] = b"pkg/sentry/fsimpl/tmpfs.dentry";
/// An inotify instance, which points to all of its watches.
const INOTIFY_TYPE: &[u8] = b"pkg/sentry/vfs.Inotify";
/// A larger graph is left as it is, because each object takes about 200 bytes of the server's memory here.
const MAX_OBJECTS: u64 = 4 << 20;

/// Returns a reordered copy of a series of graphs, or `None` if they cannot be parsed.
pub fn reorder(graphs: &[u8]) -> Option<Vec<u8>> {
    let mut reordered = Vec::with_capacity(graphs.len());
    let mut reader = Reader::new(graphs);
    while let Some(object_count) = reader.begin_graph().filter(|&count| count <= MAX_OBJECTS) {
        // The copy is as long as what it was made from.
        let header = reordered.len()..reader.position();
        reordered.extend_from_slice(&graphs[header]);
        let objects: Vec<_> = (0..object_count).map(|_| reader.next_whole_object()).collect::<Option<_>>()?;

        // A type is known by its position among the definitions, and must be defined before its first use.
        for object in &objects {
            reordered.extend_from_slice(object.type_definitions);
        }
        for object in in_decoding_order(objects) {
            reordered.extend_from_slice(object.bytes);
        }
    }
    reordered.extend_from_slice(&graphs[reordered.len()..]);
    Some(reordered)
}

/// Sorts the objects breadth first from the first one. An entry comes only when no other object is waiting, and an inotify
/// instance only when no entry is waiting either.
fn in_decoding_order(objects: Vec<EncodedObject<'_>>) -> Vec<EncodedObject<'_>> {
    let mut unvisited: HashMap<ObjectId, usize> = objects.iter().map(|object| object.id).zip(0..).collect();
    let mut others = VecDeque::from_iter(objects.first().and_then(|root| unvisited.remove(&root.id)));
    let mut entries = VecDeque::new();
    let mut inotify_instances = VecDeque::new();
    let mut ranks = vec![usize::MAX; objects.len()];

    for rank in 0.. {
        let next = others.pop_front().or_else(|| entries.pop_front()).or_else(|| inotify_instances.pop_front());
        let Some(index) = next else { break };
        ranks[index] = rank;
        for target in objects[index].targets.iter().filter_map(|id| unvisited.remove(id)) {
            match objects[target].type_name {
                Some(ENTRY_TYPE) => entries.push_back(target),
                Some(INOTIFY_TYPE) => inotify_instances.push_back(target),
                _ => others.push_back(target),
            }
        }
    }

    let mut ranked: Vec<_> = ranks.into_iter().zip(objects).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, object)| object).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The header of a graph of five objects.
    const HEADER: &[u8] = &[0x85, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 1];
    /// The definition of type 1, which has no fields.
    const DEFINITION: &[u8] = b"\x11\x16pkg/sentry/vfs.Inotify\x00";
    /// Object 1 is an array that points to objects 2 and 3.
    const ROOT: &[u8] = &[2, 1, 9, 2, 6, 2, 0, 3, 0];
    /// Object 2 is of type 1, and points to object 4.
    const INOTIFY: &[u8] = &[2, 2, 11, 1, 6, 4, 0];
    /// Object 3 points to object 5.
    const FOLDER: &[u8] = &[2, 3, 6, 5, 0];
    const WATCH: &[u8] = &[2, 4, 5];
    const ENTRY: &[u8] = &[2, 5, 5];

    #[test]
    fn watches_come_after_the_entries() {
        let saved = [HEADER, ROOT, DEFINITION, INOTIFY, FOLDER, WATCH, ENTRY].concat();
        let expected = [HEADER, DEFINITION, ROOT, FOLDER, ENTRY, INOTIFY, WATCH].concat();
        assert_eq!(reorder(&saved), Some(expected));
    }

    #[test]
    fn objects_that_nothing_points_to_are_kept() {
        let saved = [HEADER, ENTRY, ROOT, INOTIFY, FOLDER, WATCH].concat();
        assert_eq!(reorder(&saved), Some(saved));
    }
}
