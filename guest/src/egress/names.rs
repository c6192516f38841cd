//! A resolver that asks nobody. Each name gets an address on loopback, by which a connection is later known.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::rc::Rc;

/// Names get 127.9.0.1 to 127.9.255.254.
pub const NETWORK: [u8; 2] = [127, 9];
const MAX_NAMES: usize = 65_534;
const HEADER: usize = 12;
/// The type A, and the class IN.
const ADDRESS_QUESTION: [u8; 4] = [0, 1, 0, 1];
const SECONDS_VALID: u32 = 60;

#[derive(Default)]
pub struct Names {
    in_order: Vec<Rc<str>>,
    places: HashMap<Rc<str>, usize>,
    /// Once all addresses are taken, the oldest is given again.
    next: usize,
}

impl Names {
    pub fn is_empty(&self) -> bool {
        self.in_order.is_empty()
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<String> {
        let [network @ .., high, low] = address.octets();
        let place = usize::from(u16::from_be_bytes([high, low])).checked_sub(1).filter(|_| network == NETWORK)?;
        self.in_order.get(place).map(|name| name.to_string())
    }

    fn address_of(&mut self, name: &str) -> Ipv4Addr {
        let place = self.places.get(name).copied().unwrap_or_else(|| {
            let name = Rc::<str>::from(name);
            let place = self.next;
            self.next = (place + 1) % MAX_NAMES;
            match self.in_order.get_mut(place) {
                Some(old) => drop(self.places.remove(&std::mem::replace(old, name.clone()))),
                None => self.in_order.push(name.clone()),
            }
            self.places.insert(name, place);
            place
        });
        let [high, low] = (place as u16 + 1).to_be_bytes();
        Ipv4Addr::new(NETWORK[0], NETWORK[1], high, low)
    }

    /// Any other question than for an IPv4 address gets an empty answer. `None` for what is no query.
    pub fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let [id_high, id_low, flags @ ..8, _, 0, 1, ..] = *query else { return None };
        let mut labels = Vec::new();
        let mut at = HEADER;
        while let length @ 1.. = usize::from(*query.get(at).filter(|&&length| length < 64)?) {
            labels.push(String::from_utf8_lossy(query.get(at + 1..=at + length)?).to_ascii_lowercase());
            at += 1 + length;
        }
        let question = query.get(HEADER..at + 5)?;
        let name = labels.join(".");
        let has_answer = question.ends_with(&ADDRESS_QUESTION) && !name.is_empty();
        // A response with authority, from a server that recurses.
        let mut answer =
            [&[id_high, id_low, 0x84 | flags & 1, 0x80, 0, 1, 0, has_answer.into(), 0, 0, 0, 0], question].concat();
        if has_answer {
            let is_own = name == "localhost" || name.ends_with(".localhost");
            let address = if is_own { Ipv4Addr::LOCALHOST } else { self.address_of(&name) };
            // The first two bytes point at the question's name.
            answer.extend([&[0xc0, HEADER as u8][..], &ADDRESS_QUESTION, &SECONDS_VALID.to_be_bytes()].concat());
            answer.extend([0, 4].into_iter().chain(address.octets()));
        }
        Some(answer)
    }
}
