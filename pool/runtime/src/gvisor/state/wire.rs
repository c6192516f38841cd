//! Walks gVisor's encoding of an object graph. A sandbox's kernel wrote it, so it is not trusted.

use std::ops::Range;

const GRAPH_FLAG: u64 = 1 << 63;
const MAX_DEPTH: u32 = 64;

const BOOL: u64 = 0;
const FLOAT64: u64 = 4;
const NIL: u64 = 5;
const REFERENCE: u64 = 6;
const STRING: u64 = 7;
const SLICE: u64 = 8;
const ARRAY: u64 = 9;
const MAP: u64 = 10;
const STRUCT: u64 = 11;
const NO_FIELDS: u64 = 12;
const FIELDS: u64 = 13;
const INTERFACE: u64 = 14;
const COMPLEX64: u64 = 15;
const COMPLEX128: u64 = 16;
const TYPE: u64 = 17;

/// Of any type.
pub const ZERO: &[u8] = &[NIL as u8];
pub const TRUE: &[u8] = &[BOOL as u8, 1];

pub fn begins_with_graph(bytes: &[u8]) -> bool {
    Reader::new(bytes).graph().is_some() && bytes.get(7..10) == Some(&[0x80, 0x80, 1])
}

/// A value's place, and the ids of the objects that it points to.
#[derive(Default)]
pub struct Value {
    pub place: Range<usize>,
    pub targets: Vec<u64>,
}

pub enum Object<'a> {
    /// The name of its type, and its fields.
    Struct(&'a [u8], Vec<(&'a [u8], Value)>),
    Map(Value),
    Other,
}

pub struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
    /// The names of each type and of its fields.
    types: Vec<(&'a [u8], Vec<&'a [u8]>)>,
    targets: Vec<u64>,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0, types: Vec::new(), targets: Vec::new() }
    }

    /// Enters the next graph, if one follows, and gives the count of its objects.
    pub fn graph(&mut self) -> Option<u64> {
        self.types.clear();
        self.number()?.checked_sub(GRAPH_FLAG)
    }

    /// The next object and its id. A struct is taken apart only if its type's name is `wanted`.
    pub fn object(&mut self, wanted: &[&[u8]]) -> Option<(u64, Object<'a>)> {
        while self.number()? == TYPE {
            let name = self.string()?;
            let fields = (0..self.number()?).map(|_| self.string()).collect::<Option<_>>()?;
            self.types.push((name, fields));
        }
        let id = self.number()?;
        let start = self.at;
        let kind = self.number()?;
        if kind == STRUCT
            && let Some((name, names)) =
                usize::try_from(self.number()?).ok().and_then(|number| self.types.get(number.checked_sub(1)?))
            && wanted.contains(name)
        {
            let name = *name;
            let names = names.clone();
            (self.number()? == FIELDS && self.number()? == names.len() as u64).then_some(())?;
            let fields = names.into_iter().map(|name| Some((name, self.value()?))).collect::<Option<_>>()?;
            return Some((id, Object::Struct(name, fields)));
        }
        self.at = start;
        let value = self.value()?;
        Some((id, if kind == MAP { Object::Map(value) } else { Object::Other }))
    }

    fn value(&mut self) -> Option<Value> {
        let start = self.at;
        self.skip(0)?;
        Some(Value { place: start..self.at, targets: std::mem::take(&mut self.targets) })
    }

    fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        let mut shift = 0;
        while shift < 64 {
            let byte = *self.bytes.get(self.at)?;
            self.at += 1;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
            shift += 7;
        }
        None
    }

    fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        let taken = self.bytes[self.at..].get(..usize::try_from(length).ok()?)?;
        self.at += taken.len();
        Some(taken)
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?;
        self.take(length)
    }

    /// Returns the kind of what it has passed.
    fn skip(&mut self, depth: u32) -> Option<u64> {
        let kind = self.number()?;
        self.skip_content(kind, depth).map(|()| kind)
    }

    fn skip_content(&mut self, kind: u64, depth: u32) -> Option<()> {
        let depth = Some(depth + 1).filter(|&depth| depth < MAX_DEPTH)?;
        match kind {
            NIL | NO_FIELDS => Some(()),
            BOOL..=FLOAT64 => self.number().map(drop),
            COMPLEX64 | COMPLEX128 => self.number().and_then(|_| self.number()).map(drop),
            STRING => self.string().map(drop),
            REFERENCE => self.skip_reference(depth),
            SLICE => self.skip_content(COMPLEX64, depth).and_then(|()| self.skip_reference(depth)),
            STRUCT => self.number().and_then(|_| self.skip(depth)).map(drop),
            INTERFACE => self.skip_type(depth).and_then(|()| self.skip(depth)).map(drop),
            FIELDS => (0..self.number()?).try_for_each(|_| self.skip(depth).map(drop)),
            // Only the first entry tells its kinds.
            ARRAY | MAP => {
                let Some(others) = self.number()?.checked_sub(1) else { return Some(()) };
                let first = self.skip(depth)?;
                let second = if kind == MAP { self.skip(depth)? } else { NIL };
                let have_no_bytes = [first, second].iter().all(|kind| matches!(*kind, NIL | NO_FIELDS));
                (0..if have_no_bytes { 0 } else { others })
                    .try_for_each(|_| self.skip_content(first, depth).and_then(|()| self.skip_content(second, depth)))
            }
            _ => None,
        }
    }

    /// An object's id, then the indexes and field names that lead into it, and its type if there are any.
    fn skip_reference(&mut self, depth: u32) -> Option<()> {
        let target = self.number()?;
        let steps = self.number()?;
        for _ in 0..steps {
            let step = self.number()?;
            // A negative number is a name's length.
            if step & 1 == 1 {
                self.take((step >> 1) + 1)?;
            }
        }
        match (target, steps) {
            (0, 0) => {}
            (_, 0) => self.targets.push(target),
            _ => self.skip_type(depth)?,
        }
        Some(())
    }

    fn skip_type(&mut self, depth: u32) -> Option<()> {
        // Named, pointer, array, slice, map and none: how many numbers follow, and how many types.
        let (numbers, types) = *[(1, 0), (0, 1), (1, 1), (0, 1), (0, 2), (0, 0)].get(self.number()? as usize)?;
        (0..numbers).try_for_each(|_| self.number().map(drop))?;
        (0..types).try_for_each(|_| (depth < MAX_DEPTH).then(|| self.skip_type(depth + 1))?)
    }
}
