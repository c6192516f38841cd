//! Walks gVisor's encoding of an object graph, far enough to find the bytes of chosen fields.
//!
//! A graph is a header with the number of its objects, followed by type definitions and objects. Every value begins
//! with a tag that gives its kind, and all numbers are varints.
//!
//! A sandbox's kernel wrote the bytes, so they are not trusted. Every method returns `None` for malformed input.

use std::collections::HashMap;
use std::ops::Range;

/// The bit that marks a header as the start of a graph.
const GRAPH_FLAG: u64 = 1 << 63;
/// The deepest nesting that is followed, so that no input can exhaust the stack.
const MAX_DEPTH: u32 = 64;

/// The tags with which values begin.
mod tag {
    /// The tags from `BOOL` to `FLOAT64` are those of the values that are a single number.
    pub const BOOL: u64 = 0;
    pub const FLOAT64: u64 = 4;
    pub const NIL: u64 = 5;
    pub const REFERENCE: u64 = 6;
    pub const STRING: u64 = 7;
    pub const SLICE: u64 = 8;
    pub const ARRAY: u64 = 9;
    pub const MAP: u64 = 10;
    pub const STRUCT: u64 = 11;
    pub const NO_FIELDS: u64 = 12;
    pub const FIELDS: u64 = 13;
    pub const INTERFACE: u64 = 14;
    pub const COMPLEX64: u64 = 15;
    pub const COMPLEX128: u64 = 16;
    pub const TYPE_DEFINITION: u64 = 17;
}

/// The tags with which descriptions of types begin.
mod type_tag {
    pub const NAMED: u64 = 0;
    pub const POINTER: u64 = 1;
    pub const ARRAY: u64 = 2;
    pub const SLICE: u64 = 3;
    pub const MAP: u64 = 4;
    pub const NIL: u64 = 5;
}

/// The encoding of the zero value of any type, such as `false` or an empty list.
pub const ZERO_VALUE: &[u8] = &[tag::NIL as u8];
pub const TRUE: &[u8] = &[tag::BOOL as u8, 1];

pub type ObjectId = u64;

/// Returns whether `bytes` begin with a graph's header, and not with a digest or a chunk's length.
pub fn begins_with_graph(bytes: &[u8]) -> bool {
    // The header is a ten-byte varint. For any real number of objects, its last three bytes hold only `GRAPH_FLAG`.
    Reader::new(bytes).begin_graph().is_some() && bytes.get(7..10) == Some(&[0x80, 0x80, 1])
}

/// A value that the reader has passed over.
pub struct EncodedValue {
    /// The position of the value's bytes in the input.
    pub span: Range<usize>,
    /// The objects that the value points to, or into.
    pub targets: Vec<ObjectId>,
}

/// One object of a graph.
pub enum Object<'a> {
    /// A struct of a type that the caller asked for, with its fields by name.
    Struct {
        type_name: &'a [u8],
        fields: HashMap<&'a [u8], EncodedValue>,
    },
    Map(EncodedValue),
    Other,
}

/// One object of a graph, as it is encoded.
pub struct EncodedObject<'a> {
    pub id: ObjectId,
    /// This is `None` unless the object is a struct.
    pub type_name: Option<&'a [u8]>,
    /// The definitions that came between the object before and this one.
    pub type_definitions: &'a [u8],
    /// The object's id and value.
    pub bytes: &'a [u8],
    pub targets: Vec<ObjectId>,
}

#[derive(Clone)]
struct TypeDefinition<'a> {
    name: &'a [u8],
    field_names: Vec<&'a [u8]>,
}

