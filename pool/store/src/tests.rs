//! Tests the store through its public methods, with a temporary folder as the backend.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

/// The name of the only file in each test object.
const FILE_NAME: &str = "memory";

/// Derives each org's key from its name.
struct KeyOfEachOrg;

#[async_trait::async_trait]
impl DataKeys for KeyOfEachOrg {
    async fn key_for_reading(&self, org: &str) -> io::Result<Option<DataKey>> {
        self.key_for_writing(org).await.map(Some)
    }

    async fn key_for_writing(&self, org: &str) -> io::Result<DataKey> {
        Ok(DataKey::new(org, blake3::hash(org.as_bytes()).into()))
    }
}

struct Fixture {
    folder: TempDir,
    store: Store,
}

impl Fixture {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let store = Store::new(Folder::new(folder.path().join("store")), KeyOfEachOrg);
        Self { folder, store }
    }

    fn blob_path(&self, key: &str) -> PathBuf {
        self.folder.path().join("store").join(key)
    }

    async fn decrypted(&self, key: &str) -> Vec<u8> {
        self.store.fetch(key, manifest::MAX_BYTES).await.unwrap()
    }

    /// Writes the object `one` in the clear, as a release without encryption did.
    async fn write_in_the_clear(&self, content: &[u8]) -> Written {
        let written = self.write("one", content, None).await;
        for key in ["one/manifest", "one/pack-0"] {
            fs::write(self.blob_path(key), self.decrypted(key).await).unwrap();
        }
        written
    }

    fn blob_contains(&self, key: &str, part: &[u8]) -> bool {
        fs::read(self.blob_path(key)).unwrap().windows(part.len()).any(|window| window == part)
    }

    /// Writes `content` to a file, and describes everything outside `extent` as holes.
    fn sparse_file(&self, name: &str, content: &[u8], extent: Range<usize>) -> SparseFile {
        let path = self.folder.path().join(name);
        fs::write(&path, content).unwrap();
        let extent = extent.start as u64..extent.end as u64;
        SparseFile { path, extents: vec![extent] }
    }

    /// Writes an object whose file has this content.
    async fn write(&self, id: &str, content: &[u8], parent: Option<&Written>) -> Written {
        let content = self.sparse_file("content", content, 0..content.len());
        let input = InputFile { name: FILE_NAME.into(), content, diff: None, relation: Relation::Unknown };
        self.write_input(id, input, parent).await
    }

    /// Writes an object with one file. The packs of objects whose ids begin with "shared" count as shared.
    async fn write_input(&self, id: &str, input: InputFile, parent: Option<&Written>) -> Written {
        let mut parent_manifest = None;
        if let Some(parent) = parent {
            let mut manifest = self.store.manifest(&parent.object).await.unwrap();
            manifest.exclude_underused_packs(|key| key.starts_with("shared"));
            parent_manifest = Some(manifest);
        }
        let new = NewObject {
            id,
            org: "acme",
            files: vec![input],
            about: json!(id),
            parent: parent_manifest.as_ref(),
            other_parent: None,
        };
        self.store.write(new).await.unwrap()
    }

    /// Returns the content of an object's file.
    async fn read(&self, object: &ObjectRef) -> Result<Vec<u8>, Error> {
        let target = TempDir::new().unwrap();
        let manifest = self.store.manifest(object).await?;
        assert_eq!(manifest.about, json!(object.id));
        self.store.read(&manifest, target.path(), |_| true).await?;
        Ok(fs::read(target.path().join(FILE_NAME)).unwrap())
    }

    /// Returns a file of five pages, with a diff that sets its second page to zeros and its third to page 9.
    fn input_with_diff(&self, content: &[u8]) -> InputFile {
        InputFile {
            name: FILE_NAME.into(),
            content: self.sparse_file("content", content, 0..5 * PAGE),
            diff: Some(self.sparse_file("diff", &pages([0, 0, 9, 0, 0]), PAGE..3 * PAGE)),
            relation: Relation::Unknown,
        }
    }
}

/// Returns incompressible pages. Each number stands for the same page in every call, and 0 stands for zeros.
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

