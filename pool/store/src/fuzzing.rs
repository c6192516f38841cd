//! Manifests and packs as a damaged store may give them, for the fuzzer and for a seeded test.

use std::path::{Component, Path};

use crate::{Manifest, PAGE, pack};

/// Takes the bytes as a manifest's JSON, and as a pack. Panics if a reader would, or would write outside its folder.
pub fn check(bytes: &[u8]) {
    let _ = Manifest::decode("key", bytes);
    if let Ok(Ok(mut manifest)) = zstd::bulk::compress(bytes, -5).map(|packed| Manifest::decode("key", &packed)) {
        for file in &manifest.files {
            assert!(Path::new(&file.name).components().all(|part| matches!(part, Component::Normal(_))));
            for run in &file.runs {
                assert!(run.slot + run.count <= manifest.packs[run.pack as usize].pages);
                assert!(run.page * (PAGE as u64) < file.bytes);
            }
        }
        manifest.shun_sparse_packs(|_| false);
        if let Some(first) = manifest.packs.first() {
            assert!(pack::decode(first, bytes, &vec![true; first.pages as usize]).is_err());
        }
    }
    // A sound index before blocks that may be anything.
    let page = [7; PAGE];
    if let Ok((reference, whole)) = pack::encode("key".into(), &[pack::hash(&page)], &page) {
        let mut damaged = whole.clone();
        damaged[pack::index_length(1)..].iter_mut().zip(bytes).for_each(|(byte, flip)| *byte ^= flip);
        assert!(pack::decode(&reference, &damaged, &[true]).ok().is_none_or(|pages| pages == page));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    fn number() -> impl Strategy<Value = u64> {
        prop_oneof![6 => 0..4u64, 1 => 4095..4098u64, 1 => Just(u32::MAX.into()), 1 => Just(u64::MAX)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_manifest_that_is_taken_stays_inside_its_packs_and_its_folder(
            name in r"(a|\.\.|\.|/){1,3}",
            [pages, bytes, page, count, pack, slot] in prop::array::uniform6(number()),
        ) {
            let file = json!({"name": name, "bytes": bytes, "executable": false, "runs": [{"page": page, "count": count, "pack": pack / 3, "slot": slot}]});
            let packs = [json!({"key": "a/pack-0", "pages": pages, "index_digest": ""})];
            super::check(json!({"format": 1, "about": null, "packs": packs, "files": [file]}).to_string().as_bytes());
        }
    }
}
