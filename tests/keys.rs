//! The vectors in `docs/formats.md`, derived by the library and again from that page's rules.

use kvloft::{
    cache::{Address, Cache, CacheOptions, Contents, Publish, Subject},
    key::{Adapter, Identity, Media, Scope},
    store::{Store, StoreOptions},
};

fn field(tag: u8, bytes: &[u8]) -> Vec<u8> {
    [&[tag][..], &(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

fn number(tag: u8, number: u64) -> Vec<u8> {
    field(tag, &number.to_le_bytes())
}

fn short(digest: &[u8; 32]) -> String {
    digest[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The names of the two blocks of tokens 1 to 5, by the manual.
fn names_by_the_manual(scope: &Scope<'_>) -> Vec<String> {
    let fields = [field(1, b"kv"), field(2, b"f16"), field(1, b"weights"), field(2, b"w")].concat();
    let shape = [number(3, 2), number(4, 1), number(5, 0), number(6, 0)].concat();
    let identity = blake3::derive_key("kvloft identity 1", &[fields, shape].concat());
    let tenant = blake3::derive_key("kvloft tenant 1", &field(8, scope.salt));
    let mut root = [field(7, &identity), field(8, scope.salt)].concat();
    root.extend(
        scope
            .adapters
            .iter()
            .flat_map(|it| [field(9, &it.digest), field(10, &it.scale.to_le_bytes())].concat()),
    );
    let mut chain = blake3::derive_key("kvloft scope 1", &root);
    let blocks = [[1u32, 2], [3, 4]].into_iter().zip(0..).map(|(tokens, block)| {
        let mut fields = field(11, tokens.map(u32::to_le_bytes).as_flattened());
        for media in scope.media.iter().filter(|media| media.position / 2 == block) {
            fields.extend(
                [field(12, &media.digest), number(13, media.position), number(14, media.n_tokens)].concat(),
            );
        }
        chain = blake3::keyed_hash(&chain, &fields).into();
        format!("kv1/{}/{}/{}/0/0/block/clean", short(&tenant), short(&identity), short(&chain))
    });
    blocks.collect()
}

fn names_in_a_store(scope: &Scope<'_>) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    let store =
        Store::connect(format!("{}?size=1M", directory.path().display()), StoreOptions::default()).unwrap();
    let mut identity = Identity::default();
    identity.add(b"weights", b"w").unwrap().add(b"kv", b"f16").unwrap();
    let options = CacheOptions { block_tokens: 2, ..CacheOptions::default() };
    let cache = Cache::open(store.clone(), &identity, options).unwrap();
    let sequence = cache.sequence(&[1, 2, 3, 4, 5], scope).unwrap();
    for block in 0..2 {
        let contents = Contents::Bytes(b"state"[..].into());
        let request =
            Publish { subject: Subject::Block(block), address: Address::default(), priority: 0, contents };
        cache.publish(&sequence, request, &store.control(None)).unwrap();
    }
    store
        .list(0, &store.control(None))
        .unwrap()
        .into_iter()
        .map(|object| String::from_utf8(object.name).unwrap())
        .collect()
}

#[test]
fn keys_are_as_the_manual_says() {
    let manual = std::fs::read_to_string("docs/formats.md").unwrap();
    for scope in [
        Scope::default(),
        Scope { salt: b"alice", ..Scope::default() },
        Scope { adapters: vec![Adapter { digest: [1; 32], scale: 0.5 }], ..Scope::default() },
        Scope { media: vec![Media { digest: [2; 32], position: 3, n_tokens: 2 }], ..Scope::default() },
    ] {
        let names = names_in_a_store(&scope);
        assert_eq!(names, names_by_the_manual(&scope));
        for digest in names.iter().flat_map(|name| name.split('/')).filter(|part| part.len() == 32) {
            assert!(manual.contains(digest), "the manual lacks {digest} of {names:?}");
        }
    }
}