/// Returns most of the pages 1 to 5000, at other positions, with two new pages and some zeros among them.
fn moved_pages() -> Vec<u8> {
    pages([9001, 9002].into_iter().chain(1..=2000).chain([0; 100]).chain(2101..=5000))
}

#[tokio::test]
async fn a_child_stores_only_new_pages_even_when_all_have_moved() {
    let fixture = Fixture::new();
    let parent = fixture.write("parent", &pages(1..=5000), None).await;
    assert!(parent.stored_bytes > 5000 * PAGE as u64);

    let content = moved_pages();
    let child = fixture.write("child", &content, Some(&parent)).await;
    assert!(child.stored_bytes < 3 * PAGE as u64, "{child:?}");
    assert_eq!(child.logical_bytes, content.len() as u64);
}

#[tokio::test]
async fn a_child_can_be_read_without_its_parents_manifest() {
    let fixture = Fixture::new();
    let parent = fixture.write("parent", &pages(1..=5000), None).await;
    let content = moved_pages();
    let child = fixture.write("child", &content, Some(&parent)).await;

    fs::remove_file(fixture.blob_path("parent/manifest")).unwrap();
    assert!(fixture.read(&child.object).await.unwrap() == content);
}

/// Writes an object, a child that uses under a quarter of its pack, and a grandchild. Returns the grandchild's packs.
async fn packs_after_underuse(first_id: &str) -> Vec<String> {
    let fixture = Fixture::new();
    let first = fixture.write(first_id, &pages(1..=100), None).await;
    let child = fixture.write("child", &pages(1..=24), Some(&first)).await;
    assert_eq!(child.packs, first.packs);

    let grandchild = fixture.write("grandchild", &pages(1..=24), Some(&child)).await;
    assert!(fixture.read(&grandchild.object).await.unwrap() == pages(1..=24));
    grandchild.packs
}

#[tokio::test]
async fn an_underused_pack_is_not_passed_on() {
    assert_eq!(packs_after_underuse("own").await, ["grandchild/pack-0"]);
}

#[tokio::test]
async fn an_underused_pack_is_passed_on_if_other_objects_share_it() {
    assert_eq!(packs_after_underuse("shared").await, ["shared/pack-0"]);
}

#[tokio::test]
async fn a_diff_replaces_the_content_except_at_its_holes() {
    let fixture = Fixture::new();
    let parent = fixture.write("parent", &pages(1..=5), None).await;

    let input = fixture.input_with_diff(&pages([7; 5]));
    let child = fixture.write_input("child", input, Some(&parent)).await;
    assert!(fixture.read(&child.object).await.unwrap() == pages([7, 0, 9, 7, 7]));
}

#[tokio::test]
async fn a_file_that_follows_its_parent_takes_unchanged_pages_from_the_parent() {
    let fixture = Fixture::new();
    let parent = fixture.write("parent", &pages(1..=5), None).await;

    // The content differs from the parent's, so the result shows that the content was not read.
    let input = InputFile { relation: Relation::SameButForDiff, ..fixture.input_with_diff(&pages([7; 5])) };
    let child = fixture.write_input("child", input, Some(&parent)).await;
    assert!(fixture.read(&child.object).await.unwrap() == pages([1, 0, 9, 4, 5]));
}

#[tokio::test]
async fn an_appended_file_is_its_parents_followed_by_its_own_pages() {
    let fixture = Fixture::new();
    let parent = fixture.write("parent", &pages([1, 0, 2]), None).await;

    let content = fixture.sparse_file("more", &pages([3, 0]), 0..2 * PAGE);
    let input = InputFile { name: FILE_NAME.into(), content, diff: None, relation: Relation::Appends };
    let child = fixture.write_input("child", input, Some(&parent)).await;
    assert!(fixture.read(&child.object).await.unwrap() == pages([1, 0, 2, 3, 0]));
}

#[tokio::test]
async fn a_file_with_a_missing_pack_fails_its_check() {
    let fixture = Fixture::new();
    let written = fixture.write("one", &pages(1..=5), None).await;
    let manifest = fixture.store.manifest(&written.object).await.unwrap();
    fixture.store.delete_blob("one/pack-0").await.unwrap();
    assert!(matches!(fixture.store.check_file(&manifest, FILE_NAME).await, Err(Error::Missing(_))));
}

