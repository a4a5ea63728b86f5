//! Vectors from dynamo-kv-router 1.6.1.

use kvloft::{
    event::{Tier, Worker},
    index::{Index, Options},
    key::routing::{BlockMedia, Prompt, SeedTerm, Tokens, chain},
};

use crate::{WORKER, overlaps, store};

#[test]
fn hashes_are_dynamos() {
    let (short, long): (Vec<u32>, Vec<u32>) = ((1..=9).collect(), (0..32).collect());
    let plain = Tokens::plain(&short);
    let media = [BlockMedia { block: 0, hash: 9 }, BlockMedia { block: 0, hash: 7 }];
    let lora = Tokens { lora: SeedTerm::lora(b"adapter-a"), ..plain };
    let salt = Tokens { salt: SeedTerm::salt(b"tenant-a"), ..plain };
    let (eagle, media) = (Tokens { eagle: true, ..plain }, Tokens { media: &media, ..plain });
    for (tokens, block_tokens, expected) in [
        (plain, 4, [14643705804678351452, 16777012769546811212, 4945711292740353085]),
        (Tokens::plain(&long), 16, [15310707395893867146, 15292316782987903195, 13769157705258532664]),
        (lora, 4, [11381080598872079209, 5698110331184095209, 17518568667535815909]),
        (salt, 4, [5738685477468498325, 11202231085456067787, 1076233986426276607]),
        (eagle, 4, [1914873892905420881, 1929047464662796003, 13136491855314414045]),
        (media, 4, [1313351638621215252, 16777012769546811212, 16598502307076635354]),
    ] {
        let hashes = tokens.hashes(block_tokens).unwrap();
        assert_eq!([&hashes[..], &[chain(Some(hashes[0]), hashes[1])]].concat(), expected);
    }
}

#[test]
fn a_query_by_tokens_equals_one_by_hashes() {
    let mut random = fastrand::Rng::with_seed(1);
    for block_tokens in [1, 16, 64] {
        let index = Index::new(Options::new(block_tokens)).unwrap();
        let media = [3, 3, 8, 17].map(|block| BlockMedia { block, hash: block });
        for round in 0..200 {
            let mut tokens = vec![7; random.usize(..30 * block_tokens)];
            tokens.extend((0..random.usize(..12 * block_tokens)).map(|_| random.u32(..2)));
            let tokens = Tokens { eagle: random.bool(), media: &media, ..Tokens::plain(&tokens) };
            let hashes = tokens.hashes(block_tokens).unwrap();
            assert_eq!(overlaps(&index, Prompt::Tokens(tokens)), overlaps(&index, Prompt::Hashes(&hashes)));
            store(&index, WORKER, &Vec::from_iter((round * 100..).take(hashes.len())), &hashes);
            let held = overlaps(&index, Prompt::Tokens(tokens)).first().map_or(0, |row| row.blocks[0]);
            assert_eq!(held as usize, hashes.len());
        }
    }
}

#[test]
fn a_salt_is_inherited_through_blocks_that_came_as_hashes() {
    let (index, other) = (Index::new(Options::new(1)).unwrap(), Worker { id: 2, rank: 0 });
    let salted = |tokens| Tokens { salt: SeedTerm::salt(b"tenant"), ..Tokens::plain(tokens) };
    store(&index, other, &[1], &salted(&[10]).hashes(1).unwrap());
    index.insert(WORKER, Tier::Device, None, &[1], Prompt::Tokens(salted(&[10]))).unwrap();
    index.insert(WORKER, Tier::Device, Some(1), &[2], Prompt::Tokens(Tokens::plain(&[11]))).unwrap();
    assert_eq!(overlaps(&index, Prompt::Tokens(salted(&[10, 11])))[0].blocks[0], 2);
}