/// A cursor over a series of graphs.
pub struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
    /// The types that the current graph has defined so far. A struct names its type by position, counting from 1.
    types: Vec<TypeDefinition<'a>>,
    /// The objects that the value being read has pointed to so far.
    targets: Vec<ObjectId>,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0, types: Vec::new(), targets: Vec::new() }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    /// Reads the header of the next graph, and returns the number of its objects. Returns `None` if no graph follows.
    pub fn begin_graph(&mut self) -> Option<u64> {
        self.types.clear();
        self.read_number()?.checked_sub(GRAPH_FLAG)
    }

    /// Reads the next object and its id. A struct is split into fields only if its type is among `wanted_types`.
    pub fn next_object(&mut self, wanted_types: &[&[u8]]) -> Option<(ObjectId, Object<'a>)> {
        self.read_type_definitions()?;
        let id = self.read_id()?;
        let start = self.position;
        if let Some(definition) = self.read_struct_type()
            && wanted_types.contains(&definition.name)
        {
            let definition = definition.clone();
            return Some((id, self.read_struct_fields(definition)?));
        }

        // Any other object is read again from its tag, as one value.
        self.position = start;
        let value = self.read_value()?;
        let is_map = u64::from(self.bytes[start]) == tag::MAP;
        Some((id, if is_map { Object::Map(value) } else { Object::Other }))
    }

    /// Reads the next object without splitting it.
    pub fn next_whole_object(&mut self) -> Option<EncodedObject<'a>> {
        let type_definitions = self.read_type_definitions()?;
        let start = self.position;
        let id = self.read_id()?;

        let value_start = self.position;
        let type_name = self.read_struct_type().map(|definition| definition.name);
        self.position = value_start;
        let targets = self.read_value()?.targets;
        Some(EncodedObject { id, type_name, type_definitions, bytes: &self.bytes[start..self.position], targets })
    }

    /// Reads any type definitions that come next, and returns their bytes.
    fn read_type_definitions(&mut self) -> Option<&'a [u8]> {
        let start = self.position;
        while u64::from(*self.bytes.get(self.position)?) == tag::TYPE_DEFINITION {
            self.position += 1;
            self.read_type_definition()?;
        }
        Some(&self.bytes[start..self.position])
    }

    fn read_id(&mut self) -> Option<ObjectId> {
        let _tag = self.read_number()?;
        self.read_number()
    }

    /// Reads the beginning of a struct, and returns its type. Returns `None` for any other value.
    fn read_struct_type(&mut self) -> Option<&TypeDefinition<'a>> {
        if self.read_number()? != tag::STRUCT {
            return None;
        }
        let index = usize::try_from(self.read_number()?).ok()?.checked_sub(1)?;
        self.types.get(index)
    }

    fn read_type_definition(&mut self) -> Option<()> {
        let name = self.read_string()?;
        let field_count = self.read_number()?;
        let mut field_names = Vec::new();
        for _ in 0..field_count {
            field_names.push(self.read_string()?);
        }
        self.types.push(TypeDefinition { name, field_names });
        Some(())
    }

    fn read_struct_fields(&mut self, definition: TypeDefinition<'a>) -> Option<Object<'a>> {
        let tag = self.read_number()?;
        let field_count = self.read_number()?;
        if tag != tag::FIELDS || field_count != definition.field_names.len() as u64 {
            return None;
        }

        let mut fields = HashMap::new();
        for name in definition.field_names {
            fields.insert(name, self.read_value()?);
        }
        Some(Object::Struct { type_name: definition.name, fields })
    }

    /// Passes over one tagged value, and returns where it was and which objects it points to.
    fn read_value(&mut self) -> Option<EncodedValue> {
        let start = self.position;
        self.skip_value(0)?;
        Some(EncodedValue { span: start..self.position, targets: std::mem::take(&mut self.targets) })
    }

    /// Reads a varint: seven bits in each byte, lowest first, with the top bit set in every byte but the last.
    fn read_number(&mut self) -> Option<u64> {
        let mut number = 0;
        let mut shift = 0;
        while shift < u64::BITS {
            let byte = *self.bytes.get(self.position)?;
            self.position += 1;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
            shift += 7;
        }
        None
    }

    fn read_bytes(&mut self, length: u64) -> Option<&'a [u8]> {
        let length = usize::try_from(length).ok()?;
        let bytes = self.bytes[self.position..].get(..length)?;
        self.position += length;
        Some(bytes)
    }

    fn read_string(&mut self) -> Option<&'a [u8]> {
        let length = self.read_number()?;
        self.read_bytes(length)
    }

    /// Skips a tag and the value after it, and returns the tag.
    fn skip_value(&mut self, depth: u32) -> Option<u64> {
        let tag = self.read_number()?;
        self.skip_untagged(tag, depth)?;
        Some(tag)
    }

    /// Skips a value whose tag is already known.
    fn skip_untagged(&mut self, tag: u64, outer_depth: u32) -> Option<()> {
        let depth = outer_depth + 1;
        if depth >= MAX_DEPTH {
            return None;
        }

        match tag {
            tag::NIL | tag::NO_FIELDS => {}
            tag::BOOL..=tag::FLOAT64 => {
                self.read_number()?;
            }
            tag::COMPLEX64 | tag::COMPLEX128 => {
                let _real = self.read_number()?;
                let _imaginary = self.read_number()?;
            }
            tag::STRING => {
                self.read_string()?;
            }
            tag::REFERENCE => self.skip_reference(depth)?,
            tag::SLICE => {
                let _length = self.read_number()?;
                let _capacity = self.read_number()?;
                self.skip_reference(depth)?;
            }
            tag::STRUCT => {
                let _type_number = self.read_number()?;
                self.skip_value(depth)?;
            }
            tag::INTERFACE => {
                self.skip_type(depth)?;
                self.skip_value(depth)?;
            }
            tag::FIELDS => {
                let field_count = self.read_number()?;
                for _ in 0..field_count {
                    self.skip_value(depth)?;
                }
            }
            tag::ARRAY => self.skip_array(depth)?,
            tag::MAP => self.skip_map(depth)?,
            _ => return None,
        }
        Some(())
    }

    /// Skips an array. Only its first element has a tag, which applies to the other elements too.
    fn skip_array(&mut self, depth: u32) -> Option<()> {
        let length = self.read_number()?;
        if length == 0 {
            return Some(());
        }

        let element_tag = self.skip_value(depth)?;
        if takes_no_bytes(element_tag) {
            return Some(());
        }
        for _ in 1..length {
            self.skip_untagged(element_tag, depth)?;
        }
        Some(())
    }

    /// Skips a map. Only its first key and its first value have tags, which apply to the other entries too.
    fn skip_map(&mut self, depth: u32) -> Option<()> {
        let length = self.read_number()?;
        if length == 0 {
            return Some(());
        }

        let key_tag = self.skip_value(depth)?;
        let value_tag = self.skip_value(depth)?;
        if takes_no_bytes(key_tag) && takes_no_bytes(value_tag) {
            return Some(());
        }
        for _ in 1..length {
            self.skip_untagged(key_tag, depth)?;
            self.skip_untagged(value_tag, depth)?;
        }
        Some(())
    }

    /// Skips a pointer. It is an object's id, followed by a path of indexes and field names that leads into that
    /// object. If the path is not empty, the object's type follows.
    fn skip_reference(&mut self, depth: u32) -> Option<()> {
        let target = self.read_number()?;
        let path_length = self.read_number()?;
        for _ in 0..path_length {
            // A step is a signed number in zigzag encoding, so an odd number is negative. A negative step gives the
            // length of the field name that follows it.
            let step = self.read_number()?;
            if step & 1 == 1 {
                self.read_bytes((step >> 1) + 1)?;
            }
        }

        let is_nil = target == 0;
        if path_length > 0 {
            self.skip_type(depth)?;
        }
        if !is_nil {
            self.targets.push(target);
        }
        Some(())
    }

    /// Skips the description of a type.
    fn skip_type(&mut self, depth: u32) -> Option<()> {
        if depth > MAX_DEPTH {
            return None;
        }

        match self.read_number()? {
            type_tag::NAMED => {
                let _type_number = self.read_number()?;
            }
            type_tag::POINTER | type_tag::SLICE => self.skip_type(depth + 1)?,
            type_tag::ARRAY => {
                let _length = self.read_number()?;
                self.skip_type(depth + 1)?;
            }
            type_tag::MAP => {
                self.skip_type(depth + 1)?;
                self.skip_type(depth + 1)?;
            }
            type_tag::NIL => {}
            _ => return None,
        }
        Some(())
    }
}

/// Returns whether a value with this tag has no bytes after the tag. A list of such values is not walked, because its
/// length is not bounded by the size of the input.
fn takes_no_bytes(tag: u64) -> bool {
    matches!(tag, tag::NIL | tag::NO_FIELDS)
}