#[tokio::test]
async fn the_pages_of_a_missing_parent_pack_are_stored_again() {
    let fixture = Fixture::new();
    let parent = fixture.write("parent", &pages(1..=5), None).await;
    fixture.store.delete_blob("parent/pack-0").await.unwrap();

    let input = InputFile { relation: Relation::SameButForDiff, ..fixture.input_with_diff(&pages(1..=5)) };
    let child = fixture.write_input("child", input, Some(&parent)).await;
    assert!(fixture.read(&child.object).await.unwrap() == pages([1, 0, 9, 4, 5]));
}

#[tokio::test]
async fn damage_anywhere_is_noticed() {
    let fixture = Fixture::new();
    let written = fixture.write("one", &pages(1..=70), None).await;
    for key in ["one/manifest", "one/pack-0"] {
        let intact = fs::read(fixture.blob_path(key)).unwrap();
        for at in [0, 12, 40, intact.len() / 2, intact.len() - 1] {
            let mut flipped = intact.clone();
            flipped[at] ^= 1;
            let truncated = intact[..at].to_vec();

            for damaged in [flipped, truncated] {
                fs::write(fixture.blob_path(key), damaged).unwrap();
                let error = fixture.read(&written.object).await.unwrap_err();
                assert!(matches!(&error, Error::Damaged { key: named, .. } if named == key), "{key} at {at}: {error}");
            }
        }
        fs::write(fixture.blob_path(key), intact).unwrap();
    }
}

#[tokio::test]
async fn an_object_whose_manifest_was_deleted_is_missing() {
    let fixture = Fixture::new();
    let written = fixture.write("one", &pages([1]), None).await;
    fixture.store.delete_manifest("one").await.unwrap();
    assert!(matches!(fixture.read(&written.object).await, Err(Error::Missing(_))));
}

#[tokio::test]
async fn an_exported_object_reads_the_same_from_its_copy() {
    let fixture = Fixture::new();
    let written = fixture.write("one", &pages(1..=70), None).await;

    let copy = Fixture::new();
    let import = async |key: &str, bytes| copy.store.import(key, bytes).await;
    let exported_bytes = fixture.store.export(&written.object, &mut Default::default(), import).await.unwrap();
    assert_eq!(exported_bytes, written.stored_bytes);
    assert!(copy.read(&written.object).await.unwrap() == pages(1..=70));
}

#[tokio::test]
async fn a_manifest_is_written_in_format_1() {
    let fixture = Fixture::new();
    fixture.write("one", &pages([1, 2, 0, 1]), None).await;

    let pack = fixture.decrypted("one/pack-0").await;
    let index_digest = hex_digest(&pack[..16 + 2 * 32 + 4]);
    let runs = json!([{"page": 0, "count": 2, "pack": 0, "slot": 0}, {"page": 3, "count": 1, "pack": 0, "slot": 0}]);
    let expected = json!({
        "format": 1,
        "about": "one",
        "packs": [{"key": "one/pack-0", "pages": 2, "index_digest": index_digest}],
        "files": [{"name": "memory", "bytes": 16384, "executable": false, "runs": runs}],
    });

    let json = zstd::decode_all(&fixture.decrypted("one/manifest").await[..]).unwrap();
    let mut manifest: Value = serde_json::from_slice(&json).unwrap();
    manifest.as_object_mut().unwrap().remove("salt");
    assert_eq!(manifest, expected);
}

#[tokio::test]
async fn a_pack_shows_neither_a_page_nor_its_hash() {
    let fixture = Fixture::new();
    let page = pages([1]);
    fixture.write("one", &page, None).await;
    assert!(!fixture.blob_contains("one/pack-0", &page[..32]));
    assert!(!fixture.blob_contains("one/pack-0", blake3::hash(&page).as_bytes()));
}

#[tokio::test]
async fn an_objects_digest_does_not_follow_from_its_content() {
    let digest = async || Fixture::new().write("one", &pages([1]), None).await.object.digest;
    assert_ne!(digest().await, digest().await);
}

