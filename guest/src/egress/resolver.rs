//! A DNS server that never asks another server.
//!
//! Each name gets a made-up address on loopback. When a program later connects to that address, the guest looks the
//! name up again and passes it to the host. The format of the messages is that of RFC 1035, section 4.1.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::rc::Rc;

/// The first two bytes of each made-up address. Names get 127.9.0.1 to 127.9.255.254.
pub const NETWORK: [u8; 2] = [127, 9];
const MAX_NAMES: usize = 65_534;

const HEADER_BYTES: usize = 12;
/// A larger length byte would be a compression pointer, which a question has no use for.
const MAX_LABEL_BYTES: usize = 63;
/// The record type A and the class IN, which together ask for an IPv4 address.
const TYPE_A_CLASS_IN: [u8; 4] = [0, 1, 0, 1];
/// A compressed name that stands for the name in the question, which begins right after the header.
const POINTER_TO_QUESTION: [u8; 2] = [0xc0, HEADER_BYTES as u8];
const TTL_SECONDS: u32 = 60;

// These are the bits of the header's flags.
const RESPONSE: u16 = 0x8000;
const OPCODE: u16 = 0x7800;
const AUTHORITATIVE: u16 = 0x0400;
const RECURSION_DESIRED: u16 = 0x0100;
const RECURSION_AVAILABLE: u16 = 0x0080;

/// The names that have been given an address. The name at index `n` has the address `n + 1` in [`NETWORK`].
#[derive(Default)]
pub struct Resolver {
    names: Vec<Rc<str>>,
    index_by_name: HashMap<Rc<str>, usize>,
    /// The index for the next new name. It wraps around, so once all addresses are taken the oldest is reused.
    next_index: usize,
}

impl Resolver {
    /// Returns whether no name has an address yet.
    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// Returns the name that was given `address`.
    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        let [network @ .., high, low] = address.octets();
        if network != NETWORK {
            return None;
        }
        let index = usize::from(u16::from_be_bytes([high, low])).checked_sub(1)?;
        self.names.get(index).map(|name| name.to_string())
    }

    /// Returns the response to `message`, or `None` if that is not a valid query. A question for anything but an IPv4
    /// address gets a response with no answer.
    pub fn answer(&mut self, message: &[u8]) -> Option<Vec<u8>> {
        let query = Query::parse(message)?;
        let has_answer = query.question.ends_with(&TYPE_A_CLASS_IN) && !query.name.is_empty();

        let flags = RESPONSE | AUTHORITATIVE | RECURSION_AVAILABLE | (query.flags & RECURSION_DESIRED);
        // After the flags come the numbers of questions, answers, authority records and additional records.
        let header = [query.id, flags, 1, u16::from(has_answer), 0, 0];
        let mut response: Vec<u8> = header.into_iter().flat_map(u16::to_be_bytes).collect();
        response.extend(query.question);

        if has_answer {
            let address = self.address_of(&query.name).octets();
            response.extend(POINTER_TO_QUESTION);
            response.extend(TYPE_A_CLASS_IN);
            response.extend(TTL_SECONDS.to_be_bytes());
            response.extend((address.len() as u16).to_be_bytes());
            response.extend(address);
        }
        Some(response)
    }

    /// Returns the address for `name`, and gives it one if it has none yet.
    fn address_of(&mut self, name: &str) -> Ipv4Addr {
        if name == "localhost" || name.ends_with(".localhost") {
            return Ipv4Addr::LOCALHOST;
        }
        let index = match self.index_by_name.get(name) {
            Some(&index) => index,
            None => self.add(name.into()),
        };
        let [high, low] = (index as u16 + 1).to_be_bytes();
        Ipv4Addr::new(NETWORK[0], NETWORK[1], high, low)
    }

    /// Stores a new name, in place of the oldest if the table is full. Returns its index.
    fn add(&mut self, name: Rc<str>) -> usize {
        let index = self.next_index;
        self.next_index = (index + 1) % MAX_NAMES;
        match self.names.get_mut(index) {
            Some(oldest) => {
                self.index_by_name.remove(oldest);
                *oldest = name.clone();
            }
            None => self.names.push(name.clone()),
        }
        self.index_by_name.insert(name, index);
        index
    }
}

/// A standard DNS query with exactly one question.
struct Query<'a> {
    id: u16,
    flags: u16,
    /// The name that is asked for, in lower case and with dots between its labels.
    name: String,
    /// The question as it was sent: the name, the record type and the class. A response repeats it.
    question: &'a [u8],
}

impl<'a> Query<'a> {
    fn parse(message: &'a [u8]) -> Option<Self> {
        let (header, body) = message.split_first_chunk::<HEADER_BYTES>()?;
        let id = u16::from_be_bytes([header[0], header[1]]);
        let flags = u16::from_be_bytes([header[2], header[3]]);
        let question_count = u16::from_be_bytes([header[4], header[5]]);
        if flags & (RESPONSE | OPCODE) != 0 || question_count != 1 {
            return None;
        }

        // Each label of the name follows a byte with its length. A length of zero ends the name.
        let mut labels = Vec::new();
        let mut offset = 0;
        loop {
            let length = usize::from(*body.get(offset)?);
            offset += 1;
            if length == 0 {
                break;
            }
            if length > MAX_LABEL_BYTES {
                return None;
            }
            labels.push(String::from_utf8_lossy(body.get(offset..offset + length)?).to_ascii_lowercase());
            offset += length;
        }

        let question = body.get(..offset + TYPE_A_CLASS_IN.len())?;
        Some(Self { id, flags, name: labels.join("."), question })
    }
}
