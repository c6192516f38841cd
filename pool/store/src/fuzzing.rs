//! Checks that damaged manifests and packs are handled safely. The fuzzer in `tests/fuzz` and a seeded test both call
//! [`check`].

use std::path::{Component, Path};

use crate::{Manifest, PAGE, pack};

/// A zstd level that favours speed, because the fuzzer compresses every input.
const FAST_COMPRESSION: i32 = -5;

/// Tries `bytes` as a stored manifest, as a manifest's JSON, and as damage to a pack. Panics if a reader would panic,
/// accept wrong pages, or write outside its folder.
pub fn check(bytes: &[u8]) {
    let _ = Manifest::decode("key", bytes);
    check_as_manifest_json(bytes);
    check_as_damage_to_blocks(bytes);
}

/// Asserts that a manifest which is accepted stays inside its packs, its files and its folder.
fn check_as_manifest_json(json: &[u8]) {
    let Ok(compressed) = zstd::bulk::compress(json, FAST_COMPRESSION) else { return };
    let Ok(mut manifest) = Manifest::decode("key", &compressed) else { return };

    for file in &manifest.files {
        assert!(Path::new(&file.name).components().all(|part| matches!(part, Component::Normal(_))));
        for run in &file.runs {
            assert!(run.slot + run.count <= manifest.packs[run.pack as usize].pages);
            assert!(run.page * (PAGE as u64) < file.bytes);
        }
    }
    let is_shared = |_key: &str| false;
    manifest.exclude_underused_packs(is_shared);

    // The input also serves as the bytes of a pack, which cannot match the digest that the input itself contains.
    if let Some(first_pack) = manifest.packs.first() {
        let is_used = vec![true; first_pack.pages as usize];
        assert!(pack::decode(first_pack, json, &is_used).is_err());
    }
}

/// Flips bits in the blocks behind a valid index, and asserts that decoding either fails or gives the right page.
fn check_as_damage_to_blocks(flips: &[u8]) {
    let page = [7; PAGE];
    let Ok((reference, mut bytes)) = pack::encode("key".into(), &[pack::hash_page(&page)], &page) else { return };

    let blocks = &mut bytes[pack::index_length(1)..];
    for (byte, flip) in blocks.iter_mut().zip(flips) {
        *byte ^= flip;
    }
    if let Ok(pages) = pack::decode(&reference, &bytes, &[true]) {
        assert!(pages == page);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    /// Generates mostly small numbers, and otherwise numbers at the limits of a pack and of the integer types.
    fn number() -> impl Strategy<Value = u64> {
        prop_oneof![6 => 0..4u64, 1 => 4095..4098u64, 1 => Just(u32::MAX.into()), 1 => Just(u64::MAX)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_accepted_manifest_points_nowhere_outside_its_object(
            name in r"(a|\.\.|\.|/){1,3}",
            [pages, bytes, page, count, pack, slot] in prop::array::uniform6(number()),
        ) {
            // The division makes most runs name pack 0, which is the only pack.
            let run = json!({"page": page, "count": count, "pack": pack / 3, "slot": slot});
            let file = json!({"name": name, "bytes": bytes, "executable": false, "runs": [run]});
            let packs = [json!({"key": "a/pack-0", "pages": pages, "index_digest": ""})];
            let manifest = json!({"format": 1, "about": null, "packs": packs, "files": [file]});
            super::check(manifest.to_string().as_bytes());
        }
    }
}
