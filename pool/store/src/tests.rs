use std::fs;
use std::path::PathBuf;

use proptest::prelude::*;
use serde_json::json;
use tempfile::TempDir;

use super::*;

struct Bench {
    folder: TempDir,
    store: Store,
}

impl Bench {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self { store: Store::new(Folder::new(folder.path().join("store"))), folder }
    }

    fn blob(&self, key: &str) -> PathBuf {
        self.folder.path().join("store").join(key)
    }

    async fn write(&self, id: &str, content: &[u8], parent: Option<&Written>) -> Written {
        let content = self.sparse("source", content, &[(0, content.len())]);
        self.write_source(id, InputFile { name: "memory".into(), content, diff: None, follows_parent: false }, parent)
            .await
    }

    fn sparse(&self, name: &str, content: &[u8], extents: &[(usize, usize)]) -> Sparse {
        let path = self.folder.path().join(name);
        fs::write(&path, content).unwrap();
        Sparse { path, extents: extents.iter().map(|&(start, end)| start as u64..end as u64).collect() }
    }

    async fn write_source(&self, id: &str, source: InputFile, parent: Option<&Written>) -> Written {
        let mut parent = match parent {
            Some(parent) => Some(self.store.manifest(&parent.object).await.unwrap()),
            None => None,
        };
        parent.iter_mut().for_each(|parent| parent.shun_sparse_packs(|key| key.starts_with("shared")));
        let files = vec![source];
        self.store.write(NewObject { id, files, about: json!(id), parent: parent.as_ref() }).await.unwrap()
    }

    async fn read(&self, object: &ObjectRef) -> Result<Vec<u8>, Error> {
        let target = TempDir::new().unwrap();
        let manifest = self.store.manifest(object).await?;
        assert_eq!(manifest.about, json!(object.id));
        self.store.read(&manifest, target.path(), |_| true).await?;
        Ok(fs::read(target.path().join("memory")).unwrap())
    }
}

/// Incompressible pages. Page `n` is the same in every call, and page 0 is zeros.
fn pages(numbers: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for number in numbers {
        let mut page = [0; PAGE];
        if number != 0 {
            blake3::Hasher::new().update(&number.to_be_bytes()).finalize_xof().fill(&mut page);
        }
        bytes.extend_from_slice(&page);
    }
    bytes
}

#[tokio::test]
async fn a_child_stores_only_new_pages_even_when_all_have_moved() {
    let bench = Bench::new();
    let parent = bench.write("parent", &pages(1..=5000), None).await;
    assert!(parent.stored_bytes > 5000 * PAGE as u64);
    let changed = pages([9001, 9002].into_iter().chain(1..=2000).chain([0; 100]).chain(2101..=5000));
    let child = bench.write("child", &changed, Some(&parent)).await;
    assert!(child.stored_bytes < 3 * PAGE as u64, "{child:?}");
    assert_eq!(child.logical_bytes, changed.len() as u64);
    fs::remove_file(bench.blob("parent/manifest")).unwrap();
    assert!(bench.read(&child.object).await.unwrap() == changed, "the child needs its parent's manifest");
}

#[tokio::test]
async fn a_mostly_dead_pack_is_left_behind_unless_others_share_it() {
    let bench = Bench::new();
    for (first, expected) in [("own", "own-c/pack-0"), ("shared", "shared/pack-0")] {
        let full = bench.write(first, &pages(1..=100), None).await;
        let sparse = bench.write(&format!("{first}-b"), &pages(1..=24), Some(&full)).await;
        let next = bench.write(&format!("{first}-c"), &pages(1..=24), Some(&sparse)).await;
        assert_eq!((&sparse.packs, &next.packs[..]), (&full.packs, &[expected.to_owned()][..]));
        assert!(bench.read(&next.object).await.unwrap() == pages(1..=24));
    }
}

#[tokio::test]
async fn in_a_diff_zeros_are_zeros_and_a_hole_is_what_the_parent_has() {
    let bench = Bench::new();
    let parent = bench.write("parent", &pages(1..=5), None).await;
    let write = async |id, content: Vec<u8>, follows_parent| {
        let diff = Some(bench.sparse("diff", &pages([0, 0, 9, 0, 0]), &[(PAGE, 3 * PAGE)]));
        let content = bench.sparse("content", &content, &[(0, 5 * PAGE)]);
        let written = bench
            .write_source(id, InputFile { name: "memory".into(), content, diff, follows_parent }, Some(&parent))
            .await;
        bench.read(&written.object).await.unwrap()
    };
    // Other content shows whether it was read.
    assert!(write("follows", pages([7; 5]), true).await == pages([1, 0, 9, 4, 5]));
    assert!(write("stranger", pages([7; 5]), false).await == pages([7, 0, 9, 7, 7]));
    bench.store.delete_pack("parent/pack-0").await.unwrap();
    assert!(write("mends", pages(1..=5), true).await == pages([1, 0, 9, 4, 5]));
}

#[tokio::test]
async fn damage_anywhere_is_noticed() {
    let bench = Bench::new();
    let written = bench.write("one", &pages(1..=70), None).await;
    for key in ["one/manifest", "one/pack-0"] {
        let whole = fs::read(bench.blob(key)).unwrap();
        for at in [0, 12, 40, whole.len() / 2, whole.len() - 1] {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&flipped[..], &whole[..at]] {
                fs::write(bench.blob(key), damaged).unwrap();
                let error = bench.read(&written.object).await.unwrap_err();
                assert!(matches!(&error, Error::Damaged { key: named, .. } if named == key), "{key} at {at}: {error}");
            }
        }
        fs::write(bench.blob(key), whole).unwrap();
    }
    bench.store.delete_manifest("one").await.unwrap();
    assert!(matches!(bench.read(&written.object).await, Err(Error::Missing(_))));
}

#[tokio::test]
async fn manifests_from_the_future_or_that_point_astray_are_refused() {
    let bench = Bench::new();
    let file = |name, runs| json!([{"name": name, "bytes": 1, "executable": false, "runs": runs}]);
    let astray = json!([{"page": 0, "count": 1, "pack": 0, "slot": 0}]);
    let cases = [
        (json!({"format": 2}), "has format 2"),
        (json!({"format": 1, "about": 0, "packs": [], "files": file("../out", json!([]))}), "points outside"),
        (json!({"format": 1, "about": 0, "packs": [], "files": file("in", astray)}), "points outside"),
    ];
    for (number, (manifest, cause)) in cases.into_iter().enumerate() {
        let bytes = zstd::encode_all(manifest.to_string().as_bytes(), 1).unwrap();
        let object = ObjectRef { id: number.to_string(), digest: blake3::hash(&bytes).to_hex().to_string() };
        bench.store.blobs.put(&format!("{number}/manifest"), bytes).await.unwrap();
        let error = bench.store.manifest(&object).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..ProptestConfig::default() })]

    #[test]
    fn every_generation_reads_back_as_it_was_written(
        generations in prop::collection::vec((prop::collection::vec(0..40u32, 0..150), 0..PAGE), 1..4),
    ) {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let bench = Bench::new();
            let mut parent = None;
            for (number, (numbers, cut)) in generations.into_iter().enumerate() {
                let mut content = pages(numbers);
                content.truncate(content.len().saturating_sub(cut));
                let written = bench.write(&number.to_string(), &content, parent.as_ref()).await;
                assert!(bench.read(&written.object).await.unwrap() == content);
                parent = Some(written);
            }
        });
    }
}