#[tokio::test]
async fn a_child_shares_the_pages_of_a_parent_that_is_in_the_clear() {
    let fixture = Fixture::new();
    let parent = fixture.write_in_the_clear(&pages(1..=5)).await;
    let child = fixture.write("child", &pages(1..=6), Some(&parent)).await;
    assert_eq!(child.packs, ["one/pack-0", "child/pack-1"]);
    assert!(fixture.read(&child.object).await.unwrap() == pages(1..=6));
}

#[tokio::test]
async fn an_object_reads_the_same_at_each_step_of_its_encryption() {
    let fixture = Fixture::new();
    let written = fixture.write_in_the_clear(&pages(1..=5)).await;
    for key in ["one/pack-0", "one/pack-0", "one/manifest"] {
        fixture.store.encrypt_in_place(key, "acme").await.unwrap();
        assert!(fixture.read(&written.object).await.unwrap() == pages(1..=5));
    }
    assert!(!fixture.blob_contains("one/pack-0", &pages([1])[..32]));
}

#[tokio::test]
async fn a_replacement_that_a_crash_left_half_written_is_written_again() {
    let fixture = Fixture::new();
    let written = fixture.write_in_the_clear(&pages(1..=5)).await;
    fs::write(fixture.blob_path("one/pack-0.new"), "half").unwrap();

    fixture.store.encrypt_in_place("one/pack-0", "acme").await.unwrap();
    assert!(fixture.read(&written.object).await.unwrap() == pages(1..=5));
    assert!(!fixture.blob_path("one/pack-0.new").exists());
}

#[tokio::test]
async fn a_pack_is_written_in_format_1() {
    let fixture = Fixture::new();
    let page = pages([1]);
    fixture.write("one", &page, None).await;

    let pack = fixture.decrypted("one/pack-0").await;
    let block = &pack[52..];
    assert_eq!(pack[..16], *b"HRTHPACK\0\0\0\x01\0\0\0\x01");
    assert_eq!(pack[16..48], *blake3::hash(&page).as_bytes());
    assert_eq!(pack[48..52], (block.len() as u32).to_be_bytes());
    assert!(zstd::decode_all(block).unwrap() == page);
}

/// Stores `manifest` under a correct digest, and returns the text of the error with which it is refused.
async fn refusal_of(manifest: Value) -> String {
    let fixture = Fixture::new();
    let bytes = zstd::encode_all(manifest.to_string().as_bytes(), 1).unwrap();
    let object = ObjectRef { id: "one".into(), digest: hex_digest(&bytes) };
    fixture.store.blobs.put("one/manifest", bytes).await.unwrap();
    fixture.store.manifest(&object).await.unwrap_err().to_string()
}

fn manifest_without_packs(file_name: &str, runs: Value) -> Value {
    let file = json!({"name": file_name, "bytes": 1, "executable": false, "runs": runs});
    json!({"format": 1, "about": 0, "packs": [], "files": [file]})
}

#[tokio::test]
async fn a_manifest_of_a_newer_format_is_refused() {
    let error = refusal_of(json!({"format": 2})).await;
    assert!(error.contains("has format 2"), "{error}");
}

#[tokio::test]
async fn a_file_name_that_leaves_the_folder_is_refused() {
    let error = refusal_of(manifest_without_packs("../out", json!([]))).await;
    assert!(error.contains("points outside"), "{error}");
}

#[tokio::test]
async fn a_run_in_an_unlisted_pack_is_refused() {
    let runs = json!([{"page": 0, "count": 1, "pack": 0, "slot": 0}]);
    let error = refusal_of(manifest_without_packs("in", runs)).await;
    assert!(error.contains("points outside"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..ProptestConfig::default() })]

    #[test]
    fn every_generation_reads_back_as_it_was_written(
        generations in prop::collection::vec((prop::collection::vec(0..40u32, 0..150), 0..PAGE), 1..4),
    ) {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let fixture = Fixture::new();
            let mut parent = None;
            for (generation, (page_numbers, bytes_cut_off)) in generations.into_iter().enumerate() {
                let mut content = pages(page_numbers);
                content.truncate(content.len().saturating_sub(bytes_cut_off));

                let written = fixture.write(&generation.to_string(), &content, parent.as_ref()).await;
                assert!(fixture.read(&written.object).await.unwrap() == content);
                parent = Some(written);
            }
        });
    }
}
